"""Deduplication of detections across overlapping images."""

from dataclasses import dataclass

import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import BoolArray, ComplexArray, FloatArray, IntArray
from bloodfilm.registration.geometry import OverlapLayout, SpecimenOverlaps, compute_depths_px, to_complex

MAX_SAME_CELL_DISTANCE = 0.55  # between two detections of one cell, in cell widths; touching cells are 1 apart
WHOLE_RED_CELL_UM = 4.5  # a red cell this far inside an image is whole in it
_DEPTH_GRADE_COUNT = 3  # up to that depth; a cell is often not detected in an image that shows little of it


@dataclass(frozen=True)
class WhiteCellBoxes:
    """A specimen's white-cell detections, one row each."""

    images: IntArray  # (n,) image ids
    boxes: FloatArray  # (n, 4) left, top, right and bottom in the image's pixels
    is_whole: BoolArray  # (n,) not cut by the image's edge
    quality: FloatArray  # (n,) higher is better
    is_separate: BoolArray  # (n,) marked by a reviewer as not a duplicate


def _group_rows_by_image(images: IntArray, layout: OverlapLayout) -> dict[int, np.ndarray]:
    """The rows of each image that overlaps another."""
    order = np.argsort(images, kind="stable")
    ids, starts = np.unique(images[order], return_index=True)
    rows = zip(ids.tolist(), np.split(order, starts)[1:], strict=True)
    return {image: image_rows for image, image_rows in rows if image in layout.ranks}


def _find_coincident_pairs(
    layout: OverlapLayout, rows: dict[int, np.ndarray], cell_boxes: FloatArray
) -> list[tuple[float, int, int]]:
    """Return (distance in cell widths, row, row) for each pair of detections that coincide on the film."""
    centres = to_complex(geometry.compute_centers(cell_boxes))
    widths = (cell_boxes[:, 2:] - cell_boxes[:, :2]).max(axis=1)
    pairs: list[tuple[float, int, int]] = []
    for image, image_rows in rows.items():
        neighbours = layout.find_neighbors(image)
        neighbor_rows = [rows.get(other, image_rows[:0]) for other in neighbours.images]
        others = np.concatenate(neighbor_rows)
        neighbor_indices = np.repeat(np.arange(len(neighbor_rows)), [len(entry_rows) for entry_rows in neighbor_rows])
        max_widths = np.maximum(
            np.abs(neighbours.turns)[neighbor_indices, None] * widths[image_rows], widths[others, None]
        )
        distances = (
            np.abs(neighbours.project_points(centres[image_rows])[neighbor_indices] - centres[others, None])
            / max_widths
        )
        other_rows, self_rows = np.nonzero(distances < MAX_SAME_CELL_DISTANCE)
        pair_distances = distances[other_rows, self_rows]
        pairs += zip(pair_distances.tolist(), image_rows[self_rows].tolist(), others[other_rows].tolist(), strict=True)
    return pairs


def _cluster_detections(pairs: list[tuple[float, int, int]], images: list[int]) -> list[list[int]]:
    """Return the rows of each cell, merging the closest pairs first. A cell has at most one row per image."""
    cells = {row: {images[row]: row} for pair in pairs for row in pair[1:]}  # by row: its cell's rows, by image
    for _, first, second in sorted(pairs):
        if cells[first] is not cells[second] and cells[first].keys().isdisjoint(cells[second]):
            cells[first].update(cells[second])
            cells.update(dict.fromkeys(cells[second].values(), cells[first]))
    return [list(cell.values()) for row, cell in cells.items() if row == next(iter(cell.values()))]


def _is_clear_of_rim(layout: OverlapLayout, rows: dict[int, np.ndarray], cell_boxes: FloatArray) -> BoolArray:
    is_clear = np.ones(len(cell_boxes), bool)
    for image, image_rows in rows.items():
        depths = compute_depths_px(
            layout.footprints[image].extents, to_complex(geometry.compute_centers(cell_boxes[image_rows]))
        )
        is_clear[image_rows] = depths > 0.52 * geometry.compute_diameters(cell_boxes[image_rows])
    return is_clear


def select_representative_rows(matches: SpecimenOverlaps, detections: WhiteCellBoxes) -> IntArray:
    """Return, per detection, the row that is counted for its cell: the best complete detection."""
    counted = np.arange(len(detections.images))
    layout = OverlapLayout(matches)
    rows = _group_rows_by_image(np.where(detections.is_separate, -1, detections.images), layout)
    images = detections.images.tolist()
    is_whole = detections.is_whole & _is_clear_of_rim(layout, rows, detections.boxes)

    def rank_detection(row: int) -> tuple[bool, bool, float, int]:
        return is_whole[row], detections.is_whole[row], detections.quality[row], -layout.ranks[images[row]]

    for cell in _cluster_detections(_find_coincident_pairs(layout, rows, detections.boxes), images):
        counted[cell] = max(cell, key=rank_detection)
    return counted


def _compute_priorities(layout: OverlapLayout, images: list[int], points: ComplexArray) -> IntArray:
    """Return (images, points) priorities: how much of a cell at the point each image shows, then image rank."""
    footprints = [layout.footprints[image] for image in images]
    reach = np.array([footprint.extents for footprint in footprints])
    depths_um = compute_depths_px(reach[:, None], points) * np.array(
        [[footprint.um_per_px] for footprint in footprints]
    )
    is_visible = depths_um >= 0
    is_visible[0] = True
    grades = is_visible + (_DEPTH_GRADE_COUNT * np.clip(depths_um / WHOLE_RED_CELL_UM, 0, 1)).astype(int)
    return grades * len(layout.ranks) - np.array([[layout.ranks[image]] for image in images])


def mark_counted_objects(matches: SpecimenOverlaps, images: IntArray, centres: FloatArray) -> BoolArray:
    """Which red cells and platelets count. Each piece of film belongs to one image, and only that image's count.

    Args:
        matches: The specimen's overlaps.
        images: (n,) the id of each cell's image.
        centres: (n, 2) x and y in that image's pixels.

    Returns:
        An (n,) mask.
    """
    is_counted = np.ones(len(images), bool)
    layout = OverlapLayout(matches)
    for image, image_rows in _group_rows_by_image(images, layout).items():
        neighbours = layout.find_neighbors(image)
        points = to_complex(centres[image_rows]).astype(np.complex64)
        priorities = _compute_priorities(
            layout, [image, *neighbours.images], np.vstack([points, neighbours.project_points(points)])
        )
        is_counted[image_rows] = priorities.argmax(axis=0) == 0
    return is_counted
