"""Creating, merging, splitting, renaming and removing specimens. Nothing is deleted, so each step can be undone."""

import uuid
from collections.abc import Collection, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations

from bloodfilm.domain.details import COUNT_FIELDS, FIELD_LABELS, IDENTIFIER_FIELDS
from bloodfilm.domain.edits import FieldChange, Topic
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.specimen import Settings, Specimen
from bloodfilm.domain.vocabulary import validate_name
from bloodfilm.services.staff.consultation import check_not_referred, find_open_referral
from bloodfilm.store.arrangements import Arrangement, ArrangementAction, SpecimenState
from bloodfilm.store.edits import diff_details
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.shared_images import list_shared_files, touch_with_partners
from bloodfilm.store.store import Store

MAX_NAME_LENGTH = 200
_MERGE_FIELDS = (*IDENTIFIER_FIELDS, "collected", "sex", *COUNT_FIELDS)


@dataclass(frozen=True)
class SharedPhoto:
    """A file whose content, or field of view, is also in another specimen."""

    file_id: int
    name: str
    other_file_id: int
    other_specimen_id: str
    other_specimen_name: str


def _get_states(*specimens: Specimen) -> dict[str, SpecimenState]:
    return {specimen.id: SpecimenState(specimen.name, specimen.pinned, specimen.removed) for specimen in specimens}


@contextmanager
def _begin_arrangement(store: Store, specimen_ids: Collection[str]) -> Generator[None]:
    """A transaction that touches these specimens, and those that share images with them before or after it."""
    with store.database.transaction(write=True):
        for specimen_id in specimen_ids:
            touch_with_partners(store, specimen_id)
        yield
        for specimen_id in specimen_ids:
            touch_with_partners(store, specimen_id)


def _move_files(store: Store, files: dict[int, str]) -> dict[int, str]:
    """Move each file to the given specimen, and return the previous specimen ids."""
    origins = {file_id: store.files.get(file_id).specimen for file_id in files}
    for file_id, specimen_id in files.items():
        store.files.move(file_id, specimen_id)
    for specimen_id in {*files.values(), *origins.values()}:
        store.specimens.revise(specimen_id)
    return origins


def create_specimen(store: Store, name: str, idempotency_key: str | None = None) -> Specimen:
    """Create an empty specimen for uploads, once per `idempotency_key`. A duplicate `name` gets a numeric suffix."""
    name = validate_name(name, MAX_NAME_LENGTH)
    with store.database.transaction(write=True):
        if idempotency_key and (existing := store.specimens.find_by_seed(idempotency_key)):
            return existing
        model = store.models.load(store.lab.get_profile().model)
        store.models.put(model)
        unique_name = store.specimens.choose_unique_name([name])
        specimen = store.specimens.create(
            idempotency_key or uuid.uuid4().hex, unique_name, name, "", Settings(), model.identity
        )
        store.specimens.save(replace(specimen, pinned=True))
        return store.specimens.get(specimen.id)


def _describe_conflict(store: Store, specimens: Sequence[Specimen]) -> str:
    details = {specimen.name: store.edits.get_details(specimen.id) for specimen in specimens}
    for first, second in combinations(details, 2):
        if fields := details[first].list_conflicts(details[second], _MERGE_FIELDS):
            labels = ", ".join(FIELD_LABELS[field] for field in fields)
            return f"{first} and {second} differ in their details ({labels}); if they are one film, correct that first"
    return ""


def _check_mergeable(store: Store, target: Specimen, parts: Sequence[Specimen]) -> None:
    """A signed specimen may have been reported to other systems, so it must keep its own identity."""
    for part in parts:
        check_not_referred(store, part.id)
        if store.signatures.list_by_specimen(part.id):
            raise BloodfilmError(f"{part.name} has been signed, so it cannot be merged into another specimen")
    if conflict := _describe_conflict(store, [target, *parts]):
        raise BloodfilmError(conflict)


def can_merge_automatically(store: Store, specimens: Sequence[Specimen]) -> bool:
    """Return whether none is signed or referred, their details agree, and no person has separated them."""
    ids = {specimen.id for specimen in specimens}
    separations = [step for step in store.arrangements.list_all() if step.act is ArrangementAction.SPLIT]
    separations += [step for step in store.arrangements.list_all(undone=True) if step.act is ArrangementAction.MERGE]
    if any(find_open_referral(store, specimen_id) for specimen_id in ids):
        return False
    is_separated = any(len(ids & step.specimens.keys()) > 1 for step in separations)
    return not (
        is_separated or any(map(store.signatures.list_by_specimen, ids)) or _describe_conflict(store, specimens)
    )


