"""The append-only log of edits, and each cell's history in it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import NamedTuple

from bloodfilm.domain.accounts import Action, get_author
from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import NO_CONTEXT, Correction, EditContext, FieldChange, Topic
from bloodfilm.store.database import Database, from_json, get_current_time, to_json
from bloodfilm.store.events import EventLog
from bloodfilm.store.specimens import Specimens

LATEST = 2**62  # an `as_of` above every edit id
# In these SQL fragments, ?1 is a specimen id and ?2 is `as_of`.
IS_ACTIVE = "edit <= ?2 AND coalesce(undone_by > ?2, 1)"
_FILE_IDS = "SELECT id FROM files WHERE specimen = ?1"
_OF_SPECIMEN = f"(changes.specimen = ?1 OR file IN ({_FILE_IDS}))"
_CHANGE_COLUMNS = "topic, target, value, file, field"


class StoredEdit(NamedTuple):
    id: int
    idempotency_key: str | None


def diff_details(old: Details, new: Details) -> list[FieldChange]:
    """Return a change for each field in which `new` differs from `old`."""
    values = {field.name: getattr(new, field.name) for field in fields(new)}
    changed = {name: value for name, value in values.items() if value != getattr(old, name)}
    return [FieldChange(Topic.DETAILS, "", to_json(value), field=name) for name, value in changed.items()]


class Edits:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._specimen_ids: dict[tuple[str, str], set[str]] = defaultdict(set)  # by field and case-folded value
        self._last_indexed_edit_id = 0

    def find_specimens_with_identifier(self, field: str, value: str) -> set[str]:
        """Return the ids of the specimens whose `field`, "accession" or "patient_id", is or may once have been `value`.

        The in-memory index reads only new edits. It reads uncommitted ones again, since a rollback frees their ids.
        """
        sql = """SELECT json_group_array(json_array(field, json(value), specimen)) FROM changes
            INDEXED BY changes_by_edit WHERE edit > ? AND topic = 'details' AND field IN ('accession', 'patient_id')"""
        with self._database.transaction():
            ((rows,),) = self._database.query(sql, self._last_indexed_edit_id)
            for row_field, row_value, specimen_id in from_json(rows, list[tuple[str, str, str]]):
                self._specimen_ids[row_field, row_value.casefold()].add(specimen_id)
            if not self._database.has_uncommitted_changes():
                self._last_indexed_edit_id = self.get_latest_id()
            return set(self._specimen_ids.get((field, value.casefold()), ()))

    def find(self, idempotency_key: str | None) -> int | None:
        """Return the id of the edit that was applied with this key, if any."""
        rows = self._database.query("SELECT id FROM edits WHERE idempotency_key = ?", idempotency_key)
        return rows[0][0] if rows else None

    def _insert(self, specimen_id: str, context: EditContext, undoable: bool, undoes: int | None = None) -> int:
        Specimens(self._database).revise(specimen_id)
        sql = """INSERT INTO edits
            (specimen, time, idempotency_key, base_revision, client_id, author, undoable, undoes, revision)
            VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, (SELECT revision FROM specimens WHERE id = ?1))"""
        origin = (context.idempotency_key, context.base_revision, context.client_id, get_author() or context.author)
        edit_id = self._database.execute(sql, specimen_id, get_current_time(), *origin, undoable, undoes)
        detail = "Undid" if undoes else ""
        EventLog(self._database).add(specimen_id, Action.CHANGED, detail, author=origin[-1], edit_id=undoes or edit_id)
        return edit_id

    def append(
        self, specimen_id: str, changes: Iterable[FieldChange], context: EditContext = NO_CONTEXT, undoable: bool = True
    ) -> int:
        """Store one edit durably, raise the specimen's revision, and return the edit's id."""
        with self._database.transaction(write=True) as db:
            edit_id = self._insert(specimen_id, context, undoable)
            db.executemany(
                f"INSERT INTO changes (edit, specimen, {_CHANGE_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)",
                [(edit_id, None if change.file else specimen_id, *vars(change).values()) for change in changes],
            )
            return edit_id

    def undo(self, specimen_id: str, edit_id: int, context: EditContext = NO_CONTEXT) -> None:
        """Revert the changes of an edit that apply to this specimen now. Those that moved with a file stay."""
        with self._database.transaction(write=True):
            undo_id = self._insert(specimen_id, context, undoable=False, undoes=edit_id)
            sql = f"UPDATE changes SET undone_by = ?3 WHERE edit = ?2 AND undone_by IS NULL AND {_OF_SPECIMEN}"
            self._database.execute(sql, specimen_id, edit_id, undo_id)

    def revert(self, specimen_id: str, as_of: int, context: EditContext) -> int:
        """Restore the changes that were active at the edit id `as_of`. Returns the id of the reverting edit."""
        with self._database.transaction(write=True):
            undo_id = self._insert(specimen_id, context, undoable=False)
            sql = f"""UPDATE changes SET undone_by = iif({IS_ACTIVE}, NULL, coalesce(undone_by, ?3))
                WHERE {_OF_SPECIMEN}"""
            self._database.execute(sql, specimen_id, as_of, undo_id)
            return undo_id

    def get_latest_id(self) -> int:
        """Return the id of the store's newest edit, or 0."""
        return self._database.query("SELECT coalesce(max(id), 0) FROM edits")[0][0]

    def get_latest_undoable(self, specimen_id: str, after_edit_id: int) -> StoredEdit | None:
        sql = f"""SELECT id, idempotency_key FROM changes JOIN edits ON id = edit
            WHERE {_OF_SPECIMEN} AND undone_by IS NULL AND undoable AND id > ?2 ORDER BY id DESC LIMIT 1"""
        return next(itertools.starmap(StoredEdit, self._database.query(sql, specimen_id, after_edit_id)), None)

    def _select_changes(self, condition: str, *values: object) -> list[FieldChange]:
        sql = f"SELECT {_CHANGE_COLUMNS} FROM changes WHERE {condition} ORDER BY rowid"
        return [FieldChange(Topic(topic), *columns) for topic, *columns in self._database.query(sql, *values)]

    def list_changes(self, specimen_id: str, as_of: int = LATEST) -> list[FieldChange]:
        """Return the changes that were active at the edit id `as_of`, oldest first."""
        return self._select_changes(f"{_OF_SPECIMEN} AND {IS_ACTIVE}", specimen_id, as_of)

    def list_edit_changes(self, specimen_id: str, edit_id: int) -> list[FieldChange]:
        """Return the changes of one edit that apply to this specimen, undone or not."""
        return self._select_changes(f"edit = ?2 AND {_OF_SPECIMEN}", specimen_id, edit_id)

    def list_all_changes(self, edit_id: int) -> list[FieldChange]:
        """Return the changes of one edit, including those that were undone or moved to another specimen."""
        return self._select_changes("edit = ?", edit_id)

    def list_concurrent_changes(self, specimen_id: str, context: EditContext) -> list[FieldChange]:
        """Return the changes that other clients made or undid after `context.base_revision`."""
        condition = f"""{_OF_SPECIMEN} AND EXISTS (SELECT 1 FROM edits WHERE id IN (edit, undone_by)
            AND revision > ?2 AND (client_id != ?3 OR client_id = ''))"""
        return self._select_changes(condition, specimen_id, context.base_revision, context.client_id)

    def has_type(self, specimen_id: str, cell_types: Iterable[str]) -> bool:
        """Return whether a cell of the specimen was ever given one of `cell_types`."""
        sql = f"""SELECT 1 FROM changes WHERE file IN ({_FILE_IDS}) AND field = 'cell_type'
            AND value IN (SELECT value FROM json_each(?2)) LIMIT 1"""
        return bool(self._database.query(sql, specimen_id, to_json(list(cell_types))))

    def list_specimens_with_type(self, cell_type: str) -> list[str]:
        """Return the ids of the specimens in which a cell was ever given this type."""
        sql = """SELECT DISTINCT specimen FROM files
            WHERE id IN (SELECT file FROM changes WHERE field = 'cell_type' AND value = ?)"""
        return [specimen for (specimen,) in self._database.query(sql, cell_type)]

    def list_corrections(self, specimen_id: str, as_of: int = LATEST) -> list[Correction]:
        """Return the active changes to white cells, grouped by edit and cell, oldest first."""
        sql = f"""SELECT edit, file, target, field, value FROM changes
            WHERE file IN ({_FILE_IDS}) AND topic = 'cell' AND {IS_ACTIVE} ORDER BY rowid"""
        corrections: list[Correction] = []
        previous = None
        for edit_id, file_id, cell_id, field, value in self._database.query(sql, specimen_id, as_of):
            if previous != (edit_id, cell_id) or field in corrections[-1].changes:
                corrections.append(Correction(file_id, cell_id, {}))
                previous = edit_id, cell_id
            if field:
                corrections[-1].changes[field] = value
        return corrections

    def list_decisions(self, specimen_id: str, as_of: int = LATEST) -> list[FieldChange]:
        """Return the latest active change to each target and field, except those of the topic CELL."""
        changes = self._select_changes(f"{_OF_SPECIMEN} AND topic != 'cell' AND {IS_ACTIVE}", specimen_id, as_of)
        return list({(change.topic, change.target, change.field): change for change in changes}.values())

    def _get_values(self, specimen_id: str, topic: Topic) -> dict[str, str]:
        sql = "SELECT field, value FROM changes WHERE specimen = ? AND topic = ? AND undone_by IS NULL ORDER BY rowid"
        return dict(self._database.query(sql, specimen_id, topic))

    def get_details(self, specimen_id: str) -> Details:
        members = (f'"{field}":{value}' for field, value in self._get_values(specimen_id, Topic.DETAILS).items())
        return from_json("{" + ",".join(members) + "}", Details)

    def get_comment(self, specimen_id: str) -> str:
        return self._get_values(specimen_id, Topic.COMMENT).get("", "")

    def mark_viewed(self, cell_ids: Iterable[str]) -> None:
        with self._database.transaction(write=True) as db:
            db.executemany("INSERT OR IGNORE INTO seen VALUES (?)", [(cell_id,) for cell_id in cell_ids])

    def list_viewed_cells(self, specimen_id: str) -> set[str]:
        """Return the ids of the cells that were displayed, or corrected outside the app."""
        sql = f"""SELECT cell_id FROM cells JOIN seen USING (cell_id)
            WHERE image IN (SELECT id FROM images WHERE file IN ({_FILE_IDS}))
            UNION SELECT target FROM changes JOIN edits ON id = edit
            WHERE file IN ({_FILE_IDS}) AND topic = 'cell' AND client_id = ''"""
        return {cell_id for (cell_id,) in self._database.query(sql, specimen_id)}


