"""Per head, the confidence threshold above which a model's labels reach a person's accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import msgspec
import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.evaluation.appearance import AppearanceDistribution
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.inference.card import ModelCard

CARD_KEY = "qualification"  # in the card's `results`
DEFAULT_BAR = 0.96
# Two readers of a sample can agree by luck on every cell, or on few; neither is a useful bar.
MIN_BAR = 0.9
MAX_BAR = 0.98
MIN_CELL_COUNT = 20
UNREACHABLE_THRESHOLD = 2.0


@dataclass(frozen=True)
class Qualification:
    bar: float  # the accuracy that accepted labels had to reach
    threshold: float  # the minimum accepted confidence; UNREACHABLE_THRESHOLD if the head did not qualify
    cells: int
    coverage: float  # the share of those cells that would have been accepted
    accuracy: float | None  # of the accepted ones; None if the head did not qualify
    values: list[str] = field(default_factory=list)  # those that were accepted and right; empty if not recorded

    def accepts(self, value: str, confidence: float) -> bool:
        return confidence >= self.threshold and (not self.values or value in self.values)


@dataclass(frozen=True)
class QualificationTrial:
    """The heads that were qualified on one set of labelled cells."""

    basis: str  # those cells, in words
    heads: dict[str, Qualification]
    types: list[str] = field(default_factory=list)  # of the cells that had attributes
    appearance: AppearanceDistribution | None = None

    @classmethod
    def from_cells(cls, basis: str, heads: dict[str, Qualification], cells: list[Prediction]) -> QualificationTrial:
        described = (cell for cell in cells if cell.example.labels.keys() - {TYPE_HEAD, "subtype"})
        types = sorted({cell.example.cell_type or cell.reported.best_guess for cell in described})
        return cls(basis, heads, types, AppearanceDistribution.from_appearances([cell.appearance for cell in cells]))

    @classmethod
    def from_card(cls, card: ModelCard) -> QualificationTrial | None:
        stored = card.results.get(CARD_KEY)
        return msgspec.convert(stored, cls) if stored else None

    def covers(self, cell: Prediction) -> bool:
        """Whether the image of `cell` looks like those of this trial. Without a record of them, none does."""
        return self.appearance is not None and self.appearance.contains(cell.appearance)


def qualify_head(
    confidence: FloatArray, is_correct: BoolArray, bar: float, labels: Sequence[str] = ()
) -> Qualification:
    """The lowest threshold at which held-out predictions reach `bar`, with a continuity correction of half an error."""
    order = np.argsort(-confidence, kind="stable")
    thresholds = confidence[order]
    hits = np.cumsum(is_correct[order])
    accepted = np.arange(1, len(order) + 1)
    is_last_of_ties = np.append(thresholds[1:] < thresholds[:-1], True)
    passing = np.flatnonzero((hits / (accepted + 0.5) >= bar) & (accepted >= MIN_CELL_COUNT) & is_last_of_ties)
    if not passing.size:
        return Qualification(bar, UNREACHABLE_THRESHOLD, len(order), 0.0, None)
    lowest = passing[-1]
    coverage = round(float(accepted[lowest] / len(order)), 4)
    accuracy = round(float(hits[lowest] / accepted[lowest]), 4)
    is_confirmed = is_correct & (confidence >= thresholds[lowest])
    values = sorted(set(compress(labels, is_confirmed)))
    return Qualification(bar, float(thresholds[lowest]), len(order), coverage, accuracy, values)


def compute_agreement_bars(first: list[Example], second: list[Example]) -> dict[str, float]:
    """Per head, how often two readings of the same images agree."""
    by_path = {example.path.resolve(): example for example in first if example.path}
    agreed: dict[str, list[bool]] = {}
    for example in second:
        other = by_path.get(example.path.resolve()) if example.path else None
        for name in example.labels.keys() & (other.labels if other else ()):
            agreed.setdefault(name, []).append(other is not None and example.labels[name] == other.labels[name])
    return {
        name: round(float(np.clip(np.mean(matches), MIN_BAR, MAX_BAR)), 4)
        for name, matches in agreed.items()
        if len(matches) >= MIN_CELL_COUNT
    }
