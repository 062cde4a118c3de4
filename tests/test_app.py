"""The app's server: access control, uploads and input validation."""

import io
import time
import zipfile
from pathlib import Path

import httpx
import pytest
from app_fixtures import write_drawn_photos
from conftest import read_csv, run_cli
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.app import uploads
from bloodfilm.app.api import ROUTES
from bloodfilm.app.uploads import sanitize_path
from bloodfilm.domain.errors import BloodfilmError

pytest_plugins = ["app_fixtures"]


def upload_file(app, specimen, name, content):
    return app.http.put("upload_file", params={"specimen": specimen, "name": name}, content=content)


def run_analysis(app, specimen):
    app.post("start_analysis", specimen=specimen)
    while (film := app.http.get("get_film", params={"specimen": specimen}).json())["run"]["active"]:
        time.sleep(0.1)
    return film


def test_every_route_requires_token_host_and_origin(bench):
    root = bench.url.partition("/?")[0]
    routes = [route for group in ROUTES for route in group.build_routes(bench.workspace, "")]
    assert len(routes) > 40
    for route in routes:
        method = min(route.methods)
        name = route.path.lstrip("/")
        assert bench.http.request(method, f"{root}/{'0' * 40}/api/{name}").status_code == 403
        assert bench.http.request(method, name, headers={"host": "localhost:1"}).status_code == 403
        assert bench.http.request(method, name, headers={"origin": "null"}).status_code == 403
    assert bench.http.get(root).status_code == 403
    assert "default-src 'self'" in bench.http.get(bench.url).headers["content-security-policy"]


def test_server_listens_on_loopback_and_rejects_websockets(bench):
    assert httpx.URL(bench.url).host == "127.0.0.1"
    handshake = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    assert bench.http.get(bench.url.partition("?")[0], headers=handshake).status_code == 403


def test_workspace_contains_no_secret(bench, data_directory):
    secrets = [(data_directory / "app-secret").read_bytes(), bench.workspace.key.encode()]
    for path in bench.workspace.directory.rglob("*"):
        assert path.is_dir() or not any(secret in path.read_bytes() for secret in secrets)


@given(st.text(st.sampled_from([*"./\\:aC \0\n%", "‮"]), max_size=12))
def test_sanitized_path_stays_inside_its_directory(name):
    try:
        path = sanitize_path(name)
    except BloodfilmError:
        return
    assert not path.is_absolute()
    assert not any(part.startswith(".") or set(part) & set(":\\\0\n") for part in path.parts)
    assert sanitize_path(path.as_posix()) == path


def test_uploads_stay_in_workspace_and_overwrite_nothing(bench, tmp_path):
    first, second = write_drawn_photos(tmp_path / "more", [["neutrophil"], ["eosinophil"]], 1)
    bob = bench.get_id("bob")
    assert upload_file(bench, bob, "../../x.jpg", first.read_bytes()).status_code == 409
    assert upload_file(bench, "../..", "x.jpg", first.read_bytes()).status_code == 409
    for name, path in (("/x.jpg", first), ("x.jpg", first), ("x.jpg", second)):
        assert upload_file(bench, bob, name, path.read_bytes()).status_code == 200
    upload_directory = bench.workspace.directory / "uploads" / bob
    assert sorted(tmp_path.rglob("x*.jpg")) == [upload_directory / "x (2).jpg", upload_directory / "x.jpg"]
    assert bench.http.get("get_film", params={"specimen": bob}).json()["run"]["waiting"] == 2
    film = run_analysis(bench, bob)
    assert (film["run"]["waiting"], film["about"]["report"]["differential"]["white_cells"]) == (0, 7)


def test_upload_over_a_limit_is_rejected(bench, monkeypatch):
    bob = bench.get_id("bob")
    assert (
        bench.http.put("add_frame", params={"specimen": bob, "session": "1"}, content=bytes(17 << 20)).status_code
        == 413
    )
    assert upload_file(bench, bob, "a.jpg", iter([b"of no stated size"])).status_code == 413
    monkeypatch.setattr(uploads, "MAX_FILES", 1)
    assert upload_file(bench, bob, "a.jpg", b"1").status_code == 200
    assert "at most 1 files" in upload_file(bench, bob, "b.jpg", b"2").text
    monkeypatch.setattr(uploads, "RESERVED_BYTES", 1 << 60)
    assert "too full" in upload_file(bench, bob, "a.jpg", b"1").text


