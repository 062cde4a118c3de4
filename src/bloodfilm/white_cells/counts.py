"""Cell counts by type. Uncertain cells are apportioned, since leaving them out would bias the shares."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from bloodfilm.domain.arrays import FloatArray, IntArray, ObjectArray
from bloodfilm.domain.cells import Cells, Reason, WhiteCells, is_among
from bloodfilm.domain.confidence_intervals import compute_confidence_limits
from bloodfilm.domain.vocabulary import DROPPED, PARENTS, TYPES, UNIDENTIFIED, WHITE
from bloodfilm.inference.parameters import WhiteCellConfig

MIN_CELLS_FOR_ABSOLUTE_COUNTS = 50  # white cells
GRANULOCYTES = ("neutrophil", "eosinophil", "basophil", "immature_granulocyte")
# Mononuclear cells are uniform if the upper quartile of their nuclear areas is at most this multiple of the lower.
MAX_UNIFORM_QUARTILE_RATIO = 1.25
MIN_UNIFORM_CELL_COUNT = 20


@dataclass(frozen=True)
class Rate:
    """A number of cells per 100 white cells, or per litre, with its 95% limits."""

    value: float
    low: float
    high: float

    def scale(self, factor: float) -> Rate:
        return Rate(self.value * factor, self.low * factor, self.high * factor)


def list_white_types(names: Collection[str], classes: Mapping[str, bool]) -> tuple[str, ...]:
    """Return the built-in white types, and the custom `names` that `classes` does not mark as non-white."""
    custom_types = sorted(set(names) - {*TYPES, *PARENTS, UNIDENTIFIED, DROPPED})
    return *WHITE, *(name for name in custom_types if classes.get(name, True))


@dataclass(frozen=True)
class Tally:
    reported: Counter[str]  # by type and by subtype
    white_types: tuple[str, ...]
    doubtful: int = 0  # unidentified white cells
    parts: Mapping[str, float] = field(default_factory=dict)  # each white type's part of those
    candidates: Mapping[str, int] = field(default_factory=dict)  # how many of those are plausible for each type
    unsure: Counter[str] = field(default_factory=Counter)  # those of `reported` that are neither sure nor reviewed
    config: WhiteCellConfig = field(default_factory=WhiteCellConfig)
    is_uniform: bool = False  # from `has_uniform_mononuclear_cells`

    @property
    def white(self) -> int:
        return sum(self.reported[name] for name in self.white_types) + self.doubtful

    @property
    def mononuclear_percent(self) -> float:
        """The percentage of the white cells that are not granulocytes; 0 without white cells."""
        return 100 - self.compute_rate(GRANULOCYTES).value if self.white else 0.0

    @property
    def supports_absolute_counts(self) -> bool:
        return self.white >= MIN_CELLS_FOR_ABSOLUTE_COUNTS

    def count(self, names: Collection[str]) -> int:
        return sum(self.reported[name] for name in _drop_nested_subtypes(names))

    def count_confident(self, names: Collection[str]) -> int:
        return self.count(names) - sum(self.unsure[name] for name in _drop_nested_subtypes(names))

    def get_apportioned_count(self, name: str) -> float:
        """Return the share of `name` in the uncertain cells. Subtypes divide it in their identified proportions."""
        if parent := PARENTS.get(name):
            return self.parts.get(parent, 0.0) * self.reported[name] / max(1, self.reported[parent])
        return self.parts.get(name, 0.0)

    def count_candidates(self, names: Collection[str]) -> int:
        """Return the number of uncertain cells that may well be of one of `names`."""
        types = {PARENTS.get(name, name) for name in names}
        return min(self.doubtful, sum(self.candidates.get(name, 0) for name in types))

    def compute_rate(self, names: Collection[str]) -> Rate:
        """Return the rate of `names` together per 100 white cells. Requires at least one white cell.

        The lower limit counts no uncertain cell, and the upper limit every plausible one.
        """
        names = _drop_nested_subtypes(names)
        count = self.count(names)
        value = 100 * (count + sum(map(self.get_apportioned_count, names))) / self.white
        if UNIDENTIFIED in names:  # a fact about this count, not an estimate for the blood
            return Rate(value, value, value)
        types = {PARENTS.get(name, name) for name in names}
        max_count = count + self.count_candidates(names)
        if types <= set(self.white_types):
            low = compute_confidence_limits(count, self.white)[0]
            high = compute_confidence_limits(max_count, self.white)[1]
        else:
            low = _to_odds(compute_confidence_limits(count, count + self.white)[0])
            high = _to_odds(compute_confidence_limits(max_count, max_count + self.white)[1])
        return Rate(value, 100 * low, max(value, 100 * high))


def _drop_nested_subtypes(names: Collection[str]) -> list[str]:
    """Drop each subtype whose parent is in `names` too, since it would be counted twice."""
    return [name for name in names if PARENTS.get(name) not in names]


def _to_odds(share: float) -> float:
    return share / (1 - share)


_UNCERTAIN_REASONS = (Reason.POSSIBLE_BLAST, Reason.DOUBTFUL, Reason.UNFAMILIAR, Reason.BLURRED)


def _compute_conditional_probabilities(film: WhiteCells, rows: IntArray, names: tuple[str, ...]) -> FloatArray:
    """Return (rows, names) probabilities, conditional on each cell having one of the types `names`.

    Without stored probabilities, a cell counts as its best guess or, if that is not in `names`, as a lymphocyte.
    """
    probabilities = np.zeros((len(rows), len(names)))
    for column, name in enumerate(names):
        if name in film.types:
            probabilities[:, column] = film.probabilities[rows, film.types.index(name)]
    unknown = ~(probabilities.sum(axis=1) > 0)
    guesses = film.cells["best_guess"][rows[unknown]]
    probabilities[unknown] = np.where(is_among(guesses, names), guesses, "lymphocyte")[:, None] == np.array(
        names, object
    )
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def has_uniform_mononuclear_cells(cells: Cells) -> bool:
    """Whether one film's mononuclear `cells` have nuclei of one size. A ratio of areas holds at any stain and scale."""
    types = np.where(cells["cell_type"] == UNIDENTIFIED, cells["best_guess"], cells["cell_type"])
    areas = cells["nucleus_area_um2"][is_among(types, [name for name in WHITE if name not in GRANULOCYTES])]
    if len(areas := areas[areas > 0]) < MIN_UNIFORM_CELL_COUNT:
        return False
    lower, upper = np.quantile(areas, [0.25, 0.75])
    return bool(upper <= MAX_UNIFORM_QUARTILE_RATIO * lower)


