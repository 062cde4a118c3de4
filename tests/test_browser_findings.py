"""A whole report in the browser: the checklist, evidence, malaria, platelets and the conditions for signing."""

import re

from app_fixtures import click, press, wait_until_saved
from axe_playwright_python.sync_playwright import Axe
from conftest import run_cli, save_image
from playwright.sync_api import expect

from bloodfilm import synthetic
from bloodfilm.synthetic.red_cells import RedCellForm

pytest_plugins = ["app_fixtures"]


def check_accessibility(page):
    rules = Axe().run(page, options={"resultTypes": ["violations"], "iframes": False}).response["violations"]
    assert not [(rule["id"], rule["nodes"][0]["html"]) for rule in rules if rule["impact"] in ("serious", "critical")]


def open_tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def test_complete_and_sign_a_malaria_report(serve_app, tab, tmp_path):
    spread = synthetic.CellDistribution(forms={RedCellForm.INFECTED: 0.06})
    save_image(synthetic.generate_film(types=["neutrophil"], spread=spread).pixels, tmp_path / "fever" / "1.png")
    (tmp_path / "details.csv").write_text("specimen,wbc,plt,clinical_details\nfever,0.3,40,Fever <b>abroad</b>\n")
    run_cli("analyze", tmp_path / "fever", "-o", tmp_path / "out", "--details", tmp_path / "details.csv")
    app = serve_app(tmp_path / "out")
    app.show(tab, "fever")
    expect(tab.locator(".request")).to_contain_text(re.compile("Fever <b>abroad</b>.*Platelets.40"))
    expect(tab.locator(".left-to-do")).to_contain_text("Every cell has been seen")
    press(tab, ";")
    tab.get_by_role("combobox", name="Finding").select_option(label="Döhle bodies")
    click(tab, "Pin")
    expect(tab.locator("#toast")).to_contain_text("Give it a grade")

    open_tab(tab, "Findings")
    tab.get_by_role("group", name="Toxic granulation").get_by_text("None").focus()
    press(tab, "ArrowDown", "ArrowRight", "Enter")
    tab.get_by_role("region", name="White cells").get_by_text("None of the rest").click()
    expect(tab.locator("[data-finding=dohle_bodies] [aria-pressed=true]")).to_have_text("Few")
    expect(tab.locator(".evidence img")).to_have_count(1)
    check_accessibility(tab)

    open_tab(tab, "Platelets")
    tab.get_by_label("My estimate").fill("50")
    press(tab, "Enter")
    expect(tab.get_by_text("The film agrees with the analyser.")).to_be_visible()

    click(tab, "Sign…")
    expect(tab.get_by_role("button", name="Sign this report")).to_be_disabled()
    tab.get_by_role("link", name=re.compile("parasite suspects? to decide")).click()
    expect(tab.locator(".tile.cursor")).to_contain_text("Suspect")
    press(tab, "Control+a", "y")
    tab.get_by_label("P. vivax").check()
    tab.get_by_label("Rings").check()
    expect(tab.locator(".facts")).to_contain_text("at least")
    tab.get_by_label("The search is complete").check()
    expect(tab.locator(".facts")).not_to_contain_text("at least")
    wait_until_saved(tab)
    check_accessibility(tab)

    click(tab, "Sign…")
    tab.get_by_role("group", name="Severe neutropenia").get_by_text("Reject").click()
    report = tab.locator("iframe").first.content_frame.locator(".sheet.first")
    expect(report).to_contain_text("Rejected by the reviewer: Severe neutropenia")
    check_accessibility(tab)
    expect(tab.get_by_role("button", name="Sign this report")).to_be_disabled()
    tab.get_by_label("This film is for").select_option("teaching")
    expect(report).to_contain_text("For teaching")
    tab.get_by_label("Your name").fill("A. Reviewer")
    click(tab, "Sign this report")
    for text in ("Signed by A. Reviewer", "Döhle bodies few", "Not seen: toxic granulation", "P. vivax (rings)"):
        expect(report).to_contain_text(text)


def test_lab_edits_its_checklist_and_marks_a_cell_in_a_field(bench, tab):
    tab.goto(f"{bench.url}#/lab/checklist")
    tab.get_by_label("Rouleaux").uncheck()
    click(tab, "Add a finding")
    tab.get_by_label("Name", exact=True).fill("Cabot <rings>")
    click(tab, "Add")
    expect(tab.get_by_label("Cabot <rings>")).to_be_checked()
    check_accessibility(tab)
    bench.show(tab, "bob", "findings")
    expect(tab.get_by_role("group", name="Cabot <rings>")).to_be_visible()
    expect(tab.get_by_role("group", name="Rouleaux")).to_have_count(0)
    open_tab(tab, "Fields")
    expect(tab.locator(".viewer rect").first).to_be_visible()
    press(tab, "y", "Enter")
    expect(tab.locator("#flags")).to_contain_text("Parasites confirmed in 1 of")
