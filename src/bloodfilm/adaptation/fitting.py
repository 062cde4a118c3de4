"""Fitting a linear correction of the classifier's heads to a lab's stain and classes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy.special import softmax

from bloodfilm.adaptation.blast_safeguards import GuardHead, evaluate_type_head, propose_margins
from bloodfilm.adaptation.result import MIN_BLAST_COUNT, AdaptationResult, MetricChange
from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import (
    GUARD_HEAD,
    MATURE,
    OTHER,
    TYPE_HEAD,
    format_label,
    get_parent_type,
    get_subtype_head,
)
from bloodfilm.evaluation import training_images
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import collect_head_values
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.inference.card import TRAINING_IMAGES
from bloodfilm.inference.model import Model
from bloodfilm.white_cells.head_training import HeadTrainingData

FOLD_COUNT = 5
MIN_CELL_COUNT = 4
NEW_VALUE_LOGIT = -3.0  # the initial logit of a new value, relative to the highest known one


@dataclass(frozen=True)
class _HeadFit:
    """The result of fitting one head."""

    values: list[str]
    head: FloatArray | None  # (features, values); None if it gained nothing
    changes: list[MetricChange]
    held_out: tuple[np.ndarray, np.ndarray]


def adapt_model(model: Model, cells: Sequence[Prediction], name: str, white: Iterable[str] = ()) -> AdaptationResult:
    """`model` with a correction for each head that cross-validation shows to gain from one.

    Args:
        model: The model that made the predictions.
        cells: Labelled cells, each with the same number of views.
        name: Of the new model.
        white: The custom classes that are white cells. Any other new class stays outside the differential.

    Example:
        adapted = adapt(model, predictions, "my-lab")
    """
    fits = {}
    for head, labelled, training_data in _iter_training_data(model, cells):
        folds = reader.assign_folds(
            [cell.example for cell in labelled], FOLD_COUNT, [row.tobytes() for row in training_data.features]
        )
        held_out = training_data.predict_held_out(folds)
        fits[head] = (
            _fit_type_head(model, labelled, training_data, held_out)
            if head == TYPE_HEAD
            else _fit_secondary_head(head, training_data, held_out)
        )
    if not fits:
        raise BloodfilmError(
            f"adapting needs at least {MIN_CELL_COUNT} cells with a type, or with the same attribute; label some more"
        )
    improved_fits = {head: fit for head, fit in fits.items() if fit.head is not None}
    new = {
        head: [value for value in values if value not in model.card.heads.get(head, ())]
        for head, values in _collect_label_values(cells).items()
    }
    if improved_fits:
        white_types = {*white, *(value for value, is_white in model.card.custom_classes.items() if is_white)}
        model = _build_adapted_model(model, cells, improved_fits, name)
        model = model.copy_with({}, uncounted_types=sorted(model.card.custom_classes.keys() - white_types))
    return AdaptationResult(
        model=model,
        labelled=Counter(cell.example.cell_type for cell in cells),
        changes=[change for fit in improved_fits.values() for change in fit.changes],
        improved=list(improved_fits),
        unchanged=[head for head in fits if head not in improved_fits],
        new_values={head: values for head, values in new.items() if values},
        held_out={head: fit.held_out for head, fit in fits.items()},
    )


def _get_head_matrices(model: Model, width: int) -> dict[str, np.ndarray]:
    """Each head as a matrix from `width` features to calibrated logits."""
    calibration = model.card.calibration
    values = sum(map(len, model.card.heads.values()))
    whole = np.eye(width, values) if model.adapter is None else model.adapter.astype(float)
    heads = {head: whole[:, span] / calibration.temperatures.get(head, 1.0) for head, span in model.spans.items()}
    if TYPE_HEAD in heads:
        heads[TYPE_HEAD][-1] += [calibration.type_offsets.get(name, 0.0) for name in model.card.heads[TYPE_HEAD]]
    return heads


def _collect_label_values(cells: Sequence[Prediction]) -> dict[str, list[str]]:
    """The labelled values of each head: the type, the attributes, and the subtypes of each type."""
    examples = [cell.example for cell in cells]
    values = collect_head_values(examples)
    pairs = {(example.cell_type, example.labels.get("subtype", "")) for example in examples}
    for cell_type, subtype in sorted(pairs):
        if subtype and cell_type not in ("", OTHER):
            values.setdefault(get_subtype_head(cell_type), []).append(subtype)
    return values


def _collect_labels(model: Model, cells: Sequence[Prediction], head: str) -> dict[int, str]:
    """By row. For a subtype head, the type's cells without a subtype may be the negative examples."""
    labels = {row: label for row, cell in enumerate(cells) if (label := cell.example.get_label(head))}
    known = model.card.heads.get(head, [])
    is_single_new_value = len(set(labels.values())) == 1 and set(labels.values()).isdisjoint(known)
    if not ((parent := get_parent_type(head)) and ("" in known or is_single_new_value)):
        return labels
    return {
        row: labels.get(row) or (cell.get_top_value(head) if known and "" not in known else "")
        for row, cell in enumerate(cells)
        if cell.example.cell_type == parent
    }


def _iter_training_data(
    model: Model, cells: Sequence[Prediction]
) -> Iterator[tuple[str, list[Prediction], HeadTrainingData]]:
    """Each head that has enough labels, with its cells."""
    for head in _collect_label_values(cells):
        labels = _collect_labels(model, cells, head)
        known = model.card.heads.get(head, [])
        values = [*known, *sorted(set(labels.values()) - set(known))]
        if len(labels) >= MIN_CELL_COUNT and len(values) > 1:
            labelled = [cells[row] for row in labels]
            actual = np.array([values.index(label) for label in labels.values()])
            yield (
                head,
                labelled,
                _build_training_data(model, head, values, np.stack([cell.features for cell in labelled]), actual),
            )


