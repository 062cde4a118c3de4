"""Scores of a model's predicted types and attributes against labels."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from bloodfilm.domain.arrays import BoolArray, IntArray
from bloodfilm.domain.vocabulary import ATTRIBUTES, MATURE, OTHER, TYPE_HEAD, UNIDENTIFIED, WHITE, get_subtype_head
from bloodfilm.evaluation import metrics
from bloodfilm.evaluation.labels.examples import Example, collect_head_values
from bloodfilm.evaluation.metrics import Score
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.evaluation.records import (
    AttributeScore,
    AttributeScores,
    ClassScores,
    ConfusionMatrix,
    MajorityBaselines,
    SafetyScores,
    Scores,
    TrainingOverlap,
    TypeScores,
)
from bloodfilm.white_cells import reasoning

MERGED_LOBES = "segmented"  # P4BC's one value for bilobed and multilobed nuclei

Candidates = dict[str, dict[str, list[str]]]  # by type and attribute, the values that are allowed


@dataclass(frozen=True)
class _EncodedAttribute:
    """One attribute as indices, with a row per cell; -1 where the cell has no label."""

    actual: IntArray
    predicted: IntArray
    values: int

    def compute_confusion(self, rows: IntArray) -> IntArray:
        labelled = rows[self.actual[rows] >= 0]
        return metrics.compute_confusion(self.actual[labelled], self.predicted[labelled], self.values)


def _merge_lobes(value: str) -> str:
    return MERGED_LOBES if value.startswith(MERGED_LOBES) else value


def get_label(cell: Prediction, head: str) -> str:
    """A cell's label in the model's values."""
    value = cell.example.labels[head]
    return _merge_lobes(value) if MERGED_LOBES in cell.probabilities[head] else value


def _encode_attribute(cells: list[Prediction], head: str) -> _EncodedAttribute:
    rows = [row for row, cell in enumerate(cells) if head in cell.example.labels]
    names, actual, predicted = metrics.encode_labels(
        [get_label(cells[row], head) for row in rows], [cells[row].get_top_value(head) for row in rows]
    )
    encoded = _EncodedAttribute(np.full(len(cells), -1), np.full(len(cells), -1), len(names))
    encoded.actual[rows] = actual
    encoded.predicted[rows] = predicted
    return encoded


def _compute_majority_accuracy(actual: IntArray, strata: np.ndarray) -> float:
    """The accuracy of predicting each stratum's majority label."""
    labelled = actual >= 0
    hits = sum(np.bincount(actual[labelled & (strata == stratum)]).max() for stratum in np.unique(strata[labelled]))
    return hits / labelled.sum()


def _compute_baselines(attributes: list[_EncodedAttribute], types: np.ndarray) -> MajorityBaselines:
    def compute_baseline(strata: np.ndarray) -> float:
        return round(float(np.mean([_compute_majority_accuracy(encoded.actual, strata) for encoded in attributes])), 5)

    return MajorityBaselines(compute_baseline(np.zeros(len(types))), compute_baseline(types))


def _score_attribute(encoded: _EncodedAttribute) -> AttributeScore:
    rows = np.flatnonzero(encoded.actual >= 0)
    accuracy = metrics.estimate_proportion(encoded.actual[rows] == encoded.predicted[rows])
    return AttributeScore(accuracy, round(metrics.compute_macro_f1(encoded.compute_confusion(rows)), 5))


def score_attributes(cells: list[Prediction], heads: list[str]) -> AttributeScores:
    cells = [cell for cell in cells if cell.example.labels.keys() & set(heads)]
    groups = [cell.example.group for cell in cells]
    attributes = [_encode_attribute(cells, head) for head in heads]

    def compute_matrices(rows: IntArray) -> list[np.ndarray]:
        return [matrix for encoded in attributes if (matrix := encoded.compute_confusion(rows)).any()]

    return AttributeScores(
        metrics.estimate_by_bootstrap(
            lambda rows: np.mean([matrix.trace() / matrix.sum() for matrix in compute_matrices(rows)]), groups
        ),
        metrics.estimate_by_bootstrap(
            lambda rows: np.mean([metrics.compute_macro_f1(matrix) for matrix in compute_matrices(rows)]), groups
        ),
        _compute_baselines(attributes, np.array([cell.example.cell_type for cell in cells])),
        dict(zip(heads, map(_score_attribute, attributes), strict=True)),
    )


