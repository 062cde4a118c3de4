"""bloodfilm's counts and flags against the manual ones, before and after review."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from bloodfilm.domain.counts import PER_100, Differential
from bloodfilm.domain.specimen import Status
from bloodfilm.domain.vocabulary import PARENTS
from bloodfilm.validation import statistics
from bloodfilm.validation.manual_counts import ManualCount
from bloodfilm.validation.statistics import BlandAltman, IntervalEstimate, Proportion, Regression
from bloodfilm.white_cells.rules import FlagRule

MIN_FILM_COUNT = 10
MIN_FILMS_WITH_TYPE = 5
# A type varies if its manual shares have this many times the variance that sampling alone would give.
MIN_VARIANCE_RATIO = 2
BLAST_ALERT = "blast_alert"


class ReviewStage(StrEnum):
    BEFORE = "before review"
    AFTER = "after review"


class Shortfall(StrEnum):
    """Why a type has no regression."""

    NONE = ""
    FEW_FILMS = "too few films"
    BARELY_VARIES = "barely varies"
    NO_LINE = "no line fits"


@dataclass(frozen=True)
class ValidationFilm:
    """A specimen that has a manual count."""

    specimen_id: str
    name: str
    status: Status
    manual: ManualCount
    manual_differential: Differential  # the manual count, flagged by the lab's rules
    counts: dict[ReviewStage, Differential]
    is_in_training_data: bool = False  # by the model that counted it


@dataclass(frozen=True)
class MeasurementPair:
    """One type in one film, in percent or per 100 white cells."""

    film: ValidationFilm
    manual: float
    measured: float
    agrees: bool  # within the sampling error of both counts


@dataclass(frozen=True)
class TypeComparison:
    cell_type: str
    unit: str
    stage: ReviewStage
    pairs: list[MeasurementPair]
    shortfall: Shortfall
    regression: Regression | None
    correlation: IntervalEstimate | None
    differences: BlandAltman | None

    @property
    def agreement(self) -> Proportion:
        return Proportion(sum(pair.agrees for pair in self.pairs), len(self.pairs))


@dataclass(frozen=True)
class FlagComparison:
    code: str
    text: str
    stage: ReviewStage
    sensitivity: Proportion
    specificity: Proportion
    missed: list[ValidationFilm]
    false_alarms: list[ValidationFilm]


def compare_types(films: Sequence[ValidationFilm], stage: ReviewStage) -> list[TypeComparison]:
    """A comparison for each type that both the sheet and the counts have."""
    lines = (line for film in films for count in film.counts.values() for line in count.lines)
    units = {line.cell_type: line.unit for line in lines if line.unit}
    counted = [film for film in films if film.counts[stage].white_cells]
    pairs = {
        name: [_build_pair(film, name, unit, film.counts[stage]) for film in counted if name in film.manual.shares]
        for name, unit in units.items()
    }
    return [_compare_type(name, units[name], stage, type_pairs) for name, type_pairs in pairs.items() if type_pairs]


def _build_pair(film: ValidationFilm, cell_type: str, unit: str, count: Differential) -> MeasurementPair:
    """A lab's own class has a line only where it was seen, and is else 0."""

    def to_count_and_total(share: float, white_cells: float) -> tuple[float, float]:
        cells = share * white_cells / 100
        return cells, white_cells + (cells if unit == PER_100 else 0)

    manual = film.manual.shares[cell_type]
    measured = next((line.value or 0.0 for line in count.lines if line.cell_type == cell_type), 0.0)
    difference = statistics.estimate_share_difference(
        *to_count_and_total(measured, count.white_cells), *to_count_and_total(manual, film.manual.white_cells)
    )
    return MeasurementPair(film, manual, measured, difference.contains(0))


