"""Rendering of nucleated cells under a Romanowsky stain."""

from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.domain.arrays import ComplexArray, FloatArray
from bloodfilm.synthetic.brush import (
    GRID_UM,
    RgbColor,
    blend,
    compute_ellipse_distance,
    create_coordinate_grid,
    render_granules,
    sample_noise,
    to_optical_density,
    to_soft_mask,
)

PATCH_PX = 220


@dataclass(frozen=True)
class GranuleLayer:
    count: int  # on the whole patch
    radius_px: float
    colour: RgbColor
    over_nucleus: float = 0  # how much of them shows there


@dataclass(frozen=True)
class NuclearLobe:
    """In cell radii."""

    x: float
    y: float
    radius: float
    elongation: float = 1  # across the line from the cell's middle


@dataclass(frozen=True)
class CellAppearance:
    diameter_um: float
    cytoplasm: RgbColor
    rim: RgbColor  # of the cytoplasm at the cell's edge
    chromatin: RgbColor
    nuclei: tuple[tuple[NuclearLobe, ...], ...]  # a cell has one of these shapes
    clumping: float = 0.24
    bridge: float = 0.035  # the half width of what joins the lobes, in cell radii
    granules: tuple[GranuleLayer, ...] = ()
    nucleoli: int = 0
    warp_px: float = 1.2


_THREE_LOBES = (NuclearLobe(-0.42, 0.2, 0.3, 1.4), NuclearLobe(0, -0.42, 0.29, 1.5), NuclearLobe(0.44, 0.2, 0.29, 1.3))
_FOUR_LOBES = (
    NuclearLobe(-0.36, 0.36, 0.25, 1.3),
    NuclearLobe(-0.38, -0.27, 0.26, 1.4),
    NuclearLobe(0.27, -0.4, 0.27, 1.4),
    NuclearLobe(0.42, 0.26, 0.24, 1.2),
)
_FOLDED = (NuclearLobe(-0.44, 0.05, 0.3, 1.7), NuclearLobe(0.1, -0.36, 0.3, 1.2), NuclearLobe(0.3, 0.3, 0.31, 1.4))
_HORSESHOE = (
    NuclearLobe(-0.42, 0.2, 0.36),
    NuclearLobe(-0.25, -0.26, 0.42),
    NuclearLobe(0.18, -0.34, 0.42),
    NuclearLobe(0.44, 0.1, 0.36),
)
_KIDNEY = (NuclearLobe(-0.38, 0.04, 0.42, 1.3), NuclearLobe(0, -0.34, 0.42), NuclearLobe(0.4, 0.04, 0.4, 1.3))

APPEARANCES = {
    "neutrophil": CellAppearance(
        13,
        cytoplasm=(226, 192, 194),
        rim=(208, 176, 190),
        chromatin=(66, 34, 116),
        nuclei=(_THREE_LOBES, _FOUR_LOBES, _FOLDED),
        granules=(GranuleLayer(1500, 1.3, (205, 150, 175)), GranuleLayer(380, 1.2, (160, 105, 160))),
    ),
    "eosinophil": CellAppearance(
        13.5,
        cytoplasm=(206, 152, 168),
        rim=(205, 160, 175),
        chromatin=(96, 58, 140),
        nuclei=((NuclearLobe(-0.42, -0.16, 0.41, 1.5), NuclearLobe(0.42, -0.16, 0.39, 1.4)),),
        granules=(GranuleLayer(1300, 3.2, (132, 64, 110), 0.1), GranuleLayer(1100, 2.4, (214, 128, 128), 0.2)),
    ),
    "basophil": CellAppearance(
        11.5,
        cytoplasm=(178, 128, 178),
        rim=(172, 126, 178),
        chromatin=(104, 58, 146),
        nuclei=((NuclearLobe(-0.3, 0, 0.42, 1.3), NuclearLobe(0.3, 0.1, 0.42, 1.2)),),
        granules=(GranuleLayer(620, 3, (48, 26, 104), 0.9),),
    ),
    "lymphocyte": CellAppearance(
        10,
        cytoplasm=(184, 180, 212),
        rim=(130, 130, 192),
        chromatin=(82, 40, 130),
        nuclei=((NuclearLobe(0.1, 0, 0.84, 1.05),),),
        clumping=0.18,
        warp_px=2,
    ),
    "monocyte": CellAppearance(
        16,
        cytoplasm=(180, 168, 200),
        rim=(156, 152, 198),
        chromatin=(118, 74, 156),
        nuclei=(_HORSESHOE, _KIDNEY),
        clumping=0.24,
        bridge=0.3,
        granules=(GranuleLayer(1100, 1.1, (156, 122, 180)), GranuleLayer(40, 4, (246, 232, 218))),
        warp_px=2.6,
    ),
    "blast": CellAppearance(
        15.5,
        cytoplasm=(156, 146, 196),
        rim=(100, 90, 162),
        chromatin=(126, 68, 146),
        nuclei=((NuclearLobe(0.06, 0, 0.88, 1.04),),),
        clumping=0.06,
        nucleoli=2,
        warp_px=1.8,
    ),
    "immature_granulocyte": CellAppearance(
        14.5,
        cytoplasm=(204, 168, 190),
        rim=(172, 146, 190),
        chromatin=(92, 46, 130),
        nuclei=((NuclearLobe(0.3, 0, 0.6, 1.45),),),
        granules=(GranuleLayer(1500, 1.4, (176, 116, 166)), GranuleLayer(700, 1.4, (124, 66, 140))),
    ),
    "erythroblast": CellAppearance(
        9.5,
        cytoplasm=(192, 162, 182),
        rim=(182, 154, 180),
        chromatin=(50, 30, 102),
        nuclei=((NuclearLobe(0.24, 0, 0.52),),),
        clumping=0.07,
    ),
}


