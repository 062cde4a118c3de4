"""Evaluation of a count against a lab's rules: flags, reference intervals and interpretations."""

from collections.abc import Sequence
from dataclasses import dataclass

from bloodfilm.domain.counts import ABSOLUTE, PER_100, Flag, FlagCode, FlagLevel, Interpretation, ReferenceInterval
from bloodfilm.domain.details import Details
from bloodfilm.domain.vocabulary import PARENTS, WHITE
from bloodfilm.white_cells.blasts import BlastDecision
from bloodfilm.white_cells.counts import Rate, Tally
from bloodfilm.white_cells.rules import ADULT_YEARS, DEFAULT_MIN_WHITE_COUNT, FlagRule


@dataclass(frozen=True)
class RuleResult:
    """The result of one rule on a count."""

    rule: FlagRule
    count: int
    rate: Rate | None  # in the rule's unit; None without white cells
    interpretation: Interpretation
    is_rate_reportable: bool = True  # False for an absolute count from too few cells

    @property
    def is_violated(self) -> bool:
        return self.interpretation in (Interpretation.LOW, Interpretation.HIGH)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def list_blast_flags(blasts: BlastDecision) -> list[Flag]:
    if not blasts.apl_count:
        return _list_alert_flags(blasts)
    text = f"Possible APL: {format_count(blasts.apl_count, 'abnormal promyelocyte')}. Tell a haematologist now"
    return [Flag(FlagLevel.BLAST, text, FlagCode.POSSIBLE_APL), *_list_alert_flags(blasts)]


def _list_alert_flags(blasts: BlastDecision) -> list[Flag]:
    to_check = f"{format_count(blasts.undecided_count, 'cell')} to check"
    if blasts.confirmed_count:
        text = format_count(blasts.confirmed_count, "blast") + (f", and {to_check}" if blasts.undecided_count else "")
        return [Flag(FlagLevel.BLAST, text, FlagCode.BLASTS)]
    if blasts.alert:
        return [Flag(FlagLevel.BLAST, f"Blasts suspected: {to_check}", FlagCode.BLASTS)]
    if blasts.undecided_count:
        return [Flag(FlagLevel.NOTE, f"{to_check} before blasts can be ruled out", FlagCode.CELLS_TO_CHECK)]
    return []


def evaluate_rules(
    tally: Tally, rules: Sequence[FlagRule], wbc: float | None, age_years: float | None
) -> list[RuleResult]:
    """Evaluate each rule that applies to this patient. `wbc` is corrected, and in 10^9/L."""
    applicable_rules = [
        rule for rule in rules if rule.enabled and rule.applies_at_age(age_years) and (wbc or not rule.absolute)
    ]
    absolute = {(rule.count, side) for rule in applicable_rules if rule.absolute for side in _list_sides(rule)}

    def is_superseded(rule: FlagRule) -> bool:
        is_note_on_a_share = rule.level is FlagLevel.NOTE and rule.is_interval and not rule.absolute
        return is_note_on_a_share and all((rule.count, side) in absolute for side in _list_sides(rule))

    return [_evaluate_rule(tally, rule, wbc or 0.0) for rule in applicable_rules if not is_superseded(rule)]


def _list_sides(rule: FlagRule) -> list[Interpretation]:
    ends = {Interpretation.LOW: rule.below, Interpretation.HIGH: rule.above}
    return [side for side, end in ends.items() if end is not None]


def _evaluate_rule(tally: Tally, rule: FlagRule, wbc: float) -> RuleResult:
    count = tally.count(rule.count)
    rate = tally.compute_rate(rule.count).scale(wbc / 100 if rule.absolute else 1) if tally.white else None
    min_white_count = (
        rule.least_white if rule.least_white is not None else 0 if rule.is_presence else DEFAULT_MIN_WHITE_COUNT
    )
    min_unsure_count = max(tally.config.min_unsure_count, tally.config.min_unsure_share * tally.white)
    is_unconfirmed = rule.is_presence and 0 < count < min_unsure_count and not tally.count_confident(rule.count)
    if rule.absolute and rule.below is not None and wbc < rule.below:  # whatever the share
        interpretation = Interpretation.LOW
    elif tally.white < min_white_count or is_unconfirmed:
        interpretation = Interpretation.INDETERMINATE
    elif rule.is_presence or rate is None:
        interpretation = Interpretation.HIGH if count and rule.above is not None else Interpretation.NORMAL
    else:
        interpretation = _compare_range(rule, rate.low, rate.high)
    is_rate_reportable = not rule.absolute or tally.supports_absolute_counts
    return RuleResult(rule, count, rate, interpretation, is_rate_reportable)


def _compare_range(rule: FlagRule, low: float, high: float) -> Interpretation:
    """Compare the range from `low` to `high` with the limits of `rule`."""
    floor = rule.below or 0.0
    ceiling = float("inf") if rule.above is None else rule.above
    if high < floor:
        return Interpretation.LOW
    if low > ceiling:
        return Interpretation.HIGH
    return Interpretation.NORMAL if floor <= low and high <= ceiling else Interpretation.INDETERMINATE


