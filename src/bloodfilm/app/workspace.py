"""An open workspace: its store, caches of conclusions and summaries, and background workers."""

import hashlib
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

from bloodfilm.app.analysis_queue import AnalysisQueue
from bloodfilm.app.connections import ConnectionWorkers
from bloodfilm.app.live import LiveCounts
from bloodfilm.app.model_adaptation import ModelAdapter
from bloodfilm.app.publishing import Publisher
from bloodfilm.app.uploads import Uploads
from bloodfilm.app.worklist_index import WorklistIndex
from bloodfilm.domain.accounts import Action
from bloodfilm.domain.conclusion import Conclusion, Summary
from bloodfilm.io.host_lease import release_host_lease
from bloodfilm.io.images.slide import Slide
from bloodfilm.io.manifest import STORE_NAME
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.publishing import compute_stamps, load_summary, open_output
from bloodfilm.services.review import originals
from bloodfilm.services.staff.sessions import SessionManager
from bloodfilm.store.database import to_json
from bloodfilm.store.store import Store

MAX_CACHED_SPECIMENS = 12  # with conclusions; above the number of people who review at one time
MAX_CACHED_VERSIONS = 3  # of one specimen; a page that has one of them gets only the changed cells
MAX_CACHED_SUMMARIES = 500
# Concluding holds the store's lock, and each analysed photo outdates the result. So during an analysis a conclusion
# is reused for this many times its computation time, unless a person edits the specimen.
ANALYSIS_REUSE_FACTOR = 8
MAX_RUNNING_SUMMARY_AGE_S = 10  # so much longer, a list uses that conclusion without waiting for a newer one


