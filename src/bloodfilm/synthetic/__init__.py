"""Synthetic blood films of known geometry, for the demo and for tests. They are no evidence of accuracy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.synthetic.brush import BACKGROUND_RGB, GRID_UM
from bloodfilm.synthetic.red_cells import RedCellForm, render_platelet, render_red_cell
from bloodfilm.synthetic.white_cells import APPEARANCES, PATCH_PX, render_white_cell

TYPICAL_CELL_TYPES = (
    ("neutrophil",) * 11 + ("lymphocyte",) * 6 + ("monocyte", "monocyte", "eosinophil", "eosinophil", "basophil")
)
_PLATELET_UM = 3.5  # clearance diameter
_PLACEMENT_ATTEMPTS = 30  # per cell
_RED_VARIANTS = 24  # rendered once per field and reused
_ABNORMAL_VARIANTS = 6
_CLEARANCE_FACTORS = {RedCellForm.TEARDROP: 1.25, RedCellForm.ELLIPTOCYTE: 1.35}  # in a normal cell's diameters


@dataclass(frozen=True)
class SyntheticCell:
    cell_type: str
    x: float  # of the centre, in pixels
    y: float
    diameter_um: float


@dataclass(frozen=True)
class SyntheticFilm:
    pixels: np.ndarray
    um_per_px: float
    white_cells: list[SyntheticCell]
    red_cells: int
    platelets: int


@dataclass(frozen=True)
class CellDistribution:
    """Density and shapes of the red cells and platelets. The default is normal cells that do not touch."""

    red_cover: float = 0.42  # target fraction of the area
    platelet_cover: float = 0.004
    forms: Mapping[RedCellForm, float] | None = None  # fraction of each abnormal shape
    max_overlap_um: float = 0  # by how much red cells may overlap


_DEFAULT_DISTRIBUTION = CellDistribution()


class _Canvas:
    """The optical density image of a field under construction."""

    def __init__(self, size_um: tuple[float, float], rng: Generator) -> None:
        self.size_um = np.array(size_um)
        self.rng = rng
        height, width = (self.size_um[::-1] / GRID_UM).round().astype(int) + 2 * PATCH_PX
        self._density = np.zeros((height, width, 3), np.float32)
        self._centres = np.zeros(0, complex)
        self._diameters = np.zeros(0)

    def reserve_position(self, diameter_um: float, margin_um: float, at_centre: bool = False) -> complex | None:
        """Reserve a free position and return it as x + iy in µm, or None if none was found."""
        points = self.rng.uniform(margin_um, self.size_um - margin_um, (_PLACEMENT_ATTEMPTS, 2))
        positions = (self.size_um[None] / 2 if at_centre else points) @ [1, 1j]
        is_free = (np.abs(positions[:, None] - self._centres) > (self._diameters + diameter_um) / 2).all(axis=1)
        for position in positions[is_free][:1]:
            self._centres = np.append(self._centres, position)
            self._diameters = np.append(self._diameters, diameter_um)
            return complex(position)
        return None

    def stamp(self, patch: FloatArray, position: complex) -> None:
        left = round(position.real / GRID_UM) + PATCH_PX - len(patch) // 2
        top = round(position.imag / GRID_UM) + PATCH_PX - len(patch) // 2
        self._density[top : top + len(patch), left : left + len(patch)] += patch

    def scatter(self, patches: list[np.ndarray], count: int, diameter_um: float) -> int:
        """Stamp up to `count` randomly chosen `patches` and return the number placed."""
        positions = [position for _ in range(count) if (position := self.reserve_position(diameter_um, 2)) is not None]
        for position in positions:
            self.stamp(patches[self.rng.integers(len(patches))], position)
        return len(positions)

    def render(self, um_per_px: float) -> UInt8Array:
        density = cv2.GaussianBlur(self._density[PATCH_PX:-PATCH_PX, PATCH_PX:-PATCH_PX], (0, 0), 0.8)
        size = (self.size_um / um_per_px).round().astype(int).tolist()
        intensity = cv2.resize(cv2.exp(-density), size, interpolation=cv2.INTER_AREA) * BACKGROUND_RGB
        return np.clip(intensity, 0, 255).astype(np.uint8)


def _add_white_cells(canvas: _Canvas, types: Sequence[str], um_per_px: float) -> list[SyntheticCell]:
    cells: list[SyntheticCell] = []
    for name in types:
        appearance = APPEARANCES[name]
        position = canvas.reserve_position(
            appearance.diameter_um + 1, min(11, canvas.size_um.min() / 2), at_centre=not cells
        )
        if position is not None:
            canvas.stamp(render_white_cell(appearance, canvas.rng), position)
            cells.append(
                SyntheticCell(name, position.real / um_per_px, position.imag / um_per_px, appearance.diameter_um)
            )
    return cells


def _count_discs(canvas: _Canvas, cover: float, diameter_um: float) -> float:
    return canvas.size_um.prod() * cover / (np.pi / 4 * diameter_um**2)


def _add_red_cells(canvas: _Canvas, diameter_um: float, spread: CellDistribution) -> int:
    abnormal_fractions = spread.forms or {}
    placed_count = 0
    for form, fraction in {**abnormal_fractions, RedCellForm.NORMAL: 1 - sum(abnormal_fractions.values())}.items():
        variants = _RED_VARIANTS if form is RedCellForm.NORMAL else _ABNORMAL_VARIANTS
        patches = [render_red_cell(diameter_um, form, canvas.rng) for _ in range(variants)]
        count = round(_count_discs(canvas, spread.red_cover * fraction, diameter_um))
        placed_count += canvas.scatter(
            patches, count, diameter_um * _CLEARANCE_FACTORS.get(form, 1) - spread.max_overlap_um
        )
    return placed_count


def generate_film(
    size_um: tuple[float, float] = (150, 110),
    um_per_px: float = 0.1,
    types: Sequence[str] | None = None,
    red_cell_um: float | None = 7.7,
    seed: int = 0,
    spread: CellDistribution = _DEFAULT_DISTRIBUTION,
) -> SyntheticFilm:
    """Draw one field.

    Args:
        size_um: Its width and height.
        um_per_px: The scale of the picture.
        types: Its white cells, the first of them at its centre. By default, eight of a usual mixture.
        red_cell_um: The red cells' diameter; None for a field without red cells and platelets.
        seed: The same seed gives the same field.
        spread: How many red cells and platelets there are, and of which forms.

    Example:
        >>> generate_film((60, 40), types=["blast"]).pixels.shape
        (400, 600, 3)
    """
    rng = np.random.default_rng(seed)
    canvas = _Canvas(size_um, rng)
    cells = _add_white_cells(canvas, rng.choice(TYPICAL_CELL_TYPES, 8).tolist() if types is None else types, um_per_px)
    if not red_cell_um:
        return SyntheticFilm(canvas.render(um_per_px), um_per_px, cells, 0, 0)
    count = int(_count_discs(canvas, spread.platelet_cover, _PLATELET_UM))
    platelets = canvas.scatter(
        [render_platelet(rng) for _ in range(min(count, _ABNORMAL_VARIANTS))], count, _PLATELET_UM
    )
    red_cells = _add_red_cells(canvas, red_cell_um, spread)
    return SyntheticFilm(canvas.render(um_per_px), um_per_px, cells, red_cells, platelets)
