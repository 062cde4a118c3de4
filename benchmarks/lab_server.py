"""`bloodfilm serve` with a large archive and a busy lab: python benchmarks/lab_server.py DATA [WORKSPACE]

WORKSPACE is built if it does not exist, and is kept. By default it is temporary.
"""

import itertools
import random
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Generator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event
from typing import Any

import httpx2
import numpy as np
from common import print_row
from playwright.sync_api import sync_playwright

from bloodfilm import synthetic
from bloodfilm.app.certificates import ensure_certificate
from bloodfilm.domain.accounts import Role
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.details import Details
from bloodfilm.domain.observation import Observation
from bloodfilm.domain.report import Signature
from bloodfilm.domain.specimen import Settings, Status
from bloodfilm.inference.model import Model
from bloodfilm.io import output
from bloodfilm.io.images.scenes import Scene
from bloodfilm.io.images.slide import Photo
from bloodfilm.io.images.sources import Source, compute_digest
from bloodfilm.reporting.tables import build_fragments
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery import publishing
from bloodfilm.services.observation.images import observe_photos
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging
from bloodfilm.services.staff.accounts import add_account
from bloodfilm.store.store import Store

HOST = "127.0.0.1"
PASSWORD = "oil lens tail stain"
SPECIMEN_COUNT = 10_000
UNSIGNED_COUNT = 25
FILMS_PER_PATIENT = 3
FIELD_COUNT = 13  # of 8 white cells each
ANALYSER_RESULT_COUNT = 1000
REVIEWER_COUNT = 5
EDIT_INTERVAL_S = 2.0  # the mean, for each reviewer
EDITS_PER_FILM = 8
BUSY_POLL_INTERVAL_S = 0.4
DURATION_S = 45
BROWSER_LOAD_COUNT = 7
# Measures until the rows are painted, and until the filters have their counts, which need every row.
OPEN_WORKLIST_SCRIPT = """async () => {
  const startMs = performance.now();
  async function measureUntil(condition) {
    do await new Promise(requestAnimationFrame); while (!condition());
    await new Promise((resolve) => setTimeout(resolve));
    return performance.now() - startMs;
  }
  location.hash = "#/";
  const page_worklist_shown = await measureUntil(() => document.querySelector("table.worklist a"));
  const page_worklist_complete = await measureUntil(() => /\\d/.test(document.querySelector(".segments").textContent));
  return { page_worklist_shown, page_worklist_complete };
}"""


