"""The caches and background work that keep a request's cost independent of the number of specimens."""

import shutil
import threading
from contextlib import suppress

import pytest
from conftest import read_csv
from lab_systems import wait_until
from reviewer import view_and_sign

from bloodfilm.app import publishing
from bloodfilm.app.api.worklist import get_worklist
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.details import Details
from bloodfilm.services.review import editing, signing
from bloodfilm.services.specimens import arranging, patients
from bloodfilm.store.store import Store

pytest_plugins = ["app_fixtures"]


@pytest.fixture
def workspace(two_patients, tmp_path):
    """A workspace without its background workers."""
    workspace = Workspace(shutil.copytree(two_patients, tmp_path / "workspace"))
    yield workspace
    workspace.publisher.cancel()
    workspace.store.database.close()


def test_worklist_sends_finished_rows_only_when_they_change(workspace):
    store = workspace.store
    ann_id, bob_id = (store.specimens.find_by_name(name).id for name in ("ann", "bob"))
    version = ""

    def poll_worklist():
        nonlocal version
        response = get_worklist(workspace, version)
        version = response.version
        return response.rows and [(row.name, row.status) for row in response.rows], response.omits_finished

    view_and_sign(store, bob_id)
    assert poll_worklist() == ([("ann", "waiting"), ("bob", "signed")], False)
    assert poll_worklist() == (None, False)
    editing.set_comment(store, ann_id, "Seen")
    assert poll_worklist() == ([("ann", "started")], True)
    with Store(store.directory) as other_process:
        signing.open_amendment(other_process, bob_id, "Recount")
        arranging.remove_specimen(other_process, ann_id)
    assert poll_worklist() == ([("bob", "changed")], False)


def test_identifier_index_survives_a_rollback():
    with Store(None) as store:
        first_id, second_id = (arranging.create_specimen(store, name).id for name in "ab")
        with suppress(ZeroDivisionError), store.database.transaction(write=True):
            editing.set_details(store, first_id, Details("P1", "Ann"))
            assert patients.find_conflicts(store, "", Details("p1", "Bob"))
            raise ZeroDivisionError
        editing.set_details(store, second_id, Details("Ж2", "Cy"))  # gets the edit id that was rolled back
        assert not patients.find_conflicts(store, "", Details("P1", "Bob"))
        assert patients.find_conflicts(store, "", Details("ж2", "Bob"))


def test_continuous_edits_do_not_postpone_publishing_indefinitely(workspace, monkeypatch):
    calls = []
    monkeypatch.setattr(publishing, "publish", calls.append)
    monkeypatch.setattr(publishing, "DEBOUNCE_S", 600)
    monkeypatch.setattr(publishing, "MAX_DELAY_S", 0.05)
    wait_until(lambda: workspace.publisher.schedule() or calls)


def test_publishing_is_deferred_until_an_analysis_ends(workspace, monkeypatch):
    published = threading.Event()
    monkeypatch.setattr(publishing, "publish", lambda _: published.set())
    monkeypatch.setattr(publishing, "DEBOUNCE_S", 0)
    monkeypatch.setattr(publishing, "MAX_DELAY_S", 600)
    with workspace.publisher.defer_rewrites():
        workspace.publisher.schedule()
        assert not published.wait(0.2)
    assert published.wait(60)


def test_child_process_publishes_and_reports_its_error(workspace, monkeypatch):
    monkeypatch.setattr(publishing, "MIN_SPECIMENS_FOR_CHILD_PROCESS", 1)
    arranging.rename_specimen(workspace.store, workspace.store.specimens.find_by_name("bob").id, "cy")
    workspace.publisher.close()
    assert [row["specimen"] for row in read_csv(workspace.directory / "summary.csv")] == ["ann", "cy"]
    (workspace.directory / ".bloodfilm-files").write_text("damaged")
    (workspace.directory / "summary.csv").unlink()
    workspace.publisher.close()
    assert workspace.publisher.error.endswith("is damaged; choose another folder")


def test_conclusion_is_reused_during_analysis_until_an_edit_or_its_end(workspace, monkeypatch):
    store = workspace.store
    specimen_id = store.specimens.find_by_name("bob").id
    running_ids = [specimen_id]
    monkeypatch.setattr("bloodfilm.app.workspace.ANALYSIS_REUSE_FACTOR", 1e6)
    monkeypatch.setattr(workspace.analysis_queue, "list_running", lambda: running_ids)
    first = workspace.load_conclusion(specimen_id)
    store.specimens.revise(specimen_id)  # as each analysed photo does
    assert workspace.load_conclusion(specimen_id) is first
    editing.set_comment(store, specimen_id, "Seen")
    assert (second := workspace.load_conclusion(specimen_id)).report.comment == "Seen"
    store.specimens.revise(specimen_id)
    running_ids.clear()
    assert workspace.load_conclusion(specimen_id).token != second.token
