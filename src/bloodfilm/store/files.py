"""The files of a store's specimens, identified by content digest."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from bloodfilm.io.images.sources import Source, read_stamp
from bloodfilm.store.database import Database, to_json
from bloodfilm.store.events import EventLog
from bloodfilm.store.specimens import Specimens, check_unsealed

_COLUMNS = "id, specimen, key, digest, name, path, stamp, state, error, shows_blood"


class FileState(StrEnum):
    PENDING = "pending"  # to be observed; any earlier images remain valid until then
    OBSERVED = "observed"
    FAILED = "failed"
    ELSEWHERE = "elsewhere"  # found in this specimen's directory, but held by another specimen; not observed here
    REASSIGNED = "reassigned"  # a person assigned it to another specimen; the row stops later runs from adding it again


@dataclass(frozen=True, slots=True)
class StoredFile:
    id: int
    specimen: str
    key: str
    digest: str  # empty if it could not be read
    name: str
    path: str  # the last known path; empty for an array
    stamp: str  # the size and change times at that path
    state: FileState
    error: str
    shows_blood: bool

    @property
    def is_at_stored_path(self) -> bool:
        """Whether the file is unmodified at its last known path."""
        return bool(self.stamp) and read_stamp(self.path) == self.stamp


class FileRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _select(self, condition: str, *values: object) -> list[StoredFile]:
        unpack = self._database.unpack_path
        return [
            StoredFile(
                file_id, specimen, key, digest, name, unpack(path), stamp, FileState(state), error, bool(shows_blood)
            )
            for file_id, specimen, key, digest, name, path, stamp, state, error, shows_blood in self._database.query(
                f"SELECT {_COLUMNS} FROM files WHERE {condition} ORDER BY id", *values
            )
        ]

    def get(self, file_id: int) -> StoredFile:
        return self._select("id = ?", file_id)[0]

    def list_for_specimen(self, specimen_id: str) -> list[StoredFile]:
        return self._select("specimen = ?", specimen_id)

    def exists(self, file_id: int) -> bool:
        return bool(self._select("id = ?", file_id))

    def find_specimens_with(self, digests: Iterable[str]) -> list[str]:
        """Return the specimens that have any of `digests` as an image of blood. Blank images identify no film."""
        sql = "SELECT DISTINCT specimen FROM files WHERE digest IN (SELECT value FROM json_each(?)) AND shows_blood"
        rows = self._database.query(f"{sql} AND state != ?", to_json(list(digests)), FileState.REASSIGNED)
        return sorted(specimen for (specimen,) in rows)

    def get_unreachable_paths(self) -> dict[str, str]:
        """Return the cause for each input path that the last run could not access."""
        return self._database.get_meta("unreached", dict[str, str]) or {}

    def set_unreachable_paths(self, causes: dict[str, str]) -> None:
        if causes != self.get_unreachable_paths():
            self._database.set_meta("unreached", causes)

    def list_missing(self, specimen_id: str) -> list[str]:
        """Return the names of the files that were announced for a specimen and have not arrived."""
        return self._database.get_meta(f"expected_files:{specimen_id}", list[str]) or []

    def expect_files(self, specimen_id: str, names: Iterable[str]) -> None:
        """Record files before their upload starts. They block signing until `dismiss_missing` removes them."""
        with self._database.transaction(write=True):
            check_unsealed(self._database, specimen_id)
            self._set_missing(specimen_id, list(dict.fromkeys([*self.list_missing(specimen_id), *names])))

    def dismiss_missing(self, specimen_id: str, names: Iterable[str]) -> None:
        """Stop expecting these files, because they arrived or a person gave them up."""
        dismissed = set(names)
        with self._database.transaction(write=True):
            self._set_missing(specimen_id, [name for name in self.list_missing(specimen_id) if name not in dismissed])

    def _set_missing(self, specimen_id: str, names: list[str]) -> None:
        if names != self.list_missing(specimen_id):
            self._database.set_meta(f"expected_files:{specimen_id}", names)
            Specimens(self._database).touch(specimen_id)

    def list_shared(self, specimen_id: str) -> list[tuple[int, str]]:
        """Return (file id, other specimen id) for each image of blood that another specimen also has."""
        sql = """SELECT DISTINCT own.id, other.specimen FROM files AS own
            JOIN files AS other ON other.digest = own.digest AND other.specimen != own.specimen
            JOIN specimens ON specimens.id = other.specimen
            WHERE own.specimen = ?1 AND own.digest != '' AND NOT specimens.removed
            AND ?3 NOT IN (own.state, other.state)
            AND (own.shows_blood OR other.shows_blood) AND (own.state = ?2 OR own.shows_blood)
            AND (other.state = ?2 OR other.shows_blood)"""
        return self._database.query(sql, specimen_id, FileState.ELSEWHERE, FileState.REASSIGNED)

    def get_known_digest(self, path: str, stamp: str) -> str | None:
        """Return the stored digest of a file that is unmodified since it was stored."""
        files = self._select("path = ? AND stamp = ?", self._database.pack_path(path), stamp)
        return files[-1].digest if files else None

    def add(self, specimen_id: str, source: Source, state: FileState = FileState.PENDING) -> int:
        if state not in (FileState.ELSEWHERE, FileState.REASSIGNED):
            check_unsealed(self._database, specimen_id)
            EventLog(self._database).add_file(specimen_id, source.name)
        for copy_number in itertools.count(1):
            key = f"{source.digest[:24] or 'unread'}:{specimen_id if copy_number > 1 else ''}:{copy_number}"
            if not self._database.query("SELECT 1 FROM files WHERE key = ?", key):
                break
        return self._database.execute(
            "INSERT INTO files (specimen, key, digest, name, path, stamp, state) VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(specimen_id, key, source.digest, source.name, self._database.pack_path(source.path), source.stamp, state),
        )

    def relocate(self, file_id: int, source: Source | StoredFile) -> None:
        """Record the new path of an unmodified file."""
        sql = "UPDATE files SET name = ?, path = ?, stamp = ? WHERE id = ?"
        self._database.execute(sql, source.name, self._database.pack_path(source.path), source.stamp, file_id)

    def upgrade_digest(self, prefix_digest: str, full_digest: str) -> None:
        """Replace a format 1 digest, which covered only a large file's prefix and size."""
        self._database.execute("UPDATE files SET digest = ? WHERE digest = ?", full_digest, prefix_digest)

    def move(self, file_id: int, specimen_id: str) -> None:
        check_unsealed(self._database, self.get(file_id).specimen)
        check_unsealed(self._database, specimen_id)
        self._database.execute("UPDATE files SET specimen = ? WHERE id = ?", specimen_id, file_id)

    def set_state(self, file_id: int, state: FileState, shows_blood: bool = False) -> None:
        file = self.get(file_id)
        if {file.state, state} - {FileState.ELSEWHERE, FileState.REASSIGNED}:
            check_unsealed(self._database, file.specimen)
        self._database.execute("UPDATE files SET state = ?, shows_blood = ? WHERE id = ?", state, shows_blood, file_id)

    def list_unreadable(self, specimen_id: str) -> list[StoredFile]:
        """Return the specimen's failed files that have no images."""
        condition = "specimen = ? AND state = ? AND NOT EXISTS (SELECT 1 FROM images WHERE file = files.id)"
        return self._select(condition, specimen_id, FileState.FAILED)

    def delete(self, file_id: int) -> None:
        check_unsealed(self._database, self.get(file_id).specimen)
        self._database.execute("DELETE FROM files WHERE id = ?", file_id)

    def mark_pending(self, specimen_id: str) -> None:
        check_unsealed(self._database, specimen_id)
        sql = "UPDATE files SET state = ? WHERE specimen = ? AND state = ?"
        self._database.execute(sql, FileState.PENDING, specimen_id, FileState.OBSERVED)
