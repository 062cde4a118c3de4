"""A lease file that reserves a workspace for the computer that is serving it.

Network shares and synchronised directories do not reliably honour SQLite's locks, so two computers that open one store
can corrupt it. The lease is ordinary file content, which they do propagate.
"""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import time

import msgspec

from bloodfilm.domain.errors import BloodfilmError

LEASE_NAME = ".host-lease"
RENEWAL_INTERVAL_S = 60
LIFETIME_S = 300


@dataclass(frozen=True)
class _Lease:
    host_name: str
    renewed_at_s: float  # Unix time


def _read_lease(directory: Path) -> _Lease | None:
    try:
        return msgspec.json.decode((directory / LEASE_NAME).read_bytes(), type=_Lease)
    except OSError, msgspec.DecodeError, UnicodeError:
        return None


def check_host_lease(directory: Path) -> None:
    """Raise BloodfilmError if another host holds an unexpired lease on `directory`."""
    lease = _read_lease(directory)
    if lease and lease.host_name != socket.gethostname() and abs(time() - lease.renewed_at_s) < LIFETIME_S:
        raise BloodfilmError(
            f"{directory} is open on the computer {lease.host_name[:100]}, and a second computer could corrupt it. "
            f"Share it with `bloodfilm serve`, or close it there; after a crash, wait {LIFETIME_S // 60} minutes"
        )


def renew_host_lease(directory: Path) -> None:
    """Take or extend the lease. A read-only `directory` needs none."""
    with suppress(OSError):
        (directory / LEASE_NAME).write_bytes(msgspec.json.encode(_Lease(socket.gethostname(), time())))


def release_host_lease(directory: Path) -> None:
    with suppress(OSError):
        (directory / LEASE_NAME).unlink()
