"""Fixtures and helpers for tests of the running app: a workspace, a server and a browser.

Test files import this module, and name it as a plugin for its fixtures. PYTEST_DONT_REWRITE
"""

import os
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
import pytest
from conftest import run_cli, save_image
from playwright.sync_api import expect, sync_playwright
from reviewer import clear_film_obstacles

from bloodfilm import synthetic
from bloodfilm.app.server import open_server
from bloodfilm.app.workspace import Workspace
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import editing, signing

# The headless shell is the same engine without a browser's own interface, and opens pages much faster.
CHROMIUM_COMMANDS = ("chromium-headless-shell", "chromium", "google-chrome")
CHROMIUM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, CHROMIUM_COMMANDS)), None)
TIMEOUT_MS = 60_000  # per wait, with headroom for an analysis on a slow shared core
PROBE_PATH = "/network-probe"
LAPTOP_VIEWPORT = {"width": 1366, "height": 680}
SHEET = """specimen,patient_name,patient_id,accession,collected,wbc,wbc_corrected,rbc
ann,Ann Example,P1,A-100,2026-03-02,20,no,4.1
bob,Bob Sample,P2,A-200,2026-03-03,6,no,4.9
"""
FILMS = {
    "ann": (["blast", "neutrophil", "neutrophil", "lymphocyte"], ["blast", "neutrophil", "monocyte", "blast"]),
    "bob": (["neutrophil", "lymphocyte", "neutrophil"], ["neutrophil", "monocyte"]),
}
expect.set_options(timeout=TIMEOUT_MS)


def write_drawn_photos(directory, fields, seed):
    """Write a photo for each list of types, and return their paths."""
    films = [synthetic.generate_film((90, 70), 0.125, types, seed=seed + index) for index, types in enumerate(fields)]
    return [save_image(film.pixels, directory / f"{number}.jpg", quality=92) for number, film in enumerate(films, 1)]


