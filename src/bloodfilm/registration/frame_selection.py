"""Tracking the film's motion in a video or a live camera, and selecting the sharp frames that add new film."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from bloodfilm.domain.arrays import BoolArray, ComplexArray, FloatArray, UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.slide import halve_size
from bloodfilm.io.images.video import Frame
from bloodfilm.registration import patches

SHARPNESS_SIDE_PX = 700  # the longest side at which sharpness is measured
THUMBNAIL_SIDE_PX = 256
RIM_INSET_PX = 6
MIN_CONTRAST = 0.006  # of the brightness; bare glass has less
MIN_CORRELATION = 0.5
CORE_FRACTION = 0.58  # of the film's width and height
GRID_PX = 4


def _compute_sharpness(grey: UInt8Array, mask: UInt8Array) -> float:
    """Return the ratio of fine to coarse detail in the weakest direction, since motion blurs only one."""
    smoothed = cv2.GaussianBlur(grey.astype(np.float32), (3, 3), 0)
    height, width = smoothed.shape

    def compute_curvature(dy: int, dx: int) -> float:
        before = smoothed[4 - dy : height - 4 - dy, 4 - dx : width - 4 - dx]
        after = smoothed[4 + dy : height - 4 + dy, 4 + dx : width - 4 + dx]
        return cv2.norm(
            cv2.addWeighted(before, 0.5, after, 0.5, 0), smoothed[4:-4, 4:-4], cv2.NORM_L2, mask[4:-4, 4:-4]
        )

    finest = min(compute_curvature(dy, dx) / math.hypot(dy, dx) for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)))
    return finest / (max(compute_curvature(0, 4), compute_curvature(4, 0)) + 1)


@lru_cache(4)
def _create_taper(width: int, height: int) -> FloatArray:
    return cv2.createHanningWindow((width, height), cv2.CV_32F) ** 0.25


class TrackingThumbnail:
    """A frame's edges at a small size, without the eyepiece's rim."""

    def __init__(self, grey: UInt8Array) -> None:
        while max(grey.shape) > SHARPNESS_SIDE_PX:
            grey = halve_size(grey)
        size = [max(16, round(side * THUMBNAIL_SIDE_PX / max(grey.shape) / 16) * 16) for side in grey.shape[::-1]]
        small = cv2.resize(cv2.blur(grey, (2, 2)), size)
        outline = patches.find_film_outline(small)
        self._mask = (
            np.full_like(small, 255)
            if outline is None
            else patches.create_film_mask(outline, small.shape, RIM_INSET_PX)
        )
        intensity = small.astype(np.float32)
        local_mean = cv2.blur(intensity, (9, 9))
        self.edges = (cv2.GaussianBlur(intensity, (3, 3), 0) - local_mean) / (local_mean + 8) * (self._mask > 0)
        self.is_blank = cv2.meanStdDev(self.edges, mask=self._mask)[1].item() < MIN_CONTRAST
        mask = cv2.resize(self._mask, grey.shape[::-1], interpolation=cv2.INTER_NEAREST)
        self.sharpness = 0.0 if self.is_blank else _compute_sharpness(grey, mask)

    @cached_property
    def _spectrum(self) -> FloatArray:
        return cv2.dft(self.edges * _create_taper(*self.edges.shape[::-1]))

    @cached_property
    def _bounds(self) -> tuple[complex, int]:
        left, top, width, height = cv2.boundingRect(self._mask)
        return complex(left + width / 2, top + height / 2), min(width, height)

    @property
    def span_px(self) -> int:
        """The film's shorter side."""
        return self._bounds[1]

    @cached_property
    def core(self) -> ComplexArray:
        """Points spread evenly over the middle of the film."""
        rows, columns = np.nonzero(self._mask[GRID_PX // 2 :: GRID_PX, GRID_PX // 2 :: GRID_PX])
        centre = self._bounds[0]
        return centre + ((columns + 0.5 + 1j * (rows + 0.5)) * GRID_PX - centre) * CORE_FRACTION

    def contains(self, points: ComplexArray, core_fraction: float) -> BoolArray:
        """Whether each point lies in the central `core_fraction` of the film's width and height."""
        centre = self._bounds[0]
        scaled_points = centre + (points - centre) / core_fraction
        height, width = self._mask.shape
        is_inside = (
            (scaled_points.real >= 0)
            & (scaled_points.real < width)
            & (scaled_points.imag >= 0)
            & (scaled_points.imag < height)
        )
        is_inside[is_inside] = (
            self._mask[scaled_points.imag[is_inside].astype(int), scaled_points.real[is_inside].astype(int)] > 0
        )
        return is_inside

    def _compute_correlation(self, other: TrackingThumbnail, dx: int, dy: int) -> float:
        height, width = self.edges.shape
        self_slice = np.s_[max(0, -dy) : height - max(0, dy), max(0, -dx) : width - max(0, dx)]
        other_slice = np.s_[max(0, dy) : height - max(0, -dy), max(0, dx) : width - max(0, -dx)]
        shared = self._mask[self_slice] & other._mask[other_slice]
        norm = cv2.norm(self.edges[self_slice], mask=shared) * cv2.norm(other.edges[other_slice], mask=shared)
        return float((self.edges[self_slice] * other.edges[other_slice]).sum()) / (norm + 1e-9)

    def locate_in(self, other: TrackingThumbnail) -> complex | None:
        """Return this thumbnail's offset in `other`, or None unless they share about half of their film."""
        if self.edges.shape != other.edges.shape:
            return None
        product = cv2.mulSpectrums(other._spectrum, self._spectrum, 0, conjB=True)
        dx, dy = cv2.minMaxLoc(cv2.idft(product, flags=cv2.DFT_REAL_OUTPUT))[3]
        height, width = self.edges.shape
        dx = (dx + width // 2) % width - width // 2
        dy = (dy + height // 2) % height - height // 2
        return complex(dx, dy) if self._compute_correlation(other, dx, dy) >= MIN_CORRELATION else None


MIN_NEW_FRACTION = 0.03  # of a frame's core, for the frame to be worth picking
MAX_LOST_FRACTION = 0.08  # of a frame's core may leave the view unseen before a frame is picked for it
COVERED_FRACTION = (
    0.76  # of a selected frame's width and height. The next core begins here, so that the two overlap by a third.
)
MIN_RELATIVE_SHARPNESS = 0.6  # of the best sharpness of the last few seconds
RECENT_FRAMES = 90
MIN_REFOCUS_GAIN = 1.2  # times sharper, and film is worth picking again
MIN_REFOCUSED_FRACTION = 0.5  # of a frame's core
MIN_RELATIVE_GAIN = 0.7  # of the most film that a frame would save; the sharpest of those that save this much is picked
SHARPNESS_POWER = 6  # a frame 12% sharper is worth one with twice the new film
GRID_STEP_FRACTION = 0.08  # of the film's span: one frame is held for each step of the stage
REGISTRATION_RANGE_FRACTION = 0.25  # of the film's span, within which a frame is placed against an earlier one
MAX_STEADY_STEP_FRACTION = 0.15  # of the film's span
STEADY_SHARPNESS_TOLERANCE = 0.05
MAX_SKIPPED_INTERVAL_S = 0.045  # a slower video, such as a time lapse, may show a field in one frame only
MAX_CANDIDATE_COUNT = 16
MAX_HISTORY_LENGTH = 64


@dataclass(frozen=True, eq=False)
class _LocatedFrame:
    thumbnail: TrackingThumbnail
    position: complex  # of its top left corner on the film

    def contains(self, points: ComplexArray, core_fraction: float = CORE_FRACTION) -> BoolArray:
        return self.thumbnail.contains(points - self.position, core_fraction)


@dataclass(eq=False)
class _FrameCandidate:
    frame: Frame
    located: _LocatedFrame
    new_points: ComplexArray  # the points of its core that are in the core of no selected frame of about its sharpness
    uncovered_points: ComplexArray  # those of them that are not close beside one either

    @property
    def new_fraction(self) -> float:
        return len(self.new_points) / len(self.located.thumbnail.core)

    def compute_uncovered_fraction(self, still_in_view: _LocatedFrame | None = None) -> float:
        visible_count = np.count_nonzero(still_in_view.contains(self.uncovered_points)) if still_in_view else 0
        return (len(self.uncovered_points) - visible_count) / len(self.located.thumbnail.core)

    @property
    def score(self) -> float:
        return self.new_fraction * self.located.thumbnail.sharpness**SHARPNESS_POWER

    def subtract_coverage(self, selected: _LocatedFrame) -> None:
        is_refocused = self.located.thumbnail.sharpness >= MIN_REFOCUS_GAIN * selected.thumbnail.sharpness
        if not is_refocused or self.new_fraction < MIN_REFOCUSED_FRACTION:
            self.new_points = self.new_points[~selected.contains(self.new_points)]
            self.uncovered_points = self.uncovered_points[~selected.contains(self.uncovered_points, COVERED_FRACTION)]


class FrameSelector:
    """Tracks the stage frame by frame, and selects a frame just before its new film leaves the view.

    Selected frames overlap by about a third, so that they can be registered. Revisited film is selected again only
    if it is sharper or tracking was lost in between.

    Args:
        timeout_s: For a live camera: select the best candidate after this many seconds without a better one.
            By default selection waits for the stage to move, which gives the fewest and sharpest frames.
    """

    def __init__(self, timeout_s: float = math.inf) -> None:
        self._timeout_s = timeout_s
        self._recent_sharpness: deque[float] = deque(maxlen=RECENT_FRAMES)
        self._anchor: _LocatedFrame | None = None
        self._selected: deque[_LocatedFrame] = deque(maxlen=MAX_HISTORY_LENGTH)
        self._candidates: dict[tuple[int, int], _FrameCandidate] = {}
        self._last_improved_s = 0.0
        self._position = 0j  # of the last sharp frame
        self._step_fraction = math.inf  # of the film's span, between the last frame and the sharp one before it

    @property
    def is_blurred(self) -> bool:
        """Whether the last frame was blank, or much less sharp than those before it."""
        return bool(self._recent_sharpness) and self._recent_sharpness[-1] <= self._min_sharpness

    @property
    def is_steady(self) -> bool:
        """Whether the last frame was tracked and sharp, with about the position and focus of the one before."""
        if self._step_fraction > MAX_STEADY_STEP_FRACTION or self.is_blurred:
            return False
        return math.isclose(self._recent_sharpness[-1], self._recent_sharpness[-2], rel_tol=STEADY_SHARPNESS_TOLERANCE)

    @property
    def _min_sharpness(self) -> float:
        return MIN_RELATIVE_SHARPNESS * max(self._recent_sharpness, default=0)

    def add(self, frame: Frame) -> list[Frame]:
        """Process the next frame and return the frames selected now: usually none, and often an earlier one."""
        thumbnail = TrackingThumbnail(frame.grey)
        self._recent_sharpness.append(thumbnail.sharpness)
        position = None if thumbnail.is_blank else self._track_position(thumbnail)
        self._step_fraction = math.inf if position is None else abs(position - self._position) / thumbnail.span_px
        frames = []
        if position is None:
            frames = self.finish()
            self._selected.clear()
            self._anchor = None if thumbnail.is_blank else _LocatedFrame(thumbnail, 0)
        located = _LocatedFrame(thumbnail, position or 0)
        if not self.is_blurred:
            self._add_candidate(frame, located)
        frames += self._select_candidates(
            lambda candidate: candidate.compute_uncovered_fraction(still_in_view=located), MAX_LOST_FRACTION
        )
        if frame.seconds - self._last_improved_s >= self._timeout_s:
            frames += self._select_candidates(_FrameCandidate.compute_uncovered_fraction, MAX_LOST_FRACTION)
        return frames

    def finish(self) -> list[Frame]:
        """The frames still to be picked when the stream ends."""
        return self._select_candidates(self._compute_final_gain, MIN_NEW_FRACTION)

    def _track_position(self, thumbnail: TrackingThumbnail) -> complex | None:
        """Return the frame's position on the film, or None if tracking is lost."""
        if self._anchor is None or (shift := thumbnail.locate_in(self._anchor.thumbnail)) is None:
            return None
        position = self._anchor.position + shift
        range_px = REGISTRATION_RANGE_FRACTION * thumbnail.span_px
        if abs(shift) > range_px / 2 or thumbnail.sharpness > self._anchor.thumbnail.sharpness:
            position = self._correct_drift(thumbnail, position, range_px)
            self._anchor = _LocatedFrame(thumbnail, position)
        return position

    def _correct_drift(self, thumbnail: TrackingThumbnail, position: complex, range_px: float) -> complex:
        """Return `position` re-registered against a nearby selected frame. One that fails is forgotten."""
        for selected in [selected for selected in self._selected if abs(selected.position - position) < range_px]:
            if (shift := thumbnail.locate_in(selected.thumbnail)) is not None:
                return selected.position + shift
            if not self.is_blurred:
                self._selected.remove(selected)
        return position

    def _add_candidate(self, frame: Frame, located: _LocatedFrame) -> None:
        self._position = located.position
        core = located.thumbnail.core + located.position
        candidate = _FrameCandidate(frame, located, core, core)
        for selected in self._selected:
            if abs(selected.position - located.position) < max(located.thumbnail.edges.shape):
                candidate.subtract_coverage(selected)
        steps = located.position / (GRID_STEP_FRACTION * located.thumbnail.span_px)
        grid_cell = (round(steps.real), round(steps.imag))
        current_score = self._candidates[grid_cell].score if grid_cell in self._candidates else 0
        if candidate.score > current_score:
            self._candidates[grid_cell] = candidate
        if candidate.score > 1.1 * current_score:
            self._last_improved_s = frame.seconds
        self._prune_candidates()

    def _compute_final_gain(self, candidate: _FrameCandidate) -> float:
        """Return the candidate's gain if the stream ended now. At the final position, any new film counts."""
        is_at_end = (
            abs(candidate.located.position - self._position) < GRID_STEP_FRACTION * candidate.located.thumbnail.span_px
        )
        return candidate.new_fraction if is_at_end else candidate.compute_uncovered_fraction()

    def _prune_candidates(self) -> None:
        min_sharpness = self._min_sharpness
        useful = [
            (grid_cell, candidate)
            for grid_cell, candidate in self._candidates.items()
            if self._compute_final_gain(candidate) >= MIN_NEW_FRACTION
            and candidate.located.thumbnail.sharpness > min_sharpness
        ]
        self._candidates = dict(sorted(useful, key=lambda item: -item[1].score)[:MAX_CANDIDATE_COUNT])

    def _select_candidates(self, compute_gain: Callable[[_FrameCandidate], float], min_gain: float) -> list[Frame]:
        """Select candidates while one's gain, as a fraction of its core, is at least `min_gain`."""
        frames: list[Frame] = []
        while True:
            gains = {candidate: compute_gain(candidate) for candidate in self._candidates.values()}
            max_gain = max(gains.values(), default=0)
            if max_gain < min_gain:
                return frames
            best = max(
                (candidate for candidate in gains if gains[candidate] >= MIN_RELATIVE_GAIN * max_gain),
                key=lambda candidate: candidate.score,
            )
            frames.append(best.frame)
            self._candidates = {
                grid_cell: candidate for grid_cell, candidate in self._candidates.items() if candidate is not best
            }
            self._selected.append(best.located)
            for candidate in gains:
                candidate.subtract_coverage(best.located)
            self._prune_candidates()


def _skip_steady_frames(frames: Iterable[Frame], selector: FrameSelector) -> Iterator[Frame]:
    """Omit every other frame while `selector` is steady, but never the last."""
    skipped = None
    previous_s = -math.inf
    for frame in frames:
        if skipped is None and selector.is_steady and frame.seconds - previous_s <= MAX_SKIPPED_INTERVAL_S:
            skipped = frame
        else:
            skipped, previous_s = None, frame.seconds
            yield frame
    if skipped:
        yield skipped


def select_frames(frames: Iterable[Frame]) -> Iterator[Frame]:
    """The sharp frames that add new film, roughly in order. A video with nothing to see gives its last frame.

    If `frames` raises UnreadableImageError, the film seen until then is given first.

    Example:
        for frame in select_frames(iter_frames(Path("pan.mp4"))):
            analyze(frame.pixels)
    """
    selector = FrameSelector()
    fallback = []
    has_selection = False
    try:
        for frame in _skip_steady_frames(frames, selector):
            selected_frames = selector.add(frame)
            has_selection = has_selection or bool(selected_frames)
            fallback = [] if has_selection else [frame]
            yield from selected_frames
    except UnreadableImageError:
        yield from selector.finish()
        raise
    yield from selector.finish() or fallback
