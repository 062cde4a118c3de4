"""The HTML report and the index."""

import html
import re
from dataclasses import replace

import pytest
from exchange import copy_two_film_analysis, correct_cell, get_conclusion, list_cells, open_amendment, sign_specimen

from bloodfilm.domain.counts import Flag, FlagLevel
from bloodfilm.domain.details import Details
from bloodfilm.domain.red_cell_report import Estimate, Finding, FindingRow, Grade, Parasites
from bloodfilm.reporting.report import render_index, render_report
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.store.store import Store


@pytest.fixture
def store(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        yield store


def extract_first_sheet(page):
    """Return the text of the sheet that is signed, without the appendix."""
    markup = page.partition("<main>")[2].partition("</section>")[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def render_first_sheet(store, **fields):
    conclusion = get_conclusion(store)
    return extract_first_sheet(
        render_report(replace(conclusion, report=replace(conclusion.report, **fields)), store.thumbnails)
    )


def test_report_shows_amendment_reason(store):
    sign_specimen(store)
    assert "Reason" not in render_first_sheet(store)
    open_amendment(store, "Blast <missed>")
    correct_cell(store, list_cells(store)[0], cell_type="blast")
    assert "Amendment in progress. Reason: Blast <missed>" in render_first_sheet(store)
    sign_specimen(store)
    publish(store)
    path = store.directory / "specimens" / f"{get_conclusion(store).specimen.id}.html"
    assert "Amended report. Reason: Blast <missed>" in extract_first_sheet(path.read_text(encoding="utf-8"))


@pytest.mark.usefixtures("absolute_counts_from_few_cells")
def test_report_shows_request_details_and_blood_counts(store):
    details = Details(hb=81, mcv=72.5, plt=0, clinical_details="Fever <3 days", requester="Dr Ito", ward="7B")
    text = render_first_sheet(store, details=replace(details, wbc_without_unit=7400))
    assert "Requester Dr Ito Ward 7B Clinical details Fever <3 days" in text
    assert "WBC 7400 (unit not known) · Hb 81 g/L · MCV 72.5 fL · Platelets 0 × 10⁹/L" in text
    assert "95% limits × 10⁹/L" in render_first_sheet(store)
    assert "95% limits × 10⁹/L" not in text


@pytest.mark.parametrize(
    ("is_corrected", "expected"), [(None, "which may include"), (True, "without"), (False, "without")]
)
def test_report_claims_a_corrected_white_count_only_if_known(store, is_corrected, expected):
    correct_cell(store, list_cells(store)[0], cell_type="erythroblast")
    text = render_first_sheet(store, details=Details(wbc=7.4, wbc_corrected=is_corrected))
    assert f"10⁹/L, {expected} erythroblasts" in text


def test_report_states_confirmed_parasites_and_overruled_grades(store):
    assert "No cell typed or confirmed by a person" in render_first_sheet(store)
    rows = (
        FindingRow(Finding.SCHISTOCYTE, 30, 1000, Estimate(3, 2, 4.3), Grade.NONE, Grade.MANY, overruled=True),
        FindingRow(Finding.SICKLE_CELL, 1, 5000, Estimate(0.02, 0, 0.1), Grade.FEW, Grade.NONE, overruled=True),
    )
    parasites = Parasites(5000, 0, 27, 1, Estimate(0.54, 0.36, 0.78))
    text = render_first_sheet(store, red=replace(get_conclusion(store).report.red, findings=rows, parasites=parasites))
    assert "By a person: 27 parasites confirmed; 1 suspected parasite rejected; 2 grades set." in text
    assert "Schistocyte none 3.0% set by the reviewer; the count gave many" in text
    assert "Sickle cell few <0.1% set by the reviewer; the count gave no grade" in text


def test_report_says_when_platelets_are_too_few_to_grade(store):
    row = FindingRow(Finding.GIANT_PLATELET, 12, 15, Estimate(80, 52, 96), Grade.NONE, Grade.NONE)
    text = render_first_sheet(store, red=replace(get_conclusion(store).report.red, findings=(row,), cells_needed=0))
    assert "Giant platelet: 12 of 15, too few to grade" in text


def test_index_shows_every_flag_in_full(store):
    flags = [
        Flag(FlagLevel.ALERT, "Urgent: schistocytes 3%"),
        *(Flag(FlagLevel.NOTE, f"Note {index}") for index in range(3)),
    ]
    summary = get_conclusion(store).summary
    text = extract_first_sheet(render_index([replace(summary, report=replace(summary.report, flags=flags))]))
    assert " ".join(flag.text for flag in flags) in text
