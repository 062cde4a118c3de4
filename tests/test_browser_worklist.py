"""The worklist and the lab settings, in Chromium."""

import re
from dataclasses import replace

from app_fixtures import click
from playwright.sync_api import expect

from bloodfilm.domain.counts import FlagLevel
from bloodfilm.domain.details import Details
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging
from bloodfilm.white_cells.rules import FlagRule

pytest_plugins = ["app_fixtures"]


def test_worklist_and_film_count_the_flags_that_they_hide_and_reveal_them_in_full(bench, tab):
    rules = [FlagRule(f"Urgent: rule {index}", ("neutrophil",), above=0, level=FlagLevel.ALERT) for index in range(6)]
    bench.store.lab.set_counting(replace(bench.store.lab.get_counting(), rules=tuple(rules)))
    expected = [flag.text for flag in bench.conclude("ann").report.flags]
    assert len(expected) > 6
    tab.goto(bench.url)
    row = tab.locator("tr", has_text="Ann Example")
    expect(row.locator(".flag:visible")).to_have_text(expected[:1])
    row.get_by_text(f"+{len(expected) - 1} more").click()
    expect(row.locator(".flag:visible")).to_have_text(expected)
    row.get_by_role("link").click()
    toggle_button = tab.get_by_role("button", name=re.compile(r"\+\d+ more"))
    assert int(toggle_button.inner_text().split()[0]) + tab.locator(".flag:visible").count() == len(expected)
    toggle_button.click()
    expect(tab.locator(".flag:visible")).to_have_text(expected)


def test_search_ignores_order_and_punctuation_and_active_filters_are_visible(bench, tab):
    specimen = arranging.create_specimen(bench.store, "third")
    editing.set_details(bench.store, specimen.id, Details("X-7/1", "Bob O'Stoné"))
    tab.goto(bench.url)
    names = tab.locator("tbody a")
    for query in ("Stone, Bob", "o\u2019stone,bob", "OSTONE^BOB", "x71", "Bob X-7/1."):
        tab.get_by_label("Search").fill("")
        expect(names).to_have_count(3)
        tab.get_by_label("Search").fill(query)
        expect(names).to_have_text(["Bob O'Stoné"])
    names.click()
    tab.go_back()
    expect(tab.locator("#active-filter")).to_contain_text("2 films are hidden, 1 urgent")
    tab.get_by_role("button", name="Signed").click()
    expect(tab.locator("#active-filter")).to_contain_text(re.compile("Signed.*Bob X-7/1.*3 films are hidden"))
    click(tab, "Show all")
    expect(names).to_have_count(3)
    expect(tab.locator("#active-filter")).to_have_count(0)


def test_removed_specimen_without_photos_can_be_restored(bench, tab):
    arranging.remove_specimen(bench.store, arranging.create_specimen(bench.store, "no photos").id)
    tab.goto(bench.url)
    tab.get_by_role("button", name="Removed").click()
    click(tab, "Restore")
    expect(tab.locator(".aside")).to_contain_text("Restored no photos")


def test_rules_saved_in_two_tabs_give_a_conflict_and_errors_name_the_field(bench, tab):
    low, high = "Platelets are low below", "Platelets are high above"
    with tab.context.new_page() as other:
        for page in (tab, other):
            page.goto(f"{bench.url}#/lab/rules")
            expect(page.get_by_label(low)).to_have_value("150")
        other.get_by_label(low).fill("120")
        click(other, "Save the rules")
        expect(other.locator("#toast")).to_contain_text("rules are saved")
        tab.get_by_label(high).fill("500")
        click(tab, "Save the rules")
        expect(tab.locator("form .problem")).to_contain_text("changed elsewhere")
        click(tab, "Load the current rules")
        expect(tab.get_by_label(low)).to_have_value("120")
        tab.get_by_label(high).fill("500")
        tab.get_by_label("Red cells needed for any grade").fill("2.5")
        click(tab, "Save the rules")
        expect(tab.locator("form .problem")).to_contain_text("“Red cells needed for any grade” must be a whole number")
        expect(tab.get_by_label("Red cells needed for any grade")).to_be_focused()
        tab.get_by_label("Red cells needed for any grade").fill("300")
        click(tab, "Save the rules")
        expect(tab.locator("#toast")).to_contain_text("rules are saved")
    film_rules = bench.store.lab.get_counting().film
    assert (film_rules.low_platelets, film_rules.high_platelets) == (120, 500)


def test_undo_reverts_the_bands_option(bench, tab):
    tab.goto(f"{bench.url}#/lab/rules")
    tab.get_by_label("Report band and segmented").check()
    click(tab, "Save the rules")
    expect(tab.locator("#toast")).to_contain_text("rules are saved")
    assert bench.store.lab.get_counting().split_bands
    click(tab, "Undo")
    expect(tab.get_by_label("Report band and segmented")).not_to_be_checked()
    assert not bench.store.lab.get_counting().split_bands


def test_validation_result_survives_back_and_reload(bench, tab, tmp_path):
    path = tmp_path / "manual.csv"
    path.write_text("specimen,neutrophil,lymphocyte,monocyte,blast\nann,40,10,10,40\nbob,60,20,20,0\n")
    tab.goto(f"{bench.url}#/lab/validation")
    tab.locator("[data-picks=manual]").set_input_files(path)
    heading = tab.get_by_role("heading", name="2 films compared")
    expect(heading).to_be_visible()
    bench.show(tab, "bob")
    tab.go_back()
    expect(heading).to_be_visible()
    tab.reload()
    expect(heading).to_contain_text("manual.csv")
    expect(tab.frame_locator("iframe").locator("h1")).to_be_visible()