def _compare_type(cell_type: str, unit: str, stage: ReviewStage, pairs: list[MeasurementPair]) -> TypeComparison:
    if len(pairs) < MIN_FILM_COUNT:
        return TypeComparison(cell_type, unit, stage, pairs, Shortfall.FEW_FILMS, None, None, None)
    manual = np.array([pair.manual for pair in pairs])
    measured = np.array([pair.measured for pair in pairs])
    differences = statistics.compute_bland_altman(manual, measured)
    if not _has_variance(manual, np.array([pair.film.manual.white_cells for pair in pairs]), unit):
        return TypeComparison(cell_type, unit, stage, pairs, Shortfall.BARELY_VARIES, None, None, differences)
    correlation = statistics.compute_correlation(manual, measured)
    regression = statistics.fit_passing_bablok(manual, measured) if correlation else None
    shortfall = Shortfall.NONE if regression else Shortfall.NO_LINE
    return TypeComparison(cell_type, unit, stage, pairs, shortfall, regression, correlation, differences)


def _has_variance(shares: np.ndarray, white_cells: np.ndarray, unit: str) -> bool:
    mean = shares.mean()
    sampling_variance = np.mean(mean * (100 + mean if unit == PER_100 else 100 - mean) / white_cells)
    has_enough_films = np.count_nonzero(shares) >= MIN_FILMS_WITH_TYPE
    return bool(has_enough_films and shares.var(ddof=1) > MIN_VARIANCE_RATIO * max(sampling_variance, 1e-9))


def compare_flags(
    films: Sequence[ValidationFilm], stage: ReviewStage, rules: Sequence[FlagRule]
) -> list[FlagComparison]:
    """The blast alert, and each flag that either method ever raises and that the sheet has the columns to judge."""
    with_blasts = [film for film in films if "blast" in film.manual.shares or _is_complete(film.manual)]
    comparisons = [_compare_flag(BLAST_ALERT, "Blast alert", stage, with_blasts)]
    for rule in rules:
        applicable_films = [film for film in films if _can_evaluate(rule, film)]
        for code, text in _list_rule_flags(rule):
            if any(
                _has_flag(count, code)
                for film in applicable_films
                for count in (film.manual_differential, *film.counts.values())
            ):
                comparisons.append(_compare_flag(code, text, stage, applicable_films))
    return list({comparison.code: comparison for comparison in comparisons}.values())


def _is_complete(manual: ManualCount) -> bool:
    """A count that sums to 100% without a blast column had no blasts."""
    return manual.white_percent >= 99.5


def _can_evaluate(rule: FlagRule, film: ValidationFilm) -> bool:
    def is_given(name: str) -> bool:
        stages = [subtype for subtype, parent in PARENTS.items() if parent == PARENTS.get(name)]
        required_types = stages if PARENTS.get(name) == "immature_granulocyte" else [name]
        return any(other in film.manual.shares for other in required_types)

    return all(map(is_given, rule.count)) and (bool(film.manual_differential.wbc) or not rule.absolute)


def _list_rule_flags(rule: FlagRule) -> Iterator[tuple[str, str]]:
    named_by_side = not rule.code or (rule.above is not None and rule.below is not None)
    for high, limit in ((False, rule.below), (True, rule.above)):
        if limit is not None:
            yield rule.get_flag_code(high), rule.text + ((", high" if high else ", low") if named_by_side else "")


def _has_flag(count: Differential, code: str) -> bool:
    return count.blast_alert if code == BLAST_ALERT else any(flag.code == code for flag in count.flags)


def _compare_flag(code: str, text: str, stage: ReviewStage, films: list[ValidationFilm]) -> FlagComparison:
    positive = [film for film in films if _has_flag(film.manual_differential, code)]
    negative = [film for film in films if not _has_flag(film.manual_differential, code)]
    missed = [film for film in positive if not _has_flag(film.counts[stage], code)]
    false_alarms = [film for film in negative if _has_flag(film.counts[stage], code)]
    sensitivity = Proportion(len(positive) - len(missed), len(positive))
    specificity = Proportion(len(negative) - len(false_alarms), len(negative))
    return FlagComparison(code, text, stage, sensitivity, specificity, missed, false_alarms)
