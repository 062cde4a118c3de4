"""Hand-crafted features for each attribute, from a cell's pixels and masks."""

import cv2
import numpy as np

from bloodfilm.evaluation.masks import CYTOPLASM, NUCLEUS
from bloodfilm.io.images.slide import estimate_background_color
from bloodfilm.training.crops import TrainingCrop

MIN_PIXEL_COUNT = 20
# The feature groups that each attribute depends on. A hundred labels are too few to select among forty features.
FEATURE_GROUPS_BY_ATTRIBUTE = {
    "cell_size": ("size",),
    "cell_shape": ("outline",),
    "nucleus_shape": ("nucleus outline", "lobes"),
    "nuclear_cytoplasmic_ratio": ("share", "nucleus size"),
    "chromatin_density": ("chromatin", "size"),
    "cytoplasm_vacuole": ("holes",),
    "cytoplasm_texture": ("cytoplasm", "holes", "share"),
    "cytoplasm_colour": ("cytoplasm", "share"),
    **dict.fromkeys(("granule_type", "granule_colour", "granularity"), ("cytoplasm",)),
}


def _measure_colour(density: np.ndarray, mask: np.ndarray) -> list[float]:
    """Depth and hue of the stain, its palest spots, and its grain."""
    if not (inside := cv2.erode(mask, None) > 0).any():
        return [np.nan] * 5
    values = density[inside]
    grain = np.abs(cv2.Laplacian(density[..., 1], -1))[inside].mean()
    red, green, blue = values.mean(axis=0)
    return [green, red - green, blue - green, np.quantile(values[:, 1], 0.03) - np.median(values[:, 1]), grain]


def _compute_distance_map(mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_5)


def _measure_shape(mask: np.ndarray) -> list[float]:
    """Elongation, radial spread, thickness, the deepest concavity and the concave area. All are scale-invariant."""
    if mask.sum() < MIN_PIXEL_COUNT:
        return [np.nan] * 5
    points = cv2.findNonZero(mask).reshape(-1, 2)
    axes = np.linalg.eigvalsh(np.cov(points.T)) + 1 / 12
    radius = np.sqrt(len(points) / np.pi)
    hull = cv2.fillConvexPoly(np.zeros_like(mask), cv2.convexHull(points), 1) | mask
    return [
        np.log(axes[1] / axes[0]),
        np.log(max(0, 2 * axes.sum() / radius**2 - 1) + 0.003),
        _compute_distance_map(mask).max() / radius,
        _compute_distance_map(hull)[mask == 0].max(initial=0) / radius,
        np.log(1.01 - mask.sum() / hull.sum()),
    ]


def _measure_harmonics(mask: np.ndarray) -> list[float]:
    """The amplitude of the radius's harmonics along the contour: 2, 3 to 4, 5 to 11, and all of them."""
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    ring = np.asarray(max(contours, key=len, default=[]))
    if len(ring) < 30:
        return [np.nan] * 4
    radius = np.hypot(*(ring - ring.mean(axis=0))[:, 0].T)
    harmonics = np.abs(np.fft.rfft(radius / radius.sum()))
    return [np.log(np.linalg.norm(harmonics[low:high]) + 0.002) for low, high in ((2, 3), (3, 5), (5, 12), (2, 12))]


def _measure_lobes(nucleus: np.ndarray) -> list[float]:
    """The fraction of distance thresholds at which the nucleus splits into two, three and four parts."""
    depth = _compute_distance_map(nucleus)
    cuts = ((depth > share * depth.max()).view(np.uint8) for share in np.linspace(0.05, 0.8, 12))
    parts = np.array([(cv2.connectedComponentsWithStats(cut)[2][1:, cv2.CC_STAT_AREA] > 5).sum() for cut in cuts])
    return [(some > min_parts).mean() for some in (parts[:6], parts[6:], parts) for min_parts in (1, 2, 3)]


def _measure_vacuoles(density: np.ndarray, cytoplasm: np.ndarray) -> list[float]:
    """How far the brightest small spots of the cytoplasm stand out."""
    if not (inside := cv2.erode(cytoplasm, None, iterations=2) > 0).any():
        return [np.nan] * 3
    light = -cv2.GaussianBlur(density[..., 1], (0, 0), 0.8)
    spot = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (len(light) // 14 | 1,) * 2)
    median, peak = np.log(np.quantile(cv2.morphologyEx(light, cv2.MORPH_TOPHAT, spot)[inside], (0.5, 0.995)) + 0.01)
    return [peak, peak - median, np.quantile(light[inside], 0.995)]


def compute_feature_groups(crop: TrainingCrop) -> dict[str, list[float]]:
    """Features by group; NaN where the masks do not define one."""
    labels = np.asarray(crop.mask)
    measured = crop.measurements
    cell = (labels > 0).view(np.uint8)
    cytoplasm = (labels == CYTOPLASM).view(np.uint8)
    nucleus = (labels == NUCLEUS).view(np.uint8)
    density = np.log((np.array(estimate_background_color(crop.pixels), np.float32) + 8) / (crop.pixels + np.float32(8)))
    return {
        "size": [measured["cell_area_um2"], measured["diameter_um"], np.log1p(cell.sum())],
        "nucleus size": [measured["nucleus_area_um2"], np.log1p(nucleus.sum())],
        "share": [measured["nc_ratio"]],
        "outline": [measured["circularity"], *_measure_harmonics(cell)],
        "nucleus outline": [measured["nucleus_circularity"], measured["nucleus_solidity"], *_measure_shape(nucleus)],
        "lobes": [measured["lobes"], *_measure_lobes(nucleus)],
        "cytoplasm": _measure_colour(density, cytoplasm),
        "chromatin": _measure_colour(density, nucleus),
        "holes": _measure_vacuoles(density, cytoplasm),
    }
