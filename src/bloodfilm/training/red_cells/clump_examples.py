"""Training crops for the platelet-clump head, as the white-cell classifier would receive them.

The only labelled clumps are Erlangen's marrow crops, so they are pasted onto blood films. Other objects are pasted in
the same way, so that neither the seam nor Erlangen's stain identifies a clump.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from numpy.random import Generator

from bloodfilm.detection import maps, scale
from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray, RecordArray, UInt8Array
from bloodfilm.evaluation.labels import fields
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.model import Model
from bloodfilm.io.images.slide import Photo, compute_square_window, estimate_background_color, extract_crop
from bloodfilm.red_cells import crops
from bloodfilm.training.bundled import corpus, cutouts, stain
from bloodfilm.training.files import read_rgb
from bloodfilm.training.red_cells import bank, painting, patient_fields
from bloodfilm.white_cells.observation import MAX_WINDOW_SCALE, compute_crop_window

FIELDS_PER_LAB = 130
CANDIDATES_PER_FIELD = 8
BACKGROUNDS_PER_FIELD = 3
CROPS_PER_TYPE = 60  # of each single-cell dataset
CROP_COUNT_FACTORS = {"smudge_cell": 6, "artefact": 5, "platelet": 3}  # the types that most resemble clumps
PLATELET_COUNT = 200  # of PBC, for the arranged clumps
MIN_CLUMP_CROP_UM = 9.0  # a smaller Erlangen aggregate cannot be told from a single platelet
EXAMPLE_COUNTS = {"real_clump": 1200, "arranged_clump": 600, "marrow_cell": 1000, "precipitate": 500}
CLUMP_SOURCES = ("real_clump", "arranged_clump")


def list_erlangen_crops(data_directory: Path, split: str) -> pd.DataFrame:
    """Return Erlangen's crops of `split`, with `is_clump` and `side_um`. Each crop is a square around its box."""
    table = cutouts.read_erlangen(data_directory).query("split == @split")
    return table.assign(
        is_clump=table.path.str.contains("thrombocyte_aggregate"), side_um=np.maximum(table.width_um, table.height_um)
    )


def _compute_density(pixels: UInt8Array, glass_rgb: tuple[int, ...] | None = None) -> FloatArray:
    return crops.compute_densities(pixels[None], np.array([glass_rgb or estimate_background_color(pixels)]))[0]


def _render_density(density: FloatArray, glass_rgb: tuple[int, ...]) -> UInt8Array:
    return np.clip(np.add(glass_rgb, crops.LOG_OFFSET) * np.exp(-density) - crops.LOG_OFFSET, 0, 255).astype(np.uint8)


def load_cutout(path: Path) -> FloatArray:
    """Return an Erlangen crop as (side, side, 4): optical densities, and an opacity that falls to 0 at its rim."""
    pixels = read_rgb(path)
    shows_glass = min(estimate_background_color(pixels)) > cutouts.MIN_BACKGROUND_LEVEL
    radii = np.linalg.norm(np.indices(pixels.shape[:2]) / len(pixels) - 0.5, axis=0)
    opacity = np.clip((0.5 - radii) * 12, 0, 1).astype(np.float32)
    return np.dstack([_compute_density(pixels, None if shows_glass else cutouts.BACKGROUND_RGB), opacity])


def _transform_layer(layer: FloatArray, side_px: float, angle: float, centre: FloatArray, shape: tuple) -> FloatArray:
    """Resize the square `layer` to `side_px`, rotate it by `angle` degrees and place it at `centre` in `shape`."""
    side_px = max(2, round(side_px))
    layer = cv2.resize(layer, (side_px, side_px), interpolation=cv2.INTER_AREA)
    matrix = cv2.getRotationMatrix2D((side_px / 2, side_px / 2), angle, 1)
    matrix[:, 2] += centre - side_px / 2
    return cv2.warpAffine(layer, matrix, shape[1::-1])


def paste_cutout(
    pixels: UInt8Array, cutout: FloatArray, side_px: float, centre: FloatArray, angle: float
) -> UInt8Array:
    """Return `pixels` with `cutout` replacing what lies around `centre`, in the colour of their glass."""
    layer = _transform_layer(cutout, side_px, angle, centre, pixels.shape)
    pasted = _render_density(layer[..., :3], estimate_background_color(pixels))
    return (layer[..., 3:] * pasted + (1 - layer[..., 3:]) * pixels).astype(np.uint8)


