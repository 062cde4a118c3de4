"""Deleting specimens from every table, and a patient's identifiers from the history of other specimens."""

import re
import sqlite3
from collections.abc import Collection, Generator
from contextlib import contextmanager
from dataclasses import replace

from bloodfilm.domain.details import Details
from bloodfilm.store.database import Database, from_json, to_json
from bloodfilm.store.store import Store

ERASED = "(erased)"
_IDS = "(SELECT value FROM json_each(:ids))"
_FILE_IDS = f"(SELECT id FROM files WHERE specimen IN {_IDS})"
# Another specimen's rows for the same photos, which a person reassigned to an erased specimen.
_COPY_IDS = f"""(SELECT id FROM files WHERE state = 'reassigned' AND specimen NOT IN {_IDS}
    AND digest IN (SELECT digest FROM files WHERE specimen IN {_IDS} AND shows_blood))"""
_IS_ERASED_ARRANGEMENT = f"EXISTS (SELECT 1 FROM json_each(record, '$.specimens') WHERE key IN {_IDS})"
_DELETIONS = (
    f"""DELETE FROM seen WHERE cell_id IN
        (SELECT cell_id FROM cells JOIN images ON images.id = image WHERE file IN {_FILE_IDS})""",
    f"DELETE FROM images WHERE file IN {_COPY_IDS} AND id NOT IN (SELECT image FROM signed_images)",
    f"DELETE FROM changes WHERE file IN {_FILE_IDS} OR specimen IN {_IDS}",
    # An edit stays if some of its changes moved, with their file, to a specimen that is not erased.
    f"""UPDATE edits SET specimen = files.specimen FROM changes JOIN files ON files.id = changes.file
        WHERE edits.specimen IN {_IDS} AND edits.id IN (changes.edit, changes.undone_by)""",
    f"UPDATE edits SET undoes = NULL WHERE undoes IN (SELECT id FROM edits WHERE specimen IN {_IDS})",
    f"UPDATE events SET edit = NULL WHERE edit IN (SELECT id FROM edits WHERE specimen IN {_IDS})",
    # A merge or a split names both specimens in the history of each.
    f"""UPDATE events SET detail = replace(detail, record ->> 'description', '{ERASED}')
        FROM arrangements, json_each(record, '$.specimens') AS member
        WHERE {_IS_ERASED_ARRANGEMENT} AND specimen = member.key AND instr(detail, record ->> 'description')""",
    f"DELETE FROM arrangements WHERE {_IS_ERASED_ARRANGEMENT}",
    "DELETE FROM meta WHERE EXISTS (SELECT 1 FROM json_each(:ids) AS ids WHERE instr(meta.key, ids.value))",
    "DELETE FROM meta WHERE key = 'unreached'",  # input paths, which may hold a name
)
_FREE_TEXT_COLUMNS = (("signatures", "reason"), ("amendments", "reason"), ("deliveries", "error"), ("events", "detail"))
_MACHINE_TABLES = ("cells", "images", "objects", "seen", "models")  # large, and without typed text
_HISTORY_BLANKS = {"patient_name": ERASED, "birth_date": "", "clinical_details": ""}


@contextmanager
def open_erasing_transaction(database: Database) -> Generator[sqlite3.Connection]:
    """A write transaction without the append-only triggers, in which foreign keys are checked only at the commit."""
    with database.transaction(write=True) as db:
        triggers = db.execute("SELECT name, sql FROM sqlite_schema WHERE type = 'trigger'").fetchall()
        db.execute("PRAGMA defer_foreign_keys = ON")
        for name, _ in triggers:
            db.execute(f'DROP TRIGGER "{name}"')
        yield db
        for _, sql in triggers:
            db.execute(sql)


def _list_columns(database: Database) -> list[tuple[str, str, str]]:
    """Return (table, column, type) for every column of the store."""
    sql = """SELECT tables.name, columns.name, columns.type FROM sqlite_schema AS tables,
        pragma_table_info(tables.name) AS columns WHERE tables.type = 'table'"""
    return database.query(sql)


def list_copy_paths(database: Database, specimen_ids: Collection[str]) -> list[str]:
    """Return the paths at which other specimens recorded photos that were then reassigned to `specimen_ids`."""
    with database.transaction() as db:
        rows = db.execute(f"SELECT path FROM files WHERE id IN {_COPY_IDS}", {"ids": to_json(list(specimen_ids))})
        return [database.unpack_path(path) for (path,) in rows]


def list_other_paths(database: Database, specimen_ids: Collection[str]) -> set[str]:
    """Return the paths of the files that belong to any other specimen."""
    with database.transaction() as db:
        sql = f"SELECT path FROM files WHERE specimen NOT IN {_IDS} AND id NOT IN {_COPY_IDS}"
        return {database.unpack_path(path) for (path,) in db.execute(sql, {"ids": to_json(list(specimen_ids))})}


