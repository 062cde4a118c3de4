"""Fitting a lab's calibration to its signed films, and checking each candidate on held-out films."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache

import numpy as np

from bloodfilm.domain.arrays import IntArray, ObjectArray
from bloodfilm.domain.cells import Cells
from bloodfilm.domain.vocabulary import MATURE, TYPE_HEAD
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.parameters import MixtureConfig
from bloodfilm.white_cells.blasts import (
    MONONUCLEAR,
    BlastEvidence,
    apply_film_context,
    compute_blast_scores,
    decide_blast_alert,
)
from bloodfilm.white_cells.classification import classify_cells
from bloodfilm.white_cells.head_training import HeadTrainingData
from bloodfilm.white_cells.lab_calibration import (
    CalibrationFit,
    CheckCounts,
    FilmOutputs,
    LabCalibration,
    OutputCorrection,
    is_leukaemic,
    scale_type_logits,
)
from bloodfilm.white_cells.mixture import fit_lab_mixture
from bloodfilm.white_cells.probabilities import compute_head

MIN_CELL_COUNT = 20  # in all films together
MIN_HEAD_FILM_COUNT = 3
MAX_FOLD_COUNT = 5
MIN_CELLS_PER_TYPE = 5  # from two films or more, for the head to learn that type
# One film's cells are alike, so the head is regularised far more than for independent crops.
HEAD_PENALTY = 200.0
HEAD_BALANCE = 0.0
# Candidates, the simplest first, as (head, whether the mixture is fitted, blast offset in log odds).
type _Recipe = tuple[str | None, bool, float]
_GENERAL_RECIPES = (
    *((None, True, offset) for offset in (0.0, 1.0, -1.0)),
    (None, False, 0.5),
    *(("without_blasts", fits_mixture, 0.0) for fits_mixture in (False, True)),
    ("with_blasts", True, 0.0),
)
_LEUKAEMIA_RECIPES = (
    *((None, False, offset) for offset in (1.0, 2.0)),
    *(("with_blasts", False, offset) for offset in (0.0, 1.0)),
    ("with_blasts", True, 1.0),
)
# A few films cannot show that no blast will be lost, so a correction that may be less sensitive needs a clear gain.
MIN_LESS_SENSITIVE_GAIN = 0.03  # in errors per cell
_SCALE_PRIOR_CELL_COUNT = 50
_NORMAL_FILM = {"neutrophil": 60, "lymphocyte": 30, "monocyte": 6}
_NORMAL_FILM_COUNT = 4


@dataclass(frozen=True)
class LabelledCells(FilmOutputs):
    """A column table of cells with their signed types."""

    film_ids: IntArray  # integers
    labels: ObjectArray  # values of the card's type head
    faults: ObjectArray

    @classmethod
    def concatenate(cls, parts: Sequence[LabelledCells]) -> LabelledCells:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> LabelledCells:
        return LabelledCells(*(column[rows] for column in vars(self).values()))

    def iter_films(self) -> Iterator[LabelledCells]:
        return (self.take(self.film_ids == film_id) for film_id in np.unique(self.film_ids))


def draft_film(
    card: ModelCard, film: LabelledCells, calibration: LabCalibration | OutputCorrection
) -> tuple[Cells, bool]:
    """Return the classification of one film's cells without their labels, and whether it has the blast alert."""
    config = card.calibration.blasts
    heads = calibration.compute_film_heads(card, film, np.ones(len(film.labels), bool))
    columns = classify_cells(heads, card.calibration, film.faults) | {"nucleus_area_um2": film.nucleus_areas_um2.copy()}
    cells = apply_film_context(Cells.from_columns(columns, len(film.labels)), config)
    return cells, decide_blast_alert(cells, BlastEvidence.from_cells(cells, config)).alert


def _count_errors(card: ModelCard, film: LabelledCells, correction: OutputCorrection) -> CheckCounts:
    cells, has_alert = draft_film(card, film, correction)
    is_blast = film.labels == "blast"
    is_marked = cells["possible_blast"] | (cells["cell_type"] == "blast")
    return CheckCounts(
        wrong_types=int(np.sum(cells["best_guess"] != film.labels)),
        missed_blasts=int(np.sum(is_blast & ~is_marked)),
        missed_alerts=int(is_blast.any() and not has_alert),
        false_marks=int(np.sum(is_marked & np.isin(film.labels, MATURE))),
        false_alerts=int(has_alert and not is_blast.any()),
    )


def _resample_normal_films(cells: LabelledCells) -> Iterator[LabelledCells]:
    """Yield films of mature cells in normal proportions, so that a lab that signed only leukaemias is checked too."""
    if not ("blast" in cells.labels and "lymphocyte" in cells.labels):
        return
    random = np.random.default_rng(0)
    pools = [(np.flatnonzero(cells.labels == name), count) for name, count in _NORMAL_FILM.items()]
    for _ in range(_NORMAL_FILM_COUNT):
        yield cells.take(np.concatenate([random.choice(rows, count) for rows, count in pools if len(rows)]))


