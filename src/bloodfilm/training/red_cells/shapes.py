"""Training the shape network: on Chula's labels, on other labs' ordinary cells, and on reshaped and overlaid ones."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.detection import maps
from bloodfilm.domain.arrays import FloatArray, IntArray, RecordArray, UInt8Array
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS, Finding
from bloodfilm.red_cells import crops
from bloodfilm.training.red_cells import bank, reshape
from bloodfilm.training.red_cells.bank import CROP
from bloodfilm.training.red_cells.examples import ExampleSampler, RedCellExample, RedCellTask, sample_row
from bloodfilm.training.red_cells.networks import ShapeNet

OVALOCYTE = 6
ELONGATED = 1.4  # an ovalocyte counts as an elliptocyte from this ratio of its axes on
CHULA_WEIGHTS = (14, 1, 1, 7, 5.5, 4, 3, 2, 2.5, 3.5, 0.5, 3, 1)  # of each of its classes in a batch
RESHAPED = dict.fromkeys(RED_CELL_FINDINGS[:-1], 2.0) | {
    Finding.SCHISTOCYTE: 5.0,
    Finding.ACANTHOCYTE: 5.0,
    Finding.ECHINOCYTE: 3.0,
    Finding.TEARDROP: 3.0,
}
HEALTHY = (bank.SourceLab.PBC, bank.SourceLab.RAABIN, bank.SourceLab.BCISC, bank.SourceLab.BCCD)
ORDINARY = (Finding.NORMAL, Finding.UNREADABLE)
DISTORTED = (*ORDINARY, Finding.ELLIPTOCYTE, Finding.ECHINOCYTE)  # a healthy cell after poor spreading or drying
OVERLAPPING_GAP = 0.68
APART_GAP = 0.92


def _encode_findings(*findings: Finding) -> list[int]:
    return [RED_CELL_FINDINGS.index(finding) for finding in findings]


def _compute_green_density(cell: np.void) -> FloatArray:
    """Green density, as a multiple of the film's red cells'."""
    light = cv2.log(cell["pixels"][..., 1] + np.float32(crops.LOG_OFFSET))
    return (np.log(cell["glass"][1] + np.float32(crops.LOG_OFFSET)) - light) / max(cell["film"][1], np.float32(0.06))


def _get_reliable_diameter(cell: np.void) -> float:
    return cell["diameter_um"] if cell["gap"] > 1 and cell["solidity"] > 0.9 else np.nan


def _degrade(green: FloatArray, rng: Generator) -> FloatArray:
    """Another lab's contrast, focus, sharpening and noise."""
    bend = np.float32(rng.uniform(-0.25, 0.3))
    green = green * (1 - bend + bend * np.minimum(green, 1.6))
    if rng.random() < 0.25:
        green = cv2.GaussianBlur(green, (0, 0), rng.uniform(0.4, 1.2))
    if rng.random() < 0.4:
        green += (green - cv2.blur(green, (int(rng.integers(1, 5)) * 2 + 1,) * 2)) * np.float32(rng.uniform(0.2, 1.5))
    if rng.random() < 0.4:
        green += (rng.random(green.shape, np.float32) - 0.5) * np.float32(rng.uniform(0, 0.25))
    slope = np.linspace(-1, 1, len(green), dtype=np.float32) * np.float32(rng.normal(0, 0.04))
    return green * np.float32(np.exp(rng.normal(0, 0.15))) + slope + np.float32(rng.normal(0.01, 0.04))


