"""Boxes and outlines. A box is left, top, right, bottom, in pixels from the image's top left corner."""

from dataclasses import dataclass

import numpy as np

from bloodfilm.domain.arrays import FloatArray, IntArray
from bloodfilm.domain.errors import BloodfilmError


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[..., 2] - boxes[..., 0], 0) * np.maximum(boxes[..., 3] - boxes[..., 1], 0)


def compute_centers(boxes: np.ndarray) -> FloatArray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_diameters(boxes: np.ndarray) -> FloatArray:
    return np.sqrt(compute_areas(boxes))


def compute_intersection_areas(first: FloatArray | IntArray, second: FloatArray | IntArray) -> FloatArray:
    """(n, m) areas of intersection."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return np.maximum(sides, 0).prod(axis=2)


def compute_iou(first: FloatArray | IntArray, second: FloatArray | IntArray) -> FloatArray:
    """(n, m) intersection over union."""
    intersection = compute_intersection_areas(first, second)
    return intersection / np.maximum(compute_areas(first)[:, None] + compute_areas(second) - intersection, 1e-9)


def compute_overlap_ratio(first: FloatArray | IntArray, second: FloatArray | IntArray) -> FloatArray:
    """(n, m) intersection over the smaller area."""
    return compute_intersection_areas(first, second) / np.maximum(
        np.minimum(compute_areas(first)[:, None], compute_areas(second)), 1e-9
    )


def match_boxes(first: FloatArray | IntArray, second: FloatArray | IntArray, min_iou: float) -> list[tuple[int, int]]:
    """One-to-one pairs of indices with an IoU of at least `min_iou`, best first."""
    scores = compute_iou(first, second)
    pairs: dict[int, int] = {}
    matched: set[int] = set()
    for first_index, second_index in sorted(
        np.argwhere(scores >= min_iou).tolist(), key=lambda indices: -scores[indices[0], indices[1]]
    ):
        if first_index not in pairs and second_index not in matched:
            pairs[first_index] = second_index
            matched.add(second_index)
    return list(pairs.items())


_CELL, _LOBE, _HOLE = range(3)
_CORRUPT_MESSAGE = "a stored outline is damaged"


@dataclass(frozen=True)
class Outline:
    """Rings are (n, 2) arrays of x and y in image pixels, where (0, 0) is the top left corner of the first pixel."""

    cell: FloatArray
    nucleus: list[list[np.ndarray]]  # per part: its outer ring, then its holes


def pack_outline(window: tuple[float, float, float], cell: IntArray, nucleus: list[list[np.ndarray]]) -> bytes:
    """Serialise rings in crop pixels. `window` is the crop's left, top and image pixels per crop pixel."""
    rings = [(_CELL, cell)] + [(_HOLE if index else _LOBE, ring) for part in nucleus for index, ring in enumerate(part)]
    points = np.concatenate([piece for kind, ring in rings for piece in ([(kind, len(ring))], ring)])
    return np.array(window, "<f8").tobytes() + points.astype("<i2").tobytes()


def unpack_outline(packed: bytes) -> Outline:
    if len(packed) < 32 or len(packed) % 4:
        raise BloodfilmError(_CORRUPT_MESSAGE)
    left, top, zoom = np.frombuffer(packed, "<f8", 3)
    points = np.frombuffer(packed, "<i2", offset=24).reshape(-1, 2)
    parts: list[list[np.ndarray]] = []
    while len(points):
        kind, point_count = points[0].tolist()
        if not 0 < point_count < len(points) or (kind == _CELL) == bool(parts):
            raise BloodfilmError(_CORRUPT_MESSAGE)
        if kind != _HOLE:
            parts.append([])
        parts[-1].append(points[1 : 1 + point_count] * zoom + (left, top))
        points = points[1 + point_count :]
    return Outline(parts[0][0], parts[1:])
