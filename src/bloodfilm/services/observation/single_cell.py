"""Observing one cell: a crop's, or one that a person marked in a field."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bloodfilm.detection import maps, tiles
from bloodfilm.detection.scale import DetectorView, ScaleEstimate
from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray
from bloodfilm.domain.cells import Reason
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import Detection
from bloodfilm.inference.model import Model
from bloodfilm.io.images.photo import from_jpeg, to_jpeg
from bloodfilm.io.images.slide import Slide
from bloodfilm.white_cells.classification import classify_without_context
from bloodfilm.white_cells.observation import Box, CellAnalysis, CellRegion, analyze_cell

SEARCH_RADIUS_UM = 200
TYPICAL_CROP_UM = 28
TYPICAL_CELL_UM = 12.5
EMPTY_BOXES = maps.DetectedBoxes(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))


@dataclass(frozen=True)
class CentralCell:
    box: Box
    um_per_px: float
    is_scale_measured: bool
    is_cell: bool
    view: DetectorView | None = None  # of the surroundings; None where they show no blood
    surrounding_boxes: maps.DetectedBoxes = EMPTY_BOXES  # the cells in that view

    def to_region(self, slide: Slide) -> CellRegion:
        return CellRegion(
            slide, self.box, self.um_per_px, self.is_scale_measured, Reason.NONE if self.is_cell else Reason.NO_CELL
        )


def locate_central_cell(slide: Slide, model: Model, scale: ScaleEstimate, anywhere: bool = False) -> CentralCell:
    """The white cell or platelet at the centre of a crop; failing that, with `anywhere`, the nearest white cell."""
    image_center = np.array([slide.width, slide.height]) / 2
    um_per_px = scale.um_per_px if scale.source else TYPICAL_CROP_UM / min(slide.width, slide.height)
    (left, top), (right, bottom) = (image_center - 5 / um_per_px).tolist(), (image_center + 5 / um_per_px).tolist()
    default_box = (left, top, right, bottom)
    if not scale.shows_blood:
        return CentralCell(default_box, um_per_px, scale.is_measured, False)
    corner = np.maximum(image_center - SEARCH_RADIUS_UM / um_per_px, 0).astype(int)
    area = tiles.Tile(*corner.tolist(), *(2 * image_center - corner).astype(int).tolist())
    # Low-score candidates are included, because single-cell mode asserts that there is a cell.
    view = tiles.compute_view(slide, model.detector, scale, area)
    candidates = tiles.clip_to_slide(slide, view.candidates, um_per_px)
    surrounding_boxes = candidates.take(view.is_confident(candidates))
    candidates = candidates.take(candidates.kinds != maps.RED)
    # In radii of each cell, with slack for a small one in a loosely centred crop.
    distances = np.hypot(*(geometry.compute_centers(candidates.boxes) - image_center).T) / (
        geometry.compute_diameters(candidates.boxes) / 2 + 3.5 / um_per_px
    )
    scores = (
        candidates.scores
        * np.where(candidates.kinds == maps.WHITE, 1.5, 1)
        * np.exp(-2 * distances**2)
        * (distances < 1.25)
    )
    if anywhere and not scores.any():
        scores = (candidates.kinds == maps.WHITE) * view.is_confident(candidates) / (1 + distances)
    if not scores.any():
        return CentralCell(default_box, um_per_px, scale.is_measured, False, view, surrounding_boxes)
    box = candidates.boxes[scores.argmax()]
    if not scale.is_measured and candidates.kinds[scores.argmax()] == maps.WHITE:
        # Without a measured scale, accuracy is best at the geometric mean of the estimate and the typical cell size.
        um_per_px = math.sqrt(um_per_px * TYPICAL_CELL_UM / geometry.compute_diameters(box))
    return CentralCell(tuple(box.tolist()), um_per_px, scale.is_measured, True, view, surrounding_boxes)


def is_no_cell(model: Model, detection: Detection) -> bool:
    """Whether the classifier confirms that the crop has no cell. A cell missed by the detector is kept for review."""
    (cell,) = classify_without_context(model.card, [detection]).records()
    return cell.best_guess == "artefact" and not cell.possible_blast


def blank_crop(detection: Detection) -> Detection:
    """Replace the crop with grey; it may show a slide label or request form with the patient's name."""
    grey = np.full_like(from_jpeg(detection.crop.jpeg), 200)
    return replace(detection, crop=replace(detection.crop, jpeg=to_jpeg(grey)))


def classify_central_cell(slide: Slide, model: Model, centre: CentralCell, thorough: bool = False) -> CellAnalysis:
    return analyze_cell(model, centre.to_region(slide), thorough)


LARGE_CELL_UM = 18


def observe_marked_cell(
    model: Model, slide: Slide, point: tuple[float, float], um_per_px: float | None, other_boxes: FloatArray
) -> Detection:
    """Return the detection around `point`, with model outputs, for the reviewer to classify.

    Args:
        model: Model that segments and classifies the cell.
        slide: Image that contains it.
        point: x and y in image pixels.
        um_per_px: Measured scale of the image, or None.
        other_boxes: (n, 4) boxes of the image's other cells, used to estimate a missing scale.
    """
    x, y = point
    if not (0 <= x < slide.width and 0 <= y < slide.height):
        raise BloodfilmError("that point is outside the image")
    typical_diameter_px = (
        float(np.median(geometry.compute_diameters(other_boxes)))
        if len(other_boxes)
        else min(slide.width, slide.height) / 2
    )
    scale = um_per_px or TYPICAL_CELL_UM / typical_diameter_px
    radius_px = LARGE_CELL_UM / 2 / scale
    region = CellRegion(
        slide, (x - radius_px, y - radius_px, x + radius_px, y + radius_px), scale, measured=bool(um_per_px)
    )
    detection = analyze_cell(model, region).detection
    if detection.crop.outline:
        ring = geometry.unpack_outline(detection.crop.outline).cell
        detection = analyze_cell(model, replace(region, box=(*ring.min(axis=0), *ring.max(axis=0)))).detection
    return replace(detection, fault=Reason.ADDED)