def _build_training_data(
    model: Model, head: str, values: list[str], features: FloatArray, actual: IntArray
) -> HeadTrainingData:
    width = features.shape[2]
    embedding = slice(len(model.classifier(model.blank_crop)["logits"]), width - 1)
    anchors = np.zeros((0, width))
    if (known := _get_head_matrices(model, width).get(head)) is None:
        return HeadTrainingData(values, np.zeros((width, len(values))), features, actual, anchors, embedding)
    new_value = known.mean(axis=1, keepdims=True)
    new_value[-1] += (features @ (known - new_value)).max(axis=2).mean() + NEW_VALUE_LOGIT
    start = np.hstack([known, np.tile(new_value, len(values) - known.shape[1])])
    if (prototypes := model.load_array("prototypes.npy")) is not None:
        anchors = prototypes.astype(np.float32)
    return HeadTrainingData(values, start, features, actual, anchors, embedding)


def _score_logits(training_data: HeadTrainingData, logits: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Each cell's confidence, and whether it is right."""
    return softmax(logits, axis=1).max(axis=1), logits.argmax(axis=1) == training_data.labels


def _fit_secondary_head(head: str, training_data: HeadTrainingData, held_out: FloatArray) -> _HeadFit:
    """A subtype or an attribute."""
    before = _score_logits(training_data, training_data.mean_features @ training_data.start)
    after = _score_logits(training_data, held_out)
    errors = MetricChange(
        f"Wrong {format_label(head).lower()}", len(held_out), int((~before[1]).sum()), int((~after[1]).sum())
    )
    if errors.count_after >= errors.count_before:
        return _HeadFit(training_data.values, None, [], before)
    return _HeadFit(training_data.values, training_data.fit(np.arange(len(held_out))), [errors], after)


def _fit_type_head(
    model: Model, cells: list[Prediction], training_data: HeadTrainingData, held_out: FloatArray
) -> _HeadFit:
    start = training_data.mean_features @ training_data.start
    before = evaluate_type_head(model.card, cells, training_data.values, start, _get_guard(model, cells))
    guard = _select_guard(model, cells)
    for margin in propose_margins(training_data, held_out):
        after = evaluate_type_head(model.card, cells, training_data.values, held_out + margin, guard)
        if after.is_no_worse_than(before) and after != before:
            break
    else:
        return _HeadFit(training_data.values, None, [], _score_logits(training_data, start))
    head = training_data.fit(np.arange(len(cells)))
    head[-1] += margin
    types = Counter(cell.example.cell_type for cell in cells)
    mature = sum(types[name] for name in MATURE)
    changes = [MetricChange("Wrong cell type", len(cells), before.errors, after.errors)]
    if "blast" in training_data.values:
        changes.append(
            MetricChange("Mature cells marked as possible blasts", mature, before.false_marks, after.false_marks)
        )
        changes.append(MetricChange("Blasts marked", types["blast"], before.blasts_marked, after.blasts_marked))
    return _HeadFit(
        training_data.values,
        head,
        [row for row in changes if row.cells],
        _score_logits(training_data, held_out + margin),
    )


def _get_guard(model: Model, cells: Sequence[Prediction]) -> GuardHead | None:
    head = _get_head_matrices(model, cells[0].features.shape[1]).get(GUARD_HEAD)
    return None if head is None else GuardHead(model.card.heads[GUARD_HEAD], head)


def _select_guard(model: Model, cells: Sequence[Prediction]) -> GuardHead | None:
    """With too few labelled blasts to measure sensitivity, the parent model's type head is kept as a guard."""
    values = model.card.heads.get(TYPE_HEAD, [])
    if "blast" not in values or sum(cell.example.cell_type == "blast" for cell in cells) >= MIN_BLAST_COUNT:
        return None
    return _get_guard(model, cells) or GuardHead(
        values, _get_head_matrices(model, cells[0].features.shape[1])[TYPE_HEAD]
    )


def _build_adapted_model(
    model: Model, cells: Sequence[Prediction], improved_fits: dict[str, _HeadFit], name: str
) -> Model:
    matrices = _get_head_matrices(model, cells[0].features.shape[1])
    matrices |= {head: fit.head for head, fit in improved_fits.items() if fit.head is not None}
    values = model.card.heads | {head: fit.values for head, fit in improved_fits.items()}
    if TYPE_HEAD in improved_fits:
        values.pop(GUARD_HEAD, None)
        if guard := _select_guard(model, cells):
            values[GUARD_HEAD] = guard.values
            matrices[GUARD_HEAD] = guard.head
    if TRAINING_IMAGES in model.files:
        model = training_images.add_training_images(model, (digest for cell in cells for digest in cell.digests))
    parent = model.card
    return model.copy_with(
        {"adapter.npy": np.hstack([matrices[head] for head in values]).astype(np.float32)},
        name=name,
        method="adapted",
        heads=values,
        calibration=replace(parent.calibration, temperatures={}, type_offsets={}),
        training={
            "parent": parent.name,
            "parent_id": model.identity,
            "cells": len(cells),
            "parent_training": parent.training,
        },
        results={"cross_validated": [asdict(change) for fit in improved_fits.values() for change in fit.changes]},
    )
