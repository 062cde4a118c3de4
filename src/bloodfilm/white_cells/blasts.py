"""Every decision on blasts, in the order in which they apply. The parameters are the card's `BlastConfig`.

1. `adjust_blast_probabilities`: each cell's probability, given its size and the film's mixture of scores.
2. `mark_possible_blasts`: which cells a person must check.
3. `apply_film_context`: the classifications that the film as a whole overturns.
4. `decide_blast_alert`: whether the marked cells exceed the classifier's expected error.

In a new lab's stain the classifier confuses blasts with other mononuclear cells. Two measurements hold in any stain: a
blast's nucleus is larger than that of the film's lymphocytes, and it fills most of the cell.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, ObjectArray
from bloodfilm.domain.cells import SET_BY_REVIEWER, Cells, Reason, is_among
from bloodfilm.domain.vocabulary import GUARD_HEAD, TYPE_HEAD, UNIDENTIFIED, WHITE, HeadKind, get_head_kind
from bloodfilm.inference.parameters import BlastConfig, Calibration, MixtureConfig
from bloodfilm.white_cells.mixture import estimate_blast_probabilities
from bloodfilm.white_cells.probabilities import HeadProbabilities

MONONUCLEAR = ("lymphocyte", "monocyte", "immature_granulocyte", "blast")
LIKELY_PROBABILITY = 0.5  # more likely a blast than not
USUAL_LYMPHOCYTE_NUCLEUS_UM2 = 62.0
MIN_SUSPECTS_IN_MARROW_FAILURE = 3
_EPSILON = 1e-12
_MAX_GRANULOCYTE_SCORE = -1.0  # above it, an immature granulocyte may be an abnormal promyelocyte
_PRIOR_CELL_COUNT = 3  # the weight of the usual area, which decides in a film with few cells
_MIN_CELLS_FOR_SHRINKAGE = 5
_MONOCYTE_PRIOR_CELL_COUNT = 10  # of other types, so that a few monocytes are no excess
_LYMPHOCYTE_PER_NEUTROPHIL = 1.15  # the ratio of their nuclear areas


def estimate_lymphocyte_nucleus_um2(areas_um2: FloatArray, types: ObjectArray) -> float:
    """Estimate a film's typical lymphocyte nuclear area from its cells' `areas_um2` (NaN if unmeasured) and `types`.

    Neutrophils contribute, because a film's "lymphocytes" may be small blasts.
    """
    is_measured = areas_um2 > 0
    prior = np.full(_PRIOR_CELL_COUNT, USUAL_LYMPHOCYTE_NUCLEUS_UM2)
    lymphocytes = areas_um2[is_measured & (types == "lymphocyte")]
    neutrophils = areas_um2[is_measured & (types == "neutrophil")] * _LYMPHOCYTE_PER_NEUTROPHIL
    return float(np.median(np.concatenate([prior, lymphocytes, neutrophils])))


def adjust_blast_probabilities(
    heads: dict[str, HeadProbabilities],
    calibration: Calibration,
    nucleus_areas_um2: FloatArray,
    nc_ratios: FloatArray,
    is_reference: BoolArray | None = None,
) -> dict[str, HeadProbabilities]:
    """Return one film's `heads` with the odds of a blast adjusted by each cell's measurements and by the film.

    Args:
        heads: The classifier's probabilities.
        calibration: The model's parameters.
        nucleus_areas_um2: (cells,) NaN where unmeasured, which has no effect.
        nc_ratios: (cells,) likewise.
        is_reference: (cells,) the cells that make up the film; by default all. With none, each stands alone.
    """
    config = calibration.blasts
    rows = np.ones(len(nc_ratios), bool) if is_reference is None else is_reference
    ratio_log_odds = np.nan_to_num(np.interp(nc_ratios, *config.log_odds_by_nc_ratio))
    adjusted = dict(heads)
    for name, head in heads.items():
        if get_head_kind(name) in (HeadKind.TYPE, HeadKind.GUARD) and "blast" in head.names:
            areas = nucleus_areas_um2 / estimate_lymphocyte_nucleus_um2(nucleus_areas_um2[rows], head.top_labels[rows])
            log_odds = np.nan_to_num(np.interp(areas, *config.log_odds_by_nucleus_area)) + ratio_log_odds
            # The terms were fitted to the unadapted model's types, and mean nothing for a lab's own.
            log_odds[is_among(heads.get(GUARD_HEAD, head).top_labels, config.unsized_types)] = 0
            adjusted[name] = _add_log_odds(head, np.maximum(log_odds, -config.max_discount), config)
            if name == TYPE_HEAD and calibration.mixture and rows.any():
                adjusted[name] = apply_mixture(adjusted[name], head, calibration.mixture, rows, nucleus_areas_um2)
    return adjusted


def _add_log_odds(head: HeadProbabilities, log_odds: FloatArray, config: BlastConfig) -> HeadProbabilities:
    total = sum(head.get_probabilities(name) for name in MONONUCLEAR)
    blast = head.get_probabilities("blast")
    factors = np.exp(log_odds)
    is_likely = blast >= LIKELY_PROBABILITY
    floor = config.min_adjusted_probability
    min_factors = floor * (total - blast)[is_likely] / (blast * (total - floor))[is_likely]
    factors[is_likely] = np.maximum(factors[is_likely], min_factors)
    return _scale_blast_odds(head, factors)


def _scale_blast_odds(head: HeadProbabilities, factors: FloatArray) -> HeadProbabilities:
    """Probability moves only among the mononuclear types, because a smudge cell is all nucleus too."""
    columns = [column for column, name in enumerate(head.names) if name in MONONUCLEAR]
    total = head.probabilities[:, columns].sum(axis=1)
    adjusted = head.probabilities.copy()
    adjusted[:, head.names.index("blast")] *= factors
    adjusted[:, columns] *= (total / adjusted[:, columns].sum(axis=1))[:, None]
    return replace(head, probabilities=adjusted)


def compute_blast_scores(types: HeadProbabilities) -> FloatArray:
    """Return each cell's log odds of a blast against the other mononuclear types."""
    others = sum(types.get_probabilities(name) for name in MONONUCLEAR if name != "blast")
    return np.log(types.get_probabilities("blast") + _EPSILON) - np.log(others + _EPSILON)