def compare_attributes(
    first: list[Prediction], second: list[Prediction], heads: list[str]
) -> metrics.PairedTest | None:
    """A paired test of per-cell attribute accuracy. If either model merges the lobe values, both are scored so."""
    merges = any(MERGED_LOBES in cells[0].probabilities[head] for cells in (first, second) for head in heads)
    normalize = _merge_lobes if merges else str

    def compute_accuracy(cell: Prediction) -> float:
        labels = cell.example.labels
        return float(
            np.mean(
                [normalize(cell.get_top_value(head)) == normalize(labels[head]) for head in heads if head in labels]
            )
        )

    pairs = [pair for pair in zip(first, second, strict=True) if pair[0].example.labels.keys() & set(heads)]
    if not pairs:
        return None
    return metrics.run_paired_test(
        [compute_accuracy(cell) for cell, _ in pairs],
        [compute_accuracy(cell) for _, cell in pairs],
        [cell.example.group for cell, _ in pairs],
    )


def compute_candidate_accuracy(cells: list[Prediction], candidates: Candidates) -> metrics.Score | None:
    """P4BC's PLRacc: the fraction of predictions that lie in the true type's candidate set."""
    return metrics.estimate_proportion(
        [
            cell.get_top_value(head) in allowed
            for cell in cells
            for head, allowed in candidates.get(cell.example.cell_type, {}).items()
            if head in cell.probabilities
        ]
    )


def drop_ambiguous_examples(examples: list[Example]) -> list[Example]:
    """P4BC's cleaning: drop the cells whose row of attributes, with lobes merged, occurs under two types."""

    def get_attribute_row(example: Example) -> tuple[str, ...]:
        return tuple(_merge_lobes(example.labels[name]) for name in ATTRIBUTES if name in example.labels)

    types = Counter(row for row, _ in {(get_attribute_row(example), example.cell_type) for example in examples})
    return [
        example for example in examples if len(row := get_attribute_row(example)) < len(ATTRIBUTES) or types[row] == 1
    ]


def has_known_type(cell: Prediction) -> bool:
    """Whether the cell counts towards the type scores."""
    return TYPE_HEAD in cell.probabilities and cell.example.cell_type not in ("", OTHER)


def is_type_correct(cell: Prediction) -> bool:
    return cell.get_top_value(TYPE_HEAD) == cell.example.cell_type


def is_subtype_correct(cell: Prediction) -> bool | None:
    """Given the true type. None if the label or the model has no such subtype."""
    head = get_subtype_head(cell.example.cell_type)
    label = cell.example.get_label(head)
    return cell.get_top_value(head) == label if label in cell.probabilities.get(head, ()) else None


def is_correct_with_subtype(cell: Prediction) -> bool:
    return is_type_correct(cell) and is_subtype_correct(cell) is not False


def score_agreement(labelled: list[str], predicted_labels: list[str], groups: list[str]) -> TypeScores:
    """Accuracy and macro-F1 alone."""
    names, actual, predicted = metrics.encode_labels(labelled, predicted_labels)

    def compute_f1(rows: IntArray) -> float:
        return metrics.compute_macro_f1(metrics.compute_confusion(actual[rows], predicted[rows], len(names)))

    return TypeScores(
        metrics.estimate_accuracy(actual == predicted, groups), metrics.estimate_by_bootstrap(compute_f1, groups)
    )


def _score_class(cells: list[Prediction], name: str) -> ClassScores:
    labelled = np.array([cell.example.cell_type == name for cell in cells])
    predicted_labels = np.array([cell.get_top_value(TYPE_HEAD) == name for cell in cells])
    area = metrics.compute_auc(labelled, np.array([cell.probabilities[TYPE_HEAD].get(name, 0) for cell in cells]))
    return ClassScores(
        precision=metrics.estimate_proportion(labelled[predicted_labels]),
        recall=metrics.estimate_proportion(predicted_labels[labelled]),
        auc=None if np.isnan(area) else round(area, 4),
    )


def _score_types(cells: list[Prediction]) -> TypeScores:
    labelled = [cell.example.cell_type for cell in cells]
    predicted_labels = [cell.get_top_value(TYPE_HEAD) for cell in cells]
    groups = [cell.example.group for cell in cells]
    names, actual, predicted = metrics.encode_labels(labelled, predicted_labels)
    is_correct = actual == predicted
    confidence = np.array([cell.reported.confidence for cell in cells])
    identified = np.array([cell.reported.cell_type != UNIDENTIFIED for cell in cells])
    has_subtypes = any(is_subtype_correct(cell) is not None for cell in cells)
    return replace(
        score_agreement(labelled, predicted_labels, groups),
        unidentified=metrics.estimate_proportion(~identified),
        accuracy_when_reported=metrics.estimate_proportion(is_correct[identified]),
        calibration_error=metrics.estimate_by_bootstrap(
            lambda rows: metrics.compute_calibration_error(confidence[rows], is_correct[rows]), groups
        ),
        classes={name: _score_class(cells, name) for name in sorted(set(labelled))},
        confusion=ConfusionMatrix(names, metrics.compute_confusion(actual, predicted, len(names)).tolist()),
        accuracy_with_subtypes=metrics.estimate_proportion(list(map(is_correct_with_subtype, cells)))
        if has_subtypes
        else None,
    )


