"""Random texture for painted examples."""

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.domain.arrays import FloatArray


def generate_smooth_noise(size: int, grid_size: int, rng: Generator, channels: int = 1) -> FloatArray:
    """(size, size) or (size, size, channels) zero-mean noise, upsampled from an `grid_size` x `grid_size` grid."""
    coarse = rng.standard_normal((grid_size, grid_size, channels), np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)
