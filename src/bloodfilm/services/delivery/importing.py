"""The import service: applies corrections that were made in QuPath or CVAT, and summarises them."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bloodfilm.domain.cells import Cell
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.edits import EditContext
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import TYPE_HEAD, normalize_type_name
from bloodfilm.interchange.annotations import annotation_import
from bloodfilm.interchange.annotations.annotation_import import ImportedAnnotation
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.annotation_changes import (
    ClassNameResolver,
    ImportedChange,
    describe_invalid_class,
    is_stale,
    iter_changes,
)
from bloodfilm.services.review import editing, lab_settings, signing
from bloodfilm.store.edits import CellEdit, get_cell_specimen_ids, list_cell_edits
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count

_MAX_LINES = 20


@dataclass
class ImportSummary:
    annotation_count: int = 0
    applied: list[ImportedChange] = field(default_factory=list)
    stale: list[ImportedChange] = field(default_factory=list)  # the cell was edited here after the export
    new_classes: dict[str, bool] = field(default_factory=dict)  # and whether each is a white cell
    amended_names: list[str] = field(default_factory=list)  # signed specimens whose amendment received changes
    sealed_names: list[str] = field(default_factory=list)  # signed specimens that were skipped
    rejections: Counter[str] = field(default_factory=Counter)  # the number of objects left out, by cause

    @property
    def problems(self) -> list[str]:
        """Messages about the annotations that could not be applied."""
        lines = _truncate_lines(
            [f"Left out, {format_count(count, 'object')}: {reason}." for reason, count in self.rejections.items()]
        )
        if self.sealed_names:
            names = ", ".join(self.sealed_names)
            lines.append(f"Signed, and not changed: {names}. To open an amendment, import again with --amend REASON.")
        return lines

    def format_lines(self) -> Iterator[str]:
        """Describe the applied and stale changes for the user."""
        corrected_count = len({change.cell.cell_id for change in self.applied})
        new_classes = f" New classes: {', '.join(self.new_classes)}." if self.new_classes else ""
        yield f"{corrected_count} cells corrected." + new_classes
        counts = Counter(f"{change.cell.specimen}: {_describe_change(change)}" for change in self.applied)
        yield from _truncate_lines([f"  {text} ({format_count(count, 'cell')})" for text, count in counts.items()])
        for name, is_white in self.new_classes.items():
            advice = "" if is_white else " If it is one, import again with --white and its name."
            yield f"{name} is {'' if is_white else 'not '}counted as a white cell.{advice}"
        if self.stale:
            yield f"Not applied, as they were corrected here after the export: {len(self.stale)}."
            yield from _truncate_lines(
                [
                    f"  {change.cell.specimen}, {change.cell.cell_id}: "
                    f"{change.column} stays {change.current}, not {change.value}"
                    for change in self.stale
                ]
            )
        if self.amended_names:
            yield f"To be signed again: {', '.join(self.amended_names)}. Until then, the signed version is the result."


def _describe_change(change: ImportedChange) -> str:
    subject = "" if change.column == TYPE_HEAD else f"{change.column} "
    return f"{subject}{change.current or 'blank'} to {change.value}"


def _truncate_lines(lines: Sequence[str]) -> list[str]:
    return [*lines[:_MAX_LINES], *([f"  and {len(lines) - _MAX_LINES} more"] if len(lines) > _MAX_LINES else [])]


_UNKNOWN_ID = "they carry no id of a cell in this analysis"
_DUPLICATE_ID = "several objects carry one cell's id and disagree, as a copied object does"
_CONFLICTING_CHANGES = "one cell was changed in two different ways"


def import_corrections(
    store: Store, paths: Iterable[Path], white: Iterable[str] = (), not_white: Iterable[str] = (), amend: str = ""
) -> ImportSummary:
    """Apply the changes made in another tool since the export, in one transaction, skipping stale ones.

    Args:
        store: The analysis that was exported. The caller publishes it afterwards.
        paths: GeoJSON from QuPath or COCO from CVAT: plain, gzipped, or in a ZIP archive.
        white: Custom classes that are white cells. By default a new class is not.
        not_white: Custom classes that are not white cells, accepted even if they resemble a type's name.
        amend: The reason for amending each sealed specimen that would change. If empty, those are skipped.
    """
    declared = {normalize_type_name(name): False for name in not_white} | {
        normalize_type_name(name): True for name in white
    }
    summary = ImportSummary()
    documents = [document for path in paths for document in annotation_import.read_annotations(path)]
    summary.annotation_count = sum(map(len, documents))
    with store.database.transaction(write=True):
        by_specimen = _group_by_specimen(store, documents, summary)
        if summary.rejections[_UNKNOWN_ID] == summary.annotation_count > 0:
            raise BloodfilmError(
                f"nothing to import: {summary.annotation_count} objects carry no id of a cell in this analysis"
            )
        for name, is_white in declared.items():
            if lab_settings.get_lab_classes(store).get(name) != is_white:
                summary.new_classes[lab_settings.add_class(store, name, is_white)] = is_white
        for specimen_id, annotations in by_specimen.items():
            _SpecimenImporter(store, conclude(store, specimen_id), summary).run(annotations, amend)
    summary.rejections = +summary.rejections
    return summary


def _group_by_specimen(
    store: Store, documents: list[list[ImportedAnnotation]], summary: ImportSummary
) -> dict[str, list[ImportedAnnotation]]:
    specimen_ids = get_cell_specimen_ids(
        store.database, {entry.cell_id for annotations in documents for entry in annotations}
    )
    annotations_by_specimen = defaultdict(list)
    for annotations in documents:
        by_cell = defaultdict(list)
        for entry in annotations:
            by_cell[entry.cell_id].append(entry)
        for cell_id, entries in by_cell.items():
            if cell_id not in specimen_ids:
                summary.rejections[_UNKNOWN_ID] += len(entries)
            elif any(entry != entries[0] for entry in entries):
                summary.rejections[_DUPLICATE_ID] += len(entries)
            else:
                annotations_by_specimen[specimen_ids[cell_id]].append(entries[0])
    return annotations_by_specimen


def _get_counted_id(cell: Cell) -> str:
    """A correction applies to every detection of its cell."""
    return cell.duplicate_of or cell.cell_id


class _SpecimenImporter:
    def __init__(self, store: Store, conclusion: Conclusion, summary: ImportSummary) -> None:
        self._store = store
        self._conclusion = conclusion
        self._specimen_id = conclusion.specimen.id
        self._summary = summary
        self._cells = {cell.cell_id: cell for cell in conclusion.cells.records()}
        self._choices = editing.get_column_choices(store, self._specimen_id)
        self._classes = ClassNameResolver(self._choices[TYPE_HEAD])

    def run(self, annotations: list[ImportedAnnotation], amend: str) -> None:
        specimen = self._conclusion.specimen
        changes = list(self._drop_conflicting(self._drop_stale(self._iter_changes(annotations))))
        if changes and specimen.sealed and not amend.strip():
            self._summary.sealed_names.append(specimen.name)
            return
        changes = list(filter(self._ensure_class, changes))
        if changes and self._conclusion.signatures:
            if specimen.sealed:
                signing.open_amendment(self._store, specimen.id, amend)
            self._summary.amended_names.append(specimen.name)
        by_origin: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for change in changes:
            by_origin[change.origin][change.cell.cell_id] |= change.columns
        for origin, columns in by_origin.items():
            editing.correct_cells(self._store, self._specimen_id, columns, EditContext(origin + uuid.uuid4().hex))
        self._summary.applied += changes

    def _iter_changes(self, annotations: list[ImportedAnnotation]) -> Iterator[ImportedChange]:
        for entry in annotations:
            try:
                yield from list(iter_changes(entry, self._cells[entry.cell_id], self._classes, self._choices))
            except KeyError:  # a manually added cell whose addition was undone
                self._summary.rejections[_UNKNOWN_ID] += 1
            except ValueError as error:
                self._summary.rejections[str(error)] += 1

    def _drop_stale(self, changes: Iterable[ImportedChange]) -> Iterator[ImportedChange]:
        edits: dict[str, list[CellEdit]] = defaultdict(list)
        for cell_id, cell_edits in list_cell_edits(self._store.database, self._specimen_id).items():
            if cell_id in self._cells:
                edits[_get_counted_id(self._cells[cell_id])] += cell_edits
        for change in changes:
            if is_stale(change, edits[_get_counted_id(change.cell)]):
                self._summary.stale.append(change)
            else:
                yield change

    def _drop_conflicting(self, changes: Iterable[ImportedChange]) -> Iterator[ImportedChange]:
        """Yield one change per cell and column, if all files and detections agree on its value."""
        changes_by_target = defaultdict(list)
        for change in changes:
            changes_by_target[_get_counted_id(change.cell), change.column].append(change)
        for group in changes_by_target.values():
            if len({change.value for change in group}) == 1:
                yield group[0]
            else:
                self._summary.rejections[_CONFLICTING_CHANGES] += len(group)

    def _ensure_class(self, change: ImportedChange) -> bool:
        """Add the class that `change` names if it is new and valid. Return whether the class exists."""
        name = change.value
        if change.column != TYPE_HEAD or name in self._classes or name in self._summary.new_classes:
            return True
        if reason := describe_invalid_class(name):
            self._summary.rejections[reason] += 1
            return False
        is_white = self._store.lab.get_counting().classes.get(name, False)  # a class that was retired keeps its kind
        self._summary.new_classes[lab_settings.add_class(self._store, name, is_white)] = is_white
        return True
