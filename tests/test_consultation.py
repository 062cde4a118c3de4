"""Authors, history, referrals, second signatures, telephone calls and phone links, under `bloodfilm serve`."""

import csv
import json
import time
import uuid
from contextlib import contextmanager

import pytest
from app_fixtures import write_drawn_photos
from hl7apy.parser import parse_message
from lab_fixtures import PASSWORD
from lab_systems import wait_until
from reviewer import clear_film_obstacles

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.priority import URGENT_CODES
from bloodfilm.interchange.clinical import fhir, hl7
from bloodfilm.interchange.clinical.message import build_signed_messages
from bloodfilm.services.review.signing import list_undecided_blasts
from bloodfilm.services.staff import sessions

pytest_plugins = ["app_fixtures", "lab_fixtures"]


def get_about(client, specimen):
    return client.read("get_film", specimen=specimen)["about"]


def create_context(**fields):
    return {"idempotency_key": uuid.uuid4().hex, "client_id": uuid.uuid4().hex, **fields}


def review_film(lab, client, specimen):
    conclusion = lab.workspace.load_conclusion(specimen)
    changes = {cell.cell_id: {"cell_type": cell.cell_type} for cell in conclusion.cells.records()}
    changes |= {cell_id: {"cell_type": "blast"} for cell_id in list_undecided_blasts(conclusion)}
    client.call("correct_cells", specimen=specimen, changes=changes, context=create_context())
    client.call("mark_seen", specimen=specimen, cell_ids=list(changes))
    clear_film_obstacles(lab.store, specimen)


def sign_film(client, specimen, status=200):
    return client.call(
        "sign_report", status, specimen=specimen, name="Typed", token=get_about(client, specimen)["token"]
    )


def list_history(client, specimen):
    entries = client.read("get_history", specimen=specimen)
    return [(entry["author"].partition(" ")[0], entry["action"], entry["detail"]) for entry in entries]


def test_history_and_signature_name_signed_in_account(lab):
    scientist, haematologist, bob = lab.sign_in("scientist"), lab.sign_in("haematologist"), lab.get_id("bob")
    initial = list_history(scientist, bob)
    assert ("", "added", "File bob/1.jpg") in initial
    scientist.call("set_comment", specimen=bob, text="Repeat", context=create_context(author="Somebody Else"))
    scientist.call("undo_edit", specimen=bob, edit_key=get_about(scientist, bob)["undoable"]["key"], context={})
    scientist.call("rename_specimen", specimen=bob, name="=bob")
    review_film(lab, scientist, bob)
    sign_film(scientist, bob)
    assert get_about(haematologist, bob)["signatures"][0]["name"] == "Sam Scientist"
    haematologist.call("open_amendment", specimen=bob, reason="Second look")
    about = get_about(haematologist, bob)
    assert about["amendment"]["author"] == "Hana Haematologist"
    haematologist.call("discard_amendment", specimen=bob, base_revision=about["revision"])
    haematologist.post("export_results", json={"format": "hl7", "specimen": bob}).raise_for_status()

    history = list_history(scientist, bob)
    assert history[: len(initial)] == initial
    assert history[len(initial) :] == [
        ("Sam", "changed", "comment “Repeat”"),
        ("Sam", "viewed", ""),
        ("Sam", "changed", "Undid comment “Repeat”"),
        ("Sam", "changed", "Renamed bob to =bob"),
        ("Sam", "changed", "cell type “neutrophil” (3 cells); cell type “lymphocyte”; cell type “monocyte”"),
        ("Sam", "signed", "Version 1"),
        ("Hana", "viewed", ""),
        ("Hana", "amended", "Second look"),
        ("Hana", "amendment_discarded", ""),
        ("Hana", "exported", "hl7"),
    ]
    assert set(lab.store.database.query("SELECT author FROM edits WHERE client_id != ''")) == {("Sam Scientist",)}
    rows = list(csv.DictReader(scientist.get("export_history", params={"specimen": bob}).text.splitlines()))
    assert [row["action"] for row in rows] == [action for _, action, _ in history]
    assert not rows[0]["specimen"].startswith("=")
    for sql in ("DELETE FROM events", "UPDATE events SET author = ''"):
        with pytest.raises(BloodfilmError, match="append only"):
            lab.store.database.execute(sql)