def get_reference_interval(
    results: Sequence[RuleResult], name: str, unit: str
) -> tuple[ReferenceInterval | None, Interpretation | None]:
    """Return the interval that the rules on `name` alone leave unflagged, and the count's interpretation."""
    matching = [result for result in results if result.rule.count == (name,)]
    matching = [result for result in matching if result.rule.absolute] or matching
    if not any(result.rate for result in matching):
        return None, None
    rules = [result.rule for result in matching]
    critical_only = all(rule.is_interval and rule.level is FlagLevel.ALERT and rule.above is None for rule in rules)
    if critical_only and not any(
        result.is_violated for result in matching
    ):  # passing a critical limit does not imply normal
        return None, None
    low = max((rule.below for rule in rules if rule.below is not None), default=None)
    high = min((rule.above for rule in rules if rule.above is not None), default=None)
    interpretations = {result.interpretation for result in matching}
    order = (Interpretation.LOW, Interpretation.HIGH, Interpretation.INDETERMINATE, Interpretation.NORMAL)
    return ReferenceInterval(low, high, ABSOLUTE if rules[0].absolute else unit), next(
        side for side in order if side in interpretations
    )


def list_rule_flags(results: Sequence[RuleResult]) -> list[Flag]:
    """Return a flag per violated rule, and a note per alert that the count is too uncertain to decide."""
    flags = [_build_violation_flag(result) for result in results if result.is_violated]
    return flags + [_build_undecided_flag(result) for result in results if _is_undecided(result)]


def _format_amount(rule: FlagRule, value: float) -> str:
    """Format `value` in the unit of the limits of `rule`."""
    if rule.absolute:
        return f"{value:.2f} × 10⁹/L"
    return (
        f"{value:.1f}%" if {PARENTS.get(name, name) for name in rule.count} <= set(WHITE) else f"{value:.1f} {PER_100}"
    )


def _build_violation_flag(result: RuleResult) -> Flag:
    rule, rate = result.rule, result.rate
    high = result.interpretation is Interpretation.HIGH
    if rule.is_presence:
        figures = format_count(result.count, "cell")
    elif rate is None:
        figures = str(result.count) if high else f"the white count is below {rule.below:g} × 10⁹/L"
    elif not result.is_rate_reportable:
        figures = f"above {rule.above:g} × 10⁹/L" if high else f"below {rule.below:g} × 10⁹/L"
    else:
        figures = _format_amount(rule, rate.value) + (f", above {rule.above:g}" if high else f", below {rule.below:g}")
    return Flag(rule.level, f"{rule.text}: {figures}", rule.get_flag_code(high))


def _is_undecided(result: RuleResult) -> bool:
    rule, rate = result.rule, result.rate
    if result.interpretation is not Interpretation.INDETERMINATE:
        return False
    if rule.is_presence:
        return result.count > 0
    if rate is None or rule.level is not FlagLevel.ALERT:
        return False
    side = _compare_range(rule, rate.value, rate.value)
    return side is Interpretation.LOW or (side is Interpretation.HIGH and result.count > 0)


def _build_undecided_flag(result: RuleResult) -> Flag:
    rule, rate = result.rule, result.rate
    if rule.is_presence or rate is None:
        return Flag(FlagLevel.NOTE, f"{rule.text}: {result.count} to confirm", FlagCode.UNDECIDED)
    prefix = f"{_format_amount(rule, rate.value)}, but too" if result.is_rate_reportable else "Too"
    text = f"{rule.text}? {prefix} few identified cells to be sure"
    return Flag(FlagLevel.NOTE, text, FlagCode.UNDECIDED)


def list_limitation_notes(tally: Tally, rules: Sequence[FlagRule], details: Details) -> list[Flag]:
    """Return notes on why rules could not be evaluated."""
    age_years = details.age_years
    notes = []
    if tally.white < DEFAULT_MIN_WHITE_COUNT:
        text = f"Only {format_count(tally.white, 'white cell')} counted" if tally.white else "No white cells counted"
        notes.append(Flag(FlagLevel.NOTE, text, FlagCode.FEW_CELLS))
    is_child = age_years is not None and age_years < ADULT_YEARS
    if is_child and any(rule.applies_at_age(ADULT_YEARS) and not rule.applies_at_age(age_years) for rule in rules):
        notes.append(Flag(FlagLevel.NOTE, "A child's film: adult reference intervals were not applied", FlagCode.CHILD))
    if details.wbc_without_unit is not None and details.wbc is None:
        text = "The white count has no known unit, so no absolute counts are given"
        notes.append(Flag(FlagLevel.NOTE, text, FlagCode.WHITE_COUNT_UNIT))
    return notes
