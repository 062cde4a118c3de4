"""The service that validates and records edits, for the app and for imports.

Each edit is durable when its function returns, and is applied once per `context.idempotency_key`.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from bloodfilm.domain.assessment import FilmField
from bloodfilm.domain.cells import Cells
from bloodfilm.domain.details import FIELD_LABELS, Details
from bloodfilm.domain.edits import MAX_CHOSEN_CELLS, NO_CONTEXT, SEPARATE, EditContext, FieldChange, Topic
from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.domain.objects import parse_object_id
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS, ParasiteState
from bloodfilm.domain.vocabulary import (
    ATTRIBUTES,
    DROPPED,
    OTHER,
    PARENTS,
    TYPE_HEAD,
    TYPES,
    UNIDENTIFIED,
    HeadKind,
    format_label,
    get_head_kind,
)
from bloodfilm.red_cells import decisions
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.store import objects
from bloodfilm.store.edits import diff_details
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count

MAX_COMMENT_LENGTH = 10_000  # characters
_MAX_QUOTE_LENGTH = 80
_PROTECTED_TYPES = ("blast", DROPPED)
_TOPIC_LABELS = {
    Topic.CELL: "added cell",
    Topic.COMMENT: "comment",
    Topic.CHOSEN: "choice of cells for the report",
    Topic.OBJECT: "type of red cell or platelet",
    Topic.PARASITE: "parasite decision",
    Topic.MATCH: "match of a repeated cell",
    Topic.FLAG: "decision on a flag",
    Topic.EVIDENCE: "pinned cell",
}


@dataclass(frozen=True)
class EditResult:
    edit_id: int
    spared_blasts: tuple[str, ...] = ()  # the ids of the cells that a bulk edit skipped
    spared_dropped: tuple[str, ...] = ()

    @property
    def message(self) -> str:
        """A sentence on the skipped cells, or empty."""
        groups = {"confirmed blast": self.spared_blasts, "dropped cell": self.spared_dropped}
        text = " and ".join(format_count(len(cell_ids), noun) for noun, cell_ids in groups.items() if cell_ids)
        return text and f"Left unchanged: {text}."


@dataclass(frozen=True)
class UndoableEdit:
    edit_id: int
    idempotency_key: str | None
    topic: Topic
    description: str
    targets: list[str]


def get_column_choices(store: Store, specimen_id: str) -> dict[str, list[str]]:
    """Return the allowed values of each editable column of a specimen's cells."""
    heads = store.models.get_card(store.specimens.get(specimen_id).model).heads
    retired_classes = store.lab.get_profile().retired_classes
    lab_classes = [name for name in store.lab.get_counting().classes if name not in retired_classes]
    model_types = [name for name in heads.get(TYPE_HEAD, ()) if name != OTHER]
    attributes = {name: values for name, values in heads.items() if get_head_kind(name) is HeadKind.ATTRIBUTE}
    columns = {name: list(values) for name, values in {**ATTRIBUTES, **attributes}.items()}
    return columns | {TYPE_HEAD: list(dict.fromkeys([*TYPES, *model_types, *lab_classes, UNIDENTIFIED, DROPPED]))}


def _get_label(change: FieldChange) -> str:
    """Return the on-screen name of the value that `change` sets."""
    if change.topic is Topic.GRADE:
        return f"grade of {format_label(change.target).lower()}"
    if change.topic is Topic.FILM:
        return format_label(change.target).lower()
    if change.topic is Topic.EVIDENCE:
        return _TOPIC_LABELS[change.topic]
    if change.topic is Topic.DETAILS:
        return FIELD_LABELS.get(change.field.removesuffix("_without_unit"), change.field)
    return format_label(change.field).lower() or _TOPIC_LABELS[change.topic]


def _format_value(change: FieldChange) -> str:
    if change.topic is Topic.CHOSEN:
        return format_count(len(change.value.split()), "cell")
    if change.topic is Topic.FLAG or change.target == FilmField.PARASITE_SEARCH:  # the value is followed by a digest
        change = replace(change, value=change.value.partition(" ")[0])
    value = json.loads(change.value) if change.topic is Topic.DETAILS else change.value.replace("_", " ")
    return "not set" if value in ("", None) else f"“{str(value)[:_MAX_QUOTE_LENGTH]}”"


