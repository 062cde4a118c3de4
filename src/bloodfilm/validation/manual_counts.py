"""A sheet of manual differential counts, as labs type it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import (
    MATURE,
    OTHER,
    PARENTS,
    PER_100_WHITE,
    WHITE,
    normalize_name,
    normalize_type_name,
)
from bloodfilm.io.tables import values
from bloodfilm.io.tables.blood_counts import normalize_token
from bloodfilm.io.tables.detail_fields import SPECIMEN_HEADINGS
from bloodfilm.io.tables.reader import MAX_SPECIMEN_ROWS, Table, TableRow, apply_synonyms, is_missing, read_table

ASSUMED_CELLS = 100  # behind percentages that come without `cells_counted`
_ROUNDING_PERCENT = 2.5  # how far rounded percentages may add up from 100
_TOTAL = "cells_counted"
_HEADINGS = {
    "specimen": SPECIMEN_HEADINGS,
    _TOTAL: ("cellscounted", "totalcellscounted", "noofcellscounted", "counted", "totalcells", "cells", "n", "total"),
}
_PERCENT = re.compile(r"%|(?<![a-z])(percent(age)?|pct)(?![a-z])")
_ABSOLUTE = re.compile(r"(?<![a-z])abs(olute)?(?![a-z])|/ ?[μunm]?l\b|/ ?mm")
_FILLER_WORDS = re.compile(r"(/|per) ?100.*|[#()\[\]]|\b(manual|count|number|no|n|of)\b")
_THOUSANDS = re.compile(r"[1-9]\d?[\s.,']\d{3}")
_SUMMARY_ROWS = ("total", "totals", "sum", "mean", "average", "median", "sd")
_OTHER_WHITE = ("hairy_cell", "hairy_cells")


@dataclass(frozen=True)
class ManualCount:
    specimen: str  # as typed
    row: int
    white_cells: float  # how many were counted
    assumed: bool  # the sheet did not say how many
    shares: dict[str, float]  # by type and subtype, in percent or per 100 white cells; only those on the sheet

    @property
    def white_percent(self) -> float:
        """How much of the count the sheet's columns account for."""
        return _sum_white_cells(self.shares)

    @property
    def cells(self) -> dict[str, int]:
        """Whole cells, each once: a type's number leaves out its subtypes, and `other` makes up the total."""
        shares = dict(self.shares)
        for subtype in shares.keys() & PARENTS.keys():
            shares[PARENTS[subtype]] = shares.get(PARENTS[subtype], 0) - shares[subtype]
        if not _is_100(self.white_percent):
            shares[OTHER] = shares.get(OTHER, 0) + 100 - self.white_percent
        return {name: max(round(share * self.white_cells / 100), 1) for name, share in shares.items() if share > 1e-6}


@dataclass(frozen=True)
class ManualSheet:
    counts: list[ManualCount]
    unread_columns: list[str]
    uncounted: list[str]  # specimens whose row holds no numbers


@dataclass(frozen=True)
class _ParsedRow:
    """A row's numbers, which may be counts or percentages."""

    row: TableRow
    numbers: dict[str, float]  # by type, subtypes added in
    white: float  # the sum over the white types
    stated_cells: float | None
    marked: bool  # as percentages, by a % sign or by decimals


@dataclass(frozen=True)
class _SheetConventions:
    """Conventions inferred from all the rows of a sheet."""

    marked: bool
    mostly_100: bool
    has_counts: bool


def read_manual_counts(path: Path, custom_white_types: Collection[str] = ()) -> ManualSheet:
    """Read manual counts.

    Args:
        path: A CSV or xlsx file with `specimen`, a percentage or count per type, and optionally `cells_counted`.
        custom_white_types: The lab's own white-cell classes, which may have columns too.

    Example:
        read_manual_counts(Path("manual.csv")).counts[0].shares["neutrophil"]
    """
    names = {*WHITE, *PARENTS, *PER_100_WHITE, OTHER, *_OTHER_WHITE, *custom_white_types}
    table = read_table(path, "specimen", lambda headings: _map_columns(headings, names), MAX_SPECIMEN_ROWS)
    columns = [name for name in table.headings if name in names]
    if not columns:
        raise BloodfilmError(f"{path} has no column for a cell type, such as Neutrophils or Neut %")
    films = [row for row in table.rows if normalize_token(row.fields["specimen"]) not in _SUMMARY_ROWS]
    filled = [row for row in films if not all(is_missing(row.fields[name]) for name in columns)]
    parsed = []
    for row in filled:
        with table.annotate_errors(row):
            parsed.append(_parse_row(row, columns, table))
    unread = [heading for name, heading in table.headings.items() if name not in (*columns, *_HEADINGS)]
    numbers = {row.number for row in filled}
    uncounted = [row.fields["specimen"] for row in films if row.number not in numbers and row.fields["specimen"]]
    return ManualSheet(_build_counts(parsed, table), unread, uncounted)


