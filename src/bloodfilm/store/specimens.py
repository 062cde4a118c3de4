"""The specimens of a store."""

import hashlib
import itertools
from collections.abc import Collection, Iterable
from dataclasses import fields

from bloodfilm.domain.accounts import Action
from bloodfilm.domain.errors import BloodfilmError, SealedSpecimenError
from bloodfilm.domain.specimen import Settings, Specimen, to_natural_sort_key
from bloodfilm.store.database import Database, from_json, get_current_time, to_json
from bloodfilm.store.events import EventLog

_COLUMNS = ", ".join(field.name for field in fields(Specimen))


def _compute_id(seed: str, attempt: int) -> str:
    return "s" + hashlib.sha256(f"{attempt}:{seed}".encode()).hexdigest()[:12]


def check_unsealed(database: Database, specimen_id: str) -> None:
    """Raise SealedSpecimenError if the specimen is sealed. Every write that could alter a report calls this."""
    for (name,) in database.query("SELECT name FROM specimens WHERE id = ? AND sealed", specimen_id):
        raise SealedSpecimenError(name)


class Specimens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _select(self, condition: str, *values: object) -> list[Specimen]:
        rows = self._database.query(f"SELECT {_COLUMNS} FROM specimens WHERE {condition} ORDER BY rowid", *values)
        return [self._decode_row(*row) for row in rows]

    def _decode_row(
        self,
        specimen_id: str,
        name: str,
        label: str,
        pinned: int,
        directory: bytes,
        settings: str,
        model: str,
        created: str,
        drawn: int,
        removed: int,
        revision: int,
        version: int,
        sealed: int,
    ) -> Specimen:
        return Specimen(
            id=specimen_id,
            name=name,
            label=label,
            pinned=bool(pinned),
            folder=self._database.unpack_path(directory),
            settings=from_json(settings, Settings),
            model=model,
            created=created,
            drawn=bool(drawn),
            removed=bool(removed),
            revision=revision,
            version=version,
            sealed=bool(sealed),
        )

    def list_all(self, removed: bool = False) -> list[Specimen]:
        """Return the active specimens, or the removed ones if `removed`, in natural order of name."""
        return sorted(self._select("removed = ?", removed), key=lambda specimen: to_natural_sort_key(specimen.name))

    def count_active(self) -> int:
        return self._database.query("SELECT count(*) FROM specimens WHERE NOT removed")[0][0]

    def get_latest_model(self) -> str:
        """Return the model identity of the newest specimen, or an empty string if there is no specimen."""
        rows = self._database.query("SELECT model FROM specimens ORDER BY rowid DESC LIMIT 1")
        return rows[0][0] if rows else ""

    def list_signed_real_ids(self) -> list[str]:
        """Return the ids of the sealed specimens that are not drawn, in order of creation."""
        sql = "SELECT json_group_array(id) FROM specimens WHERE sealed AND NOT drawn AND NOT removed"
        return from_json(self._database.query(sql)[0][0], list[str])

    def get_stamps(self, signed_suffix: str, draft_suffix: str, ids: Collection[str] | None = None) -> dict[str, str]:
        """Return each active specimen's version with a suffix, by id, for `ids` or else for all, in any order."""
        # One row, since every row that is fetched releases the GIL and must then wait for it.
        sql = "SELECT json_group_object(id, version || iif(sealed, ?, ?)) FROM specimens WHERE NOT removed"
        values = [signed_suffix, draft_suffix]
        if ids is not None:
            sql += " AND id IN (SELECT value FROM json_each(?))"
            values.append(to_json(list(ids)))
        return from_json(self._database.query(sql, *values)[0][0], dict[str, str])

    def list_active_ids(self) -> list[str]:
        """Return the ids of the active specimens, in natural order of name."""
        rows = self._database.query("SELECT id, name FROM specimens WHERE NOT removed")
        return [specimen_id for specimen_id, name in sorted(rows, key=lambda row: to_natural_sort_key(row[1]))]

    def get(self, specimen_id: str) -> Specimen:
        if not (specimens := self._select("id = ?", specimen_id)):
            raise BloodfilmError("that specimen is not in this analysis")
        return specimens[0]

    def get_active(self, specimen_id: str) -> Specimen:
        """Return the specimen. Raises BloodfilmError if it is removed."""
        if (specimen := self.get(specimen_id)).removed:
            raise BloodfilmError(f"{specimen.name} has been removed, or merged into another specimen")
        return specimen

    def find_by_name(self, name: str) -> Specimen | None:
        return next(iter(self._select("name = ? AND NOT removed", name)), None)

    def find_by_seed(self, seed: str) -> Specimen | None:
        """Return the first specimen that was created with `seed`."""
        return next(iter(self._select("id = ?", _compute_id(seed, 0))), None)

    def list_in_directory(self, directory: str) -> list[Specimen]:
        return self._select("folder = ?", self._database.pack_path(directory)) if directory else []

    def choose_unique_name(self, candidates: Iterable[str], specimen_id: str = "") -> str:
        """Return the first of `candidates` that no other specimen has, or else the first with a numeric suffix."""
        candidates = list(candidates)
        numbered = (f"{candidates[0]} ({number})" for number in itertools.count(2))
        for name in itertools.chain(candidates, numbered):
            existing = self.find_by_name(name)
            if existing is None or existing.id == specimen_id:
                break
        return name

    def create(
        self, seed: str, name: str, label: str, directory: str, settings: Settings, model: str, time: str = ""
    ) -> Specimen:
        """Create a specimen. Its id derives from `seed`, so that a run is reproducible."""
        for attempt in itertools.count():
            specimen_id = _compute_id(seed, attempt)
            if not self._select("id = ?", specimen_id):
                break
        self._database.execute(
            """INSERT INTO specimens (id, name, label, pinned, folder, settings, model, created, drawn)
            VALUES (?, ?, ?, 0, ?, ?, ?, ?, 0)""",
            *(
                specimen_id,
                name,
                label,
                self._database.pack_path(directory),
                to_json(settings),
                model,
                time or get_current_time(),
            ),
        )
        EventLog(self._database).add(specimen_id, Action.ADDED, "The specimen", time=time)
        return self.get(specimen_id)

    def save(self, specimen: Specimen) -> None:
        """Store the specimen's names, directory, settings, model and flags."""
        stored = self.get(specimen.id)
        is_altered = any(getattr(specimen, name) != getattr(stored, name) for name in ("settings", "model", "drawn"))
        if is_altered or (specimen.removed and not stored.removed):
            check_unsealed(self._database, specimen.id)
        self._database.execute(
            """UPDATE specimens SET name = ?, label = ?, pinned = ?, folder = ?, settings = ?, model = ?,
            drawn = ?, removed = ?, version = version + 1 WHERE id = ?""",
            *(specimen.name, specimen.label, specimen.pinned, self._database.pack_path(specimen.folder)),
            *(to_json(specimen.settings), specimen.model, specimen.drawn, specimen.removed, specimen.id),
        )

    def revise(self, specimen_id: str) -> None:
        """Record a change to an input of the report. Revisions are ordered across specimens, because edits move."""
        check_unsealed(self._database, specimen_id)
        sql = """UPDATE specimens SET revision = (SELECT max(revision) + 1 FROM specimens), version = version + 1
            WHERE id = ?"""
        self._database.execute(sql, specimen_id)

    def touch(self, specimen_id: str) -> None:
        """Record a change that affects only how the specimen is displayed, such as a file's name."""
        self._database.execute("UPDATE specimens SET version = version + 1 WHERE id = ?", specimen_id)

    def mark_started(self, specimen_id: str) -> None:
        """Record that the review has begun."""
        sql = "UPDATE specimens SET started = 1, version = version + 1 WHERE id = ? AND NOT started"
        self._database.execute(sql, specimen_id)

    def is_started(self, specimen_id: str) -> bool:
        return bool(self._database.query("SELECT 1 FROM specimens WHERE id = ? AND started", specimen_id))