def _compute_shrinkage_offset(nucleus_areas_um2: FloatArray, config: MixtureConfig) -> float:
    """Return the score offset of a film whose mononuclear cells have these areas (NaN if unmeasured)."""
    if len(measured := nucleus_areas_um2[nucleus_areas_um2 > 0]) < _MIN_CELLS_FOR_SHRINKAGE:
        return 0.0
    return float(np.interp(np.median(measured), *config.score_by_median_nucleus_um2))


def _adjust_for_monocytes(
    types: HeadProbabilities, is_counted: BoolArray, white_count: float, config: MixtureConfig
) -> tuple[FloatArray, MixtureConfig]:
    """Return each cell's score offset for an excess of monocytes, and `config` with its `blast_film_prior` raised."""
    monocytes = types.get_probabilities("monocyte")
    share = monocytes @ is_counted / (white_count + _MONOCYTE_PRIOR_CELL_COUNT)
    log_odds = float(np.interp(share, *config.log_odds_by_monocyte_share))
    offsets = log_odds * monocytes / (monocytes + types.get_probabilities("lymphocyte") + _EPSILON)
    prior_odds = math.exp(log_odds) * config.blast_film_prior / (1 - config.blast_film_prior)
    return offsets, replace(config, blast_film_prior=prior_odds / (1 + prior_odds))


def apply_mixture(
    adjusted: HeadProbabilities,
    types: HeadProbabilities,
    config: MixtureConfig,
    is_counted: BoolArray,
    nucleus_areas_um2: FloatArray,
) -> HeadProbabilities:
    """Raise the blast probabilities in `adjusted` to the mixture model's, which is fitted to the unadjusted `types`.

    The size adjustment finds a few blasts among normal cells. The mixture finds a population of blasts that the
    classifier scores too low, where the film has no normal lymphocytes to compare with.
    """
    scores = compute_blast_scores(types)
    mononuclear = sum(types.get_probabilities(name) for name in MONONUCLEAR)
    weights = (
        mononuclear - types.get_probabilities("immature_granulocyte") * (scores < _MAX_GRANULOCYTE_SCORE)
    ) * is_counted
    white_count = float(np.sum([types.get_probabilities(name) for name in WHITE], axis=0) @ is_counted)
    granulocyte_count = max(0.0, white_count - weights.sum())
    monocyte_offsets, config = _adjust_for_monocytes(types, is_counted, white_count, config)
    scores += monocyte_offsets
    scores += _compute_shrinkage_offset(nucleus_areas_um2[weights > LIKELY_PROBABILITY], config)
    posterior = np.clip(estimate_blast_probabilities(scores, weights, granulocyte_count, config), _EPSILON, 1 - 1e-6)
    gain = np.log(posterior / (1 - posterior)) - compute_blast_scores(adjusted)
    return _scale_blast_odds(adjusted, np.exp(np.maximum(gain, 0)))


def _compute_marking_thresholds(types: HeadProbabilities, calibration: Calibration) -> FloatArray:
    factors = [0 if name == "blast" else calibration.blasts.marking_factors.get(name, 1.0) for name in types.names]
    thresholds = np.minimum(calibration.possible_blast * np.array(factors), LIKELY_PROBABILITY)
    return thresholds[types.probabilities.argmax(axis=1)]


