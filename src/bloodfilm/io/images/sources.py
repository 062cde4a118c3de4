"""An input file, identified by the digest of its content."""

import hashlib
import os
from dataclasses import dataclass

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.kinds import FileKind
from bloodfilm.io.images.slide import Photo

_PREFIX_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Source:
    name: str  # the path relative to the input directory, with forward slashes
    path: str  # empty for an array
    kind: FileKind = FileKind.PHOTO
    stamp: str = ""  # see `read_stamp`
    digest: str = ""  # of its content; empty if that cannot be read
    photo: Photo | None = None  # an array's pixels

    @classmethod
    def from_photo(cls, name: str, photo: Photo) -> Source:
        return cls(name, "", digest=compute_digest(photo.pixels.tobytes()), photo=photo)

    @property
    def size_bytes(self) -> int:
        return self.photo.width * self.photo.height if self.photo else int(self.stamp.partition(":")[0] or 0)


def read_stamp(path: str) -> str:
    """Return the file's size and change times as text, or an empty string if it does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def check_unchanged(source: Source) -> None:
    """Refuse a file that was replaced after its digest was taken, as when a card is swapped during a run."""
    if read_stamp(source.path) != source.stamp and compute_file_digest(source.path) != source.digest:
        raise UnreadableImageError("the file changed while it was being analysed; run again")


def compute_digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def compute_file_digest(path: str) -> str:
    """The digest of a file's whole content; empty if it cannot be read.

    That of a very large file starts with the digest of its start and its size, by which format 1 knew it.
    """
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            prefix_digest = compute_digest(file.read(min(size, _PREFIX_BYTES)))
            if size <= _PREFIX_BYTES:
                return prefix_digest
            return f"{prefix_digest}:{size}:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    except OSError:
        return ""
