"""FHIR and HL7, read back by fhir.resources and hl7apy."""

import csv
import json
import re
import shutil
from collections import defaultdict
from dataclasses import astuple, replace
from datetime import datetime
from urllib.parse import parse_qs

import pytest
from conftest import read_csv, run_cli, save_image
from exchange import (
    amend_details,
    copy_two_film_analysis,
    correct_cell,
    draw_film,
    export_format,
    get_conclusion,
    list_cells,
    open_amendment,
    sign_specimen,
    use_time_zone,
)
from fhir.resources.R4B.bundle import Bundle
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message
from hypothesis import example, given
from hypothesis import strategies as st

from bloodfilm.domain.counts import Flag, FlagLevel
from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import Topic
from bloodfilm.domain.findings import FINDINGS
from bloodfilm.domain.red_cell_report import (
    GRADABLE_FINDINGS,
    Estimate,
    Finding,
    FindingRow,
    Grade,
    Parasites,
    PlateletLevel,
    Platelets,
    RedReport,
)
from bloodfilm.domain.report import Signature
from bloodfilm.interchange.clinical import fhir, hl7
from bloodfilm.interchange.clinical.message import build_draft_message, build_signed_messages
from bloodfilm.reporting import results, tables
from bloodfilm.services.delivery import identifier_systems, sending
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.review import editing
from bloodfilm.store.connections import Destination, DestinationKind
from bloodfilm.store.store import Store

TIME = "2024-03-26T08:00:00+00:00"


