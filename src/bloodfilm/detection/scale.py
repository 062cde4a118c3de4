"""The size of a pixel: from the user, from metadata, from the detector, or from the specimen's other photos."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bloodfilm.detection import maps
from bloodfilm.detection.maps import DetectedBoxes
from bloodfilm.domain.arrays import BoolArray, FloatArray, UInt8Array
from bloodfilm.domain.observation import ImageKind, ImageRecord
from bloodfilm.inference.model import DetectorGraph
from bloodfilm.inference.parameters import DetectorConfig
from bloodfilm.io.images.slide import Slide

# The finder reads the scale within a factor of about 2.5 of its own, so these guesses cover 0.01 to 0.8 µm/px.
INITIAL_SCALES = (0.1, 0.3, 0.04, 0.7, 0.015)
TYPICAL_FIELD_UM = (10, 300)  # along a photo's longer side
MAX_PHOTO_SIDE_PX = 10_000
PROBE_PX = 384
LOG_SCALE_TOLERANCE = math.log(1.2)  # the finder's boxes are as good this far from its own scale
MIN_REFERENCE_RED_CELLS = 3
MAX_REFINEMENTS = 3
# Where a scale came from, as images.csv gives it.
BY_USER = "user"
BY_METADATA = "metadata"
BY_SPECIMEN = "specimen"
BY_RED_CELLS = "red cells"
BY_WHITE_CELL = "white cell"


@dataclass(frozen=True)
class DetectorView:
    """The detector's input and output maps for one rectangle of a slide."""

    box: tuple[int, int, int, int]  # left, top, width and height, in slide pixels
    pixels: UInt8Array  # detector input, before padding
    maps: FloatArray
    config: DetectorConfig

    @cached_property
    def candidates(self) -> DetectedBoxes:
        """Boxes in slide pixels, down to `config.candidate_score`."""
        detected = maps.decode_boxes(self.maps, self.config.candidate_score)
        left, top, width, height = self.box
        zoom = (width / self.pixels.shape[1], height / self.pixels.shape[0]) * 2
        return DetectedBoxes(detected.boxes * zoom + (left, top) * 2, detected.kinds, detected.scores)

    def is_confident(self, detected: DetectedBoxes) -> BoolArray:
        """Whether each score reaches the detector's threshold for its class."""
        return detected.scores >= np.take(self.config.min_scores, detected.kinds)


@dataclass(frozen=True)
class ScaleEstimate:
    um_per_px: float
    source: str  # one of the BY_ names; empty where there is none
    shows_blood: bool = True
    note: str = ""
    view: DetectorView | None = None  # a probe at this scale, reused for detection

    @property
    def is_measured(self) -> bool:
        """Whether the scale is accurate enough for values in µm; one from a white cell is not."""
        return self.source not in (BY_WHITE_CELL, "")


@dataclass(frozen=True)
class _ScaleProbe:
    trial_scale: float
    position: tuple[float, float]
    view: DetectorView
    evidence: float
    um_per_px: float

    @property
    def log_error(self) -> float:
        return abs(math.log(self.um_per_px / self.trial_scale))

    @cached_property
    def has_reference_cells(self) -> bool:
        is_confident = self.view.candidates.scores >= self.view.config.clear_score
        return int(np.count_nonzero(self.view.candidates.kinds[is_confident] == maps.RED)) >= MIN_REFERENCE_RED_CELLS

    @property
    def is_sure(self) -> bool:
        return self.has_reference_cells and self.evidence > self.view.config.sure_evidence

    @property
    def rank(self) -> tuple[bool, float]:
        """Sort key: a high-evidence probe with red cells ranks above any without."""
        return self.is_sure, self.evidence

    @property
    def has_cells(self) -> bool:
        detected = self.view.candidates
        return self.has_reference_cells or bool(
            (detected.scores[detected.kinds != maps.RED] >= self.view.config.clear_score).any()
        )


def run_detector(
    slide: Slide, detector: DetectorGraph, box: tuple[int, int, int, int], um_per_px: float
) -> DetectorView:
    zoom = um_per_px / detector.config.um_per_px
    pixels = slide.read_region(*box, (max(1, round(box[2] * zoom)), max(1, round(box[3] * zoom))))
    return DetectorView(box, pixels, detector(maps.pad_input(pixels))["maps"], detector.config)


def _run_probe(slide: Slide, detector: DetectorGraph, trial_scale: float, position: tuple[float, float]) -> _ScaleProbe:
    side = round(PROBE_PX * detector.config.um_per_px / trial_scale)
    width, height = min(side, slide.width), min(side, slide.height)
    box = (round(position[0] * (slide.width - width)), round(position[1] * (slide.height - height)), width, height)
    view = run_detector(slide, detector, box, trial_scale)
    evidence, input_um_per_px = maps.decode_scale(view.maps, detector.config.um_per_px)
    return _ScaleProbe(trial_scale, position, view, evidence, input_um_per_px * view.pixels.shape[1] / width)


