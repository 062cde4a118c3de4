"""The analyser's recent results, each of which waits for a film with its accession or is attached to one."""

import hashlib
from dataclasses import dataclass

from bloodfilm.domain.details import Details
from bloodfilm.store.database import Database, from_json, to_json

_IS_ON_OPEN_FILM = "EXISTS (SELECT 1 FROM specimens WHERE specimens.id = specimen AND NOT sealed)"
# SQLite uses the partial index `changes_by_accession` only if a query repeats its condition.
_ACCESSION_CHANGES = "changes WHERE field = 'accession' AND value = {} COLLATE NOCASE AND undone_by IS NULL"


@dataclass(frozen=True)
class AnalyserResult:
    id: int
    time: str  # of receipt
    details: Details  # only the accession, if it arrived with an error
    error: str
    specimen: str | None  # the film that has its counts or, with a `note`, that was refused them
    attached_fields: tuple[str, ...] | None  # the counts that it gave to `specimen`; None unless it is attached
    note: str


class AnalyserResults:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _select(self, condition: str, *values: object) -> list[AnalyserResult]:
        sql = f"""SELECT json_object('id', id, 'time', time, 'details', json(details), 'error', error, 'note', note,
            'specimen', specimen, 'attached_fields', json(attached_fields))
            FROM analyser_results WHERE {condition} ORDER BY time, id"""
        return [from_json(record, AnalyserResult) for (record,) in self._database.query(sql, *values)]

    def add(self, details: Details, error: str, time: str, message_id: str = "") -> bool:
        """Store a result and return True, unless an equal one with the same `message_id` was ever stored."""
        digest = hashlib.sha256((to_json([details.get_known_values(), error]) + message_id).encode()).digest()[:16]
        with self._database.transaction(write=True) as db:
            if is_new := bool(db.execute("INSERT OR IGNORE INTO analyser_digests VALUES (?)", (digest,)).rowcount):
                sql = "INSERT INTO analyser_results (time, details, error) VALUES (?, ?, ?)"
                db.execute(sql, (time, to_json(details), error))
        return is_new

    def set_error(self, result_id: int, error: str) -> None:
        self._database.execute("UPDATE analyser_results SET error = ? WHERE id = ?", error, result_id)

    def save(self, result: AnalyserResult) -> None:
        sql = "UPDATE analyser_results SET specimen = ?, attached_fields = ?, note = ? WHERE id = ?"
        self._database.execute(sql, result.specimen, to_json(result.attached_fields), result.note, result.id)

    def list_all(self) -> list[AnalyserResult]:
        return self._select("1")

    def list_by_accession(self, accession: str) -> list[AnalyserResult]:
        return self._select("details ->> 'accession' = ? COLLATE NOCASE", accession)

    def list_unsettled(self) -> list[AnalyserResult]:
        """Return the results that are on an unsealed film, or that one may take, or that are new to a sealed one."""
        changes = _ACCESSION_CHANGES.format("details -> 'accession'")
        has_film = f"EXISTS (SELECT 1 FROM {changes} AND ({_IS_ON_OPEN_FILM} OR analyser_results.specimen IS NULL))"
        return self._select(f"{_IS_ON_OPEN_FILM} OR (attached_fields = 'null' AND {has_film})")

    def find_specimens(self, accession: str) -> list[str]:
        """Return the ids of the specimens that have `accession`, or had it earlier."""
        sql = f"SELECT DISTINCT specimen FROM {_ACCESSION_CHANGES.format('?')}"
        return [specimen_id for (specimen_id,) in self._database.query(sql, to_json(accession))]

    def get_notes(self) -> dict[str, str]:
        """Return the note of each specimen's newest result. Signing settles the note of an attached result."""
        sql = f"""SELECT specimen, iif(attached_fields = 'null' OR {_IS_ON_OPEN_FILM}, note, '')
            FROM analyser_results WHERE specimen NOT NULL ORDER BY time, id"""
        return {specimen_id: note for specimen_id, note in dict(self._database.query(sql)).items() if note}

    def count_waiting(self) -> int:
        return self._database.query("SELECT count(*) FROM analyser_results WHERE specimen IS NULL")[0][0]

    def get_latest_time(self) -> str:
        return self._database.query("SELECT coalesce(max(time), '') FROM analyser_results")[0][0]

    def delete_older(self, time: str) -> None:
        """Delete the results received before `time`, except those on an unsealed film."""
        self._database.execute(
            f"DELETE FROM analyser_results WHERE time < ? AND (specimen IS NULL OR NOT {_IS_ON_OPEN_FILM})", time
        )

    def delete(self, result_id: int) -> None:
        self._database.execute("DELETE FROM analyser_results WHERE id = ?", result_id)