def test_referral_is_listed_until_answered(lab):
    scientist, haematologist, ann = lab.sign_in("scientist"), lab.sign_in("haematologist"), lab.get_id("ann")
    version = haematologist.read("get_film", specimen=ann)["version"]
    scientist.call("refer_specimen", 409, specimen=ann, question=" ")
    for _ in range(2):
        scientist.call("refer_specimen", specimen=ann, question="Blasts?")
    (row,) = haematologist.read("list_referrals")
    assert (row["patient_name"], row["event"]["detail"]) == ("Ann Example", "Blasts?")
    consultation = haematologist.read("get_film", specimen=ann, since=version)["about"]["consultation"]
    assert consultation["referral_events"] == [row["event"]]
    assert "withdraw" in scientist.call("remove_specimen", 409, specimen=ann)["error"]

    scientist.call("withdraw_referral", specimen=ann, referral_id=row["event"]["id"])
    scientist.call("refer_specimen", specimen=ann, question="Auer rods?")
    haematologist.call("answer_referral", 409, specimen=ann, referral_id=row["event"]["id"], answer="Yes")
    (row,) = haematologist.read("list_referrals")
    haematologist.call("answer_referral", specimen=ann, referral_id=row["event"]["id"], answer="None seen")
    assert haematologist.read("count_referrals") == 0
    events = get_about(scientist, ann)["consultation"]["referral_events"]
    assert [event["detail"] for event in events] == ["Auer rods?", "None seen"]


def test_chosen_flag_needs_two_people_and_haematologist_on_same_report(lab):
    scientist, haematologist, administrator = map(lab.sign_in, ("scientist", "haematologist", "administrator"))
    ann, bob = lab.get_id("ann"), lab.get_id("bob")
    assert administrator.read("get_second_signature_settings")["labels"].keys() >= set(URGENT_CODES)
    administrator.call("set_second_signature_codes", 409, flag_codes=["unknown"], base=[])
    administrator.call("set_second_signature_codes", flag_codes=["blasts"], base=[])
    administrator.call("set_second_signature_codes", 409, flag_codes=[], base=[])
    sign_film(scientist, ann, 409)  # not reviewed yet
    for specimen in (ann, bob):
        review_film(lab, scientist, specimen)
        sign_film(scientist, specimen)
    assert [get_about(scientist, specimen)["status"] for specimen in (ann, bob)] == ["started", "signed"]
    assert "another person" in sign_film(scientist, ann, 409)["error"]
    assert "haematologist" in sign_film(administrator, ann, 409)["error"]

    haematologist.call("set_comment", specimen=ann, text="Acute leukaemia", context=create_context())
    assert [row["is_void"] for row in haematologist.read("list_referrals")] == [True]
    sign_film(haematologist, ann)
    assert not lab.store.signatures.list_by_specimen(ann)
    sign_film(scientist, ann)
    assert get_about(scientist, ann)["signatures"][0]["name"] == "Hana Haematologist and Sam Scientist"
    assert haematologist.read("list_referrals") == []
    sign_film(scientist, ann)  # as after a lost response
    (message,) = build_signed_messages("id", lab.store.specimens.get(ann), lab.store.signatures.list_by_specimen(ann))
    content = hl7.encode_message(message).decode()
    assert parse_message(content).validate()
    assert "|&Sam Scientist|&Hana Haematologist\r" in content and "|^Sam Scientist~^Hana Haematologist\r" in content
    interpreters = json.loads(fhir.encode_message(message))["entry"][0]["resource"]["resultsInterpreter"]
    assert [reference["display"] for reference in interpreters] == ["Sam Scientist", "Hana Haematologist"]

    scientist.call("open_amendment", specimen=ann, reason="No blasts after all")
    for cell_id in lab.workspace.load_conclusion(ann).cells["cell_id"]:
        scientist.call("correct_cells", specimen=ann, changes={cell_id: {"cell_type": "monocyte"}}, context={})
    clear_film_obstacles(lab.store, ann)
    sign_film(scientist, ann)
    assert len(lab.store.signatures.list_by_specimen(ann)) == 1  # retracting the flag needs two signatures too