def _render_nucleus_mask(coordinates: ComplexArray, appearance: CellAppearance, rng: Generator) -> FloatArray:
    """The nucleus's cover. `coordinates` are in cell radii."""
    coordinates = coordinates + 0.022 * (sample_noise(PATCH_PX, 8, rng) + 1j * sample_noise(PATCH_PX, 8, rng))
    lobes = appearance.nuclei[rng.integers(len(appearance.nuclei))]
    centres = [complex(lobe.x, lobe.y) + complex(*rng.normal(0, 0.025, 2)) for lobe in lobes]
    distances = [
        compute_ellipse_distance(
            (coordinates - centre) * (1j * abs(centre) / centre), lobe.radius * rng.normal(1, 0.03), lobe.elongation
        )
        for lobe, centre in zip(lobes, centres, strict=True)
    ]
    for start, end in pairwise(centres):
        projection = np.clip(((coordinates - start) / (end - start)).real, 0, 1)
        distances.append(np.abs(coordinates - start - projection * (end - start)) / appearance.bridge)
    alpha = cv2.GaussianBlur((np.min(distances, axis=0) < 1).astype(np.float32), (0, 0), 2)
    return np.clip((alpha - 0.32) * 3, 0, 1)


def _render_chromatin(
    coordinates: ComplexArray, nucleus: FloatArray, appearance: CellAppearance, rng: Generator
) -> FloatArray:
    clumps = 0.6 * sample_noise(PATCH_PX, 2.6, rng) + 0.8 * sample_noise(PATCH_PX, 1.3, rng)
    membrane = 1 - cv2.GaussianBlur(nucleus, (0, 0), 2.5)
    # Clumps have pale clefts between them, but grow no darker than the stain allows.
    depth = (
        1 + appearance.clumping * np.minimum(clumps, 0.9) + 0.035 * sample_noise(PATCH_PX, 0.8, rng) + 0.45 * membrane
    )
    stain = to_optical_density(appearance.chromatin) * depth[..., None].clip(0.3)
    for _ in range(appearance.nucleoli):
        nucleolus = compute_ellipse_distance(coordinates - complex(*rng.uniform(-0.4, 0.4, 2)), rng.uniform(0.11, 0.17))
        stain = blend(stain, to_optical_density((132, 100, 168)), 0.7 * to_soft_mask(nucleolus, 2.5))
    return stain


def render_white_cell(appearance: CellAppearance, rng: Generator) -> FloatArray:
    """(PATCH_PX, PATCH_PX, 3) densities of one cell."""
    radius_um = appearance.diameter_um / 2
    coordinates = create_coordinate_grid(PATCH_PX, appearance.warp_px, rng) / radius_um
    distance = compute_ellipse_distance(coordinates, 1, rng.uniform(0.92, 1.1))
    nucleus = _render_nucleus_mask(coordinates, appearance, rng)
    stain = blend(
        to_optical_density(appearance.cytoplasm), to_optical_density(appearance.rim), np.clip(distance, 0, 1) ** 6
    )
    stain = stain * (1 + 0.09 * sample_noise(PATCH_PX, 1.6, rng) + 0.08 * sample_noise(PATCH_PX, 5, rng))[..., None]
    stain = blend(stain, _render_chromatin(coordinates, nucleus, appearance, rng), nucleus)
    for granules in appearance.granules:
        alpha = render_granules(PATCH_PX, granules.count, granules.radius_px, rng)
        stain = blend(stain, to_optical_density(granules.colour), alpha * (1 - nucleus * (1 - granules.over_nucleus)))
    return stain * to_soft_mask(distance + 0.008 * sample_noise(PATCH_PX, 2.6, rng), radius_um / GRID_UM / 2)[..., None]
