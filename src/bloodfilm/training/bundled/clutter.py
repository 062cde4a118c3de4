"""Synthetic non-blood images, and the defects of a photo taken through an eyepiece."""

import string

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.training.noise import generate_smooth_noise


def _draw_shape(image: np.ndarray, colour: list[float], rng: Generator, shape: int) -> None:
    """Draw text, a line, a polygon or an ellipse."""
    size = len(image)
    position = rng.integers(0, size, 2)
    radius = 2 + size / 2 * rng.random() ** 3
    if shape == 0:
        words = "".join(rng.choice(list(string.ascii_letters + string.digits + "    "), 12))
        cv2.putText(
            image,
            words,
            (int(position[0]) - 30, int(position[1])),
            int(rng.integers(5)),
            rng.uniform(0.25, 1.2),
            colour,
        )
    elif shape == 1:
        cv2.line(
            image, position.tolist(), rng.integers(0, size, 2).tolist(), colour, int(rng.integers(1, 5)), cv2.LINE_AA
        )
    elif shape == 2:
        cv2.fillPoly(
            image, [(position + rng.normal(0, radius, (rng.integers(3, 6), 2))).astype(np.int32)], colour, cv2.LINE_AA
        )
    else:
        axes = (int(radius), int(radius * rng.uniform(0.2, 1)))
        cv2.ellipse(image, position.tolist(), axes, rng.uniform(0, 180), 0, 360, colour, -1, cv2.LINE_AA)


def generate_non_blood_image(size: int, rng: Generator) -> np.ndarray:
    """Overlapping shapes and clouds, whose statistics are close to a photograph's."""
    base = rng.uniform(40, 250) + rng.normal(0, 25, 3)
    image = np.full((size, size, 3), np.clip(base, 0, 255), np.uint8)
    shapes = rng.choice(4, rng.integers(1, 5))
    for _ in range(rng.choice([0, 3, 15, 60, 120])):
        _draw_shape(
            image, np.clip(base + rng.normal(-20, 70) + rng.normal(0, 30, 3), 0, 255).tolist(), rng, rng.choice(shapes)
        )
    texture = np.sum(
        [
            generate_smooth_noise(size, cells, rng, 3) * rng.exponential(12)
            for cells in rng.choice([3, 6, 12, 25, 50, 100], 3)
        ],
        axis=0,
    )
    tint = (rng.normal(0.4, 0.25, (3, 1)) * rng.normal(1, 0.3, 3)).astype(np.float32)
    return np.clip(image + texture @ tint * rng.choice([0.1, 1, 2]), 0, 255).astype(np.uint8)


def add_eyepiece_defects(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Add uneven light, a field stop or a caption in place, and return the (size, size) illumination."""
    size = len(image)
    illumination = np.ones((size, size), np.float32)
    if rng.random() < 0.1:
        radius = rng.uniform(0.6, 5) * size
        angle = rng.uniform(0, 2 * np.pi)
        centre = size / 2 + (radius - rng.uniform(0, 0.5) * size) * np.array([np.cos(angle), np.sin(angle)])
        rows, columns = np.ogrid[:size, :size]
        illumination = np.clip((radius - np.hypot(columns - centre[0], rows - centre[1])) / rng.uniform(1, 20), 0, 1)
        fringe = np.clip(illumination[..., None], 1e-3, 1) ** np.exp(rng.normal(0, 0.4, 3))
        image[:] = image * fringe + (1 - fringe) * rng.uniform(0, 25, 3)
    if rng.random() < 0.3:
        clouds = generate_smooth_noise(size, int(rng.integers(2, 5)), rng, 3)
        image[:] = np.clip(image * np.exp(clouds[..., :1] * 0.12 + clouds * 0.04), 0, 255)
    if rng.random() < 0.06:
        _draw_shape(image, [float(rng.choice([0, 40, 255]))] * 3, rng, int(rng.integers(2)))
    return illumination


def add_dirt(density: np.ndarray, um_per_px: float, rng: Generator, position: np.ndarray | None = None) -> None:
    """Add a speck of dust, a fibre or a clump of stain to optical densities, in place."""
    size = len(density)
    radius = rng.uniform(0.6, 5) / um_per_px
    centre = rng.uniform(0, size, 2) if position is None else position
    speck = np.zeros(density.shape[:2], np.float32)
    kind = rng.integers(3)
    if kind == 0:
        cv2.fillPoly(speck, [(centre + rng.normal(0, radius, (7, 2))).astype(np.int32)], 1)
    elif kind == 1:
        path = centre + np.cumsum(rng.normal(rng.normal(0, radius / 2, 2), radius / 2, (8, 2)), axis=0)
        cv2.polylines(speck, [(path - path.mean(axis=0) + centre).astype(np.int32)], False, 1, max(1, int(radius / 4)))
    else:
        for grain in (centre + rng.normal(0, radius, (rng.integers(3, 30), 2))).astype(int).tolist():
            cv2.circle(speck, grain, int(rng.uniform(0.1, 0.8) / um_per_px), rng.uniform(0.3, 1), -1)
    speck = cv2.GaussianBlur(speck, (0, 0), 0.4 + rng.exponential(0.3) / um_per_px)
    density += speck[..., None] * (rng.uniform(0.3, 2.2) * rng.uniform(0.75, 1.1, 3)).astype(np.float32)
