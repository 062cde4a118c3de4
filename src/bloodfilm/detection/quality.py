"""Quality assessment of a field, and rejection of tissue sections."""

from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.detection import maps
from bloodfilm.detection.maps import DetectedBoxes
from bloodfilm.detection.scale import DetectorView, ScaleEstimate
from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray
from bloodfilm.domain.observation import QualityHint
from bloodfilm.io.images.slide import Slide

MAX_USABLE_UM_PER_PX = 0.4  # a lymphocyte is then 20 pixels across
MIN_SHARPNESS = 1.47  # of `_compute_sharpness`: a good field, blurred by a further 0.6 µm
NEIGHBOURHOOD_UM = 40  # within which the brightest shade is glass
MIN_ASSESSED_AREA_UM2 = {
    QualityHint.TOO_THICK: 1200,
    QualityHint.TOO_THIN: 6000,
}  # in less, chance decides how close cells lie
# Shares of the lit area. Red cells cover 7% in severe anaemia, and 70% where they all just touch.
THIN_RED_COVER = 0.04
CROWDED_RED_COVER = 0.3  # red cells that lie in heaps are not all found
THICK_RED_COVER = 1.0
THICK_STAIN_COVER = 0.905
# Shares of the stained area.
TISSUE_RED_SHARE = 0.1
TISSUE_FILM_SHARE = 0.3
FILM_RED_UM2 = 2500  # some fifty red cells, which make a film whatever lies beside them
SMALL_IMAGE_UM = 64  # the side of a picture that has room for only a few white cells
FINE_UM_PER_PX = 0.05
MAX_FINE_CONTRAST = 0.015  # of `_compute_fine_contrast`
WIDE_FIELD_UM2 = 100_000  # a film has red cells within this area around any white cell
SPECK_COVER = 0.01


@dataclass(frozen=True)
class _Coverage:
    """Areas within a view, in µm²."""

    lit: float  # inside the eyepiece's rim
    stained: float
    film: float  # stained, and classified as blood by the detector
    red_cells: float


def _measure_red_area_um2(view: DetectorView) -> float:
    detected = view.candidates
    confident = detected.take((detected.kinds == maps.RED) & (detected.scores >= view.config.clear_score))
    um_per_px = view.config.um_per_px * view.pixels.shape[1] / view.box[2]
    return float(np.pi / 4 * geometry.compute_areas(confident.boxes).sum() * um_per_px**2)


