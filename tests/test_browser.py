"""End-to-end workflows in Chromium."""

import io
import re
import zipfile

import pytest
from app_fixtures import (
    CHROMIUM,
    FILMS,
    click,
    locate_count,
    locate_tile,
    open_monitored_page,
    open_window,
    press,
    wait_until_saved,
    write_drawn_photos,
)
from axe_playwright_python.sync_playwright import Axe
from conftest import run_cli, save_image, start_cli
from drops import drop_files
from PIL import Image
from playwright.sync_api import expect

from bloodfilm import synthetic
from bloodfilm.services.review import editing, signing
from bloodfilm.synthetic.red_cells import RedCellForm

pytest_plugins = ["app_fixtures"]
MARKUP = "<img src=x onerror=alert(1)>"


def locate_report(page):
    return page.locator(".paper iframe").first.content_frame


def choose_menu_item(page, entry):
    click(page, "More")
    click(page, entry)


def expect_no_dialog(page):
    expect(page.locator("dialog")).to_have_count(0)


def test_upload_review_and_sign_with_mouse(tab, data_directory, tmp_path):
    page = tab
    paths = write_drawn_photos(tmp_path / "card", FILMS["ann"], 700)
    (tmp_path / "card" / "cut.jpg").write_bytes(paths[0].read_bytes()[:300])
    (tmp_path / "card" / "notes.txt").write_text("no image")
    with start_cli("app", "--no-browser") as server:
        try:
            page.goto(server.stdout.readline().strip())
            expect(page.locator(".welcome")).to_contain_text(str(data_directory / "workspace"))
            click(page, "Add the first specimen")
            page.get_by_label("Patient name").fill(f"Ann {MARKUP}")
            page.get_by_label("Accession").fill("A-1")
            page.get_by_label("White count", exact=True).fill("7500")
            page.get_by_label("Corrected for NRBC").select_option("no")
            page.locator("[data-picks=files]").set_input_files(sorted((tmp_path / "card").iterdir()))
            click(page, "Start")
            expect(page.locator("dialog .problem")).to_contain_text("White count")
            page.get_by_label("White count", exact=True).fill("7,5")
            click(page, "Start")
            expect(page.locator(".identity h1")).to_have_text(f"Ann {MARKUP}")
            expect(locate_count(page, "blast")).to_have_text("3")
            expect(page.locator("[aria-label=Files]")).to_contain_text("2 files were not read")
            click(page, "Show")
            expect(page.locator("dialog")).to_contain_text(re.compile(r"notes\.txt.*no photo.*cut\.jpg"))
            click(page, "Close")

            click(page, "Sign…")
            expect(locate_report(page).locator(".stamp")).to_contain_text("Not signed")
            expect(page.get_by_role("button", name="Sign this report")).to_be_disabled()
            page.get_by_role("link", name="3 possible blasts to decide").click()
            page.locator(".heading", has_text="Blast").first.get_by_text("Select all").click()
            page.locator("#types [data-type=blast]").click()
            for name in ("neutrophil", "lymphocyte", "monocyte"):
                page.locator(f"#lines [data-type={name}] button").click()
                page.wait_for_function("() => document.querySelector('.tile.cursor img').naturalWidth")
            expect(page.locator(".left-to-do")).to_have_text("Every cell has been seen")

            click(page, "Sign…")
            click(page, "Please repeat the film.")
            page.get_by_label("Comment", exact=True).press_sequentially(" <b>Now</b>")
            expect(locate_report(page).locator(".comment")).to_have_text("Please repeat the film. <b>Now</b>")
            page.get_by_label("Your name").fill("A. Reviewer")
            click(page, "Sign this report")
            expect(locate_report(page).locator(".signing")).to_contain_text("Signed by A. Reviewer")
            expect(locate_report(page).locator(".patient")).to_contain_text(f"Ann {MARKUP}")
            click(page, "Next film")
            expect(page.locator(".worklist span.pill")).to_have_text("Signed")
        finally:
            server.kill()
    assert len(list((data_directory / "workspace" / "uploads").glob("*/*.jpg"))) == 3


