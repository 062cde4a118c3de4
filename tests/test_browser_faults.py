"""Regression tests in Chromium for ways in which the review screen could mislead or lose work."""

import shutil
from contextlib import contextmanager

import pytest
from app_fixtures import click, intercept_requests, locate_count, locate_tile, press, wait_until_saved
from conftest import run_cli, start_cli
from playwright.sync_api import expect

from bloodfilm.annotation.review_queue import load_questions
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import editing
from bloodfilm.store.store import Store

pytest_plugins = ["app_fixtures"]


def create_possible_blast(bench):
    """Retype one of Ann's blasts as unidentified, which leaves it a possible blast, and return it."""
    cell = bench.list_cells("ann", "blast")[0]
    editing.correct_cells(bench.store, bench.get_id("ann"), {cell.cell_id: {"cell_type": "unidentified"}})
    return cell


def test_keys_do_not_edit_undisplayed_specimen(bench, tab):
    bench.show(tab, "ann")
    held_routes = []
    intercept_requests(
        tab, lambda url: "worklist" in url or bench.get_id("bob") in url, lambda route: held_routes.append(route)
    )
    with tab.expect_request("**/api/*worklist*"):
        press(tab, "]")
    press(tab, "e")  # while the next specimen is looked up
    with tab.expect_request("**/api/get_film*" + bench.get_id("bob") + "*"):
        held_routes.pop().continue_()
    press(tab, "e")  # while it loads
    expect(tab.locator(".tile")).to_have_count(0)
    held_routes.pop().continue_()
    tab.unroute_all()
    expect(tab.locator(".identity h1")).to_have_text("Bob Sample")
    tab.reload()
    expect(tab.locator(".identity h1")).to_have_text("Bob Sample")
    expect(tab.locator(".tile.cursor")).to_be_visible()
    press(tab, "a", "[")
    expect(tab.locator(".identity h1")).to_have_text("Ann Example")
    press(tab, "z")
    expect(tab.locator("#toast")).to_contain_text("nothing to undo")
    wait_until_saved(tab)
    assert not bench.store.edits.list_corrections(bench.get_id("ann"))
    assert [entry.changes for entry in bench.store.edits.list_corrections(bench.get_id("bob"))] == [
        {"cell_type": "basophil"}
    ]


@contextmanager
def run_server(out):
    with start_cli("review", out, "--no-browser") as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def test_offline_edits_show_as_unsaved_and_are_delivered(two_patients, data_directory, tab, tmp_path):
    out = shutil.copytree(two_patients, tmp_path / "out")
    with run_server(out) as first_address:
        tab.goto(first_address)
        tab.get_by_role("link", name="Bob Sample").click()
        expect(tab.locator(".tile.cursor")).to_be_visible()
    press(tab, "e", "e")
    expect(tab.locator("#trouble")).to_contain_text("2 changes not saved")
    expect(tab.locator(".tile.unsaved")).to_have_count(2)
    expect(tab.locator(".tile.reviewed")).to_have_count(0)
    with run_server(out):  # the open page finds it again
        expect(tab.locator(".tile.reviewed")).to_have_count(2)
        expect(tab.locator("#trouble")).to_be_empty()
    press(tab, "Home", "a")
    expect(tab.locator("#saved")).to_have_text("1 not saved")
    tab.close()
    with run_server(out) as address, tab.context.new_page() as later:  # and so does a new one
        assert address != first_address
        with later.expect_response("**/api/correct*"):
            later.goto(address)
    with Store(out) as store:
        types = conclude(store, store.specimens.find_by_name("bob").id).cells["cell_type"].tolist()
        assert len(store.edits.list_corrections(store.specimens.find_by_name("bob").id)) == 3
        assert "basophil" in types


def test_rejected_edit_is_reverted_and_reported(bench, tab):
    bench.show(tab, "bob")
    intercept_requests(
        tab, "**/api/correct*", lambda route: route.fulfill(status=409, json={"error": "that cell is gone"})
    )
    press(tab, "e")
    expect(tab.locator("#trouble")).to_contain_text("Not saved for Bob Sample: Eosinophil (1 cell). That cell is gone")
    expect(locate_count(tab, "eosinophil")).to_have_text("0")


