"""Colour JPEG decoding at reduced or full resolution."""

import io
from functools import cached_property
from threading import Lock

import cv2
import numpy as np
from PIL import Image, JpegImagePlugin

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import pixels
from bloodfilm.io.images.formats import translate_decoder_errors
from bloodfilm.io.images.slide import Photo, halve_size, resize, to_stored_coordinates

LARGE_PIXELS = 6e6  # from here on, a photo has more pixels than a microscope has detail
VERY_LARGE_PIXELS = 40e6
_PILLOW_LIMIT_LOCK = Lock()
_REDUCTION_FLAGS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
}  # bits that set no colour


def open_header(data: bytes) -> Image.Image:
    """Parse a JPEG's tags. Pillow's pixel limit, which a phone's largest photos exceed, is lifted for that alone."""
    with _PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    pixels.check_size(*image.size)
    if len(data) < image.width * image.height / 1024:  # even a blank image takes a bit for each block of 64 pixels
        raise UnreadableImageError("truncated or damaged file: it is too short for the size that it states")
    if image.mode == "CMYK" and limit and image.width * image.height > limit:  # Pillow would decode it
        raise UnreadableImageError("oversized image for its colour space: save it as RGB")
    return image


def check_complete(data: bytes, scan_start: int) -> None:
    """Raise `UnreadableImageError` if the end marker is missing; OpenCV would fill the remainder with grey."""
    if data.rfind(b"\xff\xd9", scan_start) < 0:
        raise UnreadableImageError("truncated file: it ends before its pixels do")


def decode(data: bytes, reduction: int = 1) -> UInt8Array:
    """RGB as stored, `reduction` times smaller. OpenCV takes half Pillow's time and a third of its memory."""
    imread_flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _REDUCTION_FLAGS[reduction]
    rgb = cv2.imdecode(np.frombuffer(data, np.uint8), imread_flags)
    if rgb is None:
        raise UnreadableImageError("truncated or damaged file: its pixels cannot be decoded")
    return rgb


class LargePhoto(Photo):
    """A JPEG of `size` (stored width and height) that is decoded in full only if its finest detail is asked for.

    Each region is turned and converted to sRGB after it has shrunk: for a whole phone photo, the conversion alone
    would take longer than the analysis.
    """

    def __init__(
        self, data: bytes, size: tuple[int, int], um_per_px: float | None, orientation: int, profile: bytes | None
    ) -> None:
        self.um_per_px = um_per_px
        self.orientation = orientation
        self._data = data
        self._size = size[::-1] if orientation >= 5 else size
        self._profile = profile
        self._reduction = 4 if size[0] * size[1] >= VERY_LARGE_PIXELS else 2
        self._reduced = pixels.from_array(decode(data, self._reduction))

    def __repr__(self) -> str:
        return f"LargePhoto({self.width} x {self.height})"

    @property
    def width(self) -> int:
        return self._size[0]

    @property
    def height(self) -> int:
        return self._size[1]

    @cached_property
    def _full(self) -> UInt8Array:
        with translate_decoder_errors():
            return decode(self._data)

    @cached_property
    def _halved(self) -> UInt8Array:
        return halve_size(self._reduced)

    def _select_level(self, downsample: float) -> tuple[int, UInt8Array]:
        """Return the reduction and the pixels from which to read a region that shrinks by `downsample`."""
        if downsample >= 4 * self._reduction:  # so rounding moves the region by at most a quarter of an output pixel
            return 2 * self._reduction, self._halved
        return (self._reduction, self._reduced) if downsample >= self._reduction else (1, self._full)

    @cached_property
    def pixels(self) -> UInt8Array:
        return self._to_upright_srgb(self._full)

    def get_preview(self) -> UInt8Array:
        return pixels.undo_orientation(self._reduced, self.orientation)

    def _to_upright_srgb(self, stored: UInt8Array) -> UInt8Array:
        return pixels.undo_orientation(pixels.to_srgb(stored, self._profile), self.orientation)

    def read_region(self, left: int, top: int, width: int, height: int, size: tuple[int, int]) -> UInt8Array:
        reduction, stored = self._select_level(width / size[0])
        corners = to_stored_coordinates(
            np.array([(left, top), (left + width, top + height)]), self._size, self.orientation
        )
        (x, y), (right, bottom) = (np.sort(corners, axis=0).clip(0) / reduction).round().astype(int).tolist()
        region_pixels = stored[min(y, bottom - 1) : bottom, min(x, right - 1) : right]
        return self._to_upright_srgb(resize(region_pixels, *(size[::-1] if self.orientation >= 5 else size)))