@pytest.fixture
def store(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        yield store


@pytest.fixture(scope="module")
def conclusion(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr("bloodfilm.white_cells.counts.MIN_CELLS_FOR_ABSOLUTE_COUNTS", 1)
        return get_conclusion(store)


def read_messages(store, name, specimen="p1"):
    return [path.read_bytes() for path in sorted(export_format(store, name).glob(f"{specimen}-*"))]


def read_message(store, name, specimen="p1"):
    (message,) = read_messages(store, name, specimen)
    return message


def split_segments(message):
    """Return the segments by name, each as a mapping from field number to text."""
    segments = defaultdict(list)
    for line in message.decode().splitlines():
        name, *fields = line.split("|")
        segments[name].append(defaultdict(str, enumerate(fields, 2 if name == "MSH" else 1)))
    return segments


def parse_bundle(bundle):
    """By type, or for an Observation by its local code."""
    entries = Bundle.model_validate_json(bundle).entry
    addresses = [entry.fullUrl for entry in entries]
    assert len(set(addresses)) == len(entries)
    assert set(re.findall(r'"reference": "(.*?)"', bundle.decode())) <= set(addresses)
    kinds = [(entry.resource.get_resource_type(), entry.resource) for entry in entries]
    return {resource.code.coding[-1].code if kind == "Observation" else kind: resource for kind, resource in kinds}


def parse_hl7(message):
    """The message, checked against the standard's structure, and its OBX segments by local code."""
    parsed_message = parse_message(message.decode(), validation_level=VALIDATION_LEVEL.TOLERANT)
    assert parsed_message.validate()
    result = parsed_message.oru_r01_patient_result
    segments = [group.obx for group in result.oru_r01_order_observation.oru_r01_observation]
    return result, {obx.obx_3.ce_4.value or obx.obx_3.ce_1.value: obx for obx in segments}


def build_message(conclusion, **fields):
    return build_draft_message("analysis", conclusion.specimen, replace(conclusion.report, **fields), TIME)


@pytest.mark.usefixtures("absolute_counts_from_few_cells")
def test_fhir_and_hl7_match_report_values(store):
    sign_specimen(store)
    publish(store)
    resources_by_key = parse_bundle(read_message(store, "fhir"))
    result, observations = parse_hl7(read_message(store, "hl7"))
    patient = resources_by_key["Patient"]
    assert (patient.identifier[0].value, patient.name[0].family, patient.gender) == ("MRN-0048213", "Quimby", "female")
    assert resources_by_key["Specimen"].accessionIdentifier.value == "AC77120"
    assert resources_by_key["DiagnosticReport"].effectiveDateTime.isoformat() == "2024-03-25T10:30:00+01:00"
    assert resources_by_key["Practitioner"].name[0].text == "A. Reviewer"
    pid = result.oru_r01_patient.pid
    assert (pid.pid_3.cx_1.value, pid.pid_5.value, pid.pid_7.value) == ("MRN-0048213", "Quimby^Zoë", "19800423")
    obr = result.oru_r01_order_observation.obr
    assert (obr.obr_2.value, obr.obr_7.value, obr.obr_32.value) == ("AC77120", "20240325103000+0100", "&A. Reviewer")
    assert obr.obr_3.value == "AC77120"
    rows = [
        row for row in read_csv(store.directory / "differential.csv") if row["specimen"] == "p1" and row["absolute"]
    ]
    assert len(rows) == 8
    for row in rows:
        for kind, column, unit in (("share", "percent", "%"), ("absolute", "absolute", "10*9/L")):
            quantity = resources_by_key[f"{kind}-{row['cell_type']}"].valueQuantity
            obx = observations[f"{kind}-{row['cell_type']}"]
            assert float(quantity.value) == float(obx.obx_5.value) == float(row[column])
            assert quantity.code == obx.obx_6.ce_1.value == unit
    neutrophils = resources_by_key["absolute-neutrophil"]
    assert (neutrophils.code.coding[0].code, float(neutrophils.referenceRange[0].low.value)) == ("26499-4", 1.5)
    assert observations["absolute-neutrophil"].obx_7.value == "1.5-7.5"


def test_specimen_without_details_has_no_patient(store):
    assert "Patient" not in parse_bundle(read_message(store, "fhir", "p2"))
    result = parse_hl7(read_message(store, "hl7", "p2"))[0]
    order = result.oru_r01_order_observation.obr
    assert not result.oru_r01_patient and order.obr_3.value.endswith("^bloodfilm") and order.obr_7.value


def test_final_result_is_changed_only_by_corrected_result(store):
    resource_ids = set()
    message_ids = []

    def export_statuses():
        resources_by_key = parse_bundle(bundle := read_message(store, "fhir"))
        segments = split_segments(read_message(store, "hl7"))
        resource_ids.add(
            (resources_by_key["DiagnosticReport"].id, resources_by_key["share-blast"].id, segments["SPM"][0][2])
        )
        message_ids.append((json.loads(bundle)["id"], segments["MSH"][0][10]))
        return (
            resources_by_key["DiagnosticReport"].status,
            resources_by_key["share-blast"].status,
            segments["OBR"][0][25],
        )

    specimen_id = get_conclusion(store).specimen.id
    assert export_statuses() == ("partial", "preliminary", "P")
    sign_specimen(store)
    assert export_statuses() == ("final", "final", "F")
    open_amendment(store)
    correct_cell(store, list_cells(store)[0], "retype", cell_type="blast")
    assert export_statuses() == ("final", "final", "F")
    editing.undo_edit(store, specimen_id, "retype")
    assert export_statuses() == ("final", "final", "F")
    editing.set_comment(store, specimen_id, "Seen again")
    sign_specimen(store)
    assert export_statuses() == ("amended", "final", "C")
    original_type = list_cells(store)[0].cell_type
    for cell_type, alert in (("blast", "raised"), (original_type, "not_raised"), ("blast", "raised")):
        open_amendment(store, "Reviewed by a haematologist")
        correct_cell(store, list_cells(store)[0], cell_type=cell_type)
        sign_specimen(store)
        assert export_statuses() == ("corrected", "corrected", "C")
        resources_by_key = parse_bundle(read_message(store, "fhir"))
        assert resources_by_key["blast-alert"].valueCodeableConcept.coding[0].code == alert
    assert "Amended: Reviewed by a haematologist" in resources_by_key["DiagnosticReport"].conclusion
    assert len(resource_ids) == 1
    for ids in zip(*message_ids, strict=True):
        assert [ids.index(message_id) for message_id in ids] == [0, 1, 1, 1, 4, 5, 6, 7]


@pytest.mark.usefixtures("absolute_counts_from_few_cells")
def test_result_missing_from_new_version_is_withdrawn(store):
    sign_specimen(store)
    amend_details(store, wbc=None)
    resources_by_key = parse_bundle(read_message(store, "fhir"))
    assert (resources_by_key["DiagnosticReport"].status, resources_by_key["absolute-blast"].status) == (
        "corrected",
        "entered-in-error",
    )
    obx = parse_hl7(read_message(store, "hl7"))[1]["absolute-blast"]
    assert (obx.obx_11.value, len(obx.obx_5)) == ("D", 0)


def test_wrong_patient_amendment_retracts_results_of_first_patient(store):
    sign_specimen(store)
    first_bundle, first_message = parse_bundle(read_message(store, "fhir")), split_segments(read_message(store, "hl7"))
    amend_details(store, "Stone's film, not Quimby's", patient_id="MRN-9", patient_name="Stone, Bob")
    for _ in range(2):  # a receiver may have missed the export that followed the amendment
        retraction, result = read_messages(store, "hl7")
        parse_hl7(retraction)
        segments = split_segments(retraction)
        assert (segments["PID"], segments["OBR"][0][25]) == (first_message["PID"], "C")
        assert [(obx[3], obx[5], obx[11]) for obx in segments["OBX"]] == [
            (obx[3], obx[5], "W") for obx in first_message["OBX"]
        ]
        assert b"Stone" not in retraction and b"Quimby" not in result
        assert {obx[11] for obx in split_segments(result)["OBX"]} == {"C"}
        assert len({message["MSH"][0][10] for message in (first_message, segments, split_segments(result))}) == 3
        retracted, current = map(parse_bundle, read_messages(store, "fhir"))
        assert retracted.pop("Patient").identifier[0].value == "MRN-0048213"
        assert current["Patient"].identifier[0].value == "MRN-9"
        assert retracted.keys() == first_bundle.keys() - {"Patient"}
        for key in retracted.keys() - {"Practitioner"}:
            assert (retracted[key].status, retracted[key].id) == ("entered-in-error", first_bundle[key].id)
            assert retracted[key].id != current[key].id
        amend_details(store, "Repeated count", wbc=get_conclusion(store).report.details.wbc + 1)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (Details("1"), Details("2"), True),
        (Details("1"), Details(), True),
        (Details("1", accession="A"), Details("1", accession="B"), True),
        (Details(patient_name="Stone"), Details(patient_name="Quimby"), True),
        (Details(birth_date="1980-04-23"), Details("1", birth_date="1990-01-01"), True),
        (Details("1", "Stoen"), Details("1", "Stone"), False),
        (Details(patient_name="STONE"), Details("1", "Stone", "A"), False),
    ],
)
def test_retraction_follows_changed_identifier(conclusion, old, new, expected):
    signatures = [
        Signature(version, "A. Reviewer", TIME, replace(conclusion.report, details=details))
        for version, details in enumerate((old, new), 1)
    ]
    *retractions, result = build_signed_messages("analysis", conclusion.specimen, signatures)
    assert [message.details for message in retractions] == [old] * expected
    assert (result.details, split_segments(hl7.encode_message(result))["OBR"][0][25]) == (new, "C")


