"""A key or a click edits once, and only what is displayed. Runs in Chromium."""

import shutil
from collections import Counter

import pytest
from app_fixtures import (
    CHROMIUM,
    block_requests,
    click,
    get_cursor_id,
    intercept_requests,
    locate_count,
    locate_tile,
    open_monitored_page,
    open_window,
    press,
    wait_for_inspector,
    wait_until_saved,
)
from conftest import run_cli, save_image
from playwright.sync_api import expect

from bloodfilm import synthetic
from bloodfilm.domain import findings
from bloodfilm.domain.edits import MAX_CHOSEN_CELLS
from bloodfilm.services.review import editing, signing
from bloodfilm.synthetic.red_cells import RedCellForm

pytest_plugins = ["app_fixtures"]
# Records the id of every tile that is at least partly inside the gallery's viewport in some animation frame.
RECORD_VISIBLE_TILES = """window.visibleIds = new Set();
window.scrollOffsets = new Set();
(function record() {
  const gallery = document.querySelector(".gallery");
  const view = gallery?.getBoundingClientRect();
  if (gallery) scrollOffsets.add(gallery.scrollTop);
  for (const tile of document.querySelectorAll(".tile")) {
    const { top, bottom } = tile.getBoundingClientRect();
    if (bottom > view.top && top < view.bottom) visibleIds.add(tile.id);
  }
  requestAnimationFrame(record);
})()"""


@pytest.fixture(scope="module")
def large_output(tmp_path_factory):
    """An analysis of one film, `large`, with more white cells than fit on a screen, and with red-cell findings."""
    directory = tmp_path_factory.mktemp("large")
    spread = synthetic.CellDistribution(forms={RedCellForm.TEARDROP: 0.1, RedCellForm.INFECTED: 0.02})
    types = ["neutrophil", "neutrophil", "lymphocyte", "monocyte"] * 12
    save_image(
        synthetic.generate_film((260, 200), 0.16, types, seed=5, spread=spread).pixels,
        directory / "large" / "1.jpg",
        quality=92,
    )
    run_cli("analyze", directory / "large", "-o", directory / "out")
    return directory / "out"


@pytest.fixture
def large_app(serve_app, large_output, tmp_path):
    return serve_app(shutil.copytree(large_output, tmp_path / "out"))


def list_changes(app, name):
    return [correction.changes for correction in app.store.edits.list_corrections(app.get_id(name))]


def list_seen_ids(app, page, name):
    """Leave the film, which sends the page's pending ids, and return the ids that the store has as seen."""
    press(page, "q")
    page.wait_for_function("() => !Object.keys(localStorage).some((key) => key.includes(' edit '))")
    return {cell.cell_id for cell in app.list_cells(name)} - set(
        signing.list_unviewed_cells(app.store, app.conclude(name))
    )


def test_typing_does_not_scroll_or_mark_undisplayed_cells_as_seen(large_app, tab):
    tab.add_init_script(RECORD_VISIBLE_TILES)
    large_app.show(tab, "large")
    expect(tab.locator(".left-to-do")).not_to_contain_text("0 of")
    press(tab, "k", "p", "s", "x")  # each moves its cell to a group at the end
    wait_until_saved(tab)
    assert len(list_changes(large_app, "large")) == 4
    assert tab.evaluate("[...scrollOffsets]") == [0]
    seen_ids = list_seen_ids(large_app, tab, "large")
    assert seen_ids
    assert seen_ids <= set(tab.evaluate("[...visibleIds]"))
    assert len(seen_ids) < len(large_app.list_cells("large"))


def test_bulk_edit_does_not_mark_undisplayed_cells_as_seen(large_app, tab):
    tab.add_init_script(RECORD_VISIBLE_TILES)
    large_app.show(tab, "large")
    press(tab, "v")
    expect(tab.locator(".heading")).to_contain_text(["Most similar"])
    press(tab, "Control+a", "l")
    wait_until_saved(tab)
    assert len(list_changes(large_app, "large")) > 40
    assert list_seen_ids(large_app, tab, "large") <= set(tab.evaluate("[...visibleIds]"))


