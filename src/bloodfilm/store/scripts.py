"""Running SQL files inside a transaction."""

import sqlite3
from pathlib import Path


def execute_script(db: sqlite3.Connection, path: Path) -> None:
    """Execute statement by statement, because `executescript` would commit the open transaction."""
    statement = ""
    for line in path.read_text(encoding="utf-8").splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            db.execute(statement)
            statement = ""