def _normalize_heading(heading: str) -> str:
    return unicodedata.normalize("NFKC", heading).casefold().replace("_", " ")


def _map_columns(headings: list[str], names: Collection[str]) -> list[str]:
    """Absolute counts are passed over, and so are a type's counts where its percentages stand beside them."""
    fixed = apply_synonyms([normalize_token(heading) for heading in headings], _HEADINGS)
    texts = [_normalize_heading(heading) for heading in headings]
    bare = [_FILLER_WORDS.sub(" ", _PERCENT.sub(" ", text)) for text in texts]
    types = [normalize_name(text) if normalize_name(text) in names else normalize_type_name(text) for text in bare]
    in_percent = {name for name, text in zip(types, texts, strict=True) if _PERCENT.search(text)}

    def get_column_name(index: int, text: str) -> str:
        if fixed[index] in _HEADINGS:
            return fixed[index]
        is_skipped = _ABSOLUTE.search(text) or (types[index] in in_percent and not _PERCENT.search(text))
        return types[index] if types[index] in names and not is_skipped else text and f"{text} ({index})"

    return [get_column_name(index, text) for index, text in enumerate(texts)]


def _parse_row(row: TableRow, columns: list[str], table: Table) -> _ParsedRow:
    if not row.fields["specimen"]:
        raise ValueError("it has counts but names no specimen")
    stated = None if is_missing(row.fields.get(_TOTAL, "")) else _parse_number(row, _TOTAL, table, grouped=True)
    if stated is not None and (stated < 1 or stated % 1):
        raise ValueError(f"{table.headings[_TOTAL]}: {row.fields[_TOTAL]!r} is not a number of cells")
    given = _parse_type_columns(row, columns, table, stated)
    numbers = _sum_by_type(given, stated)
    white = _sum_white_cells(numbers)
    if not white:
        raise ValueError("it has no white cells")
    counted = [name for name in given if name not in PER_100_WHITE]
    marked = any(_PERCENT.search(_normalize_heading(table.headings[name] + " " + row.fields[name])) for name in counted)
    fractional = any(given[name] % 1 for name in counted)
    if fractional and any("#" in table.headings[name] for name in counted):
        raise ValueError("its # columns hold absolute counts; give percentages or numbers of cells")
    if fractional and _is_100(100 * white):  # fractions, as a spreadsheet keeps percentages
        numbers = {
            name: value * (1 if name in PER_100_WHITE and value >= 1 else 100) for name, value in numbers.items()
        }
        white *= 100
    return _ParsedRow(row, numbers, white, stated, marked or fractional)


def _is_given(text: str) -> bool:
    """A blank or a dash is a type that was not seen; n/a is one that was not looked for."""
    return not is_missing(text) or not text.strip("-–—")


def _parse_number(row: TableRow, name: str, table: Table, grouped: bool = False) -> float:
    """With `grouped`, 1,200 and 1.200 are twelve hundred."""
    text = row.fields[name]
    if _THOUSANDS.fullmatch(text) and grouped:
        text = re.sub(r"\D", "", text)
    try:
        return 0.0 if is_missing(text) else values.parse_number(text.removesuffix("%"))
    except ValueError as error:
        raise ValueError(f"{table.headings[name]}: {error}") from error


def _parse_type_columns(
    row: TableRow, columns: list[str], table: Table, stated_cells: float | None
) -> dict[str, float]:
    """The numbers under the types. Thousands are grouped where only that makes the row add up to its cells."""
    names = [name for name in columns if _is_given(row.fields[name])]
    grouped = {name: _parse_number(row, name, table, grouped=True) for name in names}
    if _sum_white_cells(_sum_by_type(grouped, stated_cells)) == stated_cells:
        return grouped
    return {name: _parse_number(row, name, table) for name in names}