def create_specimen(store: Store, number: int) -> str:
    specimen_id = arranging.create_specimen(store, f"A-{number}").id
    patient = number % (SPECIMEN_COUNT // FILMS_PER_PATIENT)
    editing.set_details(store, specimen_id, Details(f"P{patient}", f"Patient {patient}", f"A-{number}"))
    return specimen_id


def add_unsigned_film(store: Store, number: int, model: Model, observation: Observation) -> str:
    specimen_id = create_specimen(store, number)
    for name in (f"{number}-{index}" for index in range(FIELD_COUNT)):
        file = store.files.get(store.files.add(specimen_id, Source(name, "", digest=compute_digest(name.encode()))))
        store.observations.add(file, model.identity, observation)
        store.observations.finish(file)
    return specimen_id


def add_signed_films(store: Store, template: Conclusion, output_directory: Path) -> None:
    """Store delivered films that have the report and the table rows of `template`, but no pictures."""
    summaries = []
    for number in range(UNSIGNED_COUNT, SPECIMEN_COUNT):
        specimen = store.specimens.get(create_specimen(store, number))
        details = store.edits.get_details(specimen.id)
        report = replace(template.report.with_name(specimen.name), details=details)
        signed_at = (datetime.now(UTC) - timedelta(hours=SPECIMEN_COUNT - number)).isoformat(timespec="seconds")
        signature = Signature(1, "Reviewer 0", signed_at, report)
        store.signatures.add(specimen.id, signature, template.token)
        store.deliveries.enqueue(specimen.id, 1, False)
        store.deliveries.record_success(len(summaries) + 1, "archive")
        if number >= SPECIMEN_COUNT - ANALYSER_RESULT_COUNT:
            store.analyser_results.add(replace(details, hb=134), "", datetime.now(UTC).isoformat(timespec="seconds"))
        signed = replace(template, specimen=specimen, status=Status.SIGNED, report=report, signatures=[signature])
        summaries.append(signed.summary)
    stamps, fragments = publishing.compute_stamps(store), build_fragments(template)
    with output.open_transaction(output_directory, output.OutputJob("analysis", store.identity)) as files:
        for summary in summaries:
            store.published.put(summary, stamps[summary.id], fragments)
            for version in (None, 1):
                files.write(publishing.get_page_name(summary.id, version), summary.id.encode())


def build_workspace(output_directory: Path) -> None:
    model = Model.load()
    (observation,) = observe_photos(model, [Scene("", Photo(synthetic.generate_film().pixels))], settings=Settings())
    with publishing.open_output(output_directory) as store:
        for number in range(REVIEWER_COUNT + 1):
            role = Role.SCIENTIST if number else Role.ADMINISTRATOR
            add_account(store, f"reviewer{number}", f"Reviewer {number}", role, PASSWORD)
        with store.database.transaction(write=True):
            observation = replace(observation, landmarks=b"")
            specimen_ids = [add_unsigned_film(store, number, model, observation) for number in range(UNSIGNED_COUNT)]
            add_signed_films(store, conclude(store, specimen_ids[0]), output_directory)
        publishing.publish(store)


class TimedClient(httpx2.Client):
    """A signed-in client that appends each request's duration to `durations_ms`, by route."""

    def __init__(self, url: str, number: int, durations_ms: dict[str, list[float]]) -> None:
        context = ssl.create_default_context(cafile=ensure_certificate(HOST))
        super().__init__(base_url=f"{url}lab/api/", verify=context, timeout=120, trust_env=False)
        self.durations_ms = durations_ms
        self.call("sign_in", username=f"reviewer{number}", password=PASSWORD)

    @contextmanager
    def measure(self, name: str) -> Generator[None]:
        start_s = time.perf_counter()
        yield
        self.durations_ms[name].append(1000 * (time.perf_counter() - start_s))

    def call(self, route: str, **body: object) -> Any:
        with self.measure(route):
            return self.post(route, json=body).raise_for_status().json()

    def fetch(self, route: str, **query: str) -> httpx2.Response:
        with self.measure(route):
            return self.get(route, params=query).raise_for_status()


def review_films(
    client: TimedClient, films: list[tuple[str, list[str]]], worklist_version: str, stop_event: Event
) -> None:
    """Send the page's requests for each (specimen id, cell ids) in turn, and open the worklist between films."""
    generator = random.Random(films[0][0])
    for specimen_id, cell_ids in itertools.cycle(films):
        film = client.fetch("get_film", specimen=specimen_id).json()
        client.call("mark_seen", specimen=specimen_id, cell_ids=cell_ids)
        version = film["version"]
        for cell_id in generator.sample(cell_ids, EDITS_PER_FILM):
            if stop_event.wait(generator.uniform(0, 2 * EDIT_INTERVAL_S)):
                return
            version = client.fetch("get_film", specimen=specimen_id, since=version).json()["version"]
            client.fetch("describe_cell", specimen=specimen_id, cell_id=cell_id)
            changes = {cell_id: {"cell_type": generator.choice(["lymphocyte", "monocyte", "neutrophil"])}}
            context = {"idempotency_key": uuid.uuid4().hex, "client_id": specimen_id}
            with client.measure("edit_and_refresh"):
                client.call("correct_cells", specimen=specimen_id, changes=changes, context=context)
                version = client.fetch("get_film", specimen=specimen_id, since=version).json()["version"]
        client.fetch("count_referrals")
        worklist_version = client.fetch("get_worklist", since=worklist_version).json()["version"]


def analyse_photos(client: TimedClient, paths: list[Path], stop_event: Event) -> float:
    """Upload `paths` to a new specimen, and watch their analysis. Returns the share of polls at which it ran."""
    (specimen_id,) = client.call("create_specimens", specimens=[{}], details={}, idempotency_key=uuid.uuid4().hex)[
        "ids"
    ]
    for index, path in enumerate(paths):
        query = {"specimen": specimen_id, "name": f"{index}{path.suffix}"}
        client.put("upload_file", params=query, content=path.read_bytes()).raise_for_status()
        if index in (len(paths) // 10, len(paths) - 1):
            client.call("start_analysis", specimen=specimen_id)
    version, states = "", []
    while not stop_event.wait(BUSY_POLL_INTERVAL_S):
        film = client.get("get_film", params={"specimen": specimen_id, "since": version}).json()
        version = film["version"]
        states.append(film["run"]["active"])
    client.call("remove_specimen", specimen=specimen_id)
    return float(np.mean(states))


def measure_worklist_pages(url: str, client: TimedClient) -> None:
    """Open the worklist in new tabs of Chromium, which have none of its rows yet."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]) as browser,
    ):
        window = browser.new_context(ignore_https_errors=True)
        window.new_page().wait_for_timeout(3000)  # Chromium's own start-up takes both cores
        window.add_cookies(
            [{"name": name, "value": value, "url": url, "secure": True} for name, value in client.cookies.items()]
        )
        for _ in range(BROWSER_LOAD_COUNT):
            with window.new_page() as page:
                page.goto(f"{url}#/referred")
                page.get_by_role("link", name="Worklist").wait_for()
                page.wait_for_timeout(1000)
                for name, duration_ms in page.evaluate(OPEN_WORKLIST_SCRIPT).items():
                    client.durations_ms[name].append(duration_ms)


def measure_server(data_directory: Path, output_directory: Path) -> None:
    with Store(output_directory) as store:
        specimen_ids = [store.specimens.find_by_name(f"A-{number}").id for number in range(UNSIGNED_COUNT)]
        films = [(id_, store.images.load_cells(id_).cell_ids.tolist()) for id_ in specimen_ids]
        store.published.set_tables_state("", ())  # so that a rewrite of all tables falls within the measurement
    paths = sorted(path for path in (data_directory / "phone" / "images").rglob("*") if path.is_file())
    durations_ms: dict[str, list[float]] = defaultdict(list)
    command = [sys.executable, "-m", "bloodfilm", "serve", output_directory, "--host", HOST, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(8) as pool:
        stop_event = Event()
        try:
            url = server.stdout.readline().strip()
            clients = [TimedClient(url, number, durations_ms) for number in range(REVIEWER_COUNT + 1)]
            version = clients[0].get("get_worklist").json()["version"]
            analysis = pool.submit(analyse_photos, clients[0], paths, stop_event)
            reviews = [
                pool.submit(review_films, client, films[index::REVIEWER_COUNT], version, stop_event)
                for index, client in enumerate(clients[1:])
            ]
            for future in wait([analysis, *reviews], DURATION_S, FIRST_EXCEPTION).done:
                future.result()
            rows = {name: list(values) for name, values in durations_ms.items()}  # before Chromium takes a core
            measure_worklist_pages(url, clients[0])
            stop_event.set()
            print_row("Share of the time that a film was being analysed", f"{analysis.result():.0%}")
            for review in reviews:
                review.result()
        finally:
            stop_event.set()
            server.kill()
    for name, values in sorted((durations_ms | rows).items()):
        median, p95 = np.percentile(values, [50, 95])
        print_row(
            name,
            f"{len(values)} times",
            f"median {median:.0f} ms",
            f"95% within {p95:.0f} ms",
            f"slowest {max(values):.0f} ms",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        workspace_directory = Path(sys.argv[2] if len(sys.argv) > 2 else Path(directory, "lab")).absolute()
        if not workspace_directory.exists():
            build_workspace(workspace_directory)
        measure_server(Path(sys.argv[1]), workspace_directory)
