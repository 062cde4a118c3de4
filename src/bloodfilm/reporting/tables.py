"""The CSV files of an output directory, joined from per-specimen fragments."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from bloodfilm.domain.cells import COLUMNS
from bloodfilm.domain.conclusion import Conclusion, Summary
from bloodfilm.domain.counts import PERCENT, Differential
from bloodfilm.domain.objects import Objects
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.red_cell_report import Finding, RedReport
from bloodfilm.domain.report import Report
from bloodfilm.io.tables.reader import FORMULA_PREFIXES
from bloodfilm.reporting.results import get_reportable_differential, round_value

OBJECT_COLUMNS = (
    *("specimen", "image", "x", "y", "width", "height", "kind", "finding", "confidence", "parasite_probability"),
    *("parasite", "retyped", "object_id", "diameter_um", "area_um2", "length_um", "width_um", "solidity"),
)
FINDING_COLUMNS = (
    *("specimen", "finding", "count", "assessed", "percent", "lower_95", "upper_95", "grade", "overruled"),
    "evidence",
)
SUMMARY_COLUMNS = ("red_cells", "platelets_per_1000_red", "suspected_parasites")


def iter_object_rows(specimen: str, objects: Objects, image_names: Mapping[str, str]) -> Iterator[tuple]:
    """Yield OBJECT_COLUMNS for each counted red cell and platelet. `image_names` is keyed by image key."""
    for record in objects.records(np.flatnonzero(objects.counted & ~objects.has_finding(Finding.ARTEFACT))):
        finding = Finding.NORMAL if record.finding is Finding.PLATELET else record.finding
        location = (image_names[record.image], record.x, record.y, record.width, record.height)
        classification = (str(record.kind), finding.value, record.confidence, record.parasite_probability)
        sizes = (record.diameter_um, record.area_um2, record.length_um, record.width_um, record.solidity)
        yield specimen, *location, *classification, record.parasite.value, record.retyped, record.object_id, *sizes


def iter_finding_rows(specimen: str, report: Report) -> Iterator[tuple]:
    """Yield FINDING_COLUMNS for each finding that was measured or graded."""
    evidence = {entry.finding: " ".join(entry.evidence) for entry in report.checklist}
    for row in report.red.findings if report.red else ():
        share = row.percent
        percents: list[float | None] = [None] * 3
        if share:
            percents = [round_value(share.value, row.count), round(share.low, 2), round(share.high, 2)]
        yield (
            specimen,
            row.finding.value,
            row.count,
            row.assessed,
            *percents,
            row.grade.value,
            row.overruled,
            evidence.get(row.finding),
        )
    for entry in report.other_findings:
        counts = (entry.count, entry.assessed) if entry.assessed else (None, None)
        percent = round(100 * (entry.count or 0) / entry.assessed, 2) if entry.assessed else None
        grade = entry.grade if entry.is_present else ""
        yield (
            specimen,
            entry.finding,
            *counts,
            percent,
            None,
            None,
            grade,
            bool(entry.reviewed),
            evidence[entry.finding],
        )


def get_summary_values(report: RedReport | None) -> tuple[int | None, float | None, int | None]:
    """Return SUMMARY_COLUMNS; None, never 0, if no red cell was examined."""
    if report is None:
        return None, None, None
    ratio = report.platelets.per_1000_red
    suspected = report.parasites.suspected if report.red_cells else None
    return report.red_cells, round(ratio.value, 1) if ratio else None, suspected


CELLS = "cells.csv"
IMAGES = "images.csv"
DIFFERENTIAL = "differential.csv"
FINDINGS = "findings.csv"
SUMMARY = "summary.csv"
_IMAGE_COLUMNS = (
    *("specimen", "image", "error", "note", "um_per_px", "scale_source", "red_cells", "platelets"),
    *("width", "height", "kind", "bounds_x", "bounds_y", "model", "hints"),
)
_DIFFERENTIAL_COLUMNS = (
    *("specimen", "cell_type", "count", "white_cells", "percent", "per_100_white_cells", "lower_95", "upper_95"),
    *("absolute", "part_of", "doubtful"),
)
_DETAILS = ("patient_id", "patient_name", "accession", "collected", "birth_date", "sex", "wbc", "wbc_corrected", "rbc")
_REQUEST_DETAILS = ("hb", "mcv", "plt", "clinical_details", "requester", "ward")
_HEADERS = {
    CELLS: COLUMNS,
    IMAGES: _IMAGE_COLUMNS,
    DIFFERENTIAL: _DIFFERENTIAL_COLUMNS,
    FINDINGS: FINDING_COLUMNS,
}
JOINED_TABLES = tuple(_HEADERS)
TABLE_NAMES = (*JOINED_TABLES, SUMMARY)


def _format_field(value: object) -> object:
    if isinstance(value, str):
        # The apostrophe prevents formula injection in a spreadsheet.
        return "'" + value if value.lstrip(" '").startswith(FORMULA_PREFIXES) else value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return "" if value != value else f"{value:.10g}"
    return value


def _encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode rows of formatted fields."""
    text = io.StringIO(newline="")
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _format_and_encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    return _encode_rows(map(_format_field, row) for row in rows)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a UTF-8 table, escaping text that a spreadsheet would evaluate."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_field, header))
        writer.writerows(map(_format_field, row) for row in rows)


