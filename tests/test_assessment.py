"""A reviewer's film-level statements: flags, purpose, the checklist, evidence, parasites and platelets."""

import html
import re
from dataclasses import replace

import pytest
from conftest import read_csv
from exchange import (
    copy_two_film_analysis,
    correct_cell,
    export_format,
    get_conclusion,
    list_cells,
    open_amendment,
    sign_specimen,
)

from bloodfilm.app.api.tables import build_object_table
from bloodfilm.domain.assessment import FilmField, FlagDecision
from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import Topic
from bloodfilm.domain.errors import BloodfilmError, SealedSpecimenError, StaleEditError
from bloodfilm.domain.findings import Lineage
from bloodfilm.domain.priority import Priority
from bloodfilm.domain.red_cell_report import Finding
from bloodfilm.red_cells.decisions import find_enclosing_row
from bloodfilm.reporting.report import render_report
from bloodfilm.reporting.results import list_results
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.review import assessment, editing, signing
from bloodfilm.services.review.comparison import list_changes
from bloodfilm.services.specimens import arranging
from bloodfilm.services.staff import consultation
from bloodfilm.store.store import Store


@pytest.fixture
def store(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        for name in ("p1", "p2"):
            conclusion = get_conclusion(store, name)
            editing.mark_viewed(store, conclusion.specimen.id, conclusion.cells["cell_id"])
        yield store


@pytest.fixture
def film_id(store):
    return get_conclusion(store).specimen.id


def list_obstacle_codes(store, name="p1"):
    return [obstacle.code for obstacle in signing.list_obstacles(store, get_conclusion(store, name))]


def render_text(store, name="p1"):
    markup = (
        render_report(get_conclusion(store, name), store.thumbnails).partition("<main>")[2].partition("</section>")[0]
    )
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def get_results(store, name="p1"):
    return {result.code: result for result in list_results(get_conclusion(store, name).report)}


def set_counts(store, film_id, **counts):
    editing.set_details(store, film_id, replace(get_conclusion(store).report.details, **counts))


def list_objects(store, finding):
    objects = get_conclusion(store).objects
    return list(objects.records(objects.has_finding(finding).nonzero()[0]))


def test_signing_requires_patient_accession_or_purpose(store):
    conclusion = get_conclusion(store, "p2")
    specimen_id = conclusion.specimen.id
    with pytest.raises(BloodfilmError, match="research or teaching"):
        signing.sign_specimen(store, specimen_id, "R", conclusion.token)
    for details in (Details(accession="A1"), Details(patient_id="P9")):
        editing.set_details(store, specimen_id, details)
        assert list_obstacle_codes(store, "p2") == []
    editing.set_details(store, specimen_id, Details(birth_date="1990-01-01"))
    assert list_obstacle_codes(store, "p2") == ["no_patient"]
    assessment.set_film_value(store, specimen_id, FilmField.PURPOSE, "teaching")
    signing.sign_specimen(store, specimen_id, "R", get_conclusion(store, "p2").token)
    assert "For teaching" in render_text(store, "p2")
    assert get_results(store, "p2")["purpose"].value.code == "teaching"


def test_urgent_flag_blocks_signing_until_reviewed(store, film_id):
    set_counts(store, film_id, wbc=0.3)
    assert list_obstacle_codes(store) == ["undecided_flags"]
    assessment.review_flag(store, film_id, "severe_neutropenia", FlagDecision.ACCEPTED)
    assert list_obstacle_codes(store) == []
    assert get_conclusion(store).report.priority is Priority.URGENT
    editing.undo_latest(store, film_id)
    assert list_obstacle_codes(store) == ["undecided_flags"]


def test_rejected_flag_is_printed_and_exported_as_rejected(store, film_id):
    set_counts(store, film_id, wbc=0.3)
    assessment.review_flag(store, film_id, "severe_neutropenia", FlagDecision.REJECTED)
    signing.sign_specimen(store, film_id, "R", get_conclusion(store).token)
    report = get_conclusion(store).report
    assert "severe_neutropenia" not in {flag.code for flag in (*report.flags, *report.differential.flags)}
    assert report.priority is not Priority.URGENT
    assert "Rejected by the reviewer: Severe neutropenia" in render_text(store)
    assert {"rejected-flag-severe_neutropenia", "flag-severe_neutropenia"} & get_results(store).keys() == {
        "rejected-flag-severe_neutropenia"
    }
    with pytest.raises(SealedSpecimenError):
        assessment.review_flag(store, film_id, "severe_neutropenia", FlagDecision.ACCEPTED)


def test_rejection_and_completed_search_lapse_when_photos_are_added(store, film_id):
    set_counts(store, film_id, wbc=0.3)
    (review,) = get_conclusion(store).report.flag_reviews
    assessment.review_flag(store, film_id, review.flag.code, FlagDecision.REJECTED, review.basis)
    assessment.set_film_value(store, film_id, FilmField.PARASITE_SEARCH, "complete")
    assert not get_conclusion(store).report.red.parasites.is_search_open
    arranging.merge_specimens(store, film_id, [get_conclusion(store, "p2").specimen.id])
    assert "undecided_flags" in list_obstacle_codes(store)
    assert get_conclusion(store).report.red.parasites.is_search_open
    with pytest.raises(StaleEditError):
        assessment.review_flag(store, film_id, review.flag.code, FlagDecision.REJECTED, review.basis)


def test_rejected_flag_still_needs_a_second_signature(store, film_id):
    set_counts(store, film_id, wbc=0.3)
    consultation.set_second_signature_codes(store, ["severe_neutropenia"])
    assessment.review_flag(store, film_id, "severe_neutropenia", FlagDecision.REJECTED)
    assert len(consultation.list_flags_to_countersign(store, get_conclusion(store))) == 1


def test_blast_flag_cannot_be_rejected_while_blasts_stand(store, film_id):
    correct_cell(store, list_cells(store)[0], cell_type="blast")
    with pytest.raises(BloodfilmError, match="no flag"):
        assessment.review_flag(store, film_id, "blasts", FlagDecision.REJECTED)
    assert "undecided_flags" not in list_obstacle_codes(store)


def test_parasite_suspects_block_signing_and_are_all_listed(store, film_id):
    counting = store.lab.get_counting()
    store.lab.set_counting(replace(counting, film=replace(counting.film, suspect_from=0)))
    assert list_obstacle_codes(store) == ["undecided_parasites"]
    suspect_ids = [row[0] for row in build_object_table(get_conclusion(store), 1).rows if "suspected" in row]
    editing.record_decisions(store, film_id, Topic.PARASITE, dict.fromkeys(suspect_ids, "rejected"))
    assert list_obstacle_codes(store) == []


def test_checklist_separates_graded_absent_and_unassessed_findings(store, film_id):
    before = get_conclusion(store).report.not_assessed
    grades = {"toxic_granulation": "many", "dohle_bodies": "none", "rouleaux": "few", "large_platelets": "moderate"}
    editing.record_decisions(store, film_id, Topic.GRADE, grades)
    after = get_conclusion(store).report.not_assessed
    assert set(before) - set(after) == {"toxic granulation", "Döhle bodies", "rouleaux", "large platelets"}
    text = render_text(store)
    for expected in ("Toxic granulation many", "Not seen: Döhle bodies", "Rouleaux few", "Large platelets moderate"):
        assert expected in text
    results = get_results(store)
    assert [results[f"grade-{name}"].value.code for name in grades] == ["many", "below_grade", "few", "moderate"]
    publish(store)
    rows = {
        row["finding"]: row["grade"] for row in read_csv(store.directory / "findings.csv") if row["specimen"] == "p1"
    }
    assert [rows[name] for name in grades] == ["many", "", "few", "moderate"]
    assert "auer_rods" not in rows


def test_auer_rods_raise_an_alert_at_any_grade(store, film_id):
    editing.record_decisions(store, film_id, Topic.GRADE, {"auer_rods": "few"})
    assert get_conclusion(store).report.priority is not Priority.ROUTINE


def test_lab_findings_reach_exports_and_signed_films_keep_them(store, film_id):
    name = assessment.add_finding(store, " Cabot  <rings> ", Lineage.RED_CELL)
    assessment.set_finding_hidden(store, "rouleaux", True)
    assert "rouleaux" not in get_conclusion(store).report.not_assessed
    editing.record_decisions(store, film_id, Topic.GRADE, {name: "few"})
    assessment.set_finding_hidden(store, name, True)
    assert "Cabot <rings> few" in render_text(store)
    assert "abot" not in render_text(store, "p2")
    sign_specimen(store)
    assessment.set_finding_hidden(store, "rouleaux", False)
    assert "rouleaux" not in get_conclusion(store).report.not_assessed
    assert any("Cabot <rings>" in path.read_text() for path in export_format(store, "hl7").glob("*.hl7"))
    for label in ("", "cabot <RINGS>", "Rouleaux", "x" * 61):
        with pytest.raises(BloodfilmError):
            assessment.add_finding(store, label, Lineage.RED_CELL)
    with pytest.raises(BloodfilmError, match="optional"):
        assessment.set_finding_hidden(store, "schistocyte", True)
    with pytest.raises(BloodfilmError, match="lab_unknown"):
        editing.record_decisions(store, get_conclusion(store, "p2").specimen.id, Topic.GRADE, {"lab_unknown": "few"})


def test_pinned_cells_are_printed_and_exported(store, film_id):
    cell = list_cells(store)[0]
    red_cell = next(record for record in list_objects(store, Finding.NORMAL) if not record.pictured)
    editing.record_decisions(store, film_id, Topic.GRADE, {"dohle_bodies": "few", "howell_jolly_bodies": "few"})
    assessment.set_evidence(store, film_id, "dohle_bodies", [cell.cell_id])
    assessment.set_evidence(store, film_id, "howell_jolly_bodies", [red_cell.object_id])
    first_page = render_report(get_conclusion(store), store.thumbnails).partition("</section>")[0]
    assert {"Döhle bodies", "Howell-Jolly bodies"} <= set(re.findall("<figcaption>(.*?)</figcaption>", first_page))
    publish(store)
    assert {cell.cell_id, red_cell.object_id} <= {row["evidence"] for row in read_csv(store.directory / "findings.csv")}
    with pytest.raises(BloodfilmError, match="not in this specimen"):
        assessment.set_evidence(store, film_id, "dohle_bodies", [list_cells(store, "p2")[0].cell_id])
    correct_cell(store, cell, cell_type="dropped")
    assessment.set_evidence(store, film_id, "howell_jolly_bodies", [red_cell.object_id], is_pinned=False)
    assert not any(entry.evidence for entry in get_conclusion(store).report.checklist)


def test_malaria_report_is_completed_by_the_reviewer(store, film_id):
    conclusion = get_conclusion(store)
    red_cell = list_objects(store, Finding.NORMAL)[0]
    center = (red_cell.x + red_cell.width / 2, red_cell.y + red_cell.height / 2)
    for _ in range(2):
        assessment.mark_point_infected(store, film_id, conclusion.images[0].id, center)
        assessment.mark_white_cell_infected(store, film_id, conclusion.cells["cell_id"][0])
    report = get_conclusion(store).report
    assert (report.red.parasites.confirmed, report.differential.white_cells) == (2, 3)
    assert "parasitaemia at least" in render_text(store)
    assert "parasite species" in report.not_assessed
    assessment.set_film_value(store, film_id, FilmField.PARASITE_SPECIES, "vivax falciparum")
    assessment.set_film_value(store, film_id, FilmField.PARASITE_STAGES, "ring")
    assessment.set_film_value(store, film_id, FilmField.PARASITE_SEARCH, "complete")
    sign_specimen(store)
    text = render_text(store)
    assert "P. falciparum and P. vivax (rings)" in text
    assert "at least" not in text
    assert get_results(store)["parasite-species"].value == "P. falciparum and P. vivax"
    open_amendment(store)
    assessment.set_film_value(store, film_id, FilmField.PARASITAEMIA, "2,5%")
    assert get_results(store)["parasitaemia"].value.value == 2.5
    assert "parasitaemia 2.5% (set by the reviewer" in render_text(store)


def test_undetected_cell_counts_once_as_infected_and_can_be_rejected(store, film_id):
    conclusion = get_conclusion(store)
    image, detections = conclusion.images[0], conclusion.objects.detections
    points = ((x, y) for x in range(50, image.width, 7) for y in range(50, image.height, 7))
    x, y = next(point for point in points if find_enclosing_row(detections, image.key, point * 2) is None)
    for _ in range(2):
        assessment.mark_point_infected(store, film_id, image.id, (x, y))
    parasites = get_conclusion(store).report.red.parasites
    assert (parasites.confirmed, parasites.examined) == (1, conclusion.report.red.parasites.examined + 1)
    (object_id,) = (row[0] for row in build_object_table(get_conclusion(store)).rows if "confirmed" in row)
    editing.record_decisions(store, film_id, Topic.PARASITE, {object_id: "rejected"})
    assert get_conclusion(store).report.red.parasites.confirmed == 0


def test_object_that_was_typed_as_platelet_can_be_confirmed_as_infected(store, film_id):
    object_id = list_objects(store, Finding.PLATELET)[0].object_id
    editing.record_decisions(store, film_id, Topic.PARASITE, {object_id: "confirmed"})
    assert get_conclusion(store).report.red.parasites.confirmed == 1


def test_every_counted_object_is_listed(store):
    conclusion = get_conclusion(store)
    assert len(build_object_table(conclusion, 10_000).rows) == conclusion.objects.counted.sum()
    assert len(build_object_table(conclusion, 2).rows) < conclusion.objects.counted.sum()


def test_platelet_level_and_estimate_can_be_overruled(store, film_id):
    assessment.set_film_value(store, film_id, FilmField.PLATELET_LEVEL, "high")
    assert get_results(store)["platelet-level"].value.code == "high"
    assessment.set_film_value(store, film_id, FilmField.PLATELET_ESTIMATE, "40")
    assert get_results(store)["platelet-estimate"].value.value == 40
    assert "about 40 × 10⁹/L; low (set by the reviewer)" in render_text(store)
    set_counts(store, film_id, plt=45)
    assert "agrees with the analyser's 45" in render_text(store)
    set_counts(store, film_id, plt=300)
    assert "platelets_differ" in {flag.code for flag in get_conclusion(store).report.flags}


def test_clumps_qualify_a_low_analyser_count(store, film_id):
    set_counts(store, film_id, plt=45)
    editing.record_decisions(store, film_id, Topic.GRADE, {"platelet_clump": "many"})
    assert "may be falsely low" in render_text(store)
    assert get_results(store)["platelet-level"].value.code == "clumped"


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (FilmField.PLATELET_ESTIMATE, "150,000"),
        (FilmField.PLATELET_ESTIMATE, "150000"),
        (FilmField.PARASITAEMIA, "nan"),
        (FilmField.PARASITE_SPECIES, "vivax other"),
        (FilmField.PURPOSE, "research teaching"),
    ],
)
def test_invalid_film_value_raises_error(store, film_id, field, text):
    with pytest.raises(BloodfilmError, match=field.replace("_", " ")):
        assessment.set_film_value(store, film_id, field, text)


