"""Erythroid stages: the shape-aware network against its control, cross-validated by patient on Erlangen's cells.

    python benchmarks/shape_aware.py DATA WORK [--size PX] [--steps N]

Each fold's model is also scored on marrow_stages, which none is trained on. A killed run resumes from WORK.
"""

import argparse
import sys
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import load_cell_table, print_row
from stages import STAGES, UNSEEN_QUERY, write_erlangen_crops

from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.metrics import run_paired_test
from bloodfilm.evaluation.preparation import PredictionOptions
from bloodfilm.training import runner
from bloodfilm.training.base_method import Method
from bloodfilm.training.bundled import cutouts
from bloodfilm.training.comparison_runner import CONTROL, make_folds
from bloodfilm.training.crops import TrainingCrop
from bloodfilm.training.job import TrainingJob, build_recipe
from bloodfilm.training.subtypes import FineClass
from bloodfilm.white_cells.morphology import add_hull_channel

METHODS = ("shape-aware", CONTROL)  # the second gets the processor time of the first
SEEDS = (0, 1, 2)
FOLD_COUNT = 2


def read_sheet(table: pd.DataFrame, path: Path) -> list[Example]:
    table[["path", "split", "cell_type", "subtype", "group"]].to_csv(path, index=False)
    return reader.read_examples(path)


def predict_stages(method: Method, crops: list[TrainingCrop]) -> np.ndarray:
    """Return (crops, STAGES) probabilities. This skips the ONNX export, which would take as long as the training."""
    pixels = np.stack([add_hull_channel(crop.pixels) if method.TAKES_HULL else crop.pixels for crop in crops])
    with torch.inference_mode():
        logits = torch.cat([method.predict(batch)["logits"] for batch in torch.from_numpy(pixels).split(32)])
    columns = [method.heads[TYPE_HEAD].index(FineClass("erythroblast", stage).label) for stage in STAGES]
    return logits[:, columns].softmax(1).numpy()


def compute_errors(probabilities: np.ndarray, crops: list[TrainingCrop]) -> np.ndarray:
    """Return the distance, in stages, of each prediction from its label."""
    return np.abs(probabilities.argmax(axis=-1) - [STAGES.index(crop.example.labels["subtype"]) for crop in crops])


def main(data_directory: Path, work_directory: Path, size: int, steps: int) -> None:
    log_callback = partial(print, file=sys.stderr)
    options = PredictionOptions(cutouts.ERLANGEN_UM_PER_PX, centres={})
    examples = read_sheet(write_erlangen_crops(data_directory, work_directory), work_directory / "erlangen.csv")
    folds = make_folds(examples, FOLD_COUNT)
    test_crops = [runner.extract_crops(fold.test, options, size, log_callback) for fold in folds]
    table = load_cell_table(data_directory).query(UNSEEN_QUERY)
    unseen_examples = read_sheet(table, work_directory / "marrow_stages.csv")
    unseen = runner.extract_crops(unseen_examples, PredictionOptions(), size, log_callback)
    results = defaultdict(list)
    for seed, fold_index in product(SEEDS, range(FOLD_COUNT)):
        seconds = None
        for name in METHODS:
            directory = work_directory / f"{name}-{size}-{steps}-seed{seed}-fold{fold_index}"
            if not (path := directory / "predictions.npz").exists():
                recipe = build_recipe(name, "cpu", {"size": str(size), "seed": str(seed), "batch": "16"})
                job = TrainingJob(name, recipe, folds[fold_index].train)
                method = runner.build_method(job, job.examples, options, log_callback)
                step_count = runner.estimate_step_count(seconds, method, directory) if seconds else steps
                (stage,) = runner.run_stages(method, step_count, directory, log_callback).values()
                held_out = predict_stages(method, test_crops[fold_index])
                np.savez(path, held_out=held_out, unseen=predict_stages(method, unseen), seconds=stage.seconds)
            results[name].append(np.load(path))
            seconds = float(results[name][-1]["seconds"])
    crops = [crop for fold_crops in test_crops for crop in fold_crops]
    print_row("Model", "Erlangen: right", "by seed", "within one", "marrow_stages: right", "within one")
    accuracies = []
    for name, runs in results.items():
        held_out = np.concatenate([run["held_out"] for run in runs]).reshape(len(SEEDS), len(crops), -1)
        errors = compute_errors(held_out, crops)
        unseen_errors = compute_errors(np.array([run["unseen"] for run in runs]), unseen)
        accuracies.append((errors == 0).mean(axis=0))
        right, *others = (
            f"{hits.mean():.1%}" for hits in (errors == 0, errors <= 1, unseen_errors == 0, unseen_errors <= 1)
        )
        print_row(name, right, (100 * (errors == 0).mean(axis=1)).round(1), *others)
    print(run_paired_test(*accuracies, [crop.example.group for crop in crops]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", type=int, default=64, help="The crop's side, in pixels.")
    parser.add_argument("--steps", type=int, default=80, help="Training steps of the shape-aware network.")
    arguments = parser.parse_args()
    main(arguments.data, arguments.work, arguments.size, arguments.steps)
