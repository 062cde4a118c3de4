"""Model labelling, restricted to the images, types and values on which the model has reached a person's accuracy."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bloodfilm.adaptation import fitting
from bloodfilm.annotation.label_store import Labels
from bloodfilm.annotation.qualification import DEFAULT_BAR, Qualification, QualificationTrial, qualify_head
from bloodfilm.domain.cells import Reason
from bloodfilm.domain.vocabulary import DROPPED, NOT_COUNTED, TYPE_HEAD, HeadKind, get_head_kind
from bloodfilm.evaluation.labels.examples import collect_head_values
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.inference.model import Model

MIN_SAMPLE_COUNT = 50  # answers per head, before a sample can qualify it
MAX_OUTLIER_SHARE = 0.25  # of the images that may look unlike a trial's, above which it applies to none
_POOL_PER_PICK = 20


@dataclass(frozen=True)
class LabelledCells:
    """What people have labelled."""

    expert: list[Prediction]
    reviewed: list[Prediction]
    # By example name, the heads that were answered without a qualified model. Such cells were not chosen as hard.
    sampled_heads: Mapping[str, Collection[str]]


@dataclass(frozen=True)
class Annotator:
    model: Model
    trials: list[QualificationTrial]  # in order of precedence
    sample_trial: QualificationTrial | None = None  # the one of `trials` that is measured on this data set's answers
    only: tuple[str, ...] = ()  # the heads to label; empty for all
    rejected: list[tuple[QualificationTrial, int]] = field(default_factory=list)  # each with its outlier count

    @property
    def heads(self) -> list[str]:
        heads = (head for head in self.model.card.heads if get_head_kind(head) in (HeadKind.TYPE, HeadKind.ATTRIBUTE))
        return [head for head in heads if not self.only or head in self.only]

    def get_qualification(self, head: str) -> Qualification | None:
        return next((trial.heads[head] for trial in self.trials if head in trial.heads), None)

    def restrict_to(self, cells: list[Prediction]) -> Annotator:
        """Return a copy without the trials that were measured on images unlike `cells`."""
        applicable: list[QualificationTrial] = []
        rejected = []
        for trial in reversed(self.trials):
            # A sample is drawn from the images that the other trials leave out, so it need only cover those.
            covering = [trial, *applicable] if trial is self.sample_trial else [trial]
            outlier_count = sum(not any(other.covers(cell) for other in covering) for cell in cells)
            if outlier_count <= MAX_OUTLIER_SHARE * len(cells):
                applicable.insert(0, trial)
            else:
                rejected.append((trial, outlier_count))
        return replace(self, trials=applicable, rejected=rejected)


@dataclass(frozen=True)
class CellAnnotation:
    cell: Prediction
    by_model: Labels
    open_heads: list[str]  # those that neither a person nor the model has labelled
    unqualified_heads: list[str]  # those of `open_heads` for which no qualification applies to this cell
    extrapolated: bool  # an attribute is blank because it was qualified only on other types

    @property
    def uncertainty(self) -> float:
        """The expected number of errors if the model labelled the open heads that it is qualified for."""
        heads = (head for head in self.open_heads if head not in self.unqualified_heads)
        return sum(1.001 - max(self.cell.probabilities[head].values()) for head in heads)


def _can_adapt(model: Model, cells: list[Prediction]) -> bool:
    heads = collect_head_values([cell.example for cell in cells])
    counts = {head: sum(head in cell.example.labels for cell in cells) for head in heads}
    return any(
        counts[head] >= fitting.MIN_CELL_COUNT for head in heads if len(heads[head]) > 1 or head in model.card.heads
    )


def prepare_annotator(model: Model, labelled: LabelledCells, bars: Mapping[str, float], bar: float | None) -> Annotator:
    """Adapt to all labels, and qualify by cross-validation on the sampled answers and on the expert labels.

    The other answers were chosen for being hard or wrong, so they would understate the model.

    Args:
        model: The model to adapt.
        labelled: The cells that people have labelled.
        bars: The required accuracy, by head.
        bar: That of the other heads. By default, the bar of the model's own qualification, or else DEFAULT_BAR.
    """
    stored = QualificationTrial.from_card(model.card)
    stored_bars = {head: entry.bar for head, entry in stored.heads.items()} if stored else {}
    cells = labelled.expert + labelled.reviewed
    held_out = {}
    if _can_adapt(model, cells):
        adapted = fitting.adapt_model(model, cells, f"{model.card.name}, adapted")
        model = adapted.model
        held_out = {
            head: scores
            for head, scores in adapted.held_out.items()
            if head in model.card.heads and get_head_kind(head) is not HeadKind.SUBTYPE
        }

    def run_trial(kind: str, rows_by_head: dict[str, list[int]]) -> QualificationTrial | None:
        heads = {}
        for head, rows in rows_by_head.items():
            mask = np.isin([row for row, cell in enumerate(cells) if head in cell.example.labels], rows)
            confidence, is_correct = held_out[head]
            labels = [cells[row].example.labels[head] for row in rows]
            required = bars.get(head) or bar or stored_bars.get(head, DEFAULT_BAR)
            heads[head] = qualify_head(confidence[mask], is_correct[mask], required, labels)
        members = [cells[row] for row in sorted({row for rows in rows_by_head.values() for row in rows})]
        basis = f"{len(members)} {kind}, cross-validated"
        return QualificationTrial.from_cells(basis, heads, members) if heads else None

    expert_rows, sample_rows = {}, {}
    for head in held_out:
        rows = [row for row, cell in enumerate(cells) if head in cell.example.labels]
        if matching := [row for row in rows if row < len(labelled.expert)]:
            expert_rows[head] = matching
        matching = [row for row in rows if head in labelled.sampled_heads.get(cells[row].example.name, ())]
        if len(matching) >= MIN_SAMPLE_COUNT:
            sample_rows[head] = matching
    sample_trial = run_trial("answers on these images", sample_rows)
    trials = (sample_trial, run_trial("expert-labelled cells", expert_rows), stored)
    return Annotator(model, [trial for trial in trials if trial], sample_trial)


def _is_reliable(cell: Prediction, head: str, by_person: Labels) -> bool:
    """Whether the cell has no fault that rules out a label. An uncertain type does not affect its attributes."""
    if cell.reported.reason in (Reason.NONE, Reason.NO_TYPES):
        return True
    return head != TYPE_HEAD and (cell.reported.reason is Reason.DOUBTFUL or bool(by_person.get(TYPE_HEAD)))


def annotate_cell(annotator: Annotator, cell: Prediction, by_person: Labels) -> CellAnnotation:
    """The model's labels for the heads that no person has labelled."""
    cell_type = by_person.get(TYPE_HEAD) or cell.reported.best_guess
    has_attributes = cell_type not in (*NOT_COUNTED, DROPPED)
    trials = [trial for trial in annotator.trials if trial.covers(cell)]
    by_model = {}
    open_heads = []
    unqualified_heads = []
    extrapolated = False
    for head in annotator.heads:
        if head in by_person or not (head == TYPE_HEAD or has_attributes):
            continue
        head_trials = [trial for trial in trials if head in trial.heads]
        qualification = next(
            (trial.heads[head] for trial in head_trials if head == TYPE_HEAD or cell_type in trial.types), None
        )
        extrapolated |= bool(head_trials) and qualification is None
        if qualification is None or qualification.accuracy is None:
            unqualified_heads.append(head)
        value = cell.get_top_value(head)
        is_accepted = qualification is not None and qualification.accepts(value, cell.probabilities[head][value])
        if is_accepted and _is_reliable(cell, head, by_person):
            by_model[head] = value
        else:
            open_heads.append(head)
    return CellAnnotation(cell, by_model, open_heads, unqualified_heads, extrapolated)