def test_sign_and_amend_with_keyboard_in_two_tabs(bench, tab):
    def sign(version):
        press(tab, "Control+Enter")
        expect(tab.get_by_role("button", name="Sign this report")).to_be_enabled()
        press(tab, "Control+a")
        tab.keyboard.type("Key Board\n")
        expect(tab.locator("#signed")).to_contain_text(f"version {version}")

    tab.set_viewport_size({"width": 1366, "height": 1200})
    tab.goto(bench.url)
    expect(tab.locator("tbody tr")).to_have_text([re.compile("Ann"), re.compile("Bob")])
    press(tab, "/")
    tab.keyboard.type("a-100\n")
    expect(tab.locator(".left-to-do")).to_contain_text("Every cell has been seen")
    press(tab, "Shift+ArrowRight", "d")
    expect(tab.locator(".closeup img")).to_have_count(2)
    press(tab, "Escape")
    expect_no_dialog(tab)
    press(tab, "Home", "h", "Control+a", "b")
    expect(tab.locator(".tile.reviewed")).to_have_count(3)
    sign(1)
    expect(locate_report(tab).locator(".chosen figure")).to_have_count(1)
    with tab.context.new_page() as other:
        bench.show(other, "ann")
        other.get_by_role("button", name="Amend…").press("Enter")
        other.keyboard.type("A second look\n")
        expect(tab.locator(".identity .pill")).to_have_text("Changed")
        expect_no_dialog(other)
        press(other, "End", "e")
        wait_until_saved(other)
        expect(tab.locator("#signed")).to_contain_text("Sign version 2")
    press(tab, ".")
    sign(2)
    first = bench.http.get("get_signed_report", params={"specimen": bench.get_id("ann"), "version": 1}).text
    expect(tab.locator(".versions a")).to_have_text(["Version 2", "Version 1"])
    assert "Version 1" in first
    assert first != bench.http.get("get_signed_report", params={"specimen": bench.get_id("ann"), "version": 2}).text


def test_demo_report_prints_on_one_page(serve_app, tab, tmp_path):
    app = serve_app(tmp_path / "empty")
    tab.goto(app.url)
    click(tab, "Try the demo")
    expect(tab.locator("tbody tr")).to_have_count(2)
    expect(tab.locator("tbody")).not_to_contain_text("Analysing")
    expect(tab.locator("tr.urgent")).to_have_text([re.compile("acute leukaemia")])
    assert 18 <= len(app.list_cells("demo-leukaemia", "blast")) <= 26
    assert not app.list_cells("demo-normal", "blast")
    assert not app.conclude("demo-normal").report.differential.blast_alert
    for name in ("demo-normal", "demo-leukaemia"):
        report = {"specimen": app.get_id(name), "token": app.conclude(name).token}
        tab.goto(str(app.http.build_request("GET", "get_report", params=report).url))
        expect(tab.locator(".first")).to_contain_text(re.compile("Not signed.*Red cells.*Platelets:.*Parasites:", re.S))
        assert len(re.findall(rb"/Type /Page\b", tab.pdf(prefer_css_page_size=True))) == 1
    tab.get_by_label("Print the appendix too").check()
    assert len(re.findall(rb"/Type /Page\b", tab.pdf(prefer_css_page_size=True))) > 1


