"""Corrections, classes and signatures, through the services that the app and imports use."""

import shutil
from dataclasses import replace

import pytest
from conftest import read_csv, run_cli
from reviewer import read_summary, set_cell_type, sign

import bloodfilm
from bloodfilm.domain.edits import EditContext
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.publishing import get_page_name
from bloodfilm.services.review import editing, lab_settings, originals, signing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store


@pytest.fixture
def store(out):
    with Store(out) as opened:
        yield opened


@pytest.fixture
def film(store):
    return store.specimens.find_by_name("photos").id


@pytest.fixture
def cell_ids(store, film):
    return conclude(store, film).cells["cell_id"].tolist()


def get_cell(store, film, cell_id):
    return next(record for record in conclude(store, film).cells.records() if record.cell_id == cell_id)


def list_confirmed_blasts(out):
    return [row for row in read_csv(out / "cells.csv") if row["cell_type"] == "blast" and row["reviewed"] == "true"]


def test_corrections_persist_after_move_model_change_and_image_deletion(photos, out, model, tmp_path):
    set_cell_type(out, "photos", "blast")
    out = shutil.move(out, tmp_path / "moved")
    model.copy_with({}, calibration=replace(model.card.calibration, doubtful=0.6)).save(tmp_path / "m")
    run_cli("analyze", photos, "-o", out, "--model", tmp_path / "m", "--um-per-px", 0.11)
    assert {row["scale_source"] for row in read_csv(out / "images.csv")} == {"user"}
    assert (len(list_confirmed_blasts(out)), len(read_csv(out / "cells.csv"))) == (1, 8)
    (photos / "a.jpg").unlink()
    run_cli("analyze", photos, "-o", out)
    assert (len(list_confirmed_blasts(out)), len(read_csv(out / "cells.csv"))) == (1, 8)
    assert "1 blast" in (out / "report.html").read_text()
    bloodfilm.load(out).save(tmp_path / "copy")
    assert list_confirmed_blasts(tmp_path / "copy") == list_confirmed_blasts(out)


def test_corrected_cell_persists_when_new_analysis_misses_it(photos, out):
    set_cell_type(out, "photos", "blast", slice(None))
    run_cli("analyze", photos, "-o", out, "--single-cell")
    assert len(list_confirmed_blasts(out)) == 8


def test_latest_correction_applies_and_undo_restores_previous(store, film, cell_ids):
    first = cell_ids[0]
    editing.correct_cells(store, film, {first: {"cell_type": "blast", "cell_size": "big"}}, EditContext("r1"))
    editing.correct_cells(store, film, {first: {"cell_type": "monocyte"}}, EditContext("r2"))
    editing.correct_cells(store, film, {first: {"cell_type": "blast"}}, EditContext("r1"))  # sent again
    record = get_cell(store, film, first)
    assert (record.cell_type, record.attributes["cell_size"], record.possible_blast) == ("monocyte", "big", False)
    for _ in range(2):
        editing.undo_edit(store, film, "r2")
    assert get_cell(store, film, first).cell_type == "blast"


def test_subtype_edit_keeps_type_and_possible_blast(store, film, cell_ids):
    first, second = cell_ids[:2]
    editing.correct_cells(
        store, film, {first: {"cell_type": "neutrophil"}, second: {"cell_type": "blast"}}, EditContext("types")
    )
    with pytest.raises(BloodfilmError, match="subtype cannot be"):
        editing.correct_cells(store, film, {first: {"subtype": "band"}, second: {"subtype": "band"}})
    editing.correct_cells(store, film, {first: {"subtype": "band"}})
    assert (get_cell(store, film, first).subtype, get_cell(store, film, second).possible_blast) == ("band", True)


@pytest.mark.parametrize("changes", [{"cell_type": "nonsense"}, {"x": "3"}, {"cell_size": "huge"}])
def test_invalid_edit_changes_nothing(store, film, cell_ids, changes):
    with pytest.raises(BloodfilmError, match="cannot be"):
        editing.correct_cells(store, film, {cell_ids[0]: {"cell_type": "blast"}, cell_ids[1]: changes})
    assert not conclude(store, film).cells["reviewed"].any()


def test_edit_to_cell_of_another_specimen_raises_error(store, film, cell_ids):
    other = arranging.create_specimen(store, "other").id
    with pytest.raises(BloodfilmError, match="not in this specimen"):
        editing.correct_cells(store, other, {cell_ids[0]: {"cell_type": "blast"}})
    editing.correct_cells(store, film, {cell_ids[0]: {"cell_type": "blast"}}, EditContext("r"))
    with pytest.raises(BloodfilmError, match="another specimen"):
        editing.undo_edit(store, other, "r")


