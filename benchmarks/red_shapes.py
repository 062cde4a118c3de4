"""The benchmarks of red cells' shapes, which red.py runs."""

from collections import defaultdict
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
from common import print_row
from red_films import (
    CONFIG,
    FILM_FIELDS,
    NAMES,
    analyze_films,
    classify_crops,
    get_split,
    list_alert_codes,
    print_films,
    split_into_films,
)

from bloodfilm.domain.objects import ObjectDetections
from bloodfilm.evaluation.labels import fields
from bloodfilm.evaluation.metrics import estimate_proportion, format_score
from bloodfilm.red_cells.conclusion import ANISOCYTOSIS_DEVIATION, compute_size_ratios, conclude_red_cells
from bloodfilm.training.red_cells import bank, patient_fields

YALE_NAMES = {"dacrocyte": "teardrop", "overlap": "unreadable", "target cell": "target_cell"}
YALE_UM_PER_PX = 0.2
YALE_MOSAIC_SIDE = 12  # crops
CHULA_REACH_PX = 16  # from a labelled point to its cell's centre, about 3 µm
CHULA_SIZE_CLASSES = {0: "normal", 1: "macrocyte", 2: "microcyte"}
MATURE_CLASSES = ("3", "4", "5", "6")  # of the phone set: eosinophil, lymphocyte, monocyte and segmented neutrophil
MAX_NORMAL_FIELDS = 12  # of each film


def print_accuracy(title: str, expected: np.ndarray, given: np.ndarray) -> None:
    f1 = {
        name: 200 * ((expected == name) & (given == name)).sum() / ((expected == name).sum() + (given == name).sum())
        for name in np.unique(expected)
    }
    print_row(
        title,
        f"n {len(expected)}",
        f"accuracy {format_score(estimate_proportion(expected == given))}",
        f"macro-F1 {np.mean([*f1.values()]):.1f}",
    )
    print_row("", ", ".join(f"{name} {score:.0f}" for name, score in f1.items()))


def _write_yale_mosaics(images: list[np.ndarray], directory: Path) -> list[Path]:
    """Write `images` as square mosaics, row by row. The last mosaic is filled up with the first images."""
    directory.mkdir(parents=True, exist_ok=True)
    padded = images + images[: -len(images) % YALE_MOSAIC_SIDE**2]
    rows = [np.hstack(row) for row in batched(padded, YALE_MOSAIC_SIDE, strict=True)]
    paths = [directory / f"{number}.png" for number in range(len(rows) // YALE_MOSAIC_SIDE)]
    for path, mosaic_rows in zip(paths, batched(rows, YALE_MOSAIC_SIDE, strict=True), strict=True):
        cv2.imwrite(path, np.vstack(mosaic_rows)[..., ::-1])
    return paths


def benchmark_yale(data_directory: Path, directory: Path, split: str) -> None:
    """The command assesses no red cell in a lone crop, so it gets shuffled mosaics. The crops are also scored alone.

    The set's red and blue are swapped, so OpenCV reads them as RGB.
    """
    paths = [path for path in sorted(data_directory.glob("yale/*/*.jpg")) if get_split(path.name) == split]
    paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]
    images = [cv2.imread(path) for path in paths]
    expected = np.array([YALE_NAMES.get(path.parent.name, path.parent.name) for path in paths])
    is_shape = expected != "unreadable"
    zoom = YALE_UM_PER_PX / CONFIG.crops.um_per_px
    scaled = [cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA) for image in images]
    observed = classify_crops(np.array([cv2.copyMakeBorder(image, 1, 1, 1, 1, cv2.BORDER_REFLECT) for image in scaled]))
    detections = ObjectDetections.from_images({str(row): observed[row : row + 1] for row in range(len(observed))})
    _, objects = conclude_red_cells(detections, config=CONFIG)
    print_accuracy("Yale, nine shapes, crops", expected[is_shape], NAMES[objects.findings][is_shape])
    _, mosaics = analyze_films({"yale": _write_yale_mosaics(images, directory / "mosaics")}, directory)
    side_px = len(images[0])
    centres = side_px * (np.indices((YALE_MOSAIC_SIDE,) * 2).reshape(2, -1).T[:, ::-1] + 0.5)
    given = [
        field.get_finding_name(field.find_red_cell(centre, side_px / 4))
        for field in mosaics.values()
        for centre in centres
    ]
    print_accuracy("Yale, nine shapes, mosaics", expected[is_shape], np.array(given[: len(paths)])[is_shape])


