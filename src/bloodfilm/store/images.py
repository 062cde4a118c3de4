"""Queries for a specimen's images, cells, outlines and thumbnails."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bloodfilm.domain.arrays import FloatArray, IntArray, ObjectArray
from bloodfilm.domain.cells import create_blank_column
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import parse_object_id
from bloodfilm.domain.observation import CellCrop, ImageRecord
from bloodfilm.domain.vocabulary import MEASUREMENTS
from bloodfilm.store import objects
from bloodfilm.store.database import Database, from_json, to_json
from bloodfilm.store.edits import IS_ACTIVE, LATEST

IS_SIGNED = "images.id IN (SELECT image FROM signed_images)"
_IS_COUNTED = "finished AND state != 'reassigned'"
_OF_SPECIMEN = f"images JOIN files ON files.id = images.file WHERE specimen = ?1 AND {_IS_COUNTED}"
_OBJECT_COLUMNS = ("cell_id", "model", "fault", "logits", "verdict", "embedding")
_NUMERIC_COLUMNS = ("image", "x", "y", "width", "height", "sharpness", *MEASUREMENTS)


@dataclass(frozen=True)
class StoredImage:
    id: int
    file: int
    part: str
    key: str
    record: ImageRecord  # as observed, without its names and id


@dataclass(frozen=True)
class StoredCells:
    """A column table with one row per detection."""

    cell_ids: ObjectArray
    models: ObjectArray
    faults: ObjectArray
    logits: ObjectArray  # bytes, or None for a cell of format 1
    classifications: ObjectArray  # JSON from format 1, or None
    embeddings: ObjectArray  # bytes, or None
    images: IntArray
    boxes: IntArray  # (n, 4) x, y, width and height
    sharpness: FloatArray
    measurements: FloatArray  # (n, MEASUREMENTS)

    def take(self, rows: np.ndarray) -> StoredCells:
        return StoredCells(*(column[rows] for column in vars(self).values()))


def decode_classifications(records: Sequence[str]) -> dict[str, np.ndarray]:
    """Return columns of cells.csv from the JSON classifications that format 1 stored in place of logits."""
    columns: dict[str, np.ndarray] = {}
    for row, record in enumerate(records):
        for name, value in from_json(record, dict[str, str | int | float | bool]).items():
            if name not in columns:
                columns[name] = create_blank_column(name, len(records))
            columns[name][row] = value
    return columns


class Images:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _select(self, source: str, *values: object) -> list[StoredImage]:
        sql = f"SELECT images.id, file, part, images.key, record FROM {source} ORDER BY images.id"
        return [
            StoredImage(image_id, file, part, key, from_json(record, ImageRecord))
            for image_id, file, part, key, record in self._database.query(sql, *values)
        ]

    def list_ids(self, specimen_id: str) -> list[int]:
        return [image for (image,) in self._database.query(f"SELECT images.id FROM {_OF_SPECIMEN}", specimen_id)]

    def get_specimen_ids(self, image_ids: Iterable[int]) -> dict[int, str]:
        """Return the specimen id of each of these images, omitting removed specimens."""
        sql = f"""SELECT images.id, specimen FROM images JOIN files ON files.id = file
            JOIN specimens ON specimens.id = specimen
            WHERE images.id IN (SELECT value FROM json_each(?)) AND {_IS_COUNTED} AND NOT removed"""
        return dict(self._database.query(sql, to_json(list(image_ids))))

    def get_cell_file_ids(self, specimen_id: str, cell_ids: Iterable[str]) -> dict[str, int]:
        """Return the file id of each of `cell_ids` that belongs to the specimen."""
        sql = f"""SELECT cell_id, file FROM json_each(?2) CROSS JOIN cells ON cell_id = value
            CROSS JOIN images ON images.id = image CROSS JOIN files ON files.id = file
            WHERE specimen = ?1 AND {_IS_COUNTED}"""
        return dict(self._database.query(sql, specimen_id, to_json(list(cell_ids))))

    def list_by_specimen(self, specimen_id: str) -> list[StoredImage]:
        return self._select(_OF_SPECIMEN, specimen_id)

    def get(self, image_id: int) -> StoredImage:
        if not (images := self._select(f"images WHERE id = ? AND (finished OR {IS_SIGNED})", image_id)):
            raise BloodfilmError("that image is no longer in the analysis")
        return images[0]

    def load_cells(self, specimen_id: str, as_of: int = LATEST) -> StoredCells:
        """Return the specimen's detections, including those that a person added up to the edit id `as_of`."""
        sql = f"""SELECT {", ".join((*_OBJECT_COLUMNS, *_NUMERIC_COLUMNS))} FROM cells
            WHERE image IN (SELECT images.id FROM {_OF_SPECIMEN})
            AND (added_by IS NULL OR EXISTS (SELECT 1 FROM changes WHERE edit = added_by AND {IS_ACTIVE}))
            ORDER BY id"""
        rows = np.array(self._database.query(sql, specimen_id, as_of), object).reshape(
            -1, len(_OBJECT_COLUMNS) + len(_NUMERIC_COLUMNS)
        )
        cell_ids, models, faults, logits, verdicts, embeddings = rows[:, : len(_OBJECT_COLUMNS)].T
        numbers = rows[:, len(_OBJECT_COLUMNS) :].astype(float)
        return StoredCells(
            cell_ids=cell_ids,
            models=models,
            faults=faults,
            logits=logits,
            classifications=verdicts,
            embeddings=embeddings,
            images=numbers[:, 0].astype(np.int64),
            boxes=numbers[:, 1:5].astype(np.int64),
            sharpness=numbers[:, 5],
            measurements=numbers[:, 6:],
        )

    def load_crop(self, cell_id: str) -> CellCrop:
        sql = f"""SELECT jpeg, crops.left, top, side, outline FROM cells JOIN crops ON cell = cells.id
            JOIN images ON images.id = image WHERE cell_id = ? AND (finished OR {IS_SIGNED}) ORDER BY finished DESC"""
        for jpeg, left, top, side, outline in self._database.query(sql, cell_id):
            return CellCrop(jpeg, (left, top, side), outline)
        raise BloodfilmError(f"no cell {cell_id} in this analysis")

    def load_overview(self, image_id: int) -> bytes | None:
        rows = self._database.query("SELECT overview FROM images WHERE id = ?", image_id)
        return rows[0][0] if rows else None

    def load_object_thumbnail(self, object_id: str) -> bytes | None:
        """Return the JPEG of a red cell or platelet, if one was stored."""
        key, _ = parse_object_id(object_id) or ("", ())
        sql = f"SELECT id FROM images WHERE key = ? AND (finished OR {IS_SIGNED}) ORDER BY finished DESC"
        image_ids = [image_id for (image_id,) in self._database.query(sql, key)]
        return next(
            filter(None, (objects.load_thumbnail(self._database, {key: id_}, object_id) for id_ in image_ids)), None
        )


# Signed images come last, so that they take precedence while an amendment is open.
_SQL = """SELECT cell_id, outline FROM (
        SELECT images.id AS image, 0 AS signed FROM files JOIN images ON file = files.id
        WHERE specimen = ?1 AND finished
        UNION ALL SELECT image, 1 FROM signed_images WHERE specimen = ?1
    ) JOIN cells USING (image) JOIN crops ON cell = cells.id WHERE outline IS NOT NULL ORDER BY signed"""


def load_outlines(database: Database, specimen_ids: Iterable[str]) -> dict[str, bytes]:
    """Return the packed outlines by cell id."""
    return {cell_id: outline for specimen_id in specimen_ids for cell_id, outline in database.query(_SQL, specimen_id)}
