"""Finding possible red cells and platelets in a sample of tiles, and cropping them for the networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from bloodfilm.domain.objects import DetectionOrigin
from bloodfilm.inference.parameters import RedCropConfig
from bloodfilm.io.images.slide import Slide
from bloodfilm.red_cells import crops
from bloodfilm.red_cells.crops import LOG_OFFSET, Rectangle, ScaledArea

SHAPE_AREA_UM2 = (4, 60)  # of a fragment, and of the largest cell that the detector misses
BEYOND_BOX_UM = 1.2  # a shape that sticks out of its box by this much is boxed anew
GLASS_KERNEL_UM = 20


@dataclass(frozen=True)
class Candidates:
    boxes: FloatArray  # (n, 4), in slide pixels
    kinds: IntArray  # (n,) Origin; the detector's classes have the same numbers

    def take(self, rows: np.ndarray) -> Candidates:
        return Candidates(self.boxes[rows], self.kinds[rows])

    def select_within(self, rectangle: Rectangle) -> Candidates:
        """Return the candidates whose centres are inside `rectangle`."""
        return self.take(_contains_points(np.array([rectangle]), geometry.compute_centers(self.boxes))[0])


def _contains_points(boxes: np.ndarray, points: FloatArray) -> BoolArray:
    """Return the (n, m) mask of which box contains which point."""
    x, y = points.T
    left, top, right, bottom = boxes.T[..., None]
    return (left <= x) & (x < right) & (top <= y) & (y < bottom)


def _find_isolated_shapes(area: ScaledArea, red_cell_density: float) -> FloatArray:
    """Boxes, in slide pixels, of the stained shapes no larger than a red cell that touch nothing."""
    green = cv2.pyrDown(cv2.extractChannel(area.pixels, 1))
    um_per_px = 2 * area.config.um_per_px
    coarse = green[::4, ::4]
    kernel_size = round(GLASS_KERNEL_UM / um_per_px / 4) | 1
    glass = cv2.morphologyEx(coarse, cv2.MORPH_CLOSE, np.ones((kernel_size, kernel_size), np.uint8))
    glass = cv2.resize(cv2.blur(glass, (kernel_size, kernel_size)), green.shape[::-1])
    stained = green < (glass + np.float32(LOG_OFFSET)) * np.float32(np.exp(-0.4 * red_cell_density)) - LOG_OFFSET
    stats = cv2.connectedComponentsWithStats(stained.view(np.uint8))[2][1:]
    boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])
    area_um2 = stats[:, cv2.CC_STAT_AREA] * um_per_px**2
    is_interior = (boxes[:, :2] > 0).all(axis=1) & (boxes[:, 2:] < green.shape[::-1]).all(axis=1)
    boxes = boxes[is_interior & (area_um2 >= SHAPE_AREA_UM2[0]) & (area_um2 <= SHAPE_AREA_UM2[1])]
    return (2 * boxes + (-1.5, -1.5, 0.5, 0.5)) / np.tile(area.zoom, 2) + np.tile(area.corner, 2)


def complete_candidates(detections: Candidates, area: ScaledArea, red_cell_density: float) -> Candidates:
    """Add the fragments that the detector, trained on round cells, missed, and re-box elongated cells."""
    shapes = _find_isolated_shapes(area, red_cell_density)
    if not len(shapes):
        return detections
    shape_rows, detection_rows = np.nonzero(_contains_points(shapes, geometry.compute_centers(detections.boxes)))
    covered = _contains_points(detections.boxes, geometry.compute_centers(shapes)).any(axis=0)
    missed = ~covered
    missed[shape_rows] = False
    beyond_um = ((shapes[shape_rows] - detections.boxes[detection_rows]) * (-1, -1, 1, 1)).max(axis=1, initial=0)
    beyond_um *= area.zoom[0] * area.config.um_per_px
    is_red = detections.kinds[detection_rows] == DetectionOrigin.RED_CELL
    reboxed = np.zeros(len(shapes), bool)
    reboxed[shape_rows[beyond_um > BEYOND_BOX_UM]] = True
    reboxed[shape_rows[~is_red]] = False
    kept = detections.take(np.delete(np.arange(len(detections.kinds)), detection_rows[reboxed[shape_rows]]))
    kinds = [
        kept.kinds,
        np.full(reboxed.sum(), DetectionOrigin.RED_CELL),
        np.full(missed.sum(), DetectionOrigin.MISSED),
    ]
    return Candidates(np.vstack([kept.boxes, shapes[reboxed], shapes[missed]]), np.concatenate(kinds))


SAMPLE_UM2 = 4e6  # about 40,000 red cells, were the whole slide readable
MIN_WINDOW_UM = 90
MIN_ISOLATED_COUNT = 12  # red cells that overlap no other, in a readable window
MIN_ISOLATED_SHARE = 0.5
_LATTICE = np.array([0.7548776662, 0.5698402910])  # steps that spread any share of a grid evenly


def _count_isolated(window: Candidates) -> int:
    """Count the non-overlapping red cells of `window`; 0 if it is unreadable."""
    boxes = window.boxes[window.kinds == DetectionOrigin.RED_CELL]
    isolated_count = int(((geometry.compute_overlap_ratio(boxes, boxes) > 0.25).sum(axis=1) == 1).sum())
    return isolated_count if isolated_count >= max(MIN_ISOLATED_COUNT, MIN_ISOLATED_SHARE * len(boxes)) else 0


def select_window(
    tile: Rectangle, candidates: Candidates, slide_size: tuple[int, int], um_per_px: float
) -> Rectangle | None:
    """Return the window of `tile` to assess, if any. It is independent of other tiles and their order."""
    left, top, right, bottom = tile
    width, height = right - left, bottom - top
    share = min(1.0, SAMPLE_UM2 / (math.prod(slide_size) * um_per_px**2))
    side_share = min(1.0, max(math.sqrt(share), MIN_WINDOW_UM / um_per_px / math.sqrt(width * height)))
    if (_LATTICE @ (left // width, top // height)) % 1 >= share / side_share**2:
        return None
    window_width, window_height = round(width * side_share), round(height * side_share)
    steps = np.linspace(0, 1, math.ceil(1 / side_share))
    columns = np.rint(left + steps * (width - window_width)).astype(int).tolist()
    rows = np.rint(top + steps * (height - window_height)).astype(int).tolist()
    windows = [(x, y, x + window_width, y + window_height) for y in rows for x in columns]
    counts = [_count_isolated(candidates.select_within(window)) for window in windows]
    return windows[int(np.argmax(counts))] if any(counts) else None


MIN_SQUARE_ASPECT = 0.9  # a box's shorter side over its longer one
COLOUR_SAMPLE = 64  # red cells of a window, at most


@dataclass(frozen=True)
class RedCellTile:
    slide: Slide
    um_per_px: float
    rectangle: Rectangle
    # All detections. White cells are included, since the detector confuses infected cells and clumps with them.
    candidates: Candidates
    is_sampled: bool = False  # only the tile's share of a spread sample is assessed, where the film is readable

    @property
    def slide_size(self) -> tuple[int, int]:
        return self.slide.width, self.slide.height


@dataclass(frozen=True)
class TileCrops:
    """The n objects of one tile."""

    boxes: IntArray  # (n, 4), in whole slide pixels
    origins: IntArray
    is_cut: BoolArray
    pixels: UInt8Array  # (n, size_px, size_px, 3)
    film: FloatArray  # the densities of the tile's typical red cell
    um_per_px: float
    area: ScaledArea


@dataclass(frozen=True)
class _Window:
    """The part of a tile that is assessed."""

    tile: RedCellTile
    rectangle: Rectangle
    area: ScaledArea


def _read_window(tile: RedCellTile, config: RedCropConfig) -> _Window | None:
    rectangle: Rectangle | None = tile.rectangle
    if tile.is_sampled:
        rectangle = select_window(tile.rectangle, tile.candidates, tile.slide_size, tile.um_per_px)
    if rectangle is None or not len(tile.candidates.kinds):
        return None
    return _Window(tile, rectangle, crops.read_area(tile.slide, tile.um_per_px, rectangle, config))


def _sample_red_cells(window: _Window) -> UInt8Array:
    candidates = window.tile.candidates.select_within(window.rectangle)
    red = candidates.boxes[candidates.kinds == DetectionOrigin.RED_CELL]
    return window.area.extract_crops(geometry.compute_centers(red[:: 1 + len(red) // COLOUR_SAMPLE]))


def _estimate_film_colours(windows: Sequence[_Window]) -> list[np.ndarray]:
    samples = [_sample_red_cells(window) for window in windows]
    if not any(map(len, samples)):
        return [crops.USUAL_RED_CELL] * len(windows)
    small = crops.pool_crops(np.concatenate(samples), windows[0].area.config)
    colours = crops.measure_cell_colours(crops.compute_densities(small, crops.estimate_glass(small)))
    return [
        crops.estimate_film_colour(window_colours)
        for window_colours in np.split(colours, np.cumsum([len(sample) for sample in samples])[:-1])
    ]


def _is_cut(boxes: IntArray, origins: IntArray, size: tuple[int, int]) -> BoolArray:
    """Which objects the image's edge cuts. Boxes are loose, so a red cell whose box is still square is whole."""
    at_edge = (boxes[:, :2] <= 0) | (boxes[:, 2:] >= size)
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    is_square = (sides.min(axis=1) >= MIN_SQUARE_ASPECT * sides.max(axis=1)) & (origins == DetectionOrigin.RED_CELL)
    return at_edge.sum(axis=1) > is_square


def _crop_window(window: _Window, film: FloatArray) -> TileCrops | None:
    area = window.area
    size = window.tile.slide_size
    margin = np.array([-1, -1, 1, 1]) * (area.config.size_px / area.zoom[0])
    nearby = window.tile.candidates.select_within(tuple(window.rectangle + margin))
    candidates = complete_candidates(nearby, area, film[1]).select_within(window.rectangle)
    if not len(candidates.kinds):
        return None
    boxes, rows = np.unique(np.clip(np.rint(candidates.boxes), 0, size * 2).astype(int), axis=0, return_index=True)
    origins = candidates.kinds[rows]
    pixels = area.extract_crops(geometry.compute_centers(boxes))
    return TileCrops(
        boxes, origins, _is_cut(boxes, origins, size), pixels, film, area.zoom[0] * area.config.um_per_px, area
    )


def crop_tiles(tiles: Sequence[RedCellTile], config: RedCropConfig) -> list[TileCrops | None]:
    """Return the crops of each tile; None for a tile without candidates."""
    windows = [_read_window(tile, config) for tile in tiles]
    films = iter(_estimate_film_colours([window for window in windows if window]))
    return [_crop_window(window, next(films)) if window else None for window in windows]