def test_setting_subtype_keeps_types_and_blast_flag(bench, tab):
    create_possible_blast(bench)
    before = {cell.cell_id: (cell.cell_type, cell.possible_blast) for cell in bench.list_cells("ann")}
    tab.set_viewport_size({"width": 1366, "height": 1100})
    bench.show(tab, "ann")
    neutrophils = bench.list_cells("ann", "neutrophil")
    for cell in [*bench.list_cells("ann", "blast"), *bench.list_cells("ann", "lymphocyte"), *neutrophils]:
        locate_tile(tab, cell).click(modifiers=["Control"])
    expect(tab.locator("#attributes")).not_to_contain_class("waiting")
    tab.locator("select[name=subtype]").select_option("band")
    expect(tab.locator("#toast")).to_contain_text("left unchanged")
    wait_until_saved(tab)
    assert {cell.cell_id: (cell.cell_type, cell.possible_blast) for cell in bench.list_cells("ann")} == before
    assert [cell.subtype for cell in bench.list_cells("ann", "neutrophil")] == ["band"] * len(neutrophils)
    expect(tab.locator("#flags .blast")).to_be_visible()


def test_suggestion_follows_corrected_attributes(bench, tab):
    bench.show(tab, "ann")
    locate_tile(tab, bench.list_cells("ann", "neutrophil")[0]).click()
    for name, value in {"granularity": "yes", "granule_type": "round", "granule_colour": "red"}.items():
        expect(tab.locator("#attributes")).not_to_contain_class("waiting")
        tab.locator(f"select[name={name}]").select_option(value)
    expect(tab.locator("#reasoning strong")).to_contain_text("they fit eosinophil better than neutrophil")


def test_bulk_edit_of_similar_cells_skips_possible_blasts(bench, tab):
    suspect = create_possible_blast(bench)
    bench.show(tab, "ann")
    press(tab, "End", "v")
    expect(tab.locator(".heading").last).to_contain_text("with 1 possible blast")
    expect(locate_tile(tab, suspect).locator(".badge")).to_have_text("Possible blast")
    expect(tab.locator(".tile.critical")).to_have_count(3)
    press(tab, "Control+a", "l")
    expect(locate_count(tab, "lymphocyte")).to_have_text("5")
    wait_until_saved(tab)
    assert sum(cell.possible_blast for cell in bench.list_cells("ann")) == 3


def test_mouse_selects_several_cells_without_moving_type_buttons(bench, tab):
    bench.show(tab, "ann")
    read_boxes = (
        "[...document.querySelectorAll('#types button')].map((button) => button.getBoundingClientRect().toJSON())"
    )
    before = tab.evaluate(read_boxes)
    boxes = [locate_tile(tab, cell).bounding_box() for cell in bench.list_cells("ann", "blast")]
    tab.mouse.move(min(box["x"] for box in boxes) + 30, boxes[0]["y"] + 30)
    tab.mouse.down()
    tab.mouse.move(max(box["x"] for box in boxes) + 30, boxes[0]["y"] + 60, steps=3)
    tab.mouse.up()
    expect(tab.locator(".tile.picked")).to_have_count(3)
    tab.locator(".tile.picked .tick").last.click()
    expect(tab.locator(".tile.picked")).to_have_count(2)
    assert tab.evaluate(read_boxes) == before
    expect(tab.locator(".left-to-do")).not_to_contain_text("0 of")
    tab.locator("#types [data-type=eosinophil]").click()
    expect(locate_count(tab, "eosinophil")).to_have_text("2")
    wait_until_saved(tab)
    assert tab.evaluate(read_boxes) == before


def test_custom_class_undo_rename_and_remove(bench, tab):
    def add_class(name):
        click(tab, "Add a class…")
        tab.keyboard.type(f"{name}\n")
        expect(tab.locator("#types")).to_contain_text(name)
        expect(tab.locator("dialog")).to_have_count(0)

    bench.show(tab, "bob")
    add_class("Typo")
    tab.locator("#toast button").click()
    expect(tab.locator("#types")).not_to_contain_text("Typo")
    add_class("Hairy")
    press(tab, "1")
    expect(locate_count(tab, "hairy")).to_have_text("1")
    tab.evaluate("location.hash = '#/lab/classes'")
    click(tab, "Rename")
    tab.get_by_label("Name", exact=True).fill("Villous")
    press(tab, "Enter")
    expect(tab.locator("table")).to_contain_text("Villous")
    (cell,) = bench.list_cells("bob", "villous")
    click(tab, "Remove")
    expect(tab.locator("#toast")).to_contain_text("another type to its 1 cell")
    editing.correct_cells(bench.store, bench.get_id("bob"), {cell.cell_id: {"cell_type": "lymphocyte"}})
    click(tab, "Remove")
    expect(tab.locator("table")).to_have_count(0)


