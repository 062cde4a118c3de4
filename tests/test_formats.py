"""Every stored format must load completely in every release. The fixtures never change."""

import json
import shutil
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from conftest import read_csv, run_cli
from reviewer import amend, load_conclusion, read_summary, save_photos, set_cell_type, sign

import bloodfilm
from bloodfilm.domain.cells import Cells
from bloodfilm.services.conclusion import specimen
from bloodfilm.services.review import editing, signing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.database import Database
from bloodfilm.store.migrations import v2_to_v3
from bloodfilm.store.store import Store

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("format-*"))
RELEASES = sorted(Path(__file__).with_name("fixtures").glob("releases/0.[123].0"))  # in format 1
RELEASE_0_4 = Path(__file__).with_name("fixtures") / "releases" / "0.4.0"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_stored_analysis_loads_completely(fixture, tmp_path):
    result = bloodfilm.load(shutil.copytree(fixture / "analysis", tmp_path / "old"))
    result.save(tmp_path / "new")
    for old_row, new in zip(read_csv(fixture / "cells.csv"), read_csv(tmp_path / "new" / "cells.csv"), strict=True):
        assert old_row.items() <= new.items()
        assert result.crop(old_row["cell_id"]).shape == (128, 128, 3)
        assert len(result.outline(old_row["cell_id"]).cell) > 8
    assert (result.analysis.signed("film").name, result.differential["film"]["hairy_cell"].count) == ("Reviewer", 1)


def test_format_2_keeps_details_matches_red_cells_and_signed_versions(tmp_path):
    old_directory = shutil.copytree(FIXTURES[1] / "analysis", tmp_path / "old")
    film = load_conclusion(old_directory, "film")
    report = film.report
    assert (report.details.accession, report.details.rbc, report.comment) == ("A-1", 4.5, "A drawn film.")
    assert (len(film.cells), len(film.cells.counted)) == (7, 4)
    assert (report.red["teardrop"].count, report.red["target_cell"].grade) == (1, "moderate")
    assert [signature.name for signature in film.signatures] == ["First reviewer", "Reviewer"]


def test_format_3_keeps_snapshot_amendment_and_edit_history(tmp_path):
    with Store(shutil.copytree(FIXTURES[2] / "analysis", tmp_path / "old")) as store:
        specimen_id = store.specimens.find_by_name("film").id
        result, draft = specimen.conclude_result(store, specimen_id), specimen.conclude(store, specimen_id)
        assert [signature.reason for signature in result.signatures] == ["", "Wrong count"]
        assert (result.report.details.wbc, result.report.red["teardrop"].count) == (7, 1)
        assert [record.finding for record in result.objects.records() if record.retyped] == ["teardrop"]
        assert (draft.amendment.author, draft.report.comment) == ("Reviewer", "Not signed yet.")
        assert editing.undo_latest(store, specimen_id).idempotency_key == "comment"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_stored_model_gives_same_predictions(fixture, classes):
    cells = bloodfilm.analyze(classes, single_cell=True, model=fixture / "model", um_per_px=0.1).cells
    assert cells["best_guess"].tolist() == ["lymphocyte"] * 10 + ["atypical"] * 10 + ["neutrophil"] * 10


def test_newer_format_raises_error(out):
    database = Database(out)
    database.query("PRAGMA user_version = 99")
    database.close()
    assert "upgrade bloodfilm" in run_cli("export", out, "--format", "coco", "-o", out / "c", code=2)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """An output folder as that release left it, with its photos gone: a signed film, a lapsed one and a deleted one."""
    return request.param


def test_upgrade_preserves_review(release, tmp_path):
    old_directory = shutil.copytree(release, tmp_path / "old")
    bloodfilm.load(old_directory).save(old_directory)
    cells = {row["cell_id"]: row for row in read_csv(old_directory / "cells.csv")}
    assert len(cells) == len(read_csv(release / "cells.csv"))
    assert all(row.items() <= cells[row["cell_id"]].items() for row in read_csv(release / "cells.csv"))
    assert {name: row["status"] for name, row in read_summary(old_directory).items()} == {
        "gone": "started",
        "lapsed": "changed",
        "signed": "signed",
    }
    assert read_summary(release)["signed"].items() <= read_summary(old_directory)["signed"].items()
    before, after = (
        [row for row in read_csv(directory / "differential.csv") if row["specimen"] == "signed"]
        for directory in (release, old_directory)
    )
    assert all(old_row.items() <= new_row.items() for old_row, new_row in zip(before, after, strict=True))
    assert "1 image could not be read" in read_summary(old_directory)["lapsed"]["flags"]
    assert (old_directory / "before-upgrade" / "cells.csv").read_bytes() == (release / "cells.csv").read_bytes()


