"""How far the classifier's blast score shifts between labs: python benchmarks/offsets.py DATA WORK

WORK holds the analyses of both patients.py and films.py. The score is the log odds of a blast against the other
mononuclear types, before any film-level adjustment.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from calibration import read_labels
from common import print_row
from films import load_labs
from sklearn.metrics import roc_auc_score

from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.services.conclusion.white_cells import decode_matrix
from bloodfilm.store.store import Store
from bloodfilm.white_cells.blasts import compute_blast_scores
from bloodfilm.white_cells.probabilities import compute_head


def load_scores(store: Store) -> pd.Series:
    """Return the score of every cell in `store`, by cell id."""
    parts = []
    for specimen in store.specimens.list_all():
        stored = store.images.load_cells(specimen.id)
        types = compute_head(store.models.get_card(specimen.model), TYPE_HEAD, decode_matrix(stored.logits, "<f4"))
        parts.append(pd.Series(compute_blast_scores(types), stored.cell_ids))
    return pd.concat(parts).groupby(level=0).first()


def iter_labelled_scores(data_directory: Path, work_directory: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each lab's name, and its cells' labels and scores."""
    for name, lab in load_labs(data_directory, work_directory, "test").items():
        yield name, lab.types, load_scores(lab.store)[lab.stored.cell_ids].to_numpy()
    labels = read_labels(data_directory, work_directory / "lld" / "out").dropna(subset="cell_id")
    with Store(work_directory / "lld" / "out") as store:
        yield "LLD", labels.label.to_numpy(), load_scores(store)[labels.cell_id].to_numpy()
    patients = pd.read_csv(data_directory / "lyon" / "clinical_annotation.csv").query("LABEL == 0").ID
    cells = pd.read_csv(work_directory / "lyon" / "out" / "cells.csv")
    cell_ids = cells.cell_id[cells.specimen.isin(patients)]
    with Store(work_directory / "lyon" / "out") as store:
        yield "Lyon, reactive", np.full(len(cell_ids), "lymphocyte"), load_scores(store)[cell_ids].to_numpy()


if __name__ == "__main__":
    print_row("Lab", "Median lymphocyte", "Median blast", "AUC")
    for name, labels, scores in iter_labelled_scores(*map(Path, sys.argv[1:])):
        is_blast, is_lymphocyte = labels == "blast", labels == "lymphocyte"
        rows = is_blast | is_lymphocyte
        blast_figures = (
            (np.median(scores[is_blast]), roc_auc_score(is_blast[rows], scores[rows])) if is_blast.any() else ()
        )
        print_row(name, *(f"{value:.2f}" for value in (np.median(scores[is_lymphocyte]), *blast_figures)))
