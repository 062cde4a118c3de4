"""The SQLite connection, its format version, and transactions."""

import logging
import os
import sqlite3
import threading
import uuid
import weakref
from collections.abc import Generator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.host_lease import check_host_lease
from bloodfilm.io.manifest import STORE_NAME
from bloodfilm.store.scripts import execute_script

FORMAT = 3
_APPLICATION_ID = 0x426C466D
_SCHEMA_DIRECTORY = Path(__file__).with_name("schema")
_BUSY_TIMEOUT_S = 60
# Under the defaults a power cut can undo the last commit, and macOS does not flush the drive.
_PRAGMAS = ("foreign_keys = ON", "trusted_schema = OFF", "synchronous = EXTRA", "fullfsync = ON")
_log = logging.getLogger(__name__)


def get_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def to_json(record: object) -> str:
    return msgspec.json.encode(
        record, enc_hook=lambda number: number.item()
    ).decode()  # the hook converts NumPy scalars


def from_json[Record](text: str | bytes, record_type: type[Record]) -> Record:
    try:
        return msgspec.json.decode(text, type=record_type)
    except msgspec.DecodeError as error:
        raise BloodfilmError(f"the analysis is damaged: {error}") from error


class Database:
    """A thread-safe connection. It uses a rollback journal, so an idle store is a single file."""

    def __init__(self, output_directory: Path | None, create: bool = False) -> None:
        if output_directory and not create and not (output_directory / STORE_NAME).is_file():
            raise BloodfilmError(f"{output_directory} holds no analysis: it has no {STORE_NAME}")
        if output_directory:
            check_host_lease(output_directory)
        self.name = str(output_directory / STORE_NAME) if output_directory else "the analysis"
        self.directory = os.path.abspath(output_directory) if output_directory else None
        self._lock = threading.RLock()
        self._change_count_at_begin = 0
        with self._translate_errors():
            # SQLite reads "" as a temporary database, which spills to disk when it grows.
            self._connect(output_directory / STORE_NAME if output_directory else "")
            if (create or not output_directory) and not self._get_pragma("page_count"):
                with self.transaction(write=True):
                    if not self._get_pragma("user_version"):  # another process may have created the tables
                        self._create_tables()
            if self._get_pragma("application_id") != _APPLICATION_ID:
                raise BloodfilmError(f"{self.name} is not a bloodfilm analysis")
        if self.format > FORMAT:
            raise BloodfilmError(f"{self.name} has format {self.format}; upgrade bloodfilm to open it")
        if output_directory and self.format < FORMAT:
            is_writable = os.access(output_directory, os.W_OK) and os.access(output_directory / STORE_NAME, os.W_OK)
            if not is_writable:
                self._switch_to_temporary_copy()
            self._migrate()
            if not is_writable:  # otherwise an edit would appear saved, and be lost with the copy
                self._db.execute("PRAGMA query_only = ON")

    def _migrate(self) -> None:
        """Run the migration chain in one transaction, so that a failure leaves the store unchanged."""
        from bloodfilm.store.migrations import migrate

        _log.info("Upgrading %s to format %d", self.name, FORMAT)
        with self.transaction(write=True) as db:
            migrate(db, self.directory)

    def _connect(self, path: Path | str) -> None:
        self._db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        for setting in _PRAGMAS:
            self._db.execute(f"PRAGMA {setting}")

    def _get_pragma(self, name: str) -> int:
        return self._db.execute(f"PRAGMA {name}").fetchone()[0]

    @property
    def format(self) -> int:
        return self.query("PRAGMA user_version")[0][0]

    def _create_tables(self) -> None:
        with self.transaction(write=True) as db:
            for path in sorted(_SCHEMA_DIRECTORY.glob("*.sql")):
                execute_script(db, path)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT}")
            self.set_meta("identity", uuid.uuid4().hex)

    def _switch_to_temporary_copy(self) -> None:
        """Continue in a temporary copy, for a store on a read-only drive."""
        original = self._db
        with self._translate_errors():
            self._connect("")
            original.backup(self._db)
        original.close()

    def copy_to(self, other: Database) -> None:
        """Overwrite `other` with this database."""
        with self._lock, other._lock, other._translate_errors():
            self._db.backup(other._db)

    def to_bytes(self) -> bytes:
        with self._lock:
            return self._db.serialize()

    def load_bytes(self, content: bytes) -> None:
        self._db.deserialize(content)
        if self.format < FORMAT:
            self._migrate()

    @contextmanager
    def _translate_errors(self) -> Generator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise BloodfilmError(f"{self.name} is damaged ({error}); restore its folder from a backup") from error
            raise BloodfilmError(f"{self.name}: {error}") from error

    @contextmanager
    def transaction(self, write: bool = False) -> Generator[sqlite3.Connection]:
        """An atomic transaction. A nested one joins the outer one."""
        with self._lock, self._translate_errors():
            if self._db.in_transaction:
                yield self._db
                return
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            self._change_count_at_begin = self._db.total_changes
            with self._db:
                yield self._db

    def has_uncommitted_changes(self) -> bool:
        """Return whether the open transaction has changed a row."""
        return self._db.in_transaction and self._db.total_changes != self._change_count_at_begin

    def query(self, sql: str, *values: Any) -> list[tuple]:
        with self._lock, self._translate_errors():
            return self._db.execute(sql, values).fetchall()

    def execute(self, sql: str, *values: Any) -> int:
        """Execute one write statement, and return the id of the inserted row, if any."""
        with self._lock, self._translate_errors():
            return self._db.execute(sql, values).lastrowid or 0

    def select_rows(self, table: str, condition: str, *values: object) -> list[dict[str, Any]]:
        with self.transaction() as db:
            cursor = db.execute(f"SELECT * FROM {table} WHERE {condition} ORDER BY rowid", values)
            return [dict(zip([column[0] for column in cursor.description], row, strict=True)) for row in cursor]

    def insert_row(self, table: str, row: dict[str, Any]) -> int:
        """Insert `row` unless its key exists, and return its row id."""
        columns = ", ".join(f'"{name}"' for name in row)
        sql = f"INSERT OR IGNORE INTO {table} ({columns}) VALUES ({', '.join('?' * len(row))})"
        return self.execute(sql, *row.values())

    def get_meta[Record](self, key: str, record_type: type[Record]) -> Record | None:
        rows = self.query("SELECT value FROM meta WHERE key = ?", key)
        return from_json(rows[0][0], record_type) if rows else None

    def set_meta(self, key: str, value: object) -> None:
        self.execute("REPLACE INTO meta VALUES (?, ?)", key, to_json(value))

    def pack_path(self, path: str) -> bytes:
        """Encode `path` for storage. A path inside the output directory is relative, so that the directory can move."""
        is_inside = self.directory and path.startswith(self.directory + os.sep)
        return os.fsencode("./" + path[len(self.directory or "") + 1 :].replace(os.sep, "/") if is_inside else path)

    def unpack_path(self, packed: bytes) -> str:
        path = os.fsdecode(packed)
        return os.path.normpath(os.path.join(self.directory or "", path)) if path.startswith("./") else path

    def close(self) -> None:
        self._db.close()
