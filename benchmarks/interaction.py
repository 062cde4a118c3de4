"""Latency of the app in Chromium: python benchmarks/interaction.py DATA [keys|suggestions|worklist|photos|live]..."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import print_row
from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

from bloodfilm import synthetic
from bloodfilm.domain.details import Details
from bloodfilm.domain.observation import Observation
from bloodfilm.domain.specimen import Settings
from bloodfilm.inference.model import Model
from bloodfilm.io.images.scenes import Scene
from bloodfilm.io.images.slide import Photo
from bloodfilm.io.images.sources import Source, compute_digest
from bloodfilm.services.delivery.publishing import open_output, publish
from bloodfilm.services.observation.images import observe_photos
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store

COMMAND = [sys.executable, "-m", "bloodfilm"]
CELL_COUNT = 20_000
SUGGESTION_CELL_COUNT = 500
SPECIMEN_COUNT = 2000
PHOTO_COUNT = 30
LIVE_FIELD_COUNT = 60
FIELDS_PER_S = 10
CAMERA_FPS = 30  # at which Chromium plays a file of JPEGs
CAMERA_PX = (1280, 960)
# Measures from each keydown event until the next frame has been painted.
KEY_LATENCY_SCRIPT = """window.delays = [];
addEventListener("keydown", ({ timeStamp }) =>
  requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - timeStamp))));"""
# Types a cell, and measures until the page has painted the server's response, which holds the new suggestions.
SUGGESTION_LATENCY_SCRIPT = """async (key) => {
  await new Promise((resolve) => setTimeout(resolve, 700));
  const startMs = performance.now();
  document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  do await new Promise(requestAnimationFrame); while (document.querySelector("#lines.stale"));
  return performance.now() - startMs;
}"""


@contextmanager
def open_app(out: Path, *flags: str) -> Iterator[tuple[Page, str]]:
    """Start a server for `out`, and yield a blank page and the server's URL."""
    with (
        subprocess.Popen([*COMMAND, "app", out, "--no-browser"], stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu", *flags]) as browser,
    ):
        try:
            page = browser.new_page(viewport={"width": 1600, "height": 900})
            page.set_default_timeout(300_000)
            expect.set_options(timeout=300_000)
            yield page, server.stdout.readline().strip()
        finally:
            server.kill()


def observe_drawn_field(model: Model) -> Observation:
    (observation,) = observe_photos(model, [Scene("", Photo(synthetic.generate_film().pixels))], settings=Settings())
    return replace(observation, landmarks=b"", overview=None)


def add_specimen(store: Store, model: Model, name: str, observation: Observation) -> None:
    specimen = arranging.create_specimen(store, name)
    editing.set_details(store, specimen.id, Details(name, f"Patient {name}", f"A-{name}"))
    file = store.files.get(store.files.add(specimen.id, Source(name, "", digest=compute_digest(name.encode()))))
    store.observations.add(file, model.identity, observation)
    store.observations.finish(file)


def add_large_specimen(out: Path, cell_count: int) -> None:
    """Store copies of a few drawn cells, with noise on their embeddings so that they form groups."""
    model = Model.load()
    field = observe_drawn_field(model)
    rng = np.random.default_rng(0)
    detections = []
    for index in range(cell_count):
        cell = field.detections[rng.integers(8)]
        embedding = (cell.embedding * rng.normal(1, 0.3, cell.embedding.shape)).astype(np.float16)
        detections.append(replace(cell, box=(index % 200 * 200, index // 200 * 200, 130, 130), embedding=embedding))
    with open_output(out) as store:
        add_specimen(store, model, "large", replace(field, detections=detections))
        publish(store)


def measure_keys(data: Path, out: Path) -> None:
    add_large_specimen(out, CELL_COUNT)
    with open_app(out) as (page, address):
        page.add_init_script(KEY_LATENCY_SCRIPT)
        page.goto(address)
        page.locator(".tile.cursor").wait_for()
        page.wait_for_timeout(1500)
        for key in ["ArrowRight", "l", "ArrowDown", "m", "Enter", "z"] * 15:
            page.keyboard.press(key)
            page.wait_for_timeout(200)
        median, p95 = np.percentile(page.evaluate("delays"), [50, 95])
    print_row(f"A key, with {CELL_COUNT:,} cells", f"{median:.0f} ms; 95% within {p95:.0f} ms", "30 ms; 100 ms")


def measure_suggestions(data: Path, out: Path) -> None:
    add_large_specimen(out, SUGGESTION_CELL_COUNT)
    with open_app(out) as (page, address):
        page.goto(address)
        page.locator(".tile.cursor").wait_for()
        delays_ms = [page.evaluate(SUGGESTION_LATENCY_SCRIPT, key) for key in "lmb" * 5]
    print_row(f"New suggestions, with {SUGGESTION_CELL_COUNT} cells", f"{np.median(delays_ms):.0f} ms", "200 ms")


def measure_worklist(data: Path, out: Path) -> None:
    model = Model.load()
    field = observe_drawn_field(model)
    with open_output(out) as store:
        with store.database.transaction(write=True):
            for number in range(SPECIMEN_COUNT):
                add_specimen(store, model, str(number), replace(field, detections=field.detections[:1]))
        publish(store)
    with open_app(out) as (page, address):
        page.goto(address, wait_until="commit")
        seconds = (
            page.wait_for_function("() => document.querySelector('tbody a') && performance.now()").json_value() / 1000
        )
    print_row(f"The worklist of {SPECIMEN_COUNT:,} specimens, first opening", f"{seconds:.2f} s", "1 s")


def measure_photos(data: Path, out: Path) -> None:
    paths = sorted(path for path in (data / "phone" / "images").rglob("*") if path.is_file())[:PHOTO_COUNT]
    (directory := out / "card").mkdir()
    copies = [shutil.copy(path, directory / f"{number}{path.suffix}") for number, path in enumerate(paths)]
    start = time.perf_counter()
    subprocess.run([*COMMAND, "analyze", directory, "-o", out / "command"], capture_output=True, check=True)
    command_s = time.perf_counter() - start
    with open_app(out / "page") as (page, address):
        page.goto(address)
        page.get_by_role("button", name="Add the first specimen").click()
        page.locator("[data-picks=files]").set_input_files(copies)
        start = time.perf_counter()
        page.get_by_role("button", name="Start").click()
        strip = "document.querySelector('[aria-label=Files] .strip')"
        page.wait_for_function(f"() => {strip}?.hidden && document.querySelector('.tile')", polling=50)
        page_s = time.perf_counter() - start
        expect(page.get_by_role("link", name="Fields")).to_have_text(f"Fields{PHOTO_COUNT}")
    ratio = f"{page_s:.1f} s against {command_s:.1f} s: {page_s / command_s:.2f} times"
    print_row(f"{PHOTO_COUNT} phone photos, page against command", ratio, "1.3 times")


def measure_live(data: Path, out: Path) -> None:
    """Feed a fake camera that shows another real field `FIELDS_PER_S` times a second."""
    with (out / "camera.mjpeg").open("wb") as video:
        for path in sorted((data / "bcisc" / "original-images").rglob("*.jpg"))[::3][:LIVE_FIELD_COUNT]:
            field = Image.open(path).resize(CAMERA_PX)
            for _ in range(CAMERA_FPS // FIELDS_PER_S):
                field.save(video, "JPEG", quality=90)
    fakes = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with open_app(out / "page", *fakes, f"--use-file-for-fake-video-capture={video.name}") as (page, address):
        page.goto(address)
        for name in ("Add the first specimen", "Start", "Count live from a camera", "Start the camera"):
            page.get_by_role("button", name=name, exact=True).click()
        stop = page.get_by_role("button", name="Stop the camera")
        stop.wait_for()
        start = time.perf_counter()
        page.wait_for_timeout(1000 * (LIVE_FIELD_COUNT / FIELDS_PER_S - 1))
        with page.expect_response("**/stop_camera*"):
            stop.click()
            stopped = time.perf_counter()
        kept = len(list((out / "page" / "uploads").glob("s*/*.jpg")))
        expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
        expect(page.locator("#tally small")).to_have_text(f"{kept} fields")
        result = (
            f"{kept / (stopped - start):.1f} fields a second, done {time.perf_counter() - stopped:.1f} s after the last"
        )
    print_row("The live count, at {} × {}".format(*CAMERA_PX), result, f"{FIELDS_PER_S} a second")


if __name__ == "__main__":
    benchmarks = {
        "keys": measure_keys,
        "suggestions": measure_suggestions,
        "worklist": measure_worklist,
        "photos": measure_photos,
        "live": measure_live,
    }
    for name in sys.argv[2:] or benchmarks:
        with tempfile.TemporaryDirectory() as work:
            benchmarks[name](Path(sys.argv[1]), Path(work))
