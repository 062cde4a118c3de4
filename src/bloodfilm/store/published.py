"""A cache of each specimen's rows in the output tables, so that a change to one does not conclude the others again."""

from collections.abc import Iterable, Mapping

from bloodfilm.domain.conclusion import Summary
from bloodfilm.store.database import Database, from_json, to_json


class PublishedCache:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_stamps(self) -> dict[str, str]:
        """Return the stamp with which each specimen was last published."""
        return dict(self._database.query("SELECT specimen, stamp FROM published"))

    def put(self, summary: Summary, stamp: str, rows: Mapping[str, bytes]) -> None:
        """`rows` holds CSV lines by table name."""
        with self._database.transaction(write=True) as db:
            db.execute("REPLACE INTO published VALUES (?, ?, ?)", (summary.id, stamp, to_json(summary)))
            db.executemany(
                "REPLACE INTO published_rows VALUES (?, ?, ?)", [(summary.id, *entry) for entry in rows.items()]
            )

    def get_tables_state(self) -> str | None:
        """Return the digest of all stamps at the last write of the tables."""
        return self._database.get_meta("tables_state", str)

    def set_tables_state(self, state: str, removed_ids: Iterable[str]) -> None:
        """`removed_ids` are the specimens that the tables no longer contain."""
        with self._database.transaction(write=True) as db:
            self._database.set_meta("tables_state", state)
            for specimen_id in removed_ids:
                db.execute("DELETE FROM published WHERE specimen = ?", (specimen_id,))
                db.execute("DELETE FROM published_rows WHERE specimen = ?", (specimen_id,))

    def has_old_files(self) -> bool:
        """Return whether the output directory's report and tables were written by format 1."""
        return bool(self._database.get_meta("has_old_files", bool))

    def set_has_old_files(self, has_old_files: bool) -> None:
        self._database.set_meta("has_old_files", has_old_files)

    def find_summary(self, specimen_id: str, stamp: str) -> Summary | None:
        """Return the cached summary, provided that it was published with `stamp`."""
        rows = self._database.query(
            "SELECT summary FROM published WHERE specimen = ? AND stamp = ?", specimen_id, stamp
        )
        return from_json(rows[0][0], Summary) if rows else None

    def load_rows(self, table: str, specimen_id: str) -> bytes:
        sql = "SELECT rows FROM published_rows WHERE file = ? AND specimen = ?"
        return next((rows for (rows,) in self._database.query(sql, table, specimen_id)), b"")
