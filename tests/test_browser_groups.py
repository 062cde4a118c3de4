"""Review by groups, from opening a film to signing it. Runs in Chromium."""

import re
import shutil
from collections import Counter

import pytest
from app_fixtures import block_requests, click, get_cursor_id, locate_count, locate_tile, press, wait_until_saved
from axe_playwright_python.sync_playwright import Axe
from conftest import run_cli, save_image
from playwright.sync_api import expect

from bloodfilm import synthetic
from bloodfilm.app.api.catalog import LOW_CONFIDENCE_BELOW
from bloodfilm.domain.details import Details
from bloodfilm.services.review import editing
from bloodfilm.white_cells import grouping

pytest_plugins = ["app_fixtures"]
REACTION_TIME_MS = 700  # the page ignores a group's key or button for 600 ms after that group changed
POPULATIONS = {"neutrophil": 12, "eosinophil": 8, "blast": 5}


@pytest.fixture(scope="module")
def grouped_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grouped")
    film = synthetic.generate_film((190, 150), 0.16, list(Counter(POPULATIONS).elements()), seed=5)
    save_image(film.pixels, directory / "film" / "1.jpg", quality=92)
    run_cli("analyze", directory / "film", "-o", directory / "out")
    return directory / "out"


@pytest.fixture
def app(serve_app, grouped_output, tmp_path):
    app = serve_app(shutil.copytree(grouped_output, tmp_path / "out"))
    editing.set_details(app.store, app.get_id("film"), Details("P1"))
    groups = Counter((cell.group_id, cell.best_guess) for cell in app.list_cells("film"))
    assert groups == {(1, "blast"): 5, (2, "neutrophil"): 12, (3, "eosinophil"): 8}
    assert sum(cell.possible_blast for cell in app.list_cells("film")) == 5
    return app


def locate_heading(page, name):
    return page.locator(".heading", has=page.get_by_text(name, exact=True))


def click_in_heading(page, name, text):
    locate_heading(page, name).get_by_text(text, exact=True).click()


def press_group_key(page, key):
    wait_until_saved(page)
    page.wait_for_timeout(REACTION_TIME_MS)
    press(page, f"Shift+{key}")


def count_decisions(app, page):
    wait_until_saved(page)
    return Counter(
        cell.subtype if "subtype" in cell.set_by_reviewer else cell.cell_type
        for cell in app.list_cells("film")
        if cell.reviewed
    )


def list_violations(page):
    rules = Axe().run(page, options={"resultTypes": ["violations"], "iframes": False}).response["violations"]
    return [(rule["id"], rule["nodes"][0]["html"]) for rule in rules if rule["impact"] in ("serious", "critical")]


def display_remaining_cells(page):
    progress = page.locator(".left-to-do")
    page.evaluate("document.querySelector('#toast').replaceChildren()")
    for _ in range(40):
        if "Every cell has been seen" in progress.inner_text():
            return
        press(page, "j")
        page.wait_for_timeout(REACTION_TIME_MS)
    raise AssertionError(progress.inner_text())


def test_keyboard_review_takes_one_key_per_group_and_leads_to_signing(app, tab):
    app.show(tab, "film")
    assert not list_violations(tab)
    expect(tab.locator(".left-to-do")).not_to_contain_text(re.compile("^[0-4] of"))
    press(tab, "Shift+M")
    expect(tab.locator("#toast")).to_contain_text("5 possible blasts cleared as monocyte.")
    for _ in range(2):
        press_group_key(tab, "Enter")
    wait_until_saved(tab)
    decisions = Counter(cell.cell_type for cell in app.list_cells("film") if cell.reviewed)
    assert decisions == {"neutrophil": 12, "eosinophil": 8, "monocyte": 5}
    display_remaining_cells(tab)
    press(tab, "Control+Enter")
    expect(tab.get_by_role("button", name="Sign this report")).to_be_enabled()
    tab.keyboard.type("Key Board\n")
    expect(tab.locator("#signed")).to_contain_text("version 1")


