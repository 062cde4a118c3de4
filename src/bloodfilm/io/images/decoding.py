"""Decoding images that fit in memory, and selecting the sharpest plane of a focus stack."""

from collections.abc import Iterator

import cv2
import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import pixels
from bloodfilm.io.images.layout import PlaneStack
from bloodfilm.io.images.slide import Photo, compute_square_pixel_scale, resize

DESCRIPTOR_SIZE_PX = 128
MIN_SAME_FIELD_CORRELATION = 0.75  # correlation of neighbouring planes


def _apply_band_pass(grey: FloatArray, fine_sigma: float, coarse_sigma: float) -> FloatArray:
    return cv2.GaussianBlur(grey, (0, 0), fine_sigma) - cv2.GaussianBlur(grey, (0, 0), coarse_sigma)


def compute_sharpness(rgb: UInt8Array) -> float:
    """Return exposure-invariant band-pass contrast. The highest frequencies are excluded as noise."""
    green = rgb[..., 1].astype(np.float32)
    return float(_apply_band_pass(green, 1.2, 2.4).var() / (green.mean() + 1) ** 2)


def compute_layout_descriptor(rgb: UInt8Array) -> FloatArray:
    """Return a unit vector of the cell layout that is insensitive to focus and illumination."""
    green = resize(rgb, DESCRIPTOR_SIZE_PX, DESCRIPTOR_SIZE_PX)[..., 1].astype(np.float32)
    pattern = _apply_band_pass(green, 1, 3).ravel()
    return pattern / (np.linalg.norm(pattern) + 1e-6)


def is_same_field(first: FloatArray, second: FloatArray) -> bool:
    """Whether two layout descriptors describe the same field."""
    return float(first @ second) > MIN_SAME_FIELD_CORRELATION


def create_photo(rgb: UInt8Array, pixel_um: tuple[float, float] | None = None, orientation: int = 1) -> Photo:
    """Return a `Photo` with square pixels from upright sRGB `rgb` and the stored pixel size `pixel_um`."""
    um_per_px, stretch = compute_square_pixel_scale(pixel_um)
    if stretch != (1, 1):
        x_stretch, y_stretch = stretch[::-1] if orientation >= 5 else stretch
        size = round(rgb.shape[1] * x_stretch), round(rgb.shape[0] * y_stretch)
        pixels.check_size(*size)
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC)
    return Photo(rgb, um_per_px, orientation=orientation, stretch=stretch)


def _select_sharpest_planes(planes: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the sharpest plane of each consecutive run that shows one field.

    Runs are detected from pixels, because ImageJ labels every stack a focus stack and plain TIFF labels none.
    """
    best = next(planes)
    best_sharpness = compute_sharpness(best)
    previous = compute_layout_descriptor(best)
    for plane in planes:
        descriptor = compute_layout_descriptor(plane)
        sharpness = compute_sharpness(plane)
        is_new_field = not is_same_field(previous, descriptor)
        if is_new_field:
            yield best
        if is_new_field or sharpness > best_sharpness:
            best = plane
            best_sharpness = sharpness
        previous = descriptor
    yield best


def decode_photos(stack: PlaneStack) -> Iterator[Photo]:
    """Yield each field of the stack at its sharpest plane."""
    if stack.error:
        raise UnreadableImageError(stack.error)
    pixels.check_size(stack.width, stack.height)
    planes = (
        pixels.from_array(plane.read_block(0, 0, 0, stack.width, stack.height), stack.bits) for plane in stack.planes
    )
    for rgb in _select_sharpest_planes(planes) if len(stack.planes) > 1 else planes:
        upright = pixels.undo_orientation(pixels.to_srgb(rgb, stack.profile), stack.orientation)
        yield create_photo(upright, stack.pixel_um, stack.orientation)
