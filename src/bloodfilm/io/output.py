"""Transactional file output. A file is replaced only if the same job wrote it and it is unmodified."""

import os
import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from filelock import FileLock

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io import manifest
from bloodfilm.io.manifest import ManifestEntry, OutputJob, hash_file

__all__ = ["OutputJob", "OutputTransaction", "check_writable", "is_unchanged", "open_transaction"]

_STAGING = ".bloodfilm-staging"
_BUFFER_BYTES = 4096  # an explicit size spares each file a system call and a large allocation
_LOCK = ".bloodfilm-lock"
_ADVICE = "move it away, or choose another folder"


def _get_top_directory(name: str) -> str:
    return name.partition("/")[0]


def _describe_conflict(path: str, entry: ManifestEntry | None, job: OutputJob) -> str:
    """Return why `job` may not replace or remove `path`, or an empty string."""
    if not os.path.lexists(path):
        return ""
    if entry is None or not os.path.isfile(path):
        reason = "is not known to be bloodfilm's"
    elif entry.job != job:
        reason = f"was written for something else ({entry.job.kind})"
    elif hash_file(path) not in entry.digests:
        reason = "has been changed since bloodfilm wrote it"
    else:
        return ""
    return f"{Path(path)} {reason}, and would be replaced; {_ADVICE}"


def _check_replaceable(
    directory: Path, job: OutputJob, names: Iterable[str], entries: dict[str, ManifestEntry]
) -> None:
    for name, entry in entries.items():
        if entry.job.kind == job.kind and entry.job.source != job.source and (directory / name).exists():
            raise BloodfilmError(f"{directory} holds files from another source ({job.kind}); choose another folder")
    for name in names:
        if conflict := _describe_conflict(f"{directory}/{name}", entries.get(name), job):
            raise BloodfilmError(conflict)


def check_writable(directory: Path, job: OutputJob, names: Iterable[str]) -> None:
    """Raise BloodfilmError, before any long computation, if `job` could not write `names` into `directory`."""
    _check_replaceable(directory, job, names, manifest.read_manifest(directory))


def is_unchanged(directory: Path, job: OutputJob, name: str) -> bool:
    """Whether `name` is missing, or has the content that `job` wrote."""
    return not _describe_conflict(f"{directory}/{name}", manifest.read_manifest(directory).get(name), job)


class OutputTransaction:
    """One job's files, staged until commit. Names are relative POSIX paths.

    Threads may add files concurrently. Paths are `str` internally, as a job can have tens of thousands.
    """

    def __init__(self, directory: Path, job: OutputJob) -> None:
        self.directory = directory
        self._job = job
        self._staging = str(directory / _STAGING)
        self._entries = manifest.read_manifest(directory)
        self._staged: dict[str, str] = {}  # digest by name; empty if not computed yet
        self._unchanged: set[str] = set()  # existing files that already have the new content
        self._removed: set[str] = set()
        self._directories: set[str] = set()

    def _stage(self, name: str, digest: str = "") -> str:
        if (subdirectory := name.rpartition("/")[0]) not in self._directories:
            os.makedirs(f"{self._staging}/{subdirectory}", exist_ok=True)
            self._directories.add(subdirectory)
        self._staged[name] = digest
        return f"{self._staging}/{name}"

    def stage_path(self, name: str) -> Path:
        """Return the staging path of `name`."""
        return Path(self._stage(name))

    def open_text(self, name: str) -> TextIO:
        """Open the staged file for UTF-8 text, without newline translation."""
        return self.stage_path(name).open("w", encoding="utf-8", newline="")

    def write(self, name: str, content: bytes) -> None:
        """Stage `content`, unless the existing file already has it."""
        digest = manifest.hash_bytes(content)
        if (
            name in self._entries
            and self._entries[name] == ManifestEntry(self._job, (digest,))
            and name not in self._staged
        ):
            with suppress(OSError):
                if hash_file(f"{self.directory}/{name}") == digest:
                    self._unchanged.add(name)
                    return
        with open(self._stage(name, digest), "wb", buffering=_BUFFER_BYTES) as file:
            file.write(content)

    def remove(self, name: str) -> None:
        """Remove a file that this job wrote earlier."""
        self._removed.add(name)

    def _commit(self, is_complete: bool) -> None:
        entries = self._entries
        job_names = {
            name
            for name in (entries if is_complete else self._removed & entries.keys())
            if entries[name].job == self._job
        }
        stale = job_names - self._staged.keys() - self._unchanged
        new_directories = {
            top
            for top in map(_get_top_directory, self._directories)
            if top and not os.path.lexists(self.directory / top)
        }
        individual_names = [name for name in self._staged if _get_top_directory(name) not in new_directories]
        _check_replaceable(self.directory, self._job, [*individual_names, *sorted(stale)], entries)
        for subdirectory in self._directories:
            if _get_top_directory(subdirectory) not in new_directories:
                (self.directory / subdirectory).mkdir(parents=True, exist_ok=True)
        replaced = [name for name in self._staged if name in entries]
        for name, digest in self._staged.items():
            entries[name] = ManifestEntry(
                self._job, (digest or hash_file(f"{self._staging}/{name}"), *self._get_existing_digest(name))
            )
        manifest.write_manifest(self.directory, entries)
        for top in new_directories:
            if os.path.exists(
                f"{self._staging}/{top}"
            ):  # on a case-insensitive file system, two names can be one directory
                self._move_to_destination(top)
        for name in individual_names:
            self._move_to_destination(name)
        for name in replaced:
            entries[name] = ManifestEntry(self._job, entries[name].digests[:1])
        for name in stale:
            self._delete(name)
            del entries[name]
        if replaced or stale:
            manifest.write_manifest(self.directory, entries)

    def _get_existing_digest(self, name: str) -> tuple[str, ...]:
        """Return the digest of the file to be replaced. After an interrupted commit, its entry may hold two."""
        digests = self._entries[name].digests if name in self._entries else ()
        if len(digests) > 1 and (self.directory / name).exists():
            return (hash_file(self.directory / name),)
        return digests[:1]

    def _move_to_destination(self, name: str) -> None:
        try:
            os.replace(f"{self._staging}/{name}", f"{self.directory}/{name}")
        except PermissionError as error:  # Windows locks a file that is open in a spreadsheet
            message = f"{self.directory / name} cannot be replaced; if another program has it open, close it there"
            raise BloodfilmError(message) from error

    def _delete(self, name: str) -> None:
        (self.directory / name).unlink(missing_ok=True)
        with suppress(OSError):  # the directory is not empty
            for parent in Path(name).parents[:-1]:
                (self.directory / parent).rmdir()


@contextmanager
def open_transaction(directory: Path, job: OutputJob, is_complete: bool = True) -> Generator[OutputTransaction]:
    """Write a job's files into `directory`: all of them, or none if an error or conflict occurs.

    Args:
        directory: Created if missing, and locked, so calls for one directory must not nest.
        job: The owner of the files.
        is_complete: Whether to remove the job's earlier files that are not written again.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / _LOCK):
        shutil.rmtree(directory / _STAGING, ignore_errors=True)  # left by a killed run
        try:
            output = OutputTransaction(directory, job)
            yield output
            output._commit(is_complete)
        finally:
            shutil.rmtree(directory / _STAGING, ignore_errors=True)
