"""Synthetic parasite stages and their mimics, painted in optical densities."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.training.noise import generate_smooth_noise
from bloodfilm.training.red_cells import bank, reshape
from bloodfilm.training.red_cells.bank import CROP

CHROMATIN = np.array([0.55, 1.0, 0.4])
CYTOPLASM = np.array([1.0, 0.8, 0.2])
PIGMENT = np.array([0.55, 0.7, 1.0])
STIPPLING = np.array([0.3, 1.0, 0.5])
Form = Callable[[float, Generator], tuple[np.ndarray, np.ndarray]]
_FINE = 16  # OpenCV draws with four fractional bits


def apply_dye(amount: np.ndarray, colour: np.ndarray, rng: Generator) -> np.ndarray:
    """A (height, width) amount of a dye, whose colour varies between labs."""
    return cv2.merge([amount * np.float32(part) for part in colour * np.exp(rng.normal(0, 0.22, 3))])


def generate_texture(grain_px: float, rng: Generator) -> np.ndarray:
    return generate_smooth_noise(bank.SIZE, round(bank.SIZE / grain_px), rng)


def draw_dots(positions_um: np.ndarray, radii_um: np.ndarray, blur_px: float = 0.6) -> np.ndarray:
    image = np.zeros((bank.SIZE,) * 2, np.uint8)
    centres = ((positions_um / CROP.um_per_px + reshape.MIDDLE) * _FINE).astype(int).tolist()
    for centre, radius in zip(centres, (radii_um / CROP.um_per_px * _FINE).astype(int).tolist(), strict=True):
        cv2.circle(image, centre, max(1, radius - _FINE // 2), 255, -1, cv2.LINE_AA, 4)
    return cv2.GaussianBlur(image * np.float32(1 / 255), (0, 0), blur_px)


def sample_disc_points(count: int, reach_um: float, rng: Generator) -> np.ndarray:
    """(count, 2) positions, uniform in a disc of radius `reach_um`."""
    angles = rng.uniform(0, 2 * np.pi, count)
    return reach_um * np.sqrt(rng.random((count, 1))) * np.column_stack([np.cos(angles), np.sin(angles)])


def paint_ring(radius_um: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """A young trophozoite in a cell of this radius: its dyes, and its vacuole as a share of haemoglobin gone."""
    ring_um = rng.uniform(0.6, 1.6)
    centre = sample_disc_points(1, max(0.3, radius_um - ring_um - 0.3), rng)
    wobble = 1 + 0.18 * generate_texture(8, rng)
    y, x = (np.indices((bank.SIZE,) * 2, np.float32) - reshape.MIDDLE) * CROP.um_per_px
    away = np.hypot(x - np.float32(centre[0, 0]), y - np.float32(centre[0, 1])) * wobble - np.float32(ring_um)
    band = np.exp(-((away / np.float32(rng.uniform(0.18, 0.4))) ** 2)) * np.maximum(
        0.8 + 0.6 * generate_texture(7, rng), 0
    )
    count = 1 + (rng.random() < 0.2)
    positions = centre + [
        reshape.sample_shift(rng, ring_um * rng.uniform(0.6, 1)) * CROP.um_per_px for _ in range(count)
    ]
    dyes = apply_dye(draw_dots(positions, rng.uniform(0.25, 0.55, count)), CHROMATIN * rng.uniform(0.8, 1.6), rng)
    dyes += apply_dye(band, CYTOPLASM * rng.uniform(0.15, 0.6), rng)
    return dyes, np.clip(-away * 2, 0, 1) * np.float32(rng.uniform(0, 0.6))


def paint_mature_stage(radius_um: float, rng: Generator, is_schizont: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A mature trophozoite or a schizont, with pigment, in a stippled cell; like `paint_ring`."""
    reach_um = radius_um * rng.uniform(0.5, 0.95)
    edge = (reach_um - reshape.RADIUS * CROP.um_per_px) / 0.5 + generate_texture(7, rng) * rng.uniform(0.3, 2)
    body = np.clip(edge, 0, 1).astype(np.float32)
    mottled = body * np.maximum(1 + rng.uniform(0.2, 0.7) * generate_texture(rng.uniform(2, 5), rng), 0)
    dyes = apply_dye(mottled, (CYTOPLASM if rng.random() < 0.5 else CHROMATIN) * rng.uniform(0.1, 0.5), rng)
    dyes += apply_dye(
        body * np.maximum(generate_texture(rng.uniform(1.5, 2.5), rng) - 0.5, 0), PIGMENT * rng.uniform(0.08, 0.5), rng
    )
    count = int(rng.integers(8, 22) if is_schizont else rng.integers(1, 3))
    chromatin = draw_dots(
        sample_disc_points(count, reach_um * 0.9, rng), rng.uniform(0.3, 0.6 if count > 2 else 1, count)
    )
    dyes += apply_dye(chromatin, CHROMATIN * rng.uniform(0.6 if count > 2 else 0, 1.2), rng)
    stipples = np.maximum(generate_texture(rng.uniform(1.5, 2.5), rng) + 0.5, 0) * (1 - 0.7 * body)
    dyes += apply_dye(stipples, STIPPLING * rng.uniform(0, 0.3), rng)
    return dyes, body * np.clip(rng.uniform(0.1, 0.8) + 0.15 * generate_texture(4, rng), 0, 1).astype(np.float32)