def _sum_by_type(given: dict[str, float], stated_cells: float | None) -> dict[str, float]:
    """Bands beside neutrophils are further cells, unless the row only adds up without them."""
    parts = defaultdict[str, float](float)
    for subtype in given.keys() & PARENTS.keys():
        parts[PARENTS[subtype]] += given[subtype]
    added = given | {name: given.get(name, 0) + part for name, part in parts.items()}
    within = {**parts, **given}

    def compute_residual(numbers: dict[str, float]) -> float:
        return min(abs(_sum_white_cells(numbers) - total) for total in (100, stated_cells or 100))

    is_total = {"neutrophil", "segmented"} <= given.keys() or {"immature_granulocyte", "myelocyte"} <= given.keys()
    closer = compute_residual(within) < min(compute_residual(added), _ROUNDING_PERCENT)
    return within if is_total or closer else added


def _sum_white_cells(numbers: dict[str, float]) -> float:
    return sum(value for name, value in numbers.items() if name not in (*PARENTS, *PER_100_WHITE))


def _is_100(total: float) -> bool:
    return abs(total - 100) <= _ROUNDING_PERCENT


def _build_counts(rows: list[_ParsedRow], table: Table) -> list[ManualCount]:
    conventions = _SheetConventions(
        marked=any(parsed.marked for parsed in rows),
        mostly_100=2 * sum(_is_100(parsed.white) for parsed in rows) > len(rows),
        has_counts=any(parsed.white == parsed.stated_cells != 100 or parsed.white > 105 for parsed in rows),
    )
    counts: dict[str, ManualCount] = {}
    for parsed in rows:
        with table.annotate_errors(parsed.row):
            count = _build_count(parsed, _is_percent(parsed, conventions))
            earlier = counts.setdefault(count.specimen, count)
            if (earlier.shares, earlier.white_cells) != (count.shares, count.white_cells):
                raise ValueError(f"row {earlier.row} has another count for {count.specimen!r}; add the two together")
    return list(counts.values())


def _is_percent(parsed: _ParsedRow, conventions: _SheetConventions) -> bool:
    if parsed.marked or parsed.white == parsed.stated_cells:
        return parsed.marked
    if conventions.marked or parsed.stated_cells == 100:
        return True
    has_every_type = parsed.numbers.keys() >= set(MATURE)
    if _is_100(parsed.white):
        return bool(parsed.stated_cells) or conventions.mostly_100 or not (has_every_type or conventions.has_counts)
    if parsed.white > 100 or (conventions.has_counts and not conventions.mostly_100):
        return False
    if parsed.stated_cells and conventions.mostly_100:
        return True
    if not parsed.stated_cells and has_every_type and not (conventions.mostly_100 and parsed.white % 25):
        return False
    raise ValueError(
        f"its white cells add up to {parsed.white:g}, so they could be counts or percentages; "
        "put % in the headings of percentages, or give every type and `cells_counted`"
    )


def _build_count(parsed: _ParsedRow, in_percent: bool) -> ManualCount:
    if in_percent and parsed.white > 100 + _ROUNDING_PERCENT:
        raise ValueError(f"its percentages add up to {parsed.white:g}; if they are counts, give `cells_counted`")
    cells = parsed.stated_cells or (ASSUMED_CELLS if in_percent else parsed.white)
    if not in_percent and parsed.white > cells:
        raise ValueError(f"its white cells add up to {parsed.white:g}, though {cells:g} were counted")
    shares = {name: value if in_percent else 100 * value / cells for name, value in parsed.numbers.items()}
    for parent, kinds in (("neutrophil", ("neutrophil", "segmented")), ("lymphocyte", ("lymphocyte",))):
        if not parsed.row.fields.keys() & set(kinds):  # bands or reactive cells alone say nothing of the rest
            shares.pop(parent, None)
        is_blank = not any(parsed.row.fields.get(kind) for kind in kinds)
        if is_blank and not _is_100(_sum_white_cells(shares)):  # left out, rather than not seen
            shares.pop(parent, None)
    return ManualCount(
        parsed.row.fields["specimen"], parsed.row.number, cells, in_percent and not parsed.stated_cells, shares
    )
