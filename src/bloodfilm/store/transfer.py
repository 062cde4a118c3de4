"""Copying from one store into another."""

from dataclasses import replace
from typing import Any

from bloodfilm.domain.cells import BOX
from bloodfilm.domain.edits import Topic
from bloodfilm.store.database import Database
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.observations import compute_cell_id, compute_image_key, copy_image_contents
from bloodfilm.store.store import Store


def copy_store(source: Store, target: Store) -> None:
    """Overwrite `target` with `source`, keeping the identity of `target`."""
    identity = target.identity
    source.database.copy_to(target.database)
    with target.database.transaction(write=True):
        target.database.set_meta("identity", identity)
        target.published.set_has_old_files(False)
        target.published.set_tables_state("", target.published.get_stamps())
        for specimen in (*source.specimens.list_all(), *source.specimens.list_all(removed=True)):
            target.specimens.save(specimen)  # re-encodes the paths that were relative to the source directory
            for file in source.files.list_for_specimen(specimen.id):
                target.files.relocate(file.id, file)
        for model in source.models.loaded.values():
            target.models.put(model)


def copy_lab(source: Store, target: Store) -> None:
    """Add the models and the lab's classes that `target` lacks."""
    for table in ("models", "model_files"):
        for row in source.database.select_rows(table, "1"):
            target.database.insert_row(table, row)
    counting = target.lab.get_counting()
    target.lab.set_counting(replace(counting, classes=source.lab.get_counting().classes | counting.classes))


def _copy_image(source: Database, image: dict[str, Any], target: Database, new_file: StoredFile) -> dict[str, str]:
    """Copy an image to `new_file`. Returns the new ids of its cells, and its new key, by the old ones."""
    key = compute_image_key(new_file, image["part"])
    new_ids = {image["key"]: key}

    def convert_cell(cell: dict[str, Any]) -> dict[str, Any] | None:
        if cell["added_by"] and source.query("SELECT 1 FROM changes WHERE edit = ? AND undone_by", cell["added_by"]):
            return None
        new_id = cell["cell_id"] if key == image["key"] else compute_cell_id(key, tuple(cell[name] for name in BOX))
        new_ids[cell["cell_id"]] = new_id
        return cell | {"cell_id": new_id, "added_by": None}

    new_image_id = target.insert_row("images", image | {"id": None, "file": new_file.id, "key": key, "finished": 0})
    copy_image_contents(source, image["id"], target, new_image_id, convert_cell)
    return new_ids


def copy_file(source: Store, file: StoredFile, target: Store, new_file: StoredFile) -> None:
    """Copy the observations and changes of a file of `source` to the file `new_file` of `target`."""
    if file.state is FileState.PENDING and not file.shows_blood:
        return
    target.observations.begin(new_file)
    new_ids: dict[str, str] = {}
    for image in source.database.select_rows("images", "file = ? AND finished", file.id):
        new_ids |= _copy_image(source.database, image, target.database, new_file)
    target.database.execute(
        "UPDATE files SET shows_blood = shows_blood OR ? WHERE id = ?", file.shows_blood, new_file.id
    )
    target.observations.finish(new_file, file.error)
    target.specimens.revise(new_file.specimen)

    def convert_id(old_id: str) -> str:
        prefix, dot, box = old_id.partition(".")
        return new_ids.get(prefix, prefix) + dot + box

    changes = [
        replace(change, target=convert_id(change.target), file=new_file.id)
        for change in source.edits.list_changes(file.specimen)
        if change.file == file.id
    ]
    if changes:
        target.edits.append(new_file.specimen, changes, undoable=False)
        target.specimens.mark_started(new_file.specimen)


def copy_review(source: Store, specimen_id: str, target: Store, new_id: str) -> None:
    """Copy the specimen-level changes, such as the comment and the grades, and the viewed cells."""
    changes = [change for change in source.edits.list_decisions(specimen_id) if change.file is None]
    if changes := [change for change in changes if change.topic is not Topic.DETAILS]:
        target.edits.append(new_id, changes, undoable=False)
    target.edits.mark_viewed(target.images.get_cell_file_ids(new_id, source.edits.list_viewed_cells(specimen_id)))
    if source.specimens.is_started(specimen_id):
        target.specimens.mark_started(new_id)