def test_invalid_input_returns_error_message(bench):
    ann = bench.get_id("ann")
    image = bench.conclude("ann").images[0].id
    assert "convert it to MP4" in upload_file(bench, ann, "film.wmv", b"x").text
    assert "JPEG" in bench.http.put("add_frame", params={"specimen": ann, "session": "1"}, content=b"\xff\xd8x").text
    assert bench.http.post("correct_cells", content=b"[" * 100_000).status_code == 400
    bench.post("correct_cells", 400, specimen=ann, changes={"c": {"cell_type": 1}}, context={"idempotency_key": "r"})
    assert (
        "White count"
        in bench.post("create_specimens", 409, specimens=[{}], details={"wbc": "7500"}, idempotency_key="r")["error"]
    )
    box = {"specimen": ann, "image": image, "x": 0, "y": 0, "width": 10**9, "height": 5, "zoom": 1}
    assert bench.http.get("get_region", params=box).status_code == 409
    assert bench.http.get("get_overview", params={"specimen": bench.get_id("bob"), "image": image}).status_code == 409
    message = bench.http.put("preview_sheet", params={"name": "day.csv"}, content=b"a,b\n1,2\n").json()["error"]
    assert message.startswith("day.csv")


def test_edit_is_scoped_to_its_specimen_and_idempotent(bench):
    changes = {bench.list_cells("bob")[0].cell_id: {"cell_type": "blast"}}
    bench.post(
        "correct_cells", 409, specimen=bench.get_id("ann"), changes=changes, context={"idempotency_key": "wrong"}
    )
    for _ in range(2):
        bench.post("correct_cells", specimen=bench.get_id("bob"), changes=changes, context={"idempotency_key": "twice"})
    bench.post("undo_edit", specimen=bench.get_id("bob"), edit_key="twice", context={})
    assert not bench.list_cells("bob", "blast")


def test_edit_sends_only_changed_cells_and_updates_tables(bench):
    bob = bench.get_id("bob")
    before = bench.http.get("get_film", params={"specimen": bob}).json()
    assert bench.http.get("get_film", params={"specimen": bob, "since": before["version"]}).json()["cells"] is None
    cell_id = bench.list_cells("bob")[0].cell_id
    bench.post(
        "correct_cells", specimen=bob, changes={cell_id: {"cell_type": "basophil"}}, context={"idempotency_key": "r"}
    )
    cells = bench.http.get("get_film", params={"specimen": bob, "since": before["version"]}).json()["cells"]
    assert (cells["is_complete"], [row[0] for row in cells["rows"]]) == (False, [cell_id])
    deadline = time.monotonic() + 60
    while not any(row["cell_type"] == "basophil" for row in read_csv(bench.workspace.directory / "cells.csv")):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_cancelled_analysis_keeps_files_and_resumes(bench, tmp_path):
    (specimen,) = bench.post("create_specimens", specimens=[{"name": "new"}], details={}, idempotency_key="r")["ids"]
    for path in write_drawn_photos(tmp_path / "new", [["neutrophil"]] * 6, 20):
        upload_file(bench, specimen, path.name, path.read_bytes())
    with bench.store.database.transaction():  # holds the run back until it has been cancelled
        bench.workspace.analysis_queue.start(specimen)
        bench.workspace.analysis_queue.cancel(specimen)
    while (progress := bench.workspace.analysis_queue.get_progress(specimen)).active:
        time.sleep(0.05)
    assert progress.waiting > 0
    assert run_analysis(bench, specimen)["about"]["report"]["differential"]["white_cells"] == 6


def test_export_of_one_specimen_excludes_others(bench):
    response = bench.http.post("export_results", json={"format": "hl7", "specimen": bench.get_id("ann")})
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        (text,) = [archive.read(name).decode() for name in archive.namelist()]
    assert "P1" in text
    assert "Bob" not in text


def test_review_requires_analysis_and_demo_rejects_real_workspace(bench, tmp_path):
    assert "holds no analysis" in run_cli("review", tmp_path / "nothing", "--no-browser", code=2)
    assert not Path(tmp_path / "nothing").exists()
    assert "real images" in run_cli("demo", "-o", bench.workspace.directory, code=2)


@pytest.mark.parametrize("phrases", [[], ["One.", " One. ", ""]])
def test_custom_phrases_replace_defaults(bench, phrases):
    defaults = bench.http.get("get_settings").json()["phrases"]
    assert len(defaults) > 5
    bench.post("set_profile", profile={"name": "Ward lab", "phrases": phrases}, base={"name": "", "phrases": defaults})
    assert bench.http.get("get_settings").json()["phrases"] == phrases[:1]


def test_saving_unmodified_rules_changes_nothing(bench):
    before = bench.store.lab.get_counting()
    rules = bench.http.get("get_rules").json()["rules"]
    assert all(rule["enabled"] for rule in rules["flag"])
    bench.post("set_rules", rules=rules, base_revision=0)
    assert (bench.store.lab.get_counting(), bench.store.lab.get_rules_revision()) == (before, 0)