@pytest.mark.parametrize(
    ("collected", "expected"),
    [("2024-01-15T10:30", "20240115103000+1100"), ("2024-07-15T10:30", "20240715103000+1000"), ("", "")],
)
def test_every_time_has_the_zone_of_signing(store, collected, expected):
    conclusion = get_conclusion(store)
    editing.set_details(store, conclusion.specimen.id, replace(conclusion.report.details, collected=collected))
    with use_time_zone("AEST-10AEDT,M10.1.0,M4.1.0"):
        sign_specimen(store)
    with use_time_zone("PST8"):
        segments = split_segments(message := read_message(store, "hl7"))
        report = parse_bundle(read_message(store, "fhir"))["DiagnosticReport"]
    issued, observed = (
        datetime.strptime(text, "%Y%m%d%H%M%S%z") for text in (segments["MSH"][0][7], segments["OBR"][0][7])
    )
    assert issued == report.issued == datetime.fromisoformat(get_conclusion(store).signature.time)
    assert issued.strftime("%z") in ("+1000", "+1100")
    assert segments["SPM"][0][17] == segments["OBX"][0][14] == expected
    assert observed == (report.effectiveDateTime or datetime.fromisoformat(conclusion.specimen.created))
    assert (b"time of collection was not given" in message) == (not collected)