def test_add_cell_is_idempotent_and_undoable(photos, field, tmp_path):
    run_cli("analyze", photos / "a.jpg", "-o", tmp_path / "o", "--single-cell")
    missed = field.white_cells[1]
    with Store(tmp_path / "o") as store:
        conclusion = conclude(store, store.specimens.list_all()[0].id)
        arguments = (store, conclusion.specimen.id, conclusion.images[0].id, (missed.x, missed.y))
        added = originals.add_cell(*arguments, EditContext("r"))
        assert originals.add_cell(*arguments, EditContext("r")) == added
        assert get_cell(store, conclusion.specimen.id, added).reason == "added by the reviewer"
        with pytest.raises(BloodfilmError, match="already"):
            originals.add_cell(*arguments)
        editing.undo_edit(store, conclusion.specimen.id, "r")
        assert len(conclude(store, conclusion.specimen.id).cells) == 1


def test_saving_to_same_directory_changes_nothing(out, monkeypatch):
    monkeypatch.chdir(out.parent)
    before = read_csv(out / "cells.csv")
    bloodfilm.load("out").save(out)
    assert read_csv(out / "cells.csv") == before


def test_signing_requires_current_token_and_viewed_cells(out, store, film, cell_ids):
    stale = conclude(store, film).token
    set_cell_type(out, "photos", "myelocyte", slice(2))
    with pytest.raises(BloodfilmError, match="another tab"):
        signing.sign_specimen(store, film, "R", stale)
    with pytest.raises(BloodfilmError, match="6 cells must be looked at"):
        signing.sign_specimen(store, film, "R", conclude(store, film).token)


def test_signing_requires_decided_blasts(photos, model, tmp_path):
    model.copy_with({}, calibration=replace(model.card.calibration, possible_blast=0.0)).save(tmp_path / "wary")
    out = tmp_path / "o"
    run_cli("analyze", photos, "-o", out, "--model", tmp_path / "wary")
    with pytest.raises(BloodfilmError, match="8 possible blasts must be decided"):
        sign(out, "photos")
    set_cell_type(out, "photos", "lymphocyte", slice(1, None))
    set_cell_type(out, "photos", "unidentified")
    with pytest.raises(BloodfilmError, match="1 possible blast must be decided"):
        sign(out, "photos")
    set_cell_type(out, "photos", "blast")
    assert sign(out, "photos").version == 1


@pytest.mark.parametrize("name", ["山田\u3000太郎", "A.\u00a0Reviewer", "مهر\u200cنوش"])
def test_signer_name_accepts_any_script(name, out):
    sign(out, "photos", name)
    assert read_summary(out)["photos"]["signed_by"] == name


def test_class_is_renamed_with_cells_and_removed_when_unused(store, film, cell_ids):
    editing.correct_cells(store, film, {cell_ids[0]: {"cell_type": lab_settings.add_class(store, "Hairi", False)}})
    assert lab_settings.rename_class(store, "hairi", "Hairy") == get_cell(store, film, cell_ids[0]).cell_type == "hairy"
    assert lab_settings.get_lab_classes(store) == {"hairy": False}
    with pytest.raises(BloodfilmError, match="1 cell first"):
        lab_settings.remove_class(store, "hairy")
    editing.correct_cells(store, film, {cell_ids[0]: {"cell_type": "lymphocyte"}}, EditContext("r"))
    lab_settings.remove_class(store, "hairy")
    assert "hairy" not in editing.get_column_choices(store, film)["cell_type"]
    editing.undo_edit(store, film, "r")
    assert conclude(store, film).report.differential.white_cells == 7


def test_edit_republishes_only_edited_specimen(photos, field, out, store, film, tmp_path):
    bloodfilm.analyze(field.pixels[:, ::-1]).save(out)
    other = out / get_page_name(store.specimens.find_by_name("image").id)
    before = other.stat().st_mtime_ns
    set_cell_type(out, "photos", "blast")
    assert "1 blast" in (out / get_page_name(film)).read_text()
    assert other.stat().st_mtime_ns == before


@pytest.mark.parametrize("name", ["cells.csv", "report.html"])
def test_user_modified_output_is_not_overwritten(name, photos, out):
    (out / name).write_text("my notes")
    assert "has been changed" in run_cli("analyze", photos, "-o", out, "--split-bands", code=2)
    assert (out / name).read_text() == "my notes"
    (out / name).rename(out / "notes")
    run_cli("analyze", photos, "-o", out)
    assert "photos" in (out / name).read_text()


def test_user_file_among_reports_is_kept(photos, out):
    (out / "specimens" / "1042.html").write_text("mine")
    run_cli("analyze", photos, "-o", out, "--split-bands")
    assert (out / "specimens" / "1042.html").read_text() == "mine"