def test_mouse_review_pulls_out_splits_and_sets_subtypes(app, tab):
    app.show(tab, "film")
    click_in_heading(tab, "Group 1", "Type 5 as blast")
    first_id = get_cursor_id(tab)
    tab.locator(f"#{first_id} .tick").click()
    click_in_heading(tab, "Group 2", "Split")
    expect(locate_heading(tab, "Group 2.1")).to_contain_text("1 cell")
    click_in_heading(tab, "Group 2.1", "Other…")
    assert not list_violations(tab)
    click(tab, "Myelocyte")
    assert count_decisions(app, tab) == {"blast": 5, "myelocyte": 1}
    click_in_heading(tab, "Group 2", "Split")
    expect(locate_heading(tab, "Group 2.2")).to_be_visible()
    click_in_heading(tab, "Group 2.2", "Other…")
    click(tab, "Band")
    click_in_heading(tab, "Group 2", "Other…")
    click(tab, "Segmented")
    decisions = count_decisions(app, tab)
    assert 0 < decisions["band"] < decisions["segmented"] and decisions.total() == 17
    click_in_heading(tab, "Group 3", "Type 8 as eosinophil")
    assert count_decisions(app, tab).total() == 25
    click(tab, "By type")
    expect(locate_heading(tab, "Blast")).to_be_attached()


def test_cells_like_a_decided_blast_are_never_cleared_among_other_cells(app, tab):
    eosinophils = app.list_cells("film", "eosinophil")
    changes = {cell.cell_id: {"cell_type": "blast"} for cell in eosinophils[:5]}
    editing.correct_cells(app.store, app.get_id("film"), changes)
    app.show(tab, "film")
    for key in ("B", "N"):
        press_group_key(tab, key)
    expect(locate_heading(tab, "Group 3")).to_contain_text("3 cells · 3 possible blasts")
    expect(locate_count(tab, "eosinophil")).to_have_text("3")  # a suggestion changes no count
    expect(tab.locator(".left-to-do")).to_contain_text("3 other cells are like your blasts")
    expect(locate_tile(tab, eosinophils[-1])).to_contain_text("Possible blast")
    display_remaining_cells(tab)
    press(tab, "Home")
    press_group_key(tab, "E")
    expect(tab.locator("#toast")).to_contain_text("3 possible blasts cleared as eosinophil.")
    tab.locator("#toast").get_by_role("button", name="Undo").click()
    expect(locate_heading(tab, "Group 3")).to_contain_text("3 possible blasts")
    press(tab, "Home", "Shift+End", "Shift+N")  # with a selection, Shift does not address the group
    expect(tab.locator("#toast")).to_contain_text("3 possible blasts")
    assert count_decisions(app, tab)["blast"] == 10
    assert len(app.list_cells("film", "eosinophil")) == 3


def test_group_of_possible_blasts_is_not_cleared_unseen(app, tab):
    block_requests(tab, "**/get_crop*")
    app.show(tab, "film")
    press(tab, "Shift+L")
    expect(tab.locator("#toast")).to_contain_text("5 possible blasts left unchanged")
    press(tab, "ArrowDown", "Shift+N")
    expect(tab.locator(".left-to-do")).to_contain_text("0 of 25 cells seen")
    assert count_decisions(app, tab).total() == 12


def test_typing_a_mixed_group_skips_cells_that_are_confidently_of_another_type(app, tab, monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_GROUP_COUNT", 1)
    confidences = [round(cell.confidence, 3) for cell in app.list_cells("film", "eosinophil")]  # as the page has them
    unlike_count = sum(confidence >= LOW_CONFIDENCE_BELOW for confidence in confidences)
    assert unlike_count > 1
    app.show(tab, "film")
    click_in_heading(tab, "Group 1", f"Type {20 - unlike_count} as neutrophil")
    expect(tab.locator("#toast")).to_contain_text(f"5 possible blasts and {unlike_count} unlike cells left unchanged")
    assert count_decisions(app, tab) == {"neutrophil": 20 - unlike_count}
