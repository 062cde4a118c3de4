"""Fields with labelled boxes: any YOLO directory, and the public sets TXL-PBC, BCCD and BCISC."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import yaml
from PIL import ExifTags, Image

from bloodfilm.detection.maps import PLATELET, RED, WHITE, DetectedBoxes
from bloodfilm.domain import geometry
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import OTHER, UNIDENTIFIED, normalize_name, parse_class
from bloodfilm.evaluation.labels import examples
from bloodfilm.io.images.discovery import find_image_files

_MAX_BYTES = 1 << 20
_DEFAULT_CLASSES: dict[int, int | None] = {0: WHITE, 1: RED, 2: PLATELET}
_KEYWORDS = {
    WHITE: {"wbc", "white", "leukocyte", "leucocyte", UNIDENTIFIED, OTHER},
    RED: {"rbc", "red", "erythrocyte"},
    PLATELET: {"platelet", "plt", "thrombocyte"},
}


def read_class_kinds(directory: Path) -> dict[int, int | None]:
    """The detector class for each YOLO class number, from data.yaml or classes.txt. Artefacts map to None."""
    paths = (path for name in ("data.yaml", "data.yml", "dataset.yaml", "classes.txt") for path in directory.glob(name))
    for path in paths:
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError("it is over the limit of 1 MB")
            if names := _read_class_names(path):
                return {number: _parse_kind(name) for number, name in names.items()}
        except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
            raise BloodfilmError(f"{path}: {error}") from error
    return _DEFAULT_CLASSES


def _read_class_names(path: Path) -> dict[int, str]:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".txt":
        return dict(enumerate(line for line in text.splitlines() if line.strip()))
    document = yaml.load(text, yaml.BaseLoader)  # every value stays text
    names = document.get("names", []) if isinstance(document, dict) else None
    pairs = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else [(0, None)]
    class_names: dict[int, Any] = {int(number): name for number, name in pairs}
    if not all(isinstance(name, str) for name in class_names.values()):
        raise ValueError("`names` must list the classes")
    return class_names


def _parse_kind(name: str) -> int | None:
    if known := parse_class(name):
        return {"platelet": PLATELET, "artefact": None}.get(known[0], WHITE)
    words = {word.removesuffix("s") for word in re.findall("[a-z]+", normalize_name(name))}
    matching = [kind for kind, keywords in _KEYWORDS.items() if words & keywords]
    if len(matching) != 1:
        raise ValueError(f"the class {name!r} is not known; put WBC, RBC or platelet in its name")
    return matching[0]


_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations; YOLO's boxes are of the upright image


@dataclass(frozen=True)
class LabelledField:
    path: Path
    lab: str
    original: str  # the file's name in the set that it first came from
    truth: DetectedBoxes


def _build_detections(boxes: list | np.ndarray, kinds: list | np.ndarray) -> DetectedBoxes:
    detections = DetectedBoxes(np.array(boxes, float).reshape(-1, 4), np.array(kinds, int), np.ones(len(kinds)))
    return detections.take(geometry.compute_diameters(detections.boxes) > 2)  # BCCD has boxes of one pixel


def is_yolo_directory(directory: Path) -> bool:
    return any(
        (parent / "images").is_dir() and (parent / "labels").is_dir() for parent in (directory, directory / "train")
    )


def read_yolo(directory: Path, split: str) -> list[LabelledField]:
    """One split of a YOLO set. Without a list of names, its classes are 0 white cell, 1 red cell and 2 platelet."""
    kinds = read_class_kinds(directory)
    images, labels = _find_yolo_directories(directory, split)
    fields = [
        LabelledField(
            path, "", path.name, _read_yolo_boxes(path, (labels / path.relative_to(images)).with_suffix(".txt"), kinds)
        )
        for path in map(Path, find_image_files(str(images)))
    ]
    if not any(len(field.truth.kinds) for field in fields):
        raise BloodfilmError(f"{directory} has no boxes in split {split!r}")
    return fields


def _find_yolo_directories(directory: Path, split: str) -> tuple[Path, Path]:
    """The split's images and labels, as `images/val` or as `valid/images`."""
    split_name = examples.normalize_split(split)
    for candidate in sorted([*directory.glob("images/*/"), *directory.glob("*/")]):
        if candidate.is_dir() and examples.normalize_split(candidate.name) == split_name:
            inner = candidate.parent != directory
            return (
                (candidate, directory / "labels" / candidate.name)
                if inner
                else (candidate / "images", candidate / "labels")
            )
    if split_name == "all" and (directory / "images").is_dir():
        return directory / "images", directory / "labels"
    raise BloodfilmError(f"{directory} has no split {split!r} under images/; `--split all` takes every image")


