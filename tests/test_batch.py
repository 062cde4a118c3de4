import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from conftest import draw_crop, read_csv, run_cli, save_image, start_cli

from bloodfilm.io.images.discovery import discover_sources
from bloodfilm.io.manifest import STORE_NAME
from bloodfilm.services.analysis import scheduling
from bloodfilm.services.analysis.runner import AnalysisRequest, lock_output_directory, run_analysis
from bloodfilm.services.analysis.workers import create_thread_pool
from bloodfilm.services.observation import images
from bloodfilm.store.store import Store

CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def large_batch(classes, tmp_path_factory):
    """Enough images for worker processes, and their table from one thread."""
    directory = tmp_path_factory.mktemp("many") / "crops"
    directory.mkdir()
    for number, path in enumerate(sorted(classes.glob("*/*.jpg")) * 14):
        shutil.copy(path, directory / f"{number}.jpg")
    run_cli("analyze", directory, "-o", directory.parent / "out", "--workers", 1)
    return directory, read_csv(directory.parent / "out" / "cells.csv")


def count_stored_images(out):
    try:
        with closing(sqlite3.connect(f"file:{out / STORE_NAME}?mode=ro", uri=True)) as db:
            return db.execute("SELECT count(*) FROM images").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def observed_names(monkeypatch):
    names = []

    def observe(model, sources, **options):
        names.extend(source.name for source in sources)
        return images.observe_files(model, sources, **options)

    monkeypatch.setattr(scheduling, "observe_files", observe)
    return names


def test_killed_run_terminates_workers_and_resumes(large_batch, tmp_path):
    with start_cli("analyze", large_batch[0], "-o", tmp_path, "--workers", 2) as process:
        wait_until(lambda: count_stored_images(tmp_path))
        children = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    run_cli("analyze", large_batch[0], "-o", tmp_path)
    assert read_csv(tmp_path / "cells.csv") == large_batch[1]


def test_script_without_main_guard_runs_once_and_gives_the_commands_table(large_batch, tmp_path):
    directory, expected = large_batch
    (script := tmp_path / "script.py").write_text(
        "import sys, bloodfilm\nprint('started')\nbloodfilm.analyze(sys.argv[1]).save(sys.argv[2])\n"
    )
    process = subprocess.run([sys.executable, script, directory, tmp_path / "out"], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("started\n", "")
    assert read_csv(tmp_path / "out" / "cells.csv") == expected


def test_full_disk_preserves_stored_results(large_batch, photos, out):
    before, limit = read_csv(out / "cells.csv"), (out / STORE_NAME).stat().st_size + 200_000
    limited = {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        "stderr": subprocess.PIPE,
    }
    with start_cli("analyze", large_batch[0], "-o", out, **limited) as process:
        assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, read_csv(out / "cells.csv")) == (2, before)
    run_cli("analyze", photos, "-o", out)
    assert [row for row in read_csv(out / "cells.csv") if row["specimen"] == "photos"] == before


def test_only_changed_files_are_observed(photos, out, field, observed_names):
    run_cli("analyze", photos, "-o", out)
    assert observed_names == []
    save_image(field.pixels[:, ::-1], photos / "c.jpg")
    run_cli("analyze", photos, "-o", out)
    assert observed_names == ["c.jpg"]
    run_cli("analyze", photos, "-o", out, "--um-per-px", 0.1)
    assert sorted(observed_names) == ["a.jpg", "b.jpg", "c.jpg", "c.jpg"]
    (photos / "b.jpg").unlink()
    run_cli("analyze", photos, "-o", out, "--um-per-px", 0.1)
    assert {row["image"] for row in read_csv(out / "cells.csv")} == {"a.jpg", "b.jpg", "c.jpg"}
    assert len(observed_names) == 4


def test_cancelled_run_resumes(photos, tmp_path, observed_names):
    cancel = threading.Event()
    with Store(tmp_path, create=True) as store:
        outcome = run_analysis(
            store,
            AnalysisRequest(discover_sources([photos])),
            lambda done, total: done and cancel.set(),
            cancel,
            lambda model, count: create_thread_pool(model, 1),
        )
    assert (outcome.cancelled, count_stored_images(tmp_path)) == (True, 1)
    observed_names.clear()
    run_cli("analyze", photos, "-o", tmp_path)
    assert (observed_names, len(read_csv(tmp_path / "cells.csv"))) == (["b.jpg"], 8)


def test_file_replaced_during_run_gets_error(photos, field, tmp_path):
    def replace_file(done, total):
        if not done:
            save_image(field.pixels[:, ::-1], photos / "a.jpg")

    with Store(tmp_path, create=True) as store:
        (specimen,) = run_analysis(store, AnalysisRequest(discover_sources([photos])), replace_file).specimens
        assert ["changed while" in file.error for file in store.files.list_for_specimen(specimen)] == [True, False]


