"""Reads the images and cells of format 1, and attaches each correction to the cell that it applied to."""

import io
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import cv2
import msgspec
import numpy as np
from PIL import Image

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray
from bloodfilm.store.migrations.v2_records import Json

BOX_COLUMNS = ("x", "y", "width", "height")
_MISSING_NOTE = "the image is gone; its corrected cells are kept"
_REPLACED_NOTE = "this is not the picture that was reviewed; that one's corrected cells are kept beside its own"
_SAME_CELL_IOU = 0.3
_DUPLICATE_IOU = 0.5
_GRID_SIZE = 64
_MAX_SHIFT = 10  # pixels of that grid
_MIN_SIMILARITY = 0.8


@dataclass(frozen=True)
class V1Cell:
    cell_id: str
    fields: Json  # by column of cells.csv
    window: tuple[int, int, int]  # the crop's left, top and side
    outline: bytes | None
    embedding: bytes | None
    jpeg: bytes

    @property
    def box(self) -> tuple[int, ...]:
        return tuple(int(self.fields[name] or 0) for name in BOX_COLUMNS)


@dataclass(frozen=True)
class V1Correction:
    time: str
    cell_id: str
    changes: dict[str, str]


@dataclass(frozen=True)
class V1Image:
    record: Json
    path: str = ""
    fingerprint: str = ""
    run: str = ""  # JSON of the release, the model identity and the settings; empty after an error
    overview: bytes | None = None
    cells: list[V1Cell] = field(default_factory=list)
    corrections: list[V1Correction] = field(default_factory=list)  # the active ones, oldest first


def _select_cells(db: sqlite3.Connection, source: str, *values: object) -> list[V1Cell]:
    rows = db.execute(f"SELECT cell_id, fields, square, outline, embedding, crop FROM {source}", values)
    return [
        V1Cell(cell_id, msgspec.json.decode(fields), msgspec.json.decode(square, type=tuple[int, int, int]), *blobs)
        for cell_id, fields, square, *blobs in rows
    ]


def _get_corners(cells: list[V1Cell]) -> FloatArray:
    corners = np.array([cell.box for cell in cells], float).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    return corners


def _extract_texture(cell: V1Cell, window: tuple[int, int, int]) -> np.ndarray:
    """Return the band-passed crop on the grid of `window`. The low frequencies are alike in all cells."""
    green = np.asarray(Image.open(io.BytesIO(cell.jpeg)).convert("RGB"), np.float32)[..., 1]
    left, top, side = cell.window
    zoom = _GRID_SIZE / window[2]
    matrix = np.column_stack([np.eye(2) * zoom * side / len(green), np.subtract((left, top), window[:2]) * zoom])
    warped = cv2.warpAffine(cv2.blur(green, (2, 2)), matrix, (_GRID_SIZE, _GRID_SIZE), borderMode=cv2.BORDER_REPLICATE)
    return cv2.GaussianBlur(warped, (0, 0), 0.9) - cv2.GaussianBlur(warped, (0, 0), 2.0)


def _is_same_cell(cell: V1Cell, other: V1Cell) -> bool:
    """Compare two crops at one position, because cameras reuse file names for the next patient."""
    if cell.cell_id == other.cell_id:
        return True
    window = min(cell.window, other.window, key=lambda square: square[2])
    template = _extract_texture(other, window)[_MAX_SHIFT:-_MAX_SHIFT, _MAX_SHIFT:-_MAX_SHIFT]
    return cv2.matchTemplate(_extract_texture(cell, window), template, cv2.TM_CCOEFF_NORMED).max() >= _MIN_SIMILARITY


def _attach_corrections(db: sqlite3.Connection, image: V1Image, corrections: list[V1Correction]) -> V1Image:
    """Format 1 stored a copy of each corrected cell. A copy that matches no cell of the image becomes a cell."""
    cell_ids = dict.fromkeys(correction.cell_id for correction in corrections)
    copies = [_select_cells(db, "old_kept WHERE cell_id = ?", cell_id)[0] for cell_id in cell_ids]
    cells = list(image.cells)
    pairs = [
        (copies[i], cells[j])
        for i, j in geometry.match_boxes(_get_corners(copies), _get_corners(cells), _SAME_CELL_IOU)
    ]
    targets = {copy.cell_id: cell.cell_id for copy, cell in pairs if _is_same_cell(copy, cell)}
    notes = [image.record.get("note"), _REPLACED_NOTE if len(targets) < len(pairs) else ""]
    for copy in copies:
        if copy.cell_id in targets:
            continue
        attached = [other for other in copies if other.cell_id in targets]
        overlaps = geometry.compute_iou(_get_corners([copy]), _get_corners(attached))[0]
        candidates = (other for other, overlap in zip(attached, overlaps, strict=True) if overlap >= _DUPLICATE_IOU)
        duplicate = next((other for other in candidates if _is_same_cell(copy, other)), None)
        targets[copy.cell_id] = targets[duplicate.cell_id] if duplicate else copy.cell_id
        if duplicate is None:
            cells.append(copy)
    return replace(
        image,
        record={"image": copies[0].fields.get("image"), **image.record, "note": "; ".join(filter(None, notes))},
        cells=cells,
        corrections=[replace(correction, cell_id=targets[correction.cell_id]) for correction in corrections],
    )


def _read_corrections(db: sqlite3.Connection) -> dict[tuple[str, str], list[V1Correction]]:
    sql = """SELECT specimen, name, time, cell_id, changes FROM old_corrections JOIN old_kept USING (cell_id)
        JOIN old_edits ON id = edit WHERE edit NOT IN (SELECT undoes FROM old_edits WHERE undoes > 0)
        ORDER BY old_corrections.rowid"""
    by_image = defaultdict(list)
    for specimen, name, time, cell_id, changes in db.execute(sql):
        by_image[specimen, name].append(V1Correction(time, cell_id, msgspec.json.decode(changes, type=dict[str, str])))
    return by_image


def read_images(db: sqlite3.Connection) -> Iterator[V1Image]:
    """Yield the images in the tables of format 1, whose names have the prefix `old_`."""
    corrections_by_image = _read_corrections(db)
    sql = "SELECT id, specimen, name FROM old_images WHERE record IS NOT NULL ORDER BY specimen, name"
    for image_id, specimen, name in db.execute(sql).fetchall():
        sql = "SELECT record, source, fingerprint, run, overview FROM old_images WHERE id = ?"
        record, source, fingerprint, run, overview = db.execute(sql, (image_id,)).fetchone()
        cells = _select_cells(db, "old_cells WHERE image = ? ORDER BY rowid", image_id)
        image = V1Image(msgspec.json.decode(record, type=Json), os.fsdecode(source), fingerprint, run, overview, cells)
        corrections = corrections_by_image.pop((specimen, name), [])
        yield _attach_corrections(db, image, corrections) if corrections else image
    for (specimen, _), corrections in corrections_by_image.items():
        yield _attach_corrections(db, V1Image({"specimen": specimen, "note": _MISSING_NOTE}), corrections)
