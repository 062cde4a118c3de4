"""A report as a list of coded results, which is the content of both FHIR and HL7."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from bloodfilm.domain.assessment import ChecklistEntry
from bloodfilm.domain.counts import (
    ABSOLUTE,
    PER_100,
    PERCENT,
    Differential,
    DifferentialLine,
    Flag,
    FlagCode,
    FlagLevel,
    ReferenceInterval,
)
from bloodfilm.domain.findings import get_definition
from bloodfilm.domain.red_cell_report import Estimate, FindingRow, PlateletLevel, Platelets, RedReport
from bloodfilm.domain.report import Report
from bloodfilm.domain.vocabulary import format_label

PANEL_LOINC = "69738-3"
PANEL_NAME = "Blood film report"
PLATELET_ESTIMATE_LOINC = "49497-1"
_ABNORMAL = "A"
_REVIEWER_NOTE = "Set by the reviewer"
_PLATELET_INTERPRETATIONS = {PlateletLevel.LOW: "L", PlateletLevel.NORMAL: "N", PlateletLevel.HIGH: "H"}


class ResultUnit(Enum):
    """A unit's display text and its UCUM code."""

    PERCENT = ("%", "%")
    PER_100_WHITE = ("per 100 white cells", "/100{WBCs}")
    PER_1000_RED = ("per 1,000 red cells", "/1000{RBCs}")
    BILLIONS_PER_LITRE = ("10^9/L", "10*9/L")
    CELLS = ("cells", "{cells}")

    def __init__(self, text: str, ucum: str) -> None:
        self.text = text
        self.ucum = ucum


_SHARE_UNITS = {PERCENT: ResultUnit.PERCENT, PER_100: ResultUnit.PER_100_WHITE}


@dataclass(frozen=True)
class Quantity:
    value: float
    unit: ResultUnit


@dataclass(frozen=True)
class CodedValue:
    code: str  # in the local coding system


@dataclass(frozen=True)
class CodedResult:
    code: str  # local, and unique within the report
    name: str
    value: Quantity | CodedValue | str
    loinc: str = ""
    interval: ReferenceInterval | None = None  # in the value's unit
    interpretation: str = ""  # an HL7 interpretation code
    note: str = ""


def list_results(report: Report) -> list[CodedResult]:
    """List the differential, red cells, platelets, parasites, flags and comment, in that order."""
    results = list(_iter_differential_results(get_reportable_differential(report)))
    if report.red:
        results += _iter_red_results(report.red)
    results += map(_build_checklist_result, report.other_findings)
    if report.not_assessed:
        results.append(CodedResult("not-assessed", "Not assessed", ", ".join(report.not_assessed)))
    results += _iter_flag_results(report.flags)
    results += (
        CodedResult(f"rejected-flag-{flag.code}", "Flag rejected by the reviewer", flag.text)
        for flag in report.rejected_flags
    )
    if report.purpose:
        results.append(CodedResult("purpose", "Not for patient care", CodedValue(report.purpose.value)))
    if report.comment.strip():
        results.append(CodedResult("comment", "Comment", report.comment.strip()))
    return results


def get_reportable_differential(report: Report) -> Differential:
    """Return the differential, without absolute counts if the white count's unit is unknown."""
    count = report.differential
    if not report.details.wbc_without_unit and all(flag.code != FlagCode.WHITE_COUNT_UNIT for flag in count.flags):
        return count
    lines = [replace(line, absolute=None, absolute_low=None, absolute_high=None) for line in count.lines]
    return replace(count, wbc=None, lines=lines)


def round_value(value: float, cell_count: int) -> float:
    """Round to two decimals, or to two significant digits where that would give 0 for `cell_count` > 0.

    Example:
        >>> round_value(12.345678, 3), round_value(0.004, 1), round_value(0.004, 0)
        (12.35, 0.004, 0.0)
    """
    return round(value, 2) or (float(f"{value:.2g}") if cell_count else 0.0)


