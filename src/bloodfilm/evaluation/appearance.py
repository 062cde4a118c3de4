"""Out-of-distribution test on a crop's illumination, stain and sharpness, independent of the cell type."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.io.images.slide import estimate_background_color

_NUCLEUS_QUANTILE = 0.1  # of the middle of a crop; that much is nucleus in any white cell
_MIN_STANDARD_DEVIATION = 0.015  # keeps a small or uniform reference from rejecting everything
_MAX_DISTANCE = 5.5  # Mahalanobis distance; under 1% of a lab's own cells lie beyond it


def compute_appearance(crop: UInt8Array) -> FloatArray:
    """Seven logarithms for an RGB crop: the colour of the glass, that of the nucleus, and the share of fine detail."""
    margin = len(crop) // 5
    middle = cv2.resize(crop[margin:-margin, margin:-margin], (64, 64), interpolation=cv2.INTER_AREA)
    green = middle[..., 1].astype(np.float32)
    nucleus = middle[green <= np.quantile(green, _NUCLEUS_QUANTILE)].mean(axis=0)
    blurred = cv2.GaussianBlur(green, (0, 0), 1)
    fine = np.abs(green - blurred).mean()
    coarse = np.abs(blurred - cv2.blur(blurred, (9, 9))).mean()
    return np.log([*np.add(estimate_background_color(crop), 16), *(nucleus + 16), (fine + 0.1) / (coarse + 0.1)])


@dataclass(frozen=True)
class AppearanceDistribution:
    """A Gaussian fitted to the appearance vectors of a set of crops."""

    mean: list[float]
    covariance: list[list[float]]

    @classmethod
    def from_appearances(cls, appearances: Sequence[np.ndarray]) -> AppearanceDistribution:
        covariance = np.cov(appearances, rowvar=False, bias=True)
        return cls(np.mean(appearances, axis=0).round(4).tolist(), covariance.round(6).tolist())

    def contains(self, appearance: FloatArray) -> bool:
        offset = appearance - self.mean
        covariance = np.add(self.covariance, _MIN_STANDARD_DEVIATION**2 * np.eye(len(offset)))
        return bool(offset @ np.linalg.solve(covariance, offset) <= _MAX_DISTANCE**2)
