"""Backup, restore, and erasing a patient."""

import itertools
import os
import shutil
import sqlite3
import threading
import zipfile
import zlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import read_csv, run_cli
from exchange import amend_details, open_amendment, read_files, sign_specimen
from lab_systems import build_analyser_message, wait_until
from reviewer import save_photos

from bloodfilm.app.uploads import Uploads
from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.interchange.clinical.analyser import parse_messages, read_counts
from bloodfilm.interchange.clinical.message import build_signed_messages
from bloodfilm.services.analyser.attaching import store_counts
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery import sending
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.maintenance import backup, erasing
from bloodfilm.services.review import calibration, editing, originals
from bloodfilm.services.specimens import arranging
from bloodfilm.store.connections import BackupSchedule, Destination, DestinationKind
from bloodfilm.store.store import Store
from bloodfilm.white_cells.lab_calibration import CalibrationFit, LabCalibration, OutputCorrection

QUIMBY = Details(patient_id="MRN-0048213", patient_name="Quimby, Zoë", accession="AC77120", birth_date="1980-04-23")
OTHER = Details(patient_id="MRN-0055555", patient_name="Sample, Bob", accession="AC88230")


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    """A workspace that holds the photos of p1, which has two, and of p2 and p3."""
    out = tmp_path_factory.mktemp("maintenance") / "out"
    for name, seeds in {"p1": [1, 2], "p2": [3], "p3": [4]}.items():
        save_photos(out / "photos" / name, seeds)
    run_cli("analyze", out / "photos", "-o", out)
    return out


@pytest.fixture
def store(analysis, tmp_path):
    with Store(shutil.copytree(analysis, tmp_path / "out")) as store:
        for name, details in (("p1", QUIMBY), ("p2", OTHER)):
            editing.set_details(store, get_id(store, name), details)
        yield store


def get_id(store, name):
    return store.specimens.find_by_name(name).id


def set_directory(store, directory):
    sending.set_destination(store, Destination(DestinationKind.HL7_DIRECTORY, str(directory)))


def upload_file(store, name, file_name, content):
    uploads = Uploads(store.directory)
    with uploads.create_temporary_path(len(content)) as path:
        path.write_bytes(content)
        return uploads.store_file(get_id(store, name), file_name, path)


def test_backup_during_edits_restores_whole(store, tmp_path):
    set_directory(store, tmp_path)
    sign_specimen(store)
    upload_file(store, "p2", "waiting.jpg", b"not analysed yet")
    specimen_ids = get_id(store, "p2"), get_id(store, "p3")
    stop_event = threading.Event()

    def edit_comments():
        for number in itertools.takewhile(lambda _: not stop_event.wait(0.002), itertools.count()):
            with store.database.transaction(write=True):
                for specimen_id in specimen_ids:
                    editing.set_comment(store, specimen_id, str(number))

    (thread := threading.Thread(target=edit_comments)).start()
    try:
        first_number = int(wait_until(lambda: store.edits.get_comment(specimen_ids[0])))
        assert "verified. Specimens: 3" in run_cli("backup", store.directory, "-o", tmp_path / "lab.zip")
    finally:
        stop_event.set()
        thread.join()
    assert "paused" in run_cli("restore", tmp_path / "lab.zip", "-o", tmp_path / "restored")
    publish(store)
    with Store(tmp_path / "restored") as restored:
        (comment,) = set(map(restored.edits.get_comment, specimen_ids))
        assert int(comment) >= first_number
        assert len(Uploads(restored.directory).list_pending(specimen_ids[0])) == 1
        assert all(map(originals.find_unchanged_path, restored.files.list_for_specimen(get_id(store, "p1"))))
        assert len(restored.deliveries.list_pending()) == 1 and not sending.deliver_next(restored)
    original_files, restored_files = read_files(store.directory), read_files(tmp_path / "restored")
    assert original_files.keys() == restored_files.keys()
    for name in original_files:
        if name.endswith((".jpg", "-v1.html", "cells.csv")):
            assert original_files[name] == restored_files[name]


