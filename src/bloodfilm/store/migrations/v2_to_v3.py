"""Format 2 (release 0.4) to format 3: one table of changes, sealed specimens, and counts with a known unit."""

import itertools
import sqlite3
import zlib
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from bloodfilm.store.migrations.v2_records import Json, compute_basis, encode_json, load_meta, save_meta
from bloodfilm.store.scripts import execute_script
from bloodfilm.white_cells.rules import FlagRule, list_omitted_alerts

_AMENDMENT_REASON = "Changed after signing, in an earlier release"
_MAX_WBC = 1000  # in 10^9/L
_MIN_WBC_PER_UL = 100
# The defaults of release 0.4 that a rules file of release 0.3 cannot contain: text, type, side, limit and level.
_ABSOLUTE_RULES = (
    ("Severe neutropenia", "neutrophil", "below", 0.5, "alert"),
    ("Neutropenia", "neutrophil", "below", 1.5, "alert"),
    ("Neutrophilia", "neutrophil", "above", 7.5, "note"),
    ("Lymphopenia", "lymphocyte", "below", 1.0, "note"),
    ("Lymphocytosis", "lymphocyte", "above", 4.0, "note"),
    ("Monocytosis", "monocyte", "above", 1.0, "note"),
    ("Eosinophilia", "eosinophil", "above", 0.5, "note"),
    ("Basophilia", "basophil", "above", 0.2, "note"),
)
_EMPTY_DETAILS = dict.fromkeys(("patient_id", "patient_name", "accession", "collected", "birth_date", "sex"), "")
_EMPTY_DETAILS_JSON: Json = _EMPTY_DETAILS | dict.fromkeys(("wbc", "wbc_corrected", "rbc", "wbc_without_unit"))
_UNDONE_BY = "(SELECT min(id) FROM edits WHERE undoes = edit)"


def _is_unit_ambiguous(wbc: float | None) -> bool:
    return wbc is not None and (wbc > _MAX_WBC or (wbc >= _MIN_WBC_PER_UL and wbc % 1 == 0))


def _upgrade_v1_rules(rules: list[Json]) -> None:
    for rule in rules:  # in release 0.4, a missing minimum would silence these alerts on a short count
        if rule.get("least_white") is None and rule["count"] in (["smudge_cell"], ["unidentified"]):
            rule["least_white"] = 0
    for text, cell_type, side, limit, level in _ABSOLUTE_RULES:
        code = text.lower().replace(" ", "_")
        rule = {"text": text, "code": code, "count": [cell_type], "absolute": True, side: limit, "level": level}
        rules.append(rule | {"from_age": 0} if code == "severe_neutropenia" else rule)


def _migrate_rules(db: sqlite3.Connection) -> None:
    """Add the omitted default alerts. Earlier releases dropped every default if a rules file had one rule."""
    counting = load_meta(db, "counting") or {}
    if (rules := counting.get("rules")) is None:
        return
    if not any(rule.get("code") or rule.get("absolute") for rule in rules):
        _upgrade_v1_rules(rules)
    rules += msgspec.to_builtins(list_omitted_alerts(msgspec.convert(rules, list[FlagRule])))
    save_meta(db, "counting", counting)


def _withhold_absolute_counts(report: Json) -> None:
    """Remove every figure and flag of `report` that derives from its white count."""
    report["details"] |= {"wbc": None, "wbc_without_unit": report["details"]["wbc"]}
    differential = report["differential"]
    differential["wbc"] = None
    for line in differential["lines"]:
        line |= dict.fromkeys(("absolute", "absolute_low", "absolute_high"))
        if (line.get("reference") or {}).get("unit") == "10^9/L":
            line |= dict.fromkeys(("reference", "interpretation"))
    text = "The white count has no known unit, so no absolute counts are given"
    dropped_flags = [flag for flag in differential["flags"] if "10⁹/L" in flag["text"]]
    for record in (report, differential):
        record["flags"] = [flag for flag in record["flags"] if flag not in dropped_flags]
        record["flags"].append({"level": "note", "text": text, "code": "white_count_unit"})