def test_transaction_creates_one_patient_per_id_across_analyses(conclusion):
    patients = set()
    for analysis_id, patient_id in (("monday", "A|1, &2"), ("tuesday", "A|1, &2"), ("tuesday", "B")):
        report = replace(conclusion.report, details=Details(patient_id, accession="AC1"))
        message = build_draft_message(analysis_id, conclusion.specimen, report, TIME)
        read_message = fhir.encode_message(message, fhir.derive_systems("lab"))
        resources_by_key, bundle = parse_bundle(read_message), json.loads(read_message)
        assert bundle["type"] == "transaction"
        assert all(resource.identifier[0].system for resource in resources_by_key.values())
        assert resources_by_key["Specimen"].accessionIdentifier.system
        for entry in bundle["entry"]:
            request, resource = entry["request"], entry["resource"]
            if resource["resourceType"] == "Patient":
                patients.add((request["method"], parse_qs(request["ifNoneExist"])["identifier"][0]))
            else:
                assert request == {"method": "PUT", "url": f"{resource['resourceType']}/{resource['id']}"}
    system = fhir.derive_systems("lab").patient_id
    assert patients == {("POST", rf"{system}|A\|1\, &2"), ("POST", f"{system}|B")}


def test_export_names_signed_specimen_whose_photo_appears_under_another(tmp_path):
    photo = save_image(draw_film(1).pixels, tmp_path / "p1" / "a.jpg", quality=95)
    run_cli("analyze", photo.parent, "-o", tmp_path / "out")
    with Store(tmp_path / "out") as store:
        sign_specimen(store)
    save_image(draw_film(2).pixels, tmp_path / "p2" / "b.jpg", quality=95)
    shutil.copy(photo, tmp_path / "p2")
    run_cli("analyze", photo.parent, tmp_path / "p2", "-o", tmp_path / "out")
    assert "whose film it is: p1" in run_cli("export", tmp_path / "out", "--format", "hl7", "-o", tmp_path / "hl7")


def test_default_identifier_systems_are_unique_to_the_lab_and_move_with_the_workspace(tmp_path_factory, monkeypatch):
    def export_identifiers(directory, user_secret):
        monkeypatch.setattr(identifier_systems, "load_user_secret", lambda: user_secret)
        with Store(directory) as store:
            if not store.specimens.find_by_name("p1").sealed:
                sign_specimen(store)
            resources = parse_bundle(read_message(store, "fhir"))
        systems = {resources["Patient"].identifier[0].system, resources["Specimen"].accessionIdentifier.system}
        return systems, resources["DiagnosticReport"].id

    first, second, other_lab = (copy_two_film_analysis(tmp_path_factory) for _ in range(3))
    systems, report_id = export_identifiers(first, b"one")
    assert export_identifiers(second, b"one")[0] == systems
    assert export_identifiers(first, b"another")[0] == systems
    other_systems, other_report_id = export_identifiers(other_lab, b"another")
    assert len(systems | other_systems) == 4
    assert other_report_id == report_id  # so an amendment or a retraction replaces a report sent with other systems


def test_export_uses_the_identifier_systems_of_the_destination(store, tmp_path):
    destination = Destination(DestinationKind.FHIR_DIRECTORY, str(tmp_path), "https://example.org/mrn")
    sending.set_destination(store, destination)
    assert parse_bundle(read_message(store, "fhir"))["Patient"].identifier[0].system == "https://example.org/mrn"


