"""Erythroid stages of Erlangen's patients, through the commands: python benchmarks/stages.py DATA WORK [--folds K]

No model is scored on a patient that it learnt from. The bundled model learnt from Erlangen's train split, so it is
scored on the other patients. `bloodfilm train`, which starts from ImageNet, is cross-validated by patient over all of
them. Erlangen's scale is given. A killed run resumes from WORK.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from common import evaluate_rows, load_cell_table, print_row, run_bloodfilm
from PIL import Image
from sklearn.model_selection import GroupKFold

from bloodfilm.evaluation.metrics import estimate_proportion, format_score
from bloodfilm.training.bundled import cutouts

STAGES = ("proerythroblast", "basophilic", "polychromatic", "orthochromatic")
PADDED_PX = 240
UNSEEN_QUERY = "dataset == 'marrow_stages' and cell_type == 'erythroblast'"
SCALE_OPTIONS = ("--um-per-px", cutouts.ERLANGEN_UM_PER_PX)
TRAINING_OPTIONS = ("--max-steps", 200, "--set", "size=64", "--set", "batch=16")


def write_erlangen_crops(data_directory: Path, work_directory: Path) -> pd.DataFrame:
    """Write each staged cell at its original scale, on a plain background, and return their label sheet."""
    table = cutouts.read_erlangen(data_directory).query("cell_type == 'erythroblast'").reset_index(drop=True)
    (directory := work_directory.resolve() / "erlangen").mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.png" for index in table.index]
    for path, (_, cell) in zip(paths, table.iterrows(), strict=True):
        if not path.exists():
            pixels, _ = cutouts.load_crop(data_directory, cell, PADDED_PX, cutouts.ERLANGEN_UM_PER_PX)
            Image.fromarray(pixels).save(path)
    return table.assign(path=list(map(str, paths)))[["path", "split", "cell_type", "subtype", "group"]]


def score_cells(cells: pd.DataFrame, directory: Path, *options: object) -> np.ndarray:
    """Return the numbers of `cells` whose type is right, whose stage is right given the type, and with both right."""
    directory.mkdir(exist_ok=True)
    report = evaluate_rows(cells, directory, *options)
    scores = report["type"]["accuracy"], report["subtype_accuracy"], report["type"]["accuracy_with_subtypes"]
    return np.array([round(score["value"] * score["n"]) for score in scores])


def score_fold(cells: pd.DataFrame, rows: np.ndarray, directory: Path) -> np.ndarray:
    """Train on the other `cells`, and return `score_cells` of those at `rows`."""
    if not (directory / "model" / "card.json").exists():
        directory.mkdir(exist_ok=True)
        cells.drop(rows).assign(split="train").to_csv(directory / "train.csv", index=False)
        run_bloodfilm("train", directory / "train.csv", "-o", directory / "model", *SCALE_OPTIONS, *TRAINING_OPTIONS)
    return score_cells(cells.loc[rows], directory, *SCALE_OPTIONS, "--model", directory / "model")


def print_scores(title: str, cells: pd.DataFrame, counts: np.ndarray) -> None:
    scores = (format_score(estimate_proportion(np.arange(len(cells)) < count)) for count in counts)
    print_row(title, len(cells), cells.group.nunique(), *scores)


def main(data_directory: Path, work_directory: Path, fold_count: int) -> None:
    cells = write_erlangen_crops(data_directory, work_directory)
    print_row("Model and cells", "Cells", "Groups", "Type right", "Stage right, given the type", "Both")
    held_out = cells[cells.split != "train"]
    print_scores("Bundled, Erlangen", held_out, score_cells(held_out, work_directory / "bundled", *SCALE_OPTIONS))
    if len(unseen := load_cell_table(data_directory).query(UNSEEN_QUERY)):
        print_scores("Bundled, marrow_stages", unseen, score_cells(unseen, work_directory / "marrow_stages"))
    counts = [
        score_fold(cells, rows, work_directory / f"fold-{index}-of-{fold_count}")
        for index, (_, rows) in enumerate(GroupKFold(fold_count).split(cells, groups=cells.group))
    ]
    print_scores("Trained per fold, Erlangen", cells, np.sum(counts, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--folds", type=int, default=4)
    arguments = parser.parse_args()
    main(arguments.data, arguments.work, arguments.folds)
