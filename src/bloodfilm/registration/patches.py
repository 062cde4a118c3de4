"""Film patches as 64-bit codes that survive a shift or rotation, and the mask of an eyepiece's dark rim.

Two neighbouring cells give a patch its position, direction and size. Its bits are the signs of its lowest DCT
coefficients, which exposure and focus hardly change.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.domain.arrays import ComplexArray, FloatArray, IntArray, UInt8Array
from bloodfilm.registration.geometry import Transform

MAX_RIM_BRIGHTNESS = 0.3  # of the glass's brightness


def find_film_outline(brightness: UInt8Array) -> IntArray | None:
    """The convex outline of the lit part of a small picture, as (n, 1, 2) pixels, or None if all of it is lit.

    A rim darkens a corner in every colour, so `brightness` should be that of a colour that stains let through.
    """
    threshold = MAX_RIM_BRIGHTNESS * cv2.minMaxLoc(brightness)[1]
    if min(brightness[0, 0], brightness[0, -1], brightness[-1, 0], brightness[-1, -1]) >= threshold:
        return None
    lit = cv2.threshold(brightness, threshold, 1, cv2.THRESH_BINARY)[1]
    contours = cv2.findContours(lit, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.convexHull(max(contours, key=cv2.contourArea))


def create_film_mask(outline: IntArray, shape: tuple[int, ...], inset_px: int) -> UInt8Array:
    """255 inside the outline and `inset_px` or more from the rim, and 0 elsewhere."""
    mask = cv2.fillConvexPoly(np.zeros(shape[:2], np.uint8), outline, 255)
    return cv2.erode(mask, np.ones((2 * inset_px + 1,) * 2, np.uint8))


SIDE_SAMPLES = 16  # samples across a patch
HALF_SIDE_FACTOR = 1.35  # half a patch's side, in distances between its two cells
TYPICAL_SPACING_PX = (
    11  # between two cells. Patches are drawn a little towards this size, as a distance is never exact.
)
NEIGHBOR_COUNT = 3
MIN_SPACING_PX = 6.5  # between two cells, in the sketch; closer ones give too vague a direction
BLOCK_SIZE = 512
EDGE_FLOOR = 2  # grey levels of the sketch; fainter ones are not brought up to strength

_STEPS = (np.arange(SIDE_SAMPLES) + 0.5) / SIDE_SAMPLES
_GRID = ((2 * _STEPS - 1) + 1j * (2 * _STEPS[:, None] - 1)).ravel().astype(np.complex64)
_WINDOW = np.clip(2.2 * (1.12 - np.abs(_GRID)), 0, 1)


def _build_cosine_basis() -> tuple[FloatArray, IntArray]:
    """(SIDE², 64) cosine waves, coarsest first, and the (64, 2) orders of each along and across the patch's axis."""
    # The two cells themselves fix the signs of the coarse waves that are even along both axes.
    orders = [
        (u, v) for u in range(SIDE_SAMPLES) for v in range(SIDE_SAMPLES) if u + v > 3 and (u % 2 or v % 2 or u + v > 10)
    ]
    orders = sorted(orders, key=lambda order: np.hypot(*order))[:64]
    waves = [np.outer(np.cos(np.pi * v * _STEPS), np.cos(np.pi * u * _STEPS)).ravel() * _WINDOW for u, v in orders]
    return np.array(waves, np.float32).T, np.array(orders)


_COSINE_BASIS, _ORDERS = _build_cosine_basis()
_IS_ODD = _ORDERS.sum(axis=1) % 2 == 1  # the waves that change sign with half a turn
_ORIENTATION_BASIS = _COSINE_BASIS[:, _IS_ODD][:, 2].copy()
# The mirror line that preserves a patch's orientation sign: 0 negates the axis, and 1 keeps it.
_MIRRORED_ORDER = int(_ORDERS[_IS_ODD][2, 0] % 2)
_MIRRORED_BITS = np.packbits(_ORDERS[:, _MIRRORED_ORDER] % 2).view(">u8").astype(np.uint64)


@dataclass(frozen=True)
class Patches:
    codes: IntArray  # (n,) uint64, with the steadiest bits highest
    centres: ComplexArray  # (n,) complex64, in the sketch's pixels
    axes: ComplexArray  # (n,) complex64, from the centre to the middle of a side

    def mirror(self, to_mirrored: Transform) -> Patches:
        """Return the patches of the sketch's mirror image; `to_mirrored` flips the sketch vertically."""
        axes = self.axes.conj() * (1 if _MIRRORED_ORDER else -1)
        return Patches(self.codes ^ _MIRRORED_BITS, to_mirrored(self.centres), axes)


def compute_edges(sketch: UInt8Array) -> FloatArray:
    """Return contrast-normalised edges, so that a dark nucleus does not dominate the pale red cells."""
    levels = sketch.astype(np.float32)
    edges = cv2.GaussianBlur(levels, (5, 5), 0.9) - cv2.GaussianBlur(levels, (11, 11), 2.4)
    return edges / (cv2.blur(np.abs(edges), (7, 7)) + EDGE_FLOOR)


def _sample_patches(edges: FloatArray, centres: ComplexArray, axes: ComplexArray) -> FloatArray:
    coordinates = (centres[:, None] + axes[:, None] * _GRID).view(np.float32).reshape(len(centres), -1, 2)
    return cv2.remap(edges, coordinates, None, cv2.INTER_LINEAR, borderValue=0)


def _pair_neighbors(cells: ComplexArray) -> tuple[IntArray, IntArray]:
    """Each cell with its nearest few, as two arrays of indices that name no pair twice."""
    count = len(cells)
    if count <= NEIGHBOR_COUNT:
        return np.nonzero(np.triu(np.abs(cells[:, None] - cells) >= MIN_SPACING_PX))
    pairs = []
    for start in range(0, count, BLOCK_SIZE):
        rows = np.arange(start, min(start + BLOCK_SIZE, count))[:, None]
        # The cells are sorted from top to bottom, so a cell's neighbours are near it in the list.
        first = max(0, start - BLOCK_SIZE)
        distances = np.abs(cells[rows] - cells[first : start + 2 * BLOCK_SIZE])
        distances[distances < MIN_SPACING_PX] = np.inf
        nearest = first + distances.argpartition(NEIGHBOR_COUNT - 1, axis=1)[:, :NEIGHBOR_COUNT]
        pairs.append((np.minimum(rows, nearest) * count + np.maximum(rows, nearest)).ravel())
    first_cells, second_cells = np.divmod(np.unique(np.concatenate(pairs)), count)
    is_separated = np.abs(cells[first_cells] - cells[second_cells]) >= MIN_SPACING_PX
    return first_cells[is_separated], second_cells[is_separated]


def compute_patches(sketch: UInt8Array, cells: ComplexArray) -> Patches:
    """The patches between neighbouring cells."""
    first, second = _pair_neighbors(cells)
    centres = (cells[first] + cells[second]) / 2
    spans = cells[second] - cells[first]
    axes = spans * HALF_SIDE_FACTOR * (TYPICAL_SPACING_PX / np.abs(spans)) ** 0.25
    if not len(centres):
        return Patches(np.zeros(0, np.uint64), centres, axes)
    samples = _sample_patches(compute_edges(sketch), centres, axes)
    is_reversed = samples @ _ORIENTATION_BASIS < 0
    bits = (samples @ _COSINE_BASIS > 0) ^ (is_reversed[:, None] & _IS_ODD)
    codes = np.packbits(bits, axis=1).view(">u8").ravel().astype(np.uint64)
    return Patches(codes, centres, np.where(is_reversed, -axes, axes))
