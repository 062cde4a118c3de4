"""Which detections are accepted as white cells, and the type, subtype and attributes that are reported for each."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bloodfilm.domain.arrays import ObjectArray
from bloodfilm.domain.cells import BOX, Cell, Cells, Reason, is_among
from bloodfilm.domain.observation import Detection
from bloodfilm.domain.vocabulary import (
    MATURE,
    MEASUREMENTS,
    NOT_COUNTED,
    TYPE_HEAD,
    UNIDENTIFIED,
    HeadKind,
    get_head_kind,
    get_parent_type,
)
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.parameters import Calibration
from bloodfilm.white_cells.blasts import LIKELY_PROBABILITY, adjust_blast_probabilities, mark_possible_blasts
from bloodfilm.white_cells.probabilities import HeadProbabilities, compute_head, compute_heads


def _to_log_odds(probability: float) -> float:
    return math.log((probability + 1e-6) / (1 - probability + 1e-6))


def accept_detection(card: ModelCard, detection: Detection, cell: Cell, detector_score: float) -> Detection | None:
    """Return the detection to store, or None if it is rejected as not a white cell.

    Args:
        card: The classifier's card.
        detection: The detection, with the classifier's outputs.
        cell: Its classification without film context.
        detector_score: From 0 to 1.

    Example:
        `accepted(model.card, sighting, cell, 0.6)` is None for a dark red cell that is classified as an artefact.
    """
    if not cell.best_guess or (cell.blast_probability or 0) >= LIKELY_PROBABILITY:
        return detection
    config = card.calibration.white_cells
    types = compute_head(card, TYPE_HEAD, detection.logits[None])
    non_cell_probability = sum(float(types.get_probabilities(name)[0]) for name in NOT_COUNTED)
    if (
        config.detector_weight * _to_log_odds(detector_score) - _to_log_odds(non_cell_probability)
        < config.min_acceptance_log_odds
    ):
        return None
    if cell.possible_blast:
        return detection
    if cell.best_guess == "artefact":
        return replace(detection, fault=cell.reason or Reason.UNFAMILIAR)  # requires review
    is_weak_in_both = (
        detector_score < config.weak_detection_score and (cell.confidence or 0) < card.calibration.doubtful
    )
    return None if is_weak_in_both or cell.best_guess in NOT_COUNTED else detection


Columns = dict[str, np.ndarray]
# A possible blast may keep one of these types: each raises a flag of its own.
_ABNORMAL = ("blast", "immature_granulocyte")
_FLAGGED = ("immature_granulocyte", "erythroblast")  # a few of these raise an alert


def _compute_type_columns(
    heads: dict[str, HeadProbabilities], calibration: Calibration, faults: ObjectArray
) -> Columns:
    types = heads[TYPE_HEAD]
    top_labels = types.top_labels
    blast, possible_blast, is_marked_by_parent = mark_possible_blasts(heads, calibration, faults)
    threshold = calibration.white_cells.competing_probability
    may_be_abnormal = is_among(top_labels, MATURE) & (
        is_marked_by_parent | (sum(map(types.get_probabilities, _ABNORMAL)) >= threshold)
    )
    may_be_mature = is_among(top_labels, _FLAGGED) & (sum(map(types.get_probabilities, MATURE)) >= threshold)
    reasons = faults.copy()
    for reason, condition in (
        (Reason.POSSIBLE_BLAST, possible_blast & ~is_among(top_labels, _ABNORMAL)),
        (Reason.UNFAMILIAR, types.other >= calibration.unfamiliar),
        (Reason.DOUBTFUL, (types.confidence < calibration.doubtful) | may_be_abnormal | may_be_mature),
    ):
        reasons[condition & (reasons == "")] = reason.value
    return {
        "best_guess": top_labels,
        "cell_type": np.where(reasons == "", top_labels, UNIDENTIFIED),
        "reason": reasons,
        "possible_blast": possible_blast,
        "confidence": types.confidence.round(4),
        "blast_probability": blast.round(4) if "blast" in types.names else np.full(len(faults), np.nan),
        "unfamiliarity": types.other.round(4),
    }


def classify_cells(heads: dict[str, HeadProbabilities], calibration: Calibration, faults: ObjectArray) -> Columns:
    """Compute the type, subtype, attribute and confidence columns of cells.csv.

    Args:
        heads: The cells' probabilities.
        calibration: The model's thresholds.
        faults: (cells,) the `Reason` from each crop's image quality, as text.
    """
    attributes = {name: head.top_labels for name, head in heads.items() if get_head_kind(name) is HeadKind.ATTRIBUTE}
    if TYPE_HEAD not in heads:
        constants = {"cell_type": UNIDENTIFIED, "reason": Reason.NO_TYPES.value}
        return attributes | {name: np.full(len(faults), value, object) for name, value in constants.items()}
    columns = _compute_type_columns(heads, calibration, faults)
    top_labels = columns["best_guess"]
    has_attributes = ~is_among(top_labels, NOT_COUNTED) & (faults != Reason.NO_CELL.value) & bool(attributes)
    columns |= {name: np.where(has_attributes, values, "") for name, values in attributes.items()}
    columns["extrapolated"] = has_attributes & ~is_among(top_labels, MATURE)
    columns["subtype"] = np.full(len(faults), "", object)
    for name, head in heads.items():
        if parent := get_parent_type(name):
            columns["subtype"] = np.where(columns["cell_type"] == parent, head.top_labels, columns["subtype"])
    return columns


def classify_without_context(card: ModelCard, detections: Sequence[Detection]) -> Cells:
    """Classify unstored `detections` without film context. Names and ids are blank."""
    if not detections:
        return Cells.from_columns({}, 0)
    columns = {name: np.array([cell.measurements.get(name) for cell in detections], float) for name in MEASUREMENTS}
    heads = compute_heads(card, np.array([detection.logits for detection in detections]))
    measurements = columns["nucleus_area_um2"], columns["nc_ratio"]
    heads = adjust_blast_probabilities(heads, card.calibration, *measurements, np.zeros(len(detections), bool))
    columns |= classify_cells(
        heads, card.calibration, np.array([detection.fault.value for detection in detections], object)
    )
    columns |= zip(BOX, np.array([detection.box for detection in detections]).T, strict=True)
    return Cells.from_columns(columns, len(detections))
