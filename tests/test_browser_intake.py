"""Creating specimens, uploading their files, and loading details sheets, in Chromium."""

import re
from dataclasses import replace

import pytest
from app_fixtures import click, intercept_requests
from conftest import draw_crop, save_image
from drops import drop_files
from playwright.sync_api import expect

from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.services.review import editing, signing
from bloodfilm.services.specimens import arranging

pytest_plugins = ["app_fixtures"]


def write_photos(directory, count, seed=0):
    crops = [draw_crop("neutrophil", seed + index) for index in range(count)]
    return [save_image(crop.pixels, directory / f"{index}.jpg", quality=92) for index, crop in enumerate(crops, 1)]


def choose_directory(page, directory):
    page.locator("[data-picks=folder]").set_input_files(directory)


def load_details(app):
    return {specimen.name: app.store.edits.get_details(specimen.id) for specimen in app.store.specimens.list_all()}


def expect_field_count(page, count):
    expect(page.get_by_role("link", name="Fields")).to_have_text(f"Fields{count}")


@pytest.fixture
def app(serve_app, tab, tmp_path):
    """An empty workspace, with the new specimen dialog open."""
    app = serve_app(tmp_path / "out")
    tab.goto(app.url)
    click(tab, "Add the first specimen")
    return app


def test_subdirectory_of_retakes_joins_the_typed_patient(app, tab, tmp_path):
    write_photos(tmp_path / "film", 2)
    write_photos(tmp_path / "film" / "retakes", 1, seed=10)
    tab.get_by_label("Patient name").fill("Bob Stone")
    choose_directory(tab, tmp_path / "film")
    click(tab, "Start")
    expect_field_count(tab, 3)
    assert load_details(app) == {"film": Details(patient_name="Bob Stone")}


def test_directories_of_one_name_keep_their_parents_and_are_never_pooled_unasked(app, tab, tmp_path):
    write_photos(tmp_path / "Smith" / "100x", 1)
    write_photos(tmp_path / "Jones" / "100x", 1, seed=10)
    tab.get_by_label("Patient name").fill("Smith")
    choose_directory(tab, tmp_path / "Smith")
    choose_directory(tab, tmp_path / "Jones")
    expect(tab.get_by_role("radio")).to_have_count(2)
    expect(tab.get_by_role("radio", checked=True)).to_have_count(0)
    click(tab, "Start")
    assert not load_details(app)
    tab.get_by_label("Each folder is a specimen").check()
    click(tab, "Start")
    expect(tab.locator("tbody .cells")).to_have_text(["1", "1"])
    assert load_details(app) == {"Jones/100x": Details(), "Smith/100x": Details()}


def test_each_patient_directory_can_keep_its_subdirectories(app, tab, tmp_path):
    for seed, directory in enumerate(["p1", "p1/retakes", "p2/40x", "p2/100x"]):
        write_photos(tmp_path / "day" / directory, 1, seed)
    choose_directory(tab, tmp_path / "day")
    tab.get_by_label("with its sub-folders: p1, p2").check()
    click(tab, "Start")
    expect(tab.locator("tbody .cells")).to_have_text(["2", "2"])
    assert list(load_details(app)) == ["p1", "p2"]


def test_second_drop_adds_to_the_first(app, tab, tmp_path):
    first = write_photos(tmp_path / "first", 8)
    drop_files(tab, ".drop-zone", first)
    drop_files(tab, ".drop-zone", write_photos(tmp_path / "same names", 4, seed=20))
    drop_files(tab, ".drop-zone", first[:2])
    expect(tab.locator(".drop-zone")).to_contain_text("12 files")
    click(tab, "Start")
    expect_field_count(tab, 12)


def test_reload_during_upload_names_the_missing_files(app, tab, tmp_path):
    paths = write_photos(tmp_path / "card", 4)
    intercept_requests(tab, re.compile(r"upload_file.*name=[34]"), lambda route: None)  # these uploads never finish
    tab.on("dialog", lambda dialog: dialog.accept())
    tab.get_by_label("Accession").fill("A-1")
    drop_files(tab, ".drop-zone", paths)
    click(tab, "Start")
    expect(tab.locator("[aria-label=Files]")).to_contain_text("Receiving 2 of 4")
    tab.reload()
    tab.unroute_all()
    expect(tab.locator("#missing-files")).to_contain_text(re.compile(r"2 files have not arrived.*3\.jpg, 4\.jpg"))
    click(tab, "Add them…")
    drop_files(tab, ".drop-zone", paths[2:3])
    click(tab, "Add them")
    expect_field_count(tab, 3)
    expect(tab.locator("#missing-files")).to_contain_text(re.compile(r"1 file has not arrived.*: 4\.jpg"))
    with pytest.raises(BloodfilmError, match=r"4\.jpg|arrive"):
        app.sign("A-1")
    click(tab, "Clear…")
    click(tab, "Go on without them")
    expect(tab.locator("#missing-files")).to_have_count(0)
    app.sign("A-1")


