"""The state of a specimen at signing, stored so that later rules, models and releases cannot alter it.

Columns are stored by name and codes with their names, so a snapshot does not depend on the order of an enum.
"""

import csv
import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from bloodfilm.domain.cells import Cells, ClassifierOutputs, create_blank_column
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import PARASITE_STATES, Objects
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.red_cell_report import OBJECT_FINDINGS
from bloodfilm.domain.specimen import Settings
from bloodfilm.store import objects
from bloodfilm.store.database import Database, to_json
from bloodfilm.white_cells.rules import CountingConfig

_CODE_NAMES: dict[str, Sequence[str]] = {"findings": OBJECT_FINDINGS, "parasites": PARASITE_STATES}


@dataclass(frozen=True)
class Snapshot:
    model: str
    settings: Settings
    images: list[ImageRecord]
    cells: Cells
    outputs: ClassifierOutputs
    objects: Objects | None


class _PackedArray(msgspec.Struct):
    dtype: str
    shape: list[int]
    data: bytes
    names: list[str] | None = None  # if set, `data` holds indices into it

    @classmethod
    def from_array(cls, array: np.ndarray, names: Sequence[str] | None = None) -> _PackedArray:
        if array.dtype == object:
            indices: dict[str, int] = {}
            array = np.array([indices.setdefault(text, len(indices)) for text in array.tolist()], "<u4")
            names = list(indices)
        return cls(array.dtype.str, list(array.shape), array.tobytes(), None if names is None else [*map(str, names)])

    def to_array(self, names: Sequence[str] | None = None) -> np.ndarray:
        """Return strings for an array of indices, or indices into `names` if that is given."""
        array = np.frombuffer(self.data, self.dtype).reshape(self.shape)
        if self.names is None:
            return array
        if names is None:
            return np.array(self.names, object)[array]
        return np.array([names.index(name) for name in self.names], array.dtype)[array]


class _PackedSnapshot(msgspec.Struct):
    model: str
    settings: Settings
    rules: str  # the lab's `CountingConfig` as JSON, with the default rules resolved; empty for a migrated version
    images: list[ImageRecord]
    cells: dict[str, _PackedArray]
    types: tuple[str, ...]
    probabilities: _PackedArray
    embeddings: _PackedArray
    objects: dict[str, _PackedArray]  # only the classification; the detections stay with the signed images
    attribute_values: dict[str, tuple[str, ...]] = {}
    attribute_probabilities: dict[str, _PackedArray] = {}


def save_snapshot(database: Database, conclusion: Conclusion, version: int, counting: CountingConfig | None) -> None:
    """Store `conclusion` as the specimen's latest signed version, unless that version has a snapshot."""
    specimen = conclusion.specimen
    object_columns = vars(conclusion.objects) if conclusion.objects is not None else {}
    packed = _PackedSnapshot(
        specimen.model,
        specimen.settings,
        to_json(replace(counting, rules=counting.active_rules)) if counting else "",
        conclusion.images,
        {name: _PackedArray.from_array(column) for name, column in conclusion.cells.columns.items()},
        conclusion.outputs.types,
        _PackedArray.from_array(conclusion.outputs.probabilities),
        _PackedArray.from_array(conclusion.outputs.embeddings.astype("<f2")),
        {
            name: _PackedArray.from_array(column, _CODE_NAMES.get(name))
            for name, column in object_columns.items()
            if isinstance(column, np.ndarray)
        },
        conclusion.outputs.attribute_values,
        {name: _PackedArray.from_array(array) for name, array in conclusion.outputs.attribute_probabilities.items()},
    )
    content = zlib.compress(msgspec.msgpack.encode(packed), 1)
    with database.transaction(write=True) as db:
        sql = """INSERT INTO snapshots (specimen, version, content) VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET content = excluded.content, migrated_cells = NULL WHERE content IS NULL"""
        db.execute(sql, (specimen.id, version, content))
        previous = db.execute("DELETE FROM signed_images WHERE specimen = ? RETURNING image", (specimen.id,)).fetchall()
        rows = [(specimen.id, image.id) for image in conclusion.images if image.id]
        db.executemany("INSERT INTO signed_images VALUES (?, ?)", rows)
        sql = "DELETE FROM images WHERE id = ? AND NOT finished AND id NOT IN (SELECT image FROM signed_images)"
        db.executemany(sql, previous)


def load_snapshot(database: Database, specimen_id: str, version: int) -> Snapshot | None:
    """Return the snapshot of the latest signed version, or None if it was migrated and is not completed yet."""
    sql = "SELECT content FROM snapshots WHERE specimen = ? AND version = ? AND content IS NOT NULL"
    if not (rows := database.query(sql, specimen_id, version)):
        return None
    try:
        packed = msgspec.msgpack.decode(zlib.decompress(rows[0][0]), type=_PackedSnapshot)
    except (zlib.error, msgspec.DecodeError) as error:
        raise BloodfilmError(f"{database.name} is damaged: the snapshot of {specimen_id}: {error}") from error
    columns = {name: column.to_array() for name, column in packed.cells.items()}
    outputs = ClassifierOutputs(
        packed.types,
        packed.probabilities.to_array(),
        packed.embeddings.to_array().astype(np.float32),
        packed.attribute_values,
        {name: array.to_array() for name, array in packed.attribute_probabilities.items()},
    )
    classified_objects = None
    if packed.objects:
        detections = objects.load(database, {image.key: image.id for image in packed.images if image.id})
        arrays = {name: column.to_array(_CODE_NAMES.get(name)) for name, column in packed.objects.items()}
        classified_objects = Objects(detections, **arrays)
    cells = Cells.from_columns(columns, len(columns["cell_id"]))
    return Snapshot(packed.model, packed.settings, packed.images, cells, outputs, classified_objects)


def list_signed_image_ids(database: Database, specimen_id: str) -> set[int]:
    return {image for (image,) in database.query("SELECT image FROM signed_images WHERE specimen = ?", specimen_id)}


def _parse_column(name: str, texts: Sequence[str]) -> np.ndarray:
    dtype = create_blank_column(name, 0).dtype
    if dtype == np.bool_:
        return np.array([text == "true" for text in texts], dtype)
    if dtype == np.object_:
        return np.array([text.removeprefix("'") for text in texts], dtype)  # the CSV's escape for formulas
    return np.array([float(text or "nan") for text in texts], dtype)


def load_migrated_cells(database: Database, specimen_id: str, version: int) -> Cells | None:
    """Return the cells that release 0.4 last published for a migrated signed version, if it published any."""
    sql = "SELECT migrated_cells FROM snapshots WHERE specimen = ? AND version = ? AND migrated_cells IS NOT NULL"
    for (content,) in database.query(sql, specimen_id, version):
        columns = zip(*csv.reader(io.StringIO(zlib.decompress(content).decode(), newline="")), strict=True)
        return Cells({name: _parse_column(name, texts) for name, *texts in columns})
    return None
