"""The records of an evaluation's scores. Their fields are the keys of scores.json."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import msgspec

from bloodfilm.evaluation.metrics import Score


@dataclass(frozen=True)
class ClassScores:
    precision: Score | None
    recall: Score | None
    auc: float | None


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]
    counts: list[list[int]]  # a row per label, a column per best guess


@dataclass(frozen=True)
class TypeScores:
    """Of the best guess, whether or not it was reported. The classical baselines give only accuracies and F1."""

    accuracy: Score
    macro_f1: Score
    unidentified: Score | None = None
    accuracy_when_reported: Score | None = None
    calibration_error: Score | None = None
    classes: dict[str, ClassScores] | None = None
    confusion: ConfusionMatrix | None = None
    accuracy_with_subtypes: Score | None = None


@dataclass(frozen=True)
class SafetyScores:
    """Of what is reported."""

    blasts_reported_as_mature: Score | None = None
    blasts_marked_possible_blast: Score | None = None
    mature_reported_as_blast: Score | None = None
    mature_marked_possible_blast: Score | None = None
    mature_unidentified: Score | None = None
    blast_share_error_per_group: Score | None = None
    other_auc: Score | None = None


@dataclass(frozen=True)
class MajorityBaselines:
    """The accuracy of always predicting the majority value, overall and per cell type."""

    commonest: float
    commonest_per_type: float


@dataclass(frozen=True)
class AttributeScore:
    accuracy: Score | None
    macro_f1: float


@dataclass(frozen=True)
class AttributeScores:
    mean_accuracy: Score
    macro_f1: Score
    floors: MajorityBaselines
    each: dict[str, AttributeScore]


@dataclass(frozen=True)
class TrainingOverlap:
    """How many of the scored images the model learnt from, and how it does on the rest."""

    learnt_from: int
    images: int
    type_accuracy_on_the_rest: Score | None = None


@dataclass(frozen=True)
class Scores:
    """Every score that the labels allow; the others are None."""

    cells: int | None = None
    type: TypeScores | None = None
    safety: SafetyScores | None = None
    subtype_accuracy: Score | None = None
    attributes: AttributeScores | None = None
    type_from_attributes: Score | None = None  # choosing among the types of the cells that have attribute labels
    type_from_attributes_among_all: Score | None = None  # choosing among every type of the frequency table
    within_candidates: Score | None = None
    cell_dice: Score | None = None
    nucleus_dice: Score | None = None
    map50: Score | None = None
    ap50_white_cell: Score | None = None
    ap50_red_cell: Score | None = None
    ap50_platelet: Score | None = None
    training_overlap: TrainingOverlap | None = None  # None if the model does not list its training images

    def to_dict(self) -> dict[str, Any]:
        """As in scores.json, which leaves out the scores that do not apply."""
        return _to_builtins(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Scores:
        return msgspec.convert(data, cls)


def _to_builtins(value: Any) -> Any:
    if is_dataclass(value):
        given = (field.name for field in fields(value) if getattr(value, field.name) is not field.default)
        return {name: _to_builtins(getattr(value, name)) for name in given}
    if isinstance(value, dict):
        return {name: _to_builtins(item) for name, item in value.items()}
    return value
