"""Sealing, amendments, stale edits, unsent edits and Undo on the review screen. Runs in Chromium."""

import shutil
import signal
import sys

import pytest
from app_fixtures import (
    block_requests,
    click,
    get_cursor_id,
    intercept_requests,
    locate_count,
    locate_tile,
    open_monitored_page,
    press,
    wait_until_saved,
)
from conftest import run_cli, start_cli
from playwright.sync_api import expect

from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import EditContext
from bloodfilm.domain.specimen import Status
from bloodfilm.services.conclusion.specimen import conclude_result
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging

pytest_plugins = ["app_fixtures"]
CORRECTION_URL = "**/api/correct_cells*"
OTHER_CLIENT = EditContext(client_id="other")


@pytest.fixture
def second_tab(chromium):
    yield from open_monitored_page(chromium)


def open_signing_form(app, page, name):
    editing.mark_viewed(app.store, app.get_id(name), [cell.cell_id for cell in app.list_cells(name)])
    app.show(page, name, "report")
    page.get_by_label("Your name").fill("A. Reviewer")
    return page.get_by_role("button", name="Sign this report")


def open_amendment(page, reason):
    click(page, "Amend…")
    page.get_by_label("Reason").fill(reason)
    click(page, "Open the amendment")
    expect(page.locator("#seal")).to_contain_text(f"Amendment open: {reason}")
    expect(page.locator("dialog")).to_have_count(0)


def test_signed_film_is_read_only_until_amended(bench, tab):
    bench.sign("bob")
    signed_types = bench.get_types("bob")
    bench.show(tab, "bob")
    expect(tab.locator("#seal")).to_contain_text("Read-only")
    expect(tab.locator("#types [data-type=blast]")).to_be_disabled()
    press(tab, "e", "h", "z", "Enter")
    expect(tab.locator("#toast")).to_contain_text("This film is signed")
    wait_until_saved(tab)

    open_amendment(tab, "<b>Wrong</b> type")
    press(tab, "e")
    wait_until_saved(tab)
    assert bench.get_types("bob") != signed_types
    assert conclude_result(bench.store, bench.get_id("bob")).report.differential["eosinophil"].count == 0
    expect(tab.locator("#lines")).not_to_contain_class("stale")
    click(tab, "Discard…")
    click(tab, "Discard it")
    expect(tab.locator("#seal")).to_contain_text("Read-only")
    expect(locate_count(tab, "eosinophil")).to_have_text("0")
    assert bench.get_types("bob") == signed_types

    open_amendment(tab, "Second look")
    press(tab, "e", "Control+Enter")
    tab.get_by_label("Your name").fill("A. Reviewer")
    click(tab, "Sign this report")
    expect(tab.locator(".versions li").first).to_contain_text("Amended: Second look")
    expect(tab.get_by_label("Comment", exact=True)).not_to_be_editable()
    assert conclude_result(bench.store, bench.get_id("bob")).report.differential["eosinophil"].count == 1


def test_stale_edit_is_rejected_shown_and_blocks_signing(bench, tab):
    bench.show(tab, "bob")
    cell_id = get_cursor_id(tab)
    block_requests(tab, CORRECTION_URL)
    press(tab, "e")
    expect(tab.locator("#saved")).to_have_text("1 not saved")
    editing.correct_cells(bench.store, bench.get_id("bob"), {cell_id: {"cell_type": "blast"}}, OTHER_CLIENT)
    tab.unroute_all()
    expect(tab.locator("#trouble")).to_contain_text("Not saved for Bob Sample: Eosinophil (1 cell)")
    tab.goto("about:blank")
    sign_button = open_signing_form(bench, tab, "bob")
    expect(tab.locator("#saved")).to_have_text("Not all saved")
    expect(tab.locator(".points")).to_contain_text("A change was not saved")
    expect(sign_button).to_be_disabled()
    click(tab, "Dismiss")
    expect(sign_button).to_be_enabled()
    assert bench.get_types("bob")[cell_id] == "blast"