def test_cell_whose_image_fails_to_load_is_not_seen(bench, tab):
    blocked_id = bench.list_cells("bob", "neutrophil")[0].cell_id
    block_requests(tab, f"**/get_crop?cell_id={blocked_id}")
    tab.set_viewport_size({"width": 1366, "height": 1100})
    bench.show(tab, "bob")
    expect(tab.locator(".left-to-do")).to_contain_text("4 of 5 cells seen")
    assert blocked_id not in list_seen_ids(bench, tab, "bob")


def test_keys_make_no_edit_out_of_view_or_past_the_report_cell_limit(large_app, tab):
    large_app.show(tab, "large")
    tab.locator(".gallery").evaluate("(gallery) => (gallery.scrollTop = gallery.scrollHeight)")
    press(tab, "e")
    expect(tab.locator("#toast")).to_contain_text("Nothing was changed")
    expect(tab.locator(".tile.cursor")).to_be_in_viewport()
    press(tab, *["h", "ArrowRight"] * (MAX_CHOSEN_CELLS + 1))
    expect(tab.locator("#toast")).to_contain_text(f"room for {MAX_CHOSEN_CELLS} cells")
    wait_until_saved(tab)
    assert len(large_app.conclude("large").report.chosen) == MAX_CHOSEN_CELLS
    assert not list_changes(large_app, "large")


def test_double_click_held_key_and_enter_after_a_click_act_once(bench, tab):
    def hold_key(key):
        for _ in range(3):
            tab.keyboard.down(key)
        tab.keyboard.up(key)

    bench.show(tab, "ann")
    tab.locator("#types [data-type=eosinophil]").dblclick()
    hold_key("e")
    press(tab, "e", "e")
    wait_until_saved(tab)
    assert len(list_changes(bench, "ann")) == 4
    hold_key("z")
    wait_until_saved(tab)
    tab.get_by_role("button", name="Undo", exact=True).dblclick()
    press(tab, "Enter")  # for the gallery, not for the button that was clicked last
    expect(locate_count(tab, "eosinophil")).to_have_text("2")
    wait_until_saved(tab)
    assert len(bench.list_cells("ann", "eosinophil")) == 2


def test_bulk_edit_skips_confirmed_blasts_and_dropped_cells(bench, tab):
    blast, dropped = bench.list_cells("bob", "neutrophil")[:2]
    changes = {blast.cell_id: {"cell_type": "blast"}, dropped.cell_id: {"cell_type": "dropped"}}
    editing.correct_cells(bench.store, bench.get_id("bob"), changes)
    bench.show(tab, "bob")
    press(tab, "End", "v")
    expect(tab.locator(".heading")).to_contain_text(["Most similar"])
    press(tab, "Control+a", "e")
    expect(tab.locator("#toast")).to_contain_text("1 confirmed blast and 1 dropped cell left unchanged")
    wait_until_saved(tab)
    assert Counter(bench.get_types("bob").values()) == {"blast": 1, "dropped": 1, "eosinophil": 3}


def test_keys_in_attribute_list_make_no_edit_and_accept_confirms_every_selected_cell(bench, tab):
    bench.show(tab, "bob")
    wait_for_inspector(tab)
    control = tab.locator("select[name=nucleus_shape]")
    control.focus()
    control.select_option("irregular")
    first_id = get_cursor_id(tab)
    press(tab, "ArrowDown")
    assert get_cursor_id(tab) != first_id
    for keys in (["s"], ["ArrowRight"], ["End"], ["ArrowUp", "Escape"]):
        wait_for_inspector(tab)
        control.focus()
        press(tab, *keys)
    wait_until_saved(tab)
    assert list_changes(bench, "bob") == [{"nucleus_shape": "irregular"}]
    sizes = {cell.cell_id: cell.attributes["cell_size"] for cell in bench.list_cells("bob")}
    tab.locator(".gallery").focus()
    press(tab, "Home", "Shift+End")
    wait_for_inspector(tab)
    press(tab, "c")
    wait_until_saved(tab)
    corrections = bench.store.edits.list_corrections(bench.get_id("bob"))
    assert {correction.cell_id: correction.changes.get("cell_size") for correction in corrections} == sizes