def describe_changes(changes: Sequence[FieldChange]) -> str:
    """Return each distinct value that `changes` set, with its cell count."""
    counts = Counter(
        f"{_get_label(change)} {_format_value(change)}"
        if change.field or change.topic is not Topic.CELL
        else _get_label(change)
        for change in changes
    )
    return "; ".join(text + (f" ({count} cells)" if count > 1 else "") for text, count in counts.items())


def _check_not_stale(store: Store, specimen_id: str, changes: Sequence[FieldChange], context: EditContext) -> None:
    """Raise StaleEditError if another client set one of these values to something else after the base revision."""
    if context.base_revision is None or not (concurrent := store.edits.list_concurrent_changes(specimen_id, context)):
        return
    counted_ids = {}
    if any(change.topic is Topic.CELL for change in changes):
        cells = conclude(store, specimen_id).cells
        counted_ids = dict(zip(cells["cell_id"].tolist(), cells["duplicate_of"].tolist(), strict=True))

    def get_key(change: FieldChange) -> tuple[Topic, str, str]:
        target = counted_ids.get(change.target) if change.topic is Topic.CELL else None
        return change.topic, target or change.target, change.field

    changed_keys = set(map(get_key, concurrent))
    changed_keys |= {(topic, target, "subtype") for topic, target, field in changed_keys if field == TYPE_HEAD}
    current = {get_key(change): change for change in store.edits.list_changes(specimen_id)}
    for change in changes:
        active = current.get(key := get_key(change))
        if key in changed_keys and (active is None or active.value != change.value):
            state = f"is now {_format_value(active)}" if active else "was changed"
            raise StaleEditError(
                f"not saved: the {_get_label(change)} {state}, from a later edit in another tab or run"
            )


def record_edit(
    store: Store, specimen_id: str, changes: Sequence[FieldChange], context: EditContext, starts_review: bool = True
) -> int:
    """Append validated changes as one edit, unless it is stale, and return its id."""
    with store.database.transaction(write=True):
        if edit_id := store.edits.find(context.idempotency_key):
            return edit_id
        store.specimens.get_active(specimen_id)
        _check_not_stale(store, specimen_id, changes, context)
        edit_id = store.edits.append(specimen_id, changes, context)
        if starts_review:
            store.specimens.mark_started(specimen_id)
        return edit_id


def _get_cell_files(store: Store, specimen_id: str, cell_ids: Iterable[str]) -> dict[str, int]:
    expected_ids = set(cell_ids)
    file_ids = store.images.get_cell_file_ids(specimen_id, expected_ids)
    if len(file_ids) < len(expected_ids):
        raise BloodfilmError("that cell is not in this specimen; reload the page")
    return file_ids