def test_later_of_two_tabs_offline_edits_stands(bench, tab, second_tab):
    (cell,) = bench.list_cells("bob", "lymphocyte")
    for page in (tab, second_tab):
        bench.show(page, "bob")
        block_requests(page, CORRECTION_URL)
        locate_tile(page, cell).click()
    press(tab, "e")
    expect(locate_tile(second_tab, cell)).to_contain_text("Eosinophil")
    press(second_tab, "b")
    second_tab.unroute_all()
    wait_until_saved(second_tab)
    tab.unroute_all()
    tab.reload()
    expect(locate_count(tab, "blast")).to_have_text("1")
    wait_until_saved(tab)
    assert bench.get_types("bob")[cell.cell_id] == "blast"


def test_edit_left_by_closed_tab_arrives_before_signing(bench, tab, second_tab):
    sign_button = open_signing_form(bench, tab, "bob")
    expect(sign_button).to_be_enabled()
    bench.show(second_tab, "bob")
    for page in (tab, second_tab):
        block_requests(page, CORRECTION_URL)
    press(second_tab, "b")
    expect(second_tab.locator("#saved")).to_have_text("1 not saved")
    second_tab.close()
    expect(tab.locator("#saved")).to_have_text("1 not saved")
    expect(sign_button).to_be_disabled()
    tab.unroute_all()
    sign_button.click()
    expect(tab.locator("#signed")).to_contain_text("Signed by")
    assert conclude_result(bench.store, bench.get_id("bob")).report.differential["blast"].count == 1


def test_undo_survives_reload_and_stays_within_film(bench, tab):
    original_types = bench.get_types("bob")
    bench.show(tab, "bob")
    press(tab, "e", "a", "e")
    wait_until_saved(tab)
    bench.show(tab, "ann")
    expect(tab.locator(".identity h1")).to_have_text("Ann Example")
    press(tab, "End", "e")
    wait_until_saved(tab)
    tab.goto("about:blank")
    bench.show(tab, "bob")
    press(tab, "z", "z", "z", "z")
    expect(tab.locator("#toast")).to_contain_text("nothing to undo")
    wait_until_saved(tab)
    assert bench.get_types("bob") == original_types
    assert len(bench.list_cells("ann", "eosinophil")) == 1


def test_undo_of_rejected_edit_does_not_undo_earlier_edit(bench, tab):
    bench.show(tab, "bob")
    press(tab, "e")
    wait_until_saved(tab)
    held_routes = []
    intercept_requests(tab, CORRECTION_URL, lambda route: held_routes.append(route))
    with tab.expect_request(CORRECTION_URL):
        press(tab, "a", "z")
    expect(tab.locator("#toast")).to_contain_text("Undone: Basophil")
    held_routes.pop().fulfill(status=409, json={"error": "refused"})
    expect(tab.locator("#trouble")).to_contain_text("nothing was undone")
    assert len(bench.list_cells("bob", "eosinophil")) == 1


def test_replacing_identifier_shows_old_value_and_conflict_and_can_be_undone(bench, tab):
    bench.show(tab, "bob")
    click(tab, "Details")
    tab.get_by_label("Patient ID").fill("P1")
    click(tab, "Save")
    review = tab.get_by_role("dialog", name="Check these details")
    expect(review.locator("tbody tr")).to_have_text(["Patient IDP2P1"])
    expect(review.locator(".warning")).to_contain_text(["ann"], ignore_case=True)
    assert bench.conclude("bob").report.details.patient_id == "P2"
    click(tab, "Replace")
    expect(tab.locator("#toast")).to_contain_text("Patient ID was P2")
    assert bench.conclude("bob").report.details.patient_id == "P1"
    tab.locator("#toast button").click()
    expect(tab.locator(".identity p")).to_contain_text("P2")