def benchmark_chula(data_directory: Path, directory: Path, split: str) -> None:
    """Each field is a specimen, since the set does not say which are of one patient."""
    sources = list(bank.iter_chula_sources(data_directory, split))
    _, analysed_fields = analyze_films({source.path.name: [source.path] for source in sources}, directory)
    expected = []
    given = []
    deviations = defaultdict(list)
    for source in sources:
        field = analysed_fields[source.path]
        ratios = compute_size_ratios(field.film.objects, CONFIG.shapes)
        for *point, label in source.points.tolist():
            row = field.find_red_cell(point, CHULA_REACH_PX)
            expected.append(bank.CHULA_FINDINGS[label])
            given.append(field.get_finding_name(row))
            if label in CHULA_SIZE_CLASSES and row >= 0 and np.isfinite(ratios[row]):
                deviations[CHULA_SIZE_CLASSES[label]].append(ratios[row] - 1)
    expected, given = np.array(expected), np.array(given)
    is_shape = expected != "unreadable"
    is_read = is_shape & ~np.isin(given, ["unreadable", "missed"])
    print_accuracy("Chula, every labelled cell", expected[is_shape], given[is_shape])
    print_accuracy("Chula, those assessed", expected[is_read], given[is_read])
    for name, values in deviations.items():
        small, large = (np.mean(sign * np.array(values) > ANISOCYTOSIS_DEVIATION) for sign in (-1, 1))
        print_row(f"Chula, {len(values)} labelled {name}", f"small {small:.0%}", f"large {large:.0%}")


def benchmark_diseases(data_directory: Path, directory: Path, split: str) -> None:
    paths = {film.name: sorted(film.iterdir()) for film in sorted(data_directory.glob("chula_diseases/*/"))}
    print_films(analyze_films(paths, directory)[0])


def benchmark_normal(data_directory: Path, directory: Path, split: str) -> None:
    paths = defaultdict(list)
    for path in sorted(data_directory.glob("bcisc/original-images/*/*.jpg")):
        if fields.get_bcisc_split(int(path.stem.split("-")[0])) == split:
            paths[f"BCISC {path.parent.name}"].append(path)
    paths["BCCD"] = [field.path for field in fields.read_bccd(data_directory, split)]
    for label_path in sorted(data_directory.glob("phone/labels/*.txt")):
        if label_path.read_text()[:1] in MATURE_CLASSES:
            paths["Phone, mature white cells"].append(data_directory / "phone" / "images" / f"{label_path.stem}.jpg")
    print_films(analyze_films({name: film[:MAX_NORMAL_FIELDS] for name, film in paths.items()}, directory)[0])


def benchmark_uganda(data_directory: Path, directory: Path, split: str) -> None:
    """Each film is a run of consecutively numbered fields."""
    paths = {}
    for name, subset in (("positive", patient_fields.UGANDA_POSITIVE), ("negative", patient_fields.UGANDA_NEGATIVE)):
        subset_paths = patient_fields.list_uganda_fields(data_directory, subset, split)
        paths |= split_into_films(name, sorted(subset_paths, key=lambda path: int(path.stem)))
    films, _ = analyze_films({name: film for name, film in paths.items() if 2 * len(film) > FILM_FIELDS}, directory)
    print_films(films)
    for label in ("positive", "negative"):
        alerts = [list_alert_codes(film.report.red) for name, film in films.items() if name.startswith(label)]
        flagged_count = sum(any("sickle" in code for code in codes) for codes in alerts)
        print_row(f"Uganda {label}", f"sickle cells flagged in {flagged_count} of {len(alerts)} films")
