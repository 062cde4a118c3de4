"""Delivery of signed results: the queue, each transport, and their failures."""

import multiprocessing
import os
import random
import shutil
import time
from dataclasses import replace

import pytest
from conftest import run_cli
from exchange import amend_details, copy_two_film_analysis, get_conclusion, open_amendment, read_files, sign_specimen
from hl7apy.parser import parse_message
from lab_systems import FAULTS, HOST, find_free_port, start_receiver, wait_until

from bloodfilm.domain.accounts import Action
from bloodfilm.domain.assessment import FilmField
from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.services.delivery import sending
from bloodfilm.services.maintenance import backup
from bloodfilm.services.review import assessment, editing, signing
from bloodfilm.store.connections import ConnectionSettings, Destination, DestinationKind
from bloodfilm.store.store import Store

pytest_plugins = ["app_fixtures"]

# What `sign_versions` makes of p1: a result, its correction, and then a retraction and a result for another patient.
P1_STATUSES = [("AC77120", "F"), ("AC77120", "C"), ("AC77120", "W"), ("AC77121", "C")]


@pytest.fixture
def store(tmp_path_factory, data_directory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        editing.set_details(store, store.specimens.find_by_name("p2").id, Details(patient_id="P2", accession="B-2"))
        yield store


@pytest.fixture(params=["mllp", "fhir"])
def receiver(request, store):
    with start_receiver(request.param) as receiver:
        sending.set_destination(store, receiver.destination)
        yield receiver


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def set_directory(store, directory):
    sending.set_destination(store, Destination(DestinationKind.HL7_DIRECTORY, str(directory)))


def sign_versions(store):
    sign_specimen(store)
    amend_details(store, wbc=9.5)
    amend_details(store, patient_id="MRN-9", accession="AC77121")
    sign_specimen(store, "p2")


def get_status_texts(store):
    return {store.specimens.get(id_).name: status.text for id_, status in sending.get_statuses(store).items()}


def test_failed_message_blocks_only_its_specimen(store, receiver):
    sign_versions(store)
    receiver.faults = iter(["refuse"])
    sending.deliver_pending(store)
    assert receiver.list_statuses() == [("B-2", "F")]
    assert list(get_status_texts(store)) == ["p1"]
    assert "refused it" in get_status_texts(store)["p1"] and "Unknown patient" in get_status_texts(store)["p1"]
    assert not sending.deliver_next(store)  # the retry is not due
    sending.deliver_pending(store)
    sending.deliver_pending(store)
    assert [message[1:3] for message in receiver.messages] == [("B-2", "F"), *P1_STATUSES]
    assert get_status_texts(store) == {}
    events = store.events.list_by_specimen(store.specimens.find_by_name("p1").id, Action.SENT)
    subjects = ["Version 1", "Version 2", "Retraction of version 2", "Version 3"]
    assert [event.detail for event in events] == [f"{text} to {receiver.destination.address}" for text in subjects]
    assert receiver.destination.patient_id_system in receiver.messages[0][3]


def test_only_a_matching_acknowledgement_counts(store, receiver, monkeypatch):
    sign_specimen(store)
    is_mllp = receiver.destination.kind == "mllp"
    reasons = {
        "hang": "did not answer within",
        "drop": "closed the connection" if is_mllp else "no answer from",
        "garbage": "is not an HL7 acknowledgement" if is_mllp else "is not a FHIR transaction response",
        "other_id" if is_mllp else "partial": "acknowledged another message" if is_mllp else "409 Conflict",
        "trickle": "did not answer within",
    }
    if is_mllp:
        del reasons["trickle"]
    receiver.faults = iter(reasons)
    for fault, reason in reasons.items():
        monkeypatch.setattr(sending, "TIMEOUT_S", 0.7 if fault in ("hang", "trickle") else 30)
        count = len(receiver.messages)
        sending.deliver_pending(store)
        assert reason in get_status_texts(store)["p1"]
        wait_until(lambda count=count: len(receiver.messages) > count)
    sending.deliver_pending(store)
    assert get_status_texts(store) == {}
    assert len(receiver.messages) == len(reasons) + 1 and len(set(receiver.messages)) == 1


def deliver_all(directory, data_home):
    os.environ["XDG_DATA_HOME"] = os.environ["WIN_PD_OVERRIDE_LOCAL_APPDATA"] = data_home  # the fork server has its own
    with Store(directory) as store:
        while store.deliveries.list_pending():
            sending.deliver_pending(store)


def test_each_version_arrives_in_order_although_senders_are_killed(store, receiver):
    sign_versions(store)
    arguments = store.directory, os.environ["XDG_DATA_HOME"]
    generator = random.Random(29)
    receiver.faults = iter([fault for _ in range(3) for fault in generator.sample([*FAULTS, None], 4)])
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "httpx2", "hl7.mllp", "cryptography.fernet"])
    for _ in range(5):
        senders = [context.Process(target=deliver_all, args=arguments) for _ in range(2)]
        message_count, hang_count = len(receiver.messages) + generator.randint(1, 3), receiver.hang_count
        for sender in senders:
            sender.start()
        wait_until(
            lambda message_count=message_count, hang_count=hang_count: (
                len(receiver.messages) >= message_count
                or receiver.hang_count > hang_count
                or not store.deliveries.list_pending()
            )
        )
        time.sleep(generator.uniform(0, 0.02))
        for sender in senders:
            sender.kill()
            sender.join()
    receiver.release_event.set()
    deliver_all(*arguments)
    assert len(receiver.messages) > len(set(receiver.messages)) == len(receiver.list_statuses()) == 5
    p1_ranks = [P1_STATUSES.index(message[1:3]) for message in receiver.messages if message[1] != "B-2"]
    assert p1_ranks == sorted(p1_ranks)