def test_identifier_systems_can_be_set(store, tmp_path):
    command = ("export", store.directory, "--format", "fhir", "-o", tmp_path, "--patient-id-system")
    assert "must be a URI" in run_cli(*command, "our hospital", code=2)
    run_cli(*command, "https://example.org/mrn", "--accession-system", "urn:oid:2.999")
    resources_by_key = parse_bundle(next(tmp_path.glob("p1-*")).read_bytes())
    assert resources_by_key["Patient"].identifier[0].system == "https://example.org/mrn"
    assert resources_by_key["Specimen"].accessionIdentifier.system == "urn:oid:2.999"


@pytest.mark.parametrize(("grade", "expected"), [("many", "many"), ("none", "below_grade")])
def test_finding_that_only_a_person_grades_reaches_every_output(store, grade, expected):
    assert b"grade-rouleaux" not in read_message(store, "hl7")
    editing.record_decisions(store, get_conclusion(store).specimen.id, Topic.GRADE, {"rouleaux": grade})
    publish(store)
    observation = parse_bundle(read_message(store, "fhir"))["grade-rouleaux"]
    assert (observation.code.text, observation.valueCodeableConcept.coding[0].code) == ("Rouleaux", expected)
    assert parse_hl7(read_message(store, "hl7"))[1]["grade-rouleaux"].obx_5.value.startswith(expected)
    (row,) = (row for row in read_csv(store.directory / "findings.csv") if row["finding"] == "rouleaux")
    assert (row["grade"] or "none", row["percent"], row["overruled"]) == (grade, "", "true")
    page = (store.directory / "specimens" / f"{get_conclusion(store).specimen.id}.html").read_text(encoding="utf-8")
    assert {"many": "Rouleaux many", "none": "Not seen: rouleaux"}[grade] in " ".join(
        re.sub("<.*?>", " ", page).split()
    )


def test_too_few_giant_platelets_and_rare_parasite_are_not_reported_as_absent(conclusion):
    giant = FindingRow(Finding.GIANT_PLATELET, 12, 15, Estimate(80, 52, 96), Grade.NONE, Grade.NONE)
    platelets = Platelets(15, Estimate(0.6, 0.3, 1), None, PlateletLevel.LOW, 12, 0)
    parasites = Parasites(25_000, 0, 1, 0, Estimate(0.004, 0.0001, 0.0223))
    message = build_message(conclusion, red=RedReport(25_000, 25_000, (giant,), platelets, parasites, 0, 0, ()))
    resources_by_key = parse_bundle(fhir.encode_message(message))
    observations = parse_hl7(hl7.encode_message(message))[1]
    assert resources_by_key["grade-giant_platelet"].valueCodeableConcept.coding[0].code == "too_few_cells"
    assert observations["grade-giant_platelet"].obx_5.value.startswith("too_few_cells^")
    assert (
        float(resources_by_key["parasitaemia"].valueQuantity.value)
        == float(observations["parasitaemia"].obx_5.value)
        == 0.004
    )
    assert "0.00%" not in resources_by_key["parasites"].valueString


def test_white_count_of_unknown_unit_gives_no_absolute_count(conclusion):
    assert "absolute-neutrophil" in parse_bundle(fhir.encode_message(build_message(conclusion)))
    message = build_message(conclusion, details=Details(wbc_without_unit=7400))
    assert not [
        key for key in parse_bundle(fhir.encode_message(message)) if key.startswith(("absolute", "white-count"))
    ]
    table_text = tables.build_fragments(replace(conclusion, report=message.report))[tables.DIFFERENTIAL].decode()
    assert {row["absolute"] for row in csv.DictReader(table_text.splitlines())} == {""}


