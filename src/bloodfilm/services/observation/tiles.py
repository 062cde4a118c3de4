"""Observing one tile of an image, and composing the image's overview."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, islice

import cv2
import numpy as np

from bloodfilm.detection import maps, tiles
from bloodfilm.detection.quality import is_tissue
from bloodfilm.detection.scale import DetectorView, ScaleEstimate
from bloodfilm.detection.tiles import Tile
from bloodfilm.domain.arrays import BoolArray, UInt8Array
from bloodfilm.domain.cells import Cell
from bloodfilm.domain.objects import ObservedObjects
from bloodfilm.domain.observation import Detection
from bloodfilm.domain.vocabulary import NOT_COUNTED, PER_100_WHITE, UNIDENTIFIED
from bloodfilm.inference.model import Model
from bloodfilm.io.images.photo import to_jpeg
from bloodfilm.io.images.slide import Slide, resize
from bloodfilm.red_cells import observation
from bloodfilm.red_cells.classification import find_non_white_boxes, find_red_cell_boxes
from bloodfilm.red_cells.extraction import Candidates, RedCellTile
from bloodfilm.services.observation.clumps import mark_clumps
from bloodfilm.services.observation.single_cell import EMPTY_BOXES
from bloodfilm.white_cells.classification import accept_detection, classify_without_context
from bloodfilm.white_cells.nesting import find_nested_detections
from bloodfilm.white_cells.observation import CellRegion, analyze_cells

MAX_SIDE_PX = 1600
MIN_UM_PER_PX = 0.2
UNSEARCHED_COLOR = (150, 150, 150)
BLANK_COLOR = (255, 255, 255)
THICK_COLOR = (255, 170, 0)


def _to_overview_box(slide: Slide, tile: Tile) -> tuple[int, ...]:
    zoom = min(1, MAX_SIDE_PX / max(slide.width, slide.height))
    return tuple(round(edge * zoom) for edge in (tile.left, tile.top, tile.right, tile.bottom))


def render_tile_thumbnail(
    slide: Slide,
    tile: Tile,
    view: DetectorView | None = None,
    thick_mask: BoolArray | None = None,
    shows_blood: bool = False,
) -> UInt8Array | None:
    """Return the tile's overview thumbnail. Tiles without blood are blank, since a scan may include the label."""
    left, top, right, bottom = _to_overview_box(slide, tile)
    if right == left or bottom == top:
        return None
    if view is None or thick_mask is None:
        return np.full((bottom - top, right - left, 3), BLANK_COLOR, np.uint8)
    zoom = view.pixels.shape[1] / view.box[2]
    x = int((tile.left - view.box[0]) * zoom)
    y = int((tile.top - view.box[1]) * zoom)
    tile_slice = np.s_[
        y : y + 1 + int((tile.bottom - tile.top) * zoom), x : x + 1 + int((tile.right - tile.left) * zoom)
    ]
    thumbnail = resize(view.pixels[tile_slice], right - left, bottom - top)
    if not shows_blood:
        thumbnail = np.full_like(thumbnail, BLANK_COLOR)
    skipped = (
        cv2.resize(thick_mask[tile_slice].view(np.uint8), thumbnail.shape[1::-1], interpolation=cv2.INTER_NEAREST) > 0
    )
    thumbnail[skipped] = thumbnail[skipped] // 2 + np.array(THICK_COLOR, np.uint8) // 2
    return thumbnail


class Overview:
    def __init__(self, slide: Slide, scale: ScaleEstimate, is_slide: bool) -> None:
        self.slide = slide
        if is_slide:
            *_, width, height = _to_overview_box(slide, Tile(0, 0, slide.width, slide.height))
            self.pixels = np.full((max(1, height), max(1, width), 3), UNSEARCHED_COLOR, np.uint8)
        else:
            zoom = min(1, MAX_SIDE_PX / max(slide.width, slide.height), scale.um_per_px / MIN_UM_PER_PX)
            size = max(1, round(slide.width * zoom)), max(1, round(slide.height * zoom))
            self.pixels = slide.read_region(0, 0, slide.width, slide.height, size)

    def add(self, tile: Tile, thumbnail: UInt8Array | None) -> None:
        if thumbnail is not None:
            left, top, right, bottom = _to_overview_box(self.slide, tile)
            self.pixels[top:bottom, left:right] = thumbnail

    def to_jpeg(self) -> bytes:
        return to_jpeg(self.pixels, 80)


@dataclass(frozen=True)
class TileSearch:
    """The detector's output for one tile."""

    slide: Slide
    scale: ScaleEstimate
    tile: tiles.Tile
    view: DetectorView | None = None  # None for bare glass
    detected: maps.DetectedBoxes = EMPTY_BOXES
    thumbnail: UInt8Array | None = None  # for a slide's overview

    @property
    def white_cells(self) -> maps.DetectedBoxes:
        """The white-cell candidates, sorted from top to bottom."""
        white = self.detected.take(self.detected.kinds == maps.WHITE)
        return white.take(np.argsort(white.boxes[:, 1], kind="stable"))


