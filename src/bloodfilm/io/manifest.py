"""A directory's manifest of the files that bloodfilm wrote, with the job and digest of each."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from bloodfilm.domain.errors import BloodfilmError

MANIFEST_NAME = ".bloodfilm-files"
STORE_NAME = "analysis.sqlite"
UPLOADS_DIRECTORY = "uploads"  # beside the store; holds the photos that were uploaded through the app
PENDING_LIST_NAME = ".waiting"  # in a specimen's upload directory: one line for each file that is not yet in the store
_DIGEST_LENGTH = 32
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class OutputJob:
    """The owner of a set of files. `source` identifies the analysis or data set."""

    kind: str
    source: str = ""


@dataclass(frozen=True)
class ManifestEntry:
    job: OutputJob
    # Newest first. The previous digest is kept, as a crash can occur between writing the manifest and the file.
    digests: tuple[str, ...]


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def hash_file(path: Path | str) -> str:
    checksum = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return checksum.hexdigest()[:_DIGEST_LENGTH]


def read_manifest(directory: Path) -> dict[str, ManifestEntry]:
    """Return the entries by POSIX path relative to `directory`."""
    try:
        entries = msgspec.json.decode((directory / MANIFEST_NAME).read_bytes(), type=dict[str, ManifestEntry])
    except FileNotFoundError, NotADirectoryError:
        return {}
    except msgspec.DecodeError as error:
        raise BloodfilmError(f"{directory / MANIFEST_NAME} is damaged; choose another folder") from error
    return {name: entry for name, entry in entries.items() if is_contained_path(name)}


def is_contained_path(name: str) -> bool:
    return not name.startswith("/") and ":" not in name[:2] and ".." not in name.replace("\\", "/").split("/")


def write_manifest(directory: Path, entries: dict[str, ManifestEntry]) -> None:
    temporary_path = directory / f"{MANIFEST_NAME}.part"
    temporary_path.write_bytes(msgspec.json.encode(entries))
    temporary_path.replace(directory / MANIFEST_NAME)