def _format_column(column: np.ndarray) -> Iterable[object]:
    values = column.tolist()
    if column.dtype == float:
        return [f"{value:.10g}" if value == value else "" for value in values]
    return map({value: _format_field(value) for value in set(values)}.__getitem__, values)


def write_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Like `write_csv`, but faster for a large table, as each distinct text is formatted once."""
    path.write_bytes(_encode_columns(columns))


def _encode_columns(columns: Mapping[str, np.ndarray]) -> bytes:
    return _format_and_encode_rows([columns]) + _encode_rows(zip(*map(_format_column, columns.values()), strict=True))


def _build_image_row(image: ImageRecord) -> list[object]:
    return [*(getattr(image, name) for name in _IMAGE_COLUMNS[:-1]), "; ".join(hint.label for hint in image.hints)]


def _round_optional(value: float | None, cell_count: int = 0) -> float | None:
    return None if value is None else round_value(value, cell_count)


def _iter_differential_rows(count: Differential) -> Iterator[tuple]:
    for line in count.lines:
        percent = line.value if line.unit == PERCENT else None
        per_100 = None if line.unit == PERCENT else line.value
        figures = (
            _round_optional(percent, line.count),
            _round_optional(per_100, line.count),
            _round_optional(line.low),
            _round_optional(line.high),
        )
        yield (
            count.specimen,
            line.cell_type,
            line.count,
            count.white_cells,
            *figures,
            _round_optional(line.absolute, line.count),
            line.part_of,
            _round_optional(line.doubtful),
        )


def build_fragments(conclusion: Conclusion) -> dict[str, bytes]:
    """Return one specimen's rows of each joined table, with a header, by table name."""
    report = conclusion.report
    findings = iter_finding_rows(conclusion.specimen.name, report)
    return {
        CELLS: _encode_columns(conclusion.cells.columns),
        IMAGES: _format_and_encode_rows([_IMAGE_COLUMNS, *map(_build_image_row, conclusion.images)]),
        DIFFERENTIAL: _format_and_encode_rows(
            [_DIFFERENTIAL_COLUMNS, *_iter_differential_rows(get_reportable_differential(report))]
        ),
        FINDINGS: _format_and_encode_rows([FINDING_COLUMNS, *findings]),
    }


def _parse_rows(lines: bytes) -> csv.DictReader:
    return csv.DictReader(io.StringIO(lines.decode(), newline=""))


def join_fragments(path: Path, parts: Sequence[bytes]) -> None:
    """Write the table `path.name` from its fragments. A custom model's attributes add columns."""
    headers = {part[: part.index(b"\r\n") + 2] for part in parts}
    names = _HEADERS[path.name]
    columns = [
        *names,
        *sorted({name for header in headers for name in _parse_rows(header).fieldnames or ()} - set(names)),
    ]
    header = _encode_rows([columns])
    with path.open("wb") as file:
        file.write(header)
        for part in parts:
            if part.startswith(header):
                file.write(memoryview(part)[len(header) :])
            else:
                file.write(_encode_rows(map(row.get, columns) for row in _parse_rows(part)))


def append_unreached(path: Path, errors: Mapping[str, str]) -> None:
    """Append to images.csv the unreachable input paths, which belong to no specimen."""
    with path.open("ab") as file:
        file.write(
            _format_and_encode_rows(
                _build_image_row(ImageRecord(image=name, error=error)) for name, error in errors.items()
            )
        )


def _build_summary_row(summary: Summary, types: Iterable[str]) -> list[object]:
    report = summary.report
    count = report.differential
    values = {line.cell_type: _round_optional(line.value, line.count) for line in count.lines}
    return [
        *(summary.name, report.images, count.white_cells, count.unidentified, count.possible_blasts),
        *map(values.get, types),
        *("; ".join(flag.text for flag in report.flags), summary.signed_by, summary.signed_at),
        *(summary.status, count.blast_alert, count.cells_to_check, report.duplicates),
        *get_summary_values(report.red),
        *(getattr(report.details, name) for name in _DETAILS),
        summary.id,
        *(getattr(report.details, name) for name in _REQUEST_DETAILS),
        report.priority,
        ";".join(dict.fromkeys(flag.code for flag in report.flags if flag.code)),
        report.priority_reason,
    ]


def write_summary(path: Path, summaries: Sequence[Summary]) -> None:
    lines = [line for summary in summaries for line in summary.report.differential.lines if line.unit]
    shares = {line.cell_type: line.cell_type + ("_percent" if line.unit == PERCENT else "_per_100") for line in lines}
    header = [
        *("specimen", "images", "white_cells", "unidentified", "possible_blasts"),
        *shares.values(),
        *("flags", "signed_by", "signed_at"),
        *("status", "blast_alert", "cells_to_check", "duplicates"),
        *SUMMARY_COLUMNS,
        *_DETAILS,
        "specimen_id",
        *_REQUEST_DETAILS,
        *("priority", "flag_codes", "priority_reason"),
    ]
    write_csv(path, header, (_build_summary_row(summary, shares) for summary in summaries))
