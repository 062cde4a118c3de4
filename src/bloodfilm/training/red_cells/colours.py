"""Random stains and cameras for the stain network's examples."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.red_cells import crops
from bloodfilm.training.bundled import stain
from bloodfilm.training.red_cells import reshape
from bloodfilm.training.red_cells.bank import CROP
from bloodfilm.training.red_cells.examples import RedCellExample

_CROPS_PER_CAMERA = 4  # crops that share a camera, which makes them quicker to draw
_EDGE_SHARE = 0.06  # of crops that are mirrored, as at an image's edge


def _sample_stain(rng: Generator) -> FloatArray:
    """Densities of red cells, from pale grey to deep magenta or blue."""
    if rng.random() < 0.25:
        return (np.array([rng.uniform(0.8, 1.2), 1, rng.uniform(0.1, 0.5)]) * rng.uniform(0.3, 1.1)).astype("f4")
    if rng.random() < 0.22:
        return (np.array([rng.uniform(0.14, 0.45), 1, rng.uniform(0.28, 0.55)]) * rng.uniform(0.9, 2.2)).astype("f4")
    return (np.array([rng.uniform(0.2, 1), 1, rng.uniform(0.35, 0.95)]) * np.exp(rng.uniform(-1.6, 0))).astype("f4")


def apply_random_stain(example: RedCellExample, rng: Generator) -> RedCellExample:
    """Red cells in another colour. Whatever is not of their colour keeps its difference from them."""
    film = _sample_stain(rng)
    old = example.film / example.film[1]
    matrix = np.eye(3) * min(1.3, (film[1] / example.film[1]) ** 0.5)
    matrix[:, 1] += film / example.film[1] - matrix @ old
    return replace(example, density=cv2.transform(example.density, matrix), film=film)


def sample_dye_strength(film: np.ndarray, rng: Generator) -> np.float32:
    """How dark a parasite's dyes are in a film of this colour."""
    return np.float32(film[1] ** 0.4 * np.exp(rng.uniform(-0.9, 0.4)))


def _bend_hue(density: FloatArray, film: FloatArray, rng: Generator) -> FloatArray:
    """Shift the hue smoothly with the density, as a camera's tone curve does in dense cells and piles."""
    relative = cv2.blur(cv2.extractChannel(density, 1), (7, 7)) / max(film[1], np.float32(0.06))
    bend = np.clip(relative, 0, 2) * (np.clip(relative, 0, 2) - np.float32(rng.uniform(0.6, 1))) * film[1]
    return density + cv2.merge([bend * np.float32(factor) for factor in rng.normal(0, (0.25, 0.08, 0.2))])


def simulate_camera(examples: list[RedCellExample], rng: Generator) -> tuple[UInt8Array, FloatArray]:
    """Return the normalised crops of `examples`, and the zoom of each."""
    zooms = np.exp(rng.normal(0.01, 0.08, len(examples)))
    pixels = np.zeros((len(examples), CROP.size_px, CROP.size_px, 3), np.uint8)
    films = np.zeros((len(examples), 3), np.float32)
    lamps = rng.uniform(150, 250, (len(examples) // _CROPS_PER_CAMERA, 1)) * rng.uniform(
        0.8, 1, (len(examples) // _CROPS_PER_CAMERA, 3)
    )
    for index, (example, zoom) in enumerate(zip(examples, zooms, strict=True)):
        dyes = (np.eye(3) + rng.normal(0, 0.08, (3, 3))) * np.exp(rng.normal(0, 0.2))
        dyes += rng.uniform(-0.3, 0.4) * (dyes.mean(axis=0) - dyes)
        density = reshape.apply_random_transform(
            example.density.astype("f4"), rng, zoom, rng.normal(0, 1.3, 2), CROP.size_px
        )
        if rng.random() < _EDGE_SHARE and not example.stages:
            edge = int(rng.integers(CROP.size_px // 2 + 1, 3 * CROP.size_px // 4))
            density[edge:] = density[2 * edge - CROP.size_px : edge][::-1]
        if rng.random() < 0.5:
            density = _bend_hue(density, example.film, rng)
        # A camera's flare hides whatever is much denser than deeply stained cells.
        np.minimum(density, np.float32(max(2, example.film[1] * rng.uniform(1.05, 1.5))), out=density)
        light = cv2.exp(cv2.transform(density, np.column_stack([-dyes, np.log(lamps[index // _CROPS_PER_CAMERA])])))
        pixels[index] = cv2.subtract(cv2.convertScaleAbs(light), (crops.LOG_OFFSET,) * 3)
        films[index] = dyes @ example.film * np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.03, 3))
    for strip in pixels.reshape(-1, _CROPS_PER_CAMERA * CROP.size_px, CROP.size_px, 3):
        strip[:] = stain.simulate_camera(strip, rng, 0.9)
    return crops.normalize_crops(pixels, crops.estimate_glass(crops.pool_crops(pixels, CROP)), films, CROP), zooms
