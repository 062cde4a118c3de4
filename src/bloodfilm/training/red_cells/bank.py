"""Real cells for the two networks to learn from, cut once from the training splits at one scale."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from bloodfilm.detection import maps, scale, tiles
from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray, IntArray, RecordArray
from bloodfilm.domain.objects import ContentClass
from bloodfilm.domain.red_cell_report import Finding
from bloodfilm.evaluation.labels import fields
from bloodfilm.inference.model import DetectorGraph
from bloodfilm.inference.parameters import RedCropConfig
from bloodfilm.io.images.slide import Photo, resize
from bloodfilm.red_cells import crops
from bloodfilm.training.bundled import cutouts
from bloodfilm.training.datasets.splits import get_red_cell_split
from bloodfilm.training.files import read_rgb

CROP = RedCropConfig()  # the input of the networks that this recipe trains
SIZE = 80  # wider than a crop, to leave room for turning and zooming
MARGIN = (SIZE - CROP.size_px) // 2
NO_LABEL = -1
NEGATIVE = 0  # in Uganda, a cell of a field without sickle cells; in MP-IDB, an uninfected cell
SICKLE_CELL = 1  # in Uganda
# An infected cell of MP-IDB has a bit for each stage that its field shows, and one more unless it is P. falciparum.
STAGE_LETTERS = "RTSG"  # in its file names, in the order of PARASITE_STAGES
OTHER_SPECIES_BIT = 1 << len(STAGE_LETTERS)
CROPS_PER_SET = {"pbc": 1300, "jhu": 700, "raabin": 500, "munich": 400}
PLATELET_CROPS = 700
UM_PER_PX = {"pbc": 0.10, "jhu": 0.10, "raabin": 0.055, "munich": 0.071, "bcisc": 0.06, "bccd": 0.07}
NIH_UM_PER_PX = 0.058  # from its cells' median width
NIH_RED_CELL = np.array([0.12, 0.3, 0.2], np.float32)  # densities; NIH's crops show no glass to measure them against
ERLANGEN_CONTENTS = {"giant_platelet": ContentClass.PLATELET, "thrombocyte_aggregate": ContentClass.CLUMP}
MAX_CUTOUTS_PER_CLASS = 80
MAX_CUTOUT_UM = 20  # of a nucleated cell
MAX_AGGREGATE_UM = 28  # the centre of a larger one is as featureless as a blast's
MAX_RED_CELLS = 50  # of one image, where they have no labels
# By Chula's class. Its macrocytes and microcytes have a normal shape, and its ovalocytes count as elliptocytes.
CHULA_FINDINGS = (
    *(Finding.NORMAL,) * 3,
    Finding.SPHEROCYTE,
    Finding.TARGET_CELL,
    Finding.STOMATOCYTE,
    Finding.ELLIPTOCYTE,
    Finding.TEARDROP,
    Finding.ECHINOCYTE,
    Finding.SCHISTOCYTE,
    Finding.UNREADABLE,
    Finding.HYPOCHROMIC,
    Finding.ELLIPTOCYTE,
)


class SourceLab(IntEnum):
    CHULA = 0
    PBC = 1
    JHU = 2
    RAABIN = 3
    MUNICH = 4
    BCISC = 5
    BCCD = 6
    UGANDA = 7
    MP_IDB = 8


CELL_DTYPE = np.dtype(
    [
        ("pixels", "u1", (SIZE, SIZE, 3)),
        ("glass", "u1", 3),
        ("film", "f4", 3),  # densities of the image's typical red cell
        ("lab", "u1"),
        ("kind", "u1"),  # the finder's
        ("score", "f4"),
        ("label", "i1"),  # Chula's class, one of the labels above, or 1 for a platelet that PBC labels
        ("gap", "f4"),  # to the nearest other cell: 1 where they touch, less where they overlap
        ("diameter_um", "f4"),  # this and the next two are NaN unless the cell lies alone
        ("elongation", "f4"),
        ("solidity", "f4"),
    ]
)
CUTOUT_DTYPE = np.dtype([("density", "f2", (SIZE, SIZE, 3)), ("content", "u1"), ("diameter_um", "f4")])
NIH_CELL_DTYPE = np.dtype(
    [("pixels", "u1", (CROP.size_px, CROP.size_px, 3)), ("mask", "u1", (CROP.size_px,) * 2), ("infected", "?")]
)


@dataclass(frozen=True)
class SourceImage:
    path: Path
    lab: SourceLab
    points: IntArray | None = None  # Chula's (n, 3) x, y and class
    shows_platelet: bool = False  # at its centre


@dataclass(frozen=True)
class DetectedField:
    photo: Photo
    um_per_px: float
    detections: maps.DetectedBoxes


def iter_chula_sources(data_directory: Path, split: str) -> Iterator[SourceImage]:
    """Labelled fields, without the duplicate files."""
    digests = set()
    for path in sorted((data_directory / "chula" / "Dataset").glob("*.jpg")):
        digest = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
        labels = data_directory / "chula" / "Label" / f"{path.stem}.txt"
        if digest not in digests and get_red_cell_split(digest) == split and labels.is_file():
            digests.add(digest)
            yield SourceImage(path, SourceLab.CHULA, np.array(labels.read_text().split(), int).reshape(-1, 3))


def _iter_sources(data_directory: Path) -> Iterator[SourceImage]:
    yield from iter_chula_sources(data_directory, "train")
    held_out = {field.original for split in ("val", "test") for field in fields.read_txl_pbc(data_directory, split)}
    for field in fields.read_bcisc(data_directory, "train") + fields.read_bccd(data_directory, "train"):
        if field.original not in held_out:
            yield SourceImage(field.path, SourceLab[field.lab.upper()])
    table = pd.read_csv(data_directory / "cells.csv", dtype=str).sample(frac=1, random_state=0)
    table = table[(table.split == "train") & ~table.path.str.rsplit("/", n=1).str[1].isin(held_out)]
    is_platelet = table.cell_type == "platelet"
    for name, count in CROPS_PER_SET.items():
        for path in table.path[(table.dataset == name) & ~is_platelet].head(count):
            yield SourceImage(data_directory / path, SourceLab[name.upper()])
    for path in table.path[(table.dataset == "pbc") & is_platelet].head(PLATELET_CROPS):
        yield SourceImage(data_directory / path, SourceLab.PBC, shows_platelet=True)


def find_central_contour(green: FloatArray) -> IntArray | None:
    """The contour of the central object in a density image, unless it touches the image's edge."""
    middle = len(green) // 2
    smooth = cv2.blur(green, (3, 3))
    level = np.partition(smooth[middle - 14 : middle + 14, middle - 14 : middle + 14].ravel(), -60)[-60]
    contours, _ = cv2.findContours((smooth > 0.5 * level).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    for contour in contours:
        if len(contour) > 8 and cv2.pointPolygonTest(contour, (middle, middle), False) >= 0:
            return contour if contour.min() > 0 and contour.max() < len(green) - 1 else None
    return None


def _measure_geometry(green: FloatArray) -> tuple[float, float, float]:
    if (contour := find_central_contour(green)) is None:
        return np.nan, np.nan, np.nan
    area = cv2.contourArea(contour)
    short, long = sorted(cv2.minAreaRect(contour)[1])
    diameter_um = (2 * np.sqrt(area / np.pi) + 1) * CROP.um_per_px
    return diameter_um, (long + 1) / (short + 1), area / max(cv2.contourArea(cv2.convexHull(contour)), 1)


def append_red_cell(detections: maps.DetectedBoxes, point: IntArray, um_per_px: float) -> maps.DetectedBoxes:
    """Return `detections` with a 6 µm red-cell box of score 0 around `point`."""
    box = np.tile(point, 2) + np.array([-3, -3, 3, 3]) / um_per_px
    return maps.DetectedBoxes(
        np.vstack([detections.boxes, box]), np.append(detections.kinds, maps.RED), np.append(detections.scores, 0)
    )


def _assign_labels(
    source: SourceImage, detections: maps.DetectedBoxes, um_per_px: float, centre: FloatArray
) -> tuple[maps.DetectedBoxes, IntArray]:
    """The detections with their labels. A labelled point with no detection gets a new box."""
    labels = np.full(len(detections.kinds), NO_LABEL)
    points = np.array([[*centre, 1]]) if source.shows_platelet else source.points
    kind = maps.PLATELET if source.shows_platelet else maps.RED
    for *point, label in [] if points is None else points.tolist():
        distances_um = np.linalg.norm(geometry.compute_centers(detections.boxes) - point, axis=1) * um_per_px
        # The detector boxes many large platelets as white cells.
        distances_um[(detections.kinds == maps.RED) != (kind == maps.RED)] = np.inf
        if len(distances_um) and distances_um.min() < 2:
            labels[distances_um.argmin()] = label
            detections.kinds[distances_um.argmin()] = kind
        elif kind == maps.RED:
            detections = append_red_cell(detections, np.array(point), um_per_px)
            labels = np.append(labels, label)
    return detections, labels


def _compute_gaps(detections: maps.DetectedBoxes) -> FloatArray:
    centres = geometry.compute_centers(detections.boxes)
    radii = 0.45 * geometry.compute_diameters(detections.boxes)  # the finder's boxes are loose
    gaps = np.linalg.norm(centres[:, None] - centres, axis=2) / (radii[:, None] + radii)
    gaps[:, detections.kinds == maps.PLATELET] = 9
    np.fill_diagonal(gaps, 9)
    return gaps.min(axis=1)


def detect_cells(photo: Photo, detector: DetectorGraph, um_per_px: float) -> DetectedField:
    candidates = scale.run_detector(photo, detector, (0, 0, photo.width, photo.height), um_per_px).candidates
    detections = tiles.clip_to_slide(photo, candidates, um_per_px)
    return DetectedField(photo, um_per_px, detections.take(detections.scores >= 0.3))


def crop_cells(field: DetectedField, lab: SourceLab) -> RecordArray:
    """Return a CELL_DTYPE record, with label 0, for each detection of `field`."""
    detections = field.detections
    cells = np.zeros(len(detections.kinds), CELL_DTYPE)
    if not len(cells):
        return cells
    area = crops.read_area(field.photo, field.um_per_px, (0, 0, field.photo.width, field.photo.height), CROP)
    cells["pixels"] = area.extract_crops(geometry.compute_centers(detections.boxes), SIZE)
    small = crops.pool_crops(np.ascontiguousarray(cells["pixels"]), CROP)
    cells["glass"] = crops.estimate_glass(small)
    cells["film"] = crops.estimate_film_colour(
        crops.measure_cell_colours(crops.compute_densities(small, cells["glass"]))[detections.kinds == maps.RED]
    )
    cells["lab"] = lab
    cells["kind"] = detections.kinds
    cells["score"] = detections.scores
    cells["gap"] = _compute_gaps(detections)
    for cell, green in zip(cells, crops.compute_densities(cells["pixels"], cells["glass"])[..., 1], strict=True):
        cell["diameter_um"], cell["elongation"], cell["solidity"] = _measure_geometry(np.ascontiguousarray(green))
    return cells


def _extract_cells(source: SourceImage, detector: DetectorGraph) -> RecordArray:
    photo = Photo(read_rgb(source.path))
    size = np.array([photo.width, photo.height])
    um_per_px = UM_PER_PX.get(source.lab.name.lower()) or scale.estimate_scale(photo, detector).um_per_px
    detections, labels = _assign_labels(
        source, detect_cells(photo, detector, um_per_px).detections, um_per_px, size / 2
    )
    cells = crop_cells(DetectedField(photo, um_per_px, detections), source.lab)
    cells["label"] = labels
    is_whole = ((detections.boxes[:, :2] > 0) & (detections.boxes[:, 2:] < size)).all(axis=1)
    is_unlabelled = (labels == NO_LABEL) & (detections.kinds == maps.RED)
    max_count = 6 if source.lab == SourceLab.CHULA else MAX_RED_CELLS
    return cells[is_whole & ~(is_unlabelled & (np.cumsum(is_unlabelled & is_whole) > max_count))]


def extract_field_cells(data_directory: Path, detector: DetectorGraph) -> RecordArray:
    """Red cells, platelets and white cells of seven labs, as CELL records."""
    return np.concatenate([_extract_cells(source, detector) for source in _iter_sources(data_directory)])


def load_nih_cells(data_directory: Path, split: str) -> RecordArray:
    """NIH's cells, which come cut out on black, as NIH_CELL_DTYPE records."""
    paths = sorted((data_directory / "nih_malaria").glob("*/*.png"))
    paths = [path for path in paths if get_red_cell_split(re.findall(r"^C\d+", path.name)[0]) == split]
    cells = np.zeros(len(paths), NIH_CELL_DTYPE)
    for cell, path in zip(cells, paths, strict=True):
        pixels = read_rgb(path)
        mask = cv2.erode((pixels.max(axis=2) > 0).view(np.uint8), None) * np.uint8(255)
        pixels[mask == 0] = np.median(pixels[::4, ::4][mask[::4, ::4] > 0], axis=0)
        zoom = min(NIH_UM_PER_PX / CROP.um_per_px, (CROP.size_px - 8) / max(mask.shape))
        width, height = (round(side * zoom) for side in mask.shape[::-1])
        window = np.s_[(CROP.size_px - height) // 2 :, (CROP.size_px - width) // 2 :]
        cell["pixels"] = pixels[0, 0]
        cell["pixels"][window][:height, :width] = resize(pixels, width, height)
        cell["mask"][window][:height, :width] = resize(mask, width, height)
        cell["infected"] = path.parent.name == "Parasitized"
    return cells


def load_erlangen_cutouts(data_directory: Path, split: str) -> RecordArray:
    """Return Erlangen's giant platelets, clumps and nucleated cells, without background, as CUTOUT_DTYPE records."""
    table = cutouts.read_erlangen(data_directory)
    table = table[(table.split == split) & (table.cell_type != "artefact")]
    table = table[table.width_um < np.where(table.cell_type == "platelet", MAX_AGGREGATE_UM, MAX_CUTOUT_UM)]
    table = table.assign(label=table.path.str.split("/").str[1]).sample(frac=1, random_state=0)
    table = table.groupby("label").head(MAX_CUTOUTS_PER_CLASS)
    cells = np.zeros(len(table), CUTOUT_DTYPE)
    for cell, (_, row) in zip(cells, table.iterrows(), strict=True):
        size = max(SIZE, round(max(row.width_um, row.height_um) / CROP.um_per_px))
        window = slice((size - SIZE) // 2, (size + SIZE) // 2)
        pixels, mask = (image[window, window] for image in cutouts.load_crop(data_directory, row, size, CROP.um_per_px))
        density = crops.compute_densities(pixels[None], np.array([cutouts.BACKGROUND_RGB]))[0]
        cell["density"] = density * cv2.blur(mask.astype(np.float32), (3, 3))[..., None]
        cell["content"] = ERLANGEN_CONTENTS.get(row.label, ContentClass.WHITE_CELL)
        cell["diameter_um"] = np.sqrt(row.width_um * row.height_um) / cutouts.ERLANGEN_CROP_RATIO
    return cells
