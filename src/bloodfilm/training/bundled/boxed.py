"""Real images with boxes at one scale, from which the detector's training mosaics are cut."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from bloodfilm.detection import maps
from bloodfilm.detection.maps import PLATELET, RED, WHITE, DetectedBoxes
from bloodfilm.domain import geometry
from bloodfilm.evaluation.labels import fields
from bloodfilm.io.images.slide import Photo, compute_square_window, extract_crop, resize
from bloodfilm.training.bundled import corpus, cutouts
from bloodfilm.training.datasets.splits import get_red_cell_split
from bloodfilm.training.files import read_rgb

UM_PER_PX = 0.2
GLASS_LEVEL = 200  # the level that bare glass is balanced to, with room above for hot spots
RED_CELL_UM = 7.6
MIN_LABEL_SCORE = 0.4  # the loss ignores model-labelled boxes under this score
CROPS_PER_TYPE = 170
MP_IDB_UM_PER_PX = 0.07
MP_IDB_TEST_SLIDES = ("1701151546", "1409191647", "1703121298", "1401080976", "1708161076")
MapPredictor = Callable[[np.ndarray], np.ndarray]  # a detector: pixels to maps


@dataclass(frozen=True)
class BoxedImage:
    pixels: np.ndarray
    detections: DetectedBoxes


def _make_boxed_image(pixels: np.ndarray, um_per_px: float, found: DetectedBoxes) -> BoxedImage:
    zoom = um_per_px / UM_PER_PX
    small = resize(pixels, round(pixels.shape[1] * zoom), round(pixels.shape[0] * zoom))
    glass = np.maximum(np.quantile(small[::2, ::2], 0.93, axis=(0, 1)), 1)
    balanced = np.clip(small * (GLASS_LEVEL / glass), 0, 255).astype(np.uint8)
    return BoxedImage(balanced, DetectedBoxes(found.boxes * zoom, found.kinds, found.scores))


def _estimate_scale(labels: list[DetectedBoxes]) -> float:
    """µm per pixel of a set that publishes none, from its red cells."""
    return RED_CELL_UM / float(
        np.median(
            np.concatenate(
                [geometry.compute_diameters(detections.boxes[detections.kinds == RED]) for detections in labels]
            )
        )
    )


def list_held_out_names(data_directory: Path) -> set[str]:
    """Names of the files that are val or test images in any set: TXL-PBC reuses images across splits."""
    table = pd.read_csv(data_directory / "cells.csv", dtype=str)
    names = {Path(path).name for path in table.path[table.split != "train"]}
    for split in ("val", "test"):
        names |= {
            field.original
            for field in fields.read_txl_pbc(data_directory, split) + fields.read_bccd(data_directory, split)
        }
    return names


def load_published_boxes(data_directory: Path) -> dict[str, list[BoxedImage]]:
    """TXL-PBC's training images, by lab: the only ones with a box on every cell."""
    excluded_names = list_held_out_names(data_directory)
    labelled = [field for field in fields.read_txl_pbc(data_directory, "train") if field.original not in excluded_names]
    scales = {**corpus.SCALES, "bcdd": _estimate_scale([field.truth for field in labelled if field.lab == "bcdd"])}
    by_lab: dict[str, list[BoxedImage]] = {}
    for field in labelled:
        image = _make_boxed_image(read_rgb(field.path), scales[field.lab], field.truth)
        by_lab.setdefault(f"txl_{field.lab}", []).append(image)
    return by_lab