def _load_platelet(path: Path) -> FloatArray:
    """Return the densities of the 8 µm square around the platelet of a PBC crop; zero outside the platelet."""
    density = _compute_density(read_rgb(path))
    left, top, side = compute_square_window(density.shape[1] / 2, len(density) / 2, 8 / corpus.SCALES["pbc"])
    density = density[top : top + side, left : left + side]
    mask = np.zeros((side, side), np.float32)
    contour = bank.find_central_contour(density[..., 1])
    if contour is not None:
        cv2.fillPoly(mask, [contour], 1)
    return density * cv2.GaussianBlur(cv2.dilate(mask, None, iterations=2), (0, 0), 1.5)[..., None]


def _list_field_paths(data_directory: Path) -> list[list[Path]]:
    """Return the training fields, by lab."""
    return [
        [source.path for source in bank.iter_chula_sources(data_directory, "train")],
        [field.path for field in fields.read_bcisc(data_directory, "train")],
        patient_fields.list_mp_idb_fields(data_directory, "train"),
        patient_fields.list_uganda_fields(data_directory, patient_fields.UGANDA_POSITIVE, "train"),
        patient_fields.list_uganda_fields(data_directory, patient_fields.UGANDA_NEGATIVE, "train"),
    ]


def _crop_field(path: Path, model: Model, rng: Generator) -> tuple[list[UInt8Array], list[UInt8Array]]:
    """Return crops of a field's white-cell candidates, and of its red cells away from them."""
    photo = Photo(read_rgb(path))
    field = bank.detect_cells(photo, model.detector, scale.estimate_scale(photo, model.detector).um_per_px)
    boxes, kinds = field.detections.boxes, field.detections.kinds
    white = boxes[kinds == maps.WHITE]
    distances = np.linalg.norm(geometry.compute_centers(boxes)[:, None] - geometry.compute_centers(white), axis=2)
    red = boxes[(kinds == maps.RED) & (distances * field.um_per_px > model.card.window_um).all(axis=1)]
    shifts = np.tile(rng.normal(0, 3 / field.um_per_px, (len(red), 2)), 2)
    candidates, backgrounds = (
        [
            extract_crop(photo, *compute_crop_window(box, field.um_per_px, model.card.window_um), model.card.crop_px)
            for box in rng.permutation(source_boxes)[:count].tolist()
        ]
        for source_boxes, count in ((white, CANDIDATES_PER_FIELD), (red + shifts, BACKGROUNDS_PER_FIELD))
    )
    return candidates, backgrounds


def _iter_cell_crops(data_directory: Path, table: pd.DataFrame, card: ModelCard, effort: float) -> Iterator[UInt8Array]:
    for _, rows in table.groupby(["dataset", "cell_type"]):
        dataset, cell_type = rows.dataset.iloc[0], rows.cell_type.iloc[0]
        for path in rows.path.head(round(effort * CROPS_PER_TYPE * CROP_COUNT_FACTORS.get(cell_type, 1))):
            photo = Photo(read_rgb(data_directory / path))
            window = compute_square_window(photo.width / 2, photo.height / 2, card.window_um / corpus.SCALES[dataset])
            yield extract_crop(photo, *window, card.crop_px)