def test_concurrent_run_on_output_directory_raises_error(photos, out):
    with Store(out) as store, lock_output_directory(store):
        assert "another run" in run_cli("analyze", photos, "-o", out, code=2)


def test_moved_images_are_recognised_and_another_patients_are_not_pooled(photos, out, field, tmp_path, observed_names):
    run_cli("analyze", shutil.move(photos, tmp_path / "moved" / "photos"), "-o", out)
    assert observed_names == []
    other = save_image(field.pixels[:, ::-1], tmp_path / "other" / "photos" / "c.jpg").parent
    run_cli("analyze", other, "-o", out)
    assert {row["specimen"]: row["images"] for row in read_csv(out / "summary.csv")} == {
        "photos": "2",
        "other/photos": "1",
    }


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [(STORE_NAME, "junk" * 99, "not a database"), ("cells.csv", "mine", "would be replaced")],
)
def test_foreign_files_are_not_overwritten(name, content, cause, photos, tmp_path):
    (tmp_path / name).write_text(content)
    assert cause in run_cli("analyze", photos, "-o", tmp_path, code=2)
    assert (tmp_path / name).read_text() == content


def test_locked_table_is_reported_and_written_by_next_run(photos, tmp_path, monkeypatch):
    replace = os.replace

    def replace_with_lock(part, path):
        if Path(path).name == "cells.csv":
            raise PermissionError(13, "Access is denied", str(part))
        replace(part, path)

    with monkeypatch.context() as windows:
        windows.setattr(os, "replace", replace_with_lock)
        assert "cells.csv cannot be replaced" in run_cli("analyze", photos, "-o", tmp_path / "out", code=2)
    run_cli("analyze", photos, "-o", tmp_path / "out")
    assert len(read_csv(tmp_path / "out" / "cells.csv")) == 8


def test_dask_with_another_release_is_refused(photos, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("bloodfilm.services.analysis.workers.__version__", "9.9")
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **CLUSTER_OPTIONS) as cluster:
        output = run_cli("analyze", photos, "-o", tmp_path / "out", "--scheduler", cluster.scheduler_address, code=2)
    assert "needs bloodfilm 9.9" in output


def test_dask_gives_the_same_table_though_a_worker_is_killed(classes, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    run_cli("analyze", classes, "-o", tmp_path / "threads", "--workers", 1)
    commit_results = scheduling.Observer._commit
    result_counts = []

    def kill_worker_at_first_commit(observer, results):
        if not result_counts:
            psutil.Process(next(iter(cluster.workers.values())).pid).kill()
        result_counts.append(len(results))
        commit_results(observer, results)

    monkeypatch.setattr(scheduling, "COMMIT_INTERVAL_S", 0)
    monkeypatch.setattr(scheduling.Observer, "_commit", kill_worker_at_first_commit)
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **CLUSTER_OPTIONS) as cluster:
        run_cli("analyze", classes, "-o", tmp_path / "dask", "--scheduler", cluster.scheduler_address)
    assert 0 < result_counts[0] < sum(result_counts) / 2
    assert read_csv(tmp_path / "dask" / "cells.csv") == read_csv(tmp_path / "threads" / "cells.csv")


@pytest.mark.parametrize(
    "change",
    [
        "images SET record = '[]'",
        "images SET record = '{'",
        "cells SET logits = x'00'",
        "crops SET outline = x'00'",
        "crops SET outline = zeroblob(40)",
    ],
)
def test_corrupt_store_raises_error(change, out):
    with closing(sqlite3.connect(out / STORE_NAME)) as db, db:
        db.execute(f"UPDATE {change}")
    assert "Error" in run_cli("export", out, "--format", "coco", "-o", out / "coco", code=2)


@pytest.mark.parametrize("options", [[], ["--single-cell"]])
def test_batched_and_unbatched_results_are_equal(options, field, tmp_path, monkeypatch):
    crops = [draw_crop(name).pixels for name in ("lymphocyte", "neutrophil", "monocyte")]
    for number, pixels in enumerate([field.pixels, crops[0], crops[0] * 0 + 200, *crops[1:]] * 4):
        save_image(pixels, tmp_path / "in" / f"{number}.png")
    (tmp_path / "in" / "11.png").write_text("no image")
    run_cli("analyze", tmp_path / "in", "-o", tmp_path / "together", "--workers", 1, *options, code=1)
    monkeypatch.setattr(images, "MAX_BATCH_PIXELS", 0)
    run_cli("analyze", tmp_path / "in", "-o", tmp_path / "alone", "--workers", 1, *options, code=1)
    assert len(read_csv(tmp_path / "alone" / "cells.csv")) == (19 if options else 4 * 4 + 11)
    for name in ("cells.csv", "images.csv"):
        assert read_csv(tmp_path / "together" / name) == read_csv(tmp_path / "alone" / name)