def compute_tally(
    film: WhiteCells, blast_probabilities: FloatArray, classes: Mapping[str, bool], config: WhiteCellConfig
) -> Tally:
    """Count the cells of `film` by type, apportioning each uncertain white cell by its probabilities.

    A type gets no part unless a cell has it, or has it as its best guess. Its upper limit may still rise.
    """
    cells = film.cells
    reported = _count_by_type(cells["cell_type"], cells["subtype"])
    is_confident = cells["reviewed"] | (cells["confidence"] >= config.sure_confidence)
    unconfident = _count_by_type(cells["cell_type"][~is_confident], cells["subtype"][~is_confident])
    rows = np.flatnonzero((cells["cell_type"] == UNIDENTIFIED) & ~cells["reviewed"])
    guesses = cells["best_guess"][rows]
    names = list_white_types({*reported, *guesses.tolist()} - {""}, classes)
    rows = rows[is_among(cells["reason"][rows], _UNCERTAIN_REASONS) & is_among(guesses, names)]
    blast_index = names.index("blast")
    blast = blast_probabilities[rows]
    other_names = names[:blast_index] + names[blast_index + 1 :]
    others = _compute_conditional_probabilities(film, rows, other_names)
    weighted = others * [reported[name] + 1 for name in other_names]  # the film's counts are the prior
    weighted /= weighted.sum(axis=1, keepdims=True)
    probabilities = np.insert(weighted * (1 - blast[:, None]), blast_index, blast, axis=1)
    best_guesses = set(cells["best_guess"][rows].tolist())
    probabilities = (probabilities + 1e-9) * [reported[name] > 0 or name in best_guesses for name in names]
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    plausible = np.insert(others >= config.plausible_probability, blast_index, cells["possible_blast"][rows], axis=1)
    parts = dict(zip(names, probabilities.sum(axis=0).tolist(), strict=True))
    candidates = dict(zip(names, plausible.sum(axis=0).tolist(), strict=True))
    return Tally(
        reported, names, len(rows), parts, candidates, unconfident, config, has_uniform_mononuclear_cells(cells)
    )


def _count_by_type(types: ObjectArray, subtypes: ObjectArray) -> Counter[str]:
    by_subtype = Counter(subtypes.tolist())
    return Counter(types.tolist()) + Counter({name: by_subtype[name] for name in PARENTS})
