import errno
import io
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from videos import write_video

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.video import iter_frames, read_frame

PURPLE = (150, 60, 170)
FORMATS = [
    ("h264.mp4", "libx264"),
    ("hevc.mov", "libx265"),
    ("mjpeg.avi", "mjpeg"),
    ("mpeg4.avi", "mpeg4"),
    ("h264.avi", "libx264"),
    ("vp8.webm", "libvpx"),
    ("vp9.webm", "libvpx-vp9"),
]


@pytest.fixture(scope="module")
def images():
    """A texture that slides by, with a purple mark in the top left corner."""
    texture = cv2.resize(np.random.default_rng(0).integers(60, 240, (12, 60), np.uint8), (480, 96))
    images = [cv2.cvtColor(texture[:, left : left + 128], cv2.COLOR_GRAY2RGB) for left in range(0, 280, 4)]
    for image in images:
        image[:32, :32] = PURPLE
    return images


def compute_difference(first, second):
    return cv2.absdiff(first, second).mean()


def read_until_error(path):
    seen = []
    with pytest.raises(UnreadableImageError) as error:
        for frame in iter_frames(path):
            seen.append(frame)
    return seen, str(error.value)


@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_every_frame_is_decoded_and_seekable(tmp_path, images, name, codec):
    path = write_video(tmp_path / name, images, codec)
    read = list(iter_frames(path))
    assert len(read) == len(images)
    assert max(compute_difference(frame.pixels, image) for frame, image in zip(read, images, strict=True)) < 6
    assert np.abs(read[0].pixels[16, 16].astype(int) - PURPLE).max() < 8
    for frame in (read[0], read[10], read[47], read[-1]):
        assert np.array_equal(read_frame(path, frame.number).pixels, frame.pixels)
    with pytest.raises(UnreadableImageError, match="no frame at 5000"):
        read_frame(path, 5000)


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_ten_bit_hevc_is_upright(tmp_path, images, quarter_turns):
    path = write_video(tmp_path / "IMG_1.MOV", images[:3], "libx265", 90 * quarter_turns, pixel_format="yuv420p10le")
    assert compute_difference(next(iter_frames(path)).pixels, np.rot90(images[0], quarter_turns).copy()) < 6


def test_non_square_pixels_are_resampled(tmp_path, images):
    path = write_video(tmp_path / "camcorder.mp4", images[:3], aspect="3/2")
    assert next(iter_frames(path)).pixels.shape == (96, 192, 3)


@pytest.mark.parametrize(("name", "codec"), [FORMATS[0], FORMATS[-1]])
def test_variable_frame_rate_is_seekable(tmp_path, images, name, codec):
    times_ms = np.random.default_rng(0).choice([17, 33, 33, 100], len(images)).cumsum().tolist()
    path = write_video(tmp_path / name, images, codec, times_ms=times_ms)
    read = list(iter_frames(path))
    assert len(read) == len(images)
    assert all(np.array_equal(read_frame(path, frame.number).pixels, frame.pixels) for frame in read[::5])


@pytest.mark.parametrize(("name", "codec"), [FORMATS[0], FORMATS[2], FORMATS[-1]])
def test_truncated_video_yields_frames_then_raises_error(tmp_path, images, name, codec):
    path = write_video(tmp_path / name, images, codec, movflags="faststart" if "mp4" in name else "")
    os.truncate(path, path.stat().st_size * 3 // 4)
    seen, cause = read_until_error(path)
    assert len(seen) > 20
    assert cause.startswith("truncated video")


def test_missing_index_raises_truncation_error(tmp_path, images, capfd):
    path = write_video(tmp_path / "a.mov", images)
    os.truncate(path, path.stat().st_size // 2)
    capfd.readouterr()
    seen, cause = read_until_error(path)
    assert not seen
    assert cause.startswith("truncated video")
    assert capfd.readouterr() == ("", "")


def test_frames_after_corrupt_segment_are_decoded(tmp_path, images):
    path = write_video(tmp_path / "a.mp4", images)
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    path.write_bytes(data)
    seen, cause = read_until_error(path)
    assert cause.startswith("damaged video")
    assert compute_difference(seen[-1].pixels, images[-1]) < 6


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty file"),
        (b"Notes on the film", "not a video"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not a video"),
        (b"\0\0\0\x10ftypisom\0\0\0\0", "has no picture"),
    ],
)
def test_non_video_error_states_cause(tmp_path, content, cause):
    (tmp_path / "a.mp4").write_bytes(content)
    assert cause in read_until_error(tmp_path / "a.mp4")[1]


def test_missing_video_raises_error(tmp_path):
    assert "cannot be read" in read_until_error(tmp_path / "gone.mp4")[1]


def test_any_file_name_is_read(tmp_path, images):
    path = write_video(tmp_path / "a.mp4", images[:3]).rename(tmp_path / "pipe: Müller 血 %03d")
    assert len(list(iter_frames(path))) == 3


@pytest.fixture(scope="module")
def short_videos(tmp_path_factory, images):
    directory = tmp_path_factory.mktemp("videos")
    return [write_video(directory / name, images[:6], codec) for name, codec in FORMATS]


@given(st.integers(0, len(FORMATS) - 1), st.integers(0, 2**32))
def test_corrupt_video_decodes_or_raises_unreadable_image(short_videos, choice, seed):
    rng = np.random.default_rng(seed)
    data = np.fromfile(short_videos[choice], np.uint8)
    data[rng.integers(0, len(data), 20)] = rng.integers(0, 256, 20)
    path = short_videos[choice].with_name("damaged")
    data.tofile(path)
    try:
        assert {frame.pixels.shape[2] for frame in iter_frames(path)} == {3}
    except UnreadableImageError as error:
        assert "video" in str(error)


def test_large_file_of_zeros_raises_error(tmp_path):
    with open(tmp_path / "a.mp4", "wb") as file:  # as an interrupted copy leaves it
        file.write(b"\0\0\0\x10ftypisom\0\0\0\0\0\0\0\x08")
        file.truncate(3 << 30)
    assert "damaged" in read_until_error(tmp_path / "a.mp4")[1]


@pytest.mark.parametrize("share", [0.1, 0.6])
def test_io_error_during_read_states_cause(share, images, tmp_path, monkeypatch):
    write_video(path := tmp_path / "a.avi", images, "mjpeg")
    readable_bytes = path.stat().st_size * share

    class RemovableFile(io.FileIO):
        def readinto(self, buffer):
            if self.tell() > readable_bytes:
                raise OSError(errno.EIO, "Input/output error")
            return super().readinto(memoryview(buffer)[:1024])

    monkeypatch.setattr(Path, "open", lambda self, *args, **options: RemovableFile(self))
    assert read_until_error(path)[1] == "cannot be read: Input/output error"


def test_hdr_video_has_correct_brightness(tmp_path):
    white = np.full((96, 128, 3), 191, np.uint8)  # HLG puts white at three quarters of its range
    tags = {"x265-params": "log-level=none:pools=none:colorprim=bt2020:transfer=arib-std-b67:colormatrix=bt2020nc"}
    path = write_video(tmp_path / "IMG_1.MOV", [white] * 3, "libx265", pixel_format="yuv420p10le", **tags)
    assert next(iter_frames(path)).pixels.min() > 235
