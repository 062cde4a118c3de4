"""Shares with their confidence limits, grades from editable rules, and the platelet estimate."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bloodfilm.domain.assessment import FilmField
from bloodfilm.domain.confidence_intervals import compute_confidence_limits
from bloodfilm.domain.counts import GradeRule
from bloodfilm.domain.findings import FINDINGS
from bloodfilm.domain.red_cell_report import (
    RED_CELL_FINDINGS,
    Estimate,
    FilmRules,
    Finding,
    Grade,
    PlateletComparison,
    PlateletLevel,
    Platelets,
)
from bloodfilm.red_cells.decisions import ResolvedDecisions

DEFAULT_GRADES = Path(__file__).with_name("grades.toml")
MAX_PLATELET_RATIO = 2  # between the film's estimate and the analyser's count, for them to agree
NORMAL_MCV_FL = 90
NORMAL_MCHC_G_PER_L = 330
ANAEMIC_RED_SHARE = 0.5  # of a normal red count: about 2.5 x 10^12/L, as is common in acute leukaemia
DEFAULT_GRADE_RULES = tuple(GradeRule(name, **row.grades) for name, row in FINDINGS.items() if row.grades)


def merge_grade_rules(custom_rules: Iterable[GradeRule]) -> dict[str, GradeRule]:
    """Return the default grade rules, overridden by `custom_rules`."""
    return {rule.finding: rule for rule in (*DEFAULT_GRADE_RULES, *custom_rules)}


def estimate_percent(count: int, total: int) -> Estimate | None:
    if not total:
        return None
    low, high = compute_confidence_limits(count, total)
    return Estimate(100 * count / total, 100 * low, 100 * high)


def get_gradable_percent(percent: Estimate | None, red_cells: int, film: FilmRules) -> float:
    """Return the percentage to grade: the estimate, its lower limit from few cells, or 0 from too few."""
    if percent is None or red_cells < min(film.fewest_red_cells, film.red_cells_to_grade):
        return 0
    return percent.value if red_cells >= film.red_cells_to_grade else percent.low


def assign_grade(percent: float, rule: GradeRule) -> Grade:
    if not percent:
        return Grade.NONE
    if rule.many is not None and percent > rule.many:
        return Grade.MANY
    if rule.moderate is not None and percent >= rule.moderate:
        return Grade.MODERATE
    return Grade.FEW if rule.few is not None and percent >= rule.few else Grade.NONE


def _estimate_per_1000(platelets: int, red_cells: int) -> Estimate:
    low, high = (1000 * share / (1 - share) for share in compute_confidence_limits(platelets, platelets + red_cells))
    return Estimate(1000 * platelets / red_cells, low, high)


def _classify_value(value: float, low: float, high: float) -> PlateletLevel:
    return PlateletLevel.LOW if value < low else PlateletLevel.HIGH if value > high else PlateletLevel.NORMAL


def _classify_estimate(estimate: Estimate, low: float, high: float, enough_cells: bool) -> PlateletLevel:
    """From few red cells, a level is given only if both limits lie in it."""
    is_certain = enough_cells or _classify_value(estimate.low, low, high) == _classify_value(estimate.high, low, high)
    return _classify_value(estimate.value, low, high) if is_certain else PlateletLevel.UNKNOWN


def estimate_red_count(hb: float | None, mcv: float | None) -> float | None:
    """Return the red count in 10^12/L that `hb` in g/L implies, at a normal MCHC and at `mcv` or else a normal one."""
    return 1000 * hb / (NORMAL_MCHC_G_PER_L * (mcv or NORMAL_MCV_FL)) if hb else None


def _count_platelets(counts: Counter[Finding], rbc: float | None, plt: float | None, film: FilmRules) -> Platelets:
    """Estimate from the single platelets. Their number per 1,000 red cells, times `rbc` in 10^12/L, is in 10^9/L."""
    red_cells = sum(counts[finding] for finding in RED_CELL_FINDINGS)
    giant = counts[Finding.GIANT_PLATELET]
    count = counts[Finding.PLATELET] + giant
    ratio = _estimate_per_1000(count, red_cells) if red_cells else None
    platelets = Platelets(count, ratio, None, PlateletLevel.UNKNOWN, giant, clumps=0)
    if ratio is None or red_cells < film.fewest_red_cells:
        return platelets
    enough_cells = red_cells >= film.red_cells_to_grade
    if rbc:
        estimate = Estimate(ratio.value * rbc, ratio.low * rbc, ratio.high * rbc)
        level = _classify_estimate(estimate, film.low_platelets, film.high_platelets, enough_cells)
        return replace(platelets, estimate=estimate, level=level)
    level = _classify_estimate(ratio, film.low_platelets_per_1000, film.high_platelets_per_1000, enough_cells)
    is_low_in_anaemia = (ratio.value if enough_cells else ratio.low) * ANAEMIC_RED_SHARE < film.low_platelets_per_1000
    if level is PlateletLevel.NORMAL and is_low_in_anaemia and (plt or 0) < film.low_platelets:
        return replace(platelets, needs_red_count=True)
    return replace(platelets, level=level)


def _apply_clumps(platelets: Platelets, clump_count: int, decided: ResolvedDecisions) -> Platelets:
    """Void the estimate if clumps were detected or graded, unless a person graded them as none."""
    grade = decided.grades.get(Finding.PLATELET_CLUMP)
    if grade is Grade.NONE or not (clump_count or grade):
        return platelets
    is_confirmed = bool(grade) or Finding.PLATELET_CLUMP in decided.findings.values()
    return replace(
        platelets,
        estimate=None,
        level=PlateletLevel.UNKNOWN,
        clumps=clump_count,
        has_graded_clumps=bool(grade),
        needs_red_count=False,
        is_low_unless_clumped=platelets.level is PlateletLevel.LOW and not is_confirmed,
    )


def _compare_with_analyser(platelets: Platelets, plt: float, film: FilmRules) -> PlateletComparison:
    """The result is UNKNOWN where the film neither confirms `plt`, in 10^9/L, nor clearly contradicts it."""
    value = platelets.reviewed_estimate
    if estimate := Estimate(value, value, value) if value else platelets.estimate:
        if estimate.low > plt * MAX_PLATELET_RATIO:
            return PlateletComparison.HIGHER
        if estimate.high < plt / MAX_PLATELET_RATIO:
            return PlateletComparison.LOWER
        is_close = plt / MAX_PLATELET_RATIO <= estimate.value <= plt * MAX_PLATELET_RATIO
        return PlateletComparison.AGREES if is_close else PlateletComparison.UNKNOWN
    analyser_level = _classify_value(plt, film.low_platelets, film.high_platelets)
    if platelets.level is analyser_level:
        return PlateletComparison.AGREES
    if platelets.level is PlateletLevel.LOW:
        return PlateletComparison.LOWER
    is_higher = platelets.level and analyser_level is PlateletLevel.LOW
    return PlateletComparison.HIGHER if is_higher else PlateletComparison.UNKNOWN


def estimate_platelets(
    counts: Counter[Finding],
    rbc: float | None,
    plt: float | None,
    film: FilmRules,
    decided: ResolvedDecisions,
) -> Platelets:
    """Estimate the platelets, apply a person's own level or estimate, and compare the result with `plt`."""
    platelets = _apply_clumps(_count_platelets(counts, rbc, plt, film), counts[Finding.PLATELET_CLUMP], decided)
    if text := decided.film.get(FilmField.PLATELET_ESTIMATE):
        level = _classify_value(float(text), film.low_platelets, film.high_platelets)
        platelets = replace(platelets, estimate=None, reviewed_estimate=float(text), level=level, is_overruled=True)
    elif text := decided.film.get(FilmField.PLATELET_LEVEL):
        estimate = platelets.estimate if text == platelets.level else None
        platelets = replace(platelets, estimate=estimate, level=PlateletLevel(text), is_overruled=True)
    if platelets.is_overruled:
        platelets = replace(platelets, needs_red_count=False, is_low_unless_clumped=False)
    if plt is None:
        return platelets
    return replace(platelets, analyser_count=plt, comparison=_compare_with_analyser(platelets, plt, film))
