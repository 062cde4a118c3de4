"""Flushing files and directory entries, so that what was acknowledged survives a power cut."""

import os
from contextlib import suppress
from pathlib import Path


def flush_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows flushes only a writable handle
        os.fsync(file.fileno())


def flush_directory(path: Path) -> None:
    """Flush the names in a directory, where possible: Windows and some network file systems do not support it."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
