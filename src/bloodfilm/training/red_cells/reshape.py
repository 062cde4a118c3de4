"""Cutting out, transforming and reshaping real red cells. Images are float32 densities, bank.SIZE wide."""

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.detection import maps
from bloodfilm.domain.arrays import FloatArray, RecordArray
from bloodfilm.domain.red_cell_report import Finding
from bloodfilm.red_cells import crops
from bloodfilm.training.red_cells import bank, outlines
from bloodfilm.training.red_cells.bank import CROP

MIDDLE = bank.SIZE / 2
_Y, _X = np.indices((bank.SIZE,) * 2, np.float32) - MIDDLE + 0.5
RADIUS = np.hypot(_X, _Y)
_RIM_PX = 5


def find_donor_rows(cells: RecordArray) -> np.ndarray:
    """Rows of the round red cells that touch no other."""
    plain = (cells["kind"] == maps.RED) & (cells["label"] <= 0) & (cells["gap"] > 1.02) & (cells["diameter_um"] > 6)
    # Sharpening gives Uganda's cells a dark edge and a halo, and MP-IDB's masks omit some parasites.
    plain &= ~np.isin(cells["lab"], (bank.SourceLab.UGANDA, bank.SourceLab.MP_IDB))
    return np.flatnonzero(plain & (cells["elongation"] < 1.15) & (cells["solidity"] > 0.96))


def compute_density(cell: np.void) -> FloatArray:
    return crops.compute_densities(cell["pixels"][None], cell["glass"][None])[0]


def make_disc_mask(diameter_um: float) -> np.ndarray:
    """A soft disc at the centre, a little wider than a cell of this size."""
    return np.clip((diameter_um / 2 / CROP.um_per_px + 4 - RADIUS) / 2, 0, 1).astype(np.float32)


def apply_random_transform(
    image: FloatArray, rng: Generator, zoom: float = 1, shift_px: np.ndarray | float = 0, size: int = bank.SIZE
) -> FloatArray:
    """Turned and mirrored at random about its centre, zoomed, then shifted. A smaller `size` is filled by mirroring."""
    angle = rng.uniform(0, 2 * np.pi)
    mirror = 1 if rng.random() < 0.5 else -1
    linear = zoom * np.array([[np.cos(angle), -mirror * np.sin(angle)], [np.sin(angle), mirror * np.cos(angle)]])
    offset = (size - 1) / 2 - linear.sum(axis=1) * (len(image) - 1) / 2 + shift_px
    border = cv2.BORDER_REFLECT if size < len(image) else cv2.BORDER_CONSTANT
    return cv2.warpAffine(image, np.column_stack([linear, offset]), (size, size), borderMode=border)


def sample_shift(rng: Generator, distance_um: float) -> np.ndarray:
    """A shift in pixels, in any direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return distance_um / CROP.um_per_px * np.array([np.cos(angle), np.sin(angle)])


def _compute_signed_distance(outline_um: np.ndarray) -> np.ndarray:
    """Each pixel's distance inside an outline, in pixels; it is negative outside."""
    points = (outline_um - (outline_um.min(axis=0) + outline_um.max(axis=0)) / 2) / CROP.um_per_px + MIDDLE
    mask = np.zeros((2 * bank.SIZE,) * 2, np.uint8)
    cv2.fillPoly(mask, [np.rint(32 * points).astype(np.int32)], 1, shift=4)
    depth = cv2.distanceTransform(mask, cv2.DIST_L2, 5) - cv2.distanceTransform(1 - mask, cv2.DIST_L2, 5)
    return cv2.resize(depth, (bank.SIZE,) * 2, interpolation=cv2.INTER_AREA) / 2


def reshape_cell(green: np.ndarray, diameter_um: float, finding: Finding, rng: Generator) -> tuple[np.ndarray, float]:
    """A round cell's picture with the cell in another form, and that form's diameter in µm.

    The new cell has the old one's edge, rim and grain, so it keeps its lab's optics. Its neighbours stay.
    """
    depth = _compute_signed_distance(outlines.OUTLINES.get(finding, outlines.make_disc)(rng))
    inward = np.where(depth < _RIM_PX, np.maximum(depth * rng.uniform(1, 1.5), -4), _RIM_PX + np.sin(depth))
    factor = ((diameter_um / 2 / CROP.um_per_px - inward) / RADIUS).astype(np.float32)
    cell = cv2.remap(green, _X * factor + MIDDLE - 0.5, _Y * factor + MIDDLE - 0.5, cv2.INTER_LINEAR)
    core = np.clip((depth - 2) / 3, 0, 1)
    level = np.quantile(cell[depth > min(3, depth.max() - 1)], 0.7)
    grain = (green - cv2.blur(green, (5, 5))) * (diameter_um / 2 / CROP.um_per_px - 3 > RADIUS)
    cell += core * (level * (1 + rng.uniform(-0.01, 0.02) * (depth - 3)) + grain - cell)
    cell *= np.clip(depth / 2 + 2, 0, 1) * (1 - outlines.sample_pallor(finding, depth, rng))
    gain = rng.uniform(1, 1.45) if finding in (Finding.SPHEROCYTE, Finding.SICKLE_CELL) else rng.uniform(0.75, 1.2)
    neighbours = green * (1 - make_disc_mask(diameter_um)) * np.clip(-depth / 2 - 0.3, 0, 1)
    return (neighbours + gain * cell).astype(np.float32), 2 * np.sqrt((depth > 0).sum() / np.pi) * CROP.um_per_px
