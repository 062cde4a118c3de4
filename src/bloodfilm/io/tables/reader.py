"""Sheets as labs save them: CSV with any usual separator, and Excel workbooks."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from bloodfilm.domain.errors import BloodfilmError

MAX_MEGABYTES = 200  # of text, and of a workbook once unpacked
MAX_ROWS = 2_000_000
MAX_SPECIMEN_ROWS = 100_000  # of a sheet that has a row per specimen
MAX_COLUMNS = 1000
MAX_MEAN_COLUMNS = 50  # a sheet with more columns has a proportionally lower row limit
MAX_HEADER_ROW = 30
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SEPARATORS = ",;\t|"
_MISSING = frozenset({"", "na", "n/a", "#n/a", "n.a.", "nan", "null", "?", "-", "--", "–", "—"})

ColumnNames = Callable[[list[str]], list[str]]
_Line = tuple[int, list[str]]  # a row's number and its fields


@dataclass(frozen=True)
class TableRow:
    number: int  # the line of a CSV on which it starts, or the row of a worksheet
    fields: dict[str, str]  # every named column, trimmed


@dataclass(frozen=True)
class Table:
    path: Path
    headings: dict[str, str]  # each column's heading as typed, by its standard name
    rows: list[TableRow]

    @contextmanager
    def annotate_errors(self, row: TableRow) -> Generator[None]:
        """Prefix the message of any value error with the file and the row number."""
        try:
            yield
        except (ValueError, OSError, BloodfilmError) as error:
            raise BloodfilmError(f"{self.path}, row {row.number}: {error}") from error


@dataclass(frozen=True)
class _TableSchema:
    required: tuple[str, ...]
    column_names: ColumnNames
    max_rows: int


def read_table(
    path: Path, required: str | tuple[str, ...], column_names: ColumnNames, max_rows: int = MAX_ROWS
) -> Table:
    """Read the rows under a sheet's header, leaving out titles, empty rows and repeats of the header.

    Args:
        path: A UTF-8 CSV file or an xlsx workbook.
        required: The standard name of a column that marks the header, or several of which any one does.
        column_names: Gives the standard names for a row of headings.
        max_rows: A sheet with more is refused. Empty rows do not count.

    Returns:
        Every field as text. A workbook's dates are in ISO form.

    Example:
        read_table(Path("counts.xlsx"), "specimen", lambda row: [name.lower() for name in row])
    """
    required = (required,) if isinstance(required, str) else required
    try:
        _check_size(path, path.stat().st_size)
        read = _read_workbook if _is_zip(path) else _read_csv
        table = read(path, _TableSchema(required, column_names, max_rows))
    except OSError as error:
        raise BloodfilmError(f"{path} cannot be read: {error.strerror or error}") from error
    if table is None:
        raise BloodfilmError(
            f"{path} has no header with a `{'` or `'.join(required)}` column and another column "
            f"in its first {MAX_HEADER_ROW} rows"
        )
    return table


def is_missing(text: str) -> bool:
    """Return whether `text` is blank or a placeholder such as `n/a` or `-`."""
    return text.strip().casefold() in _MISSING


def apply_synonyms(names: list[str], synonyms: Mapping[str, Sequence[str]]) -> list[str]:
    """Return `names`, with the first synonym of each absent standard name replaced by that name."""
    names = list(names)
    for standard, others in synonyms.items():
        if standard not in names and (synonym := next((other for other in others if other in names), None)):
            names = [standard if name == synonym else name for name in names]
    return names


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MEGABYTES << 20:
        raise BloodfilmError(f"{path} is over the limit of {MAX_MEGABYTES} MB")


def _count_headings(fields: list[str], schema: _TableSchema) -> int:
    """Return the number of headings, or 0 if `fields` is no header. A title row with a required word has fewer."""
    width = sum(bool(field.strip()) for field in fields)
    return width if 1 < width <= MAX_COLUMNS and {*schema.required} & {*schema.column_names(fields)} else 0


def _read_csv(path: Path, schema: _TableSchema) -> Table | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BloodfilmError(f'{path} is not UTF-8 text; save it as "CSV UTF-8" or as .xlsx') from error
    lines = text.split("\n", MAX_HEADER_ROW)

    def count_headings_at(start: int, separator: str) -> int:
        prefix = io.StringIO("\n".join(line[:10_000] for line in lines[start : start + 10]))
        fields = next(csv.reader(prefix, delimiter=separator, skipinitialspace=True), [])
        return _count_headings(fields, schema)

    choices = [(start, separator) for start in range(len(lines[:MAX_HEADER_ROW])) for separator in _SEPARATORS]
    start, separator = max(choices, key=lambda choice: count_headings_at(*choice))
    if not count_headings_at(start, separator):
        return None
    return _build_table(path, _iterate_csv_lines(path, "\n".join(lines[start:]), separator, start), schema)


def _iterate_csv_lines(path: Path, text: str, separator: str, line_offset: int) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    number = line_offset + 1
    width = 0
    try:
        for fields in reader:
            width = width or len(fields)
            if any(field.strip() for field in fields[width:]):
                raise BloodfilmError(
                    f"{path}, row {number}: it has {len(fields)} fields under {width} columns; "
                    f"quote any that holds {separator!r}"
                )
            if any(_contains_row(field, separator, width) for field in fields if "\n" in field):
                raise csv.Error
            yield number, fields
            number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise BloodfilmError(
            f'{path}, row {number}: a quotation mark (") is not closed at the end of its field'
        ) from error


def _contains_row(field: str, separator: str, width: int) -> bool:
    """Detect rows absorbed between two unbalanced quotes. Unlike a row, prose has a space after each comma."""
    return any(len(re.findall(re.escape(separator) + "(?! )", line)) >= width - 1 for line in field.split("\n")[1:])


def _read_workbook(path: Path, schema: _TableSchema) -> Table | None:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),  # about styles that it would not keep
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
        ):
            visible_sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            tables_by_title = {sheet.title: _read_worksheet(path, sheet, schema) for sheet in visible_sheets}
    except BloodfilmError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part raises
        raise BloodfilmError(f'{path} is not a readable workbook; save it as .xlsx or "CSV UTF-8"') from error
    tables = {title: table for title, table in tables_by_title.items() if table}
    nonempty_titles = [title for title, table in tables.items() if table.rows]
    if len(nonempty_titles) > 1:
        raise BloodfilmError(
            f"{path}: the worksheets {nonempty_titles[0]!r} and {nonempty_titles[1]!r} both have "
            f"a `{schema.required[0]}` column; hide all but the one to read"
        )
    return tables[nonempty_titles[0]] if nonempty_titles else next(iter(tables.values()), None)


def _read_worksheet(path: Path, sheet: Any, schema: _TableSchema) -> Table | None:
    sheet.reset_dimensions()  # some programs state them wrongly

    def iterate_lines() -> Iterator[_Line]:
        return enumerate(([_format_cell(cell) for cell in cells[:MAX_COLUMNS]] for cells in sheet.iter_rows()), 1)

    widths = [_count_headings(fields, schema) for _, fields in islice(iterate_lines(), MAX_HEADER_ROW)]
    return _build_table(path, islice(iterate_lines(), widths.index(max(widths)), None), schema) if any(widths) else None


def _format_cell(cell: Any) -> str:
    """Return a cell's text, applying its number format for zero-padded identifiers and percentages."""
    value = cell.value
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(timespec="seconds")
    if value is None or isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if re.search(r"[0#] ?%", cell.number_format):
        return f"{100 * value:.12g}%"
    if value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return f"{value:.12g}"


