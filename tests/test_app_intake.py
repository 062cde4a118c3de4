"""The routes for new specimens, uploads, details sheets and lab settings."""

import json
import uuid

from app_fixtures import write_drawn_photos

from bloodfilm.domain.details import Details

pytest_plugins = ["app_fixtures"]


def create_specimens(app, *names, files=(), details=None, **options):
    specimens = [{"name": name, "files": list(files)} for name in names]
    options = {"idempotency_key": uuid.uuid4().hex} | options
    return app.post("create_specimens", specimens=specimens, details=details or {}, **options)


def upload_file(app, specimen_id, name, content):
    return app.http.put("upload_file", params={"specimen": specimen_id, "name": name}, content=content)


def send_sheet(app, route, text, digest="", **options):
    params = {"name": "day.csv", "options": json.dumps(options), "digest": digest}
    return app.http.put(route, params=params, content=text.encode()).json()


def apply_sheet(app, text, **options):
    return send_sheet(app, "apply_sheet", text, send_sheet(app, "preview_sheet", text, **options)["digest"], **options)


def load_patient_ids(app, specimen_ids):
    return [app.store.edits.get_details(specimen_id).patient_id for specimen_id in specimen_ids]


def test_sheet_fills_the_new_films_of_reused_names(bench):
    earlier = create_specimens(bench, "7", "8")["ids"]
    apply_sheet(bench, "specimen,patient_id\n7,Y7\n8,Y8")
    later = create_specimens(bench, "7", "8")["ids"]
    apply_sheet(bench, "specimen,patient_id\n7,T7\n8,T8")
    assert load_patient_ids(bench, earlier + later) == ["Y7", "Y8", "T7", "T8"]


def test_row_that_fits_two_blank_films_needs_an_assignment(bench):
    specimen_ids = create_specimens(bench, "7")["ids"] + create_specimens(bench, "7")["ids"]
    sheet = "specimen,patient_id\n7,T7"
    assert apply_sheet(bench, sheet)["preview"]["rows"][0]["outcome"] == "refused"
    apply_sheet(bench, sheet, assignments={2: specimen_ids[1]})
    assert load_patient_ids(bench, specimen_ids) == ["", "T7"]


def test_sheet_can_be_applied_to_the_films_of_an_earlier_day(bench):
    earlier = create_specimens(bench, "7")["ids"]
    bench.store.database.execute("UPDATE specimens SET created = '2026-03-02T12:00:00+00:00' WHERE id = ?", *earlier)
    later = create_specimens(bench, "7")["ids"]
    sheet = "specimen,patient_id\n7,Y7"
    assert apply_sheet(bench, sheet, day=send_sheet(bench, "preview_sheet", sheet)["days"][-1])["is_applied"]
    assert load_patient_ids(bench, earlier + later) == ["Y7", ""]


def test_sheet_is_not_applied_if_the_films_changed_after_its_preview(bench):
    sheet = "specimen,patient_id\n7,Y7"
    earlier = create_specimens(bench, "7")["ids"]
    digest = send_sheet(bench, "preview_sheet", sheet)["digest"]
    later = create_specimens(bench, "7")["ids"]
    assert not send_sheet(bench, "apply_sheet", sheet, digest)["is_applied"]
    assert load_patient_ids(bench, earlier + later) == ["", ""]


def test_conflicting_details_need_confirmation_and_creation_is_idempotent(bench):
    request = {"details": {"accession": "A-100", "patient_id": "P9"}, "idempotency_key": "key"}
    response = create_specimens(bench, "", **request)
    assert not response["ids"]
    assert "A-100" in response["conflicts"][0]
    (specimen_id,) = create_specimens(bench, "", accept_conflicts=True, **request)["ids"]
    assert create_specimens(bench, "", **request)["ids"] == [specimen_id]
    assert bench.store.edits.get_details(specimen_id) == Details("P9", accession="A-100")
    assert len(bench.store.specimens.list_all()) == 3


def test_only_images_that_did_not_arrive_stay_missing_after_a_restart(serve_app, tmp_path):
    app = serve_app(tmp_path / "out")
    (photo,) = write_drawn_photos(tmp_path / "card", [["neutrophil"]], 1)
    statuses = {"a.DNG": 200, "a.jpg": 200, "a.dng": 200, "notes.txt": 409, "b.dng": 409, "c.wmv": 409}
    (specimen_id,) = create_specimens(app, "card", files=[*statuses, "d.jpg"])["ids"]
    for name, status in statuses.items():
        content = photo.read_bytes() if name == "a.jpg" else b"other"
        assert upload_file(app, specimen_id, name, content).status_code == status, name
    restarted = serve_app(tmp_path / "out")
    assert restarted.store.files.list_missing(specimen_id) == ["b.dng", "c.wmv", "d.jpg"]
    (row,) = restarted.http.get("get_worklist").json()["rows"]
    assert (row["missing_file_count"], row["pending_file_count"]) == (3, 1)


def test_specimen_with_missing_files_cannot_be_merged_away(bench):
    (specimen_id,) = create_specimens(bench, "part", files=["1.jpg"])["ids"]
    assert "not arrived" in bench.post("merge_specimens", 409, specimen=bench.get_id("bob"), other=specimen_id)["error"]


def test_signed_film_accepts_no_files(bench):
    bench.sign("bob")
    bob = bench.get_id("bob")
    content = (bench.workspace.directory / "photos" / "ann" / "1.jpg").read_bytes()
    assert "amend" in bench.post("announce_files", 409, specimen=bob, names=["1.jpg"])["error"]
    assert "amend" in upload_file(bench, bob, "1.jpg", content).text
    assert "amend" in bench.http.put("add_frame", params={"specimen": bob, "session": "1"}, content=content).text
    assert not bench.workspace.uploads.list_pending(bob)


def test_every_invalid_rule_value_is_reported_with_the_form_labels(bench):
    stored = bench.http.get("get_rules").json()
    for table, labels in stored["labels"].items():
        for setting, label in labels.items():
            rules = json.loads(json.dumps(stored["rules"]))
            row = rules[table] if table == "film" else rules[table][1]
            row[setting] = -1
            response = bench.post("set_rules", 409, rules=rules, base_revision=stored["revision"])
            assert response["field"] == (f"film.{setting}" if table == "film" else f"{table}.1.{setting}")
            assert f"“{label}” must" in response["error"]
            assert response["error"].startswith(row.get("text", ""))
            assert not set("_`") & set(response["error"])


def test_profiles_saved_in_two_tabs_merge_or_conflict(bench):
    base = {"name": "", "phrases": bench.http.get("get_settings").json()["phrases"]}
    bench.post("set_profile", profile=base | {"name": "Ward lab"}, base=base)
    bench.post("set_profile", profile=base | {"phrases": ["One."]}, base=base)
    assert bench.post("set_profile", 409, profile=base | {"name": "Other lab"}, base=base)["field"] == "name"
    settings = bench.http.get("get_settings").json()
    assert (settings["lab_name"], settings["phrases"]) == ("Ward lab", ["One."])
