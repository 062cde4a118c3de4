"""Storing observations. A new observation of a file replaces the previous one, but keeps every edited cell."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray
from bloodfilm.domain.observation import Detection, ImageRecord, Observation
from bloodfilm.domain.vocabulary import MEASUREMENTS
from bloodfilm.store import objects, overlaps
from bloodfilm.store.database import Database, to_json
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.images import IS_SIGNED
from bloodfilm.store.specimens import check_unsealed

SAME_CELL_IOU = 0.3
_CELL_COLUMNS = (
    *("image", "cell_id", "added_by", "model", "fault", "logits", "embedding", "x", "y", "width", "height"),
    *("sharpness", *MEASUREMENTS),
)
_INSERT_CELL = f"INSERT INTO cells ({', '.join(_CELL_COLUMNS)}) VALUES ({', '.join('?' * len(_CELL_COLUMNS))})"
_SELECT_BOXES = "SELECT id, cell_id, x, y, x + width, y + height FROM cells WHERE image = ?"


def compute_image_key(file: StoredFile, part: str) -> str:
    """Return an image's permanent key, which does not depend on the file's path."""
    return "i" + hashlib.sha256(f"{file.key}#{part}".encode()).hexdigest()[:16]


def compute_cell_id(key: str, box: tuple[int, ...]) -> str:
    """Return a letter and 12 hex digits. The letter stops spreadsheets from parsing a number."""
    return "c" + hashlib.sha256(f"{key}:{box}".encode()).hexdigest()[:12]


def _get_corners(rows: list[tuple]) -> FloatArray:
    return np.array([row[2:] for row in rows], float).reshape(-1, 4)


def copy_image_contents(
    source: Database,
    image_id: int,
    target: Database,
    new_image_id: int,
    convert_cell: Callable[[dict[str, Any]], dict[str, Any] | None] = dict,
) -> None:
    """Copy an image's cells, landmarks and objects. `convert_cell` returns a cell's new row, or None to skip it."""
    for cell in source.select_rows("cells", "image = ?", image_id):
        if new_cell := convert_cell(cell):
            (crop,) = source.select_rows("crops", "cell = ?", cell["id"])
            row_id = target.insert_row("cells", new_cell | {"id": None, "image": new_image_id})
            target.insert_row("crops", crop | {"cell": row_id})
    for table in ("landmarks", "objects", "object_pictures"):
        for row in source.select_rows(table, "image = ?", image_id):
            target.insert_row(table, row | {"image": new_image_id})


class Observations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, file: StoredFile) -> None:
        """Start observing `file`. Its new images stay hidden until `finish`."""
        check_unsealed(self._database, file.specimen)
        self._database.execute(f"DELETE FROM images WHERE file = ? AND NOT finished AND NOT {IS_SIGNED}", file.id)

    def add_image(self, file: StoredFile, part: str) -> int:
        sql = "INSERT INTO images (file, part, key) VALUES (?, ?, ?)"
        return self._database.execute(sql, file.id, part, compute_image_key(file, part))

    def add_cells(
        self, image_id: int, key: str, model: str, detections: list[Detection], added_by: int | None = None
    ) -> None:
        with self._database.transaction(write=True) as db:
            for detection in detections:
                values = (
                    *(image_id, compute_cell_id(key, detection.box), added_by, model, detection.fault),
                    detection.logits.astype("<f4").tobytes(),
                    detection.embedding.astype("<f2").tobytes(),
                    *detection.box,
                    detection.sharpness,
                    *map(detection.measurements.get, MEASUREMENTS),
                )
                row = db.execute(_INSERT_CELL, values).lastrowid
                crop = detection.crop
                db.execute("INSERT INTO crops VALUES (?, ?, ?, ?, ?, ?)", (row, *crop.window, crop.outline, crop.jpeg))

    def complete_image(self, file: StoredFile, image_id: int, model: str, observation: Observation) -> None:
        with self._database.transaction(write=True) as db:
            self.add_cells(image_id, compute_image_key(file, observation.part), model, observation.detections)
            values = (to_json(observation.record), observation.overview, image_id)
            db.execute("UPDATE images SET record = ?, overview = ? WHERE id = ?", values)
            overlaps.save_landmarks(self._database, image_id, observation.landmarks)
            if observation.objects is not None:
                objects.save(self._database, image_id, observation.objects)
            if observation.shows_blood:
                db.execute("UPDATE files SET shows_blood = 1 WHERE id = ?", (file.id,))

    def add(self, file: StoredFile, model: str, observation: Observation) -> None:
        with self._database.transaction(write=True):
            self.complete_image(file, self.add_image(file, observation.part), model, observation)

    def finish(self, file: StoredFile, error: str = "") -> None:
        """Replace the file's previous images with the new ones. If `error` is set, keep the previous ones."""
        with self._database.transaction(write=True) as db:
            check_unsealed(self._database, file.specimen)
            db.execute("DELETE FROM images WHERE file = ? AND record IS NULL", (file.id,))
            previous_images = db.execute(
                "SELECT id, part FROM images WHERE file = ? AND finished", (file.id,)
            ).fetchall()
            if error and previous_images:
                self.begin(file)
            else:
                for image_id, part in previous_images:
                    self._supersede(db, file, self._archive_if_signed(image_id), part)
                db.execute(f"UPDATE images SET finished = 1 WHERE file = ? AND NOT {IS_SIGNED}", (file.id,))
            state = FileState.FAILED if error else FileState.OBSERVED
            db.execute("UPDATE files SET state = ?, error = ? WHERE id = ?", (state, error, file.id))

    def _archive_if_signed(self, image_id: int) -> int:
        """Return an image that may be modified: `image_id`, or its copy if a snapshot refers to it."""
        for row in self._database.select_rows("images", f"id = ? AND {IS_SIGNED}", image_id):
            copy_id = self._database.insert_row("images", row | {"id": None})
            copy_image_contents(self._database, image_id, self._database, copy_id)
            self._database.execute("UPDATE images SET finished = 0 WHERE id = ?", image_id)
            overlaps.delete_matches(self._database, image_id)
            return copy_id
        return image_id

    def restore_signed_images(self, specimen_id: str, records: Sequence[ImageRecord]) -> None:
        """Revert a specimen's files to the images of its latest snapshot, whose image records are `records`."""
        with self._database.transaction(write=True) as db:
            of_specimen = "file IN (SELECT id FROM files WHERE specimen = ? AND state != 'reassigned')"
            db.execute(f"DELETE FROM images WHERE {of_specimen} AND NOT {IS_SIGNED}", (specimen_id,))
            db.executemany("UPDATE images SET finished = 1 WHERE id = ?", [(record.id,) for record in records])
            errors = {record.file: "" for record in records if record.id}
            errors |= {record.file: record.error for record in records if record.error}
            rows = [(FileState.FAILED if error else FileState.OBSERVED, error, file) for file, error in errors.items()]
            db.executemany("UPDATE files SET state = ?, error = ? WHERE id = ?", rows)

    def _supersede(self, db: sqlite3.Connection, file: StoredFile, old_image_id: int, part: str) -> None:
        """Transfer each edited cell's id to the new cell that overlaps it, or keep the cell if none does."""
        is_edited = """ AND (added_by IS NOT NULL OR cell_id IN (SELECT target FROM changes WHERE file = ?2))"""
        edited_cells = db.execute(_SELECT_BOXES + is_edited, (old_image_id, file.id)).fetchall()
        sql = f"SELECT id FROM images WHERE file = ? AND part = ? AND NOT finished AND NOT {IS_SIGNED}"
        successor = db.execute(sql, (file.id, part)).fetchone()
        edited_row_ids = to_json([row[0] for row in edited_cells])
        unedited_cells = "FROM cells WHERE image = ? AND id NOT IN (SELECT value FROM json_each(?))"
        db.execute(
            f"DELETE FROM seen WHERE cell_id IN (SELECT cell_id {unedited_cells})", (old_image_id, edited_row_ids)
        )
        db.execute(f"DELETE {unedited_cells}", (old_image_id, edited_row_ids))
        sql = "SELECT 1 FROM changes WHERE file = ? AND target GLOB ?"
        has_decided_objects = bool(db.execute(sql, (file.id, compute_image_key(file, part) + ".*")).fetchone())
        if (
            edited_cells or has_decided_objects
        ) and not successor:  # such as a video frame that was not selected this time
            return
        if has_decided_objects:  # object ids derive from their boxes, so keep the old objects
            for table in ("objects", "object_pictures"):
                db.execute(f"DELETE FROM {table} WHERE image = ?", successor)
                db.execute(f"UPDATE {table} SET image = ? WHERE image = ?", (successor[0], old_image_id))
        if edited_cells:
            new_cells = db.execute(_SELECT_BOXES, successor).fetchall()
            for old, new in geometry.match_boxes(_get_corners(edited_cells), _get_corners(new_cells), SAME_CELL_IOU):
                db.execute("UPDATE cells SET cell_id = ? WHERE id = ?", (edited_cells[old][1], new_cells[new][0]))
                db.execute("DELETE FROM cells WHERE id = ?", (edited_cells[old][0],))
            db.execute("UPDATE cells SET image = ? WHERE image = ?", (successor[0], old_image_id))
        db.execute("DELETE FROM images WHERE id = ?", (old_image_id,))
