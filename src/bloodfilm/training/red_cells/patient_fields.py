"""Patients' whole fields: Uganda's sickle cells and MP-IDB's parasites."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.detection import maps, scale
from bloodfilm.domain import geometry
from bloodfilm.inference.model import DetectorGraph
from bloodfilm.io.images.slide import Photo
from bloodfilm.training.datasets.splits import get_red_cell_split
from bloodfilm.training.files import read_rgb
from bloodfilm.training.red_cells import bank
from bloodfilm.training.red_cells.bank import SourceLab

MP_IDB_TEST_SLIDES = ("1701151546", "1409191647", "1703121298", "1401080976", "1708161076")
UGANDA_POSITIVE = "uganda_sickle/Positive/Unlabelled"
UGANDA_NEGATIVE = "uganda_sickle/Negative/Clear"
UGANDA_FIELD_UM = (120, 230)  # a field width outside this range shows a wrong scale estimate
SICKLE_REACH_UM = 6.0  # a detection this near a boxed sickle cell may be part of it
PARASITE_REACH_UM = 4.5  # from a parasite to the centre of its cell
MAX_UNINFECTED_CELLS = 40  # of one MP-IDB field


def list_uganda_fields(data_directory: Path, directory: str, split: str) -> list[Path]:
    """Return the fields of `split` in UGANDA_POSITIVE or UGANDA_NEGATIVE, sorted by name."""
    return sorted(path for path in (data_directory / directory).glob("*.jpg") if get_red_cell_split(path.name) == split)


def list_mp_idb_fields(data_directory: Path, split: str) -> list[Path]:
    """Return the fields of `split`, which is `train` or `test`. A file's name starts with its slide's number."""
    paths = sorted(data_directory.glob("mp_idb/*/img/*.jpg"))
    return [path for path in paths if path.name.startswith(MP_IDB_TEST_SLIDES) == (split == "test")]


def read_sickle_points(path: Path, image_width: int) -> np.ndarray:
    """Return the (n, 2) centres of the black rectangles that are drawn into the labelled copy of the field `path`."""
    labelled = cv2.cvtColor(read_rgb(path.parent.with_name("Labelled") / path.name), cv2.COLOR_RGB2GRAY)
    contours, hierarchy = cv2.findContours((labelled < 45).view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    points = []
    for index, contour in enumerate(contours):
        x, y, width, height = cv2.boundingRect(contour)
        is_hole = hierarchy[0, index, 3] >= 0
        is_cell_sized = min(width, height) > 20 and max(width, height) < 130
        if is_hole and is_cell_sized and cv2.contourArea(contour) > 0.85 * width * height:
            points.append((x + width / 2, y + height / 2))
    return np.reshape(points, (-1, 2)) * image_width / labelled.shape[1]


def read_parasite_points(path: Path) -> np.ndarray:
    """Return the (n, 2) centroids of the parasites in the mask of the MP-IDB field `path`."""
    slide, number, _ = path.name.split("-", 2)
    (mask_path,) = path.parent.with_name("gt").glob(f"{slide}-{number}-*.jpg")  # one mask's suffix differs
    mask = read_rgb(mask_path)[..., 1] > 127
    _, _, stats, centroids = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return centroids[1:][stats[1:, cv2.CC_STAT_AREA] >= 64]  # smaller components are JPEG noise


def get_parasite_label(path: Path) -> int:
    """Return the bank's label for the infected cells of the MP-IDB field `path`, whose name ends with their stages."""
    letters = path.stem.split("-", 2)[2]
    stage_bits = sum(1 << index for index, letter in enumerate(bank.STAGE_LETTERS) if letter in letters)
    return stage_bits + bank.OTHER_SPECIES_BIT * (path.parts[-3] != "Falciparum")


def _detect_cells(path: Path, lab: SourceLab, detector: DetectorGraph) -> tuple[np.ndarray, bank.DetectedField]:
    photo = Photo(read_rgb(path))
    field = bank.detect_cells(photo, detector, scale.estimate_scale(photo, detector).um_per_px)
    return bank.crop_cells(field, lab), field


def _crop_points(field: bank.DetectedField, points: np.ndarray, lab: SourceLab, label: int) -> np.ndarray:
    """Return red-cell records with `label` at the (n, 2) `points`, in the colour of the field's detected cells."""
    detections = field.detections
    for point in points:
        detections = bank.append_red_cell(detections, point, field.um_per_px)
    cells = bank.crop_cells(bank.DetectedField(field.photo, field.um_per_px, detections), lab)
    cells["label"] = label
    cells["score"] = 1
    return cells[len(field.detections.kinds) :]


def _compute_distances_um(field: bank.DetectedField, points: np.ndarray) -> np.ndarray:
    """Return the (detections, points) distances."""
    return np.linalg.norm(geometry.compute_centers(field.detections.boxes)[:, None] - points, axis=2) * field.um_per_px


def _iter_uganda_cells(data_directory: Path, detector: DetectorGraph, rng: Generator) -> Iterator[np.ndarray]:
    for directory, label, max_count in ((UGANDA_POSITIVE, bank.NO_LABEL, 25), (UGANDA_NEGATIVE, bank.NEGATIVE, 70)):
        for path in list_uganda_fields(data_directory, directory, "train"):
            cells, field = _detect_cells(path, SourceLab.UGANDA, detector)
            if not UGANDA_FIELD_UM[0] < field.um_per_px * field.photo.width < UGANDA_FIELD_UM[1]:
                continue
            points = read_sickle_points(path, field.photo.width) if directory == UGANDA_POSITIVE else np.zeros((0, 2))
            is_distant = (_compute_distances_um(field, points) > SICKLE_REACH_UM).all(axis=1)
            cells["label"] = label
            yield rng.permutation(cells[is_distant & (cells["kind"] == maps.RED)])[:max_count]
            yield _crop_points(field, points, SourceLab.UGANDA, bank.SICKLE_CELL)


def _iter_mp_idb_cells(data_directory: Path, detector: DetectorGraph, rng: Generator) -> Iterator[np.ndarray]:
    for path in list_mp_idb_fields(data_directory, "train"):
        cells, field = _detect_cells(path, SourceLab.MP_IDB, detector)
        if not len(cells):
            continue
        points = read_parasite_points(path)
        distances_um = _compute_distances_um(field, points)
        is_clean = (distances_um > PARASITE_REACH_UM).all(axis=1)
        yield cells[is_clean & (cells["kind"] != maps.RED)]
        yield rng.permutation(cells[is_clean & (cells["kind"] == maps.RED)])[:MAX_UNINFECTED_CELLS]
        distances_um[cells["kind"] == maps.PLATELET] = np.inf
        is_detected = distances_um.min(axis=0) <= PARASITE_REACH_UM
        infected = cells[np.unique(distances_um.argmin(axis=0)[is_detected])]
        infected["label"] = get_parasite_label(path)
        yield infected
        yield _crop_points(field, points[~is_detected], SourceLab.MP_IDB, get_parasite_label(path))


def extract_patient_cells(data_directory: Path, detector: DetectorGraph) -> np.ndarray:
    """Return CELL_DTYPE records from the training splits of `uganda_sickle` and `mp_idb`."""
    rng = np.random.default_rng(0)
    parts = [*_iter_uganda_cells(data_directory, detector, rng), *_iter_mp_idb_cells(data_directory, detector, rng)]
    return np.concatenate([np.zeros(0, bank.CELL_DTYPE), *parts])
