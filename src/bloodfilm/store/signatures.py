"""Signatures, which seal a specimen, and amendments, which unseal it. A signed version never changes."""

import itertools
import zlib

from bloodfilm.domain.accounts import Action, get_author
from bloodfilm.domain.report import Amendment, Signature
from bloodfilm.store.database import Database, from_json, get_current_time, to_json
from bloodfilm.store.events import EventLog
from bloodfilm.store.specimens import Specimens


class Signatures:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._events = EventLog(database)

    def _set_sealed(self, specimen_id: str, sealed: bool) -> None:
        self._database.execute(
            "UPDATE specimens SET sealed = ?, version = version + 1 WHERE id = ?", sealed, specimen_id
        )

    def add(self, specimen_id: str, signature: Signature, token: str) -> None:
        """Store a signed version, and seal the specimen."""
        report = to_json(signature.report) if signature.report else None
        with self._database.transaction(write=True):
            self._database.execute(
                "INSERT INTO signatures VALUES (?, ?, ?, ?, ?, ?, NULL, ?, ?, ?)",
                *(specimen_id, signature.version, signature.name, signature.time, token, report),
                *(signature.reason, signature.last_edit, to_json(signature.utc_offsets)),
            )
            detail = f"Version {signature.version}"
            self._events.add(specimen_id, Action.SIGNED, detail, author=signature.name, time=signature.time)
            self._set_sealed(specimen_id, True)

    def list_by_specimen(self, specimen_id: str) -> list[Signature]:
        """Return a specimen's signatures, oldest first."""
        sql = """SELECT json_object('version', version, 'name', name, 'time', time, 'report', json(report),
            'reason', reason, 'last_edit', last_edit, 'utc_offsets', json(utc_offsets), 'first_signer', coalesce((
                SELECT author FROM events INDEXED BY events_by_specimen
                WHERE events.specimen = ?1 AND action = 'first_signed' AND reference = token
                AND instr(name, author || ' and ') = 1), ''))
            FROM signatures WHERE specimen = ?1 ORDER BY version"""
        return [from_json(record, Signature) for (record,) in self._database.query(sql, specimen_id)]

    def get_token(self, specimen_id: str) -> str:
        """Return the token of the conclusion that was signed last."""
        sql = "SELECT token FROM signatures WHERE specimen = ? ORDER BY version DESC LIMIT 1"
        return self._database.query(sql, specimen_id)[0][0]

    def get_last_signed_edit(self, specimen_id: str) -> int:
        """Return `last_edit` of the latest signature, or 0."""
        sql = "SELECT coalesce(max(last_edit), 0) FROM signatures WHERE specimen = ?"
        return self._database.query(sql, specimen_id)[0][0]

    def is_sealed(self, specimen_id: str) -> bool:
        """Return whether the specimen is signed and has no open amendment."""
        return bool(self._database.query("SELECT 1 FROM specimens WHERE id = ? AND sealed", specimen_id))

    def get_amendment(self, specimen_id: str) -> Amendment | None:
        """Return the specimen's open amendment, if any."""
        sql = """SELECT reason, author, time FROM amendments JOIN specimens ON specimens.id = specimen
            WHERE specimen = ? AND NOT sealed ORDER BY amendments.id DESC LIMIT 1"""
        return next(itertools.starmap(Amendment, self._database.query(sql, specimen_id)), None)

    def open_amendment(self, specimen_id: str, reason: str, author: str) -> None:
        sql = """INSERT INTO amendments (specimen, version, reason, author, time)
            SELECT ?1, max(version), ?2, ?3, ?4 FROM signatures WHERE specimen = ?1"""
        with self._database.transaction(write=True):
            self._database.execute(sql, specimen_id, reason, author or get_author(), get_current_time())
            self._events.add(specimen_id, Action.AMENDED, reason, author=author)
            self._database.execute("DELETE FROM sessions WHERE specimen = ?", specimen_id)  # signing ended these links
            self._set_sealed(specimen_id, False)
            Specimens(self._database).revise(specimen_id)

    def discard_amendment(self, specimen_id: str, reverting_edit_id: int) -> None:
        sql = "UPDATE amendments SET discarded_by = ? WHERE id = (SELECT max(id) FROM amendments WHERE specimen = ?)"
        with self._database.transaction(write=True):
            self._database.execute(sql, reverting_edit_id, specimen_id)
            self._events.add(specimen_id, Action.AMENDMENT_DISCARDED)
            self._set_sealed(specimen_id, True)

    def load_page(self, specimen_id: str, version: int) -> str | None:
        """Return a signed report's HTML. A version from format 1 has none until it is first published."""
        sql = "SELECT page FROM signatures WHERE specimen = ? AND version = ? AND page IS NOT NULL"
        rows = self._database.query(sql, specimen_id, version)
        return zlib.decompress(rows[0][0]).decode() if rows else None

    def set_page(self, specimen_id: str, version: int, page: str) -> None:
        sql = "UPDATE signatures SET page = ? WHERE specimen = ? AND version = ? AND page IS NULL"
        self._database.execute(sql, zlib.compress(page.encode(), 1), specimen_id, version)
