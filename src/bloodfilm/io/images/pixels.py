"""Conversion of arrays and Pillow images to 8-bit sRGB."""

import io
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from bloodfilm.domain.arrays import IntArray, UInt8Array
from bloodfilm.domain.errors import UnreadableImageError

MAX_MEGAPIXELS = 500
MIN_SIDE_PX = 16
GREYSCALE_MESSAGE = "greyscale image: cells are told apart by the colour of their stain"
SAMPLED_PIXELS = 250_000
HOT_PIXEL_PERCENT = 0.5  # of the values may be hot pixels or glints
MAX_OVERSHOOT_FACTOR = 1.5  # flat-fielding and offsets lift values by up to this factor above a depth's top
_DEPTHS = (1, 8, 10, 12, 14, 16)
_ORIENTATION_TAG = 0x0112


def check_size(width: int, height: int) -> None:
    if width * height > MAX_MEGAPIXELS * 1e6:
        raise UnreadableImageError(
            f"oversized image: {width} x {height} is over the limit of {MAX_MEGAPIXELS} megapixels; "
            "save it as a tiled TIFF to have it read as a slide"
        )
    if min(width, height) < MIN_SIDE_PX:
        raise UnreadableImageError(
            f"image too small: {width} x {height}, and a cell needs at least {MIN_SIDE_PX} pixels a side"
        )


def estimate_white_level(pixels: np.ndarray, bits: int | None = None) -> float:
    """Return the sample value of white. Cameras store 10 to 14 bits in 16-bit files, often without stating `bits`."""
    if pixels.dtype == np.uint8:
        return 255
    if pixels.dtype.kind not in "uif":
        raise UnreadableImageError(f"pixels of type {pixels.dtype} must be numbers")
    step = max(1, int(np.sqrt(pixels.shape[0] * pixels.shape[1] / SAMPLED_PIXELS)))
    sample = pixels[::step, ::step]
    values = sample[np.isfinite(sample)]
    if not values.size or np.percentile(values, 5) < -0.1 * np.percentile(values, 95):
        raise UnreadableImageError("pixels must be finite numbers that measure light, from zero upwards")
    if pixels.dtype.kind != "f":
        values = _drop_fill_values(values)
    peak = float(np.percentile(values, 100 - HOT_PIXEL_PERCENT))
    if bits and bits < 8 * pixels.itemsize and pixels.dtype.kind != "f" and peak < 2**bits:
        return 2**bits - 1
    full_scale = next((2**depth - 1 for depth in _DEPTHS if peak <= MAX_OVERSHOOT_FACTOR * (2**depth - 1)), peak)
    return peak if peak > full_scale or 1 < peak < full_scale / 8 else full_scale


def _drop_fill_values(values: IntArray) -> IntArray:
    """Drop the dtype's maximum, which scanners use to fill unscanned areas at any bit depth."""
    scanned = values[values < np.iinfo(values.dtype).max]
    return scanned if scanned.size else values


def to_rgb(pixels: np.ndarray, white: float) -> UInt8Array:
    """Convert (H, W, 3 or 4) of any depth to 8-bit RGB. Transparent and NaN pixels become white."""
    if pixels.dtype == np.uint8:
        rgb = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB) if pixels.shape[2] == 4 else np.ascontiguousarray(pixels)
    elif pixels.dtype == np.uint16:
        rgb = cv2.convertScaleAbs(np.ascontiguousarray(pixels[..., :3]), alpha=255 / white)
    else:
        values = np.nan_to_num(pixels[..., :3].astype(np.float32), copy=False, nan=white)
        rgb = cv2.convertScaleAbs(np.ascontiguousarray(values.clip(0, white)), alpha=255 / white)
    # A fourth channel of zeros under a picture is padding, not a wholly transparent image.
    if pixels.shape[2] == 4 and not pixels[..., 3].all() and (pixels[..., 3].any() or not rgb.any()):
        rgb[pixels[..., 3] == 0] = 255
    return rgb


def _has_colour(rgb: UInt8Array) -> bool:
    return bool(cv2.absdiff(rgb[..., 1:], rgb[..., :2]).max() > 2)


def from_array(pixels: np.ndarray, bits: int | None = None) -> UInt8Array:
    """8-bit RGB from (H, W, 3 or 4) or (3 or 4, H, W) RGB(A) of any depth, of which a camera filled `bits`.

    >>> from_array(np.full((20, 30, 3), (4095, 2048, 0), np.uint16))[0, 0].tolist()
    [255, 128, 0]
    """
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 2)):
        raise UnreadableImageError(GREYSCALE_MESSAGE)
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
        raise UnreadableImageError(f"expected one RGB image, and found an array of shape {pixels.shape}")
    check_size(pixels.shape[1], pixels.shape[0])
    rgb = to_rgb(pixels, estimate_white_level(pixels[..., :3], bits))
    sample = rgb[:: max(1, len(rgb) // 12), :: max(1, rgb.shape[1] // 12)]
    if not _has_colour(sample) and np.ptp(sample) > 24 and not _has_colour(rgb[::3, ::3]):
        raise UnreadableImageError(GREYSCALE_MESSAGE)
    return rgb


@lru_cache(8)
def build_srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from ICC `profile` to sRGB, or None if it does not apply to `mode` or is the identity."""
    if not profile or profile[16:20] != mode.ljust(4).encode():
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        # Threads share the transform, which is safe only without its one-pixel cache.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except OSError, ImageCms.PyCMSError:  # viewers ignore a damaged profile too
        return None


def to_srgb(rgb: UInt8Array, profile: bytes | None) -> UInt8Array:
    transform = build_srgb_transform(profile, "RGB")
    return np.asarray(transform.apply(Image.fromarray(rgb))) if transform else rgb


def read_orientation(image: Image.Image) -> int:
    tag_value = image.getexif().get(_ORIENTATION_TAG, 1)
    return int(tag_value) if tag_value in range(1, 9) else 1


def undo_orientation[T: np.generic](pixels: NDArray[T], orientation: int | None) -> NDArray[T]:
    """Undo an EXIF or TIFF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation or 1)
    return pixels if flip is None else cv2.flip(pixels, flip)


def from_pillow(image: Image.Image, decoded: IntArray | None = None) -> UInt8Array:
    """Upright sRGB. `decoded` are the image's pixels, where another library has read them."""
    check_size(*image.size)
    if Image.getmodebase(image.mode) == "L":
        raise UnreadableImageError(GREYSCALE_MESSAGE)
    profile = image.info.get("icc_profile")
    if decoded is None:
        image.load()  # Pillow turns a TIFF upright here, and drops its tag
        if image.mode == "CMYK" and (transform := build_srgb_transform(profile, "CMYK")):
            decoded = np.asarray(transform.apply(image))
        else:
            decoded = np.asarray(image if image.mode in ("RGB", "RGBA") else image.convert("RGBA"))
    return undo_orientation(to_srgb(from_array(decoded), profile), read_orientation(image))