def _read_yolo_boxes(image_path: Path, label_path: Path, kinds: dict[int, int | None]) -> DetectedBoxes:
    lines = label_path.read_text("utf-8-sig", "replace").splitlines() if label_path.exists() else []
    try:
        rows = np.array([line.split() for line in lines if line.strip()] or np.zeros((0, 5)), float)
        rows = rows.reshape(len(rows), 5)
    except ValueError as error:
        raise BloodfilmError(f"{label_path}: each line must hold a class and four numbers") from error
    if unnamed := set(rows[:, 0]) - set(kinds):
        raise BloodfilmError(f"{label_path}: class {min(unnamed):g} has no name; list the classes in data.yaml")
    rows = rows[np.array([kinds[number] is not None for number in rows[:, 0]], bool)]
    with Image.open(image_path) as image:
        size = (
            image.size[::-1]
            if image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
            else image.size
        )
    centre = rows[:, 1:3] * size
    half = rows[:, 3:] * size / 2
    return _build_detections(np.hstack([centre - half, centre + half]), [kinds[number] for number in rows[:, 0]])


def read_txl_pbc(data_directory: Path, split: str) -> list[LabelledField]:
    """With the lab and name of each image in the set that TXL-PBC took it from."""
    labs = {"PBC": "pbc", "Raabin-WBC": "raabin", "BCCD": "bccd", "BCDD": "bcdd"}
    rows = pd.read_csv(data_directory / "txl_pbc" / "origin.csv").itertuples(index=False)
    origins = {Path(name).name: (labs[source], original) for name, source, original in rows}
    return [
        LabelledField(field.path, *origins[field.original], field.truth)
        for field in read_yolo(data_directory / "txl_pbc", split)
    ]


def read_bccd(data_directory: Path, split: str) -> list[LabelledField]:
    kinds = {"WBC": WHITE, "RBC": RED, "Platelets": PLATELET}
    fields = []
    for name in (data_directory / "bccd" / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        path = data_directory / "bccd" / "JPEGImages" / f"{name}.jpg"
        if path.exists():
            cells = ElementTree.parse(data_directory / "bccd" / "Annotations" / f"{name}.xml").findall("object")
            boxes = [[cell.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")] for cell in cells]
            ground_truth = _build_detections(boxes, [kinds[cell.findtext("name", "")] for cell in cells])
            fields.append(LabelledField(path, "bccd", path.name, ground_truth))
    return fields


def get_bcisc_split(field_number: int) -> str:
    return "test" if field_number in (3, 6, 9) else "val" if field_number == 1 else "train"


def read_bcisc(data_directory: Path, split: str) -> list[LabelledField]:
    """Fields that have at least one mask. A mask file holds one white cell."""
    fields = []
    for path in sorted((data_directory / "bcisc" / "original-images").glob("*/*.jpg")):
        if get_bcisc_split(int(path.stem.split("-")[0])) == split:
            stem = glob.escape(path.stem)
            masks = sorted([*path.parent.glob(f"{stem}.png"), *path.parent.glob(f"{stem}(*).png")])
            boxes = [bounds for mask in masks if (bounds := Image.open(mask).convert("L").getbbox())]
            if boxes:
                fields.append(LabelledField(path, "bcisc", path.name, _build_detections(boxes, [WHITE] * len(boxes))))
    return fields