def _unescape_field(field: str) -> str:
    """Remove the escapes that stop a spreadsheet from parsing text as a formula or a number."""
    field = field.strip()
    if field.startswith('="') and field.endswith('"'):
        return field[2:-1]
    return field[1:] if field.startswith("'") and field.lstrip(" '").startswith((*FORMULA_PREFIXES, "0")) else field


def _build_table(path: Path, lines: Iterable[_Line], schema: _TableSchema) -> Table:
    lines = iter(lines)
    header_number, header = next(lines)
    header = [_unescape_field(heading) for heading in header]
    names = schema.column_names(header)
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise BloodfilmError(f"{path}, row {header_number}: two columns are named {duplicates[0]}")
    rows: list[TableRow] = []
    max_rows = schema.max_rows * MAX_MEAN_COLUMNS // max(MAX_MEAN_COLUMNS, len(names))
    for number, fields in lines:
        texts = [_unescape_field(field) for field in fields[: len(names)]] + [""] * (len(names) - len(fields))
        if any(texts) and [text.lstrip("\ufeff") for text in texts] != header:
            rows.append(TableRow(number, {name: text for name, text in zip(names, texts, strict=True) if name}))
        if number > MAX_ROWS or len(rows) > max_rows:
            raise BloodfilmError(f"{path} is over the limit of {max_rows:,} rows for {len(names):,} columns")
    return Table(path, {name: heading for name, heading in zip(names, header, strict=True) if name}, rows)
