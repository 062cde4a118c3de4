"""Format 1 (releases 0.1 to 0.3) to format 2 (release 0.4)."""

import hashlib
import itertools
import os
import sqlite3
import uuid
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from bloodfilm.store.migrations.v1_differential import (
    V1CellLabel,
    V1Counting,
    compute_differential,
    compute_state_digest,
)
from bloodfilm.store.migrations.v1_reader import BOX_COLUMNS, V1Cell, V1Image, read_images
from bloodfilm.store.migrations.v2_records import Json, compute_basis, encode_json, load_meta, save_meta
from bloodfilm.store.scripts import execute_script

_TABLES = ("cells", "images", "corrections", "kept", "edits", "seen", "sign_offs", "meta")
_MEASUREMENTS = (
    *("cell_area_um2", "nucleus_area_um2", "diameter_um", "nc_ratio"),
    *("lobes", "circularity", "nucleus_circularity", "nucleus_solidity"),
)
_NON_CLASSIFICATION_COLUMNS = frozenset({"specimen", "image", "cell_id", *BOX_COLUMNS, *_MEASUREMENTS})
_SETTINGS = ("single_cell", "um_per_px", "stop_at", "tile_shift")


@dataclass(frozen=True)
class _Provenance:
    """The description of the last run."""

    model: str = ""
    model_id: str = ""
    model_folder: str = ""
    time: str = ""
    heads: dict[str, list[str]] = field(default_factory=dict)
    window_um: float = 0
    settings: Json = field(default_factory=dict)
    drawn: bool = False


@dataclass
class _MigratedSpecimen:
    id: str
    name: str
    model: str
    cells: list[V1CellLabel] = field(default_factory=list)
    image_counts: Counter[bool] = field(default_factory=Counter)  # by whether the image had an error


def _insert(db: sqlite3.Connection, table: str, **row: object) -> int:
    columns = ", ".join(f'"{name}"' for name in row)
    sql = f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(row))})"
    return db.execute(sql, tuple(row.values())).lastrowid or 0


def _pack_path(path: str, output_directory: str | None) -> bytes:
    if output_directory and path.startswith(output_directory + os.sep):
        path = "./" + path[len(output_directory) + 1 :].replace(os.sep, "/")
    return os.fsencode(path)


def _rename_tables(db: sqlite3.Connection) -> None:
    sql = "SELECT type, name FROM sqlite_schema WHERE type IN ('index', 'trigger') AND sql > ''"
    for kind, name in db.execute(sql).fetchall():
        db.execute(f'DROP {kind} "{name}"')
    for table in _TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    db.execute("CREATE INDEX old_cells_by_image ON old_cells (image)")


def _add_specimen(
    db: sqlite3.Connection, image: V1Image, provenance: _Provenance, output_directory: str | None
) -> _MigratedSpecimen:
    name = image.record["specimen"]
    model = provenance.model_id
    settings = provenance.settings
    if image.run:
        _, model, *values = msgspec.json.decode(image.run, type=tuple[str, str, bool, float | None, int | None, int])
        settings = dict(zip(_SETTINGS, values, strict=True))
    # Format 1 described only the last run's model. The bundled model replaces any other.
    card = {"name": provenance.model, "method": "", "crop_px": 1, "um_per_px": provenance.window_um}
    card_json = encode_json(card | {"heads": provenance.heads, "format": 2})
    model_directory = provenance.model_folder if model == provenance.model_id else ""
    db.execute("INSERT OR IGNORE INTO models VALUES (?, ?, ?)", (model, card_json, model_directory))
    directory = image.path if image.record.get("kind") == "slide" else os.path.dirname(image.path)
    specimen = _MigratedSpecimen("s" + uuid.uuid4().hex[:12], name, model)
    _insert(
        db,
        "specimens",
        id=specimen.id,
        name=name,
        label=name,
        pinned=False,
        folder=_pack_path(directory, output_directory),
        settings=encode_json(settings),
        model=model,
        created=provenance.time or datetime.now(UTC).isoformat(timespec="seconds"),
        drawn=provenance.drawn,
    )
    return specimen


def _add_cell(db: sqlite3.Connection, image_id: int, model: str, cell: V1Cell) -> None:
    verdict = {
        name: value
        for name, value in cell.fields.items()
        if name not in _NON_CLASSIFICATION_COLUMNS and value is not None
    }
    row_id = _insert(
        db,
        "cells",
        image=image_id,
        cell_id=cell.cell_id,
        model=model,
        fault="",
        verdict=encode_json(verdict),
        embedding=cell.embedding,
        **dict(zip(BOX_COLUMNS, cell.box, strict=True)),
        **{name: cell.fields.get(name) for name in _MEASUREMENTS},
    )
    db.execute("INSERT INTO crops VALUES (?, ?, ?, ?, ?, ?)", (row_id, *cell.window, cell.outline, cell.jpeg))


