"""Vectorised conversion of the classifier's logits to calibrated probabilities."""

from dataclasses import dataclass

import numpy as np

from bloodfilm.domain.arrays import FloatArray, ObjectArray
from bloodfilm.domain.vocabulary import OTHER, TYPE_HEAD, HeadKind, get_head_kind
from bloodfilm.inference.card import ModelCard


@dataclass(frozen=True)
class HeadProbabilities:
    """One head's probabilities. A type head excludes `other`, so its types sum to 1."""

    names: tuple[str, ...]
    probabilities: FloatArray  # (cells, names)
    other: FloatArray  # (cells,) the probability that the cell is none of them

    @property
    def top_labels(self) -> ObjectArray:
        return np.array(self.names, object)[self.probabilities.argmax(axis=1)]

    @property
    def confidence(self) -> FloatArray:
        return self.probabilities.max(axis=1)

    def get_probabilities(self, name: str) -> FloatArray:
        """Return each cell's probability of the value `name`; 0 if the head lacks it."""
        return self.probabilities[:, self.names.index(name)] if name in self.names else np.zeros(len(self.other))


def compute_head(card: ModelCard, head: str, logits: FloatArray) -> HeadProbabilities:
    """One head's probabilities, from (cells, n) logits of all the card's heads."""
    names = card.heads[head]
    preceding_heads = list(card.heads)[: list(card.heads).index(head)]
    start = sum(len(card.heads[earlier]) for earlier in preceding_heads)
    scaled = logits[:, start : start + len(names)].astype(float) / card.calibration.temperatures.get(head, 1.0)
    if head == TYPE_HEAD:
        scaled += [card.calibration.type_offsets.get(name, 0.0) for name in names]
    odds = np.exp(np.maximum(scaled - scaled.max(axis=1, keepdims=True), -60))
    is_type_head = get_head_kind(head) in (HeadKind.TYPE, HeadKind.GUARD)
    known_columns = [column for column, name in enumerate(names) if not (is_type_head and name == OTHER)]
    total = odds[:, known_columns].sum(axis=1)
    other = 1 - total / odds.sum(axis=1)
    return HeadProbabilities(
        tuple(names[column] for column in known_columns), odds[:, known_columns] / total[:, None], other
    )


def compute_heads(card: ModelCard, logits: FloatArray) -> dict[str, HeadProbabilities]:
    """Every head's probabilities, from (cells, n) logits."""
    return {head: compute_head(card, head, logits) for head in card.heads}
