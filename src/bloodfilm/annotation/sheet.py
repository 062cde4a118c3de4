"""labels.csv: written in WBCAtt's layout, and read back for whatever a person has typed into it."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bloodfilm.annotation.label_store import LEFT_BLANK, Labeller, Labels, LabelStore, WrittenRow
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import (
    DROPPED,
    TYPE_HEAD,
    format_label,
    get_probability_column,
    normalize_name,
    parse_attribute_value,
)
from bloodfilm.evaluation.labels import examples
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.io.images.sources import compute_file_digest
from bloodfilm.io.tables.reader import Table, is_missing, read_table
from bloodfilm.reporting.tables import write_csv

FILE_NAME = "labels.csv"
PROBABILITIES_FILE_NAME = "probabilities.csv"
_TYPE_COLUMN = "label"
_STATUS_COLUMNS = ("extrapolated", "in_queue")


@dataclass(frozen=True)
class LabelRow:
    path: str
    written: WrittenRow
    extrapolated: bool = False
    is_queued: bool = False


def to_relative_path(path: Path, directory: Path) -> str:
    """As labels.csv names an image, which still holds when the whole project is moved."""
    path = path.resolve()
    directory = directory.resolve()
    return Path(os.path.relpath(path, directory) if path.drive == directory.drive else path).as_posix()


def _get_source_column(head: str) -> str:
    return f"{_TYPE_COLUMN if head == TYPE_HEAD else head}_source"


def _format_label(labels: Labels, head: str) -> str:
    """A dropped cell has a blank type."""
    value = labels.get(head, LEFT_BLANK)
    return LEFT_BLANK if value == DROPPED else value


def write_label_sheet(path: Path, attributes: list[str], rows: list[LabelRow], label_store: LabelStore) -> None:
    """WBCAtt's columns, then who gave each label, then any columns that a person added."""
    heads = [TYPE_HEAD, *attributes]
    added = list(dict.fromkeys(heading for image in label_store.images.values() for heading in image.notes))

    def format_row(row: LabelRow) -> list:
        written = row.written
        cell_type, *values = (_format_label(written.by_model | written.by_person, head) for head in heads)
        sources = dict.fromkeys(written.by_model, Labeller.MODEL) | dict.fromkeys(written.by_person, Labeller.PERSON)
        notes = label_store.images[written.digest].notes if written.digest in label_store.images else {}
        return [
            *(PurePosixPath(row.path).name, format_label(cell_type), *values, row.path),
            *(str(sources.get(head, "")) for head in heads),
            row.extrapolated,
            row.is_queued,
            *(notes.get(heading, "") for heading in added),
        ]

    header = ["img_name", _TYPE_COLUMN, *attributes, "path", *map(_get_source_column, heads), *_STATUS_COLUMNS, *added]
    write_csv(path, header, map(format_row, rows))


def write_probabilities(path: Path, heads: list[str], cells: list[Prediction]) -> None:
    """Write the model's probability of every value of `heads` for each of `cells`, whether it is qualified or not."""
    columns = [(head, value) for head in heads for value in cells[0].probabilities[head]]
    rows = (
        [cell.example.name, *(round(cell.probabilities[head][value], 5) for head, value in columns)] for cell in cells
    )
    write_csv(path, ["path", *(get_probability_column(*column) for column in columns)], rows)


def _parse_field(head: str, text: str) -> Labels:
    """The labels that a field means: a subtype's name gives the type too."""
    if is_missing(text):
        return {head: LEFT_BLANK}
    if head != TYPE_HEAD:
        return {head: parse_attribute_value(head, text)}
    cell_type, subtype = examples.parse_cell_label(text)
    return {TYPE_HEAD: cell_type} | ({"subtype": subtype} if subtype else {})


def _find_edits(fields: dict[str, str], heads: list[str], written: WrittenRow | None) -> Labels:
    """The values that differ from those written, and those newly marked as a person's."""
    edits: Labels = {}
    for head in heads:
        parsed = _parse_field(head, fields[head])
        source = normalize_name(fields.get(_get_source_column(head), ""))
        if written is None:
            is_person_label = source != Labeller.MODEL and parsed[head] != LEFT_BLANK
        else:
            was_changed = (
                parsed[head] != _format_label(written.by_model | written.by_person, head) or "subtype" in parsed
            )
            is_person_label = was_changed or (source == Labeller.PERSON and head in written.by_model)
        if is_person_label:
            edits |= parsed
    return edits


def _list_label_columns(table: Table, label_store: LabelStore) -> list[str]:
    """A person may have deleted the `_source` columns."""
    written = {head for row in label_store.rows.values() for head in row.by_model | row.by_person}
    return [name for name in table.headings if name in written or _get_source_column(name) in table.headings]


def collect_sheet_edits(directory: Path, label_store: LabelStore) -> None:
    """Merge into `label_store` what a person typed into labels.csv since it was written."""
    table = read_table(directory / FILE_NAME, "path", examples.normalize_columns)
    if not label_store.rows and _get_source_column(TYPE_HEAD) not in table.headings:
        raise BloodfilmError(f"{table.path} was not written by annotate, and would be replaced; choose another folder")
    heads = _list_label_columns(table, label_store)
    standard_columns = {"img_name", "path", *_STATUS_COLUMNS, *heads, *map(_get_source_column, heads)}
    added = {name: heading for name, heading in table.headings.items() if name not in standard_columns}
    for row in table.rows:
        path = row.fields["path"].replace("\\", "/")
        written = label_store.rows.get(path)
        with table.annotate_errors(row):
            edits = _find_edits(row.fields, heads, written)
            notes = {heading: row.fields[name] for name, heading in added.items() if row.fields[name]}
            digest = written.digest if written else compute_file_digest(str(directory / path))
            if not digest and (edits or notes):
                raise BloodfilmError(f"there is no image {path!r} for these labels")
        if edits or notes or digest in label_store.images:
            image_labels = label_store.get_or_create(digest, path)
            image_labels.labels |= edits
            image_labels.notes = {
                heading: text for heading, text in image_labels.notes.items() if heading not in added.values()
            }
            image_labels.notes |= notes