def test_damaged_backup_restores_nothing(store, tmp_path):
    backup.create_backup(store, path := tmp_path / "lab.zip")
    content = path.read_bytes()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "altered.zip", "w") as altered:
        for name in source.namelist():
            altered.writestr(name, source.read(name) + b"x" * name.endswith(".jpg"))
    flipped = content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]
    for damaged in (content[:-100], flipped, (tmp_path / "altered.zip").read_bytes(), b""):
        path.write_bytes(damaged)
        assert "is damaged" in run_cli("restore", path, "-o", tmp_path / "restored", code=2)
        assert list((tmp_path / "restored").iterdir()) == []


def test_backup_and_restore_replace_nothing_of_the_users(store, tmp_path):
    (tmp_path / "notes.zip").write_text("mine")
    assert "not a backup of this workspace" in run_cli("backup", store.directory, "-o", tmp_path / "notes.zip", code=2)
    assert "inside the workspace" in run_cli("backup", store.directory, "-o", store.directory / "lab.zip", code=2)
    for _ in range(2):
        run_cli("backup", store.directory, "-o", tmp_path / "lab.zip")
    assert "is not empty" in run_cli("restore", tmp_path / "lab.zip", "-o", store.directory, code=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lab.zip", "notes.zip", "out"]


def test_schedule_runs_daily_and_deletes_only_its_oldest_backups(store, tmp_path):
    schedule = BackupSchedule(str(tmp_path), f"{datetime.now() + timedelta(hours=3):%H:%M}", 2)
    names = [f"bloodfilm-{store.identity[:8]}-2020010{day}-020000.zip" for day in (1, 2)]
    for name in (*names, "bloodfilm-00000000-20200101-020000.zip"):
        (tmp_path / name).touch()
    assert backup.is_backup_due(store, schedule, datetime.now(UTC))
    backup.run_scheduled_backup(store, schedule)
    assert [
        backup.is_backup_due(store, schedule, datetime.now(UTC) + timedelta(hours=hours)) for hours in (1, 5, 49)
    ] == [False, True, True]
    remaining = {path.name for path in tmp_path.glob("*.zip")}
    assert len(remaining) == 3 and names[0] not in remaining and Path(backup.get_last_backup(store).path).exists()


def read_workspace(store):
    """Return every path and byte of the workspace, with the store's deflated values inflated."""
    paths = list(store.directory.rglob("*"))
    parts = [*(bytes(path) for path in paths), *(path.read_bytes() for path in paths if path.is_file())]
    sql = "SELECT page FROM signatures UNION ALL SELECT content FROM snapshots"
    return b"".join([*parts, *(zlib.decompress(value) for (value,) in store.database.query(sql) if value)])


def list_picture_samples(store, name):
    """Return some bytes of each photo, overview and crop of a film."""
    sql = """SELECT overview, jpeg FROM files JOIN images ON file = files.id JOIN cells ON image = images.id
        JOIN crops ON cell = cells.id WHERE specimen = ?"""
    pictures = [*itertools.chain(*store.database.query(sql, get_id(store, name)))]
    pictures += [Path(file.path).read_bytes() for file in store.files.list_for_specimen(get_id(store, name))]
    return [picture[start : start + 24] for picture in pictures for start in (-100, -400)]


def test_erased_patient_is_nowhere_in_the_workspace(store, tmp_path):
    store.database.query("PRAGMA secure_delete = OFF")
    set_directory(store, tmp_path)
    arranging.rename_specimen(store, get_id(store, "p3"), "Quimby again")
    editing.set_details(store, get_id(store, "Quimby again"), replace(QUIMBY, patient_id="mrn-0048213", accession=""))
    samples = list_picture_samples(store, "p1") + list_picture_samples(store, "Quimby again")
    store.files.expect_files(get_id(store, "Quimby again"), ["Quimby 2.jpg"])
    upload_file(store, "Quimby again", "Quimby 1.jpg", b"Quimby's photo")
    arranging.remove_specimen(store, get_id(store, "Quimby again"))
    arranging.merge_specimens(store, get_id(store, "p1"), [arranging.create_specimen(store, "Quimby part").id])
    for accession in ("AC77120", "AC99999"):
        (message,) = parse_messages(build_analyser_message(accession, "MRN-0048213||Quimby^Zoë"))
        store_counts(store, read_counts(message, {}), datetime.now(UTC))
    sign_specimen(store)
    amend_details(store, "Mrs Quimby's count", wbc=3.0)
    sign_specimen(store, "p2")
    publish(store)
    other_page = store.signatures.load_page(get_id(store, "p2"), 1)
    samples += [b"Quimby", "Zoë".encode(), b"0048213", b"AC77120", b"1980-04-23"]
    assert sum(sample in read_workspace(store) for sample in samples) > len(samples) - 3  # some span two pages

    output = run_cli("erase", store.directory, "--patient-id", "MRN-0048213", "--yes")
    assert "Undelivered messages: 2" in output
    content = read_workspace(store)
    assert [sample for sample in samples if sample in content] == []
    assert [row["specimen"] for row in read_csv(store.directory / "summary.csv")] == ["p2"]
    assert store.signatures.load_page(get_id(store, "p2"), 1) == other_page
    assert len(store.deliveries.list_pending()) == 1
    assert store.database.query("PRAGMA foreign_key_check") == []
    with pytest.raises(BloodfilmError, match="append only") as error:
        store.database.execute("DELETE FROM signatures")
    assert isinstance(error.value.__cause__, sqlite3.IntegrityError)


def test_film_that_was_refiled_loses_only_the_erased_patient(store, tmp_path):
    set_directory(store, tmp_path)
    sign_specimen(store)
    open_amendment(store, "Not Mrs Quimby's film")
    specimen_id = get_id(store, "p1")
    editing.set_details(store, specimen_id, replace(OTHER, accession="AC77120"))
    with pytest.raises(BloodfilmError, match="open amendment"):
        erasing.plan_erasure(store, QUIMBY.patient_id)
    sign_specimen(store)
    publish(store)
    with pytest.raises(BloodfilmError, match="not delivered yet"):
        erasing.plan_erasure(store, QUIMBY.patient_id)
    sending.deliver_pending(store)

    def build_last_message():
        specimen = store.specimens.get(specimen_id)
        return build_signed_messages(store.identity, specimen, store.signatures.list_by_specimen(specimen_id))[-1]

    before = build_last_message()
    assert erasing.erase_patient(store, erasing.plan_erasure(store, QUIMBY.patient_id)) == []
    content = read_workspace(store)
    assert [text for text in (b"Quimby", b"0048213", b"1980-04-23") if text in content] == []
    assert (build_last_message().id, build_last_message().report) == (before.id, before.report)
    assert (store.directory / "specimens" / f"{specimen_id}-v2.html").exists()


def test_photo_that_was_split_off_keeps_its_corrections(store):
    specimen_id = get_id(store, "p1")
    arranging.rename_specimen(store, specimen_id, "Quimby")
    cell_ids = conclude(store, specimen_id).cells["cell_id"]
    editing.correct_cells(store, specimen_id, {cell_id: {"cell_type": "basophil"} for cell_id in cell_ids})
    erased_file, kept_file = store.files.list_for_specimen(specimen_id)
    arranging.split_specimen(store, specimen_id, [kept_file.id], "other")
    assert erasing.erase_patient(store, erasing.plan_erasure(store, QUIMBY.patient_id)) == []
    assert b"Quimby" not in read_workspace(store)
    assert (Path(erased_file.path).exists(), Path(kept_file.path).exists()) == (False, True)
    assert conclude(store, get_id(store, "other")).cells["cell_type"].tolist() == ["basophil"]


def test_remaining_mentions_are_named(store):
    (store.directory / "list.csv").write_text("name\nZOË QUIMBY\n", encoding="utf-8")
    editing.set_comment(store, get_id(store, "p2"), "Compare with MRN-0048213.")
    output = run_cli("erase", store.directory, "--patient-id", "MRN-0048213", "--yes", code=1)
    assert "still in the film p2" in output and "list.csv" in output


def test_erasure_needs_confirmation_and_an_unchanged_plan(store):
    assert "Aborted" in run_cli("erase", store.directory, "--patient-id", "MRN-0048213", code=1)
    assert "no film has" in run_cli("erase", store.directory, "--patient-id", "MRN-004", "--yes", code=2)
    assert "give that ID" in run_cli("erase", store.directory, "--specimen", "p1", "--yes", code=2)
    plan = erasing.plan_erasure(store, QUIMBY.patient_id)
    editing.set_details(store, get_id(store, "p3"), QUIMBY)
    with pytest.raises(BloodfilmError, match="have changed"):
        erasing.erase_patient(store, plan)
    assert len(store.specimens.list_all()) == 3


def test_interrupted_erasure_is_finished_later(store, monkeypatch):
    samples = list_picture_samples(store, "p3")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(erasing, "_delete_files_and_free_pages", lambda store: 1 / 0)
        erasing.erase_patient(store, erasing.plan_erasure(store, film_names=["p3"]))
    assert erasing.finish_erasure(store) and not erasing.finish_erasure(store)
    content = read_workspace(store)
    assert not any(sample in content for sample in samples) and not (store.directory / "photos" / "p3").exists()


def test_erasure_deletes_what_calibrations_learnt_and_is_logged(store, monkeypatch):
    def fit_films(store, model, labels):
        correction = OutputCorrection(blast_offset=0.123456 if erased_id in labels else 0.5)
        return CalibrationFit(LabCalibration(correction), len(labels))

    erased_id, started_id = get_id(store, "p1"), get_id(store, "p3")
    monkeypatch.setattr(calibration, "fit_films", fit_films)
    sign_specimen(store)
    publish(store)
    editing.set_comment(store, started_id, "Under review")
    sign_specimen(store, "p2")
    publish(store)
    assert conclude(store, started_id).report.calibration_version == 1 and b"0.123456" in read_workspace(store)
    erasing.erase_patient(store, erasing.plan_erasure(store, QUIMBY.patient_id))
    assert b"0.123456" not in read_workspace(store)
    assert [row.status for row in calibration.list_calibrations(store)] == ["in use", "deleted", "deleted"]
    assert conclude(store, started_id).report.calibration_version == 3
    assert [record.film_count for record in erasing.list_erasures(store)] == [1]


def test_report_published_during_backup_does_not_break_restore(store, tmp_path, monkeypatch):
    sign_specimen(store)
    walk = os.walk

    def publish_and_walk(*arguments, **options):
        publish(store)
        return walk(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(backup, "os", SimpleNamespace(walk=publish_and_walk, open=os.open))
        manifest = backup.create_backup(store, tmp_path / "lab.zip")
    assert not any(name.endswith(".html") for name in manifest.digests)
    (tmp_path / "restored" / ".restoring-killed" / "photos").mkdir(parents=True)
    backup.restore_backup(tmp_path / "lab.zip", tmp_path / "restored")
    assert not list((tmp_path / "restored").glob(".restoring-*"))


def test_oversized_manifest_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "_MAX_REPACKED_MANIFEST_BYTES", 1000)
    with zipfile.ZipFile(path := tmp_path / "lab.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(".bloodfilm-backup.json", " " * 100_000)
    with pytest.raises(BloodfilmError, match="manifest is too large"):
        backup.verify_backup(path)


def test_restored_workspace_reports_paused_delivery(store, tmp_path):
    (tmp_path / "inbox").mkdir()
    sending.set_destination(store, Destination(DestinationKind("hl7-directory"), str(tmp_path / "inbox")))
    backup.create_backup(store, tmp_path / "lab.zip")
    backup.restore_backup(tmp_path / "lab.zip", tmp_path / "restored")
    assert "Paused" not in run_cli("delivery", "status", store.directory)
    assert "Paused" in run_cli("delivery", "status", tmp_path / "restored")