def merge_specimens(store: Store, target_id: str, other_ids: Sequence[str]) -> str:
    """Move the images of other specimens, with their corrections, details and comments, into one.

    Returns:
        What was done, as a sentence. So do the other functions here.
    """
    with _begin_arrangement(store, [target_id, *other_ids]):
        target, *parts = specimens = [
            store.specimens.get_active(entry) for entry in dict.fromkeys([target_id, *other_ids])
        ]
        if not parts:
            raise BloodfilmError("a merge needs two different specimens")
        _check_mergeable(store, target, parts)
        details = store.edits.get_details(target_id)
        for part in parts:
            details = store.edits.get_details(part.id).merge(details)
            store.specimens.save(replace(part, removed=True))
            store.files.expect_files(target_id, store.files.list_missing(part.id))
            if store.specimens.is_started(part.id):
                store.specimens.mark_started(target_id)
        comment = "\n".join(dict.fromkeys(filter(None, (store.edits.get_comment(entry.id) for entry in specimens))))
        merged_changes = [
            *diff_details(store.edits.get_details(target_id), details),
            FieldChange(Topic.COMMENT, "", comment),
        ]
        origins = _move_files(
            store, {file.id: target_id for part in parts for file in store.files.list_for_specimen(part.id)}
        )
        description = f"Merged {', '.join(part.name for part in parts)} into {target.name}"
        edit = store.edits.append(target_id, merged_changes, undoable=False)
        store.arrangements.add(
            Arrangement(ArrangementAction.MERGE, description, _get_states(*specimens), origins, edit)
        )
    return description


def _validate_unused_name(store: Store, name: str, specimen_id: str = "") -> str:
    name = validate_name(name, MAX_NAME_LENGTH)
    if store.specimens.choose_unique_name([name], specimen_id) != name:
        raise BloodfilmError(f"another specimen is called {name}")
    return name


def split_specimen(store: Store, specimen_id: str, file_ids: Collection[int], name: str) -> str:
    """Move `file_ids`, with their corrections, into a new specimen. The details stay with the source."""
    with _begin_arrangement(store, [specimen_id]):
        source = store.specimens.get_active(specimen_id)
        all_file_ids = {file.id for file in store.files.list_for_specimen(specimen_id)}
        if not file_ids or not set(file_ids) < all_file_ids:
            raise BloodfilmError(f"choose some, but not all, of the images of {source.name}")
        name = _validate_unused_name(store, name)
        part = store.specimens.create(
            uuid.uuid4().hex, name, source.label, source.folder, source.settings, source.model
        )
        store.specimens.save(replace(part, pinned=True, drawn=source.drawn))
        origins = _move_files(store, dict.fromkeys(file_ids, part.id))
        if store.edits.list_viewed_cells(part.id):
            store.specimens.mark_started(part.id)
        description = f"Split {name} from {source.name}"
        store.arrangements.add(
            Arrangement(ArrangementAction.SPLIT, description, _get_states(source, replace(part, removed=True)), origins)
        )
    return description


def _apply_change(store: Store, action: ArrangementAction, description: str, before: Specimen, after: Specimen) -> str:
    with _begin_arrangement(store, [before.id]):
        store.specimens.save(after)
        store.arrangements.add(Arrangement(action, description, _get_states(before)))
    return description


def rename_specimen(store: Store, specimen_id: str, name: str) -> str:
    """Set a name that does not follow the specimen's directory."""
    with store.database.transaction(write=True):
        specimen = store.specimens.get_active(specimen_id)
        renamed = replace(specimen, name=_validate_unused_name(store, name, specimen_id), pinned=True)
        return _apply_change(
            store, ArrangementAction.RENAME, f"Renamed {specimen.name} to {renamed.name}", specimen, renamed
        )


def remove_specimen(store: Store, specimen_id: str) -> str:
    """Exclude a specimen from the worklist, tables and exports. The store keeps it."""
    with store.database.transaction(write=True):
        specimen = store.specimens.get_active(specimen_id)
        check_not_referred(store, specimen_id)
        return _apply_change(
            store, ArrangementAction.REMOVE, f"Removed {specimen.name}", specimen, replace(specimen, removed=True)
        )


def list_removed(store: Store) -> list[Specimen]:
    """Return the specimens that can be restored: those that a person removed, not those that were merged away."""
    steps = [
        step
        for step in store.arrangements.list_all()
        if step.act in (ArrangementAction.REMOVE, ArrangementAction.RESTORE)
    ]
    last_acts = {specimen_id: step.act for step in steps for specimen_id in step.specimens}
    return [
        specimen
        for specimen in store.specimens.list_all(removed=True)
        if last_acts.get(specimen.id) is ArrangementAction.REMOVE
    ]


def restore_specimen(store: Store, specimen_id: str) -> str:
    with store.database.transaction(write=True):
        specimen = store.specimens.get(specimen_id)
        if specimen not in list_removed(store):
            raise BloodfilmError(f"{specimen.name} is not among the removed specimens")
        restored = replace(specimen, name=store.specimens.choose_unique_name([specimen.name]), removed=False)
        return _apply_change(store, ArrangementAction.RESTORE, f"Restored {restored.name}", specimen, restored)