def test_red_cells_platelets_and_parasite_suspects(serve_app, tab, tmp_path):
    spread = synthetic.CellDistribution(
        platelet_cover=0.01, forms={RedCellForm.INFECTED: 0.06, RedCellForm.TEARDROP: 0.1}
    )
    save_image(synthetic.generate_film(types=["neutrophil"], spread=spread).pixels, tmp_path / "fever" / "1.png")
    run_cli("analyze", tmp_path / "fever", "-o", tmp_path / "out")
    app = serve_app(tmp_path / "out")
    before = app.conclude("fever").report.red
    app.show(tab, "fever", "red")
    tab.get_by_label("Grade of Teardrop").select_option("many")
    expect(tab.locator("#flags")).to_contain_text("Teardrop: many")
    tab.locator(".tile", has_text="Teardrop").first.click()
    press(tab, "k", ".")
    expect(tab.locator(".tile.cursor")).to_contain_text("latelet")
    press(tab, "c")
    expect(tab.locator(".verdict")).to_have_text("Clumps void any estimate")
    press(tab, ".")
    expect(tab.locator(".tile.cursor")).to_contain_text("Suspect")
    press(tab, "y", "n", "y", "z")
    expect(tab.locator(".facts")).to_contain_text("Confirmed1Rejected1")
    press(tab, "f")
    expect(tab.locator(".viewer rect.focus")).to_be_visible()
    wait_until_saved(tab)
    after = app.conclude("fever").report.red
    assert after["sickle_cell"].count == before["sickle_cell"].count + 1
    assert (after.parasites.confirmed, after.parasites.rejected, after["teardrop"].overruled) == (1, 1, True)


@pytest.fixture
def panning_camera(driver, tmp_path):
    """A page whose camera pans along a film of six white cells, and back, in a loop."""
    film = synthetic.generate_film((230, 96), 0.2, ["neutrophil", "lymphocyte"] * 3, seed=16)
    pixels = film.pixels
    # The video plays in real time, so a slow page misses its first frames. No frame is selected for its margin alone.
    assert all(150 < cell.x < pixels.shape[1] - 150 for cell in film.white_cells)
    offsets_px = [0] * 20 + list(range(0, 510, 5)) + [510] * 20 + list(range(510, 0, -5))
    with (tmp_path / "camera.mjpeg").open("wb") as video:
        for left in offsets_px:
            Image.fromarray(pixels[:, left : left + 640]).save(video, "JPEG", quality=92)
    fakes = ["device-for-media-stream", "ui-for-media-stream"]
    flags = [*(f"--use-fake-{name}" for name in fakes), f"--use-file-for-fake-video-capture={video.name}"]
    with open_window(driver.chromium, executable_path=CHROMIUM, args=[*flags, "--disable-gpu"]) as window:
        yield from open_monitored_page(window)


def test_live_count_deduplicates_cells_and_signals_target(serve_app, panning_camera, tmp_path):
    page = panning_camera
    app = serve_app(tmp_path / "out")
    page.add_init_script("OscillatorNode.prototype.stop = () => (window.hasBeeped = true)")
    page.goto(app.url)
    click(page, "Add the first specimen")
    page.get_by_label("Accession").fill("live")
    click(page, "Start")
    click(page, "Count live from a camera")
    expect(page.get_by_label("Signal at").locator("option")).to_contain_text(["100 cells", "200 cells"])
    click(page, "Start the camera")
    expect(page.locator(".outlines path").first).to_be_visible()
    expect(page.locator("#tally b")).to_have_text("6")
    page.wait_for_timeout(3000)  # the camera pans back over the same cells
    page.get_by_label("Signal at").evaluate("(list) => list.add(new Option('6 cells', '6'))")
    page.get_by_label("Signal at").select_option("6")
    expect(page.locator("#live-notes")).to_contain_text("6 cells are counted")
    assert page.evaluate("window.hasBeeped && !document.querySelector('video').srcObject")
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
    conclusion = app.conclude("live")
    assert conclusion.report.differential.white_cells == 6
    assert conclusion.report.duplicates > 0


def test_batch_with_details_sheet_shows_earlier_films(bench, tab, tmp_path):
    write_drawn_photos(tmp_path / "day" / "cat", [["eosinophil"]], 30)
    write_drawn_photos(tmp_path / "day" / "ann-again", [["neutrophil", "lymphocyte"]], 40)
    (tmp_path / "day.csv").write_text("Specimen;Patient ID;Collected\nann-again;P1;2026-04-01\nnobody;P9;\n")
    tab.goto(bench.url)
    click(tab, "New specimen")
    tab.locator("[data-picks=folder]").set_input_files(tmp_path / "day")
    click(tab, "Start")
    expect(tab.locator("tbody .cells")).to_have_text(["8", "5", "2", "1"])
    tab.locator("[data-picks=sheet]").set_input_files(tmp_path / "day.csv")
    expect(tab.locator(".sheet-rows td > b")).to_have_text(["Will be set", "No film"])
    click(tab, "Apply")
    expect(tab.locator("#sheet-summary")).to_be_visible()
    bench.show(tab, "ann-again", "earlier")
    expect(tab.locator(".comparison thead th")).to_contain_text(["This film, 1 Apr 2026", "2 Mar 2026"])
    expect(tab.locator(".comparison")).to_contain_text("Blast37.5%")