def test_test_message_is_valid_and_has_no_patient(store, receiver):
    assert "accepted" in run_cli("delivery", "test", store.directory)
    ((*_, content),) = receiver.messages
    assert "Quimby" not in content and ("|T|2.5.1" in content or "HTEST" in content)
    assert not content.startswith("MSH") or parse_message(content).validate()
    receiver.faults = iter(["refuse"])
    assert "refused" in run_cli("delivery", "test", store.directory, code=2)


def test_unreachable_receiver_and_wrong_token_are_named(store):
    with pytest.raises(BloodfilmError, match="nothing listens there"):
        sending.send_test_message(store, Destination(DestinationKind.MLLP, f"{HOST}:{find_free_port()}"))
    with start_receiver("fhir") as receiver, pytest.raises(BloodfilmError, match=r"HTTP 401\): No token"):
        sending.send_test_message(store, replace(receiver.destination, authorization="Bearer other"))


def test_drafts_and_earlier_films_are_not_sent(store, inbox):
    sign_specimen(store)
    assert not sending.deliver_next(store) and get_status_texts(store) == {}
    run_cli("delivery", "set", store.directory, "hl7-directory", inbox)
    open_amendment(store)
    editing.set_comment(store, get_conclusion(store).specimen.id, "Unsigned remark")
    assert "p1: Not sent: signed before" in run_cli("delivery", "send", store.directory)
    assert read_files(inbox) == {}
    run_cli("delivery", "send", store.directory, "--earlier")
    (content,) = read_files(inbox).values()
    assert b"AC77120" in content and b"Unsigned remark" not in content


def test_directory_gets_files_in_order_once_it_exists_again(store, inbox):
    set_directory(store, inbox)
    sign_versions(store)
    inbox.rmdir()
    assert f"cannot write to {inbox}" in run_cli("delivery", "send", store.directory, code=1)
    inbox.mkdir()
    run_cli("delivery", "send", store.directory)
    first_results = [content.split(b"\rOBX")[1].split(b"|")[11] for _, content in sorted(read_files(inbox).items())]
    assert len(first_results) == len(list(inbox.iterdir())) == 5 and first_results[2] == b"W"


