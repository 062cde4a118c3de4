"""The analyser's counts: the listener, the watched directory, and the rules for attaching them."""

import random
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import pytest
from conftest import run_cli
from exchange import copy_two_film_analysis, open_amendment, sign_specimen
from lab_systems import HOST, build_analyser_message, find_free_port, send_block

from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.interchange.clinical.analyser import parse_messages, read_counts
from bloodfilm.services.analyser import attaching
from bloodfilm.services.analyser.receiving import MAX_FILE_BYTES, MAX_MESSAGE_BYTES, AnalyserListener, DirectoryWatcher
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.connections import AnalyserSettings
from bloodfilm.store.store import Store

COUNTS = Details(wbc=7.25, rbc=4.51, hb=134, plt=212)


@pytest.fixture
def store(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        yield store


def receive_counts(store, *arguments, age=timedelta(), **options):
    (message,) = parse_messages(build_analyser_message(*arguments, **options))
    attaching.store_counts(store, read_counts(message, {}), datetime.now(UTC) - age)


def receive_retraction(store, *arguments, control_id=b"42", status=b"W", status_count=-1):
    content = build_analyser_message(*arguments).replace(b"|41|", b"|%s|" % control_id)
    (message,) = parse_messages(content.replace(b"|||F\r", b"|||%s\r" % status, status_count))
    attaching.store_counts(store, read_counts(message, {}), datetime.now(UTC))


def get_details(store, name="p2"):
    return store.edits.get_details(store.specimens.find_by_name(name).id)


def edit_details(store, name="p2", **fields):
    editing.set_details(store, store.specimens.find_by_name(name).id, replace(get_details(store, name), **fields))
    attaching.attach_counts(store)


def get_note(store, name="p2"):
    return store.analyser_results.get_notes().get(store.specimens.find_by_name(name).id, "")


@pytest.mark.parametrize("arrives_first", [True, False])
def test_counts_reach_their_film_in_either_order(store, arrives_first):
    if not arrives_first:
        edit_details(store, accession="b-2")
    receive_counts(store, "B-2", "P2^^^^MR||Sample^Bob")
    edit_details(store, accession="b-2")
    assert (get_details(store), get_note(store)) == (replace(COUNTS, accession="b-2"), "")
    assert get_details(store, "p1").hb is None
    assert store.analyser_results.count_waiting() == 0


def test_counts_for_another_patient_are_refused_until_the_film_is_corrected(store):
    edit_details(store, accession="B-2", patient_id="P3")
    receive_counts(store, "B-2", "P2")
    assert get_details(store).wbc is None
    assert get_note(store) == "Analyser's counts not used: they have Patient ID P2 (not P3)"
    edit_details(store, patient_id="P2")
    assert (get_details(store).wbc, get_note(store)) == (7.25, "")


def test_correcting_the_accession_or_patient_takes_the_counts_back(store):
    receive_counts(store, "B-2")
    receive_counts(store, "B-3", "P3", wbc="3.5")
    edit_details(store, accession="B-2")
    edit_details(store, plt=99.0)
    edit_details(store, accession="B-3")
    assert get_details(store) == replace(COUNTS, accession="B-3", wbc=3.5, plt=99)
    edit_details(store, patient_id="P4")
    assert get_details(store) == Details(accession="B-3", patient_id="P4", plt=99)


def test_sealed_film_never_changes(store):
    sign_specimen(store)
    before = store.specimens.find_by_name("p1"), get_details(store, "p1")
    receive_counts(store, "AC77120", "MRN-0048213||Quimby^Zoë||19800423|Female")
    assert (store.specimens.find_by_name("p1"), get_details(store, "p1")) == before
    assert "already signed" in get_note(store, "p1")


def test_rerun_replaces_only_the_analysers_counts(store):
    edit_details(store, accession="B-2")
    receive_counts(store, "B-2")
    receive_counts(store, "B-2", wbc="8.1")
    receive_counts(store, "B-2")  # the first message again
    assert (get_details(store).wbc, get_note(store)) == (8.1, "The analyser's rerun set White count 8.1 (not 7.25)")
    receive_counts(store, "AC77120")
    assert (get_details(store, "p1").wbc, get_details(store, "p1").hb) == (7.5, 134)
    assert "The analyser gives White count 7.25 (not 7.5)" in get_note(store, "p1")


def test_ambiguous_accession_gets_no_counts(store):
    edit_details(store, accession="B-2")
    receive_counts(store, "B-2", "P2")
    receive_counts(store, "B-2", "P3", wbc="3.5")
    assert get_details(store) == Details(accession="B-2") and "two patients" in get_note(store)
    edit_details(store, patient_id="P3")
    assert (get_details(store).wbc, get_note(store)) == (3.5, "")
    edit_details(store, "p1", accession="C-10001")
    arranging.create_specimen(store, "p3")
    edit_details(store, "p3", accession="C-10001")
    receive_counts(store, "C-10001")
    assert get_details(store, "p1").hb is get_details(store, "p3").hb is None
    assert "2 films have this accession" in get_note(store, "p1") + get_note(store, "p3")


@pytest.mark.parametrize("arrives_first", [True, False])
def test_retraction_removes_only_the_analysers_counts(store, arrives_first):
    edit_details(store, accession="" if arrives_first else "B-2", plt=99.0)
    receive_counts(store, "B-2", "P2")
    receive_retraction(store, "B-2", "P2")
    edit_details(store, accession="B-2")
    assert get_details(store) == Details(accession="B-2", plt=99)
    assert get_note(store) == "Analyser's counts not used: the analyser retracted them"
    receive_counts(store, "B-2", "P3", wbc="3.5")
    receive_retraction(store, "B-2", "P3", control_id=b"43")
    assert get_details(store).wbc is None
    receive_counts(store, "B-2", "P3", wbc="4.5")
    receive_retraction(store, "B-2", "P3", control_id=b"43")  # a repeat of the same message
    assert get_details(store).wbc == 4.5


def test_message_that_deletes_one_count_keeps_its_other_counts(store):
    edit_details(store, accession="B-2")
    receive_counts(store, "B-2")
    receive_retraction(store, "B-2", status=b"D", status_count=2)  # the mode and the white count
    assert get_details(store) == replace(COUNTS, accession="B-2", wbc=None)


def test_retraction_is_noted_on_a_sealed_film_and_applied_to_its_amendment(store):
    receive_counts(store, "AC77120")
    sign_specimen(store)
    receive_retraction(store, "AC77120")
    assert get_details(store, "p1").hb == 134 and "check the signed report" in get_note(store, "p1")
    open_amendment(store)
    attaching.attach_counts(store)
    assert get_details(store, "p1").hb is None


@pytest.mark.parametrize(
    ("accession", "patient_id", "collected_days_ago", "is_attached"),
    [
        ("0007", "", None, False),
        ("0007", "", 0, False),
        ("0007", "", 1, True),
        ("0007", "P2", None, True),
        ("H27-00007", "", None, True),
    ],
)
def test_short_accession_alone_matches_no_other_day(store, accession, patient_id, collected_days_ago, is_attached):
    collected = "" if collected_days_ago is None else (date.today() - timedelta(collected_days_ago)).isoformat()
    edit_details(store, accession=accession, patient_id="P2", collected=collected)
    receive_counts(store, accession, patient_id, age=timedelta(days=1))
    assert get_details(store).wbc == (7.25 if is_attached else None)
    assert ("another day's sample" in get_note(store)) is not is_attached


def test_old_result_is_not_attached_and_expires(store):
    receive_counts(store, "B-2", age=timedelta(days=4))
    receive_counts(store, "B-3", age=timedelta(days=8))
    edit_details(store, accession="B-2")
    attaching.delete_expired_results(store)
    assert get_details(store).wbc is None
    assert [result.details.accession for result in store.analyser_results.list_all()] == ["B-2"]


def test_impossible_count_is_named_and_quality_control_is_ignored(store):
    edit_details(store, accession="B-2")
    receive_counts(store, "B-2", mode="Q")
    assert (get_details(store).wbc, get_note(store)) == (None, "")
    receive_counts(store, "B-2", wbc="7250")
    assert get_details(store).wbc is None and "outside the range" in get_note(store)


def test_listener_acknowledges_listed_senders_only(store):
    edit_details(store, accession="B-2", patient_name="Zoë Sample")
    message = build_analyser_message("B-2", "||Sample^Zoë")
    settings = AnalyserSettings(f"{HOST}:{(port := find_free_port())}", ("127.0.0.2",))
    with closing(AnalyserListener(store, settings)) as listener:
        assert send_block(port, message) == ""
        assert f"{HOST} was refused" in listener.error and store.analyser_results.list_all() == []
    with closing(AnalyserListener(store, replace(settings, senders=(HOST,)))):
        assert send_block(port, b"not HL7") == ""
        assert "MSA|AR|41" in send_block(port, message.replace(b"ORU^R01", b"ADT^A01"))
        assert "no sample number" in send_block(port, build_analyser_message(""))
        assert "MSA|AA|41" in send_block(port, message.decode().replace("UNICODE", "8859/1").encode("latin-1"))
    assert get_details(store).plt == 212


def test_listener_is_off_by_default_and_needs_senders(store):
    assert "Listener: off" in run_cli("counts", store.directory)
    arguments = ("counts", store.directory, "--listen", f"{HOST}:{find_free_port()}")
    assert "list the IP address" in run_cli(*arguments, code=2)
    assert "must be an IP address" in run_cli(*arguments, "--sender", "analyser", code=2)
    assert "not a unit of Haemoglobin" in run_cli(*arguments, "--sender", HOST, "--unit", "hb", "fL", code=2)
    assert f"for {HOST}" in run_cli(*arguments, "--sender", HOST)
    assert "Listener: off" in run_cli("counts", store.directory, "--off")


def test_watcher_reads_complete_files_and_leaves_them(store, tmp_path):
    edit_details(store, accession="B-2")
    watcher = DirectoryWatcher(store, AnalyserSettings(directory=str(tmp_path), units={"hb": "g/dL"}))
    (tmp_path / "day.CSV").write_text("Sample No.;WBC(10^3/uL);HGB;PLT\n     B-2;7,25;13,4;2")
    watcher.poll_directory()
    with (tmp_path / "day.CSV").open("a") as file:
        file.write("12\n     B-9;----;9,1;80\n")
    (tmp_path / "one.hl7").write_bytes(build_analyser_message("AC77120").replace(b"\r", b"\r\n"))
    (tmp_path / "bad.hl7").write_text("nothing")
    watcher.poll_directory()
    assert store.analyser_results.list_all() == []
    watcher.poll_directory()
    assert get_details(store) == replace(COUNTS, accession="B-2", rbc=None)
    assert get_details(store, "p1").plt == 212 and store.analyser_results.count_waiting() == 1
    assert list(watcher.errors.values()) == ["bad.hl7 could not be read: it is not an HL7 message"]
    assert len(list(tmp_path.iterdir())) == 3


def read_sample(*replacements):
    content = build_analyser_message("B-2", "P2||Sample^Bob")
    for old, new in replacements:
        content = content.replace(old, new)
    (sample,) = read_counts(parse_messages(content)[0], {})
    return sample


def test_ambiguous_value_is_never_read_as_a_number():
    assert read_sample((b"NM|6690", b"SN|6690"), (b"7.25", b"^7.25")).details.wbc == 7.25
    assert read_sample((b"7.25", b"7^25")).details.wbc is None
    assert read_sample((b"NM|6690", b"SN|6690"), (b"7.25", b"^7^-^9")).details.wbc is None
    assert "two values for White count" in read_sample((b"OBX|3", b"OBX|3|NM|WBC||0.4|10*9/L\rOBX|4")).error


def test_character_set_follows_msh_18():
    sample = read_sample((b"UNICODE", b"8859/2"), (b"Sample", "Dvořák".encode("iso8859_2")))
    assert sample.details.patient_name == "Dvořák, Bob"


def test_oversized_input_is_refused_and_the_listener_carries_on(store, tmp_path):
    settings = AnalyserSettings(f"{HOST}:{(port := find_free_port())}", (HOST,), str(tmp_path))
    with closing(AnalyserListener(store, settings)) as listener:
        assert send_block(port, b"x" * (MAX_MESSAGE_BYTES + 1)) == "" and "larger than" in listener.error
        histogram = b"OBX|7|ED|15000^Histogram^99MRC||^Image^BMP^Base64^" + b"A" * 300_000
        assert "MSA|AA" in send_block(port, build_analyser_message("B-2") + histogram)
    with (tmp_path / "large.hl7").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    watcher = DirectoryWatcher(store, settings)
    for _ in range(2):
        watcher.poll_directory()
    assert list(watcher.errors.values()) == ["large.hl7 could not be read: it is over 32 MB"]


def test_damaged_message_gives_counts_or_a_clear_error():
    generator = random.Random(29)
    tokens = [bytes([byte]) for byte in b"|^~\\&\r\n\x00\x0b\x1c\xff- "]
    tokens += rb'MSH OBR PID SN "" nan 1e999 8859/5 \X \XZZ\ \XD800\ \.sp99999999\ FHS|^~\&| BTS|1'.split()
    accepted_count = 0
    for _ in range(400):
        content = bytearray(build_analyser_message("B-2", "P2||Sample^Bob||19800423|M"))
        for _ in range(generator.randint(1, 4)):
            start = generator.randrange(generator.choice([10, len(content), len(content)]))
            content[start : start + generator.choice([0, 1, 2, 8, 60])] = generator.choice(tokens)
        with suppress(BloodfilmError):
            for message in parse_messages(bytes(content)):
                assert "MSA" in str(message.create_ack())
                samples = read_counts(message, {})
                assert all(sample.details.accession for sample in samples)
                accepted_count += len(samples)
    assert 50 < accepted_count < 400


def test_message_with_too_many_fields_is_refused_before_parsing():
    with pytest.raises(BloodfilmError, match="over 1,000,000 fields"):
        parse_messages(build_analyser_message("B-2") + b"OBX" + b"|^&" * 400_000)


@pytest.mark.parametrize(
    ("ack_types", "accession", "expected_codes"),
    [
        (b"|", "B-2", ["AA"]),
        (b"NE|AL", "B-2", ["AA"]),
        (b"AL|NE", "B-2", ["CA"]),
        (b"AL|AL", "B-2", ["CA", "AA"]),
        (b"AL|AL", "", ["CR"]),
    ],
)
def test_acknowledgement_follows_msh_15_and_msh_16(store, ack_types, accession, expected_codes):
    content = build_analyser_message(accession).replace(b"2.3.1||||", b"2.3.1|||" + ack_types)
    with closing(AnalyserListener(store, AnalyserSettings(f"{HOST}:{find_free_port()}", (HOST,)))) as listener:
        replies = [parse_messages(reply)[0] for reply in listener._process_block(content)]
    assert [reply["MSA.1"] for reply in replies] == expected_codes
