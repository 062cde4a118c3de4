"""Videos as streams of upright frames, decoded by OpenCV's FFmpeg after a check of the container."""

import io
import os
import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.formats import translate_decoder_errors

TRUNCATED_VIDEO_MESSAGE = "truncated video: the file ends before the recording does; copy it again"
UNDECODABLE_VIDEO_MESSAGE = (
    "the video is damaged, has no picture, or has a codec that is not read: save it as MP4 with H.264"
)
_MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_QUICKTIME_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"moof")
_MAX_CHUNK_COUNT = 100_000


def check_is_video(file: BinaryIO) -> None:
    """Raise UnreadableImageError unless the file starts as MP4, MOV, AVI or WebM does."""
    header = file.read(12)
    file.seek(0)
    if not header:
        raise UnreadableImageError("empty file")
    is_avi = header.startswith(b"RIFF") and header[8:12] == b"AVI "
    is_quicktime = header[4:8] in _QUICKTIME_BOXES and not header.startswith(b"#")
    if not (is_avi or is_quicktime or header.startswith(_MATROSKA)):
        raise UnreadableImageError("not a video: the content is not MP4, MOV, AVI or WebM")


def _parse_chunk_length(header: bytes) -> int:
    """Return the byte length of the chunk with this 16-byte `header`, or 0 if it is unspecified."""
    if header.startswith(b"RIFF"):
        length = int.from_bytes(header[4:8], "little")
        return 0 if length == 2**32 - 1 else 8 + length
    if header[:4] in (_MATROSKA, _SEGMENT):
        width = 9 - header[4].bit_length()
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(header[4 : 4 + width]) & unknown
        return 0 if length == unknown else 4 + width + length
    length, name, long_length = struct.unpack(">I4sQ", header)
    if name not in _QUICKTIME_BOXES:
        return 0
    return long_length if length == 1 else length


def is_truncated(path: Path) -> bool:
    """Whether a top-level chunk extends past the end of the file."""
    size = path.stat().st_size
    end = 0
    with path.open("rb") as file:
        for _ in range(_MAX_CHUNK_COUNT):
            file.seek(min(end, size))
            header = file.read(16)
            if len(header) < 16 or not (length := _parse_chunk_length(header)):
                break
            end += length
    return end > size


MAX_FRAME_MEGAPIXELS = 36  # 8K
MAX_CONSECUTIVE_LOST_FRAMES = 300  # in a row, before a video is taken to have ended
SEEK_MARGIN_MS = 1000
DECODER_THREADS = 2

# FFmpeg and OpenCV would print a line for each damaged block; the damage is reported once instead.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)


@dataclass(eq=False)
class Frame:
    """One frame of a video or a live camera."""

    number: int  # identifier within the stream; for a video, the seekable time in milliseconds
    seconds: float
    pixels: np.ndarray  # (height, width, 3) uint8 RGB, upright

    @property
    def grey(self) -> np.ndarray:
        """The greyscale pixels, which are all that frame selection reads."""
        return cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY)


class _DecodedFrame(Frame):
    """A frame that converts BGR to RGB lazily, since few frames are selected."""

    def __init__(self, number: int, bgr: UInt8Array) -> None:
        self.number = number
        self.seconds = number / 1000
        self._bgr = bgr

    @cached_property
    def pixels(self) -> UInt8Array:
        return cv2.cvtColor(self._bgr, cv2.COLOR_BGR2RGB)

    @property
    def grey(self) -> UInt8Array:
        return cv2.cvtColor(self._bgr, cv2.COLOR_BGR2GRAY)


class _ErrorCapturingStream(io.BufferedReader):
    """A stream that records I/O errors in `failure`; an exception raised through FFmpeg would crash the process."""

    failure: OSError | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            return super().read(size)
        except OSError as error:  # as when a card is pulled out
            self.failure = error
            return b""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except OSError, OverflowError, ValueError:  # a damaged file points outside itself
            return -1