def _migrate_signed_counts(db: sqlite3.Connection) -> set[tuple[str, float]]:
    """Returns the specimen id and white count of each report that a person signed with the unit printed on it."""
    confirmed_counts = set()
    sql = "SELECT specimen, version, report FROM signatures WHERE json_extract(report, '$.details.wbc')"
    for specimen_id, version, text in db.execute(sql).fetchall():
        report = msgspec.json.decode(text)
        wbc = report["details"]["wbc"]
        if report.get("cells_digest") and wbc <= _MAX_WBC:  # a sign-off of format 1 has no digest, and showed no unit
            confirmed_counts.add((specimen_id, wbc))
        elif _is_unit_ambiguous(wbc):
            _withhold_absolute_counts(report)
            sql = "UPDATE signatures SET report = ?, page = NULL WHERE specimen = ? AND version = ?"
            db.execute(sql, (encode_json(report), specimen_id, version))
    return confirmed_counts


def _migrate_edits(db: sqlite3.Connection, confirmed_counts: set[tuple[str, float]]) -> None:
    """Convert corrections and decisions to changes. Format 2 stored all details in each edit to them."""
    db.execute("CREATE INDEX edits_undone ON edits (undoes)")
    db.execute("""INSERT INTO changes SELECT edit, NULL, file, 'cell', cell_id, coalesce(key, ''), coalesce(value, ''),
        (SELECT min(edits.id) FROM edits WHERE undoes = edit)
        FROM corrections LEFT JOIN json_each(corrections.changes) ORDER BY corrections.rowid""")
    db.execute(f"""INSERT INTO changes SELECT edit, specimen, file, topic, target, '', value, {_UNDONE_BY}
        FROM decisions WHERE topic != 'details' ORDER BY rowid""")
    active_details: dict[str, Json] = defaultdict(_EMPTY_DETAILS_JSON.copy)
    sql = f"SELECT edit, specimen, value, {_UNDONE_BY} FROM decisions WHERE topic = 'details' ORDER BY rowid"
    for edit_id, specimen_id, text, undone_by in db.execute(sql).fetchall():
        details = _EMPTY_DETAILS_JSON | msgspec.json.decode(text)
        if _is_unit_ambiguous(details["wbc"]) and (specimen_id, details["wbc"]) not in confirmed_counts:
            details |= {"wbc": None, "wbc_without_unit": details["wbc"]}
        rows = [
            (edit_id, specimen_id, name, encode_json(value), undone_by)
            for name, value in details.items()
            if value != active_details[specimen_id].get(name)
        ]
        db.executemany("INSERT INTO changes VALUES (?, ?, NULL, 'details', '', ?, ?, ?)", rows)
        if undone_by is None:
            active_details[specimen_id] = details
    db.execute("UPDATE edits SET undoable = 0 WHERE id IN (SELECT json_extract(record, '$.edit') FROM arrangements)")
    db.execute("DROP INDEX edits_undone")


def _has_signed_revision(db: sqlite3.Connection, revision: int, basis: str, report: Json) -> bool:
    """Return whether `basis` is that of `revision`, under any earlier rules and classes and with any mix-up."""
    lab_classes = (load_meta(db, "counting") or {}).get("classes", {})
    classes = [line["cell_type"] for line in report["differential"]["lines"] if line["cell_type"] in lab_classes]
    non_white = [line["cell_type"] for line in report["differential"]["lines"] if not line.get("unit")]
    states = itertools.product(range((load_meta(db, "rules_revision") or 0) + 1), (False, True))
    return any(compute_basis(revision, *state, set(classes) & set(non_white)) == basis for state in states)


def _get_rule_independent_content(report: Json) -> list[object]:
    red: dict = report.get("red") or {"findings": [], "parasites": {}}
    return [
        *(report.get(name) for name in ("details", "comment", "chosen", "images", "duplicates", "cells_digest")),
        [(row["count"], row["overruled"] and row["grade"]) for row in red["findings"]],
        [red["parasites"].get(name) for name in ("examined", "confirmed", "rejected")],
    ]


