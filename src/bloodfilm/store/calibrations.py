"""The versions of a lab's calibration, and the version that each specimen is drafted with."""

from dataclasses import dataclass

from bloodfilm.store.database import Database, from_json, get_current_time, to_json
from bloodfilm.white_cells.lab_calibration import CalibrationFit

_ERASED_FIT = "{}"


@dataclass(frozen=True)
class CalibrationVersion:
    version: int
    model: str  # the identity of the model that it corrects
    time: str
    films: list[str]  # the keys of the signed films that existed, oldest first
    fit: CalibrationFit
    is_undone: bool
    is_erased: bool  # `fit` was emptied, because one of `films` was erased


class Calibrations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _select(self, condition: str, *values: object) -> list[CalibrationVersion]:
        sql = f"SELECT version, model, time, films, fit, undone_films IS NOT NULL FROM calibrations WHERE {condition}"
        return [
            CalibrationVersion(
                *(version, model, time, from_json(films, list[str]), from_json(fit, CalibrationFit)),
                is_undone=bool(is_undone),
                is_erased=fit == _ERASED_FIT,
            )
            for version, model, time, films, fit, is_undone in self._database.query(sql, *values)
        ]

    def list_all(self) -> list[CalibrationVersion]:
        """Return every version, newest first."""
        return self._select("1 ORDER BY version DESC")

    def find_current(self, model: str) -> CalibrationVersion | None:
        """Return the newest version for `model` that is not undone. Its fit may have no calibration."""
        return next(iter(self._select("model = ? AND undone_films IS NULL ORDER BY version DESC LIMIT 1", model)), None)

    def get_active_version(self, model: str) -> int:
        """Return the version that new drafts of `model` use, or 0 if they are uncalibrated."""
        current = self.find_current(model)
        return current.version if current and current.fit.calibration else 0

    def find_by_specimen(self, specimen_id: str, model: str) -> CalibrationVersion | None:
        """Return the version that the specimen is pinned to, or else the active one."""
        pinned = self._database.query("SELECT version FROM pinned_calibrations WHERE specimen = ?", specimen_id)
        version = pinned[0][0] if pinned else self.get_active_version(model)
        return next(iter(self._select("version = ? AND model = ?", version, model)), None)

    def list_training_films(self) -> dict[str, dict[str, str]]:
        """Return, by model and film key, the ids of the sealed real specimens that no undo excluded, oldest first.

        A film key identifies one signed version of a specimen.
        """
        sql = """SELECT model, id || ':' || max(signatures.version) AS key, id
            FROM specimens JOIN signatures ON specimen = id WHERE sealed AND NOT drawn AND NOT removed GROUP BY id
            HAVING key NOT IN (SELECT value FROM calibrations, json_each(undone_films))
            ORDER BY max(signatures.time), max(signatures.last_edit), id"""
        films: dict[str, dict[str, str]] = {
            model: {} for (model,) in self._database.query("SELECT DISTINCT model FROM calibrations")
        }
        for model, film_key, specimen_id in self._database.query(sql):
            films.setdefault(model, {})[film_key] = specimen_id
        return films

    def _change_active_version(self, model: str, sql: str, *values: object) -> None:
        """Execute `sql`. Specimens whose review has begun are pinned to the version that was active before it."""
        with self._database.transaction(write=True):
            previous_version = self.get_active_version(model)
            self._database.execute(sql, *values)
            if self.get_active_version(model) != previous_version:
                self._database.execute(
                    """INSERT OR IGNORE INTO pinned_calibrations SELECT id, ? FROM specimens WHERE model = ?
                    AND (started OR id IN (SELECT specimen FROM signatures))""",
                    *(previous_version, model),
                )
                self._database.execute(
                    "UPDATE specimens SET version = version + 1 WHERE model = ? AND NOT sealed", model
                )

    def add(self, model: str, film_keys: list[str], fit: CalibrationFit) -> None:
        sql = "INSERT INTO calibrations (model, time, films, fit) VALUES (?, ?, ?, ?)"
        self._change_active_version(model, sql, model, get_current_time(), to_json(film_keys), to_json(fit))

    def undo(self, current: CalibrationVersion) -> None:
        """Mark `current` as undone, and exclude from training the films that it added, or else its newest film."""
        condition = "model = ? AND version < ? AND undone_films IS NULL ORDER BY version DESC LIMIT 1"
        known_keys = {key for row in self._select(condition, current.model, current.version) for key in row.films}
        excluded_keys = [key for key in current.films if key not in known_keys] or current.films[-1:]
        sql = "UPDATE calibrations SET undone_films = ? WHERE version = ?"
        self._change_active_version(current.model, sql, to_json(excluded_keys), current.version)

    def erase_versions_with_deleted_films(self) -> None:
        """Empty each version that may have learnt from a deleted specimen. Its drafts then use the active version."""
        has_deleted_film = """EXISTS (SELECT 1 FROM json_each(films)
            WHERE substr(value, 1, instr(value, ':') - 1) NOT IN (SELECT id FROM specimens))"""
        pinned_ids = "SELECT specimen FROM pinned_calibrations JOIN calibrations USING (version) WHERE fit = ?"
        with self._database.transaction(write=True):
            for sql in (
                f"UPDATE calibrations SET fit = ?1 WHERE fit != ?1 AND {has_deleted_film}",
                f"UPDATE specimens SET version = version + 1 WHERE NOT sealed AND id IN ({pinned_ids})",
                f"DELETE FROM pinned_calibrations WHERE specimen IN ({pinned_ids})",
            ):
                self._database.execute(sql, _ERASED_FIT)

    def unpin(self, specimen_id: str) -> None:
        self._database.execute("DELETE FROM pinned_calibrations WHERE specimen = ?", specimen_id)