def mark_possible_blasts(
    heads: dict[str, HeadProbabilities], calibration: Calibration, faults: ObjectArray
) -> tuple[FloatArray, BoolArray, BoolArray]:
    """Return each cell's blast probability, whether it is marked, and whether the unadapted model would mark it."""
    probabilities = heads[TYPE_HEAD].get_probabilities("blast")
    is_marked = is_marked_by_parent = probabilities >= _compute_marking_thresholds(heads[TYPE_HEAD], calibration)
    if (guard := heads.get(GUARD_HEAD)) is not None:
        thresholds = _compute_marking_thresholds(guard, calibration)
        parent = guard.get_probabilities("blast")
        factor = calibration.blasts.guard_odds_factor
        discounted = factor * parent / (factor * parent + 1 - parent)
        probabilities = np.maximum(probabilities, discounted)
        is_marked = is_marked | (discounted >= thresholds)
        is_marked_by_parent = parent >= thresholds
    # A fragment at the image's edge could be any type, and would mark a cell on every film.
    is_marked = np.where(faults == Reason.CUT.value, probabilities >= LIKELY_PROBABILITY, is_marked)
    return probabilities, is_marked & (faults != Reason.NO_CELL.value), is_marked_by_parent


def _is_dominant(is_blast: BoolArray, is_mononuclear: BoolArray, config: BlastConfig) -> bool:
    return bool(is_blast.sum() >= config.min_dominant_count and 2 * is_blast.sum() > is_mononuclear.sum())


@dataclass(frozen=True)
class BlastEvidence:
    """One film's evidence for blasts. The arrays have a row per cell."""

    config: BlastConfig
    log_odds: FloatArray  # -inf for a cell that is ruled out, and inf for a confirmed blast
    is_mononuclear: BoolArray
    reactive_count: int

    @classmethod
    def from_cells(cls, cells: Cells, config: BlastConfig) -> BlastEvidence:
        """A suspect with a small nucleus stays marked but is weaker evidence. A reviewed type is certain."""
        is_unidentified = cells["cell_type"] == UNIDENTIFIED
        is_decided = cells["reviewed"] & ~is_unidentified
        types = np.where(is_unidentified, cells["best_guess"], cells["cell_type"])
        probability = np.clip(np.nan_to_num(cells["blast_probability"]), 1e-4, 1 - 1e-4)
        areas = cells["nucleus_area_um2"] / estimate_lymphocyte_nucleus_um2(cells["nucleus_area_um2"], types)
        discounts = np.interp(areas, *config.discount_by_nucleus_area)
        unmeasured_discount = config.discount_by_nucleus_area[1][0] / 2
        log_odds = np.log(probability / (1 - probability))
        is_mononuclear = is_among(types, MONONUCLEAR)
        if not _is_dominant(types == "blast", is_mononuclear, config):
            log_odds -= np.nan_to_num(discounts, nan=unmeasured_discount)
        log_odds[is_decided | (cells["reason"] == Reason.NO_CELL.value)] = -np.inf
        log_odds[is_decided & (types == "blast")] = np.inf
        return cls(config, log_odds, is_mononuclear, int((cells["subtype"] == "reactive").sum()))

    @property
    def probabilities(self) -> FloatArray:
        """Each cell's blast probability, given the estimated share of blasts in this film."""
        ratios = np.exp(np.clip(self.log_odds, -30, 30)) / self.config.training_odds
        mononuclear = ratios[self.is_mononuclear]
        share = 0.5
        for _ in range(8):  # expectation-maximisation; a prior of half a cell per class keeps `share` off 0 and 1
            share = (np.sum(share * mononuclear / (share * mononuclear + 1 - share)) + 0.5) / (len(mononuclear) + 1)
        return share * ratios / (share * ratios + 1 - share)

    def compute_weight(self, is_suspect: BoolArray) -> float:
        """Return the suspects' total weight as evidence, in cells."""
        return float(np.interp(self.log_odds[is_suspect], *self.config.weight_by_log_odds).sum())

    def exceeds_expected_error(self, is_suspect: BoolArray) -> bool:
        config = self.config
        weight = self.compute_weight(is_suspect)
        normal_count = max(0.0, self.is_mononuclear.sum() - weight)
        # Any lymphocytosis has large lymphocytes, and a reactive one has blast-like forms.
        excess_mononuclear = max(0.0, normal_count - config.usual_mononuclear_share * len(is_suspect))
        excess_reactive = max(0.0, self.reactive_count - config.usual_reactive_share * normal_count)
        expected = config.false_per_mononuclear * normal_count + config.false_per_reactive * self.reactive_count
        expected += config.false_per_excess_mononuclear * excess_mononuclear
        expected += config.false_per_excess_reactive * excess_reactive
        return bool(weight > config.min_alert_weight + expected + config.alert_deviations * math.sqrt(expected))

    def is_dominant(self, cells: Cells, is_suspect: BoolArray) -> bool:
        """Whether most mononuclear cells may well be blasts. The "lymphocytes" are then no size reference."""
        is_likely = is_suspect & (cells["blast_probability"] >= self.config.dominant_probability)
        return _is_dominant(is_likely, self.is_mononuclear, self.config)


