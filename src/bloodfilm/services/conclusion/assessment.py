"""Applying a reviewer's film-level statements to a report: the checklist, the purpose and the flag reviews."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bloodfilm.domain.assessment import (
    ChecklistConfig,
    ChecklistEntry,
    FilmField,
    FlagDecision,
    FlagReview,
    Purpose,
)
from bloodfilm.domain.cells import Cells
from bloodfilm.domain.counts import Flag, FlagCode, FlagLevel
from bloodfilm.domain.edits import FieldChange, Topic
from bloodfilm.domain.findings import FINDINGS, Lineage, get_definition
from bloodfilm.domain.objects import parse_object_id
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.priority import Priority, get_flag_priority, sort_flags
from bloodfilm.domain.red_cell_report import Finding, Grade, PlateletComparison, RedReport
from bloodfilm.domain.report import Report
from bloodfilm.domain.vocabulary import DROPPED
from bloodfilm.red_cells.counts import assign_grade, estimate_percent, merge_grade_rules
from bloodfilm.red_cells.decisions import NO_GRADE
from bloodfilm.white_cells.rules import CountingConfig

MIN_NEUTROPHILS_TO_GRADE = 20
# Like the blast flag, these follow from decisions on single cells, and cannot be rejected as a whole.
_CELL_LEVEL_CODES = ("parasites_suspected", "parasites_confirmed")


def compute_basis(images: Iterable[ImageRecord], text: str = "") -> str:
    """Return a digest of what a statement was based on. A value with this basis lapses when it changes."""
    keys = sorted(image.key for image in images if image.key)
    return hashlib.sha256("\n".join([text, *keys]).encode()).hexdigest()[:16]


def attach_basis(value: str, basis: str) -> str:
    return f"{value} {basis}"


def drop_lapsed_search(decisions: Iterable[FieldChange], images: Sequence[ImageRecord]) -> list[FieldChange]:
    """Return `decisions` without a completed parasite search that covered other images."""
    return [
        change
        for change in decisions
        if (change.topic, change.target) != (Topic.FILM, FilmField.PARASITE_SEARCH)
        or change.value.endswith(compute_basis(images))
    ]


def _get_values(decisions: Iterable[FieldChange], topic: Topic) -> dict[str, str]:
    return {change.target: change.value for change in decisions if change.topic is topic and change.value}


def list_checklist(config: ChecklistConfig) -> list[ChecklistEntry]:
    """Return an ungraded entry for each built-in and custom finding, hidden or not, by lineage."""
    rows = [*(row for row in FINDINGS.values() if row.is_gradable), *config.custom]
    entries = [ChecklistEntry(row.name, row.label, row.lineage) for row in rows]
    return sorted(entries, key=lambda entry: list(Lineage).index(entry.lineage))


def _measure_vacuolation(entry: ChecklistEntry, cells: Cells, counting: CountingConfig) -> ChecklistEntry:
    """Grade the lower 95% limit of the share of neutrophils that have vacuoles."""
    values = cells.get("cytoplasm_vacuole")[cells["cell_type"] == "neutrophil"]
    count, total = int((values == "yes").sum()), int((values != "").sum())
    if total < MIN_NEUTROPHILS_TO_GRADE or (percent := estimate_percent(count, total)) is None:
        return entry
    grade = assign_grade(percent.low, merge_grade_rules(counting.grades)[entry.finding])
    return replace(entry, suggested=grade.value or NO_GRADE, count=count, assessed=total)


def _copy_red_measurement(entry: ChecklistEntry, red: RedReport) -> ChecklistEntry:
    if entry.finding == Finding.PLATELET_CLUMP and red.red_cells:
        clumps = red.platelets.clumps
        return replace(entry, suggested=Grade.FEW.value if clumps else NO_GRADE, count=clumps)
    for row in red.findings:
        if row.finding == entry.finding and row.percent:
            is_undetermined = red.has_too_few_cells(replace(row, grade=row.suggested, overruled=False))
            suggested = row.suggested.value or ("" if is_undetermined else NO_GRADE)
            return replace(entry, suggested=suggested, count=row.count, assessed=row.assessed)
    return entry


def _collect_evidence(decisions: Iterable[FieldChange], cells: Cells, image_keys: set[str]) -> dict[str, list[str]]:
    """Return the pinned ids by finding, except those of dropped cells and of images that the film no longer has."""
    evidence = defaultdict(list)
    for change in decisions:
        if change.topic is Topic.EVIDENCE and change.value:
            if parsed := parse_object_id(change.target):
                exists = parsed[0] in image_keys
            else:
                exists = bool(((cells["cell_id"] == change.target) & (cells["cell_type"] != DROPPED)).any())
            if exists:
                evidence[change.field].append(change.target)
    return evidence


def _iter_entries(
    red: RedReport | None,
    cells: Cells,
    decisions: Sequence[FieldChange],
    images: Sequence[ImageRecord],
    counting: CountingConfig,
) -> Iterator[ChecklistEntry]:
    grades = _get_values(decisions, Topic.GRADE)
    evidence = _collect_evidence(decisions, cells, {image.key for image in images})
    for entry in list_checklist(counting.checklist):
        name = entry.finding
        entry = replace(entry, reviewed=grades.get(name, ""), evidence=tuple(evidence.get(name, ())))
        if name in counting.checklist.hidden and not (entry.reviewed or entry.evidence):
            continue
        if name == "vacuolation":
            yield _measure_vacuolation(entry, cells.counted, counting)
        else:
            yield _copy_red_measurement(entry, red) if red else entry


def _iter_checklist_flags(report: Report) -> Iterator[Flag]:
    """Flag the findings that are graded outside the red-cell report, which has flags of its own."""
    for entry in report.other_findings:
        is_alert = get_definition(entry.finding).alert
        if entry.grade in (Grade.MODERATE, Grade.MANY) or (is_alert and entry.is_present):
            level = FlagLevel.ALERT if is_alert else FlagLevel.NOTE
            yield Flag(level, f"{entry.label}: {entry.grade}", f"graded_{entry.finding}")


def _iter_platelet_flags(report: Report, counting: CountingConfig) -> Iterator[Flag]:
    if report.red is None or (platelets := report.red.platelets).analyser_count is None:
        return
    if platelets.is_clumped and platelets.analyser_count < counting.film.low_platelets:
        text = f"Platelet clumps: the analyser's {platelets.analyser_count:g} may be falsely low"
        yield Flag(FlagLevel.ALERT, text, "platelets_falsely_low")
    elif platelets.comparison in (PlateletComparison.LOWER, PlateletComparison.HIGHER):
        yield Flag(FlagLevel.NOTE, f"Platelets look {platelets.comparison_text}", "platelets_differ")


def _review_flag(flag: Flag, stored_value: str, images: Sequence[ImageRecord], graded: set[str]) -> FlagReview:
    basis = compute_basis(images, flag.text)
    if stored_value == attach_basis(FlagDecision.REJECTED, basis):
        return FlagReview(flag, FlagDecision.REJECTED, basis)
    is_accepted = stored_value == FlagDecision.ACCEPTED or flag.code in graded
    return FlagReview(flag, FlagDecision.ACCEPTED if is_accepted else FlagDecision.UNDECIDED, basis)


def apply_assessment(
    report: Report,
    cells: Cells,
    decisions: Sequence[FieldChange],
    images: Sequence[ImageRecord],
    counting: CountingConfig,
) -> Report:
    """Return `report` with its checklist, purpose and flag reviews, and without the flags that were rejected.

    Args:
        report: The draft, with every other flag.
        cells: All detections of white cells, corrected.
        decisions: The specimen's active changes.
        images: The specimen's images.
        counting: The lab's grade rules and checklist.
    """
    report = replace(
        report,
        checklist=tuple(_iter_entries(report.red, cells, decisions, images, counting)),
        purpose=Purpose(_get_values(decisions, Topic.FILM).get(FilmField.PURPOSE, "")),
    )
    flags = sort_flags([*report.flags, *_iter_checklist_flags(report), *_iter_platelet_flags(report, counting)])
    stored_values = _get_values(decisions, Topic.FLAG)
    graded_codes = {f"graded_{entry.finding}" for entry in report.checklist if entry.reviewed}
    has_blast_cells = report.differential["blast"].count or report.differential.cells_to_check
    cell_level_codes = (*_CELL_LEVEL_CODES, FlagCode.BLASTS) if has_blast_cells else _CELL_LEVEL_CODES
    reviews = tuple(
        _review_flag(flag, stored_values.get(flag.code, ""), images, graded_codes)
        for flag in flags
        if get_flag_priority(flag) is Priority.URGENT and flag.code not in cell_level_codes
    )
    report = replace(report, flag_reviews=reviews)

    def exclude_rejected(raised_flags: Iterable[Flag]) -> list[Flag]:
        return [flag for flag in raised_flags if flag not in report.rejected_flags]

    red = report.red
    return replace(
        report,
        flags=exclude_rejected(flags),
        differential=replace(report.differential, flags=exclude_rejected(report.differential.flags)),
        red=red and replace(red, flags=tuple(exclude_rejected(red.flags)), not_assessed=report.not_assessed),
    )
