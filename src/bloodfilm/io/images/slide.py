"""A source of pixels with a scale, with the resizing and cropping that training and inference share."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.domain.errors import BloodfilmError


def halve_size(pixels: UInt8Array) -> UInt8Array:
    rows, columns = pixels.shape[0] // 2, pixels.shape[1] // 2
    return cv2.resize(pixels[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA)


def resize(pixels: UInt8Array, width: int, height: int) -> UInt8Array:
    """Resample without aliasing. Halving and bilinear steps are several times quicker than a general area filter."""
    if width >= pixels.shape[1]:
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)
    while pixels.shape[1] > 4.5 * width and len(pixels) > 1:
        pixels = halve_size(pixels)
    if pixels.shape[1] < 1.3 * width:
        return cv2.resize(pixels, (width, height))
    return halve_size(cv2.resize(pixels, (2 * width, 2 * height)))


MIN_UM_PER_PX = 0.01
MAX_UM_PER_PX = 0.8
MIN_PIXEL_ASPECT = 1.02  # ratio of a pixel's sides; less is rounding
MAX_PIXEL_ASPECT = 4.01  # more is a mistake in the file


class Slide(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    @property
    def origin(self) -> tuple[int, int]:
        """Where the scanned area starts."""

    @property
    def um_per_px(self) -> float | None:
        """The scale in the file's metadata, or None if it is missing or implausible."""

    def read_region(self, left: int, top: int, width: int, height: int, size: tuple[int, int]) -> np.ndarray:
        """A rectangle inside the slide, resampled to `size` (width, height), as uint8 RGB."""

    def read_thumbnail(self, left: int, top: int, width: int, height: int, downsample: float) -> np.ndarray | None:
        """The rectangle about `downsample` times smaller, or None where that would cost as much as reading it."""


@dataclass(eq=False)
class Photo:
    pixels: UInt8Array  # (height, width, 3) uint8, upright
    um_per_px: float | None = None
    origin: tuple[int, int] = (0, 0)
    orientation: int = 1  # the EXIF orientation that was undone
    stretch: tuple[float, float] = (1.0, 1.0)  # by which the stored width and height grew to make pixels square

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    def read_region(self, left: int, top: int, width: int, height: int, size: tuple[int, int]) -> UInt8Array:
        return resize(self.pixels[top : top + height, left : left + width], *size)

    def read_thumbnail(self, left: int, top: int, width: int, height: int, downsample: float) -> None:
        return None

    def get_preview(self) -> UInt8Array:
        """Return the whole upright image at the largest size that is already decoded, in any RGB colour space."""
        return self.pixels


def to_stored_coordinates(
    points: np.ndarray, size: tuple[int, int], orientation: int = 1, stretch: tuple[float, float] = (1.0, 1.0)
) -> FloatArray:
    """Points (n, 2) of an upright image of `size` (width, height), as x and y in the file's own rows and columns.

    >>> to_stored_coordinates(np.array([[10, 0]]), (30, 40), orientation=6).tolist()
    [[0.0, 20.0]]
    """
    mirrored = (orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8))
    points = np.where(mirrored, np.subtract(size, points), points)
    return (points[:, ::-1] if orientation >= 5 else points) / stretch


def filter_plausible_scale(um_per_px: float | None) -> float | None:
    """Return `um_per_px` if it is in range, else None. A default 72 dpi would mean 353 µm per pixel."""
    return um_per_px if um_per_px and MIN_UM_PER_PX <= um_per_px <= MAX_UM_PER_PX else None


def compute_square_pixel_scale(pixel_um: tuple[float, float] | None) -> tuple[float | None, tuple[float, float]]:
    """From a stored pixel's width and height: the plausible scale, and the stretch that makes pixels square.

    >>> compute_square_pixel_scale((0.12, 0.24))
    (0.12, (1.0, 2.0))
    """
    if pixel_um is None or not all(0 < side < np.inf for side in pixel_um):
        return None, (1.0, 1.0)
    min_side_um = min(pixel_um)
    if not MIN_PIXEL_ASPECT < max(pixel_um) / min_side_um <= MAX_PIXEL_ASPECT:
        return filter_plausible_scale(pixel_um[0]), (1.0, 1.0)
    return filter_plausible_scale(min_side_um), (pixel_um[0] / min_side_um, pixel_um[1] / min_side_um)


def check_scale(um_per_px: float | None) -> None:
    if um_per_px is not None and not MIN_UM_PER_PX / 2 <= um_per_px <= 2 * MAX_UM_PER_PX:
        raise BloodfilmError(
            f"a scale of {um_per_px} µm per pixel is out of range: "
            f"cells can be read at about {MIN_UM_PER_PX} to {MAX_UM_PER_PX}"
        )


def estimate_background_color(pixels: UInt8Array) -> tuple[int, ...]:
    """Return the RGB of bare glass: the per-channel maximum after a small blur."""
    step = max(1, min(pixels.shape[:2]) // 48)
    return tuple(cv2.blur(pixels[::step, ::step], (3, 3)).max(axis=0).max(axis=0).tolist())


def compute_square_window(x: float, y: float, side: float) -> tuple[int, int, int]:
    """Return the integer left, top and side of the square centred on (`x`, `y`)."""
    side_px = max(2, round(side))
    return round(x - side_px / 2), round(y - side_px / 2), side_px


def extract_crop(slide: Slide, left: int, top: int, side: int, size: int) -> UInt8Array:
    """Return a square of `slide` as (size, size, 3), padded with the background colour outside the slide."""
    x = max(left, 0)
    y = max(top, 0)
    width = min(left + side, slide.width) - x
    height = min(top + side, slide.height) - y
    if min(width, height) < 1:
        return np.full((size, size, 3), 255, np.uint8)
    if width == height == side:
        return slide.read_region(left, top, side, side, (size, size))
    zoom = size / side
    pad_left = min(size - 1, round((x - left) * zoom))
    pad_top = min(size - 1, round((y - top) * zoom))
    visible_size = min(size - pad_left, max(1, round(width * zoom))), min(size - pad_top, max(1, round(height * zoom)))
    visible_pixels = slide.read_region(x, y, width, height, visible_size)
    border = (pad_top, size - pad_top - visible_size[1], pad_left, size - pad_left - visible_size[0])
    return cv2.copyMakeBorder(
        visible_pixels, *border, cv2.BORDER_CONSTANT, value=estimate_background_color(visible_pixels)
    )
