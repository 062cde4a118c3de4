"""White cells: one as a record, many as a column table, and a film's with their model outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from types import MappingProxyType
from typing import Any

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, ObjectArray
from bloodfilm.domain.vocabulary import ATTRIBUTES, MEASUREMENTS


class Reason(StrEnum):
    """Why a cell is unidentified. The values are those of cells.csv."""

    NONE = ""
    NO_CELL = "no cell at the centre"
    CUT = "cut by the edge"
    BLURRED = "blurred"
    POSSIBLE_BLAST = "possible blast"
    UNFAMILIAR = "unfamiliar"
    DOUBTFUL = "doubtful"
    NO_TYPES = "the model has no types"
    LEFT_OPEN = "left open by the reviewer"
    ADDED = "added by the reviewer"


@dataclass(frozen=True, slots=True)
class Cell:
    """A row of `Cells`. A missing number is NaN, and a missing string is the empty string."""

    specimen: str
    image: str
    cell_id: str
    x: int
    y: int
    width: int
    height: int
    best_guess: str
    cell_type: str
    reason: Reason
    possible_blast: bool
    extrapolated: bool
    subtype: str
    confidence: float
    blast_probability: float
    unfamiliarity: float
    reviewed: bool  # a person gave the type
    duplicate_of: str  # the id of the counted detection, if this one is a duplicate
    group_id: int  # shared by the similar cells of a specimen; 0 for a cell outside any
    runner_up: str  # the second likeliest type
    set_by_reviewer: tuple[str, ...]  # the columns that a person set or confirmed
    attributes: dict[str, str]
    measurements: dict[str, float]

    @property
    def corners(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom."""
        return self.x, self.y, self.x + self.width, self.y + self.height


CellRow = dict[str, Any]

IDS = ("specimen", "image", "cell_id")
SET_BY_REVIEWER = "set_by_reviewer"  # the columns that a person set or confirmed, separated by spaces
BOX = ("x", "y", "width", "height")
# The columns of cells.csv, in order. A model's own attributes follow them.
COLUMNS = (
    *IDS,
    *BOX,
    *("best_guess", "cell_type", "reason", "possible_blast", "extrapolated", "subtype", "confidence"),
    *ATTRIBUTES,
    *MEASUREMENTS,
    *("blast_probability", "unfamiliarity", "reviewed", SET_BY_REVIEWER, "duplicate_of", "group_id", "runner_up"),
)
_ROWS_PER_BLOCK = 1024  # converted to Python objects at a time
_INTEGERS = frozenset({*BOX, "group_id"})
_FLAGS = frozenset({"possible_blast", "extrapolated", "reviewed"})
_NUMBERS = frozenset({"confidence", "blast_probability", "unfamiliarity", *MEASUREMENTS})


def _get_blank_value(name: str) -> Any:
    return 0 if name in _INTEGERS else False if name in _FLAGS else np.nan if name in _NUMBERS else ""


def _get_dtype(name: str) -> type:
    return np.int64 if name in _INTEGERS else np.bool_ if name in _FLAGS else np.float64 if name in _NUMBERS else object


def create_blank_column(name: str, length: int) -> np.ndarray:
    return np.full(length, _get_blank_value(name), _get_dtype(name))


def is_among(column: ObjectArray, names: Iterable[str]) -> BoolArray:
    """Return the mask of the strings in `column` that are in `names`. Faster than `np.isin` on object arrays."""
    return np.fromiter(map(frozenset(names).__contains__, column.tolist()), bool, len(column))