def test_field_pans_on_drag_and_reports_missing_original(bench, tab):
    with bench.store.database.transaction(write=True) as db:  # as if the detector had missed it
        missed = bench.list_cells("bob", "lymphocyte")[0]
        db.execute("DELETE FROM cells WHERE cell_id = ?", (missed.cell_id,))
    bench.show(tab, "bob", "fields")
    viewer = tab.locator(".viewer")
    expect(viewer.locator("image")).to_have_count(2)  # the overview, and the original over it
    expect(tab.locator("#field-notes")).not_to_contain_text("original")
    shutil.rmtree(bench.workspace.directory / "photos")
    tab.reload()
    expect(tab.locator("#field-notes")).to_contain_text("The original photo is not at hand")
    click(tab, "Add a missed cell")
    before = viewer.get_attribute("viewBox")
    viewer.drag_to(viewer, source_position={"x": 600, "y": 300}, target_position={"x": 640, "y": 290})
    expect(viewer).not_to_have_attribute("viewBox", before)
    assert len(bench.list_cells("bob")) == 4
    centre = [missed.x + missed.width / 2, missed.y + missed.height / 2]
    on_screen = "(svg, [x, y]) => new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()).toJSON()"
    point = viewer.evaluate(on_screen, centre)
    tab.mouse.click(point["x"], point["y"])
    expect(tab.locator("#why")).to_contain_text("Added by the reviewer")
    press(tab, "l")
    expect(locate_count(tab, "lymphocyte")).to_have_text("1")


@pytest.mark.parametrize("size", [(1366, 680), (375, 667)])
def test_patient_and_flags_are_visible_on_small_screens(bench, tab, size):
    tab.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    tab.goto(bench.url)
    expect(tab.locator("tr.urgent .flag.blast")).to_be_in_viewport(ratio=0.99)
    tab.get_by_role("link", name="Ann Example").click()
    expect(tab.locator(".tile.cursor")).to_be_in_viewport()
    for key in ("End", ".", ",", ","):
        press(tab, key)
        for part in (".identity h1", "#flags .blast"):
            expect(tab.locator(part)).to_be_in_viewport(ratio=0.99)
        assert tab.evaluate("document.documentElement.scrollWidth") <= size[0]
    tab.goto((bench.workspace.directory / "report.html").as_uri())
    expect(tab.locator(".flagged .urgent", has_text="Blasts suspected")).to_be_in_viewport(ratio=0.99)


def test_annotation_queue_shows_questions_and_completion(serve_app, classes, tab, tmp_path):
    run_cli("annotate", classes / "monocyte", "-o", tmp_path / "dataset", "--queue", 2)
    app = serve_app(tmp_path / "dataset" / "review")
    questions = load_questions(app.store, app.get_id("Queue"))
    tab.goto(app.url)
    for remaining in ("2 cells left", "1 cell left"):
        expect(tab.locator("#question")).to_contain_text(remaining)
        columns = questions[tab.locator(".tile.cursor").get_attribute("id")]
        for column in columns:
            words = "its type" if column == "cell_type" else column.replace("_", " ")
            expect(tab.locator("#question")).to_contain_text(words)
        expect(tab.locator("#sentence")).not_to_be_empty()
        expect(tab.locator("#attributes")).not_to_contain_class("waiting")
        if "cell_type" in columns:
            press(tab, "m")
        if set(columns) - {"cell_type"}:
            press(tab, "c")
    expect(tab.locator("#question")).to_contain_text("The queue is done")


def test_key_is_ignored_just_after_cursor_cell_changes(bench, tab):
    bench.show(tab, "bob")
    first = tab.locator(".tile.cursor").get_attribute("id")
    other_cell = next(cell for cell in bench.list_cells("bob") if cell.cell_id != first)
    press_on_cursor_change = """(id) => new MutationObserver((_, observer) => {
      if (document.querySelector(".tile.cursor")?.id !== id) return;
      observer.disconnect();
      document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key: "n", bubbles: true }));
    }).observe(document.body, { subtree: true, attributes: true })"""
    tab.evaluate(press_on_cursor_change, other_cell.cell_id)
    editing.correct_cells(bench.store, bench.get_id("bob"), {other_cell.cell_id: {"cell_type": "blast"}})
    expect(tab.locator("#toast")).to_contain_text("Nothing was changed")
    expect(locate_count(tab, "blast")).to_have_text("1")