def test_photos_for_a_signed_film_or_another_patient_start_a_new_specimen(bench, tab, tmp_path):
    def start_specimen(accession):
        expect(tab.get_by_label("Patient name")).to_be_empty()
        tab.get_by_label("Accession").fill(accession)
        click(tab, "Start")
        expect(tab.locator(".identity")).to_contain_text(accession)
        expect_field_count(tab, 1)

    paths = write_photos(tmp_path / "next", 3)
    bench.show(tab, "bob")
    drop_files(tab, ".film", paths[:1])
    click(tab, "No, another patient or sample…")
    start_specimen("A-300")

    bench.sign("bob")
    bench.show(tab, "bob")
    drop_files(tab, ".film", paths[1:2])
    expect(tab.locator("dialog")).to_contain_text("Bob Sample is signed")
    start_specimen("A-400")
    assert len(bench.conclude("bob").images) == 2

    signing.open_amendment(bench.store, bench.get_id("bob"), "More fields")
    bench.show(tab, "bob")
    drop_files(tab, ".film", paths[2:])
    click(tab, "Add them")
    expect_field_count(tab, 3)


def test_details_form_asks_for_units_and_names_fields_and_conflicts(bench, tab):
    tab.goto(bench.url)
    click(tab, "New specimen")
    values = {
        "Patient name": "Cat Other",
        "Patient ID": "P2",
        "Accession": "A-300",
        "White count": "800",
        "Haemoglobin": "high",
        "MCV": "88",
        "Platelet count": "45",
        "Requester": "Dr <b>",
        "Ward": "7 East",
        "Clinical details": "Bruising",
    }
    for label, value in values.items():
        tab.get_by_label(label, exact=True).fill(value)
    click(tab, "Start")
    expect(tab.locator("dialog .problem")).to_contain_text(re.compile("^White count"))
    expect(tab.get_by_label("White count", exact=True)).to_be_focused()
    expect(tab.get_by_label("Unit of White count").locator(":checked")).to_have_text("Unit?")
    tab.get_by_label("Unit of White count").select_option("/µL")
    click(tab, "Start")
    expect(tab.locator("dialog .problem")).to_contain_text(re.compile("^Haemoglobin"))
    tab.get_by_label("Haemoglobin", exact=True).fill("9,5")
    tab.get_by_label("Unit of Haemoglobin").select_option("g/dL")
    click(tab, "Start")
    expect(tab.locator("dialog .warning")).to_contain_text("P2")
    assert "A-300" not in load_details(bench)
    tab.get_by_label("Patient ID").fill("P3")
    click(tab, "Start")
    expect(tab.locator(".identity h1")).to_have_text("Cat Other")
    counts = {"wbc": 0.8, "hb": 95, "mcv": 88, "plt": 45}
    request = {"requester": "Dr <b>", "ward": "7 East", "clinical_details": "Bruising"}
    assert load_details(bench)["A-300"] == Details("P3", "Cat Other", "A-300", **counts, **request)


def test_stored_count_without_unit_is_kept_until_a_unit_is_chosen(bench, tab):
    details = replace(load_details(bench)["bob"], wbc=None, wbc_without_unit=7400)
    editing.set_details(bench.store, bench.get_id("bob"), details)
    bench.show(tab, "bob")
    click(tab, "Details")
    expect(tab.locator("dialog")).to_contain_text("stored without a unit")
    tab.get_by_label("Ward").fill("7 East")
    click(tab, "Save")
    expect(tab.locator("dialog")).to_have_count(0)
    assert load_details(bench)["bob"] == replace(details, ward="7 East")
    click(tab, "Details")
    tab.get_by_label("Unit of White count").select_option("/µL")
    click(tab, "Save")
    expect(tab.locator("dialog")).to_have_count(0)
    assert load_details(bench)["bob"] == replace(details, ward="7 East", wbc=7.4, wbc_without_unit=None)


def test_sheet_is_previewed_before_it_is_applied_and_its_summary_stays(bench, tab, tmp_path):
    for name in ("7", "8", "9"):
        arranging.create_specimen(bench.store, name)
    lines = ["Specimen,Patient name,Patient ID,WBC,Analyser", "7,Cat Other,P7,800,X", "8,Not Ann,P1,5000,X"]
    lines += ["bob,Dan Else,P9,6000,X", *(f"other-{index},,Q{index},7000,X" for index in range(14))]
    (tmp_path / "day.csv").write_text("\n".join(lines))
    before = load_details(bench)
    tab.goto(bench.url)
    tab.locator("[data-picks=sheet]").set_input_files(tmp_path / "day.csv")
    rows = tab.locator(".sheet-rows tbody tr")
    expect(rows).to_have_count(17)
    expect(tab.locator("#unread-columns")).to_contain_text("Analyser")
    expect(tab.locator("#films-without-row")).to_contain_text("9, ann")
    click(tab, "Apply")
    tab.get_by_label("The column “WBC” gives no unit").select_option("/µL")
    expect(rows.filter(has_text="Cat Other")).to_contain_text(re.compile("White count 0.8 .*Will be set"))
    expect(rows.filter(has_text="Not Ann")).to_contain_text("Ann Example")
    expect(rows.filter(has_text="Dan Else")).to_contain_text("Refused")
    tab.get_by_label("Film for row 18").focus()
    tab.get_by_label("Film for row 18").select_option(bench.get_id("9"))
    expect(rows.filter(has_text="Q13")).to_contain_text("Will be set")
    assert load_details(bench) == before

    click(tab, "Apply")
    expect(tab.locator("#sheet-summary")).to_contain_text("13")
    after = load_details(bench)
    assert (after["7"].wbc, after["9"].patient_id, after["bob"]) == (0.8, "Q13", before["bob"])
    tab.get_by_role("link", name="Lab settings").click()
    tab.go_back()
    click(tab, "Show the rows")
    expect(rows.filter(has_text="No film")).to_have_count(13)