def compute_digest(*values: object) -> str:
    return hashlib.sha256(to_json(values).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ValidationSummary:
    sheet_name: str
    time: str
    film_count: int
    notes: list[str]


@dataclass(frozen=True)
class ValidationOutput:
    """The latest validation, as the page shows and downloads it."""

    summary: ValidationSummary
    html: str
    archive: bytes


@dataclass
class _ConclusionCache:
    lock: threading.Lock = field(default_factory=threading.Lock)
    conclusions: dict[str, Conclusion] = field(default_factory=dict)  # by cache key, oldest first; never mutated
    last_change_id: int = 0  # of the event of the latest edit that the latest conclusion has
    reusable_until_s: float = 0


def open_store(output_directory: Path, create: bool) -> Store:
    is_new = create and not (output_directory / STORE_NAME).exists()
    return open_output(output_directory.resolve()) if is_new else Store(output_directory)


class Workspace:
    """The store is the only persistent state. The caches here are invalidated by any process's writes."""

    def __init__(self, output_directory: Path, create: bool = False) -> None:
        self.directory = output_directory.resolve()
        self.store = open_store(output_directory, create)
        self.id = compute_digest(self.store.identity, ascii(self.directory))  # a copy gets a different ID
        self.key = ""  # see `Access`
        self.sessions: SessionManager | None = None  # set by `bloodfilm serve`, as is `public_url`
        self.public_url = ""
        self.uploads = Uploads(self.directory)
        self.publisher = Publisher(self.store)
        self.analysis_queue = AnalysisQueue(self.store, self.uploads, self.publisher)
        self.model_adapter = ModelAdapter(self.store, self.directory)
        self.live = LiveCounts(self.store, self.uploads, self.analysis_queue)
        self.connections = ConnectionWorkers(self.store, self.publisher)
        self.validation: ValidationOutput | None = None
        self.worklist = WorklistIndex(self.store, self.iter_summaries, self.analysis_queue.list_running)
        # Each specimen has its own lock, so that concluding a large film does not delay the others.
        self._get_conclusion_cache = lru_cache(MAX_CACHED_SPECIMENS)(lambda specimen_id: _ConclusionCache())
        self._summaries: dict[str, tuple[str, Summary]] = {}  # stamp and summary, by specimen ID, oldest first
        self._summaries_lock = threading.Lock()
        self._open_original = lru_cache(2)(lambda image_id, key: originals.open_original(self.store, image_id))

    def __enter__(self) -> Self:
        self.uploads.delete_stale_files()
        self.connections.start()
        self.publisher.schedule()  # the process may have been killed between an edit and its publication
        return self

    def __exit__(self, *error: object) -> None:
        self.finish()
        self.store.database.close()

    def finish(self) -> None:
        """Stop the background workers, rewrite the tables, and release the host lease."""
        self.connections.close()
        self.analysis_queue.close()
        self.publisher.close()
        release_host_lease(self.directory)

    def clear_caches(self) -> None:
        """Discard everything that was derived from the store. An erased specimen's id can be used again."""
        self._get_conclusion_cache.cache_clear()
        self._open_original.cache_clear()
        with self._summaries_lock:
            self._summaries.clear()
        self.worklist.clear()
        self.validation = None

    def get_store_version(self) -> str:
        """Return a value that changes with any write to the store, by this process or another."""
        return str(self.store.database.query("SELECT data_version, total_changes() FROM pragma_data_version"))

    def _cache_summary(self, stamp: str, summary: Summary) -> None:
        with self._summaries_lock:
            self._summaries.pop(summary.id, None)
            self._summaries[summary.id] = stamp, summary
            if len(self._summaries) > MAX_CACHED_SUMMARIES:
                del self._summaries[next(iter(self._summaries))]

    def load_keyed_conclusion(self, specimen_id: str) -> tuple[str, Conclusion]:
        """Return the conclusion of a specimen that is not removed, after a key that changes with it."""
        cache = self._get_conclusion_cache(specimen_id)
        with cache.lock:
            is_analysing = specimen_id in self.analysis_queue.list_running()
            with self.store.database.transaction():
                specimen = self.store.specimens.get_active(specimen_id)
                cache_key = f"{specimen.version}.{self.store.lab.get_rules_revision()}"
                stamp = compute_stamps(self.store, [specimen_id])[specimen_id]
                last_change_id = self.store.events.get_latest_id(specimen_id, Action.CHANGED)
            start_s = time.monotonic()
            if is_analysing and start_s < cache.reusable_until_s and last_change_id == cache.last_change_id:
                return next(reversed(cache.conclusions.items()))
            if (conclusion := cache.conclusions.get(cache_key)) is None:
                conclusion = conclude(self.store, specimen_id)
                cache.conclusions = dict([*cache.conclusions.items(), (cache_key, conclusion)][-MAX_CACHED_VERSIONS:])
                cache.last_change_id = last_change_id
                cache.reusable_until_s = start_s + ANALYSIS_REUSE_FACTOR * (time.monotonic() - start_s)
                self._cache_summary(stamp, conclusion.summary)
            return cache_key, conclusion

    def load_conclusion(self, specimen_id: str) -> Conclusion:
        return self.load_keyed_conclusion(specimen_id)[1]

    def get_cached_conclusion(self, specimen_id: str, cache_key: str) -> Conclusion | None:
        return self._get_conclusion_cache(specimen_id).conclusions.get(cache_key)

    def load_recent_conclusion(self, specimen_id: str) -> Conclusion:
        """Return the last computed conclusion, even if it is outdated. Image routes need no newer one."""
        conclusions = self._get_conclusion_cache(specimen_id).conclusions
        return next(reversed(conclusions.values()), None) or self.load_conclusion(specimen_id)

    def iter_summaries(self, specimen_ids: Collection[str]) -> Iterator[Summary]:
        """Yield the summary of each of `specimen_ids` that is not removed, in any order."""
        running_ids = self.analysis_queue.list_running()
        for specimen_id, stamp in compute_stamps(self.store, specimen_ids).items():
            cached_stamp, summary = self._summaries.get(specimen_id, ("", None))
            if specimen_id in running_ids:
                expiry_s = self._get_conclusion_cache(specimen_id).reusable_until_s + MAX_RUNNING_SUMMARY_AGE_S
                load = self.load_recent_conclusion if time.monotonic() < expiry_s else self.load_conclusion
                summary = load(specimen_id).summary
            elif summary is None or cached_stamp != stamp:
                self._cache_summary(stamp, summary := load_summary(self.store, specimen_id, stamp))
            yield summary

    def open_original(self, image_id: int) -> Slide | None:
        """Open an image at full resolution, or return None if its file is unavailable."""
        image = self.store.images.get(image_id)
        return (
            self._open_original(image_id, image.key)
            if originals.find_unchanged_path(self.store.files.get(image.file))
            else None
        )
