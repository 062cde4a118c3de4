"""The differences between a patient's film and their previous one."""

from collections.abc import Iterator

from bloodfilm.domain.counts import DifferentialLine
from bloodfilm.domain.details import Details
from bloodfilm.domain.report import Report
from bloodfilm.domain.vocabulary import MATURE, format_label
from bloodfilm.white_cells.rules import DEFAULT_MIN_WHITE_COUNT

# By field of `Details`: its label, and the relative change from which it is listed.
_COUNT_CHANGES = {"wbc": ("WBC", 0.3), "hb": ("Hb", 0.1), "mcv": ("MCV", 0.05), "plt": ("Platelets", 0.3)}


def _describe_line_change(previous: DifferentialLine | None, current: DifferentialLine, can_exclude: bool) -> str:
    """A share has changed only if the two 95% intervals do not overlap.

    An abnormal type may also appear, or vanish if the current count `can_exclude` it.
    """
    label = format_label(current.cell_type)
    previous_count = previous.count if previous else 0
    if current.cell_type not in MATURE and bool(previous_count) != bool(current.count):
        if current.count:
            return f"{label}: new, {current.value_text}"
        return f"{label}: no longer seen" if can_exclude and not current.undecided_range else ""
    if previous is None or previous.low is None or previous.high is None or current.low is None:
        return ""
    if previous.high < current.low or (current.high or 0) < previous.low:
        return f"{label} {previous.value_text or 'none'} → {current.value_text or 'none'}"
    return ""


def _iter_differential_changes(previous: Report, current: Report) -> Iterator[str]:
    if previous.differential.white_cells and current.differential.white_cells:
        previous_lines = {line.cell_type: line for line in previous.differential.lines}
        lines = [line for line in current.differential.lines if line.unit and not line.part_of]
        count = current.differential
        can_exclude = count.white_cells >= DEFAULT_MIN_WHITE_COUNT and not count.cells_to_check
        for line in sorted(lines, key=lambda line: line.cell_type != "blast"):
            yield _describe_line_change(previous_lines.get(line.cell_type), line, can_exclude)


def _iter_finding_changes(previous: Report, current: Report) -> Iterator[str]:
    """Compare only what both films assessed."""
    if previous.red and current.red:
        texts = [report.parasites.parasitaemia_text or "none confirmed" for report in (previous.red, current.red)]
        if texts[0] != texts[1]:
            yield f"Parasitaemia {texts[0]} → {texts[1]}"
    previous_grades = previous.grades
    for entry in current.checklist:
        if entry.grade and previous_grades.get(entry.finding, entry.grade) != entry.grade:
            yield f"{entry.label} {previous_grades[entry.finding]} → {entry.grade}"


def _iter_count_changes(previous: Details, current: Details) -> Iterator[str]:
    for name, (label, min_change) in _COUNT_CHANGES.items():
        old, new = getattr(previous, name), getattr(current, name)
        if old is not None and new is not None and abs(new - old) > min_change * old:
            yield f"{label} {old:g} → {new:g}"


def list_changes(previous: Report, current: Report) -> list[str]:
    """Describe each difference in the differential, the findings and the analyser's counts, blasts first."""
    changes = (
        *_iter_differential_changes(previous, current),
        *_iter_finding_changes(previous, current),
        *_iter_count_changes(previous.details, current.details),
    )
    return [change for change in changes if change]
