"""Tiled detection, with bounded memory and no duplicates at tile seams."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np

from bloodfilm.detection import maps
from bloodfilm.detection.scale import MIN_REFERENCE_RED_CELLS, DetectorView, ScaleEstimate, run_detector
from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import BoolArray, FloatArray
from bloodfilm.inference.model import DetectorGraph
from bloodfilm.io.images.slide import Slide

TILE_PX = 896  # in detector input pixels, without the margin
MARGIN_PX = 48  # wider than a cell's radius
SEAM_UM = 2.0  # a white cell this near a seam is found by both tiles, and one of the two is dropped
HALF_RED_CELL_UM = 4.2
BLOCK_UM = 44
MIN_BACKGROUND_FRACTION = 0.07  # share of a readable area
MIN_BACKGROUND_LEVEL = 70
THUMBNAIL_UM = 3.2
MIN_NUCLEATED_UM = 4.0  # platelets and parasites are as purple as a nucleus, but smaller
RED_CELL_RIM_UM = 2.5  # from the centre, which is pale
_COLOUR_SAMPLE_OFFSETS_PX = np.array([(x, y) for x in (-2, 0, 2) for y in (-2, 0, 2)])


@dataclass(frozen=True)
class Tile:
    """A rectangle in slide pixels. It owns the cells whose centres it holds."""

    left: int
    top: int
    right: int
    bottom: int


def iter_tiles(slide: Slide, detector: DetectorGraph, scale: ScaleEstimate, shift: int = 0) -> Iterator[Tile]:
    """A grid over the slide, row by row. `shift` moves the grid, to check that it does not matter."""
    side = round(TILE_PX * detector.config.um_per_px / scale.um_per_px)

    def list_edges(extent: int) -> list[int]:
        return [0, *(edge for edge in range(shift % side or side, extent - side // 8, side)), extent]

    columns = list_edges(slide.width)
    rows = list_edges(slide.height)
    for top, bottom in pairwise(rows):
        for left, right in pairwise(columns):
            yield Tile(left, top, right, bottom)


def compute_view(slide: Slide, detector: DetectorGraph, scale: ScaleEstimate, tile: Tile) -> DetectorView:
    margin = round(MARGIN_PX * detector.config.um_per_px / scale.um_per_px)
    left = max(0, tile.left - margin)
    top = max(0, tile.top - margin)
    area = (left, top, min(slide.width, tile.right + margin) - left, min(slide.height, tile.bottom + margin) - top)
    return scale.view if scale.view and scale.view.box == area else run_detector(slide, detector, area, scale.um_per_px)


def clip_to_slide(slide: Slide, detected: maps.DetectedBoxes, um_per_px: float) -> maps.DetectedBoxes:
    """Boxes cut to the slide. A red cell that lies mostly outside it loses its score, and so is not counted."""
    boxes = np.clip(detected.boxes, 0, (slide.width, slide.height) * 2)
    visible_fraction = np.minimum(1, (boxes[:, 2:] - boxes[:, :2]).min(axis=1) * um_per_px / HALF_RED_CELL_UM)
    return maps.DetectedBoxes(
        boxes,
        detected.kinds,
        np.where(detected.kinds == maps.RED, detected.scores * visible_fraction**3, detected.scores),
    )


def _measure_purple(view: DetectorView, points: FloatArray) -> FloatArray:
    """Return the log ratio of red and blue to green around each of the (n, 2) `points`, in slide pixels."""
    centres = ((points - view.box[:2]) * view.pixels.shape[1] / view.box[2]).astype(int)
    x, y = np.clip(centres[:, None] + _COLOUR_SAMPLE_OFFSETS_PX, 0, np.array(view.pixels.shape[1::-1]) - 1).T
    return np.log(view.pixels[y, x].mean(axis=0) + 8) @ (0.5, -1, 0.5)


def promote_nucleated(detected: maps.DetectedBoxes, view: DetectorView, um_per_px: float) -> maps.DetectedBoxes:
    """Raise the score of each white-cell candidate whose centre is far more purple than the view's red cells.

    The detector scores a small lymphoblast without visible cytoplasm no higher than a dense red cell.
    """
    config = view.config
    is_weak = (detected.kinds == maps.WHITE) & (detected.scores < config.nucleated_score)
    is_weak &= geometry.compute_diameters(detected.boxes) * um_per_px > MIN_NUCLEATED_UM
    is_red = (detected.kinds == maps.RED) & view.is_confident(detected)
    if not is_weak.any() or is_red.sum() < MIN_REFERENCE_RED_CELLS:
        return detected
    centres = geometry.compute_centers(detected.boxes)
    reference = np.quantile(_measure_purple(view, centres[is_red] + (RED_CELL_RIM_UM / um_per_px, 0)), 0.9)
    is_weak[is_weak] = _measure_purple(view, centres[is_weak]) > reference + config.min_nuclear_contrast
    return replace(detected, scores=np.where(is_weak, config.nucleated_score, detected.scores))


def detect_cells(slide: Slide, view: DetectorView, scale: ScaleEstimate, tile: Tile) -> maps.DetectedBoxes:
    """Return the confident detections that `tile` owns, clipped to the slide."""
    detected = promote_nucleated(clip_to_slide(slide, view.candidates, scale.um_per_px), view, scale.um_per_px)
    centres = geometry.compute_centers(detected.boxes)
    seam_margin = (detected.kinds[:, None] == maps.WHITE) * SEAM_UM / scale.um_per_px
    is_owned = (
        (centres + seam_margin >= (tile.left, tile.top)) & (centres - seam_margin < (tile.right, tile.bottom))
    ).all(axis=1)
    return detected.take(is_owned & view.is_confident(detected) & (geometry.compute_areas(detected.boxes) >= 1))


def is_blank_tile(slide: Slide, scale: ScaleEstimate, tile: Tile) -> bool:
    """Whether the tile's thumbnail is uniform. A single cell is enough to make it non-uniform."""
    thumbnail = slide.read_thumbnail(
        tile.left, tile.top, tile.right - tile.left, tile.bottom - tile.top, THUMBNAIL_UM / scale.um_per_px
    )
    return (
        thumbnail is not None and cv2.morphologyEx(thumbnail, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max() < 14
    )


def compute_thick_mask(view: DetectorView) -> BoolArray:
    """Per pixel of the view: does almost no glass show between the cells around it?

    Glass is the one even, brightest shade of a neighbourhood, so the test holds under any lamp and stain.
    """
    height, width = view.pixels.shape[:2]
    green = cv2.resize(
        cv2.extractChannel(view.pixels, 1), (-(-width // 3), -(-height // 3)), interpolation=cv2.INTER_AREA
    )
    block = round(BLOCK_UM / view.config.um_per_px / 3) | 1
    brightest = cv2.dilate(cv2.blur(green, (2, 2)), np.ones((block, block), np.uint8))
    is_background = (green > 0.88 * brightest) & (brightest > MIN_BACKGROUND_LEVEL)
    thick = cv2.blur(is_background.view(np.uint8) * np.uint8(255), (block, block)) < MIN_BACKGROUND_FRACTION * 255
    # Beside a brighter patch a thin band always fails; only a wide area is thick.
    thick = cv2.morphologyEx(thick.view(np.uint8), cv2.MORPH_OPEN, np.ones((block * 3 // 2 | 1,) * 2, np.uint8))
    return cv2.resize(thick, (width, height), interpolation=cv2.INTER_NEAREST) > 0


def drop_masked(detected: maps.DetectedBoxes, view: DetectorView, mask: BoolArray) -> maps.DetectedBoxes:
    """Return the detections whose centres are not on `mask`, a mask over the view's pixels."""
    points = (geometry.compute_centers(detected.boxes) - view.box[:2]) * mask.shape[1] / view.box[2]
    x, y = np.clip(points.astype(int), 0, np.array(mask.shape[::-1]) - 1).T
    return detected.take(~mask[y, x])


class SeamDeduplicator:
    """Drops white cells that an adjacent tile has already detected."""

    def __init__(self) -> None:
        self._boxes = np.zeros((0, 4))

    def mark_new(self, boxes: FloatArray, tile: Tile) -> BoolArray:
        """Which of a tile's boxes are new. Tiles must come row by row."""
        self._boxes = self._boxes[self._boxes[:, 3] > tile.top]
        is_new = geometry.compute_overlap_ratio(boxes, self._boxes).max(axis=1, initial=0) <= 0.6
        self._boxes = np.vstack([self._boxes, boxes[is_new]])
        return is_new
