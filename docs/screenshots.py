"""Generate the manual's screenshots from the synthetic demo: python docs/screenshots.py"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

COMMAND = [sys.executable, "-m", "bloodfilm"]
DOCS_DIRECTORY = Path(__file__).parent
VIEWPORT = {"width": 1366, "height": 820}
REACTION_TIME_MS = 1000  # the page ignores a key for 600 ms after its target changed
ALL_IMAGES_LOADED = "[...document.images].every((image) => image.complete)"


def save_screenshot(page: Page, name: str, height: int = VIEWPORT["height"]) -> None:
    page.mouse.move(0, 0)
    expect(page.locator(".waiting:not(.pill)")).to_have_count(0)
    page.wait_for_function(f"() => {ALL_IMAGES_LOADED}")
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB").crop((0, 0, VIEWPORT["width"], height))
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=8, dither=Image.Dither.NONE).save(
        DOCS_DIRECTORY / name, optimize=True
    )


def wait_for_edit(page: Page) -> None:
    expect(page.locator("#saved")).to_have_text("All saved")
    page.wait_for_timeout(REACTION_TIME_MS)


def review_white_cells(page: Page) -> None:
    """Display every cell, and give each group that has possible blasts its suggested type."""
    while page.get_by_role("button", name="Next", exact=True).is_visible():
        has_seen_all = "Every cell" in page.locator(".left-to-do").inner_text()
        page.keyboard.press("j")
        if has_seen_all:
            page.locator(".group-box", has_text="possible blast").first.locator(".group-actions button").first.click()
        wait_for_edit(page)


def reject_parasite_suspects(page: Page) -> None:
    page.get_by_role("link", name="Parasites").click()
    wait_for_edit(page)
    while page.locator(".verdict.problem").is_visible():
        page.locator(".tile", has_text="Suspect").first.click()
        page.keyboard.press("n")
        wait_for_edit(page)


def capture_screens(page: Page) -> None:
    page.locator("tbody a").first.wait_for()
    save_screenshot(page, "worklist.png", height=400)
    page.get_by_role("link", name="Demo, acute leukaemia").click()
    expect(page.locator("#sentence")).not_to_be_empty()
    save_screenshot(page, "app.png")
    page.get_by_role("link", name="Red cells").click()
    page.get_by_role("region", name="Summary").get_by_role("button", name="Teardrop").click()
    save_screenshot(page, "red-cells.png")
    page.get_by_role("link", name="White cells").click()
    review_white_cells(page)
    reject_parasite_suspects(page)
    page.get_by_role("button", name="Sign…").click()
    while (button := page.locator(".flag-review.undecided").get_by_text("Accept").first).is_visible():
        button.click()
        wait_for_edit(page)
    page.get_by_role("button", name="Blasts are present.").click()
    expect(page.locator(".paper iframe").first.content_frame.locator(".comment")).to_be_visible()
    expect(page.get_by_role("button", name="Sign this report")).to_be_enabled()
    page.locator(".side.signing").evaluate("(panel) => panel.scrollTo(0, 0)")
    save_screenshot(page, "report.png")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        subprocess.run([*COMMAND, "demo", "-o", directory], check=True, capture_output=True)
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        page = browser.new_page(viewport=VIEWPORT)
        page.set_default_timeout(30_000)
        expect.set_options(timeout=30_000)
        with subprocess.Popen(
            [*COMMAND, "app", directory, "--no-browser"], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                page.goto(server.stdout.readline().strip())
                capture_screens(page)
            finally:
                server.kill()


if __name__ == "__main__":
    main()