class ShapeTask(RedCellTask):
    def __init__(self, net: ShapeNet, cells: RecordArray) -> None:
        self.cells = cells
        self.donors = reshape.find_donor_rows(cells)
        red = cells["kind"] == maps.RED
        is_chula = red & (cells["lab"] == bank.SourceLab.CHULA)
        samplers: list[tuple[float, ExampleSampler]] = [(6, self._sample_overlapping), (1.2, self._sample_unreadable)]
        for label, weight in enumerate(CHULA_WEIGHTS):
            samplers.append(
                (weight, partial(self._sample_labelled, np.flatnonzero(is_chula & (cells["label"] == label))))
            )
        is_uganda = cells["lab"] == bank.SourceLab.UGANDA
        self.negative_rows = np.flatnonzero(is_uganda & (cells["label"] == bank.NEGATIVE))
        sickle_rows = np.flatnonzero(is_uganda & (cells["label"] == bank.SICKLE_CELL))
        unboxed_rows = np.flatnonzero(is_uganda & (cells["label"] == bank.NO_LABEL))
        samplers += [
            (6, partial(self._sample_real, sickle_rows, [Finding.SICKLE_CELL], 0.02)),
            (6, partial(self._sample_real, self.negative_rows, ORDINARY, 0.05)),
            # Uganda's readers boxed only some of the sickle cells, hence the label noise.
            (4, partial(self._sample_real, unboxed_rows, [*ORDINARY, Finding.ELLIPTOCYTE, Finding.TEARDROP], 0.1)),
        ]
        for lab in (*HEALTHY, bank.SourceLab.JHU, bank.SourceLab.MUNICH):
            rows = np.flatnonzero(red & (cells["lab"] == lab))
            samplers.append((3.5 if lab in HEALTHY else 0.5, partial(self._sample_unlabelled, rows)))
        samplers += [(weight, partial(self._sample_reshaped, finding)) for finding, weight in RESHAPED.items()]
        super().__init__(net, samplers)

    def mine_hard_negatives(self) -> None:
        rows = np.flatnonzero((self.cells["kind"] == maps.RED) & np.isin(self.cells["lab"], HEALTHY))
        fragments = _encode_findings(Finding.SCHISTOCYTE, Finding.SICKLE_CELL, Finding.ACANTHOCYTE, Finding.TEARDROP)
        artefacts = _encode_findings(Finding.STOMATOCYTE, Finding.SPHEROCYTE, Finding.HYPOCHROMIC)
        false_fragments = self.find_false_alarms(self.cells, rows, fragments, 0.05)
        false_artefacts = self.find_false_alarms(self.cells, rows[::2], artefacts, 0.08)
        false_in_uganda = self.find_false_alarms(self.cells, self.negative_rows, fragments, 0.06)
        chula_rows = np.flatnonzero((self.cells["lab"] == bank.SourceLab.CHULA) & (self.cells["label"] >= 0))[::2]
        false_sickles = self.find_false_alarms(self.cells, chula_rows, _encode_findings(Finding.SICKLE_CELL), 0.03)
        self.mined = [
            (5, partial(self._sample_labelled, false_sickles)),
            (6, partial(self._sample_real, false_fragments, DISTORTED, 0.03)),
            (4, partial(self._sample_real, false_artefacts, DISTORTED, 0.03)),
            (4, partial(self._sample_real, false_in_uganda, ORDINARY, 0.05)),
        ]

    def _sample_real(
        self, rows: np.ndarray, findings: Sequence[Finding], label_noise: float, rng: Generator
    ) -> RedCellExample:
        """Return one of `rows`, for which any of `findings` is correct."""
        green = _compute_green_density(self.cells[sample_row(rows, rng)])
        return RedCellExample(green, _encode_findings(*findings), label_noise)

    def _sample_labelled(self, rows: IntArray, rng: Generator) -> RedCellExample:
        cell = self.cells[sample_row(rows, rng)]
        findings = [bank.CHULA_FINDINGS[cell["label"]]]
        if cell["label"] == OVALOCYTE and not cell["elongation"] >= ELONGATED:
            findings.append(Finding.NORMAL)
        if findings[0] is Finding.ECHINOCYTE:
            findings += [Finding.ACANTHOCYTE] * bool(cell["solidity"] < 0.85)
        if cell["gap"] < OVERLAPPING_GAP:
            findings.append(Finding.UNREADABLE)
        return RedCellExample(
            self._add_neighbour(_compute_green_density(cell), _get_reliable_diameter(cell), rng),
            _encode_findings(*findings),
            0.02,
            _get_reliable_diameter(cell),
        )

    def _sample_unlabelled(self, rows: np.ndarray, rng: Generator) -> RedCellExample:
        """A cell from a set that is not about red cells. Most are normal, or else they overlap."""
        cell = self.cells[sample_row(rows, rng)]
        findings = [Finding.NORMAL] * bool(cell["gap"] > OVERLAPPING_GAP) + [Finding.UNREADABLE] * bool(
            cell["gap"] < APART_GAP
        )
        if cell["gap"] >= APART_GAP and not cell["solidity"] > 0.94:  # a neighbour without a box, or a true odd shape
            findings.append(Finding.UNREADABLE)
        return RedCellExample(
            _compute_green_density(cell), _encode_findings(*findings), 0.1, _get_reliable_diameter(cell)
        )

    def _sample_cutout(self, rng: Generator) -> tuple[np.ndarray, float]:
        cell = self.cells[sample_row(self.donors, rng)]
        return _compute_green_density(cell) * reshape.make_disc_mask(cell["diameter_um"]), cell["diameter_um"]

    def _add_neighbour(self, green: FloatArray, diameter_um: float, rng: Generator) -> FloatArray:
        """Sometimes with a neighbour that touches it, or a platelet or speck, which changes nothing."""
        if np.isfinite(diameter_um) and rng.random() < 0.25:
            other, other_um = self._sample_cutout(rng)
            zoom = rng.uniform(0.15, 0.4) if rng.random() < 0.4 else 1
            shift = reshape.sample_shift(rng, (diameter_um + zoom * other_um) / 2 * rng.uniform(0.97, 1.2))
            return np.maximum(
                green, reshape.apply_random_transform(other, rng, zoom, shift) * np.float32(zoom**-0.4) - 0.03
            )
        return green

    def _sample_reshaped(self, finding: Finding, rng: Generator) -> RedCellExample:
        cell = self.cells[sample_row(self.donors, rng)]
        green, diameter_um = reshape.reshape_cell(_compute_green_density(cell), cell["diameter_um"], finding, rng)
        return RedCellExample(green, _encode_findings(finding), 0.005, diameter_um)

    def _sample_overlapping(self, rng: Generator) -> RedCellExample:
        cell = self.cells[sample_row(self.donors, rng)]
        other, other_um = self._sample_cutout(rng)
        shift = reshape.sample_shift(rng, (cell["diameter_um"] + other_um) / 2 * rng.uniform(0.25, 0.8))
        green = _compute_green_density(cell)
        if rng.random() < 0.4:  # each fills the other's pallor
            green = np.maximum(green, reshape.make_disc_mask(cell["diameter_um"] - 3) * np.float32(rng.uniform(0.7, 1)))
            other = np.maximum(other, reshape.make_disc_mask(other_um - 3) * np.float32(rng.uniform(0.7, 1)))
        other = reshape.apply_random_transform(other, rng, 1, shift)
        green = green + other - np.float32(rng.uniform(0.6, 1.1)) * np.maximum(np.minimum(green, other), 0)
        between = -shift / 2 * (rng.random() < 0.6)  # the finder often draws one box around both
        green = cv2.warpAffine(green, np.column_stack([np.eye(2), between]), green.shape, borderMode=cv2.BORDER_REFLECT)
        return RedCellExample(green, _encode_findings(Finding.UNREADABLE))

    def _sample_unreadable(self, rng: Generator) -> RedCellExample:
        """Far out of focus, or running into the dark rim of an eyepiece."""
        green = _compute_green_density(self.cells[sample_row(self.donors, rng)])
        if rng.random() < 0.7:
            return RedCellExample(
                cv2.GaussianBlur(green, (0, 0), rng.uniform(3.6, 6.5)), _encode_findings(Finding.UNREADABLE)
            )
        dark = (np.arange(bank.SIZE, dtype=np.float32) - rng.uniform(30, 50)) / rng.uniform(1, 6)
        return RedCellExample(green + np.clip(dark, 0, 5).astype(np.float32), _encode_findings(Finding.UNREADABLE))

    def simulate_camera(self, examples: list[RedCellExample], rng: Generator) -> tuple[UInt8Array, FloatArray]:
        zooms = np.exp(rng.normal(0.02, 0.06, len(examples)))
        pixels = np.zeros((len(examples), CROP.size_px, CROP.size_px, 3), np.uint8)
        for crop, example, zoom in zip(pixels, examples, zooms, strict=True):
            green = _degrade(
                reshape.apply_random_transform(example.density, rng, zoom, rng.normal(0, 1.2, 2), CROP.size_px), rng
            )
            crop[..., 0] = np.clip(green * CROP.red_cell_step + CROP.glass_levels[0] + 0.5, 0, 255)
        return pixels, zooms
