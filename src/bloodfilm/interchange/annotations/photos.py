"""Upright copies of the analysed photos without metadata or burnt-in captions, and PNG encoding."""

import re
import struct
import zlib

import cv2

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.observation import ImageKind, ImageRecord
from bloodfilm.interchange.annotations.caption_erasure import CaptionEraser
from bloodfilm.interchange.annotations.labelled_images import LabelledImage, get_copied_suffix, map_in_threads
from bloodfilm.io.images import photo
from bloodfilm.io.output import OutputTransaction

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_END = 33  # offset after the signature and the IHDR chunk


def encode_png(pixels: UInt8Array, level: int = 1, um_per_px: float | None = None) -> bytes:
    """Encode (height, width) or (height, width, 3) uint8 at zlib `level`, with `um_per_px` in a pHYs chunk."""
    from imagecodecs import PNG, png_encode

    content = bytes(png_encode(pixels, level=level, filter=PNG.FILTER.NONE))
    if not um_per_px:
        return content
    px_per_metre = round(1e6 / um_per_px)
    body = struct.pack(">4sIIB", b"pHYs", px_per_metre, px_per_metre, 1)
    chunk = (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
    return content[:_HEADER_END] + chunk + content[_HEADER_END:]


_QUALITY = 95
_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_JPEG_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe"  # names the colour transform; its length leaves no room for text
_JPEG_PROFILE_MARKER = b"ICC_PROFILE\x00"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_PNG_DEPTH_OFFSET = 24
_PNG_ALPHA_BIT = 4  # of the colour type, which follows the depth
_PNG_HIDING_CHUNKS = (b"tRNS", b"acTL")  # transparency and animation: the search did not see all the file's pixels


def get_file_name(image: LabelledImage) -> str:
    """JPEG and PNG files keep their suffix; any other format is converted to JPEG."""
    return image.stem + (get_copied_suffix(image.record) or ".jpg")


def write_copies(images: list[LabelledImage], eraser: CaptionEraser, output: OutputTransaction, directory: str) -> int:
    """Copy each available photo into `directory`, and return the number of images without a copy."""

    def write_copy(image: LabelledImage) -> bool:
        name = get_file_name(image)
        if content := _encode_copy(image.record, eraser, as_png=name.casefold().endswith(".png")):
            output.write(f"{directory}/{name}", content)
        return bool(content)

    return map_in_threads(write_copy, images).count(False)


def _encode_copy(record: ImageRecord, eraser: CaptionEraser, as_png: bool) -> bytes | None:
    if record.kind is ImageKind.SLIDE:
        return None
    is_verbatim = record.orientation == 1 and record.stretch == (1, 1)
    path = is_verbatim and eraser.is_clear(record) and eraser.originals.find_path(record)
    if path and (stripped := _read_stripped_file(path, as_png)):
        return stripped
    if (pixels := eraser.load_photo(record)) is None:
        return None
    if as_png:
        return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
    return photo.to_jpeg(pixels, _QUALITY)


def _read_stripped_file(path: str, as_png: bool) -> bytes | None:
    """Return the file's compressed pixels without re-encoding, or None if it must be re-encoded.

    A colour profile holds free text, so it is never copied, and pixels that depend on one are converted to sRGB.
    """
    with open(path, "rb") as file:
        start = file.read(len(SIGNATURE))
        if not start.startswith(SIGNATURE if as_png else _JPEG_START):
            return None
        content = start + file.read()
    if (b"iCCP" if as_png else _JPEG_PROFILE_MARKER) in content and not photo.is_srgb(content):
        return None
    return strip_png_metadata(content) if as_png else strip_jpeg_metadata(content)


def strip_jpeg_metadata(content: bytes) -> bytes | None:
    """Remove comments, tags and trailing data. Return None if the end marker is missing."""
    chunks = [_JPEG_START]
    offset = len(_JPEG_START)
    in_scan = False
    while marker := _JPEG_MARKER.search(content, offset):
        start = marker.start()
        if in_scan:
            chunks.append(content[offset:start])
        if marker[0] == _JPEG_END:
            return b"".join([*chunks, _JPEG_END])
        offset = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        is_metadata = marker[0] >= b"\xff\xe0"
        if not is_metadata or content.startswith(_JPEG_ADOBE_SEGMENT, start):
            chunks.append(content[start:offset])
        in_scan = marker[0] == b"\xff\xda"
    return None


def strip_png_metadata(content: bytes) -> bytes | None:
    """Remove ancillary chunks. Return None if truncated, transparent or animated, and for 16 bits.

    Other tools display 16 bits too dark.
    """
    chunks = [SIGNATURE]
    offset = len(SIGNATURE)
    while offset + 12 <= len(content) > _PNG_DEPTH_OFFSET and content[_PNG_DEPTH_OFFSET] <= 8:
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        if chunk_type in _PNG_HIDING_CHUNKS or content[_PNG_DEPTH_OFFSET + 1] & _PNG_ALPHA_BIT:
            return None
        if chunk_type in _PNG_PIXEL_CHUNKS:
            chunks.append(content[offset : offset + length + 12])
        if chunk_type == b"IEND":
            return b"".join(chunks)
        offset += length + 12
    return None