def apply_film_context(cells: Cells, config: BlastConfig) -> Cells:
    """Return one film's uncorrected `cells`, with those that the film contradicts as unidentified possible blasts.

    Where blasts dominate, these are the lymphocytes and monocytes that resemble them at all. Elsewhere they are the
    blasts with weak evidence, which would otherwise enter the count of a normal film.
    """
    is_blast = cells["cell_type"] == "blast"
    if not (is_blast | (cells["blast_probability"] >= config.dominant_probability)).any():
        return cells
    is_counted = cells["duplicate_of"] == ""
    counted = cells.take(is_counted)
    evidence = BlastEvidence.from_cells(counted, config)
    if evidence.is_dominant(counted, counted["possible_blast"]):
        is_similar = cells["blast_probability"] >= config.dominant_marking_probability
        return _mark_unidentified(cells, is_similar & is_among(cells["cell_type"], ("lymphocyte", "monocyte")))
    is_weak = np.zeros(len(cells), bool)
    is_weak[is_counted] = evidence.probabilities < LIKELY_PROBABILITY
    is_weak[~is_counted] = is_among(cells["duplicate_of"][~is_counted], cells["cell_id"][is_weak])
    return _mark_unidentified(cells, is_blast & is_weak)


def _mark_unidentified(cells: Cells, mask: BoolArray) -> Cells:
    mask = mask & ~cells["reviewed"]
    values = {"cell_type": UNIDENTIFIED, "subtype": "", "reason": Reason.POSSIBLE_BLAST.value}
    columns = {name: np.where(mask, value, cells[name]) for name, value in values.items()}
    return Cells({**cells.columns, **columns, "possible_blast": cells["possible_blast"] | mask})


def find_undecided_blasts(cells: Cells) -> BoolArray:
    """Return the mask of the cells that may be blasts and that no person has typed."""
    is_decided = cells["reviewed"] & (cells["cell_type"] != UNIDENTIFIED)
    return (cells["possible_blast"] | (cells["cell_type"] == "blast")) & ~is_decided


@dataclass(frozen=True)
class BlastDecision:
    alert: bool
    confirmed_count: int = 0  # by a person
    undecided_count: int = 0
    possible_count: int = 0  # marked cells that are not reported as blasts
    apl_count: int = 0  # abnormal promyelocytes, if they suggest acute promyelocytic leukaemia


def _count_apl_cells(cells: Cells, config: BlastConfig) -> int:
    """One that a person set is enough. The classifier's must be common among the blasts."""
    is_apl = cells["subtype"] == "abnormal_promyelocyte"
    is_confirmed = any("subtype" in columns.split() for columns in cells[SET_BY_REVIEWER][is_apl])
    blast_count = np.count_nonzero(cells["cell_type"] == "blast")
    min_count = max(config.min_apl_count, config.min_apl_share * blast_count, config.min_apl_film_share * len(cells))
    return int(is_apl.sum()) if is_confirmed or is_apl.sum() >= min_count else 0


def decide_blast_alert(cells: Cells, evidence: BlastEvidence, has_marrow_failure: bool = False) -> BlastDecision:
    """A confirmed blast raises the alert. Undecided cells raise it if classifier error is unlikely to explain them.

    With `has_marrow_failure` blasts are likely beforehand, so MIN_SUSPECTS_IN_MARROW_FAILURE undecided cells suffice.
    """
    is_blast = cells["cell_type"] == "blast"
    confirmed_count = int((is_blast & cells["reviewed"]).sum())
    is_undecided = find_undecided_blasts(cells)
    alert = (
        confirmed_count > 0
        or evidence.exceeds_expected_error(is_undecided)
        or evidence.is_dominant(cells, is_undecided)
        or (has_marrow_failure and int(is_undecided.sum()) >= MIN_SUSPECTS_IN_MARROW_FAILURE)
    )
    possible_count = int((cells["possible_blast"] & ~is_blast).sum())
    apl_count = _count_apl_cells(cells, evidence.config) if alert else 0
    return BlastDecision(alert, confirmed_count, int(is_undecided.sum()), possible_count, apl_count)