def test_split_merge_rename_remove_and_restore_with_undo(bench, tab):
    def split():
        choose_menu_item(tab, "Split off some photos…")
        tab.get_by_label("2.jpg").check()
        tab.get_by_label("Name of the new specimen").fill("part")
        click(tab, "Split")
        expect(white_cells).to_have_text("3")

    def merge(name):
        choose_menu_item(tab, "Merge with another specimen…")
        tab.get_by_label("The other specimen").select_option(bench.get_id(name))
        click(tab, "Merge")

    white_cells = tab.locator(".tabs a small").first
    bench.show(tab, "bob")
    split()
    tab.locator("#toast button").click()
    expect(white_cells).to_have_text("5")
    split()
    merge("ann")
    expect(tab.locator("dialog .problem")).to_contain_text("differ")
    click(tab, "Cancel")
    merge("part")
    expect(white_cells).to_have_text("5")
    choose_menu_item(tab, "Rename…")
    tab.get_by_label("Name", exact=True).fill("robert")
    press(tab, "Enter")
    expect(tab.locator(".identity")).to_contain_text("robert")
    choose_menu_item(tab, "Remove…")
    click(tab, "Remove")
    expect(tab.locator("tbody tr")).to_have_count(1)
    tab.get_by_role("button", name="Removed").click()
    click(tab, "Restore")
    expect(tab.locator(".aside")).to_contain_text("Restored robert")
    for step in ("Removed robert", "Renamed bob to robert", "Merged part into bob"):
        tab.locator(".aside button").click()
        expect(tab.locator(".aside")).to_contain_text(step)
    assert len(bench.list_cells("bob")) == 5


def test_overlapping_photo_is_deduplicated_until_overridden(bench, tab, tmp_path):
    with Image.open(bench.workspace.directory / "photos" / "bob" / "2.jpg") as photo:
        photo.crop((20, 10, 720, 560)).save(tmp_path / "again.jpg", quality=92)
    bench.show(tab, "bob")
    drop_files(tab, ".film", [tmp_path / "again.jpg"])
    expect(tab.locator("dialog")).to_contain_text("Is this file of the film of Bob Sample?")
    click(tab, "Add them")
    expect(tab.get_by_role("link", name="Fields")).to_have_text("Fields3")
    choose_menu_item(tab, "Cells seen twice…")
    expect(tab.locator(".repeat")).to_have_count(2)
    assert len(bench.list_cells("bob")) == 5
    tab.get_by_role("button", name="Not the same cell").first.click()
    click(tab, "Close")
    expect(tab.locator("#lines h2")).to_contain_text("6 white cells")
    click(tab, "Undo")
    expect(tab.locator("#lines h2")).to_contain_text("5 white cells")


def test_export_and_lab_settings_reach_the_report(bench, tab):
    tab.goto(bench.url)
    click(tab, "Export")
    tab.get_by_label("COCO").check()
    expect(tab.get_by_label("Keep the names")).not_to_be_checked()
    tab.get_by_label("FHIR R4").check()
    expect(tab.get_by_label("Keep the names")).to_be_checked()
    with tab.expect_download() as download:
        click(tab, "Save as ZIP")
    assert len(zipfile.ZipFile(io.BytesIO(download.value.path().read_bytes())).namelist()) == 2
    tab.get_by_role("link", name="Lab settings").click()
    tab.get_by_label("The lab's name").fill(f"Ward {MARKUP}")
    click(tab, "Save")
    expect(tab.locator("#toast")).to_have_text("Saved.")
    tab.get_by_role("link", name="Flag rules").click()
    click(tab, "Add a rule")
    tab.get_by_label("What the report says").fill("Some neutrophils!")
    tab.get_by_label("Cells to count").select_option("neutrophil")
    tab.locator("dialog").get_by_label("Above").fill("0")
    click(tab, "Add")
    expect(tab.locator("#toast")).to_contain_text("rules are saved")
    bench.show(tab, "bob", "report")
    expect(locate_report(tab).locator(".lab")).to_have_text(f"Ward {MARKUP}")
    expect(locate_report(tab).locator(".flags")).to_contain_text("Some neutrophils!")