def _compute_blast_share(types: list[str]) -> float:
    return types.count("blast") / max(1, sum(name in WHITE for name in types))


def _compute_blast_share_error(cells: list[Prediction]) -> Score | None:
    groups: dict[str, list[Prediction]] = {}
    for cell in cells:
        if cell.example.group:
            groups.setdefault(cell.example.group, []).append(cell)
    labelled = [_compute_blast_share([cell.example.cell_type for cell in group]) for group in groups.values()]
    reported = [_compute_blast_share([cell.reported.cell_type for cell in group]) for group in groups.values()]
    return metrics.estimate_mean(np.abs(np.subtract(reported, labelled))) if groups else None


def _compute_other_auc(cells: list[Prediction]) -> Score | None:
    is_other = np.array([cell.example.cell_type == OTHER for cell in cells])
    if is_other.all() or not is_other.any():
        return None
    unfamiliarity = np.array([cell.reported.unfamiliarity for cell in cells])
    return metrics.estimate_by_bootstrap(
        lambda rows: metrics.compute_auc(is_other[rows], unfamiliarity[rows]), [""] * len(cells)
    )


def _score_safety(cells: list[Prediction]) -> SafetyScores:
    blasts = [cell.reported for cell in cells if cell.example.cell_type == "blast"]
    mature = [cell.reported for cell in cells if cell.example.cell_type in MATURE]
    return SafetyScores(
        blasts_reported_as_mature=metrics.estimate_proportion([cell.cell_type in MATURE for cell in blasts]),
        blasts_marked_possible_blast=metrics.estimate_proportion([cell.possible_blast for cell in blasts]),
        mature_reported_as_blast=metrics.estimate_proportion([cell.cell_type == "blast" for cell in mature]),
        mature_marked_possible_blast=metrics.estimate_proportion([cell.possible_blast for cell in mature]),
        mature_unidentified=metrics.estimate_proportion([cell.cell_type == UNIDENTIFIED for cell in mature]),
        blast_share_error_per_group=_compute_blast_share_error(cells) if blasts else None,
        other_auc=_compute_other_auc(cells),
    )


def _average_known(values: list[float | None]) -> Score | None:
    known = [value for value in values if value is not None]
    return metrics.estimate_mean(known) if known else None


def _score_type_from_attributes(cells: list[Prediction], types: set[str] | None) -> Score | None:
    """The accuracy of choosing among `types` from the predicted attributes alone."""

    def is_correct(cell: Prediction) -> bool:
        attributes = {name: cell.get_top_value(name) for name in ATTRIBUTES if name in cell.probabilities}
        return reasoning.predict_type(attributes, types) == cell.example.cell_type

    return metrics.estimate_proportion(list(map(is_correct, cells)))


def score_predictions(cells: list[Prediction], candidates: Candidates | None = None) -> Scores:
    """Every score that these labels allow for this model. Cells labelled `other` count only against unfamiliarity."""
    heads = cells[0].probabilities.keys()
    typed = [cell for cell in cells if cell.example.cell_type and TYPE_HEAD in heads]
    known = list(filter(has_known_type, cells))
    attribute_heads = [
        head for head in collect_head_values([cell.example for cell in cells]) if head != TYPE_HEAD and head in heads
    ]
    described = [
        cell
        for cell in cells
        if cell.example.cell_type in reasoning.get_frequencies()
        and cell.example.labels.keys() & ATTRIBUTES.keys() & heads
    ]
    return Scores(
        cells=len(cells),
        type=_score_types(known) if known else None,
        safety=_score_safety(typed) if known else None,
        subtype_accuracy=metrics.estimate_proportion(
            [is_correct for is_correct in map(is_subtype_correct, known) if is_correct is not None]
        ),
        attributes=score_attributes(cells, attribute_heads) if attribute_heads else None,
        type_from_attributes=_score_type_from_attributes(described, {cell.example.cell_type for cell in described}),
        type_from_attributes_among_all=_score_type_from_attributes(described, None),
        within_candidates=compute_candidate_accuracy(typed, candidates or {}),
        cell_dice=_average_known([cell.cell_dice for cell in cells]),
        nucleus_dice=_average_known([cell.nucleus_dice for cell in cells]),
    )


def score_training_overlap(cells: list[Prediction], is_trained_on: BoolArray) -> TrainingOverlap:
    """`is_trained_on` has one boolean per cell: whether its image is in the model's training data."""
    held_out = [
        cell
        for cell, is_training_cell in zip(cells, is_trained_on.tolist(), strict=True)
        if not is_training_cell and has_known_type(cell)
    ]
    accuracy = None
    if held_out and is_trained_on.any():
        accuracy = metrics.estimate_accuracy(
            list(map(is_type_correct, held_out)), [cell.example.group for cell in held_out]
        )
    return TrainingOverlap(int(is_trained_on.sum()), len(cells), accuracy)