def test_correction_stays_pending_while_no_destination_is_set(store, inbox):
    set_directory(store, inbox)
    sign_specimen(store)
    sending.deliver_pending(store)
    run_cli("delivery", "off", store.directory)
    amend_details(store, wbc=9.5)
    assert get_status_texts(store) == {"p1": "Not delivered: no destination is set"}
    set_directory(store, inbox)
    sending.deliver_pending(store)
    assert len(read_files(inbox)) == 2


def test_skipped_message_releases_the_next(store, inbox):
    set_directory(store, inbox)
    sign_specimen(store)
    store.deliveries.skip(store.deliveries.list_pending()[0].id)
    assert "gave it up" in get_status_texts(store)["p1"]
    amend_details(store, wbc=9.5)
    sending.deliver_pending(store)
    assert len(read_files(inbox)) == 1 and get_status_texts(store) == {}


def test_failed_signing_queues_nothing(store, inbox, monkeypatch):
    set_directory(store, inbox)
    monkeypatch.setattr(signing, "load_signed_page", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sign_specimen(store)
    assert store.deliveries.list_pending() == []
    monkeypatch.undo()
    sign_specimen(store)
    signing.sign_specimen(store, get_conclusion(store).specimen.id, "A. Reviewer", get_conclusion(store).token)
    assert len(store.deliveries.list_pending()) == 1


def test_copy_of_workspace_sends_nothing_until_resumed(store, inbox, tmp_path):
    set_directory(store, inbox)
    sign_specimen(store)
    copy = shutil.copytree(store.directory, tmp_path / "copy")
    assert "paused" in run_cli("delivery", "send", copy, code=1)
    assert read_files(inbox) == {}
    run_cli("delivery", "resume", copy)
    run_cli("delivery", "send", copy)
    assert len(read_files(inbox)) == 1


def test_invalid_destination_is_refused(store, inbox):
    for kind, address, message in [
        ("mllp", HOST, "a host and a port"),
        ("mllp", f"{HOST}:99999", "a host and a port"),
        ("fhir", f"ftp://{HOST}/fhir", "base URL"),
        ("fhir", f"http://name:password@{HOST}/fhir", "base URL"),
        ("hl7-directory", inbox / "missing", "existing folder"),
        ("fhir-directory", store.directory, "inside the workspace"),
    ]:
        assert message in run_cli("delivery", "set", store.directory, kind, address, code=2)
    assert "must be a URI" in run_cli(
        "delivery", "set", store.directory, "fhir-directory", inbox, "--accession-system", "x", code=2
    )
    assert store.connections.get_settings().destination is None


@pytest.mark.parametrize("is_stored_as_plain_text", [False, True])
def test_authorization_is_in_no_store_or_backup(store, tmp_path, data_directory, is_stored_as_plain_text):
    with start_receiver("fhir") as receiver:
        if is_stored_as_plain_text:
            store.database.query("PRAGMA secure_delete = OFF")
            store.connections.set_settings(ConnectionSettings(receiver.destination))
        else:
            sending.set_destination(store, receiver.destination)
            assert b"Bearer secret" not in store.database.to_bytes()
        backup.create_backup(store, tmp_path / "lab.zip")
        assert b"Bearer secret" not in (tmp_path / "lab.zip").read_bytes() + store.database.to_bytes()
        run_cli("delivery", "test", store.directory)
        (data_directory / "app-secret").unlink()  # as on another computer
        assert "enter it again" in run_cli("delivery", "test", store.directory, code=2)
        assert len(receiver.messages) == 1


def test_teaching_film_is_sent_only_to_correct_a_patients_result(store, inbox):
    set_directory(store, inbox)
    specimen_id = get_conclusion(store).specimen.id
    queued_versions = []
    for purpose, accession in [("teaching", "T-1"), ("", "A-1"), ("research", "A-1")]:
        open_amendment(store)
        assessment.set_film_value(store, specimen_id, FilmField.PURPOSE, purpose)
        editing.set_details(store, specimen_id, Details(accession=accession))
        sign_specimen(store)
        queued_versions.append([delivery.version for delivery in store.deliveries.list_pending()])
    assert queued_versions == [[], [2], [2, 3]]  # without a retraction of T-1, which was never sent