def test_details_form_does_not_overwrite_change_made_while_open(bench, tab):
    bench.show(tab, "bob")
    click(tab, "Details")
    details = bench.conclude("bob").report.details.merge(Details(wbc=1.5, patient_name="Robert Sample"))
    editing.set_details(bench.store, bench.get_id("bob"), details, OTHER_CLIENT)
    expect(tab.locator(".identity h1")).to_have_text("Robert Sample")
    tab.get_by_label("Patient name").fill("Robert Sample")
    click(tab, "Save")
    expect(tab.locator("dialog .problem")).not_to_be_empty()
    assert bench.conclude("bob").report.details.wbc == 1.5


def test_shared_photo_blocks_signing_until_assigned(bench, tab):
    photos = bench.workspace.directory / "photos"
    shutil.copy(photos / "ann" / "1.jpg", photos / "bob" / "3.jpg")
    shutil.copy(photos / "ann" / "2.jpg", photos / "bob" / "4.jpg")
    run_cli("analyze", photos, "-o", bench.workspace.directory)
    sign_button = open_signing_form(bench, tab, "bob")
    expect(tab.locator(".points .blocks")).to_contain_text(["ann"])
    expect(sign_button).to_be_disabled()
    click(tab, "Say whose they are")
    tab.wait_for_function("() => document.querySelector('dialog img').naturalWidth")
    expect(tab.get_by_role("button", name="Belongs to Ann Example")).to_have_count(2)
    tab.get_by_role("button", name="All 2 belong to Ann Example").click()
    expect(tab.locator("dialog")).to_have_count(0)
    sign_button.click()
    expect(tab.locator("#signed")).to_contain_text("Signed by")
    assert not arranging.list_shared_photos(bench.store, bench.get_id("ann"))
    assert (len(bench.list_cells("ann")), len(bench.list_cells("bob"))) == (8, 5)


def test_missing_photos_block_signing(bench, tab):
    bench.store.files.expect_files(bench.get_id("bob"), ["3.jpg", "4.jpg"])
    sign_button = open_signing_form(bench, tab, "bob")
    expect(tab.locator(".points .blocks")).to_contain_text(["2"])
    expect(sign_button).to_be_disabled()
    bench.post("sign_report", 409, specimen=bench.get_id("bob"), name="A", token=bench.conclude("bob").token)
    assert bench.conclude("bob").status is not Status.SIGNED


def test_earlier_films_include_same_day_and_differing_birth_date(bench, tab):
    for name, birth_date, collected in (("ann", "1980-01-02", "2026-03-02T09:00"), ("bob", "1980-02-01", "2026-03-02")):
        details = Details(patient_id="P1", birth_date=birth_date, collected=collected)
        editing.set_details(bench.store, bench.get_id(name), details)
    for name in ("ann", "bob"):
        bench.show(tab, name, "earlier")
        expect(tab.locator(".identity p")).to_contain_text(name)
        expect(tab.locator(".comparison thead th")).to_have_count(2)
        expect(tab.locator(".comparison thead .problem")).to_contain_text("date of birth", ignore_case=True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_frozen_server_is_reported_and_version_link_survives_restart(bench, tab, tmp_path):
    bench.sign("ann")
    bench.workspace.finish()
    bench.store.database.query("PRAGMA wal_checkpoint(TRUNCATE)")
    out = shutil.copytree(bench.workspace.directory, tmp_path / "copy")
    with start_cli("review", out, "--no-browser") as server:
        try:
            tab.goto(f"{server.stdout.readline().strip()}#/film/{bench.get_id('bob')}")
            expect(tab.locator(".tile.cursor")).to_be_visible()
            server.send_signal(signal.SIGSTOP)
            press(tab, "e")
            expect(tab.locator("#trouble")).to_contain_text("1 change not saved yet")
            server.send_signal(signal.SIGCONT)
            wait_until_saved(tab)
            tab.evaluate(f"location.hash = '#/film/{bench.get_id('ann')}/report'")
            link = tab.get_by_role("link", name="Version 1")
            old_url = link.get_attribute("href")
        finally:
            server.kill()
    with start_cli("review", out, "--no-browser") as server:
        try:
            expect(link).not_to_have_attribute("href", old_url)
            assert link.evaluate("async (link) => (await fetch(link.href)).status") == 200
        finally:
            server.kill()
