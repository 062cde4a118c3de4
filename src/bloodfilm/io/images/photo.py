"""Decoding of common image formats, and JPEG encoding for the store."""

import importlib.util
import io
import os
import stat
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from bloodfilm.domain.arrays import IntArray, UInt8Array
from bloodfilm.domain.errors import BloodfilmError, UnreadableImageError
from bloodfilm.io.images import jpeg, pixels
from bloodfilm.io.images.decoding import create_photo, decode_photos
from bloodfilm.io.images.formats import HEADER_BYTES, detect_pillow_format, is_tiff, translate_decoder_errors
from bloodfilm.io.images.layout import PlaneStack, UntiledPlane
from bloodfilm.io.images.slide import Photo, compute_square_pixel_scale

MAX_FILE_BYTES = 2 << 30
_PNG_DEPTH_OFFSET = 24


def read_header(path: Path) -> bytes:
    """Return the first bytes of the regular file at `path`, for format detection."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # reading a pipe would never end
        raise UnreadableImageError("cannot be read: it is not an ordinary file")
    if not status.st_size:
        raise UnreadableImageError("empty file")
    with open(path, "rb", buffering=0) as file:
        return file.read(HEADER_BYTES)


def _get_plugin_name(header: bytes) -> str:
    name = detect_pillow_format(header[:HEADER_BYTES])
    if name is None:
        raise UnreadableImageError("not an image: the content is not JPEG, PNG, TIFF or another format that is read")
    return name


def read_contents(path: Path, header: bytes) -> bytes:
    """Return the bytes of a file of a common format. Other formats are rejected by `header`, without being read."""
    _get_plugin_name(header)
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise UnreadableImageError(f"oversized file: the limit for a photo is {MAX_FILE_BYTES >> 30} GB")
        return file.read()


def _open_image(data: bytes) -> Image.Image:
    """Opening through the plugin applies this package's size limit, without changing Pillow's for the whole process."""
    name = _get_plugin_name(data)
    if name == "Jpeg":
        return jpeg.open_header(data)
    if name == "Heif" and importlib.util.find_spec("pillow_heif") is None:
        raise UnreadableImageError("HEIC needs the heic extra: install bloodfilm[heic]")
    plugin = import_module("pillow_heif" if name == "Heif" else f"PIL.{name}ImagePlugin")
    image = getattr(plugin, f"{name}ImageFile")(io.BytesIO(data))
    pixels.check_size(*image.size)
    return image


def is_srgb(data: bytes) -> bool:
    """Whether decoding `data` applies no colour profile."""
    return pixels.build_srgb_transform(_open_image(data).info.get("icc_profile"), "RGB") is None


def _decode_high_bit_depth(data: bytes, image: Image.Image) -> IntArray | None:
    """Decode 16-bit PNG and JPEG 2000, or return None. Pillow keeps only the high byte, which loses 12-bit data."""
    is_deep_png = image.format == "PNG" and data[_PNG_DEPTH_OFFSET] == 16
    if not is_deep_png and not (image.format == "JPEG2000" and image.mode in ("RGB", "RGBA")):
        return None
    import imagecodecs

    return imagecodecs.png_decode(data) if is_deep_png else imagecodecs.jpeg2k_decode(data)


def _read_pixel_size_um(image: Image.Image) -> tuple[float, float] | None:
    x_dpi, y_dpi = map(float, image.info.get("dpi") or (0, 0))
    return (25400 / x_dpi, 25400 / y_dpi) if x_dpi > 0 and y_dpi > 0 else None


def _decode_frame(image: Image.Image, index: int) -> UInt8Array:
    image.seek(index)
    return pixels.from_pillow(image)


def _decode_rgb_jpeg(data: bytes, image: Image.Image) -> Photo:
    jpeg.check_complete(data, image.fp.tell())  # ty: ignore[missing-attribute]
    um_per_px, stretch = compute_square_pixel_scale(_read_pixel_size_um(image))
    orientation = pixels.read_orientation(image)
    profile = image.info.get("icc_profile")
    if image.width * image.height >= jpeg.LARGE_PIXELS and stretch == (1, 1):
        return jpeg.LargePhoto(data, image.size, um_per_px, orientation, profile)
    rgb = pixels.to_srgb(pixels.from_array(jpeg.decode(data)), profile)
    return create_photo(pixels.undo_orientation(rgb, orientation), _read_pixel_size_um(image), orientation)


def decode_frames(data: bytes) -> Iterator[Photo]:
    """Yield each field encoded in `data`. Only animations and bursts have more than one."""
    image = _open_image(data)
    if image.format == "JPEG" and image.mode == "RGB":
        yield _decode_rgb_jpeg(data, image)
        return
    frame_count = getattr(image, "n_frames", 1)
    if frame_count > 1:
        planes = [UntiledPlane(lambda index=index: _decode_frame(image, index)) for index in range(frame_count)]
        side = max(image.size)  # frames come upright, so either side may be the width
        yield from decode_photos(PlaneStack(planes, side, side))
        return
    rgb = pixels.from_pillow(image, _decode_high_bit_depth(data, image))
    yield create_photo(rgb, _read_pixel_size_um(image), pixels.read_orientation(image))


def read_photo(path: Path) -> Photo:
    """The first field of an image file, upright and as 8-bit sRGB, or UnreadableImageError with the cause.

    `iter_scenes` gives every field, and reads slides too.
    """
    with translate_decoder_errors():
        header = read_header(path)
        if not is_tiff(header):
            return next(decode_frames(read_contents(path, header)))
        from bloodfilm.io.images import tiff

        for stack in tiff.read_stacks(path):
            return next(decode_photos(stack))
    raise UnreadableImageError("its pixels belong to another file of its set")


def to_jpeg(rgb: UInt8Array, quality: int = 92) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def from_jpeg(data: bytes) -> UInt8Array:
    if not data or (rgb := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)) is None:
        raise BloodfilmError("the analysis is damaged: a stored picture cannot be decoded")
    return rgb