@dataclass(frozen=True)
class _Composer:
    """Each `compose` method returns a new crop on one of `backgrounds`."""

    card: ModelCard
    backgrounds: list[UInt8Array]
    platelets: list[FloatArray]
    rng: Generator

    def _sample_background(self) -> UInt8Array:
        return self.backgrounds[self.rng.integers(len(self.backgrounds))]

    def compose_cutout(self, cutout: FloatArray, side_um: float) -> UInt8Array:
        rng = self.rng
        side_px = side_um / self.card.um_per_px * rng.uniform(0.9, 1.2)
        side_px /= np.clip(side_px / self.card.crop_px, 1, rng.uniform(1, MAX_WINDOW_SCALE))
        cutout = cutout[:: rng.choice([-1, 1])] * np.append(rng.uniform(0.6, 1.3) * np.exp(rng.normal(0, 0.1, 3)), 1)
        centre = self.card.crop_px / 2 + rng.normal(0, 0.05 * side_px, 2)
        return paste_cutout(self._sample_background(), cutout.astype(np.float32), side_px, centre, rng.uniform(0, 360))

    def _paste_density(self, density: FloatArray) -> UInt8Array:
        """Paste an object's `density`, which displaces the red cells beneath it."""
        mask = cv2.dilate((density[..., 1] > 0.08).astype(np.float32), None, iterations=int(self.rng.integers(1, 9)))
        cutout = np.dstack([density, cv2.GaussianBlur(mask, (0, 0), 1.5)]).astype(np.float32)
        size = self.card.crop_px
        return paste_cutout(self._sample_background(), cutout, size, np.full(2, size / 2), 0)

    def compose_arranged_clump(self) -> UInt8Array:
        """Arrange 6 to 29 real platelets so that each touches an earlier one."""
        rng = self.rng
        spacing_um = rng.uniform(1.8, 2.8)
        points = np.zeros((1, 2))
        for _ in range(rng.integers(5, 29)):
            angles = rng.uniform(0, 2 * np.pi, 12)
            options = rng.choice(points, 12) + spacing_um * np.column_stack([np.cos(angles), np.sin(angles)])
            gaps = np.linalg.norm(options[:, None] - points, axis=2).min(axis=1)
            points = np.vstack([points, options[(gaps > 0.85 * spacing_um).argmax()]])
        centres = (points - points.mean(axis=0)) / self.card.um_per_px + self.card.crop_px / 2
        layers = [
            _transform_layer(
                self.platelets[rng.integers(len(self.platelets))],
                rng.uniform(4.5, 7) / self.card.um_per_px,
                rng.uniform(0, 360),
                centre,
                (self.card.crop_px,) * 2,
            )
            for centre in centres
        ]
        density = np.max(layers, axis=0)
        density = np.maximum(density, cv2.blur(density, (11, 11)) * rng.uniform(0, 1))
        return self._paste_density(density * rng.uniform(0.4, 1.1))

    def compose_precipitate(self) -> UInt8Array:
        """Paint a flake of stain, or loose grains, in the hue of platelets."""
        rng = self.rng
        if rng.random() < 0.4:
            density = painting.paint_precipitate(rng) * rng.uniform(0.3, 1)
        else:
            points = np.cumsum(rng.normal(0, rng.uniform(0.5, 1.5), (rng.integers(20, 120), 2)), axis=0)
            density = painting.paint_debris(points - points.mean(axis=0), rng) * rng.uniform(0.3, 0.8)
        size = self.card.crop_px
        return self._paste_density(cv2.resize(density, (size, size), interpolation=cv2.INTER_CUBIC))


def _augment(pixels: UInt8Array, rng: Generator) -> UInt8Array:
    if rng.random() < 0.5:
        pixels = stain.render_densities(_compute_density(pixels), rng)
    return stain.simulate_camera(pixels, rng, 0.7)


def build_clump_examples(data_directory: Path, model: Model, effort: float = 1.0) -> RecordArray:
    """Return records of `pixels` and `source` from the training splits. Those of CLUMP_SOURCES are clumps.

    They depend on the detector and crop size of `model`, but not on its classifier. `effort` scales their number.
    """
    rng = np.random.default_rng(0)
    examples = []
    backgrounds = []
    for paths in _list_field_paths(data_directory):
        for index in rng.permutation(len(paths))[: 1 + round(effort * FIELDS_PER_LAB)]:
            candidates, field_backgrounds = _crop_field(paths[index], model, rng)
            examples += [(pixels, "candidate") for pixels in candidates]
            backgrounds += field_backgrounds
    table = pd.read_csv(data_directory / "cells.csv", dtype=str).sample(frac=1, random_state=0)
    table = table[(table.split == "train") & table.dataset.isin(corpus.SCALES)]
    examples += [(pixels, "cell") for pixels in _iter_cell_crops(data_directory, table, model.card, effort)]
    platelet_paths = table.query("dataset == 'pbc' and cell_type == 'platelet'").path.head(PLATELET_COUNT)
    platelets = [platelet for path in platelet_paths if (platelet := _load_platelet(data_directory / path)).any()]
    glass = np.full((model.card.crop_px, model.card.crop_px, 3), cutouts.BACKGROUND_RGB, np.uint8)
    # At a very low `effort`, the detector finds no red cell.
    composer = _Composer(model.card, backgrounds or [glass], platelets, rng)
    counts = {source: 1 + round(effort * count) for source, count in EXAMPLE_COUNTS.items()}
    marrow = list_erlangen_crops(data_directory, "train")
    others = marrow[~marrow.is_clump]
    for source, rows, weights in (
        ("real_clump", marrow[marrow.is_clump & (marrow.side_um >= MIN_CLUMP_CROP_UM)], None),
        ("marrow_cell", others, 1 / others.groupby("cell_type").path.transform("size")),
    ):
        for row in rows.sample(counts[source], replace=True, weights=weights, random_state=0).itertuples():
            examples.append((composer.compose_cutout(load_cutout(data_directory / row.path), row.side_um), source))
    examples += [(composer.compose_arranged_clump(), "arranged_clump") for _ in range(counts["arranged_clump"])]
    examples += [(composer.compose_precipitate(), "precipitate") for _ in range(counts["precipitate"])]
    dtype = [("pixels", "u1", (model.card.crop_px, model.card.crop_px, 3)), ("source", "U16")]
    return np.array([(_augment(pixels, rng), source) for pixels, source in examples], dtype)