@dataclass(frozen=True)
class TileObservation:
    tile: tiles.Tile
    detections: list[Detection] = field(default_factory=list)
    is_typed_white: list[bool] = field(default_factory=list)  # per detection; used by `stop_at`
    red_cells: int = 0
    platelets: int = 0
    objects: ObservedObjects = field(default_factory=ObservedObjects)
    thumbnail: UInt8Array | None = None


def search_tile(
    model: Model, tile: tiles.Tile, slide: Slide, scale: ScaleEstimate, is_slide: bool = False
) -> TileSearch:
    if is_slide and tiles.is_blank_tile(slide, scale, tile):
        return TileSearch(slide, scale, tile, thumbnail=render_tile_thumbnail(slide, tile))
    view = tiles.compute_view(slide, model.detector, scale, tile)
    detected = EMPTY_BOXES if is_tissue(view, slide) else tiles.detect_cells(slide, view, scale, tile)
    if not is_slide:
        return TileSearch(slide, scale, tile, view, detected)
    thick_mask = tiles.compute_thick_mask(view)
    thumbnail = render_tile_thumbnail(
        slide, tile, view, thick_mask, shows_blood=bool((detected.kinds == maps.RED).any())
    )
    return TileSearch(slide, scale, tile, view, tiles.drop_masked(detected, view, thick_mask), thumbnail)


def _select_white_candidates(model: Model, result: TileSearch, objects: ObservedObjects) -> maps.DetectedBoxes:
    candidates = result.white_cells
    return candidates.take(~find_red_cell_boxes(objects.records, candidates.boxes, model.card.red_cells.stain))


def _list_regions(result: TileSearch, white_cells: maps.DetectedBoxes) -> list[CellRegion]:
    scale = result.scale
    return [CellRegion(result.slide, box, scale.um_per_px, scale.is_measured) for box in white_cells.boxes.tolist()]


def _build_observation(
    model: Model,
    result: TileSearch,
    white_cells: maps.DetectedBoxes,
    regions: list[CellRegion],
    classified: list[tuple[Detection, Cell]],
    objects: ObservedObjects,
) -> TileObservation:
    _, red_cells, platelets = np.bincount(result.detected.kinds, minlength=3).tolist()
    detections = []
    cells = []
    mark_clumps(model, objects, regions, [detection for detection, _ in classified])
    # The white-cell classifier takes dense red cells, late parasite stages and giant platelets for white cells.
    is_lymphoid = np.array([cell.possible_blast or cell.best_guess == "lymphocyte" for _, cell in classified], bool)
    is_non_white = find_non_white_boxes(objects.records, white_cells.boxes, is_lymphoid, model.card.red_cells.stain)
    for (detection, cell), score in compress(zip(classified, white_cells.scores.tolist(), strict=True), ~is_non_white):
        if accepted_detection := accept_detection(model.card, detection, cell, score):
            detections.append(accepted_detection)
            cells.append(cell)
        else:
            platelets += cell.best_guess == "platelet"
    is_kept = ~find_nested_detections(detections, [cell.possible_blast for cell in cells])
    detections = list(compress(detections, is_kept))
    uncounted_types = (UNIDENTIFIED, *PER_100_WHITE, *NOT_COUNTED)
    is_typed_white = [cell.cell_type not in uncounted_types for cell in compress(cells, is_kept)]
    return TileObservation(result.tile, detections, is_typed_white, red_cells, platelets, objects, result.thumbnail)


def _to_red_cell_input(result: TileSearch, is_slide: bool) -> RedCellTile:
    detected = Candidates(result.detected.boxes, result.detected.kinds)
    tile = result.tile
    corners = (tile.left, tile.top, tile.right, tile.bottom)
    return RedCellTile(result.slide, result.scale.um_per_px, corners, detected, is_sampled=is_slide)


def observe_tiles(model: Model, searches: Sequence[TileSearch], is_slide: bool = False) -> list[TileObservation]:
    """Classify the cells of several tiles, possibly of different images, in one batch."""
    red_observations = observation.observe_tiles(model, [_to_red_cell_input(result, is_slide) for result in searches])
    candidates = list(map(partial(_select_white_candidates, model), searches, red_observations, strict=True))
    regions_by_tile = list(map(_list_regions, searches, candidates, strict=True))
    detections = [cell.detection for cell in analyze_cells(model, list(chain.from_iterable(regions_by_tile)))]
    classified = zip(detections, classify_without_context(model.card, detections).records(), strict=True)
    return [
        _build_observation(model, result, white_cells, regions, list(islice(classified, len(regions))), objects)
        for result, white_cells, regions, objects in zip(
            searches, candidates, regions_by_tile, red_observations, strict=True
        )
    ]


def observe_slide_tile(model: Model, tile: tiles.Tile, slide: Slide, scale: ScaleEstimate) -> TileObservation:
    return observe_tiles(model, [search_tile(model, tile, slide, scale, is_slide=True)], is_slide=True)[0]