def test_messages_include_red_cell_results_flags_and_comment(conclusion):
    grades = {Finding.SCHISTOCYTE: Grade.MANY}
    rows = [
        FindingRow(name, 30, 1000, Estimate(3, 2, 4.3), *[grades.get(name, Grade.NONE)] * 2)
        for name in GRADABLE_FINDINGS
    ]
    platelets = Platelets(12, Estimate(12, 6, 21), Estimate(50.4, 26, 88), PlateletLevel.LOW, 0, 0)
    red = RedReport(1100, 1000, tuple(rows), platelets, Parasites(1100, 0, 11, 0, Estimate(1, 0.5, 1.8)), 0, 0, ())
    flags = [Flag(FlagLevel.ALERT, "Schistocytes: 3%", "schistocytes")]
    message = build_message(conclusion, red=red, flags=flags, comment="Phoned.\nRepeat tomorrow.")
    resources_by_key = parse_bundle(fhir.encode_message(message))
    observations = parse_hl7(hl7.encode_message(message))[1]
    assert resources_by_key.keys() - observations.keys() == {"DiagnosticReport", "Specimen", "Patient"}
    assert observations["grade-schistocyte"].obx_3.ce_1.value == "800-3"
    assert observations["grade-schistocyte"].obx_5.value.startswith("many^")
    assert resources_by_key["grade-teardrop"].valueCodeableConcept.coding[0].code == "below_grade"
    assert (observations["platelet-estimate"].obx_5.value, observations["platelet-estimate"].obx_8.value) == (
        "50.4",
        "L",
    )
    assert resources_by_key["platelet-estimate"].interpretation[0].coding[0].code == "L"
    assert resources_by_key["parasitaemia"].valueQuantity.value == 1
    assert [line.value for line in observations["comment"].obx_5] == ["Phoned.", "Repeat tomorrow."]
    assert resources_by_key["DiagnosticReport"].conclusion.startswith("Schistocytes: 3%\nPhoned.")
    too_few = parse_bundle(fhir.encode_message(build_message(conclusion, red=replace(red, cells_needed=500))))
    assert too_few["grade-teardrop"].valueCodeableConcept.coding[0].code == "too_few_cells"


def unescape_hl7(text):
    plain = {"E": "\\", "F": "|", "S": "^", "T": "&", "R": "~"}
    return re.sub(
        r"\\(\w+)\\",
        lambda resources_by_key: plain.get(resources_by_key[1]) or bytes.fromhex(resources_by_key[1][1:]).decode(),
        text,
    )


@given(st.text('a|^~\\&"\r\n\x0b\x1cé', min_size=1, max_size=8).map(str.strip).filter(bool))
@example('""')
@example("x\rPID|1||another")
def test_user_text_is_escaped(conclusion, text):
    message = build_message(conclusion, details=Details(text, "N", text), comment=text)
    segments = [line.split("|") for line in hl7.encode_message(message).decode().splitlines()]
    assert [fields[0] for fields in segments[:3]] == ["MSH", "PID", "OBR"]
    assert {fields[0] for fields in segments[3:]} == {"NTE", "OBX", "SPM"}
    assert (
        unescape_hl7(segments[1][3].split("^")[0])
        == unescape_hl7(segments[2][2])
        == unescape_hl7(segments[2][3])
        == text
    )
    assert segments[2][2] != '""'
    assert [unescape_hl7(line) for line in segments[-2][5].split("~")] == text.splitlines()
    assert parse_bundle(fhir.encode_message(message))["comment"].valueString == re.sub("[\x0b\x1c]", " ", text)


def test_loinc_codes_are_unique_and_have_valid_check_digits():
    loinc_codes = [results.PANEL_LOINC, results.PLATELET_ESTIMATE_LOINC]
    loinc_codes += [code for row in FINDINGS.values() for code in astuple(row.loinc) if code]
    assert len(set(loinc_codes)) == len(loinc_codes)
    for code in loinc_codes:
        digits = [int(digit) for digit in reversed(code.replace("-", ""))]
        assert sum(sum(divmod(digit * (1 + index % 2), 10)) for index, digit in enumerate(digits)) % 10 == 0, code