class Cells:
    """An immutable table with a row per cell. `cells["cell_type"]` is a column; iterating gives dictionaries.

    A missing number is NaN and a missing string is the empty string.
    """

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        for column in columns.values():
            column.flags.writeable = False
        self.columns = MappingProxyType(dict(columns))

    def __reduce__(self) -> tuple:
        return Cells, (dict(self.columns),)

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray], length: int) -> Cells:
        """Build a table with every column of cells.csv; those missing from `columns` are blank."""
        order = [*COLUMNS, *sorted(columns.keys() - set(COLUMNS))]
        return cls({name: columns[name] if name in columns else create_blank_column(name, length) for name in order})

    @classmethod
    def concatenate(cls, tables: Sequence[Cells]) -> Cells:
        """Concatenate the rows of `tables`."""
        names = {name for table in tables for name in table.columns}
        columns = {name: np.concatenate([table.get(name) for table in tables]) for name in names}
        return cls.from_columns(columns, sum(map(len, tables)))

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]]) -> Cells:
        lists: dict[str, list] = {name: [] for name in COLUMNS}
        interned_strings: dict[str, str] = {}  # one object per distinct string keeps large tables small
        for count, row in enumerate(rows):
            for name in row.keys() - lists.keys():
                lists[name] = [_get_blank_value(name)] * count
            for name, values in lists.items():
                value = row.get(name)
                if value is None:
                    value = _get_blank_value(name)
                values.append(interned_strings.setdefault(value, value) if type(value) is str else value)
        order = [*COLUMNS, *sorted(lists.keys() - set(COLUMNS))]
        return cls({name: np.array(lists.pop(name), _get_dtype(name)) for name in order})

    def __len__(self) -> int:
        return len(self.columns["cell_id"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __iter__(self) -> Iterator[CellRow]:
        for start in range(0, len(self), _ROWS_PER_BLOCK):
            for values in zip(
                *(column[start : start + _ROWS_PER_BLOCK].tolist() for column in self.columns.values()), strict=True
            ):
                yield dict(zip(self.columns, values, strict=True))

    def get(self, name: str) -> np.ndarray:
        """Return the column `name`, or a blank one if the table lacks it."""
        return self.columns[name] if name in self.columns else create_blank_column(name, len(self))

    def records(self) -> Iterator[Cell]:
        """Yield the rows as typed records."""
        groups = {"attributes": list_attribute_names(self.columns), "measurements": MEASUREMENTS}
        for start in range(0, len(self), _ROWS_PER_BLOCK):
            lists = {name: column[start : start + _ROWS_PER_BLOCK].tolist() for name, column in self.columns.items()}
            for group, names in groups.items():
                rows = zip(*(lists[name] for name in names), strict=True)
                lists[group] = [dict(zip(names, row, strict=True)) for row in rows]
            lists["reason"] = list(map(Reason, lists["reason"]))
            lists[SET_BY_REVIEWER] = [tuple(text.split()) for text in lists[SET_BY_REVIEWER]]
            yield from map(Cell, *(lists[entry.name] for entry in fields(Cell)), strict=True)

    @property
    def boxes(self) -> FloatArray:
        """(n, 4) left, top, right and bottom."""
        x, y, width, height = (self[name] for name in BOX)
        return np.column_stack([x, y, x + width, y + height]).astype(float)

    @property
    def counted(self) -> Cells:
        """The rows without duplicate detections."""
        return self.take(self["duplicate_of"] == "")

    def __repr__(self) -> str:
        return f"Cells({len(self)} rows: {', '.join(self.columns)})"

    def take(self, rows: np.ndarray | list[int] | slice) -> Cells:
        """Select `rows` by indices, a slice or a mask."""
        return Cells({name: column[rows] for name, column in self.columns.items()})


def list_attribute_names(names: Iterable[str]) -> list[str]:
    """Return the categorical morphology columns among `names`: WBCAtt's, and a model's additional ones."""
    return [name for name in names if name in ATTRIBUTES or name not in COLUMNS]


@dataclass(frozen=True)
class WhiteCells:
    """The arrays have a row per row of `cells`, which is NaN where the store has no such values for that cell."""

    cells: Cells  # each cell once, with a person's corrections applied
    types: tuple[str, ...]  # the names of the columns of `probabilities`
    probabilities: FloatArray  # (cells, types), calibrated
    embeddings: FloatArray  # (cells, width)
    has_blast_type: bool = True  # whether the model has such a type


def _concatenate_probabilities(
    parts: Sequence[tuple[tuple[str, ...], FloatArray]],
) -> tuple[tuple[str, ...], FloatArray]:
    """Concatenate (column names, probabilities) `parts` over the union of names. A row without values is NaN."""
    names = tuple(dict.fromkeys(name for part_names, _ in parts for name in part_names))
    probabilities = np.zeros((sum(len(part) for _, part in parts), len(names)))
    start = 0
    for part_names, part in parts:
        probabilities[start : start + len(part), [names.index(name) for name in part_names]] = part
        start += len(part)
    probabilities[~(probabilities.sum(axis=1) > 0)] = np.nan
    return names, probabilities


@dataclass(frozen=True)
class ClassifierOutputs:
    """The classifier's outputs, a row per cell. A row is NaN where the store has no values."""

    types: tuple[str, ...]
    probabilities: FloatArray  # (cells, types), calibrated
    embeddings: FloatArray  # (cells, width)
    attribute_values: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the column names, by attribute
    attribute_probabilities: dict[str, FloatArray] = field(default_factory=dict)  # (cells, values), by attribute

    @classmethod
    def concatenate(cls, parts: Sequence[ClassifierOutputs]) -> ClassifierOutputs:
        """Concatenate `parts`, which may differ in their types, attributes and embedding width."""
        if len(parts) == 1:
            return parts[0]
        types, probabilities = _concatenate_probabilities([(part.types, part.probabilities) for part in parts])
        width = max((part.embeddings.shape[1] for part in parts), default=0)
        embeddings = np.full((len(probabilities), width), np.nan, np.float32)
        start = 0
        for part in parts:
            embeddings[start : start + len(part.embeddings), : part.embeddings.shape[1]] = part.embeddings
            start += len(part.embeddings)
        values, arrays = {}, {}
        for name in dict.fromkeys(name for part in parts for name in part.attribute_values):
            values[name], arrays[name] = _concatenate_probabilities([part._get_attribute(name) for part in parts])
        return cls(types, probabilities, embeddings, values, arrays)

    def _get_attribute(self, name: str) -> tuple[tuple[str, ...], FloatArray]:
        no_columns = np.zeros((len(self.embeddings), 0))
        return self.attribute_values.get(name, ()), self.attribute_probabilities.get(name, no_columns)

    def take(self, rows: np.ndarray) -> ClassifierOutputs:
        arrays = {name: array[rows] for name, array in self.attribute_probabilities.items()}
        return ClassifierOutputs(
            self.types, self.probabilities[rows], self.embeddings[rows], self.attribute_values, arrays
        )