def test_grades_ignore_letters_and_come_from_finding_table(large_app, tab, monkeypatch):
    row = '[cabot]\nlabel = "Cabot rings"\nlineage = "red_cell"\nkind = "inclusion"\ngrades = {}'
    monkeypatch.setitem(findings.FINDINGS, "cabot", findings.parse_table(row)["cabot"])
    large_app.show(tab, "large", "red")
    expect(tab.locator(".tile.cursor")).to_be_visible()
    tab.get_by_label("Grade of Teardrop").focus()
    press(tab, "m")
    expect(tab.locator("#toast")).to_contain_text("Nothing was changed")
    wait_until_saved(tab)
    assert editing.get_undoable_edit(large_app.store, large_app.get_id("large")) is None
    tab.get_by_role("navigation").get_by_role("link", name="Findings").click()
    expect(tab.locator("[data-finding=cabot] button")).to_have_text(["None", "Few", "Moderate", "Many"])
    tab.get_by_role("group", name="Rouleaux").get_by_text("Many").click()
    expect(tab.locator("#flags")).to_contain_text("Rouleaux: many")
    press(tab, "z")
    expect(tab.locator("#flags")).not_to_contain_text("Rouleaux")
    expect(tab.locator("[data-finding=rouleaux] [aria-pressed=true]")).to_have_count(0)


def test_bulk_rejection_skips_confirmed_parasites_and_unseen_suspects(large_app, tab):
    objects = large_app.conclude("large").objects
    *_, blocked = objects.records(objects.suspects("suspected"))
    block_requests(tab, lambda url: blocked.object_id in url)
    tab.set_viewport_size({"width": 1366, "height": 1100})
    large_app.show(tab, "large", "parasites")
    expect(tab.locator(".tile.cursor")).to_be_visible()
    tab.wait_for_function("() => [...document.images].every((image) => image.complete)")
    tab.evaluate("async () => { for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame); }")
    press(tab, "y", "Home", "Shift+End", "n")
    expect(tab.locator("#toast")).to_contain_text("1 unseen parasite suspect and 1 confirmed parasite left unchanged")
    wait_until_saved(tab)
    parasites = large_app.conclude("large").report.red.parasites
    assert (parasites.confirmed, parasites.suspects) == (1, 1)


def test_fields_drops_cell_and_keeps_photo(bench, tab):
    (cell,) = bench.list_cells("bob", "monocyte")
    bench.show(tab, "bob", "fields")
    tab.locator(".thumb", has_text="2.jpg").click()
    caption = tab.locator(".toolbar .caption")
    expect(caption).to_contain_text("2.jpg · 2 nucleated cells")
    click(tab, "Drop a cell")
    tab.locator(".viewer rect", has_text="Monocyte").dblclick()
    expect(caption).to_contain_text("2.jpg · 1 nucleated cell ·")
    tab.get_by_role("link", name="White cells").click()
    expect(locate_count(tab, "monocyte")).to_have_text("0")
    locate_tile(tab, bench.list_cells("bob", "lymphocyte")[0]).click()
    press(tab, "e")
    tab.get_by_role("link", name="Fields").click()
    expect(caption).to_contain_text("2.jpg · 1 nucleated cell ·")
    wait_until_saved(tab)
    assert bench.get_types("bob")[cell.cell_id] == "dropped"


@pytest.fixture
def two_camera_page(driver):
    flags = ["--use-fake-device-for-media-stream=device-count=2", "--use-fake-ui-for-media-stream", "--disable-gpu"]
    with open_window(driver.chromium, executable_path=CHROMIUM, args=flags) as window:
        yield from open_monitored_page(window)


def test_second_camera_opens_and_unplugged_one_falls_back(bench, two_camera_page):
    def wait_for_camera(label):
        script = "(label) => document.querySelector('video').srcObject?.getVideoTracks()[0].label === label"
        page.wait_for_function(script, arg=label)

    page = two_camera_page
    page.add_init_script("localStorage.setItem('bloodfilm camera', 'unplugged')")
    intercept_requests(page, "**/add_frame*", lambda route: route.fulfill(json={"overlays": [], "hints": []}))
    bench.show(page, "bob", "live")
    click(page, "Start the camera")
    wait_for_camera("fake_device_0")
    page.get_by_role("combobox", name="Camera").select_option(label="fake_device_1")
    wait_for_camera("fake_device_1")
