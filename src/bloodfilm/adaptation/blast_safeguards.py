"""Safeguards for adapting the type head, which must not lose blast sensitivity."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from bloodfilm.domain.arrays import FloatArray
from bloodfilm.domain.vocabulary import GUARD_HEAD, MATURE, OTHER, TYPE_HEAD
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.inference.card import ModelCard
from bloodfilm.white_cells.blasts import adjust_blast_probabilities
from bloodfilm.white_cells.classification import classify_cells
from bloodfilm.white_cells.head_training import HeadTrainingData
from bloodfilm.white_cells.probabilities import compute_heads

# A correction fitted mostly on normal cells lowers the log-odds of every abnormal type. A fraction of that drop is
# restored. By type: the fraction with no such cell labelled, and with SATURATION_CELL_COUNT or more.
RESTORED_FRACTIONS = {"blast": (0.8, 0.3), "immature_granulocyte": (0.7, 0.0), "erythroblast": (0.7, 0.0)}
SATURATION_CELL_COUNT = 15
_EXTRA_BLAST_MARGINS = (0, 0.25, -0.25, 0.5, -0.5, 0.75, 1, 1.5, 2, 3)  # tried in turn, in log odds


@dataclass(frozen=True)
class TypeHeadMetrics:
    """Error counts of `analyze` on the labelled cells."""

    errors: int
    false_marks: int  # mature cells marked as possible blasts
    blasts_marked: int
    blasts_named: int  # those whose best guess is blast

    def is_no_worse_than(self, other: TypeHeadMetrics) -> bool:
        keeps_blasts = self.blasts_marked >= other.blasts_marked and self.blasts_named >= other.blasts_named
        return keeps_blasts and self.errors <= other.errors and self.false_marks <= other.false_marks


@dataclass(frozen=True)
class GuardHead:
    """The parent model's type head. Cells that it marks as possible blasts stay marked."""

    values: list[str]
    head: FloatArray  # (features, values)


def evaluate_type_head(
    card: ModelCard, cells: Sequence[Prediction], values: list[str], logits: FloatArray, guard: GuardHead | None
) -> TypeHeadMetrics:
    """Error counts under the calibrated type `logits`, with each cell classified in the context of its film."""
    heads = {TYPE_HEAD: values}
    if guard:
        heads[GUARD_HEAD] = guard.values
        logits = np.hstack([logits, np.array([cell.features.mean(axis=0) for cell in cells]) @ guard.head])
    # Labelled cells are a selection, so their mix of types says nothing to the film-level mixture model.
    calibration = replace(card.calibration, temperatures={}, type_offsets={}, mixture=None)
    card = replace(card, heads=heads, calibration=calibration)
    films = np.array([cell.example.group for cell in cells])
    actual = np.array([cell.example.cell_type for cell in cells], object)
    areas, ratios = (
        np.array([cell.reported.measurements[name] for cell in cells]) for name in ("nucleus_area_um2", "nc_ratio")
    )
    is_marked = np.zeros(len(cells), bool)
    is_correct = np.zeros(len(cells), bool)
    for film in np.unique(films):
        rows = np.flatnonzero(films == film)
        revised = adjust_blast_probabilities(
            compute_heads(card, logits[rows]), card.calibration, areas[rows], ratios[rows]
        )
        columns = classify_cells(revised, card.calibration, np.full(len(rows), "", object))
        is_marked[rows] = columns["possible_blast"]
        is_unfamiliar = columns["unfamiliarity"] >= card.calibration.unfamiliar
        is_correct[rows] = np.where(actual[rows] == OTHER, is_unfamiliar, columns["best_guess"] == actual[rows])
    is_blast = actual == "blast"
    return TypeHeadMetrics(
        errors=int((~is_correct).sum()),
        false_marks=int(is_marked[np.isin(actual, MATURE)].sum()),
        blasts_marked=int(is_marked[is_blast].sum()),
        blasts_named=int(is_correct[is_blast].sum()),
    )


def propose_margins(training_data: HeadTrainingData, held_out: FloatArray) -> list[np.ndarray]:
    """Candidate (values,) offsets for the corrected logits, in order of preference."""
    before = log_softmax(training_data.mean_features @ training_data.start, axis=1)
    logit_drop = before - log_softmax(held_out, axis=1)
    margin = np.zeros(len(training_data.values))
    for column, name in enumerate(training_data.values):
        others = np.flatnonzero(training_data.labels != column)
        if name in RESTORED_FRACTIONS and len(others):
            nearest_rows = others[before[others, column] >= np.median(before[others, column])]
            share = np.interp(
                len(training_data.labels) - len(others), (0, SATURATION_CELL_COUNT), RESTORED_FRACTIONS[name]
            )
            margin[column] = share * max(0, logit_drop[nearest_rows, column].mean())
    is_blast = np.array(training_data.values) == "blast"
    return [np.maximum(0, margin + extra * is_blast) for extra in _EXTRA_BLAST_MARGINS]