def _format_limits(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return ""
    decimals = 4 if 0 < high < 0.1 else 2
    return f"95% limits {low:.{decimals}f} to {high:.{decimals}f}"


def _build_cell_count(code: str, name: str, cell_count: int, note: str = "") -> CodedResult:
    return CodedResult(code, name, Quantity(cell_count, ResultUnit.CELLS), note=note)


def _iter_differential_results(count: Differential) -> Iterator[CodedResult]:
    yield from (_build_share(line, count) for line in count.lines if line.value is not None)
    if count.wbc:
        yield from (_build_absolute_count(line) for line in count.lines if line.absolute is not None)
        wbc = Quantity(round_value(count.wbc, 1), ResultUnit.BILLIONS_PER_LITRE)
        yield CodedResult("white-count", "White count behind the absolute counts", wbc)
    yield _build_cell_count("white-cells", "White cells counted", count.white_cells)
    for line in count.lines:
        if not line.unit or (line.value is None and line.count):
            yield _build_cell_count(
                f"cells-{line.cell_type}", f"{format_label(line.cell_type)}, cells seen", line.count
            )
    alert = CodedValue("raised" if count.blast_alert else "not_raised")
    yield CodedResult("blast-alert", "Blast alert", alert, interpretation=_ABNORMAL if count.blast_alert else "")
    yield _build_cell_count("to-check", "Possible blasts still to check", count.cells_to_check)


def _build_share(line: DifferentialLine, count: Differential) -> CodedResult:
    has_interval = line.reference is not None and line.reference.unit != ABSOLUTE
    unidentified = f" and {line.doubtful:.1f} of the unidentified" if line.doubtful >= 0.05 else ""
    return CodedResult(
        code=f"share-{line.cell_type}",
        name=format_label(line.cell_type),
        value=Quantity(round_value(line.value or 0.0, line.count), _SHARE_UNITS[line.unit]),
        loinc=get_definition(line.cell_type).loinc.share,
        interval=line.reference if has_interval else None,
        interpretation=str(line.interpretation or "") if has_interval else "",
        note=f"{line.count} cells{unidentified}, in a count of {count.white_cells}; "
        + _format_limits(line.low, line.high),
    )


def _build_absolute_count(line: DifferentialLine) -> CodedResult:
    has_interval = line.reference is not None and line.reference.unit == ABSOLUTE
    return CodedResult(
        code=f"absolute-{line.cell_type}",
        name=f"{format_label(line.cell_type)}, absolute",
        value=Quantity(round_value(line.absolute or 0.0, line.count), ResultUnit.BILLIONS_PER_LITRE),
        loinc=get_definition(line.cell_type).loinc.absolute,
        interval=line.reference if has_interval else None,
        interpretation=str(line.interpretation or "") if has_interval else "",
        note=_format_limits(line.absolute_low, line.absolute_high),
    )


def _build_estimate(code: str, name: str, estimate: Estimate, unit: ResultUnit, basis: str = "") -> CodedResult:
    note = "; ".join(filter(None, (basis, _format_limits(estimate.low, estimate.high))))
    return CodedResult(code, name, Quantity(round_value(estimate.value, 1), unit), note=note)


def _iter_red_results(red: RedReport) -> Iterator[CodedResult]:
    yield _build_cell_count("red-cells", "Red cells assessed", red.assessed, red.red_cell_text)
    for row in red.findings:
        yield from _iter_finding_results(row, red.has_too_few_cells(row))
    yield from _iter_platelet_results(red.platelets)
    parasites = red.parasites
    yield CodedResult("parasites", "Parasites", red.parasite_text, interpretation=_ABNORMAL * bool(parasites.suspected))
    if parasites.reviewed_percent is not None:
        value = Quantity(parasites.reviewed_percent, ResultUnit.PERCENT)
        yield CodedResult("parasitaemia", "Parasitaemia", value, note=_REVIEWER_NOTE)
    elif percent := parasites.parasitaemia_percent:
        basis = f"{'At least ' * parasites.is_lower_bound}{parasites.confirmed} of {parasites.examined}"
        yield _build_estimate("parasitaemia", "Parasitaemia", percent, ResultUnit.PERCENT, basis)
    if parasites.species:
        yield CodedResult("parasite-species", "Parasite species", parasites.species_text, interpretation=_ABNORMAL)
    if parasites.stages:
        yield CodedResult("parasite-stages", "Parasite stages", parasites.stages_text)


def _build_checklist_result(entry: ChecklistEntry) -> CodedResult:
    return CodedResult(
        code=f"grade-{entry.finding}",
        name=entry.label,
        value=CodedValue(entry.grade if entry.is_present else "below_grade"),
        loinc=get_definition(entry.finding).loinc.grade,
        interpretation=_ABNORMAL * entry.is_present,
        note="Graded by the reviewer" if entry.reviewed else f"{entry.count} of {entry.assessed}",
    )


def _iter_finding_results(row: FindingRow, has_too_few_cells: bool) -> Iterator[CodedResult]:
    """An ungraded row with too few cells is `too_few_cells`, never `below_grade`."""
    if not (row.percent or row.grade or row.overruled):
        return
    grade = row.grade.value or ("too_few_cells" if has_too_few_cells else "below_grade")
    yield CodedResult(
        code=f"grade-{row.finding}",
        name=row.finding.label,
        value=CodedValue(grade),
        loinc=get_definition(row.finding).loinc.grade,
        interpretation=_ABNORMAL if row.grade else "",
        note="Graded by the reviewer" if row.overruled else "",
    )
    if row.percent:
        name = f"{row.finding.label}, share"
        yield _build_estimate(
            f"red-{row.finding}", name, row.percent, ResultUnit.PERCENT, f"{row.count} of {row.assessed}"
        )


def _iter_platelet_results(platelets: Platelets) -> Iterator[CodedResult]:
    if ratio := platelets.per_1000_red:
        basis = f"{platelets.count} platelets"
        yield _build_estimate("platelet-ratio", "Platelets on the film", ratio, ResultUnit.PER_1000_RED, basis)
    interpretation = _PLATELET_INTERPRETATIONS.get(platelets.level, "")
    if estimate := platelets.estimate:
        result = _build_estimate("platelet-estimate", "Platelet estimate", estimate, ResultUnit.BILLIONS_PER_LITRE)
        yield replace(result, loinc=PLATELET_ESTIMATE_LOINC, interpretation=interpretation)
    elif platelets.reviewed_estimate:
        value = Quantity(platelets.reviewed_estimate, ResultUnit.BILLIONS_PER_LITRE)
        yield CodedResult(
            "platelet-estimate",
            "Platelet estimate",
            value,
            PLATELET_ESTIMATE_LOINC,
            None,
            interpretation,
            _REVIEWER_NOTE,
        )
    reason = "needs_red_count" if platelets.needs_red_count else "too_few_cells"
    level = platelets.level.value or ("clumped" if platelets.is_clumped else reason)
    note = "; ".join(filter(None, (_REVIEWER_NOTE * platelets.is_overruled, platelets.comparison_text)))
    yield CodedResult("platelet-level", "Platelet level", CodedValue(level), interpretation=interpretation, note=note)


def _iter_flag_results(flags: list[Flag]) -> Iterator[CodedResult]:
    flags_by_code = defaultdict(list)
    for flag in flags:
        flags_by_code[flag.code or "other"].append(flag)
    for code, group in flags_by_code.items():
        text = "\n".join(flag.text for flag in group)
        yield CodedResult(
            f"flag-{code}", "Flag", text, interpretation=_ABNORMAL * (group[0].level is not FlagLevel.NOTE)
        )
