"""Labelled masks of a cell and its nucleus."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from bloodfilm.domain.errors import UnreadableImageError

CYTOPLASM = 1
NUCLEUS = 2


def read_mask(path: Path) -> np.ndarray:
    """0 background, 1 cytoplasm and 2 nucleus, from a mask of 0, 1 and 2, of 0, 128 and 255, or of two levels."""
    try:
        with Image.open(path) as image:
            is_indexed = image.mode == "P" and np.max(image.getextrema()) <= NUCLEUS
            levels = np.asarray(image if is_indexed else image.convert("L"))
    except (OSError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(f"its mask cannot be read: {error}") from error
    if levels.max() <= NUCLEUS:
        return levels
    mask = np.digitize(levels, (64, 192)).astype(np.uint8)
    # A thin grey rim is the smoothed edge of a whole-cell mask, not cytoplasm.
    return mask if cv2.erode((mask == CYTOPLASM).view(np.uint8), None).any() else (levels > 127).view(np.uint8)


def compute_dice(labelled: np.ndarray, predicted_mask: np.ndarray, min_level: int) -> float | None:
    """The Dice coefficient of the pixels at or above `min_level`; None if the labelled mask has none."""
    actual = labelled >= min_level
    predicted = cv2.resize(predicted_mask, labelled.shape[::-1], interpolation=cv2.INTER_NEAREST) >= min_level
    return float(2 * (actual & predicted).sum() / (actual.sum() + predicted.sum())) if actual.any() else None


def crop_mask(mask: np.ndarray, window: tuple[int, int, int], size: int) -> np.ndarray:
    """The part of a whole image's mask that lies under a crop. `window` is its left, top and side."""
    left, top, side = window
    zoom = size / side
    matrix = np.array([[zoom, 0, (0.5 - left) * zoom - 0.5], [0, zoom, (0.5 - top) * zoom - 0.5]])
    return cv2.warpAffine(mask, matrix, (size, size), flags=cv2.INTER_NEAREST)