def _list_probe_positions(slide: Slide, detector: DetectorGraph, trial_scale: float) -> list[tuple[float, float]]:
    """Return probe positions as fractions of the slide's width and height, nearest to the centre first."""
    side = PROBE_PX * detector.config.um_per_px / trial_scale
    steps = [min(4, int(extent / side / 2 + 0.3)) for extent in (slide.width, slide.height)]
    columns, rows = (
        [0.5 + step / (2 * step_count + 0.5) for step in range(-step_count, step_count + 1)] for step_count in steps
    )
    return sorted(((x, y) for x in columns for y in rows), key=lambda position: math.dist(position, (0.5, 0.5)))


def _iter_probes(slide: Slide, detector: DetectorGraph, trial_scales: tuple[float, ...]) -> Iterator[_ScaleProbe]:
    for trial_scale in trial_scales:
        yield _run_probe(slide, detector, trial_scale, (0.5, 0.5))
    for trial_scale in trial_scales[:2]:
        for position in _list_probe_positions(slide, detector, trial_scale)[1:]:
            yield _run_probe(slide, detector, trial_scale, position)


def _refine_probe(slide: Slide, detector: DetectorGraph, probe: _ScaleProbe) -> _ScaleProbe | None:
    """Rerun `probe` at its estimated scale until it converges. Return None if it does not, or finds no blood."""
    for _ in range(MAX_REFINEMENTS):
        if (
            probe.evidence > detector.config.promising_evidence
            and probe.log_error > LOG_SCALE_TOLERANCE
            and probe.um_per_px < 1.6
        ):
            probe = _run_probe(slide, detector, probe.um_per_px, probe.position)
    return (
        probe
        if probe.log_error < 2 * LOG_SCALE_TOLERANCE
        and probe.evidence > detector.config.min_evidence
        and probe.has_cells
        else None
    )


def _sort_initial_scales(slide: Slide) -> tuple[float, ...]:
    """Return the initial scales, with those that imply a typical field of view first."""
    longer_px = max(slide.width, slide.height)
    if longer_px > MAX_PHOTO_SIDE_PX:
        return INITIAL_SCALES
    min_um, max_um = TYPICAL_FIELD_UM
    return tuple(sorted(INITIAL_SCALES, key=lambda trial_scale: not min_um <= trial_scale * longer_px <= max_um))


def _try_finer_scale(slide: Slide, detector: DetectorGraph, trial_scale: float) -> _ScaleProbe | None:
    """Return a sure probe from the initial scale below `trial_scale`, if a photo would overfill the probe at that.

    The finer scale takes a sixth of the arithmetic, and a full probe is too small to be reused for detection.
    """
    longer_px = max(slide.width, slide.height)
    finer_scales = [scale for scale in INITIAL_SCALES if scale < trial_scale]
    if not (finer_scales and PROBE_PX * detector.config.um_per_px / trial_scale < longer_px <= MAX_PHOTO_SIDE_PX):
        return None
    probe = _refine_probe(slide, detector, _run_probe(slide, detector, max(finer_scales), (0.5, 0.5)))
    if probe and probe.trial_scale in finer_scales:  # an estimate leans towards its trial scale
        probe = _run_probe(slide, detector, probe.um_per_px, probe.position)
    return probe if probe and probe.is_sure else None


def _find_best_probe(slide: Slide, detector: DetectorGraph, stated_scale: float | None) -> _ScaleProbe | None:
    """Return the first converged probe with high evidence, else the best one, else None."""
    trial_scales = _sort_initial_scales(slide)
    if stated_scale:
        trial_scales = (stated_scale, *trial_scales)
    elif probe := _try_finer_scale(slide, detector, trial_scales[0]):
        return probe
    best = None
    for first in _iter_probes(slide, detector, trial_scales):
        probe = _refine_probe(slide, detector, first)
        if probe and (best is None or probe.rank > best.rank):
            best = probe
            # In a large photo, a speck or a single granule can pass for a white cell at quite another scale.
            covers_half = 2 * probe.view.box[2] * probe.view.box[3] > slide.width * slide.height
            if probe.evidence > detector.config.sure_evidence and (probe.has_reference_cells or covers_half):
                break
    return best


def _confirm_expected_scale(slide: Slide, detector: DetectorGraph, expected_um_per_px: float) -> ScaleEstimate | None:
    """Return `expected_um_per_px` as the scale if the cells confirm it, else None. It is based on more red cells."""
    for position in _list_probe_positions(slide, detector, expected_um_per_px):
        probe = _run_probe(slide, detector, expected_um_per_px, position)
        if probe.evidence > detector.config.min_evidence and probe.has_cells:
            is_consistent = probe.log_error < math.log(1.4 if probe.has_reference_cells else 1.8)
            return ScaleEstimate(expected_um_per_px, BY_SPECIMEN, view=probe.view) if is_consistent else None
    return None


