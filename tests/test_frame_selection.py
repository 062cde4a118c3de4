"""Which frames of a moving stage are picked."""

import weakref
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.video import Frame
from bloodfilm.registration import frame_selection
from bloodfilm.registration.frame_selection import MAX_CANDIDATE_COUNT, FrameSelector, select_frames

WIDTH, HEIGHT = 256, 192


@pytest.fixture(scope="module")
def film():
    pixels = np.full((600, 2400, 3), 225, np.uint8)
    for centre in np.random.default_rng(0).integers(0, (2400, 600), (3500, 2)).tolist():
        cv2.circle(pixels, centre, 6, (200, 130, 140), 4, cv2.LINE_AA)
    return pixels


def crop_view(film, left, top=0, blur=(1, 1)):
    return cv2.blur(film[top : top + HEIGHT, left : left + WIDTH], blur)


def create_stream(images):
    return (Frame(number, number / 30, image) for number, image in enumerate(images))


def select_frame_numbers(images):
    return [frame.number for frame in select_frames(create_stream(images))]


@settings(max_examples=8)
@given(st.integers(8, 60), st.integers(0, 4))
def test_pan_is_covered_by_few_overlapping_frames(film, step_px, drift_px):
    lefts = np.arange(0, 720, step_px)
    picks = np.sort(
        lefts[select_frame_numbers(crop_view(film, left, drift_px * number) for number, left in enumerate(lefts))]
    )
    assert picks[0] < 0.08 * WIDTH
    assert picks[-1] > lefts[-1] - 0.08 * WIDTH
    assert np.diff(picks).max() < 0.78 * WIDTH
    assert len(picks) <= (7 if drift_px == 0 else 12)


@pytest.mark.parametrize(("frames_per_s", "is_skipping"), [(30, True), (10, False)])
def test_steady_pan_skips_frames_only_at_a_high_frame_rate(film, frames_per_s, is_skipping, monkeypatch):
    monkeypatch.setattr(frame_selection, "TrackingThumbnail", track := Mock(wraps=frame_selection.TrackingThumbnail))
    frames = [Frame(number, number / frames_per_s, crop_view(film, 8 * number)) for number in range(40)]
    assert max(frame.number for frame in select_frames(frames)) >= 38
    assert track.call_count < 25 if is_skipping else track.call_count == len(frames)


def test_jittery_pause_selects_one_frame(film):
    tremors = np.random.default_rng(0).integers(0, 3, (100, 2))
    assert len(select_frame_numbers(crop_view(film, left, top) for left, top in tremors)) == 1


def test_refocusing_selects_sharpest_frame(film):
    assert select_frame_numbers(crop_view(film, 0, blur=(side, side)) for side in (9, 7, 5, 3, 1, 3, 5, 7)) == [4]


def test_motion_blurred_frames_are_skipped(film):
    jump = [crop_view(film, left, blur=(31, 1)) for left in range(200, 1400, 200)]
    assert select_frame_numbers([crop_view(film, 0)] * 5 + jump + [crop_view(film, 1500)] * 5) == [0, 11]


def test_second_pass_selects_no_frames(film):
    one_way = [crop_view(film, left) for left in range(0, 900, 15)]
    assert len(select_frame_numbers(one_way + one_way[::-1] + one_way)) == len(select_frame_numbers(one_way))


def test_blurred_area_is_reselected_when_sharp(film):
    lefts = range(0, 600, 15)
    picks = select_frame_numbers(
        [crop_view(film, left, blur=(5, 5)) for left in lefts] + [crop_view(film, left) for left in lefts[::-1]]
    )
    assert sum(number >= len(lefts) for number in picks) >= 4


def test_tracking_ignores_moving_rim(film):
    rng = np.random.default_rng(0)

    def add_rim(left):
        centre = np.add(rng.integers(-4, 5, 2), (WIDTH // 2, HEIGHT // 2)).tolist()
        return crop_view(film, left) * cv2.circle(np.zeros((HEIGHT, WIDTH, 3), np.uint8), centre, 90, (1, 1, 1), -1)

    # Each shake uncovers a little film, but only until the rim has been everywhere.
    shaking = [add_rim(0) for _ in range(60)]
    assert len(select_frame_numbers(shaking * 2)) == len(select_frame_numbers(shaking)) <= 3
    lefts = np.arange(0, 600, 10)
    picks = np.sort(lefts[select_frame_numbers(map(add_rim, lefts))])
    assert np.diff([0, *picks, 590]).max() < 0.7 * 180
    assert len(picks) <= 12


@pytest.mark.parametrize("shade", [0, 225])
@pytest.mark.parametrize("size", [(HEIGHT, WIDTH), (2, 2), (8, 2000)])
def test_blank_video_selects_one_frame(shade, size):
    assert select_frame_numbers([np.full((*size, 3), shade, np.uint8)] * 5) == [4]


def test_frames_are_yielded_before_decode_error(film):
    def iter_truncated_frames():
        yield from create_stream([crop_view(film, 0)] * 3)
        raise UnreadableImageError("truncated video")

    picks = select_frames(iter_truncated_frames())
    assert next(picks).number == 0
    with pytest.raises(UnreadableImageError):
        next(picks)


def test_timeout_selects_frame_after_stage_stops(film):
    picker = FrameSelector(timeout_s=0.4)
    images = [crop_view(film, 0)] * 30 + [crop_view(film, 500, blur=(31, 1))] + [crop_view(film, 1000)] * 30
    picked_at = [frame.number for frame in create_stream(images) if picker.add(frame)]
    assert picked_at == pytest.approx([12, 43], abs=1)
    assert picker.finish() == []


def test_retained_frame_count_is_bounded(film):
    picker = FrameSelector()
    alive = weakref.WeakSet()
    for frame in create_stream(crop_view(film, left, top) for top in (0, 300) for left in range(0, 2100, 12)):
        alive.add(frame)
        picker.add(frame)
        assert len(alive) <= MAX_CANDIDATE_COUNT + 1