def test_call_is_recorded_once_with_its_time(lab):
    scientist, ann = lab.sign_in("scientist"), lab.get_id("ann")
    call = {"specimen": ann, "recipient": "Ward 4", "message": "Blasts present"}
    scientist.call("record_call", 409, **call, called_at="2999-01-01T00:00:00Z")
    for _ in range(2):
        scientist.call("record_call", **call, called_at="2026-03-02T12:30:00Z")
    (entry,) = [entry for entry in list_history(scientist, ann) if entry[1] == "telephoned"]
    assert entry[0] == "Sam"
    assert entry[2].startswith("Ward 4: Blasts present (at 2026-03-0")


def test_phone_link_adds_to_its_specimen_only(lab, tmp_path):
    scientist, ann, bob = lab.sign_in("scientist"), lab.get_id("ann"), lab.get_id("bob")
    phone = lab.connect_phone(scientist, "bob")
    (photo,) = write_drawn_photos(tmp_path, [["neutrophil"]], 990)
    for _ in range(2):  # as after a lost response
        query = {"name": "phone-1.jpg", "specimen": ann}
        phone.put("upload_capture", params=query, content=photo.read_bytes()).raise_for_status()
    wait_until(lambda: not lab.workspace.analysis_queue.list_running())
    status = phone.read("get_capture_status", specimen=ann)
    assert (status["patient_name"], status["white_cell_count"], len(status["photos"])) == ("Bob Sample", 6, 1)
    assert [len(lab.store.files.list_for_specimen(specimen)) for specimen in (ann, bob)] == [2, 3]
    assert list_history(scientist, bob)[-2:] == [("Sam", "phone_linked", ""), ("Sam", "added", "File phone-1.jpg")]
    assert not status["error"]
    scientist.put("upload_file", params={"specimen": bob, "name": "phone-2.jpg"}, content=photo.read_bytes())
    assert "not counted yet" in phone.read("get_capture_status")["error"]  # as after a restart during its analysis


def test_phone_link_ends(lab, monkeypatch):
    scientist, bob = lab.sign_in("scientist"), lab.get_id("bob")
    review_film(lab, scientist, bob)

    @contextmanager
    def expect_link_to_end():
        client = lab.sign_in("haematologist")
        phone = lab.connect_phone(client, "bob")
        phone.read("get_capture_status")
        yield client
        phone.read("get_capture_status", 401)
        assert phone.put("upload_capture", params={"name": "phone-1.jpg"}, content=b"photo").status_code == 401

    with monkeypatch.context() as patch, expect_link_to_end():
        patch.setattr(sessions, "time", lambda: time.time() + sessions.PHONE_LINK_LIFETIME_S)
    with expect_link_to_end() as client:
        lab.connect_phone(client, "ann")
    with expect_link_to_end() as client:
        client.call("sign_out")
    with expect_link_to_end():
        sign_film(scientist, bob)
    scientist.call("open_amendment", specimen=bob, reason="More fields")
    with expect_link_to_end():  # an amendment does not revive it
        sign_film(scientist, bob)
        scientist.call("open_amendment", specimen=bob, reason="More fields")
    with expect_link_to_end() as client:
        client.call("change_password", old_password=PASSWORD, new_password=PASSWORD[::-1])


def test_history_includes_merged_films(lab):
    scientist, bob = lab.sign_in("scientist"), lab.get_id("bob")
    (part,) = scientist.call("create_specimens", specimens=[{"name": "part"}], details={}, idempotency_key="1")["ids"]
    scientist.call("set_comment", specimen=part, text="Clot", context={})
    scientist.call("merge_specimens", specimen=bob, other=part)
    assert ("Sam", "changed", "comment “Clot” (on part)") in list_history(scientist, bob)
