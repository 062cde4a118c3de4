"""Cells in whole fields, and the scale, through the command: python benchmarks/detection.py DATA"""

import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import gather, load_cell_table, print_row, run_bloodfilm

from bloodfilm.detection.maps import WHITE
from bloodfilm.domain import geometry
from bloodfilm.evaluation.labels import fields
from bloodfilm.evaluation.metrics import Score, estimate_proportion, format_score
from bloodfilm.training.bundled.corpus import SCALES
from bloodfilm.training.datasets.splits import compute_bucket

MIN_IOU = 0.5
CROPS_PER_LAB = 200


def analyze_fields(paths: list[Path], work_directory: Path) -> list[pd.DataFrame]:
    """The rows of cells.csv for each field, when all are analysed as one specimen."""
    run_bloodfilm("analyze", gather(paths, work_directory / "fields"), "-o", work_directory / "out")
    rows = pd.read_csv(work_directory / "out" / "cells.csv")
    return [rows[rows.image.str.startswith(f"{number:05}")] for number in range(len(paths))]


def to_corners(rows: pd.DataFrame) -> np.ndarray:
    return np.column_stack([rows.x, rows.y, rows.x + rows.width, rows.y + rows.height]).astype(float)


def benchmark_white_cells(name: str, labelled: list[fields.LabelledField], work_directory: Path) -> None:
    """A row counts as a hit whatever its type."""
    recalled = []
    is_correct = []
    for field, rows in zip(
        labelled, analyze_fields([field.path for field in labelled], work_directory / name), strict=True
    ):
        expected = field.truth.boxes[field.truth.kinds == WHITE]
        hits = len(geometry.match_boxes(to_corners(rows), expected, MIN_IOU))
        recalled += [index < hits for index in range(len(expected))]
        is_correct += [index < hits for index in range(len(rows))]
    print_row(
        name,
        f"recall {format_score(estimate_proportion(recalled))} of {len(recalled)}",
        f"precision {format_score(estimate_proportion(is_correct))} of {len(is_correct)}",
    )


def count_red_cells_as_white(data_directory: Path, work_directory: Path) -> None:
    """IML boxes red cells only, infected ones too, so a row on any of its boxes is wrong."""
    annotations = json.loads((data_directory / "iml_malaria" / "annotations.json").read_text())
    paths = [data_directory / "iml_malaria" / "IML_Malaria" / field["image_name"] for field in annotations]
    wrong = {"val": 0, "test": 0}
    for field, rows in zip(annotations, analyze_fields(paths, work_directory / "iml"), strict=True):
        red = pd.DataFrame([cell["bbox"] for cell in field["objects"]], columns=list("xywh"), dtype=float)
        red_boxes = to_corners(red.rename(columns={"w": "width", "h": "height"}))
        split = "val" if compute_bucket(field["image_name"]) < 50 else "test"
        wrong[split] += len(geometry.match_boxes(to_corners(rows), red_boxes, MIN_IOU))
    print_row(f"IML, {len(paths)} fields: red cells listed as white", wrong)
    paths = sorted((data_directory / "chula_diseases" / "Iron deficiency anemia").iterdir())
    print_row(
        f"Iron deficiency, {len(paths)} fields: rows", sum(map(len, analyze_fields(paths, work_directory / "iron")))
    )


def benchmark_scale(data_directory: Path, work_directory: Path) -> None:
    """Crops resized to a scale drawn evenly, in its logarithm, from 0.01 to 0.8 µm per pixel."""
    test = load_cell_table(data_directory).query("split == 'test' and dataset in ('pbc', 'raabin', 'jhu', 'munich')")
    test = test.groupby("dataset").sample(CROPS_PER_LAB, random_state=0)
    test["truth"] = np.exp(np.random.default_rng(0).uniform(np.log(0.01), np.log(0.8), len(test)))
    (work_directory / "resized").mkdir()
    for number, row in enumerate(test.itertuples()):
        zoom = SCALES[row.dataset] / row.truth
        method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
        image = cv2.resize(cv2.imread(row.path), None, fx=zoom, fy=zoom, interpolation=method)
        cv2.imwrite(str(work_directory / "resized" / f"{number:05}.jpg"), image)
    run_bloodfilm("analyze", work_directory / "resized", "-o", work_directory / "scales", "--single-cell")
    test["close"] = (
        abs(pd.read_csv(work_directory / "scales" / "images.csv").um_per_px.to_numpy() / test.truth - 1) <= 0.1
    )
    for name, rows in (*test.groupby("dataset"), ("all", test)):
        print_row(f"Scale within 10%, {name}", format_score(estimate_proportion(rows.close.to_numpy())))


def benchmark_red_cell_size(data_directory: Path, work_directory: Path) -> None:
    """Red cells 20% too small or too large mislead the scale by as much, so the scale is set wrong on purpose."""
    test = load_cell_table(data_directory).query("split == 'test' and dataset == 'pbc'").sample(500, random_state=0)
    directory = gather(list(test.path), work_directory / "pbc")
    guesses = {}
    for size in (1.0, 0.8, 1.2):
        out = work_directory / f"size-{size}"
        run_bloodfilm("analyze", directory, "-o", out, "--single-cell", "--um-per-px", SCALES["pbc"] / size)
        guesses[size] = pd.read_csv(out / "cells.csv").best_guess.to_numpy()
        print_row(
            f"Red cells at {size}x: types unchanged", format_score(estimate_proportion(guesses[size] == guesses[1.0]))
        )


def benchmark_boxed_sets(data_directory: Path, work_directory: Path) -> None:
    benchmark_white_cells("BCISC", fields.read_bcisc(data_directory, "test"), work_directory)
    benchmark_white_cells("BCCD", fields.read_bccd(data_directory, "test"), work_directory)
    run_bloodfilm("evaluate", data_directory / "txl_pbc", "-o", work_directory / "txl")
    print_row(
        "TXL-PBC mAP50",
        format_score(Score(**json.loads((work_directory / "txl" / "scores.json").read_text())["map50"])),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for benchmark in (
            count_red_cells_as_white,
            benchmark_boxed_sets,
            benchmark_scale,
            benchmark_red_cell_size,
        ):
            benchmark(Path(sys.argv[1]), Path(temporary))