def test_changes_since_previous_film_cover_only_what_both_assessed(store, film_id):
    set_counts(store, film_id, plt=200, hb=120)
    editing.record_decisions(store, film_id, Topic.GRADE, {"rouleaux": "none"})
    previous = get_conclusion(store).report
    assert list_changes(previous, previous) == []
    correct_cell(store, list_cells(store)[0], cell_type="blast")
    set_counts(store, film_id, plt=40, hb=118)
    editing.record_decisions(store, film_id, Topic.GRADE, {"rouleaux": "many", "agglutination": "few"})
    current = get_conclusion(store).report
    assert list_changes(previous, current) == ["Blast: new, 25.0%", "Rouleaux none → many", "Platelets 200 → 40"]
    for white_cells, cells_to_check, expected in ((4, 0, False), (100, 1, False), (100, 0, True)):
        count = replace(previous.differential, white_cells=white_cells, cells_to_check=cells_to_check)
        assert ("Blast: no longer seen" in list_changes(current, replace(previous, differential=count))) == expected


def test_haemoglobin_gives_the_platelet_estimate_without_a_red_count(store, film_id, monkeypatch):
    counting = store.lab.get_counting()
    counting = replace(counting, film=replace(counting.film, fewest_red_cells=1))
    monkeypatch.setattr(store.lab, "get_counting", lambda: counting)
    set_counts(store, film_id, rbc=None, hb=66, mcv=100)
    platelets = get_conclusion(store).report.red.platelets
    assert platelets.estimate.value == pytest.approx(2 * platelets.per_1000_red.value)