def _merge_labels(predicted: DetectedBoxes, known: DetectedBoxes, whites_known: bool) -> DetectedBoxes:
    """Known boxes, and the guesses that do not repeat them or lie inside a known white cell.

    A wrong white cell would teach itself, so guessed ones need a high score, and count only where some may be missing.
    """
    same = (geometry.compute_iou(predicted.boxes, known.boxes) > 0.35) & (predicted.kinds[:, None] == known.kinds)
    covered = (geometry.compute_overlap_ratio(predicted.boxes, known.boxes) > 0.7) & (known.kinds == WHITE)
    white = predicted.kinds == WHITE
    false = white & (predicted.scores < (0.7 if whites_known else 0.25))
    speck = (predicted.kinds == PLATELET) & (predicted.scores < 0.6)  # often dust
    is_uncertain = speck | (white & (whites_known | (predicted.scores < 0.55)))
    new = DetectedBoxes(predicted.boxes, predicted.kinds, predicted.scores * ~is_uncertain).take(
        ~(same | covered).any(axis=1) & ~false
    )
    return DetectedBoxes(
        *(np.concatenate([getattr(known, part), getattr(new, part)]) for part in ("boxes", "kinds", "scores"))
    )


def _predict_boxes(
    predict_maps: MapPredictor, pixels: np.ndarray, um_per_px: float, min_score: float = 0.18
) -> DetectedBoxes:
    zoom = um_per_px / maps.UM_PER_PX
    found = maps.decode_boxes(
        predict_maps(maps.pad_input(resize(pixels, *(round(n * zoom) for n in pixels.shape[1::-1])))), min_score
    )
    return DetectedBoxes(np.clip(found.boxes / zoom, 0, pixels.shape[1::-1] * 2), found.kinds, found.scores)


def list_chula_fields(data_directory: Path) -> list[Path]:
    """Chula's training fields."""
    paths = sorted((data_directory / "chula" / "Dataset").glob("*.jpg"))
    return [path for path in paths if get_red_cell_split(hashlib.md5(path.read_bytes()).hexdigest()) == "train"]


def list_training_paths(data_directory: Path) -> list[Path]:
    """The fields that the finder learns from."""
    excluded_names = list_held_out_names(data_directory)
    boxed = [
        field.path for field in fields.read_txl_pbc(data_directory, "train") if field.original not in excluded_names
    ]
    return boxed + [field.path for field in _list_training_fields(data_directory)] + list_chula_fields(data_directory)


def _crop_boxes(pixels: np.ndarray, um_per_px: float, boxes: np.ndarray) -> list[np.ndarray]:
    side = corpus.SIZE * corpus.UM_PER_PX / um_per_px
    return [
        extract_crop(Photo(pixels), *compute_square_window(x, y, side), corpus.SIZE)
        for x, y in geometry.compute_centers(boxes)
    ]


def crop_red_cells(data_directory: Path, predict_maps: MapPredictor) -> np.ndarray:
    """Crops of a few red cells from each training field, away from any white cell."""
    rng = np.random.default_rng(0)
    sources = [(path, corpus.FIELD_SCALES["chula"], 5) for path in list_chula_fields(data_directory)]
    sources += [(field.path, corpus.FIELD_SCALES[field.lab], 2) for field in _list_training_fields(data_directory)]
    crops = []
    for path, um_per_px, count in sources:
        pixels = read_rgb(path)
        found = _predict_boxes(predict_maps, pixels, um_per_px)
        white = found.boxes[(found.kinds == WHITE) & (found.scores > 0.4)]
        clear = (
            (found.kinds == RED)
            & (found.scores > MIN_LABEL_SCORE)
            & ~geometry.compute_overlap_ratio(found.boxes, white).any(axis=1)
        )
        crops += _crop_boxes(pixels, um_per_px, rng.permutation(found.boxes[clear])[:count])
    return np.array(crops)


def crop_parasites(data_directory: Path) -> np.ndarray:
    """Return crops centred on the three largest parasites of each training field of MP-IDB."""
    crops = []
    for path in sorted(data_directory.glob("mp_idb/*/img/*.jpg")):
        mask_path = path.parents[1] / "gt" / path.name
        if path.name.startswith(MP_IDB_TEST_SLIDES) or not mask_path.exists():
            continue
        stats = cv2.connectedComponentsWithStats((read_rgb(mask_path)[..., 0] > 127).astype(np.uint8))[2][1:]
        stats = stats[np.argsort(-stats[:, cv2.CC_STAT_AREA])[:3]]
        stats = stats[stats[:, cv2.CC_STAT_AREA] > 100]
        boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])
        crops += _crop_boxes(read_rgb(path), MP_IDB_UM_PER_PX, boxes)
    return np.array(crops)