@dataclass(frozen=True)
class CellEdit:
    edit_id: int  # ids increase with time
    changes: dict[str, str]  # by column
    idempotency_key: str
    undone_by: int  # the id of the edit that undid it, or 0


def get_last_edit_times(database: Database) -> dict[str, str]:
    """Return the time of each specimen's latest edit, by specimen id."""
    return dict(database.query("SELECT specimen, max(time) FROM edits GROUP BY specimen"))


def list_cell_edits(database: Database, specimen_id: str) -> dict[str, list[CellEdit]]:
    """Return every correction of a specimen's cells, undone or not, by cell id and oldest first."""
    sql = f"""SELECT target, edit, json_group_object(field, value) FILTER (WHERE field != ''),
        coalesce(idempotency_key, ''), coalesce(undone_by, 0) FROM changes JOIN edits ON edits.id = edit
        WHERE file IN ({_FILE_IDS}) AND topic = 'cell' GROUP BY edit, target ORDER BY edit"""
    edits = defaultdict(list)
    for cell_id, edit, changes, idempotency_key, undone_by in database.query(sql, specimen_id):
        edits[cell_id].append(CellEdit(edit, from_json(changes, dict[str, str]), idempotency_key, undone_by))
    return dict(edits)


def get_cell_specimen_ids(database: Database, cell_ids: Iterable[str]) -> dict[str, str]:
    """Return the id of the active specimen that contains each of `cell_ids`, omitting unknown cells."""
    sql = """SELECT cell_id, specimen FROM cells JOIN images ON images.id = image JOIN files ON files.id = file
        JOIN specimens ON specimens.id = specimen
        WHERE cell_id IN (SELECT value FROM json_each(?)) AND finished AND state != 'reassigned' AND NOT removed"""
    return dict(database.query(sql, to_json([cell_id for cell_id in cell_ids if cell_id.isascii()])))