def _validate_columns(
    changes: Mapping[str, str], cell_type: str, allowed: dict[str, list[str]], subtypes: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    columns = dict(changes)
    if (subtype := columns.get(TYPE_HEAD)) in PARENTS:
        columns |= {TYPE_HEAD: PARENTS[subtype], "subtype": subtype}
    allowed = allowed | {"subtype": ["", *subtypes.get(columns.get(TYPE_HEAD, cell_type), ())]}
    for column, value in columns.items():
        if value not in allowed.get(column, ()):
            raise BloodfilmError(f"{column[:60]} cannot be {value[:60]!r}")
    return columns


def _select_spared(cells: Cells, new_types: Mapping[str, str], protected_type: str) -> tuple[str, ...]:
    """Return the cells of `new_types` that a person typed as `protected_type`, unless only such cells are selected."""
    protected_ids = set(cells["cell_id"][cells["reviewed"] & (cells["cell_type"] == protected_type)])
    if new_types.keys() <= protected_ids:
        return ()
    return tuple(
        cell_id
        for cell_id, new_type in new_types.items()
        if cell_id in protected_ids and PARENTS.get(new_type, new_type) != protected_type
    )


def correct_cells(
    store: Store, specimen_id: str, changes: Mapping[str, Mapping[str, str]], context: EditContext = NO_CONTEXT
) -> EditResult:
    """Set columns of a specimen's cells, as one edit.

    A client's edit to the type of several cells skips confirmed blasts and dropped cells.

    Args:
        store: The store that contains the specimen.
        specimen_id: The specimen's id. A cell of another specimen raises an error.
        changes: The new column values by cell id. A subtype without a type must belong to the cell's current type.
        context: The edit's origin.

    Example:
        correct(store, specimen.id, {"c3f2a9b01d4e7": {"cell_type": "blast"}})
    """
    with store.database.transaction(write=True):
        if edit_id := store.edits.find(context.idempotency_key):
            return EditResult(edit_id)
        file_ids = _get_cell_files(store, specimen_id, changes)
        new_types = {cell_id: columns[TYPE_HEAD] for cell_id, columns in changes.items() if TYPE_HEAD in columns}
        is_bulk = bool(context.client_id) and len(new_types) > 1 and store.edits.has_type(specimen_id, _PROTECTED_TYPES)
        current_types = {}
        blast_ids: tuple[str, ...] = ()
        dropped_ids: tuple[str, ...] = ()
        if is_bulk or any("subtype" in changes[cell_id] for cell_id in changes.keys() - new_types.keys()):
            cells = conclude(store, specimen_id).cells
            current_types = dict(zip(cells["cell_id"], cells["cell_type"], strict=True))
            if is_bulk:
                blast_ids, dropped_ids = (_select_spared(cells, new_types, name) for name in _PROTECTED_TYPES)
        spared_ids = {*blast_ids, *dropped_ids}
        allowed = get_column_choices(store, specimen_id)
        subtypes = store.models.get_card(store.specimens.get(specimen_id).model).subtypes
        field_changes = [
            FieldChange(Topic.CELL, cell_id, value, file_ids[cell_id], column)
            for cell_id, columns in changes.items()
            if cell_id not in spared_ids
            for column, value in _validate_columns(columns, current_types.get(cell_id, ""), allowed, subtypes).items()
        ]
        return EditResult(record_edit(store, specimen_id, field_changes, context), blast_ids, dropped_ids)


def record_decisions(
    store: Store, specimen_id: str, topic: Topic, values: Mapping[str, str], context: EditContext = NO_CONTEXT
) -> int:
    """Retype objects, overrule grades, decide parasite suspects or separate matched cells, as one edit.

    Args:
        store: The store that contains the specimen.
        specimen_id: The specimen's id.
        topic: OBJECT, GRADE, PARASITE or MATCH.
        values: The new value by target: an object id, a finding, or for MATCH a cell id. See `red_cells.decisions`.
        context: The edit's origin.

    Example:
        decide(store, specimen.id, Topic.GRADE, {"schistocyte": "few"})
    """
    with store.database.transaction(write=True):
        if edit_id := store.edits.find(context.idempotency_key):
            return edit_id
        if topic is Topic.MATCH:
            if set(values.values()) - {SEPARATE, ""}:
                raise BloodfilmError(f"the value of a match must be {SEPARATE!r} or empty")
            file_ids = _get_cell_files(store, specimen_id, values)
        else:
            file_ids = _validate_object_values(store, specimen_id, topic, values)
        changes = [FieldChange(topic, target, value, file_ids.get(target)) for target, value in values.items()]
        return record_edit(store, specimen_id, changes + list_conflicting_retypes(store, specimen_id, changes), context)


def list_conflicting_retypes(store: Store, specimen_id: str, changes: Sequence[FieldChange]) -> list[FieldChange]:
    """Return a withdrawal for each object that `changes` confirm as infected and a person typed as no red cell."""
    if not (confirmed_ids := {change.target for change in changes if change.value == ParasiteState.CONFIRMED}):
        return []
    return [
        replace(change, value=decisions.WITHDRAWN)
        for change in store.edits.list_decisions(specimen_id)
        if change.topic is Topic.OBJECT and change.target in confirmed_ids and change.value not in RED_CELL_FINDINGS
    ]


def _validate_object_values(store: Store, specimen_id: str, topic: Topic, values: Mapping[str, str]) -> dict[str, int]:
    """Return the file id of each target that is an object."""
    keys = {target: parsed[0] for target in values if (parsed := parse_object_id(target))}
    images = {image.key: image for image in store.images.list_by_specimen(specimen_id) if image.key in keys.values()}
    detections = objects.load(store.database, {key: image.id for key, image in images.items()})
    custom_findings = [finding.name for finding in store.lab.get_counting().checklist.custom]
    for target, value in values.items():
        decisions.validate_decision((topic.value, target, value), detections, custom_findings)
    return {target: images[key].file for target, key in keys.items()}


def set_details(store: Store, specimen_id: str, details: Details, context: EditContext = NO_CONTEXT) -> None:
    """Replace the patient's details and blood counts. Only the fields that differ are recorded."""
    with store.database.transaction(write=True):
        changes = diff_details(store.edits.get_details(specimen_id), details)
        if changes or context.idempotency_key:
            record_edit(store, specimen_id, changes, context, starts_review=False)


def set_comment(store: Store, specimen_id: str, comment: str, context: EditContext = NO_CONTEXT) -> None:
    if len(comment) > MAX_COMMENT_LENGTH:
        raise BloodfilmError(f"a comment can have up to {MAX_COMMENT_LENGTH:,} characters")
    record_edit(store, specimen_id, [FieldChange(Topic.COMMENT, "", comment.strip())], context)


def choose_report_cells(
    store: Store, specimen_id: str, cell_ids: Sequence[str], context: EditContext = NO_CONTEXT
) -> None:
    """Set the cells on the report's first page. With no `cell_ids`, the report selects them."""
    if len(_get_cell_files(store, specimen_id, cell_ids)) > MAX_CHOSEN_CELLS:
        raise BloodfilmError(f"the report can show up to {MAX_CHOSEN_CELLS} chosen cells")
    change = FieldChange(Topic.CHOSEN, "", " ".join(dict.fromkeys(cell_ids)))
    record_edit(store, specimen_id, [change], context)


def get_undoable_edit(store: Store, specimen_id: str) -> UndoableEdit | None:
    """Return the specimen's latest active edit since its last signature."""
    with store.database.transaction():
        signed_edit_id = store.signatures.get_last_signed_edit(specimen_id)
        if (edit := store.edits.get_latest_undoable(specimen_id, signed_edit_id)) is None:
            return None
        changes = store.edits.list_edit_changes(specimen_id, edit.id)
    targets = list(dict.fromkeys(change.target for change in changes if change.target))
    description = ", ".join(dict.fromkeys(map(_get_label, changes)))
    if changes[0].field and len({(change.field, change.value) for change in changes}) == 1:
        description += f" {_format_value(changes[0])}"
    if len(targets) > 1:
        description += f" ({len(targets)} cells)"
    return UndoableEdit(edit.id, edit.idempotency_key, changes[0].topic, description, targets)


def undo_latest(store: Store, specimen_id: str, context: EditContext = NO_CONTEXT) -> UndoableEdit | None:
    """Undo the edit that `get_undoable_edit` returns, and return it. Returns None for a repeated idempotency key."""
    with store.database.transaction(write=True):
        if store.edits.find(context.idempotency_key):
            return None
        store.specimens.get_active(specimen_id)
        if (edit := get_undoable_edit(store, specimen_id)) is None:
            raise BloodfilmError("there is nothing to undo in this film")
        if context.base_revision is not None and store.edits.list_concurrent_changes(specimen_id, context):
            raise StaleEditError("not undone: the film has a later edit from another tab or run")
        store.edits.undo(specimen_id, edit.edit_id, context)
        return edit


def undo_edit(store: Store, specimen_id: str, idempotency_key: str) -> None:
    """Undo, within this specimen, the edit that was applied with `idempotency_key`."""
    with store.database.transaction(write=True):
        if (edit_id := store.edits.find(idempotency_key)) is None:
            raise BloodfilmError("there is no such edit to undo")
        if not store.edits.list_edit_changes(specimen_id, edit_id):
            raise BloodfilmError("that edit was made to another specimen")
        store.edits.undo(specimen_id, edit_id)


def mark_viewed(store: Store, specimen_id: str, cell_ids: Iterable[str]) -> None:
    """Record that these cells were displayed. Ids of other specimens' cells are ignored."""
    with store.database.transaction(write=True):
        if file_ids := store.images.get_cell_file_ids(specimen_id, cell_ids):
            store.edits.mark_viewed(file_ids)
            store.specimens.mark_started(specimen_id)
