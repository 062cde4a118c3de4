"""When photos were taken, according to their EXIF data. File names and file dates are never used."""

import itertools
import os
import warnings
from collections.abc import Iterable
from datetime import datetime, timedelta

from PIL import ExifTags, Image

MAX_SESSION_GAP = timedelta(minutes=30)


def _open_header(path: str) -> Image.Image:
    if path.lower().endswith((".heic", ".heif", ".hif")):
        from pillow_heif import HeifImageFile

        return HeifImageFile(path)
    return Image.open(path)


def read_capture_time(path: str) -> datetime | None:
    """Return the camera's local time of capture, or None if the file records none."""
    try:
        with warnings.catch_warnings(action="ignore"), _open_header(path) as image:
            exif = Image.Image.getexif(image)  # the PNG plugin's override decodes every pixel
            text = exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        return datetime.strptime(text[:19], "%Y:%m:%d %H:%M:%S")
    except Exception:  # Pillow's errors on damaged files vary, and observing the file reports them
        return None


def read_capture_times(paths: Iterable[str]) -> list[datetime]:
    return [time for path in paths if os.path.isfile(path) and (time := read_capture_time(path))]


def count_sessions(times: Iterable[datetime]) -> int:
    """Return the number of runs of `times` that are separated by more than MAX_SESSION_GAP."""
    ordered = sorted(times)
    return bool(ordered) + sum(later - earlier > MAX_SESSION_GAP for earlier, later in itertools.pairwise(ordered))