def _fit_head(card: ModelCard, cells: LabelledCells, learns_blasts: bool) -> OutputCorrection:
    """Return a correction with only a linear head, or an empty one if fewer than two types have enough labels."""
    types = tuple(
        name
        for name in card.heads[TYPE_HEAD]
        if len(film_ids := cells.film_ids[cells.labels == name]) >= MIN_CELLS_PER_TYPE
        and len(set(film_ids)) > 1
        and (learns_blasts or name != "blast")
    )
    if len(types) < 2:
        return OutputCorrection()
    cells = cells.take(np.isin(cells.labels, types))
    features = np.column_stack(
        [scale_type_logits(card, cells.logits, types), cells.embeddings, np.ones(len(cells.labels))]
    )
    width = features.shape[1]
    training_data = HeadTrainingData(
        values=list(types),
        start=np.eye(width, len(types)),
        features=features[:, None],
        labels=np.array([types.index(label) for label in cells.labels]),
        anchors=np.zeros((0, width)),
        embedding=slice(len(types), width - 1),
        penalty=HEAD_PENALTY,
        balance=HEAD_BALANCE,
    )
    weights = training_data.fit(np.arange(len(features)))[len(types) :]
    return OutputCorrection(types=types, weights=weights.astype("<f4").tobytes())


def _fit_mixture(card: ModelCard, cells: LabelledCells, blast_offset: float) -> MixtureConfig | None:
    """Fit the priors to `cells`, whose logits lack `blast_offset`, and shift them by that offset."""
    cells = cells.take(np.isin(cells.labels, MONONUCLEAR))
    if (prior := card.calibration.mixture) is None:
        return None
    scores = compute_blast_scores(compute_head(card, TYPE_HEAD, cells.logits))
    is_blast = cells.labels == "blast"
    mixture = fit_lab_mixture(prior, scores, is_blast, cells.film_ids)
    # The spread within each film's blasts and normal cells. A logistic's variance is (pi * scale)^2 / 3.
    _, groups, sizes = np.unique(2 * cells.film_ids + is_blast, return_inverse=True, return_counts=True)
    residuals = scores - (np.bincount(groups, scores) / sizes)[groups]
    squared_sum = 3 / np.pi**2 * residuals @ residuals + _SCALE_PRIOR_CELL_COUNT * prior.score_scale**2
    scale = np.sqrt(squared_sum / (len(scores) - len(sizes) + _SCALE_PRIOR_CELL_COUNT))
    return replace(
        mixture,
        normal_mean=mixture.normal_mean + blast_offset,
        blast_mean=mixture.blast_mean + blast_offset,
        score_scale=max(prior.score_scale, float(scale)),
    )


def _cross_validate_head(
    card: ModelCard, cells: LabelledCells, learns_blasts: bool
) -> tuple[OutputCorrection, LabelledCells] | None:
    """Return the head of all `cells`, and `cells` as corrected by the other folds; None if labels are too few."""
    film_ids, film_indices = np.unique(cells.film_ids, return_inverse=True)
    if len(film_ids) < MIN_HEAD_FILM_COUNT:
        return None
    head = _fit_head(card, cells, learns_blasts)
    if not head.types or (learns_blasts and "blast" not in head.types):
        return None
    folds = film_indices % MAX_FOLD_COUNT
    logits = cells.logits.copy()
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        fold_head = _fit_head(card, cells.take(~is_held_out), learns_blasts)
        logits[is_held_out] = fold_head.correct_logits(card, logits[is_held_out], cells.embeddings[is_held_out])
    return head, replace(cells, logits=logits)


def _sum_counts(counts: Iterable[CheckCounts]) -> CheckCounts:
    return CheckCounts(*map(sum, zip(*map(astuple, counts), strict=True)))


def _check_correction(
    card: ModelCard, cells: LabelledCells, film_ids: Sequence[int], fits_mixture: bool, blast_offset: float
) -> tuple[OutputCorrection, CheckCounts]:
    """Fit the few parameters to `cells`, and count the errors of each of `film_ids` with those of the other films."""

    def fit_parameters(training_cells: LabelledCells) -> OutputCorrection:
        mixture = _fit_mixture(card, training_cells, blast_offset) if fits_mixture else None
        return OutputCorrection(mixture, blast_offset)

    correction = fit_parameters(cells)
    counts = [
        _count_errors(card, cells.take(is_film), correction if is_film.all() else fit_parameters(cells.take(~is_film)))
        for is_film in (cells.film_ids == film_id for film_id in film_ids)
    ]
    return correction, _sum_counts(counts)


def _compute_cost(counts: CheckCounts) -> int:
    return counts.wrong_types + counts.missed_blasts + counts.false_marks


def _is_no_worse(after: CheckCounts, before: CheckCounts) -> bool:
    names = ("missed_blasts", "missed_alerts", "false_alerts", "wrong_types")
    return all(getattr(after, name) <= getattr(before, name) for name in names)