def estimate_scale(
    slide: Slide, detector: DetectorGraph, user_um_per_px: float | None = None, expected_um_per_px: float | None = None
) -> ScaleEstimate:
    """Return the scale of `slide`. Its source is empty if the image shows no blood and states no scale.

    Args:
        slide: The image.
        detector: The model's detector.
        user_um_per_px: The user's µm per pixel, which overrides any estimate.
        expected_um_per_px: The µm per pixel of the specimen's other photos.
    """
    if (
        expected_um_per_px
        and not user_um_per_px
        and (confirmed := _confirm_expected_scale(slide, detector, expected_um_per_px))
    ):
        return confirmed
    stated_um_per_px = user_um_per_px or slide.um_per_px
    probe = _find_best_probe(slide, detector, stated_um_per_px)
    source = BY_USER if user_um_per_px else BY_METADATA
    if probe is None:
        return ScaleEstimate(
            stated_um_per_px or INITIAL_SCALES[0], source if stated_um_per_px else "", shows_blood=False
        )
    is_consistent = stated_um_per_px and abs(math.log(stated_um_per_px / probe.um_per_px)) < math.log(
        1.5 if probe.has_reference_cells else 2.5
    )
    if stated_um_per_px and (is_consistent or user_um_per_px):
        note = (
            ""
            if is_consistent
            else f"the given scale disagrees with the cells, which suggest {probe.um_per_px:.2g} µm/px"
        )
        return ScaleEstimate(
            stated_um_per_px,
            source,
            True,
            note,
            probe.view if abs(math.log(stated_um_per_px / probe.trial_scale)) < LOG_SCALE_TOLERANCE else None,
        )
    note = (
        f"the file's scale of {stated_um_per_px:.3g} µm/px disagrees with the cells and was not used"
        if stated_um_per_px
        else ""
    )
    source = BY_RED_CELLS if probe.has_reference_cells else BY_WHITE_CELL
    return ScaleEstimate(
        probe.um_per_px, source, True, note, probe.view if probe.log_error < LOG_SCALE_TOLERANCE else None
    )


# In the logarithm of the scale. The nearest common objectives, 40x and 50x, are this far apart.
LOG_SPECIMEN_TOLERANCE = math.log(1.25)
# So many photos with like scales show that a further objective was used.
MIN_PHOTOS_PER_OBJECTIVE = 3


def _cluster_scales(images: list[ImageRecord]) -> list[float]:
    """Return the median scale of each cluster among one camera's photos, largest cluster first."""
    log_scales = np.sort(np.log([image.um_per_px for image in images if image.um_per_px]))
    scales = []
    min_count = 1
    while len(log_scales):
        support = log_scales.searchsorted(log_scales + LOG_SPECIMEN_TOLERANCE / 2, "right") - log_scales.searchsorted(
            log_scales - LOG_SPECIMEN_TOLERANCE / 2
        )
        group = np.abs(log_scales - log_scales[support.argmax()]) <= LOG_SPECIMEN_TOLERANCE
        if group.sum() < min_count:
            break
        scales.append(math.exp(np.median(log_scales[group])))
        min_count = max(min_count, min(MIN_PHOTOS_PER_OBJECTIVE, int(group.sum())))
        log_scales = log_scales[~group]
    return scales


def _select_expected_scale(image: ImageRecord, objectives: list[float]) -> float | None:
    if not objectives or image.kind is ImageKind.SLIDE or image.scale_source not in (BY_RED_CELLS, BY_WHITE_CELL, ""):
        return None
    if not image.um_per_px:
        return objectives[0]
    log_errors = [abs(math.log(image.um_per_px / scale)) for scale in objectives]
    if min(log_errors) <= LOG_SPECIMEN_TOLERANCE:
        return None
    # A gross error says nothing of which objective was used.
    return objectives[int(np.argmin(log_errors))] if min(log_errors) < 2 * LOG_SPECIMEN_TOLERANCE else objectives[0]


def _get_camera_key(image: ImageRecord) -> frozenset[int | None]:
    return frozenset((image.width, image.height))


def compute_expected_scales(images: Sequence[ImageRecord]) -> list[float | None]:
    """Return, per image of one specimen, the µm per pixel to retry it at, or None if its scale is consistent.

    Photos of equal size, in either orientation, are assumed to share a camera. The retry keeps the expected scale
    only if the cells confirm it, so a single photo at another magnification is unaffected.
    For estimates of 0.1, 0.1, 0.1 and 0.3 µm per pixel, the result is `[None, None, None, 0.1]`.
    """
    by_camera = defaultdict(list)
    for image in images:
        by_camera[_get_camera_key(image)].append(image)
    objectives = {camera: _cluster_scales(camera_images) for camera, camera_images in by_camera.items()}
    return [_select_expected_scale(image, objectives[_get_camera_key(image)]) for image in images]
