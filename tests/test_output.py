"""Transactional file output."""

import json

import pytest

from bloodfilm import BloodfilmError
from bloodfilm.io import manifest
from bloodfilm.io.output import OutputJob, OutputTransaction, check_writable, open_transaction

JOB = OutputJob("export", "first")


def write_files(directory, job=JOB, **files):
    with open_transaction(directory, job) as output:
        for name, text in files.items():
            output.stage_path(name).write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if not path.name.startswith(".")}


def test_job_replaces_its_files_and_removes_stale_ones(tmp_path):
    (tmp_path / "mine").write_text("notes")
    write_files(tmp_path, a="1", b="1")
    write_files(tmp_path, a="2")
    assert read_files(tmp_path) == {"a": "2", "mine": "notes"}


@pytest.mark.parametrize(
    ("job", "edited", "expected_message"),
    [
        (JOB, "c", "not known to be bloodfilm's"),
        (JOB, "a", "changed since"),
        (JOB, "b", "changed since"),
        (OutputJob("model"), "other", "for something else"),
        (OutputJob("export", "second"), "other", "another source"),
    ],
)
def test_conflict_raises_error_and_writes_nothing(tmp_path, job, edited, expected_message):
    write_files(tmp_path, a="1", b="1")
    (tmp_path / edited).write_text("typed")
    before = read_files(tmp_path)
    with pytest.raises(BloodfilmError, match=expected_message):
        write_files(tmp_path, job, d="2", a="2", c="2")
    assert read_files(tmp_path) == before


def test_conflict_is_detected_before_writing(tmp_path):
    (tmp_path / "a").write_text("typed")
    with pytest.raises(BloodfilmError, match="would be replaced"):
        check_writable(tmp_path, JOB, ["a"])


def test_interrupted_commits_do_not_block_next_write(tmp_path, monkeypatch):
    write_files(tmp_path, a="1")
    with monkeypatch.context() as patch:
        patch.setattr(OutputTransaction, "_move_to_destination", lambda *_: 1 / 0)
        for text in "23":
            with pytest.raises(ZeroDivisionError):
                write_files(tmp_path, a=text)
    write_files(tmp_path, a="4")
    assert read_files(tmp_path) == {"a": "4"}


def test_manifest_paths_outside_directory_are_ignored(tmp_path):
    write_files(tmp_path / "out", a="1")
    (tmp_path / "a").write_text("1")
    path = tmp_path / "out" / manifest.MANIFEST_NAME
    path.write_text(json.dumps({"../a": json.loads(path.read_text())["a"]}))
    write_files(tmp_path / "out", b="1")
    assert (tmp_path / "a").exists()