def _may_lose_blasts(card: ModelCard, correction: OutputCorrection) -> bool:
    mixture, prior = correction.mixture, card.calibration.mixture
    raises_normal_mean = bool(mixture and prior and mixture.normal_mean - correction.blast_offset > prior.normal_mean)
    return correction.blast_offset < 0 or "blast" in correction.types or raises_normal_mean


def _select_correction(
    card: ModelCard,
    all_cells: LabelledCells,
    heads: dict[str, tuple[OutputCorrection, LabelledCells]],
    film_ids: Sequence[int],
    for_leukaemia: bool,
) -> tuple[OutputCorrection, CheckCounts, CheckCounts]:
    """Return the best acceptable correction for `film_ids`, or an empty one, with the errors before and after it."""

    def check_recipe(recipe: _Recipe) -> tuple[OutputCorrection, CheckCounts]:
        head, cells = heads[recipe[0]] if recipe[0] else (OutputCorrection(), all_cells)
        correction, counts = _check_correction(card, cells, film_ids, *recipe[1:])
        normal_films = () if for_leukaemia else _resample_normal_films(cells)
        alert_count = sum(draft_film(card, film, correction)[1] for film in normal_films)
        counts = replace(counts, false_alerts=counts.false_alerts + alert_count)
        return replace(correction, types=head.types, weights=head.weights), counts

    def has_clear_gain(after: CheckCounts) -> bool:
        """Fewer marks alone do not justify a general correction that can cost a film its blast alert."""
        gain = (_compute_cost(before) - _compute_cost(after)) / int(np.isin(all_cells.film_ids, film_ids).sum())
        return gain >= MIN_LESS_SENSITIVE_GAIN and (for_leukaemia or after.false_alerts < before.false_alerts)

    if not film_ids:
        return OutputCorrection(), CheckCounts(), CheckCounts()
    _, before = check_recipe((None, False, 0.0))
    recipes = _LEUKAEMIA_RECIPES if for_leukaemia else _GENERAL_RECIPES
    if not for_leukaemia and len(film_ids) < MIN_HEAD_FILM_COUNT:  # so few favour the other recipes by chance
        recipes = [recipe for recipe in recipes if recipe[:2] == (None, True)]
    has_blast_type = "blast" in card.heads[TYPE_HEAD]
    recipes = [
        (name, fits, offset)
        for name, fits, offset in recipes
        if name in (None, *heads) and (has_blast_type or not offset)
    ]
    candidates = [
        (correction, after)
        for correction, after in map(check_recipe, recipes)
        if correction != OutputCorrection()
        and _is_no_worse(after, before)
        and _compute_cost(after) <= _compute_cost(before)
        and (has_clear_gain(after) or not _may_lose_blasts(card, correction))
    ]
    correction, after = min(candidates, key=lambda pair: _compute_cost(pair[1]), default=(OutputCorrection(), before))
    return correction, before, after


def fit_calibration(card: ModelCard, cells: LabelledCells) -> CalibrationFit:
    """Return the corrections with the fewest held-out errors among those that are no worse than the model alone.

    Args:
        card: The card of the model that observed `cells`.
        cells: The cells of a lab's signed films.
    """
    fit = CalibrationFit(None, len(set(cells.film_ids)), len(cells.labels), int(np.sum(cells.labels == "blast")))
    if fit.cell_count < MIN_CELL_COUNT:
        return fit
    heads = {
        name: head
        for name in ("without_blasts", "with_blasts")
        if (head := _cross_validate_head(card, cells, learns_blasts=name == "with_blasts"))
    }
    drafts = {
        film.film_ids[0]: draft_film(card, film, OutputCorrection())[0]["best_guess"] for film in cells.iter_films()
    }

    @cache
    def select_correction(
        film_ids: tuple[int, ...], for_leukaemia: bool
    ) -> tuple[OutputCorrection, CheckCounts, CheckCounts]:
        return _select_correction(card, cells, heads, film_ids, for_leukaemia)

    def fit_groups(includes_mononuclear: bool) -> CalibrationFit:
        groups = {film_id: is_leukaemic(labels, includes_mononuclear) for film_id, labels in drafts.items()}
        selections = [
            select_correction(tuple(film_id for film_id in groups if groups[film_id] == group), group)
            for group in (False, True)
        ]
        (general, for_leukaemia), befores, afters = zip(*selections, strict=True)
        calibration = LabCalibration(
            general, for_leukaemia, includes_mononuclear and for_leukaemia != OutputCorrection()
        )
        return replace(
            fit,
            calibration=None if calibration == LabCalibration() else calibration,
            before=_sum_counts(befores),
            after=_sum_counts(afters),
        )

    # A tie goes to the first grouping: the second would turn a lymphocytosis into blasts without any evidence for it.
    return min(map(fit_groups, (False, True)), key=lambda candidate: _compute_cost(candidate.after))