@pytest.mark.usefixtures("absolute_counts_from_few_cells")
def test_upgraded_store_accepts_runs_and_amendments(release, tmp_path):
    old_directory = shutil.copytree(release, tmp_path / "old")
    run_cli("analyze", save_photos(tmp_path / "signed", [1]), "-o", old_directory)
    assert [row["status"] for name, row in read_summary(old_directory).items() if name.endswith("signed")] == [
        "signed",
        "waiting",
    ]
    first = load_conclusion(old_directory, "signed").signature
    amend(old_directory, "signed")
    set_cell_type(old_directory, "signed", "lymphocyte")
    count = load_conclusion(old_directory, "signed").report.differential
    assert (count.white_cells, count["lymphocyte"].absolute, count["endothelial"].count) == (3, pytest.approx(2.5), 1)
    second = sign(old_directory, "signed")
    assert load_conclusion(old_directory, "signed").signatures == [first, second]


@pytest.mark.parametrize("release", [RELEASES[-1], RELEASE_0_4], ids=lambda path: path.name)
def test_failed_upgrade_leaves_store_unchanged(release, tmp_path, monkeypatch):
    def dump_database():
        with closing(sqlite3.connect(old_directory / "analysis.sqlite")) as db:
            return db.execute("PRAGMA user_version").fetchone(), list(db.iterdump())

    def raise_disk_full(*arguments):
        raise OSError("disk full")

    old_directory = shutil.copytree(release, tmp_path / "old")
    before = dump_database()
    monkeypatch.setattr(v2_to_v3, "_migrate_rules", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        bloodfilm.load(old_directory)
    assert dump_database() == before


def read_schema(database):
    """Return the columns, indexes and triggers of every table."""
    objects = database.query("SELECT type, name, tbl_name FROM sqlite_schema ORDER BY 1, 2")
    sql = 'SELECT name, type, "notnull", pk FROM pragma_table_xinfo(?)'
    return [(*row, database.query(sql, row[1])) for row in objects]


@pytest.mark.parametrize("source", [RELEASES[0], RELEASE_0_4], ids=lambda path: path.name)
def test_migrated_schema_equals_new_schema(source, tmp_path):
    migrated = Database(shutil.copytree(source, tmp_path / "old"))
    assert read_schema(migrated) == read_schema(Database(None))
    assert migrated.query("PRAGMA foreign_key_check") == []


def copy_release_0_3(tmp_path, **counting):
    """Return a copy of the store of release 0.3.0, with `counting` merged into its settings."""
    directory = shutil.copytree(RELEASES[-1], tmp_path / "old")
    with closing(sqlite3.connect(directory / "analysis.sqlite")) as db, db:
        db.execute("UPDATE meta SET value = json_patch(value, ?) WHERE key = 'counting'", [json.dumps(counting)])
    return directory


@pytest.mark.parametrize("wbc", [7400, 800])
@pytest.mark.usefixtures("absolute_counts_from_few_cells")
def test_count_without_unit_gives_no_absolute_count_until_unit_is_given(wbc, tmp_path):
    old_directory = copy_release_0_3(tmp_path, white_counts={"signed": [wbc, True]})
    bloodfilm.load(old_directory).save(old_directory)
    assert read_summary(old_directory)["signed"]["status"] == "signed"
    assert {row["absolute"] for row in read_csv(old_directory / "differential.csv")} == {""}
    run_cli("export", old_directory, "--format", "hl7", "-o", tmp_path / "hl7")
    messages = [path.read_text() for path in (tmp_path / "hl7").glob("*.hl7")]
    assert messages
    assert not any("10*9/L" in message for message in messages)
    amend(old_directory, "signed")
    with Store(old_directory) as store:
        specimen_id = store.specimens.find_by_name("signed").id
        details = store.edits.get_details(specimen_id)
        assert (details.wbc, details.wbc_without_unit) == (None, wbc)
        editing.set_details(store, specimen_id, details.merge(bloodfilm.Details(wbc=wbc / 1000)))
    assert sign(old_directory, "signed").report.differential.wbc == wbc / 1000


def test_stored_rules_of_release_0_3_raise_severe_neutropenia(tmp_path):
    rules = tomllib.loads((FIXTURES[0] / "flags.toml").read_text())["flag"]
    rules[1]["above"] = 3
    old_directory = copy_release_0_3(tmp_path, rules=rules)
    run_cli("analyze", save_photos(tmp_path / "new", [1]), "-o", old_directory, "--wbc", 0.3, "--wbc-corrected")
    assert "severe_neutropenia" in [flag.code for flag in load_conclusion(old_directory, "new").report.flags]
    with Store(old_directory) as store:
        assert store.lab.get_counting().rules[1].above == 3
        assert store.lab.get_counting().rules[4].least_white == 0


def test_stored_rules_of_release_0_4_gain_omitted_alerts(tmp_path):
    directory = shutil.copytree(FIXTURES[1] / "analysis", tmp_path / "out")
    rule = {"text": "Neutropenia", "code": "neutropenia", "count": ["neutrophil"], "absolute": True, "below": 2.0}
    with closing(sqlite3.connect(directory / "analysis.sqlite")) as db, db:
        db.execute("REPLACE INTO meta VALUES ('counting', ?)", [json.dumps({"rules": [rule]})])
    with Store(directory) as store:
        limits = [(rule.code, rule.below) for rule in store.lab.get_counting().rules]
    assert [limit for limit in limits if "neutropenia" in limit[0]] == [("neutropenia", 2), ("severe_neutropenia", 0.5)]
    assert ("erythroblasts", None) in limits


@pytest.fixture
def upgraded(tmp_path):
    """A store of release 0.4.0 with one film for each of these histories.

    `signed` was signed last. `rules` was signed before a rule change, and so were `reverted`, which then had an edit
    undone, and `changed`, which then got a correction, another patient ID and a photo. `open` is unsigned.
    """
    with Store(shutil.copytree(RELEASE_0_4, tmp_path / "old")) as store:
        yield store


def test_upgrade_seals_unchanged_films_and_opens_amendment_on_changed_film(upgraded):
    statuses = {name: load_conclusion(upgraded.directory, name).status for name in read_summary(RELEASE_0_4)}
    assert statuses == dict.fromkeys(("signed", "rules", "reverted"), "signed") | {
        "changed": "changed",
        "open": "started",
    }
    specimen_id = upgraded.specimens.find_by_name("changed").id
    draft, result = specimen.conclude(upgraded, specimen_id), specimen.conclude_result(upgraded, specimen_id)
    assert (draft.report.details.patient_id, len(draft.cells), draft.cells["cell_type"][0]) == ("P9", 2, "monocyte")
    assert (result.report.details.patient_id, result.cells["cell_type"].tolist()) == ("P3", ["neutrophil"])
    assert draft.amendment.reason


@pytest.mark.usefixtures("absolute_counts_from_few_cells")
def test_upgrade_keeps_edit_history_and_signed_counts(upgraded):
    specimen_id = upgraded.specimens.find_by_name("open").id
    assert upgraded.edits.get_details(specimen_id).wbc_without_unit == 800
    assert load_conclusion(upgraded.directory, "signed").report.differential["neutrophil"].absolute == 150
    assert load_conclusion(upgraded.directory, "open").cells["cell_type"].tolist() == ["basophil"]
    assert editing.undo_latest(upgraded, specimen_id).idempotency_key == "first"


def test_migrated_signed_film_keeps_cells_under_changed_classification(upgraded, monkeypatch):
    def classify_as_blasts(*arguments):
        cells, outputs = classify(*arguments)
        cell_types = cells["cell_type"].copy()
        cell_types[:] = "blast"
        return Cells({**cells.columns, "cell_type": cell_types}), outputs

    classify = specimen.conclude_white_cells
    monkeypatch.setattr(specimen, "conclude_white_cells", classify_as_blasts)
    bloodfilm.load(upgraded.directory).save(upgraded.directory.parent / "new")
    for name in ("cells.csv", "differential.csv"):
        expected, actual = (
            [row for row in read_csv(directory / name) if row["specimen"] in ("signed", "rules", "reverted")]
            for directory in (RELEASE_0_4, upgraded.directory.parent / "new")
        )
        assert all(expected_row.items() <= new.items() for expected_row, new in zip(expected, actual, strict=True))
    assert load_conclusion(upgraded.directory, "open").cells["cell_type"].tolist() == ["blast"]


def test_discarding_migrated_amendment_restores_signed_details(upgraded):
    specimen_id = upgraded.specimens.find_by_name("changed").id
    arranging.split_specimen(upgraded, specimen_id, [upgraded.files.list_for_specimen(specimen_id)[-1].id], "new photo")
    signing.discard_amendment(upgraded, specimen_id)
    signing.open_amendment(upgraded, specimen_id, "Second review")
    draft = specimen.conclude(upgraded, specimen_id)
    assert (draft.report.details.patient_id, draft.cells["cell_type"].tolist()) == ("P3", ["neutrophil"])
