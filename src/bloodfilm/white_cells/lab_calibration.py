"""A lab's calibration: a correction of one model's type logits, and that lab's priors for the mixture model."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray
from bloodfilm.domain.vocabulary import TYPE_HEAD, WHITE
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.parameters import MixtureConfig
from bloodfilm.white_cells.blasts import adjust_blast_probabilities
from bloodfilm.white_cells.counts import Tally
from bloodfilm.white_cells.patterns import has_mononuclear_excess
from bloodfilm.white_cells.probabilities import HeadProbabilities, compute_heads

MIN_LEUKAEMIC_BLAST_SHARE = 0.2  # the share that defines an acute leukaemia


def get_type_columns(card: ModelCard, types: tuple[str, ...]) -> np.ndarray:
    """Return the indices of `types` among the logits of all the heads of `card`."""
    values = [(head, value) for head, names in card.heads.items() for value in names]
    return np.array([values.index((TYPE_HEAD, name)) for name in types], int)


def scale_type_logits(card: ModelCard, logits: np.ndarray, types: tuple[str, ...]) -> np.ndarray:
    """Return the (cells, types) logits of `types`, with the temperature and offsets of `card` applied."""
    offsets = [card.calibration.type_offsets.get(name, 0.0) for name in types]
    return logits[:, get_type_columns(card, types)] / card.calibration.temperatures.get(TYPE_HEAD, 1.0) + offsets


def is_leukaemic(labels: np.ndarray, includes_mononuclear: bool = False) -> bool:
    """Whether one film's `labels` have `MIN_LEUKAEMIC_BLAST_SHARE` of blasts. A single blast never suffices.

    With `includes_mononuclear`, a film that mononuclear cells dominate also counts, since they may be mistyped blasts.
    """
    if includes_mononuclear and has_mononuclear_excess(Tally(Counter(labels.tolist()), WHITE)):
        return True
    return bool(np.sum(labels == "blast") >= max(2, MIN_LEUKAEMIC_BLAST_SHARE * len(labels)))


@dataclass(frozen=True)
class FilmOutputs:
    """What the classifier and the morphometry gave for each cell."""

    logits: FloatArray  # (cells, n) of all heads, before the card's temperatures
    embeddings: FloatArray  # (cells, width)
    nucleus_areas_um2: FloatArray
    nc_ratios: FloatArray


@dataclass(frozen=True)
class OutputCorrection:
    """An empty one changes nothing. It is stored as JSON, so a new field needs a default."""

    mixture: MixtureConfig | None = None  # None keeps the card's
    blast_offset: float = 0.0  # in log odds
    types: tuple[str, ...] = ()  # the types that the linear head redistributes probability among
    weights: bytes = b""  # the head: float32 of shape (embedding width + 1, types), with the bias last

    def compute_film_heads(
        self, card: ModelCard, outputs: FilmOutputs, is_counted: BoolArray
    ) -> dict[str, HeadProbabilities]:
        """Return one film's probabilities."""
        parameters = replace(card.calibration, mixture=self.mixture or card.calibration.mixture)
        heads = compute_heads(card, self.correct_logits(card, outputs.logits, outputs.embeddings))
        return adjust_blast_probabilities(heads, parameters, outputs.nucleus_areas_um2, outputs.nc_ratios, is_counted)

    def correct_logits(self, card: ModelCard, logits: FloatArray, embeddings: FloatArray) -> FloatArray:
        """Return a corrected copy of `logits`. The head leaves the probability of each type outside `types` unchanged.

        Args:
            card: The card of the model that gave the outputs.
            logits: (cells, n) of all heads, before the card's temperatures.
            embeddings: (cells, width). The head skips a row of NaN.
        """
        temperature = card.calibration.temperatures.get(TYPE_HEAD, 1.0)
        corrected = logits.copy()
        if self.types and embeddings.shape[1]:
            weights = np.frombuffer(self.weights, "<f4").reshape(-1, len(self.types))
            before = scale_type_logits(card, logits, self.types)
            change = np.nan_to_num(embeddings @ weights[:-1] + weights[-1])
            change += (np.logaddexp.reduce(before, axis=1) - np.logaddexp.reduce(before + change, axis=1))[:, None]
            corrected[:, get_type_columns(card, self.types)] += temperature * change
        if self.blast_offset:
            corrected[:, get_type_columns(card, ("blast",))] += temperature * self.blast_offset
        return corrected


@dataclass(frozen=True)
class LabCalibration:
    """Two corrections, of which the uncalibrated draft of a film selects one.

    So what normal films teach cannot hide a leukaemia, and what leukaemias teach cannot raise alerts on normal films.
    """

    general: OutputCorrection = OutputCorrection()
    for_leukaemia: OutputCorrection = OutputCorrection()
    includes_mononuclear: bool = False  # passed to `is_leukaemic`

    def compute_film_heads(
        self, card: ModelCard, outputs: FilmOutputs, is_counted: BoolArray
    ) -> dict[str, HeadProbabilities]:
        """Return one film's probabilities. An empty calibration gives those of the model alone."""
        heads = OutputCorrection().compute_film_heads(card, outputs, is_counted)
        if self == LabCalibration():
            return heads
        labels = heads[TYPE_HEAD].top_labels[is_counted]
        correction = self.for_leukaemia if is_leukaemic(labels, self.includes_mononuclear) else self.general
        return correction.compute_film_heads(card, outputs, is_counted)


@dataclass(frozen=True)
class CheckCounts:
    """The errors of the drafts of signed films."""

    wrong_types: int = 0
    missed_blasts: int = 0  # neither typed as blasts nor marked
    missed_alerts: int = 0  # films with blasts and no blast alert
    false_marks: int = 0  # mature cells marked as possible blasts
    false_alerts: int = 0  # films without blasts that have the alert, including the resampled normal films


@dataclass(frozen=True)
class CalibrationFit:
    """A calibration with its check. It is stored as JSON, so a new field needs a default."""

    calibration: LabCalibration | None = None  # None if no candidate passed
    film_count: int = 0
    cell_count: int = 0
    blast_count: int = 0
    before: CheckCounts = CheckCounts()  # of the uncalibrated model
    after: CheckCounts = CheckCounts()  # on held-out films, unless `film_count` is 1