def _add_image(
    db: sqlite3.Connection, specimen: _MigratedSpecimen, image: V1Image, output_directory: str | None
) -> None:
    record = image.record
    error = record.get("error", "")
    # A very large file's fingerprint ended with its modification time, which is not part of its content.
    digest = ":".join(image.fingerprint.split(":")[:2])
    keys = (f"{digest[:24] or 'unread'}:{specimen.id if copy > 1 else ''}:{copy}" for copy in itertools.count(1))
    key = next(key for key in keys if not db.execute("SELECT 1 FROM files WHERE key = ?", (key,)).fetchone())
    is_observed = bool(record.get("kind") or image.cells)
    file_id = _insert(
        db,
        "files",
        specimen=specimen.id,
        key=key,
        digest=digest,
        name=record["image"],
        path=_pack_path(image.path, output_directory),
        stamp="",
        state="failed" if error else "observed",
        error=error,
        shows_blood=is_observed and bool(digest) and not record.get("note", "").startswith("no blood film"),
    )
    if is_observed:
        image_id = _insert(
            db,
            "images",
            file=file_id,
            part="",
            key="i" + hashlib.sha256(f"{key}#".encode()).hexdigest()[:16],
            finished=True,
            record=encode_json(record | {"specimen": "", "image": "", "error": ""}),
            overview=image.overview,
        )
        for cell in image.cells:
            _add_cell(db, image_id, specimen.model, cell)
    labels = {cell.cell_id: V1CellLabel.from_fields(cell.cell_id, cell.fields) for cell in image.cells}
    for correction in image.corrections:
        edit_id = _insert(db, "edits", specimen=specimen.id, time=correction.time)
        values = (edit_id, file_id, correction.cell_id, encode_json(correction.changes))
        db.execute("INSERT INTO corrections VALUES (?, ?, ?, ?)", values)
        labels[correction.cell_id] = labels[correction.cell_id].apply_changes(correction.changes)
    specimen.cells += labels.values()
    specimen.image_counts[bool(error)] += 1


def _add_review(db: sqlite3.Connection, specimen: _MigratedSpecimen, counting: V1Counting) -> None:
    details = {}
    if specimen.name in counting.white_counts:
        details = dict(zip(("wbc", "wbc_corrected"), counting.white_counts[specimen.name], strict=True))
        edit_id = _insert(db, "edits", specimen=specimen.id, time=datetime.now(UTC).isoformat(timespec="seconds"))
        _insert(
            db, "decisions", edit=edit_id, specimen=specimen.id, topic="details", target="", value=encode_json(details)
        )
    sql = """UPDATE specimens SET started = 1 WHERE id = ? AND EXISTS (SELECT 1 FROM json_each(?)
        WHERE value IN seen OR value IN (SELECT cell_id FROM corrections))"""
    db.execute(sql, (specimen.id, encode_json([cell.cell_id for cell in specimen.cells])))
    sql = "SELECT name, time, state FROM old_sign_offs WHERE specimen = ? ORDER BY rowid"
    for version, (name, time, state) in enumerate(db.execute(sql, (specimen.name,)).fetchall(), 1):
        basis, report = "", None
        if state == compute_state_digest(specimen.cells):
            differential = compute_differential(specimen.name, specimen.cells, counting, specimen.image_counts[True])
            content = {"details": details, "differential": differential, "flags": differential["flags"]}
            report = encode_json(content | {"images": specimen.image_counts.total()})
            non_white = {cell.cell_type for cell in specimen.cells if not counting.classes.get(cell.cell_type, True)}
            basis = compute_basis(0, 0, False, non_white)
        _insert(
            db, "signatures", specimen=specimen.id, version=version, name=name, time=time, basis=basis, report=report
        )


def migrate(db: sqlite3.Connection, output_directory: str | None) -> None:
    _rename_tables(db)
    execute_script(db, Path(__file__).with_name("format2.sql"))
    provenance = msgspec.convert(load_meta(db, "provenance", "old_meta") or {}, _Provenance)
    counting = load_meta(db, "counting", "old_meta") or {}
    save_meta(db, "identity", uuid.uuid4().hex)
    save_meta(
        db, "counting", {name: counting[name] for name in ("rules", "split_bands", "classes") if name in counting}
    )
    save_meta(db, "has_old_files", True)
    db.execute("INSERT INTO seen SELECT cell_id FROM old_seen UNION SELECT cell_id FROM old_kept")
    specimens: dict[str, _MigratedSpecimen] = {}
    for image in read_images(db):
        if (name := image.record["specimen"]) not in specimens:
            specimens[name] = _add_specimen(db, image, provenance, output_directory)
        _add_image(db, specimens[name], image, output_directory)
    for specimen in specimens.values():
        _add_review(db, specimen, msgspec.convert(counting, V1Counting))
    for table in _TABLES:
        db.execute(f"DROP TABLE old_{table}")