class _VideoDecoder:
    def __init__(self, capture: cv2.VideoCapture) -> None:
        self._capture = capture
        self.has_lost_frames = False

    def _advance(self) -> bool:
        for lost_count in range(MAX_CONSECUTIVE_LOST_FRAMES):
            if self._capture.grab():
                self.has_lost_frames |= lost_count > 0
                return True
        return False

    def iter_frame_numbers(self) -> Iterator[int]:
        """Advance frame by frame and yield each timestamp in ms, incremented where needed to be unique."""
        number = -1
        while self._advance():
            number = max(number + 1, round(self._capture.get(cv2.CAP_PROP_POS_MSEC)))
            yield number

    def seek(self, number: int) -> None:
        self._capture.set(cv2.CAP_PROP_POS_MSEC, number)

    def decode_frame(self, number: int) -> Frame:
        is_decoded, pixels = self._capture.retrieve()
        if not is_decoded:
            raise UnreadableImageError("damaged video: a frame cannot be decoded; copy it again")
        aspect_numerator = self._capture.get(cv2.CAP_PROP_SAR_NUM)
        aspect_denominator = self._capture.get(cv2.CAP_PROP_SAR_DEN)
        if (
            aspect_numerator != aspect_denominator and min(aspect_numerator, aspect_denominator) > 0
        ):  # oblong pixels, as from a camcorder
            stretch = min(max(aspect_numerator / aspect_denominator, 0.25), 4)
            is_transposed = self._capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90
            pixels = cv2.resize(pixels, None, None, *((1, stretch) if is_transposed else (stretch, 1)))
        return _DecodedFrame(number, pixels)


@contextmanager
def _open_decoder(path: Path) -> Generator[_VideoDecoder]:
    with translate_decoder_errors(), _ErrorCapturingStream(path.open("rb", buffering=0)) as file:
        # FFmpeg also opens playlists, which would lead it to other files and to the network.
        check_is_video(file)
        capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, DECODER_THREADS])
        try:
            if not capture.isOpened():
                raise UnreadableImageError(TRUNCATED_VIDEO_MESSAGE if is_truncated(path) else UNDECODABLE_VIDEO_MESSAGE)
            if (
                capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
                > MAX_FRAME_MEGAPIXELS * 1e6
            ):
                raise UnreadableImageError(f"oversized video: its frames are over {MAX_FRAME_MEGAPIXELS} megapixels")
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            yield _VideoDecoder(capture)
        finally:
            capture.release()
            if file.failure:
                raise file.failure


def iter_frames(path: Path) -> Iterator[Frame]:
    """The frames of an MP4, MOV, AVI or WebM file, in order.

    Raises:
        UnreadableImageError: With the cause. A damaged video first gives the frames that can be read.

    Example:
        for frame in iter_frames(Path("pan.mp4")):
            print(frame.seconds, frame.pixels.shape)
    """
    with _open_decoder(path) as decoder:
        number = None
        for number in decoder.iter_frame_numbers():
            yield decoder.decode_frame(number)
        if is_truncated(path):
            raise UnreadableImageError(TRUNCATED_VIDEO_MESSAGE)
        if number is None:
            raise UnreadableImageError(UNDECODABLE_VIDEO_MESSAGE)
        if decoder.has_lost_frames:
            raise UnreadableImageError("damaged video: some frames cannot be decoded; copy it again")


def read_frame(path: Path, number: int) -> Frame:
    """The frame that `iter_frames` gave this number, or UnreadableImageError.

    Example:
        read_frame(Path("pan.mp4"), 4000).pixels
    """
    for use_seek in (True, False):  # a seek overshoots in a file without an index
        with _open_decoder(path) as decoder:
            if use_seek and number > SEEK_MARGIN_MS:
                decoder.seek(number - SEEK_MARGIN_MS)
            if (
                next((frame_number for frame_number in decoder.iter_frame_numbers() if frame_number >= number), None)
                == number
            ):
                return decoder.decode_frame(number)
    raise UnreadableImageError(f"the video has no frame at {number} ms")
