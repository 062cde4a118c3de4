"""Routes that edit, sign and amend one specimen. Each names the specimen, and rejects a cell of any other."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bloodfilm.app.routing import Routes
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import CURRENT_SESSION
from bloodfilm.domain.details import FIELD_LABELS, IDENTIFIER_FIELDS
from bloodfilm.domain.edits import SEPARATE, EditContext, Topic
from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.io.tables.detail_fields import parse_details
from bloodfilm.services.review import editing, originals, signing
from bloodfilm.services.specimens import arranging, patients
from bloodfilm.services.staff import consultation

routes = Routes()


@dataclass(frozen=True)
class IdentifierReplacement:
    label: str
    old_value: str
    new_value: str


@dataclass(frozen=True)
class DetailsCheck:
    replacements: list[IdentifierReplacement]
    conflicts: list[str]  # with other specimens, as sentences


@routes.post
def correct_cells(
    workspace: Workspace, specimen: str, changes: dict[str, dict[str, str]], context: EditContext
) -> None:
    editing.correct_cells(workspace.store, specimen, changes, context)


@routes.post
def accept_attributes(workspace: Workspace, specimen: str, cell_ids: list[str], context: EditContext) -> None:
    """Record each cell's current attribute values as confirmed, in one edit."""
    choices = editing.get_column_choices(workspace.store, specimen)
    del choices[TYPE_HEAD]
    cells = workspace.load_conclusion(specimen).cells
    changes: dict[str, dict[str, str]] = {cell_id: {} for cell_id in cell_ids}  # `correct` rejects unknown ids
    for row in cells.take(np.isin(cells["cell_id"], cell_ids)):
        changes[row["cell_id"]] = {name: row[name] for name, values in choices.items() if row.get(name) in values}
    editing.correct_cells(workspace.store, specimen, changes, context)


@routes.post
def record_decisions(
    workspace: Workspace,
    specimen: str,
    topic: Literal["object", "grade", "parasite"],
    targets: list[str],
    value: str,
    context: EditContext,
) -> None:
    editing.record_decisions(workspace.store, specimen, Topic(topic), dict.fromkeys(targets, value), context)


@routes.post
def separate_duplicate(workspace: Workspace, specimen: str, cell_id: str, context: EditContext) -> None:
    """Count a detection that was matched to another cell as a separate cell."""
    editing.record_decisions(workspace.store, specimen, Topic.MATCH, {cell_id: SEPARATE}, context)


@routes.post
def check_details(workspace: Workspace, specimen: str, details: dict[str, str]) -> DetailsCheck:
    """Return what a person must confirm before `set_details`. Changes nothing."""
    stored = workspace.store.edits.get_details(specimen)
    parsed = parse_details(details, stored)
    changes = {name: (getattr(stored, name), getattr(parsed, name)) for name in IDENTIFIER_FIELDS}
    changes = {name: (old, new) for name, (old, new) in changes.items() if old != new}
    replacements = [IdentifierReplacement(FIELD_LABELS[name], old, new) for name, (old, new) in changes.items() if old]
    return DetailsCheck(replacements, patients.find_conflicts(workspace.store, specimen, parsed) if changes else [])


@routes.post
def set_details(workspace: Workspace, specimen: str, details: dict[str, str], context: EditContext) -> None:
    parsed = parse_details(details, workspace.store.edits.get_details(specimen))
    editing.set_details(workspace.store, specimen, parsed, context)


@routes.post
def set_comment(workspace: Workspace, specimen: str, text: str, context: EditContext) -> None:
    editing.set_comment(workspace.store, specimen, text, context)


@routes.post
def set_report_cells(workspace: Workspace, specimen: str, cell_ids: list[str], context: EditContext) -> None:
    editing.choose_report_cells(workspace.store, specimen, cell_ids, context)


@routes.post
def add_cell(workspace: Workspace, specimen: str, image: int, x: float, y: float, context: EditContext) -> str:
    """Return the new cell's id."""
    return originals.add_cell(workspace.store, specimen, image, (x, y), context)


@routes.post
def undo_edit(workspace: Workspace, specimen: str, edit_key: str, context: EditContext) -> None:
    """Undo the specimen's latest edit, provided that its idempotency key is `edit_key`."""
    store = workspace.store
    with store.database.transaction(write=True):
        if store.edits.find(context.idempotency_key):
            return
        edit = editing.get_undoable_edit(store, specimen)
        if edit is None or edit.idempotency_key != edit_key:
            raise StaleEditError("that is not this film's latest change, so nothing was undone")
        editing.undo_latest(store, specimen, context)


@routes.post
def mark_seen(workspace: Workspace, specimen: str, cell_ids: list[str]) -> None:
    editing.mark_viewed(workspace.store, specimen, cell_ids)


@routes.post
def assign_photos(workspace: Workspace, files: list[int], owner: str) -> dict[str, str]:
    """Assign files that two specimens share to the specimen `owner`."""
    return {"description": arranging.assign_photos(workspace.store, files, owner)}


@routes.post
def sign_report(workspace: Workspace, specimen: str, name: str, token: str) -> None:
    """Sign as the signed-in account. `name` applies only without one, under `bloodfilm app`."""
    progress = workspace.analysis_queue.get_progress(specimen)
    if progress.active or progress.waiting:
        raise BloodfilmError("some files are not analysed yet; let that finish first")
    if session := CURRENT_SESSION.get():
        consultation.sign_as(workspace.store, specimen, session.account, token)
    elif consultation.list_flags_to_countersign(workspace.store, workspace.load_conclusion(specimen)):
        raise BloodfilmError("this lab requires two signatures for this report; sign it through `bloodfilm serve`")
    else:
        signing.sign_specimen(workspace.store, specimen, name, token)


@routes.post
def open_amendment(workspace: Workspace, specimen: str, reason: str) -> None:
    signing.open_amendment(workspace.store, specimen, reason)


@routes.post
def discard_amendment(workspace: Workspace, specimen: str, base_revision: int) -> None:
    """Discard the open amendment, unless it has changed since `base_revision`."""
    if workspace.analysis_queue.get_progress(specimen).active:
        raise BloodfilmError("the analysis is still running; cancel it first")
    with workspace.store.database.transaction(write=True):
        if workspace.store.specimens.get(specimen).revision != base_revision:
            raise StaleEditError("the film has just been changed; look at it again before you discard the amendment")
        signing.discard_amendment(workspace.store, specimen)
