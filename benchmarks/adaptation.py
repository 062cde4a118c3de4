"""What `adapt_model` gains in a lab that the model never saw: python benchmarks/adaptation.py DATA WORK PLOT

WORK is that of films.py, whose analyses this uses again.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path

import labs
import numpy as np
from common import print_row
from labs import LabelledLab
from matplotlib.figure import Figure

from bloodfilm.adaptation.fitting import adapt_model
from bloodfilm.domain.vocabulary import MATURE, MEASUREMENTS
from bloodfilm.evaluation import metrics
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.predictions import Prediction, PredictionOptions, predict_examples
from bloodfilm.inference.model import Model
from bloodfilm.services.analysis import workers
from bloodfilm.white_cells.blasts import adjust_blast_probabilities
from bloodfilm.white_cells.classification import classify_cells
from bloodfilm.white_cells.probabilities import compute_heads

SIZES = (10, 30, 100)
DRAWS = 20
MAX_RUN_LENGTH = 12  # photos


@dataclass(frozen=True)
class AdaptationScores:
    """In percent."""

    errors: float
    macro_f1: float
    mature_marked: float
    blasts_marked: float
    blasts_named: float


def score_rows(lab: LabelledLab, rows: np.ndarray, model: Model) -> AdaptationScores:
    """These cells as one specimen, by a model that shares its network with the one that analysed them."""
    stored = lab.stored.take(rows)
    outputs = (
        {"logits": np.frombuffer(logits, "<f4"), "embedding": np.frombuffer(embedding, "<f2")}
        for logits, embedding in zip(stored.logits, stored.embeddings, strict=True)
    )
    heads = compute_heads(model.card, np.array([model.compute_logits(output) for output in outputs]))
    measured = dict(zip(MEASUREMENTS, stored.measurements.T, strict=True))
    heads = adjust_blast_probabilities(
        heads, model.card.calibration, measured["nucleus_area_um2"], measured["nc_ratio"]
    )
    columns = classify_cells(heads, model.card.calibration, stored.faults)
    expected = lab.types[rows]
    is_correct = columns["best_guess"] == expected
    names, *indices = metrics.encode_labels(expected.tolist(), columns["best_guess"].tolist())
    is_marked = columns["possible_blast"]
    hits = (is_marked[np.isin(expected, MATURE)], is_marked[expected == "blast"], is_correct[expected == "blast"])
    return AdaptationScores(
        100 * np.mean(~is_correct),
        100 * metrics.compute_macro_f1(metrics.compute_confusion(*indices, len(names))),
        *(100 * group.mean() if len(group) else np.nan for group in hits),
    )


def show(title: str, draws: list[AdaptationScores]) -> None:
    print_row(
        title, *("" if np.isnan(mean) else f"{mean:.1f}" for mean in np.mean([astuple(draw) for draw in draws], axis=0))
    )


def iter_splits(lab: LabelledLab) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows of about half of the runs of consecutive photos, and the rest. Each half has every common type."""
    numbers, photo = np.unique([int(Path(image).stem[4:]) for image in lab.reported["image"]], return_inverse=True)
    runs = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers) > 3) + 1)
    runs = [run[start : start + MAX_RUN_LENGTH] for run in runs for start in range(0, len(run), MAX_RUN_LENGTH)]
    common_types = set(lab.types) - {"basophil"}
    rng = np.random.default_rng(0)
    while True:
        is_first = np.isin(photo, np.concatenate([run for run in runs if rng.random() < 0.5]))
        min_count = min(np.sum(lab.types[side] == name) for side in (is_first, ~is_first) for name in common_types)
        if min_count >= 5 and is_first.sum() >= 100:
            yield np.flatnonzero(is_first), np.flatnonzero(~is_first)


def predict_stored_crops(lab: LabelledLab, model: Model) -> list[Prediction]:
    """From stored crops, as after a review."""
    examples = [
        Example(
            cell_id, {"cell_type": name}, stored=lab.store.images.load_crop(cell_id), stored_um=model.card.window_um
        )
        for cell_id, name in zip(lab.stored.cell_ids, lab.types, strict=True)
    ]
    with workers.create_thread_pool(model) as pool:
        return predict_examples(examples, pool, PredictionOptions(thorough=True))[0]


def run_adaptations(lab: LabelledLab, model: Model, predictions: list[Prediction]) -> dict[str, list[AdaptationScores]]:
    """Each draw learns from one half of the photos, and is scored on the other."""
    rng = np.random.default_rng(0)
    results = defaultdict(list)
    for first, rest in islice(iter_splits(lab), DRAWS):
        results["Before"].append(score_rows(lab, rest, model))
        training_sets = {f"{size} cells": rng.choice(first, size, replace=False) for size in SIZES}
        training_sets["Mature cells alone"] = first[np.isin(lab.types[first], MATURE)]
        for title, rows in training_sets.items():
            results[title].append(
                score_rows(lab, rest, adapt_model(model, [predictions[row] for row in rows], "").model)
            )
    return results


def plot(results: dict[str, list[AdaptationScores]], path: Path) -> None:
    draws = [results[title] for title in ("Before", *(f"{size} cells" for size in SIZES))]
    figure = Figure((5.5, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="Labelled cells from the new lab", ylabel="% of its other cells")
    for name, label in (("errors", "Wrong type"), ("mature_marked", "Mature cells marked as possible blasts")):
        axes.plot(
            (0, *SIZES),
            [np.mean([getattr(draw, name) for draw in size_draws]) for size_draws in draws],
            "o-",
            label=label,
        )
    axes.set_xticks((0, *SIZES))
    axes.set_ylim(0)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    data_directory, work_directory, image = map(Path, sys.argv[1:])
    phone = labs.load_phone_lab(data_directory, work_directory / "phone")
    bundled = Model.load()
    by_training_set = run_adaptations(phone, bundled, predict_stored_crops(phone, bundled))
    print_row("", "Errors", "Macro-F1", "Mature cells marked", "Blasts marked", "Blasts named")
    for item in by_training_set.items():
        show(*item)
    plot(by_training_set, image)
