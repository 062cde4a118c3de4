"""Edits of optical densities that make red cells resemble white cells: dense, hollow, crumpled or infected."""

import numpy as np
from numpy.random import Generator

from bloodfilm.training.bundled.morphology import generate_grains
from bloodfilm.training.noise import generate_smooth_noise

CHROMATIN = np.array([0.65, 1.3, 0.5], np.float32)  # optical densities of a parasite's nucleus
PARASITE = np.array([0.6, 0.55, 0.2], np.float32)  # of its cytoplasm
PIGMENT = np.array([0.35, 0.45, 0.7], np.float32)


def _generate_noise(side: int, across: int, rng: Generator) -> np.ndarray:
    return generate_smooth_noise(side, max(2, across), rng)[..., None]


def alter_pallor(density: np.ndarray, level: float, rng: Generator) -> np.ndarray:
    """Red cells of green density `level` with their pallor filled in, or widened to a ring. Nuclei stay as they are."""
    depth = np.clip(density[..., 1:2] / np.float32(level), 1e-3, 1)
    if rng.random() < 0.6:
        changed = 1 / (1 + np.exp(-rng.uniform(8, 16) * (depth - rng.uniform(0.25, 0.45))))
        return density * np.minimum(changed / depth, 3).astype(np.float32)
    return density * depth ** np.float32(rng.uniform(0.5, 2.5))


def make_disc(side: int, centre: np.ndarray, radius_px: float) -> np.ndarray:
    """(side, side, 1) weights of a disc with a soft edge."""
    rows, columns = np.ogrid[:side, :side]
    return np.clip((radius_px - np.hypot(columns - centre[0], rows - centre[1])) / 2, 0, 1).astype("f4")[..., None]


def add_creases(density: np.ndarray, cell: np.ndarray, um_per_px: float, rng: Generator) -> np.ndarray:
    """The red cell under the weights `cell`, darker than its neighbours, and creased as by slow drying."""
    side = len(density)
    creases = _generate_noise(side, round(side * um_per_px / rng.uniform(0.8, 2.5)), rng) * np.float32(
        rng.uniform(0, 0.3)
    )
    return density * (1 + cell * (np.float32(rng.uniform(0, 0.9)) + creases))


def add_parasite(density: np.ndarray, cell: np.ndarray, um_per_px: float, rng: Generator) -> np.ndarray:
    """The red cell under the weights `cell`, paled and stippled, with a drawn malaria parasite of any stage."""
    side = len(density)

    def generate_dots(radius_um: float, share: float) -> np.ndarray:
        radius_px = radius_um / um_per_px
        return generate_grains(side, max(0.7, radius_px), share, rng) * np.float32(min(1, radius_px / 0.7))

    body = np.clip(
        _generate_noise(side, round(side * um_per_px / rng.uniform(1.5, 4)), rng) + rng.uniform(-0.6, 1), 0, 1
    )
    added = body * PARASITE * rng.uniform(0.1, 0.9)
    added += body * generate_dots(rng.uniform(0.3, 0.6), rng.uniform(0.03, 0.5)) * CHROMATIN * rng.uniform(0.3, 1.1)
    added += body * generate_dots(0.3, rng.uniform(0, 0.5)) * PIGMENT * rng.uniform(0, 0.8)
    added += generate_dots(0.17, 0.6) * CHROMATIN * rng.uniform(0, 0.35)  # Schüffner's dots
    return (density * (1 - cell * rng.uniform(0, 0.7)) + cell * added).astype(np.float32)