def test_lab_model_is_evaluated_activated_and_reverted(serve_app, tab, tmp_path):
    for number in range(5):
        write_drawn_photos(tmp_path / "films" / f"p{number}", [["neutrophil", "eosinophil"] * 3], 50 + number)
    run_cli("analyze", tmp_path / "films", "-o", tmp_path / "out")
    app = serve_app(tmp_path / "out")
    names = [f"p{number}" for number in range(5)]
    for name in names:
        app.sign(name)
    tab.goto(app.url)
    tab.get_by_role("link", name="See what it would improve").click()
    click(tab, "See what it would improve")
    expect(tab.locator("#candidate")).to_contain_text("did not help")
    expect(tab.locator("#candidate")).not_to_contain_text(re.compile("improves|do better|Use it"))

    app.post("add_class", name="red_grained", is_white=True)
    for name in names:
        signing.open_amendment(app.store, app.get_id(name), "A new class")
        changes = {cell.cell_id: {"cell_type": "red_grained"} for cell in app.list_cells(name, "eosinophil")}
        editing.correct_cells(app.store, app.get_id(name), changes)
        app.sign(name)
    click(tab, "See what it would improve")
    expect(tab.locator("#candidate table")).to_be_visible()
    expect(tab.locator("#candidate")).not_to_contain_text(re.compile("did not help|unchanged"))
    click(tab, "Use it for new specimens")
    expect(tab.locator("#active-model b")).to_have_text("lab-model-1")
    tab.get_by_role("link", name="Worklist").click()
    expect(tab.locator("tbody tr")).to_have_count(5)
    drop_files(tab, "main", write_drawn_photos(tmp_path / "next", [["eosinophil"]], 60))
    tab.get_by_label("Accession", exact=True).fill("next")
    click(tab, "Start")
    expect(locate_count(tab, "red_grained")).to_have_text("1")
    tab.evaluate("location.hash = '#/lab/model'")
    click(tab, "Undo: go back to the bundled model")
    expect(tab.locator("#active-model b")).to_have_text("the bundled model")


def test_screens_have_no_serious_accessibility_violations(bench, chromium):
    def check(screen):
        rules = Axe().run(page, options={"resultTypes": ["violations"], "iframes": False}).response["violations"]
        for rule in rules:
            if rule["impact"] in ("serious", "critical"):
                violations.append(
                    (screen, rule["id"], rule["nodes"][0]["html"][:150], rule["nodes"][0]["failureSummary"])
                )

    violations = []
    film = f"#/film/{bench.get_id('ann')}"
    selectors_by_fragment = {
        "#/": "tbody a",
        film: "#attributes select",
        f"{film}/red": "select.grade",
        f"{film}/fields": ".viewer rect",
        f"{film}/live": "#camera",
        f"{film}/report": ".points a",
        "#/lab/rules": "table",
        "#/lab/model": "#active-model",
    }
    with chromium.new_page() as page:
        for fragment, landmark in selectors_by_fragment.items():
            page.goto(bench.url + fragment)
            expect(page.locator(landmark).first).to_be_visible()
            check(fragment)
        bench.show(page, "ann")
        locate_tile(page, bench.list_cells("ann", "blast")[0]).click()
        click(page, "Details")
        check("details")
        page.goto((bench.workspace.directory / "specimens" / f"{bench.get_id('ann')}.html").as_uri())
        check("report")
    assert not violations
