"""File formats by suffix and magic bytes, and decoders' errors as messages for users."""

import logging
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from PIL.Image import DecompressionBombError

from bloodfilm.domain.errors import BloodfilmError, UnreadableImageError

HEADER_BYTES = 132  # enough to tell any format by
DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})
_PILLOW_FORMATS = {
    b"\xff\xd8": "Jpeg",
    b"\x89PNG": "Png",
    b"GIF8": "Gif",
    b"\0\0\0\x0cjP  ": "Jpeg2K",
    b"\xff\x4f\xff\x51": "Jpeg2K",
    b"BM": "Bmp",
    b"P6": "Ppm",
}


def get_suffix(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()


def is_tiff(header: bytes) -> bool:
    return header[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_dicom_header(header: bytes) -> bool:
    return header[128:132] == b"DICM"


def detect_pillow_format(header: bytes) -> str | None:
    """Return the name of the Pillow plugin for a file with this header, or None."""
    if header[4:8] == b"ftyp":
        brands = header[8 : int.from_bytes(header[:4], "big")]
        if b"avif" in brands or b"avis" in brands:
            return "Avif"
        return "Heif" if any(brand in brands for brand in (b"hei", b"mif1", b"msf1")) else None
    if header[:4] == b"RIFF" and header[8:12] == b"WEBP":
        return "WebP"
    return next((name for magic, name in _PILLOW_FORMATS.items() if header.startswith(magic)), None)


def sniff_header(path: str | Path) -> bytes:
    """Return the header of a file with no suffix or a numeric one (as in DICOM); empty for any other."""
    suffix = get_suffix(path)
    if (suffix[1:2].isalpha() and len(suffix) <= 6) or not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(HEADER_BYTES)
    except OSError:
        return b""


def is_dicom(path: str | Path) -> bool:
    return get_suffix(path) in DICOM_SUFFIXES or is_dicom_header(sniff_header(path))


log = logging.getLogger(__name__)


@contextmanager
def translate_decoder_errors() -> Generator[None]:
    """Re-raise any exception as `UnreadableImageError`; decoders raise arbitrary types on corrupt files."""
    try:
        yield
    except BloodfilmError:
        raise
    except MemoryError:
        raise UnreadableImageError("not enough memory to decode the image") from None
    except DecompressionBombError as error:
        raise UnreadableImageError("oversized image for its format: save it as an RGB JPEG, PNG or TIFF") from error
    except Exception as error:
        log.debug("decoding failed", exc_info=True)
        if isinstance(error, OSError) and error.errno:
            raise UnreadableImageError(f"cannot be read: {error.strerror}") from error
        # The decoder's message is omitted: it may quote a header that contains the patient's name.
        raise UnreadableImageError(
            "truncated or damaged file, or a rare variant of its format: copy it again, or save it as JPEG or TIFF"
        ) from error