def _list_training_fields(data_directory: Path) -> list[fields.LabelledField]:
    return fields.read_bcisc(data_directory, "train") + fields.read_bccd(data_directory, "train")


def crop_false_positives(data_directory: Path, predict_maps: MapPredictor) -> np.ndarray:
    """Return crops of the detector's false white cells in the training fields."""
    crops = []
    for field in _list_training_fields(data_directory):
        pixels = read_rgb(field.path)
        um_per_px = corpus.FIELD_SCALES[field.lab]
        found = _predict_boxes(predict_maps, pixels, um_per_px, 0.04)
        clear = ~geometry.compute_overlap_ratio(found.boxes, field.truth.boxes[field.truth.kinds == WHITE]).any(axis=1)
        # A high score is more often a cell that the set left without a box.
        crops += _crop_boxes(pixels, um_per_px, found.boxes[(found.kinds == WHITE) & clear & (found.scores < 0.55)][:8])
    return np.array(crops)


def load_model_labelled(
    data_directory: Path, cells: corpus.Corpus, masks: np.ndarray, predict_maps: MapPredictor
) -> dict[str, list[BoxedImage]]:
    """Return partly labelled images by lab, with their boxes completed by `predict_maps`."""
    by_lab: dict[str, list[BoxedImage]] = {}

    def add(lab: str, pixels: np.ndarray, um_per_px: float, known: DetectedBoxes) -> None:
        found = _merge_labels(
            _predict_boxes(predict_maps, pixels, um_per_px), known, whites_known=lab in ("bcisc", "bccd", "chula")
        )
        by_lab.setdefault(lab, []).append(_make_boxed_image(pixels, um_per_px, found))

    excluded_names = list_held_out_names(data_directory)
    for field in _list_training_fields(data_directory):
        if field.original not in excluded_names:  # BCCD's red boxes are too few and too loose to keep
            add(
                field.lab,
                read_rgb(field.path),
                corpus.FIELD_SCALES[field.lab],
                field.truth.take(field.truth.kinds != RED),
            )
    no_boxes = DetectedBoxes(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))
    for path in list_chula_fields(data_directory):
        add("chula", read_rgb(path), corpus.FIELD_SCALES["chula"], no_boxes)
    table = select_usable_cells(cells, masks, excluded_names)
    table = table[table.dataset.isin(["pbc", "jhu", "raabin", "munich"])].sample(frac=1, random_state=0)
    for row, cell in table.groupby(["dataset", "cell_type"]).head(CROPS_PER_TYPE).iterrows():
        pixels = read_rgb(data_directory / cell.path)
        scale = corpus.SCALES[cell.dataset]
        outline = (compute_mask_box(masks[row]) - corpus.SIZE / 2) * corpus.UM_PER_PX / scale + np.tile(
            pixels.shape[1::-1], 2
        ) / 2
        add(
            cell.dataset,
            pixels,
            scale,
            DetectedBoxes(outline[None], np.array([get_object_kind(cell.cell_type)]), np.ones(1)),
        )
    return by_lab


def select_usable_cells(cells: corpus.Corpus, masks: np.ndarray, excluded_names: set[str]) -> pd.DataFrame:
    """Return the rows with a mask that the detector may train on."""
    table = cells.table[corpus.is_outlined(masks) & ~cells.table.cell_type.isin(["artefact", "other"])]
    return table[
        ~corpus.find_mislabelled(cells)[table.index]
        & ~table.dataset.isin(["bccd", *cutouts.DATASETS])
        & ~table.path.str.rsplit("/", n=1).str[1].isin(excluded_names)
    ]


def get_object_kind(cell_type: str) -> int:
    return PLATELET if cell_type == "platelet" else WHITE


def compute_mask_box(mask: np.ndarray) -> np.ndarray:
    columns = np.flatnonzero(mask.any(axis=0))
    rows = np.flatnonzero(mask.any(axis=1))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)
