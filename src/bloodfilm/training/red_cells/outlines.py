"""Outlines and pallor for each red-cell finding, from its textbook definition, to reshape real cells with.

An outline is (n, 2) points in µm around the origin.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.domain.red_cell_report import Finding

_ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


def _sample_perturbation(rng: Generator, amount: float) -> np.ndarray:
    waves = np.arange(2, 7)[:, None]
    return 1 + (rng.normal(0, amount, (5, 1)) / waves * np.sin(waves * _ANGLES + rng.uniform(0, 7, (5, 1)))).sum(axis=0)


def _make_oval(rng: Generator, diameter_um: float, elongation: float, radii: np.ndarray | float = 1.0) -> np.ndarray:
    radii = radii * _sample_perturbation(rng, rng.uniform(0, 0.04))
    return _CIRCLE * radii[:, None] * diameter_um / 2 * (elongation**0.5, elongation**-0.5)


def _make_spikes(angles: np.ndarray, heights: np.ndarray, widths: np.ndarray) -> np.ndarray:
    away = np.abs((_ANGLES - angles[:, None] + np.pi) % (2 * np.pi) - np.pi)
    return (heights[:, None] * np.exp(-((away / widths[:, None]) ** 1.5))).max(axis=0)


def make_disc(rng: Generator) -> np.ndarray:
    return _make_oval(rng, rng.uniform(5.8, 9.2), 1 + 0.3 * rng.random() ** 2)


def _make_spherocyte(rng: Generator) -> np.ndarray:
    return _make_oval(rng, rng.uniform(4.6, 6.7), 1 + 0.2 * rng.random() ** 2)


def _make_elliptocyte(rng: Generator) -> np.ndarray:
    elongation = 1.55 + 2.6 * rng.random() ** 2
    points = _make_oval(rng, rng.uniform(5.6, 7.6) * elongation**-0.1, elongation)
    half_width = np.abs(points[:, 1]).max()
    points[:, 1] = np.sign(points[:, 1]) * half_width * np.abs(points[:, 1] / half_width) ** rng.uniform(0.75, 1)
    return points


def _make_teardrop(rng: Generator) -> np.ndarray:
    tail = _make_spikes(np.zeros(1), rng.uniform(0.25, 0.9, 1), rng.uniform(0.18, 0.55, 1))
    points = _make_oval(rng, rng.uniform(5.4, 7.6), rng.uniform(1, 1.45), 1 + tail)
    points[:, 1] += rng.normal(0, 0.02) * np.maximum(points[:, 0], 0) ** 2
    return points


def _make_echinocyte(rng: Generator) -> np.ndarray:
    count = rng.integers(10, 24)
    angles = (np.arange(count) + rng.normal(0, 0.2, count)) * 2 * np.pi / count
    heights = rng.uniform(0.11, 0.28) * rng.uniform(0.5, 1.25, count)
    radii = 1 + _make_spikes(angles, heights, np.full(count, rng.uniform(1.3, 2.2) / count))
    return _make_oval(rng, rng.uniform(5, 7.6), 1 + 0.7 * rng.random() ** 2, radii * _sample_perturbation(rng, 0.05))


def _make_acanthocyte(rng: Generator) -> np.ndarray:
    count = rng.integers(5, 10)
    angles = (np.arange(count) + rng.normal(0, 0.35, count)) * 2 * np.pi / count
    spikes = _make_spikes(angles, rng.uniform(0.14, 0.55, count), rng.uniform(0.1, 0.3, count))
    return _make_oval(rng, rng.uniform(4.3, 6.7), 1 + 1.2 * rng.random() ** 2, _sample_perturbation(rng, 0.16) + spikes)


def _make_sickle_cell(rng: Generator) -> np.ndarray:
    along = _CIRCLE[:, 0]
    widths = (1 - along**2) ** rng.uniform(0.8, 1.3) * (1 + rng.normal(0, 0.15) * along) + 0.06
    across = np.sign(_CIRCLE[:, 1]) * widths * rng.uniform(1.2, 2.1) + rng.uniform(0, 3.2) * along**2
    return np.column_stack([along * rng.uniform(5.3, 7.6), across + rng.normal(0, 0.4) * along**3])


def _make_schistocyte(rng: Generator) -> np.ndarray:
    if rng.random() < 0.25:  # a rounded piece, with a horn or two where it was torn off
        angles = rng.normal(0, 0.3) + np.array([0, rng.uniform(0.9, np.pi)])
        horns = _make_spikes(angles, rng.uniform((0.3, 0), 0.7), rng.uniform(0.15, 0.45, 2))
        return _make_oval(rng, rng.uniform(2.6, 4.9), rng.uniform(0.8, 1.7), _sample_perturbation(rng, 0.16) + horns)
    if rng.random() < 0.45:  # a helmet or a crescent: what a straight or hollow cut leaves of a disc
        points = _make_oval(rng, rng.uniform(4.8, 7.4), rng.uniform(0.7, 1.2))
        cut = rng.uniform(-1.2, 0.6) + rng.uniform(-0.03, 0.16) * points[:, 1] ** 2 + rng.normal(0, 0.15) * points[:, 1]
        return np.column_stack(
            [np.minimum(points[:, 0], cut + 0.6 * (_sample_perturbation(rng, 0.3) - 1)), points[:, 1]]
        )
    count = rng.integers(3, 5)  # a triangle or a shard
    angles = (np.arange(count) + rng.normal(0, 0.17, count)) * 2 * np.pi / count
    corners = _make_spikes(angles, rng.uniform(0.15, 0.8, count), rng.uniform(0.25, 0.55, count))
    return _make_oval(
        rng, rng.uniform(2.2, 4.5), 1 + 1.6 * rng.random() ** 1.5, _sample_perturbation(rng, 0.1) + corners
    )


OUTLINES: dict[Finding, Callable[[Generator], np.ndarray]] = {
    Finding.SCHISTOCYTE: _make_schistocyte,
    Finding.SPHEROCYTE: _make_spherocyte,
    Finding.TEARDROP: _make_teardrop,
    Finding.ELLIPTOCYTE: _make_elliptocyte,
    Finding.ECHINOCYTE: _make_echinocyte,
    Finding.ACANTHOCYTE: _make_acanthocyte,
    Finding.SICKLE_CELL: _make_sickle_cell,
}
# The share of cells that have any pallor, where it is not all of them.
_PALLOR_PROBABILITIES = {
    Finding.SCHISTOCYTE: 0.2,
    Finding.SPHEROCYTE: 0.0,
    Finding.ACANTHOCYTE: 0.15,
    Finding.SICKLE_CELL: 0.1,
    Finding.ECHINOCYTE: 0.85,
    Finding.TEARDROP: 0.85,
    Finding.ELLIPTOCYTE: 0.8,
}


def _make_soft_mask(distance: np.ndarray, edge: float, softness: float) -> np.ndarray:
    return 0.5 - 0.5 * np.tanh((distance - np.float32(edge)) / np.float32(softness))


def _compute_spot_distance(depth: np.ndarray, rng: Generator, elongation: float, stray: float = 0.06) -> np.ndarray:
    """Distance from near the cell's centre, in radii of the cell, along the longer axis of an oval."""
    y, x = (np.indices(depth.shape, np.float32) - len(depth) / 2) / depth.max() + rng.normal(0, stray, (2, 1, 1))
    angle = rng.uniform(0, np.pi)
    along = x * np.cos(angle) + y * np.sin(angle)
    across = y * np.cos(angle) - x * np.sin(angle) + rng.normal(0, 0.12) * along**2
    return np.hypot(along, across * elongation).astype(np.float32)


