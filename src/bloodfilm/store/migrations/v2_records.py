"""The encodings of format 2 that both of its migrations need."""

import hashlib
import sqlite3
from collections.abc import Iterable
from typing import Any

import msgspec

Json = dict[str, Any]


def encode_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=lambda number: number.item()).decode()  # the hook is for NumPy scalars


def load_meta(db: sqlite3.Connection, key: str, table: str = "meta") -> Any:
    row = db.execute(f"SELECT value FROM {table} WHERE key = ?", (key,)).fetchone()
    return msgspec.json.decode(row[0]) if row else None


def save_meta(db: sqlite3.Connection, key: str, value: object) -> None:
    db.execute("REPLACE INTO meta VALUES (?, ?)", (key, encode_json(value)))


def compute_basis(revision: int, rules_revision: int, is_mixed_up: bool, non_white_classes: Iterable[str]) -> str:
    """Return the value of `signatures.basis` for a report that was concluded from this state."""
    state = (revision, rules_revision, is_mixed_up, sorted(non_white_classes))
    return hashlib.sha256(encode_json(state).encode()).hexdigest()[:16]