@dataclass
class App:
    workspace: Workspace
    url: str
    http: httpx.Client  # for the routes, with the token

    @property
    def store(self):
        return self.workspace.store

    def get_id(self, name):
        return self.store.specimens.find_by_name(name).id

    def conclude(self, name):
        return conclude(self.store, self.get_id(name))

    def list_cells(self, name, cell_type=None):
        return [cell for cell in self.conclude(name).cells.counted.records() if cell_type in (None, cell.cell_type)]

    def post(self, route, status=200, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def sign(self, name):
        """Sign a film as it is, with its blasts confirmed and its other possible blasts typed as lymphocytes."""
        specimen_id = self.get_id(name)
        if changes := {cell.cell_id: {"cell_type": "blast"} for cell in self.list_cells(name, "blast")}:
            editing.correct_cells(self.store, specimen_id, changes)
        if undecided_ids := signing.list_undecided_blasts(self.conclude(name)):
            editing.correct_cells(self.store, specimen_id, {id_: {"cell_type": "lymphocyte"} for id_ in undecided_ids})
        editing.mark_viewed(self.store, specimen_id, [cell.cell_id for cell in self.list_cells(name)])
        clear_film_obstacles(self.store, specimen_id)
        signing.sign_specimen(self.store, specimen_id, "Reviewer", self.conclude(name).token)

    def get_types(self, name):
        return {cell.cell_id: cell.cell_type for cell in self.conclude(name).cells.records()}

    def show(self, page, name, tab="white"):
        page.goto(f"{self.url}#/film/{self.get_id(name)}/{tab}")
        expect(page.locator(".identity h1")).to_be_visible()
        if tab == "white":
            expect(page.locator(".tile.cursor")).to_be_visible()


@pytest.fixture(scope="session")
def two_patients(tmp_path_factory):
    """An analysis with its photos inside it. Ann has three blasts, and Bob none."""
    out = tmp_path_factory.mktemp("patients") / "out"
    for index, (name, fields) in enumerate(FILMS.items()):
        write_drawn_photos(out / "photos" / name, fields, 700 + 10 * index)
    (out / "details.csv").write_text(SHEET)
    run_cli("analyze", out / "photos", "-o", out, "--details", out / "details.csv")
    return out


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Redirect the app's user data directory into `tmp_path`."""
    for name in ("XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "data"))
    return tmp_path / "data" / "bloodfilm"


@pytest.fixture
def serve_app(data_directory):
    """Return a function that serves an output directory from a thread of this process."""
    with ExitStack() as stack:

        def start(out):
            workspace = stack.enter_context(Workspace(out, create=True))
            server = stack.enter_context(open_server(workspace))
            thread = threading.Thread(target=server.run, args=([server.listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            routes = f"http://127.0.0.1:{server.access.port}/{server.access.token}/api/"
            http = stack.enter_context(httpx.Client(base_url=routes, timeout=90, trust_env=False, verify=False))
            return App(workspace, server.access.url, http)

        yield start


@pytest.fixture
def bench(serve_app, two_patients, tmp_path):
    return serve_app(shutil.copytree(two_patients, tmp_path / "workspace"))


@pytest.fixture(scope="module")
def driver():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("no Chromium; set CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright


@contextmanager
def open_window(browser_type, **options):
    """Launch a browser and yield a context, which is far slower than opening a page in one."""
    with browser_type.launch(**options) as browser, browser.new_context(viewport=LAPTOP_VIEWPORT) as window:
        window.set_default_timeout(TIMEOUT_MS)
        yield window


@pytest.fixture(scope="module")
def chromium(driver):
    with open_window(driver.chromium, executable_path=CHROMIUM, args=["--disable-gpu"]) as window:
        window.new_page()  # keeps it open
        yield window


def open_monitored_page(window):
    """Yield a page, and fail if it raises an error or sends a request to another host."""
    errors = []
    with window.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        local_prefixes = ("http://127.0.0.1:", "data:", "blob:", "file:")
        page.on("request", lambda request: request.url.startswith(local_prefixes) or errors.append(request.url))
        yield page
    assert not errors, errors


@pytest.fixture
def tab(chromium):
    yield from open_monitored_page(chromium)


def intercept_requests(page, url, handler):
    """Call `page.route`, and return once Chromium applies it.

    The renderer learns of interception asynchronously, and handles input first. A request that a key triggers just
    after `page.route` can therefore reach the server, without even a "request" event.
    """
    page.route(url, handler)
    if page.url != "about:blank":
        page.route(f"**{PROBE_PATH}", lambda route: route.fulfill(status=204))
        wait_for_probe_status(page, 204)


def block_requests(page, url):
    """Make the requests that match `url` fail as if the server were stopped."""
    intercept_requests(page, url, lambda route: route.abort())


def disconnect_network(page):
    """Take the page's context offline, and return once its requests fail."""
    page.context.set_offline(True)
    wait_for_probe_status(page, 0)


def wait_for_probe_status(page, expected_status):
    """Request `PROBE_PATH` until the response has `expected_status`, where 0 denotes a network error."""
    script = "(path) => fetch(path).then((response) => response.status, () => 0)"
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while (status := page.evaluate(script, PROBE_PATH)) != expected_status:
        assert time.monotonic() < deadline, f"{PROBE_PATH} has status {status}, expected {expected_status}"


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def locate_count(page, cell_type):
    return page.locator(f"#lines [data-type='{cell_type}'] .count")


def locate_tile(page, cell):
    return page.locator(f"#{cell.cell_id}")


def get_cursor_id(page):
    return page.locator(".tile.cursor").get_attribute("id")


def wait_for_inspector(page):
    expect(page.locator("#sentence")).not_to_be_empty()
    expect(page.locator("#attributes")).not_to_contain_class("waiting")


def wait_until_saved(page):
    expect(page.locator("#saved")).to_have_text("All saved")