def _select_uncertain(annotations: list[CellAnnotation], count: int) -> list[CellAnnotation]:
    """Uncertain and diverse cells: each next one maximises uncertainty times distance from those selected."""
    uncertain = (annotation for annotation in annotations if annotation.uncertainty)
    pool = sorted(uncertain, key=lambda annotation: -annotation.uncertainty)[: _POOL_PER_PICK * count]
    if len(pool) <= count:
        return pool
    points = np.stack([annotation.cell.features.mean(axis=0) for annotation in pool])
    uncertainties = np.array([annotation.uncertainty for annotation in pool])
    selected_rows = [0]
    distance = np.full(len(pool), np.inf)
    while len(selected_rows) < count:
        distance = np.minimum(distance, np.linalg.norm(points - points[selected_rows[-1]], axis=1) + 1e-6)
        distance[selected_rows] = 0
        selected_rows.append(int(np.argmax(uncertainties * distance)))
    return [pool[row] for row in selected_rows]


def select_queries(annotations: list[CellAnnotation], count: int) -> list[CellAnnotation]:
    """Select up to `count` cells: a random sample of those with an unqualified head, and uncertain ones.

    Each kind gets half of `count`, and whatever the other leaves. `annotations` must be in random order.
    """
    unqualified = [annotation for annotation in annotations if annotation.unqualified_heads]
    sample = unqualified[: (count + 1) // 2]
    sampled_ids = set(map(id, sample))
    uncertain = _select_uncertain([other for other in annotations if id(other) not in sampled_ids], count - len(sample))
    uncertain_ids = set(map(id, uncertain))
    return [annotation for annotation in unqualified if id(annotation) not in uncertain_ids][
        : count - len(uncertain)
    ] + uncertain
