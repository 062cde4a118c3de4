"""bloodfilm validate."""

import html
import re
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from conftest import read_csv, run_cli
from exchange import copy_two_film_analysis, correct_cell, list_cells, sign_specimen

from bloodfilm.domain.details import Details
from bloodfilm.domain.specimen import Status
from bloodfilm.evaluation import training_images
from bloodfilm.io.images.photo import from_jpeg
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store
from bloodfilm.validation import comparison, page
from bloodfilm.validation.api import validate
from bloodfilm.validation.comparison import ReviewStage, Shortfall, ValidationFilm
from bloodfilm.validation.manual_counts import ManualCount
from bloodfilm.validation.result import Validation
from bloodfilm.white_cells.conclusion import CountingConfig, compute_manual_differential

SHEET = """Sample ID,Neut %,Lymph %,Mono %,Blasts %,Cells counted,Tech
AC77120,50,25,5,20,200,AB
<b>p2</b>,50,25,25,0,200,AB
p9,60,30,10,0,100,AB
"""


def build_counts(name, blasts, neutrophils, basophils=1):
    counts = {"blast": blasts, "neutrophil": neutrophils, "basophil": basophils}
    counts["lymphocyte"] = 200 - sum(counts.values())
    return counts, compute_manual_differential(name, counts, Details(), CountingConfig())


def build_film(name, manual, measured):
    counts, manual_differential = build_counts(name, *manual)
    sheet = ManualCount(name, 2, 200, False, {kind: number / 2 for kind, number in counts.items()})
    return ValidationFilm(
        name,
        name,
        Status.SIGNED,
        sheet,
        manual_differential,
        {ReviewStage.BEFORE: build_counts(name, *measured)[1], ReviewStage.AFTER: manual_differential},
    )


@pytest.fixture(scope="module")
def films():
    """Before review, neutrophils come out at half; one film's blasts are missed, and two get a false alert."""
    manual = [30, 30, 30, 30, *[0] * 12]
    measured = [0, 30, 30, 30, 1, 1, *[0] * 10]
    return [build_film(f"f{index}", (manual[index], 10 * index), (measured[index], 5 * index)) for index in range(16)]


def test_a_bias_shows_before_review_and_not_after(films):
    before, after = ({row.cell_type: row for row in comparison.compare_types(films, stage)} for stage in ReviewStage)
    assert (before["neutrophil"].regression.slope.value, after["neutrophil"].regression.slope.value) == (0.5, 1)
    assert before["neutrophil"].differences.bias.value == pytest.approx(-np.mean(range(16)) * 2.5)
    assert (before["neutrophil"].agreement.count, after["neutrophil"].agreement.count) == (3, 16)
    assert (before["basophil"].shortfall, before["basophil"].regression) == (Shortfall.BARELY_VARIES, None)


def test_custom_class_without_line_counts_as_zero(films):
    with_class = compute_manual_differential("f0", {"neutrophil": 90, "plasma": 10}, Details(), CountingConfig())
    custom_films = [replace(film, manual=replace(film.manual, shares={"plasma": 10})) for film in films]
    custom_films[0] = replace(custom_films[0], counts={ReviewStage.BEFORE: with_class})
    (compared,) = comparison.compare_types(custom_films, ReviewStage.BEFORE)
    assert [pair.measured for pair in compared.pairs] == [10, *[0] * 15]


def test_the_alert_is_scored_and_its_misses_come_first(films):
    flags = comparison.compare_flags(films, ReviewStage.BEFORE, CountingConfig().active_rules)
    alert = flags[0]
    assert (alert.sensitivity.count, alert.sensitivity.total, alert.specificity.count) == (3, 4, 10)
    assert "neutrophil_low" in {flag.code for flag in flags}
    types = [
        row
        for row in comparison.compare_types(films, ReviewStage.BEFORE)
        if row.cell_type in ("neutrophil", "basophil")
    ]
    validation = Validation(films, [ReviewStage.BEFORE], types, flags, [], [])
    assert (validation.discordances[0].film.name, validation.discordances[0].text) == ("f0", "Blast alert: missed")
    text = page.render_validation_page(validation, {}, str)
    assert all(phrase in text for phrase in ("75% (3 of 4)", "0.50", "barely varies", "data:image/png"))


def test_training_film_is_reported(tmp_path_factory, tmp_path):
    (sheet := tmp_path / "manual.csv").write_text("specimen,Neut %\np1,50\np2,50\n")
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        identity = store.specimens.find_by_name("p2").model
        crop = from_jpeg(store.thumbnails.load_crop(list_cells(store, "p2")[0].cell_id).jpeg)
        model = training_images.add_training_images(
            store.models.load(identity), [training_images.compute_image_hash(crop)]
        )
        store.models.loaded[identity] = model
        assert validate(store, sheet, tmp_path / "validation").notes.count(
            "The model has learnt from these films, so the figures flatter it: p2."
        )


def test_the_command(tmp_path_factory, tmp_path):
    out = copy_two_film_analysis(tmp_path_factory)
    with Store(out) as store:
        arranging.rename_specimen(store, store.specimens.find_by_name("p2").id, "<b>p2</b>")
        correct_cell(store, list_cells(store)[0], cell_type="blast")
        sign_specimen(store)
        publish(store)
    (sheet := tmp_path / "manual.csv").write_text(SHEET)
    directory = tmp_path / "my validation"
    output = run_cli("validate", out, "--manual", sheet, "-o", directory)
    assert all(
        phrase in output for phrase in ("p9 (row 4)", "Tech", "Too few films", "1 of the 2 films are not signed")
    )
    alerts = {
        row["stage"]: row["true_positives"] for row in read_csv(directory / "flags.csv") if row["flag"] == "blast_alert"
    }
    assert alerts == {"before review": "0", "after review": "1"}
    assert {(row["slope"], row["note"]) for row in read_csv(directory / "types.csv")} == {("", "too few films")}
    assert read_csv(directory / "unmatched.csv") == [{"row": "4", "specimen": "p9"}]
    text = (directory / "validation.html").read_text(encoding="utf-8")
    links = re.findall(r'href="(.*?)"', text)
    assert links and all((directory / unquote(html.unescape(link))).is_file() for link in links)
    assert "<b>p2" not in text
    (directory / "types.csv").write_text("mine")
    assert "changed since" in run_cli("validate", out, "--manual", sheet, "-o", directory, code=2)
    sheet.write_text("specimen,Neut %\nq,50\n")
    assert "no row" in run_cli("validate", out, "--manual", sheet, "-o", tmp_path / "other", code=2)
