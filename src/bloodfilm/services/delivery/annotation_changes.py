"""The values that changed in an imported annotation, and the class names that were typed in another tool."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bloodfilm.domain.cells import Cell
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import (
    DROPPED,
    PARENTS,
    TYPE_HEAD,
    TYPES,
    UNIDENTIFIED,
    normalize_name,
    normalize_type_name,
    parse_attribute_value,
    validate_name,
)
from bloodfilm.interchange.annotations.annotation_import import ImportedAnnotation
from bloodfilm.interchange.annotations.baseline import ExportBaseline
from bloodfilm.store.edits import CellEdit

_SYNONYMS = {
    **dict.fromkeys(("ignore", "ignored", "drop", "delete", "deleted", "exclude", "excluded", "remove"), DROPPED),
    **dict.fromkeys(("unknown", "unclassified", "unidentifiable", "unsure"), UNIDENTIFIED),
}
_QUPATH_IGNORE_SUFFIX = "*"
_MIN_SIMILARITY = 0.8


class ClassNameResolver:
    """The built-in types and subtypes, and the classes of this lab and its models."""

    def __init__(self, custom_names: Iterable[str]) -> None:
        self._known = {
            _normalize_colons(name): name for name in (*custom_names, *TYPES, *PARENTS, UNIDENTIFIED, DROPPED)
        }

    def __contains__(self, name: str) -> bool:
        return _normalize_colons(name) in self._known

    def resolve_name(self, text: str) -> str:
        """Return the known class that `text` names, or else its normalized name as a new class."""
        for name in (normalize_name(text), normalize_type_name(text)):
            if name in self:
                return self._known[_normalize_colons(name)]
        if text.rstrip().endswith(_QUPATH_IGNORE_SUFFIX) and not find_similar_type(text):
            return DROPPED
        return _SYNONYMS.get(normalize_name(text), normalize_type_name(text))


def _normalize_colons(name: str) -> str:
    """QuPath splits a name at its colons, and joins it again with a space after each."""
    return name.replace(":_", ":")


def find_similar_type(text: str) -> str | None:
    """Return the type that `text` resembles, as "Blast?" and "neutrofil" do, preferring blasts."""
    words = re.findall(r"[^\W\d_]+", normalize_name(text))
    for candidate in sorted(("_".join(words), *words), key=lambda word: "blast" not in word):
        name = normalize_type_name(candidate) if len(candidate) > 2 else candidate
        if matches := difflib.get_close_matches(name, [*TYPES, *PARENTS], 1, _MIN_SIMILARITY):
            return matches[0]
    return "blast" if any("blast" in word for word in words) else None


def describe_invalid_class(name: str) -> str:
    """Return why `name` cannot become a new class, or an empty string."""
    try:
        validate_name(name)
    except BloodfilmError as error:
        return f"the class {name[:40]!r} cannot be added: {error}"
    if similar := find_similar_type(name):
        return (
            f"the class {name!r} is not known, but is like {similar}; "
            "rename it there, or make it a class of its own with --white or --not-white"
        )
    return ""


_IMPORT_PREFIX = "import:"
_UNSET = ("", "__undefined__")  # the second is CVAT's


@dataclass(frozen=True)
class ImportedChange:
    """A value that was set in the other tool and differs from the cell's."""

    cell: Cell
    column: str
    value: str  # for the type's column, a type or a subtype
    baseline: ExportBaseline
    origin: str  # identifies the export; prefix of the idempotency key of the edit that applies the change

    @property
    def columns(self) -> dict[str, str]:
        """The change in the form that the review service accepts."""
        if self.column == TYPE_HEAD and self.value in PARENTS:
            return {TYPE_HEAD: PARENTS[self.value], "subtype": self.value}
        return {self.column: self.value}

    @property
    def current(self) -> str:
        return self.cell.cell_type if self.column == TYPE_HEAD else self.cell.attributes[self.column]


def iter_changes(
    annotation: ImportedAnnotation, cell: Cell, classes: ClassNameResolver, choices: Mapping[str, Sequence[str]]
) -> Iterator[ImportedChange]:
    """Yield the values that differ from the baseline and the cell. Raise ValueError for an invalid attribute value."""
    baseline = annotation.baseline
    origin = f"{_IMPORT_PREFIX}{annotation.tool}:{baseline.last_edit}:"
    if annotation.class_name.strip():
        name = classes.resolve_name(annotation.class_name)
        is_unchanged = name == cell.cell_type or (PARENTS.get(name), name) == (cell.cell_type, cell.subtype)
        if not is_unchanged and not baseline.contains_value(TYPE_HEAD, name):
            yield ImportedChange(cell, TYPE_HEAD, name, baseline, origin)
    for column, current in cell.attributes.items():
        text = annotation.attributes.get(column, "")
        if text.strip() not in _UNSET and text != current and not baseline.contains_value(column, text):
            value = _parse_attribute_value(column, text, choices.get(column, ()))
            if value != current and not baseline.contains_value(column, value):
                yield ImportedChange(cell, column, value, baseline, origin)


def _parse_attribute_value(column: str, text: str, values: Sequence[str]) -> str:
    expected_key = normalize_name(parse_attribute_value(column, text))
    for value in values:
        if normalize_name(value) == expected_key:
            return value
    raise ValueError(f"{column} is {text[:40]!r}, and must be one of: {', '.join(values)}")


def is_stale(change: ImportedChange, edits: Sequence[CellEdit]) -> bool:
    """Whether applying `change` would overwrite one of the cell's `edits` made after the export.

    An earlier import from the same export does not conflict, as the file may have been edited further. Each value
    is applied only once, so that an older copy of the file cannot overwrite a newer one.
    """
    columns = {change.column, "subtype"} if change.column == TYPE_HEAD else {change.column}
    later_edits = [
        edit
        for edit in edits
        if columns & edit.changes.keys()
        and max(edit.edit_id, edit.undone_by) > change.baseline.last_edit
        # A local edit that was made and undone since the export, as by a discarded amendment, left no change.
        # Without a baseline the export's time is unknown, and it may hold the undone value.
        and not (
            change.baseline.checksums
            and edit.undone_by
            and edit.edit_id > change.baseline.last_edit
            and not edit.idempotency_key.startswith(_IMPORT_PREFIX)
        )
    ]
    if not later_edits:  # the export may come from another analysis of these photos, with its own edit ids
        return change.column in change.cell.set_by_reviewer and not change.baseline.contains_value(
            change.column, change.current
        )
    return not change.baseline.checksums or any(
        not edit.idempotency_key.startswith(change.origin) or change.columns.items() <= edit.changes.items()
        for edit in later_edits
    )
