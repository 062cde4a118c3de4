"""Uploaded files, stored under OUT/uploads in one directory per specimen. No file is ever overwritten."""

import filecmp
import itertools
import os
import re
import shutil
import tempfile
import threading
import time
import unicodedata
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.durability import flush_directory, flush_file
from bloodfilm.io.manifest import PENDING_LIST_NAME

MAX_FILE_BYTES = 8 << 30
MAX_FILES = 5000  # per specimen
MAX_DIRECTORY_DEPTH = 8
RESERVED_BYTES = 200 << 20  # disk space left free for the store
_MAX_SEGMENT_BYTES = 200
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"|?*]|[. ]$|^\.|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.IGNORECASE)
_TEMPORARY_PREFIX = ".incoming-"
_STALE_AFTER_S = 6 * 3600


def sanitize_path(name: str) -> Path:
    """Return `name` as a relative path that cannot escape its directory on any operating system."""
    parts = [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", name)) if part not in ("", ".")]
    if not parts or ".." in parts:
        raise BloodfilmError("that is not the name of a file")
    if len(parts) > MAX_DIRECTORY_DEPTH + 1 or any(len(part.encode()) > _MAX_SEGMENT_BYTES for part in parts):
        raise BloodfilmError(f"its name is too long, or lies over {MAX_DIRECTORY_DEPTH} folders deep; rename it")
    return Path(*(_UNSAFE.sub("_", part) for part in parts))


def rename_upload(temporary_path: Path, name: str) -> Path:
    """Give a temporary file its original `name`, whose suffix identifies its format."""
    return temporary_path.rename(temporary_path.with_name(sanitize_path(name).name))


def check_file_count(file_count: int) -> None:
    if file_count > MAX_FILES:
        raise BloodfilmError(f"a specimen takes at most {MAX_FILES:,} files")


class Uploads:
    def __init__(self, output_directory: Path) -> None:
        self._root = output_directory / "uploads"
        self._lock = threading.Lock()

    def get_directory(self, specimen_id: str) -> Path:
        return self._root / sanitize_path(specimen_id).name

    def delete_stale_files(self) -> None:
        """Delete partial uploads left by a killed server. Recent ones may belong to a running server."""
        for directory in self._root.glob(f"{_TEMPORARY_PREFIX}*"):
            with suppress(OSError):
                if time.time() - directory.stat().st_mtime > _STALE_AFTER_S:
                    shutil.rmtree(directory)

    @contextmanager
    def create_temporary_path(self, size: int) -> Generator[Path]:
        """Yield a temporary path on the workspace's file system, for a file of `size` bytes."""
        self._root.mkdir(exist_ok=True)
        if shutil.disk_usage(self._root).free < size + RESERVED_BYTES:
            raise BloodfilmError("the disk that holds the workspace is too full for this file")
        with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=self._root) as directory:
            yield Path(directory, "file")

    def store_file(self, specimen_id: str, name: str, temporary_path: Path) -> Path:
        """Move a complete upload to its directory and mark it pending. A name collision gets a numeric suffix."""
        directory = self.get_directory(specimen_id)
        destination = directory / sanitize_path(name)
        numbered = (destination.with_stem(f"{destination.stem} ({number})") for number in itertools.count(2))
        with self._lock:
            destination.parent.mkdir(parents=True, exist_ok=True)
            check_file_count(1 + sum(not entry.startswith(".") for *_, names in os.walk(directory) for entry in names))
            paths = itertools.chain([destination], numbered)
            path = next(
                entry for entry in paths if not entry.exists() or filecmp.cmp(entry, temporary_path, shallow=False)
            )
            if not path.exists():
                temporary_path.rename(path)
            with (directory / PENDING_LIST_NAME).open("a", encoding="utf-8", newline="") as pending_list:
                pending_list.write(f"{path.relative_to(directory).as_posix()}\n")
        return path

    def flush_entries(self, specimen_id: str) -> None:
        """Make the names of the specimen's uploads, and its list of pending ones, survive a power cut."""
        directory = self.get_directory(specimen_id)
        with self._lock, suppress(FileNotFoundError):  # an analysis has taken every file
            flush_file(directory / PENDING_LIST_NAME)
        flush_directory(directory)
        flush_directory(self._root)

    def list_pending(self, specimen_id: str) -> list[Path]:
        """Return the uploaded files that no analysis has added to the store."""
        directory = self.get_directory(specimen_id)
        try:
            names = (directory / PENDING_LIST_NAME).read_text(encoding="utf-8", errors="replace").split("\n")
        except FileNotFoundError:
            return []
        return [directory / sanitize_path(name) for name in dict.fromkeys(names) if name]

    def mark_processed(self, specimen_id: str, processed_paths: set[Path]) -> None:
        directory = self.get_directory(specimen_id)
        with self._lock:
            names = [
                path.relative_to(directory).as_posix()
                for path in self.list_pending(specimen_id)
                if path not in processed_paths
            ]
            if names:
                temporary_path = directory / f"{PENDING_LIST_NAME}.part"
                temporary_path.write_text("".join(f"{name}\n" for name in names), encoding="utf-8", newline="")
                temporary_path.replace(directory / PENDING_LIST_NAME)
            else:
                (directory / PENDING_LIST_NAME).unlink(missing_ok=True)