def list_signed_image_holders(database: Database, specimen_ids: Collection[str]) -> list[str]:
    """Return the other specimens whose signed version has an image that is now in one of `specimen_ids`."""
    with database.transaction() as db:
        sql = f"""SELECT DISTINCT specimen FROM signed_images JOIN images ON images.id = image
            WHERE file IN {_FILE_IDS} AND specimen NOT IN {_IDS}"""
        return [specimen_id for (specimen_id,) in db.execute(sql, {"ids": to_json(list(specimen_ids))})]


def list_specimens_with_patient_id(database: Database, patient_id: str) -> list[str]:
    """Return the specimens, removed or not, that have `patient_id` or ever had it."""
    sql = "SELECT DISTINCT specimen, value ->> '$' FROM changes WHERE topic = 'details' AND field = 'patient_id'"
    patient = Details(patient_id=patient_id)
    rows = database.query(sql)
    return list({id_: None for id_, value in rows if patient.list_matches(Details(patient_id=value), ("patient_id",))})


def delete_specimens(database: Database, specimen_ids: Collection[str]) -> None:
    """Delete the rows of `specimen_ids` from each table with a `specimen` column, and all that depends on them."""
    values = {"ids": to_json(list(specimen_ids))}
    with open_erasing_transaction(database) as db:
        for sql in _DELETIONS:
            db.execute(sql, values)
        for table, column, _ in _list_columns(database):
            if column == "specimen":
                db.execute(f'DELETE FROM "{table}" WHERE specimen IN {_IDS}', values)
        db.execute(f"DELETE FROM specimens WHERE id IN {_IDS}", values)


def _redact_details(details: Details, current: Details, identifiers: Collection[str]) -> Details:
    """An identifier becomes ERASED, not empty, so that the specimen's retractions and message ids stay the same."""
    blanks = _HISTORY_BLANKS | {
        field: ERASED for field in ("patient_id", "accession") if getattr(details, field).casefold() in identifiers
    }
    superseded = {
        field: blank for field, blank in blanks.items() if getattr(details, field) not in ("", getattr(current, field))
    }
    return replace(details, **superseded)


def redact_history(store: Store, specimen_id: str, identifiers: Collection[str], pattern: re.Pattern[str]) -> None:
    """Remove a patient from a specimen that was once filed under that patient. Its signed pages are rendered again.

    Args:
        store: The store that holds the specimen.
        specimen_id: A specimen that now belongs to someone else.
        identifiers: The patient's case-folded IDs and accessions.
        pattern: Matches the patient's identifiers and each word of the name, in the reason for an amendment.
    """
    current = store.edits.get_details(specimen_id)
    with open_erasing_transaction(store.database) as db:
        sql = "SELECT rowid, field, value FROM changes WHERE specimen = ? AND topic = 'details'"
        for row_id, field, value in db.execute(sql, (specimen_id,)).fetchall():
            redacted = _redact_details(from_json(f'{{"{field}":{value}}}', Details), current, identifiers)
            db.execute("UPDATE changes SET value = ? WHERE rowid = ?", (to_json(getattr(redacted, field)), row_id))
        for signature in store.signatures.list_by_specimen(specimen_id):
            if report := signature.report:
                redacted_report = replace(report, details=_redact_details(report.details, current, identifiers))
                sql = "UPDATE signatures SET report = ?, page = NULL WHERE specimen = ? AND version = ?"
                db.execute(sql, (to_json(redacted_report), specimen_id, signature.version))
        for table, column in _FREE_TEXT_COLUMNS:
            sql = f"SELECT rowid, {column} FROM {table} WHERE specimen = ?"
            for row_id, text in db.execute(sql, (specimen_id,)).fetchall():
                db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (pattern.sub(ERASED, text), row_id))
        db.execute("DELETE FROM published WHERE specimen = ?", (specimen_id,))
        store.specimens.touch(specimen_id)


def find_mentions(database: Database, pattern: re.Pattern[str]) -> set[str]:
    """Return the id of each specimen with stored text or a path that matches `pattern`, and "" for other rows."""
    columns = _list_columns(database)
    owners = {table: "specimen" for table, column, _ in columns if column == "specimen"} | {"specimens": "id"}
    specimen_ids = set()
    for table, column, column_type in columns:
        if table not in _MACHINE_TABLES and (column_type == "TEXT" or column in ("path", "folder")):
            sql = (
                f'SELECT {owners.get(table, "NULL")}, CAST("{column}" AS BLOB) FROM "{table}" WHERE "{column}" != \'\''
            )
            rows = database.query(sql)
            specimen_ids |= {owner or "" for owner, text in rows if pattern.search(text.decode(errors="replace"))}
    return specimen_ids
