"""Outlines, measurements and nuclear lobes from the masks, and the nucleus's convex hull (Tavakoli et al. 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.domain.arrays import FloatArray, IntArray, UInt8Array
from bloodfilm.domain.vocabulary import TYPE_HEAD, get_subtype_head
from bloodfilm.inference.card import ModelCard
from bloodfilm.white_cells.probabilities import compute_head

_CORNERS = np.ones((2, 2), np.uint8)
_MIN_PART_SHARE = 0.03  # of the nucleus
_MIN_RING_PX2 = 12


@dataclass(frozen=True)
class CellShape:
    """Rings of (x, y) on the corners of crop pixels, and the masks that they bound."""

    cell: IntArray
    nucleus: list[list[np.ndarray]]
    cell_mask: UInt8Array
    nucleus_mask: UInt8Array


def _find_rings(mask: UInt8Array, mode: int) -> tuple[tuple[np.ndarray, ...], IntArray]:
    # Contours pass through the centres of edge pixels; on a mask grown by one they pass through the corners.
    dilated = cv2.dilate(cv2.copyMakeBorder(mask, 0, 1, 0, 1, cv2.BORDER_CONSTANT), _CORNERS)
    return cv2.findContours(dilated, mode, cv2.CHAIN_APPROX_SIMPLE)


def _simplify_ring(ring: IntArray) -> IntArray:
    return cv2.approxPolyDP(ring, 0.5, True)[:, 0]


def _find_parts(nucleus: UInt8Array) -> list[list[np.ndarray]]:
    """Each part of a nucleus as its outer ring and then its holes, without specks."""
    rings, tree = _find_rings(nucleus, cv2.RETR_CCOMP)
    if not rings:
        return []
    areas = [cv2.contourArea(ring) for ring in rings]
    parents = tree[0, :, 3].tolist()
    min_area = max(_MIN_RING_PX2, _MIN_PART_SHARE * max(areas))
    parts = {
        index: [_simplify_ring(ring)]
        for index, ring in enumerate(rings)
        if parents[index] < 0 and areas[index] >= min_area
    }
    for ring, area, parent in zip(rings, areas, parents, strict=True):
        if parent in parts and area >= _MIN_RING_PX2:
            parts[parent].append(_simplify_ring(ring))
    return list(parts.values())


def trace_cell(logits: FloatArray, size: int, box: Sequence[float] | None = None) -> CellShape | None:
    """Trace the largest cell in (2, h, w) `logits` of cell and nucleus, on a grid of `size` and inside `box`."""
    cell, nucleus = ((cv2.resize(plane, (size, size)) > 0).view(np.uint8) for plane in logits)
    if box:
        left, top, right, bottom = (max(0, round(edge)) for edge in box)
        cell[:top] = cell[bottom:] = cell[:, :left] = cell[:, right:] = 0
    ring = max(_find_rings(cell, cv2.RETR_EXTERNAL)[0], key=cv2.contourArea, default=None)
    if ring is None or cv2.contourArea(ring) < _MIN_RING_PX2:
        return None
    filled = cv2.fillPoly(np.zeros((size + 1, size + 1), np.uint8), [ring], 1)
    cell = filled[:-1, :-1] & filled[1:, 1:]
    nucleus = nucleus & cell
    return CellShape(_simplify_ring(ring), _find_parts(nucleus), cell, nucleus)


def _compute_circularity(area: float, rings: list[np.ndarray]) -> float:
    # A staircase of pixels is longer than the curve that it follows.
    length = sum(cv2.arcLength(cv2.approxPolyDP(ring, 1.0, True), True) for ring in rings)
    return round(min(1.0, 4 * math.pi * area / max(length, 1) ** 2), 3)


def measure(shape: CellShape, um_per_px: float | None) -> dict[str, float]:
    """Values in µm are left out without a scale. `nc_ratio` is nucleus area over cell area."""
    cell = cv2.countNonZero(shape.cell_mask)
    nucleus = cv2.countNonZero(shape.nucleus_mask)
    values = {"circularity": _compute_circularity(cell, [shape.cell])}
    if um_per_px:
        values["cell_area_um2"] = round(cell * um_per_px**2, 1)
        values["diameter_um"] = round(2 * math.sqrt(cell / math.pi) * um_per_px, 1)
    if shape.nucleus:
        rings = [ring for part in shape.nucleus for ring in part]
        values["nc_ratio"] = round(nucleus / max(cell, 1), 3)
        values["nucleus_circularity"] = _compute_circularity(nucleus, rings)
        hull = cv2.contourArea(cv2.convexHull(np.concatenate(rings)))
        values["nucleus_solidity"] = round(min(1.0, nucleus / max(hull, 1)), 3)
        if um_per_px:
            values["nucleus_area_um2"] = round(nucleus * um_per_px**2, 1)
    return values


# A neck parts two lobes when it is narrower than this share of the lobes beside it.
DEFAULT_NECK_RATIO = 0.45
MARGIN_PX = 3
CLEFT = 0.4  # a pixel is no chromatin if it is this far from the nucleus's shade towards the cytoplasm's
MIN_CONTRAST = 1.3  # of those two shades; with less, as under a basophil's granules, no cleft can be seen
MAX_HOLE_SHARE = 0.03  # of the nucleus's area: a smaller hole is pale chromatin
MIN_LOBE_WIDTH = 0.4  # of the widest lobe's width
SEARCH_RADIUS = 1.2  # in half widths of the widest lobe: how far from a neck its lobes are looked for


def compute_neck_ratios(card: ModelCard, logits: FloatArray) -> FloatArray:
    """Return each cell's neck ratio for lobe counting, from (cells, n) `logits` of all the card's heads."""
    subtypes = get_subtype_head("neutrophil")
    if not {TYPE_HEAD, subtypes} <= card.heads.keys():
        return np.full(len(logits), DEFAULT_NECK_RATIO)
    # Overlapping lobes hide their neck, and a band may narrow without separating.
    curve = card.calibration.white_cells.neck_by_segmented_probability
    neutrophil_ratios = np.interp(compute_head(card, subtypes, logits).get_probabilities("segmented"), *curve)
    return np.where(
        compute_head(card, TYPE_HEAD, logits).top_labels == "neutrophil", neutrophil_ratios, DEFAULT_NECK_RATIO
    )


def _remove_clefts(green: UInt8Array, cell: UInt8Array, nucleus: UInt8Array) -> UInt8Array:
    """Return `nucleus` without the pale clefts between its lobes, which are too fine for its outline."""
    dark = cv2.mean(green, nucleus)[0]
    pale = cv2.mean(green, cell - nucleus)[0]
    if pale <= MIN_CONTRAST * dark:
        return nucleus
    chromatin = nucleus & (green < round(dark + CLEFT * (pale - dark)))
    max_hole_area = MAX_HOLE_SHARE * cv2.countNonZero(nucleus)
    rings, _ = cv2.findContours(chromatin, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    holes = [ring for ring in rings if 0 < cv2.contourArea(ring, oriented=True) < max_hole_area]  # holes are positive
    return cv2.fillPoly(chromatin, holes, [1]) if holes else chromatin


def count_lobes(pixels: UInt8Array, cell: UInt8Array, nucleus: UInt8Array, neck: float = DEFAULT_NECK_RATIO) -> int:
    """Count the components of a nucleus after cutting its necks and clefts.

    Args:
        pixels: The (side, side, 3) RGB crop.
        cell: Its (side, side) uint8 mask of the cell, 0 or 1.
        nucleus: Likewise of the nucleus, which lies inside the cell.
        neck: The share of its lobes' width under which a neck parts them.

    Example:
        `count_lobes(pixels, shape.cell_mask, shape.nucleus_mask)` is 2 for two discs that just touch.
    """
    x, y, width, height = cv2.boundingRect(nucleus)
    window = np.s_[max(0, y - MARGIN_PX) : y + height + MARGIN_PX, max(0, x - MARGIN_PX) : x + width + MARGIN_PX]
    chromatin = nucleus[window]
    if neck >= DEFAULT_NECK_RATIO:  # in a sure band, a pale streak is open chromatin
        chromatin = _remove_clefts(cv2.extractChannel(pixels[window], 1), cell[window], chromatin)
    depth = cv2.distanceTransform(chromatin, cv2.DIST_L2, 5)
    max_depth = min(float(depth.max()), len(nucleus))
    kernel_size = 2 * round(SEARCH_RADIUS * max_depth) + 1
    is_core = depth > neck * cv2.dilate(depth, np.ones((kernel_size, kernel_size), np.uint8))
    is_peak = (depth >= cv2.dilate(depth, np.ones((5, 5), np.uint8))) & (depth >= MIN_LOBE_WIDTH * max_depth)
    _, cores = cv2.connectedComponents(is_core.view(np.uint8))
    return max(1, len(set(cores[is_core & is_peak].tolist())))


def segment_nuclei(pixels: np.ndarray) -> np.ndarray:
    """A classical mask of the nuclei in an RGB crop, 0 or 255."""
    means = pixels.mean(axis=(0, 1)) + 1e-6
    light = np.clip(pixels * (means.mean() / means / 255), 0, 1).astype(np.float32)
    brightest = light.max(axis=2)
    black = 1 - brightest
    magenta = 1 - light[..., 1] / np.maximum(brightest, 1e-6)
    saturation = cv2.cvtColor(light, cv2.COLOR_RGB2HLS)[..., 2]
    score = np.maximum(0, np.minimum(magenta, saturation) - np.maximum(0, black - magenta))
    score = cv2.GaussianBlur(cv2.convertScaleAbs(score, alpha=255), (5, 5), 0)
    _, parts, stats, _ = cv2.connectedComponentsWithStats(cv2.threshold(score, 0, 1, cv2.THRESH_OTSU)[1])
    areas = np.concatenate([[0], stats[1:, cv2.CC_STAT_AREA]])
    return ((areas > 0) & (areas >= areas.max() / 10))[parts].astype(np.uint8) * 255


def add_hull_channel(pixels: np.ndarray) -> np.ndarray:
    """RGB and, as a fourth channel, the hull."""
    hull = np.zeros(pixels.shape[:2], np.uint8)
    points = cv2.findNonZero(segment_nuclei(pixels))
    return np.dstack([pixels, hull if points is None else cv2.fillConvexPoly(hull, cv2.convexHull(points), 255)])
