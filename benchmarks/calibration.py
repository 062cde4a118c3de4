"""The lab's calibration on `lld`: python benchmarks/calibration.py DATA WORK [--films N] [--draws N]

WORK is that of `patients.py`, which must have analysed `lld`. Each draw learns from the dataset's labels of some
patients, as if their films were signed, and is scored on all the others. A labelled cell that was not found is wrong.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_row
from patients import CHRONIC_DIAGNOSES, LLD_FIELD_SIZE, LLD_TYPES, match_labels, select_field

from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review.calibration import fit_films
from bloodfilm.store.store import Store
from bloodfilm.store.transfer import copy_store


def read_labels(data_directory: Path, output_directory: Path) -> pd.DataFrame:
    """Return a row per labelled cell of the analysed fields. Its `cell_id` is NaN if it was not found."""
    cells = pd.read_csv(output_directory / "cells.csv")
    images = pd.read_csv(output_directory / "images.csv")
    rows = []
    for path in (data_directory / "lld" / "labels").glob("*.txt"):
        patient, number, _, diagnosis = path.stem.split("_")
        if len(select_field(images, f"P{patient}", number)):
            matches = match_labels(select_field(cells, f"P{patient}", number), path, LLD_FIELD_SIZE)
            rows += [row | {"specimen": f"P{patient}", "diagnosis": diagnosis} for row in matches if row["code"]]
    return pd.DataFrame(rows).assign(label=lambda table: np.array(LLD_TYPES)[table.code])


def score_films(store: Store, labels: pd.DataFrame) -> pd.DataFrame:
    """Return a row of counts per patient in `labels`."""
    rows = {}
    for name, film in labels.groupby("specimen"):
        conclusion = conclude(store, store.specimens.find_by_name(name).id)
        cells, count = conclusion.cells, conclusion.report.differential
        guesses = film.cell_id.map(dict(zip(cells["cell_id"], cells["best_guess"], strict=True)))
        blast_percent = next((line.value or 0 for line in count.lines if line.cell_type == "blast"), 0)
        is_acute = film.diagnosis.iloc[0] not in CHRONIC_DIAGNOSES
        rows[name] = {
            "cells": len(film),
            "right": (guesses == film.label).sum(),
            "error": abs(blast_percent - 100 * (film.label == "blast").mean()),
            "missed_alerts": is_acute and not count.blast_alert,
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def summarize_scores(scores: pd.DataFrame) -> list[float]:
    return [100 * scores.right.sum() / scores.cells.sum(), scores.error.mean(), scores.missed_alerts.sum()]


def measure_calibration(data_directory: Path, output_directory: Path, film_count: int, draw_count: int) -> None:
    """The draws share no patient."""
    labels = read_labels(data_directory, output_directory)
    names = np.random.default_rng(0).permutation(sorted(set(labels.specimen)))
    results = []
    with Store(output_directory) as source, Store(None) as store:
        copy_store(source, store)
        specimens = {specimen.name: specimen for specimen in store.specimens.list_all()}
        model = specimens[names[0]].model
        baseline = score_films(store, labels)
        print_row("Draw", *(f"{when}: types right; blast-share error; missed alerts" for when in ("Before", "After")))
        for index, signed_names in enumerate(names[: film_count * draw_count].reshape(-1, film_count)):
            is_signed = labels.specimen.isin(signed_names)
            signed_labels = {
                specimens[name].id: dict(zip(film.cell_id, film.label, strict=True))
                for name, film in labels[is_signed].groupby("specimen")
            }
            start_s = time.process_time()
            store.calibrations.add(model, [], fit_films(store, model, signed_labels))
            fitting_s = time.process_time() - start_s
            scores = baseline.drop(signed_names), score_films(store, labels[~is_signed])
            results.append([value for table in scores for value in summarize_scores(table)])
            print_row(index, *(f"{value:.1f}" for value in results[-1]), f"fitted in {fitting_s:.1f} CPU seconds")
    print_row("Mean", *(f"{value:.1f}" for value in np.mean(results, axis=0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--films", type=int, default=5, help="signed films per draw")
    parser.add_argument("--draws", type=int, default=6)
    arguments = parser.parse_args()
    measure_calibration(arguments.data, arguments.work / "lld" / "out", arguments.films, arguments.draws)