def sample_pallor(finding: Finding, depth: np.ndarray, rng: Generator) -> np.ndarray:
    """The share of haemoglobin that each pixel lacks. `depth` is its distance inside the outline, in pixels."""
    if rng.random() >= _PALLOR_PROBABILITIES.get(finding, 1):
        return np.zeros_like(depth)
    outward = cv2.GaussianBlur(1 - depth / depth.max(), (0, 0), 1.5)
    softness = rng.uniform(0.07, 0.24)
    if finding is Finding.STOMATOCYTE:
        slit = _make_soft_mask(
            _compute_spot_distance(depth, rng, rng.uniform(2.3, 4.5)), rng.uniform(0.45, 0.72), softness + 0.05
        )
        return slit * rng.uniform(0.45, 1)
    if finding is Finding.HYPOCHROMIC:
        return _make_soft_mask(outward, rng.uniform(0.6, 0.76), softness * 0.8) * rng.uniform(0.65, 0.95)
    if finding is Finding.TARGET_CELL:
        edge = rng.uniform(0.5, 0.76)
        centre = _make_soft_mask(
            _compute_spot_distance(depth, rng, rng.uniform(1, 1.5), 0.1), edge * rng.uniform(0.35, 0.6), softness * 0.7
        )
        return (
            _make_soft_mask(outward, edge, softness * 0.7)
            * (1 - centre * rng.uniform(0.5, 1.1))
            * rng.uniform(0.25, 0.95)
        )
    if finding is Finding.ECHINOCYTE and rng.random() < 0.3:  # punched out by water in the stain
        return _make_soft_mask(
            _compute_spot_distance(depth, rng, rng.uniform(1, 1.5)), rng.uniform(0.25, 0.55), 0.08
        ) * rng.uniform(0.7, 1.1)
    if finding is Finding.NORMAL:
        spot = _compute_spot_distance(depth, rng, 1 + 0.5 * rng.random() ** 2)
        return _make_soft_mask(spot, rng.uniform(0.2, 0.5), softness * 1.4) * rng.uniform(0.25, 0.95)
    return _make_soft_mask(outward, rng.uniform(0.25, 0.6), softness * 1.3) * rng.uniform(0.2, 0.9)