def _is_unchanged(db: sqlite3.Connection, specimen_id: str, basis: str, report: Json) -> bool:
    """Return whether nothing but the lab's rules, or another specimen, has changed since `report` was signed."""
    revision, version = db.execute("SELECT revision, version FROM specimens WHERE id = ?", (specimen_id,)).fetchone()
    if _has_signed_revision(db, revision, basis, report):
        return True
    sql = "SELECT summary FROM published WHERE specimen = ? AND stamp GLOB ?"
    for (summary,) in db.execute(sql, (specimen_id, f"{version} *")).fetchall():
        draft = msgspec.json.decode(summary)["report"]
        return _get_rule_independent_content(draft) == _get_rule_independent_content(report)
    return False


def _get_utc_offset_s(time: str) -> int:
    offset = datetime.fromisoformat(time).astimezone().utcoffset()
    return int(offset.total_seconds()) if offset else 0


def _migrate_signatures(db: sqlite3.Connection) -> None:
    """Seal each signed specimen that is unchanged, and open an amendment on the others."""
    sql = "SELECT specimen, version, time, json_extract(report, '$.details.collected') FROM signatures"
    for specimen_id, version, time, collected in db.execute(sql).fetchall():
        sql = """UPDATE signatures SET utc_offsets = ?3, last_edit = (SELECT coalesce(max(id), 0) FROM edits
            WHERE edits.time <= signatures.time) WHERE specimen = ?1 AND version = ?2"""
        db.execute(sql, (specimen_id, version, encode_json([*map(_get_utc_offset_s, (time, collected or time))])))
    sql = "SELECT specimen, max(version), token, report FROM signatures GROUP BY specimen"
    for specimen_id, version, basis, text in db.execute(sql).fetchall():
        report = msgspec.json.decode(text) if text else None
        if is_sealed := bool(report and _is_unchanged(db, specimen_id, basis, report)):
            db.execute("UPDATE specimens SET sealed = 1 WHERE id = ?", (specimen_id,))
            sql = """UPDATE signatures SET last_edit = (SELECT coalesce(max(id), 0) FROM edits)
                WHERE specimen = ? AND version = ?"""
            db.execute(sql, (specimen_id, version))
        else:
            sql = "INSERT INTO amendments (specimen, version, reason, author, time) VALUES (?, ?, ?, '', ?)"
            db.execute(sql, (specimen_id, version, _AMENDMENT_REASON, datetime.now(UTC).isoformat(timespec="seconds")))
        if report:
            # Format 2 did not record which images were signed. Any that were added later have higher ids.
            sql = """INSERT INTO signed_images SELECT specimen, images.id FROM images JOIN files ON files.id = file
                WHERE specimen = ? AND finished ORDER BY images.id LIMIT ?"""
            db.execute(sql, (specimen_id, -1 if is_sealed else report["images"]))
            sql = "SELECT rows FROM published_rows WHERE file = 'cells.csv' AND specimen = ?"
            for (rows,) in db.execute(sql, (specimen_id,)).fetchall():
                db.execute("INSERT INTO snapshots VALUES (?, ?, ?, NULL)", (specimen_id, version, zlib.compress(rows)))


def migrate(db: sqlite3.Connection, output_directory: str | None) -> None:
    execute_script(db, Path(__file__).with_name("format3.sql"))
    _migrate_signatures(db)
    _migrate_edits(db, _migrate_signed_counts(db))
    _migrate_rules(db)
    # The cards made for format 1 gave the whole window as one pixel, which is not a valid crop size.
    db.execute("""UPDATE models SET card = json_set(card, '$.crop_px', 128,
        '$.um_per_px', max(json_extract(card, '$.um_per_px') / 128.0, 0.01))
        WHERE json_extract(card, '$.crop_px') = 1""")
    db.execute("UPDATE published SET stamp = ''")
    execute_script(db, Path(__file__).with_name("format3_cleanup.sql"))
