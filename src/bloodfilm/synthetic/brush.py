"""Rendering primitives. Patches hold RGB optical densities, so overlapping cells add."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.domain.arrays import ComplexArray, FloatArray

GRID_UM = 0.1  # cells are painted at this scale, and the film is then resampled
BACKGROUND_RGB = np.array([250, 234, 218], np.float32)
_NOISE_PX = 512

RgbColor = tuple[int, int, int]


def to_optical_density(color: RgbColor) -> FloatArray:
    """Return the optical density that renders as `color` on the background."""
    return np.log(BACKGROUND_RGB / np.array(color, np.float32))


@cache
def _generate_noise(sigma_px: float) -> FloatArray:
    noise = np.random.default_rng(round(sigma_px * 100)).standard_normal((_NOISE_PX, _NOISE_PX), np.float32)
    noise = cv2.GaussianBlur(noise, (0, 0), sigma_px)
    return noise / noise.std()


def sample_noise(size: int, sigma_px: float, rng: Generator) -> FloatArray:
    """(size, size) smooth noise with a spread of 1."""
    top, left = rng.integers(_NOISE_PX - size, size=2)
    return _generate_noise(sigma_px)[top : top + size, left : left + size]


def create_coordinate_grid(size: int, warp_px: float, rng: Generator) -> ComplexArray:
    """Return each pixel's offset from the centre as x + iy in µm, randomly rotated and warped."""
    steps = np.arange(size, dtype=np.float32) - (size - 1) / 2
    coordinates = (
        steps + 1j * steps[:, None] + warp_px * (sample_noise(size, 14, rng) + 1j * sample_noise(size, 14, rng))
    )
    return (coordinates * np.complex64(GRID_UM * np.exp(1j * rng.uniform(0, 2 * np.pi)))).astype(np.complex64)


def compute_ellipse_distance(coordinates: ComplexArray, radius_um: float, elongation: float = 1) -> FloatArray:
    """Distance from the middle, in radii of an ellipse that has the area of that disc."""
    stretch = elongation**0.5
    return np.hypot(coordinates.real / stretch, coordinates.imag * stretch) / radius_um


def to_soft_mask(distance: FloatArray, steepness: float) -> FloatArray:
    """1 within a distance of 1 and 0 beyond it, with a soft edge."""
    return np.clip((1 - distance) * steepness + 0.5, 0, 1)


def blend(background: FloatArray, foreground: FloatArray, alpha: FloatArray) -> FloatArray:
    return background + alpha[..., None] * (foreground - background)


def render_granules(size: int, count: int, radius_px: float, rng: Generator) -> FloatArray:
    """(size, size) cover of scattered round granules."""
    alpha = np.zeros((size, size), np.uint8)
    centres = rng.integers(size * 16, size=(count, 2)).tolist()
    radii = (radius_px * 16 * rng.uniform(0.6, 1.25, count)).astype(int).tolist()
    for centre, radius, strength in zip(centres, radii, rng.integers(130, 256, count).tolist(), strict=True):
        cv2.circle(alpha, centre, radius, strength, -1, cv2.LINE_AA, 4)
    return alpha.astype(np.float32) / 255
