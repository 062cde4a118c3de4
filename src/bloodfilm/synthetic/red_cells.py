"""Rendering of red cells and platelets."""

from enum import StrEnum, auto

import numpy as np
from numpy.random import Generator

from bloodfilm.domain.arrays import ComplexArray, FloatArray
from bloodfilm.synthetic.brush import (
    blend,
    compute_ellipse_distance,
    create_coordinate_grid,
    render_granules,
    sample_noise,
    to_optical_density,
    to_soft_mask,
)

PATCH_PX = 140
_PLATELET_PX = 60
_HAEMOGLOBIN = to_optical_density((204, 154, 160))


class RedCellForm(StrEnum):
    """The red cells that can be drawn."""

    NORMAL = auto()
    TEARDROP = auto()
    SCHISTOCYTE = auto()
    TARGET_CELL = auto()
    ELLIPTOCYTE = auto()
    INFECTED = auto()  # with a ring form of malaria


def _compute_edge_distance(coordinates: ComplexArray, form: RedCellForm, rng: Generator) -> FloatArray:
    """From the middle, where 1 is the cell's edge. `coordinates` are in radii of a normal cell."""
    if form is RedCellForm.TEARDROP:
        narrowing = 1 + 1.1 * np.clip(coordinates.real + 0.35, 0, None) ** 2
        return np.hypot(coordinates.real / 1.36, coordinates.imag * narrowing / 0.86)
    if form is RedCellForm.SCHISTOCYTE:
        disc_distance = compute_ellipse_distance(coordinates + 0.35, 0.85)
        return np.maximum(disc_distance, 2 - compute_ellipse_distance(coordinates + rng.uniform(1.3, 1.55), 1.25))
    return compute_ellipse_distance(
        coordinates, 1, 2.1 if form is RedCellForm.ELLIPTOCYTE else 1 + abs(rng.normal(0, 0.09))
    )


def _add_ring_form(stain: FloatArray, coordinates: ComplexArray) -> FloatArray:
    ring = np.exp(-(((compute_ellipse_distance(coordinates - 0.38, 0.27) - 1) / 0.25) ** 2))
    stain = blend(stain, to_optical_density((120, 105, 180)), ring * 0.9)
    return blend(
        stain,
        to_optical_density((100, 30, 110)),
        to_soft_mask(compute_ellipse_distance(coordinates - 0.38 - 0.26j, 0.13), 3),
    )


def render_red_cell(diameter_um: float, form: RedCellForm, rng: Generator) -> FloatArray:
    """(PATCH_PX, PATCH_PX, 3) densities of one cell."""
    coordinates = create_coordinate_grid(PATCH_PX, 0.7, rng) / (diameter_um * rng.normal(1, 0.04) / 2)
    distance = _compute_edge_distance(coordinates, form, rng)
    depth = np.ones_like(distance)
    if form is RedCellForm.TARGET_CELL:
        depth -= 0.7 * np.exp(-(((distance - 0.5) / 0.17) ** 2))
    elif form is not RedCellForm.SCHISTOCYTE:
        depth -= rng.uniform(0.5, 0.8) * np.exp(-((distance / rng.uniform(0.4, 0.5)) ** 2.6))
    depth *= 1 - 0.22 * np.clip(distance, 0, 1) ** 10 + 0.03 * sample_noise(PATCH_PX, 5, rng)
    stain = depth[..., None] * _HAEMOGLOBIN * np.float32(rng.uniform(0.9, 1.14))
    if form is RedCellForm.INFECTED:
        stain = _add_ring_form(stain, coordinates)
    return stain * to_soft_mask(distance, 16)[..., None]


def render_platelet(rng: Generator) -> FloatArray:
    """Densities of one platelet: dark granules in a pale, ragged body."""
    distance = compute_ellipse_distance(
        create_coordinate_grid(_PLATELET_PX, 1, rng), rng.uniform(1.15, 1.5), rng.uniform(1, 1.35)
    )
    granules = render_granules(_PLATELET_PX, 190, 1.7, rng) * to_soft_mask(distance / 0.75, 3)
    stain = blend(to_optical_density((178, 158, 200)), to_optical_density((104, 56, 142)), granules)
    return stain * to_soft_mask(distance + 0.06 * sample_noise(_PLATELET_PX, 1.6, rng), 5)[..., None]