def _measure_coverage(view: DetectorView) -> _Coverage:
    """Measure the view's areas. Stain is relative to the local background, to tolerate uneven illumination."""
    height, width = (max(1, side // maps.STRIDE) for side in view.pixels.shape[:2])
    green = cv2.resize(cv2.extractChannel(view.pixels, 1), (width, height), interpolation=cv2.INTER_AREA)
    step_um = maps.STRIDE * view.config.um_per_px
    kernel_size = round(NEIGHBOURHOOD_UM / step_um) | 1
    background = cv2.dilate(green, np.ones((kernel_size, kernel_size), np.uint8))
    dark = (green < 0.15 * green.max()).view(np.uint8)
    is_lit = cv2.morphologyEx(dark, cv2.MORPH_OPEN, np.ones((11, 11), np.uint8)) == 0  # a nucleus is dark, but small
    is_stained = is_lit & (green < 0.88 * background)
    is_film = is_stained & (view.maps[:height, :width, maps.FILM] > 0)
    lit, stained, film = (int(np.count_nonzero(mask)) * step_um**2 for mask in (is_lit, is_stained, is_film))
    return _Coverage(lit, stained, film, _measure_red_area_um2(view))


def _compute_gradient_energy(grey: FloatArray) -> FloatArray:
    return np.square(cv2.Sobel(grey, cv2.CV_32F, 1, 0)) + np.square(cv2.Sobel(grey, cv2.CV_32F, 0, 1))


def _compute_sharpness(view: DetectorView) -> float:
    """Return the ratio of strong-edge gradients before and after a blur, which is invariant to stain and exposure."""
    green = cv2.extractChannel(view.pixels, 1).astype(np.float32)
    blurred = _compute_gradient_energy(cv2.GaussianBlur(green, (0, 0), 2))
    is_edge = blurred >= np.percentile(blurred[::3, ::3], 85)
    return float(np.sqrt(_compute_gradient_energy(green)[is_edge].sum() / (blurred[is_edge].sum() + 1e-6)))


def _compute_fine_contrast(view: DetectorView, slide: Slide) -> float:
    """Contrast in detail that, at the view's scale, would be finer than light can show. 0 if pixels are too coarse."""
    zoom = view.config.um_per_px / FINE_UM_PER_PX
    size = round(view.pixels.shape[1] * zoom), round(view.pixels.shape[0] * zoom)
    if size[0] > 1.8 * view.box[2]:
        return 0.0
    green = cv2.extractChannel(slide.read_region(*view.box, size), 1).astype(np.float32)
    detail = cv2.GaussianBlur(green, (0, 0), 0.8) - cv2.GaussianBlur(green, (0, 0), 1.6)
    rim = np.ones(green.shape, bool)  # a cell that fills a picture leaves the rim smooth, and tissue runs across it
    rim[size[1] // 10 : -size[1] // 10, size[0] // 10 : -size[0] // 10] = False
    return float(np.percentile(np.abs(detail[rim]), 70) / np.percentile(green[::4, ::4], 99).clip(1))


def is_tissue(view: DetectorView, slide: Slide) -> bool:
    """Does a view of `slide` show stained matter that is no blood film? Never where red cells abound.

    Tissue is finely patterned matter that the finder does not know as blood, or a crumb alone on a wide stretch of
    glass. A photo of it may also pass, at a far too fine scale, for one granular white cell; its pattern is then
    finer than a microscope could show.
    """
    if _measure_red_area_um2(view) > min(
        FILM_RED_UM2, TISSUE_RED_SHARE * view.pixels[..., 0].size * view.config.um_per_px**2
    ):
        return False
    coverage = _measure_coverage(view)
    if coverage.red_cells >= TISSUE_RED_SHARE * coverage.stained:
        return False
    if not coverage.red_cells and coverage.lit > WIDE_FIELD_UM2 and coverage.stained < SPECK_COVER * coverage.lit:
        return True
    if coverage.film < TISSUE_FILM_SHARE * coverage.stained and _compute_sharpness(view) > MIN_SHARPNESS:
        return True
    return (
        max(view.pixels.shape) * view.config.um_per_px < SMALL_IMAGE_UM
        and _compute_fine_contrast(view, slide) > MAX_FINE_CONTRAST
    )


def _assess_thickness(coverage: _Coverage) -> QualityHint | None:
    red_cover = coverage.red_cells / max(coverage.lit, 1)
    has_no_gaps = red_cover > CROWDED_RED_COVER and coverage.stained > THICK_STAIN_COVER * coverage.lit
    if red_cover > THICK_RED_COVER or has_no_gaps:
        hint = QualityHint.TOO_THICK
    elif red_cover < THIN_RED_COVER and coverage.stained < 0.3 * coverage.lit:
        hint = QualityHint.TOO_THIN
    else:
        return None
    return hint if coverage.lit >= MIN_ASSESSED_AREA_UM2[hint] else None


def assess_quality(
    slide: Slide, scale: ScaleEstimate, view: DetectorView, detected: DetectedBoxes
) -> tuple[QualityHint, ...]:
    """Return the faults of a field that a retake could fix; empty for a good field.

    Args:
        slide: The field.
        scale: Its estimated scale.
        view: The detector's view of the field, or of a large part of it.
        detected: The cells detected in `view`.
    """
    if not scale.shows_blood or not len(detected.kinds) or is_tissue(view, slide):
        return (QualityHint.NO_BLOOD,)
    if scale.is_measured and scale.um_per_px > MAX_USABLE_UM_PER_PX:
        optics_hint = QualityHint.LOW_POWER
    elif _compute_sharpness(view) < MIN_SHARPNESS:
        return (QualityHint.OUT_OF_FOCUS,)  # blur hides both the red cells and the gaps between them
    else:
        optics_hint = None
    return tuple(hint for hint in (optics_hint, _assess_thickness(_measure_coverage(view))) if hint)
