"""The chain of one-step migrations. Each step reads and writes SQL and JSON only, against a frozen schema."""

import sqlite3

import msgspec

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.store.migrations import v1_to_v2, v2_to_v3

_STEPS = {1: v1_to_v2.migrate, 2: v2_to_v3.migrate}  # by the format that each reads


def migrate(db: sqlite3.Connection, output_directory: str | None) -> None:
    """Upgrade `db` to the latest format, inside the caller's write transaction."""
    while (version := db.execute("PRAGMA user_version").fetchone()[0]) in _STEPS:
        try:
            _STEPS[version](db, output_directory)
        except msgspec.DecodeError as error:
            raise BloodfilmError(f"the analysis is damaged: {error}") from error
        db.execute(f"PRAGMA user_version = {version + 1}")