def paint_amoeboid_stage(radius_um: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """A vivax trophozoite: chromatin dots and faint strands of cytoplasm in a stippled cell; like `paint_ring`."""
    count = int(rng.integers(1, 4))
    positions = sample_disc_points(count, radius_um - 1.2, rng)
    dyes = apply_dye(draw_dots(positions, rng.uniform(0.3, 0.6, count)), CHROMATIN * rng.uniform(0.7, 1.6), rng)
    body = draw_dots(positions + rng.normal(0, 0.8, positions.shape), rng.uniform(1.3, 2.6, count), 1.5)
    lobes = generate_texture(rng.uniform(5, 9), rng)
    dyes += apply_dye(body * np.exp(-6 * lobes**2), CYTOPLASM * rng.uniform(0.05, 0.4), rng)
    stipples = np.maximum(generate_texture(rng.uniform(1.5, 2.5), rng) + 0.8, 0)
    dyes += apply_dye(stipples, STIPPLING * rng.uniform(0.03, 0.3), rng)
    return dyes, body * np.clip(lobes, 0, 1) * np.float32(rng.uniform(0.1, 0.5))


def paint_gametocyte(radius_um: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """A gametocyte that fills its swollen cell: finely grained, and often paler than haemoglobin; like `paint_ring`."""
    edge = (radius_um * rng.uniform(0.7, 1) - reshape.RADIUS * CROP.um_per_px) / rng.uniform(
        0.5, 1.5
    ) + 0.3 * generate_texture(9, rng)
    body = np.clip(edge, 0, 1).astype(np.float32)
    dyes = apply_dye(
        body * np.maximum(generate_texture(rng.uniform(1.8, 3), rng), 0), PIGMENT * rng.uniform(0.08, 0.25), rng
    )
    dyes += apply_dye(
        np.maximum(1 + 0.5 * generate_texture(rng.uniform(2, 4), rng), 0), STIPPLING * rng.uniform(0.03, 0.7), rng
    )
    dyes += apply_dye(body, CYTOPLASM * rng.uniform(0, 0.2), rng)
    gone = rng.uniform(0, 0.8) + rng.uniform(0.04, 0.1) * generate_texture(2.5, rng) + 0.06 * generate_texture(7, rng)
    return dyes, body * np.clip(gone, 0, 1).astype(np.float32)


def paint_debris(positions_um: np.ndarray, rng: Generator) -> np.ndarray:
    """Fragments of platelets and nuclei at (n, 2) `positions_um`, in chromatin's colour and without cytoplasm."""
    grains = np.repeat(positions_um, rng.integers(1, 5, len(positions_um)), axis=0)
    grains = grains + rng.normal(0, rng.uniform(0.05, 0.4), grains.shape)
    crumbs = draw_dots(grains, rng.uniform(0.15, 0.45, len(grains)), rng.uniform(0.5, 0.9))
    return apply_dye(crumbs, np.array([rng.uniform(0.25, 0.8), 1, 0.35]) * rng.uniform(0.4, 1.8), rng)


def paint_howell_jolly_body(radius_um: float, rng: Generator) -> np.ndarray:
    """One round, dense, smooth dot with nothing beside it."""
    dot = draw_dots(sample_disc_points(1, radius_um - 1, rng), rng.uniform(0.4, 0.7, 1), 0.5)
    return apply_dye(dot, np.array([rng.uniform(0.5, 1), 1.1, 0.5]) * rng.uniform(0.9, 1.8), rng)


def paint_deposit(rng: Generator, reach_um: float) -> np.ndarray:
    """Grains of precipitated stain, which lie on cells and glass alike."""
    count = int(rng.integers(4, 12) * max(1, reach_um**1.2 / 2))
    grains = draw_dots(sample_disc_points(count, reach_um, rng), 0.1 + rng.exponential(0.1, count), rng.uniform(0.4, 1))
    return apply_dye(grains, np.array([1.0, 1.1, 0.7]) * rng.uniform(0.6, 2), rng)


def paint_precipitate(rng: Generator) -> np.ndarray:
    """Return a dense, angular flake of stain, as wide as a platelet clump."""
    positions = np.cumsum(rng.normal(0, rng.uniform(0.6, 1), (int(rng.integers(10, 30)), 2)), axis=0)
    flake = draw_dots(positions - positions.mean(axis=0), rng.uniform(0.25, 1, len(positions)), rng.uniform(0.4, 0.9))
    flake *= np.maximum(1 + rng.uniform(0, 0.4) * generate_texture(3, rng), 0)
    return apply_dye(flake, np.array([0.8, 1.2, 0.7]) * rng.uniform(0.9, 2.2), rng)


def paint_dust(rng: Generator, reach_um: float) -> np.ndarray:
    """A colourless speck: sharp and black, or a shadow or a ring out of focus, or a glint of water."""
    position = sample_disc_points(1, reach_um, rng)
    radius_um = rng.uniform(0.25, 1.3, 1)
    blur_px = rng.uniform(0.5, 3)
    speck = draw_dots(position, radius_um, blur_px)
    if rng.random() < 0.5:
        speck = draw_dots(position, radius_um + rng.uniform(0.25, 0.7), blur_px / 2) - speck * np.float32(
            rng.uniform(0.8, 1.8)
        )
    colour = np.exp(rng.normal(0, 0.08, 3)) * rng.uniform(0.15, 1.2) * (1, 1, rng.uniform(1, 1.3))
    if rng.random() < 0.15:  # stained dirt far out of focus
        speck = draw_dots(position, 2.5 * radius_um, rng.uniform(3, 6))
        colour = np.array([1, 0.8, 0.5]) * rng.uniform(0.4, 1.5)
    return cv2.merge([speck * np.float32(part) for part in colour])


def paint_specks(radius_um: float, rng: Generator) -> np.ndarray:
    """Return one to five small, sharp, nearly neutral grains within `radius_um`, with no cytoplasm beside them."""
    count = int(rng.integers(1, 6))
    positions = sample_disc_points(count, radius_um, rng)
    grains = draw_dots(positions, rng.uniform(0.12, 0.42, count), rng.uniform(0.4, 0.8))
    return apply_dye(grains, np.array([1.0, 1.0, 0.7]) * rng.uniform(0.3, 1.4), rng)


def paint_scratch(rng: Generator) -> np.ndarray:
    """Return a straight streak across the crop, as a signed multiple of the cell's own density per channel."""
    angle = rng.uniform(0, np.pi)
    y, x = (np.indices((bank.SIZE,) * 2, np.float32) - reshape.MIDDLE) * CROP.um_per_px
    distance_um = x * np.float32(np.cos(angle)) + y * np.float32(np.sin(angle)) + np.float32(rng.normal(0, 1.5))
    phase = distance_um / np.float32(rng.uniform(0.25, 1))
    streak = np.exp(-((phase / np.float32(rng.uniform(1, 3))) ** 2)) * np.cos(2 * phase + np.float32(rng.uniform(0, 7)))
    return apply_dye(streak, np.full(3, rng.uniform(0.2, 0.7)), rng)


def paint_water_artefact(radius_um: float, rng: Generator) -> np.ndarray:
    """Return refractile holes with dark rims, as a signed multiple of the cell's own density."""
    count = int(rng.integers(1, 4) if rng.random() < 0.6 else rng.integers(4, 14))
    positions = sample_disc_points(count, radius_um * rng.uniform(0.3, 0.9), rng)
    radii_um = rng.uniform(0.25, 0.9, count)
    holes = draw_dots(positions, radii_um, 0.5)
    rims = draw_dots(positions + rng.normal(0, 0.15, 2), radii_um + 0.3, 0.5) * (1 - holes)
    return rims * np.float32(rng.uniform(0.3, 1.2)) - holes * np.float32(rng.uniform(0, 1.1))
