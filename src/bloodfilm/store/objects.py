"""Storage of red cells and platelets: one packed array per image, and the galleries' thumbnails."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from bloodfilm.domain.arrays import RecordArray
from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import (
    CONTENT_LABELS,
    OBJECT_DTYPE,
    ORIGIN_LABELS,
    ObjectDetections,
    ObservedObjects,
    parse_object_id,
)
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS
from bloodfilm.store.database import Database, from_json, to_json


@dataclass(frozen=True)
class _PackedLayout:
    """The meaning of a packed array, stored beside it."""

    fields: tuple[tuple[str, str, tuple[int, ...]], ...]  # name, NumPy type string and shape
    labels: dict[str, tuple[str, ...]]  # by field: of each column of a vector, or of each code of a scalar


_LAYOUT = _PackedLayout(
    tuple((name, OBJECT_DTYPE[name].base.str, OBJECT_DTYPE[name].shape) for name in OBJECT_DTYPE.names or ()),
    {
        "origin": ORIGIN_LABELS,
        "contents": CONTENT_LABELS,
        "shapes": tuple(map(str, RED_CELL_FINDINGS)),
        "stages": tuple(PARASITE_STAGES),
    },
)
_LAYOUT_JSON = to_json(_LAYOUT)


@cache
def _parse_layout(layout_json: str) -> _PackedLayout:
    return from_json(layout_json, _PackedLayout)


def _unpack(packed: bytes, layout: _PackedLayout) -> RecordArray:
    """Convert `packed` to the current record type by field name and label. What it lacks is zero.

    Raises ValueError if `packed` is truncated, or has a label that this release does not know.
    """
    if layout == _LAYOUT:
        return np.frombuffer(packed, OBJECT_DTYPE)
    stored = np.frombuffer(packed, list(layout.fields))
    records = np.zeros(len(stored), OBJECT_DTYPE)
    for name in {name for name, *_ in layout.fields} & set(OBJECT_DTYPE.names or ()):
        if name not in layout.labels:
            records[name] = stored[name]
            continue
        if unknown_labels := set(layout.labels[name]) - set(_LAYOUT.labels[name]):
            raise ValueError(f"unknown {name} label {min(unknown_labels)!r}")
        indices = np.array([_LAYOUT.labels[name].index(label) for label in layout.labels[name]])
        if OBJECT_DTYPE[name].shape:
            records[name][:, indices] = stored[name]
        else:
            records[name] = indices[stored[name]]
    return records


def save(database: Database, image_id: int, observed: ObservedObjects) -> None:
    """Store `observed` for the image with the row id `image_id`, replacing any earlier objects."""
    with database.transaction(write=True) as db:
        sql = "REPLACE INTO objects (image, seen, layout) VALUES (?, ?, ?)"
        db.execute(sql, (image_id, observed.records.tobytes(), _LAYOUT_JSON))
        db.execute("DELETE FROM object_pictures WHERE image = ?", (image_id,))
        rows = [(image_id, index, jpeg) for index, jpeg in observed.thumbnails.items()]
        db.executemany("INSERT INTO object_pictures VALUES (?, ?, ?)", rows)


def load(database: Database, images: Mapping[str, int]) -> ObjectDetections:
    """Load the objects of `images` (row ids by key). Images without an object record are omitted."""
    sql = "SELECT ids.key, seen, layout FROM json_each(?) AS ids CROSS JOIN objects ON image = ids.value"
    rows = database.query(sql, to_json(dict(images)))
    try:
        arrays = {key: _unpack(packed, _parse_layout(layout_json)) for key, packed, layout_json in rows}
    except (ValueError, TypeError, IndexError) as error:
        problem = "is damaged or from a later release: an image's red cells cannot be read"
        raise BloodfilmError(f"{database.name} {problem} ({error})") from error
    return ObjectDetections.from_images(arrays)


def load_thumbnail(database: Database, images: Mapping[str, int], object_id: str) -> bytes | None:
    """Return the JPEG of the object `object_id` in one of `images`, or None if none was stored."""
    parsed = parse_object_id(object_id)
    if parsed is None or (key := parsed[0]) not in images:
        return None
    index = load(database, {key: images[key]}).find_row(object_id)
    rows = database.query("SELECT jpeg FROM object_pictures WHERE image = ? AND position = ?", images[key], index)
    return rows[0][0] if rows else None