def list_shared_photos(store: Store, specimen_id: str) -> list[SharedPhoto]:
    """Return the files of a specimen that block signing until `assign_photos` is called."""
    pairs = [tuple(map(store.files.get, pair)) for pair in list_shared_files(store, specimen_id)]
    return [
        SharedPhoto(file.id, file.name, other.id, other.specimen, store.specimens.get(other.specimen).name)
        for file, other in pairs
    ]


def _swap_files(store: Store, first_id: int, second_id: int) -> None:
    first, second = store.files.get(first_id), store.files.get(second_id)
    _move_files(store, {first.id: second.specimen, second.id: first.specimen})
    store.files.relocate(first.id, second)
    store.files.relocate(second.id, first)


def _set_file_state(store: Store, file_id: int, state: FileState, shows_blood: bool) -> None:
    store.files.set_state(file_id, state, shows_blood)
    if not (specimen := store.specimens.get(store.files.get(file_id).specimen)).sealed:
        store.specimens.revise(specimen.id)


def _list_competing_files(store: Store, photo: StoredFile) -> list[StoredFile]:
    """Return `photo` and the files of other specimens that have its content or its field of view."""
    other_ids = [other_id for file_id, other_id in list_shared_files(store, photo.specimen) if file_id == photo.id]
    return [photo, *map(store.files.get, other_ids)]


def assign_photos(store: Store, file_ids: Collection[int], specimen_id: str) -> str:
    """Assign shared photos to one of the specimens that have them, in one step. The others stop counting them.

    Args:
        store: The store that contains the specimens.
        file_ids: Each photo's file in any of those specimens. One that `specimen_id` does not share is skipped.
        specimen_id: The specimen that the photos belong to.
    """
    with store.database.transaction(write=True):
        if not file_ids or not all(map(store.files.exists, file_ids)):
            raise BloodfilmError("that photo is no longer in the analysis; reload the page")
        specimens = {specimen_id: store.specimens.get_active(specimen_id)}
        names = []
        states = {}
        swapped = []
        for photo in map(store.files.get, file_ids):
            files = _list_competing_files(store, photo)
            kept_files = [file for file in files if file.specimen == specimen_id]
            other_files = [file for file in files if file.specimen != specimen_id]
            if not kept_files or not other_files:
                continue
            names.append(photo.name)
            specimens |= {file.specimen: store.specimens.get_active(file.specimen) for file in other_files}
            with _begin_arrangement(store, {file.specimen for file in files}):
                observed = next((file for file in other_files if file.shows_blood), None)
                if observed and all(file.state is FileState.ELSEWHERE for file in kept_files):
                    # The observed row moves with its cells and corrections, and the placeholder row replaces it.
                    swapped.append((observed.id, kept_files[0].id))
                    _swap_files(store, *swapped[-1])
                    other_files[other_files.index(observed)] = kept_files[0]
                for file in other_files:
                    _set_file_state(store, file.id, FileState.REASSIGNED, shows_blood=False)
                    states[file.id] = file.state, file.shows_blood
        if not names:
            raise BloodfilmError(f"{photo.name} is not shared with that specimen")
        subject = names[0] if len(names) == 1 else f"{len(names)} photos"
        description = f"Placed {subject} in {specimens[specimen_id].name}"
        before = _get_states(*specimens.values())
        store.arrangements.add(
            Arrangement(ArrangementAction.ASSIGN, description, before, reassigned=states, swapped=tuple(swapped))
        )
    return description


def undo_arrangement(store: Store) -> str:
    """Undo the latest active arrangement."""
    with store.database.transaction(write=True):
        if not (steps := store.arrangements.list_all()):
            raise BloodfilmError("there is nothing to undo")
        step = steps[-1]
        with _begin_arrangement(store, step.specimens):
            if step.act is ArrangementAction.SPLIT:
                source, part = map(store.specimens.get, step.specimens)
                _check_mergeable(store, source, [part])
            for file_id, (state, shows_blood) in step.reassigned.items():
                _set_file_state(store, file_id, state, shows_blood)
            for pair in step.swapped:
                _swap_files(store, *pair)
            _move_files(store, {file: owner for file, owner in step.files.items() if store.files.exists(file)})
            if step.edit:
                store.edits.undo(next(iter(step.specimens)), step.edit)
            for specimen_id, before in step.specimens.items():
                # Keep the new part of a split if it has received files since.
                has_new_files = step.act is ArrangementAction.SPLIT and bool(store.files.list_for_specimen(specimen_id))
                name = store.specimens.choose_unique_name([before.name], specimen_id)
                specimen = replace(store.specimens.get(specimen_id), name=name, pinned=before.pinned)
                store.specimens.save(replace(specimen, removed=before.removed and not has_new_files))
            store.arrangements.mark_latest_undone()
    return f"Undone: {step.description}"
