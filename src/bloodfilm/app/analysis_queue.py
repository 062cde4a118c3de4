"""Background analysis of specimens' pending files, one specimen at a time."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from bloodfilm.app.publishing import Publisher
from bloodfilm.app.uploads import Uploads
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.inference.model import Model
from bloodfilm.io.images.discovery import Discovery, discover_sources
from bloodfilm.services.analysis.runner import AnalysisRequest, run_analysis
from bloodfilm.services.analysis.workers import WorkerPool, create_thread_pool
from bloodfilm.store.files import FileState
from bloodfilm.store.store import Store

log = logging.getLogger(__name__)


@dataclass
class _AnalysisJob:
    """One queued analysis of a specimen."""

    has_started: bool = False
    done: int = 0  # files
    total: int = 0
    cancel: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class AnalysisProgress:
    active: bool
    done: int
    total: int
    waiting: int  # pending files for which no job is queued
    problem: str  # the error that ended the last job
    missing: list[str]  # names of announced files that have not arrived


class AnalysisQueue:
    def __init__(self, store: Store, uploads: Uploads, publisher: Publisher) -> None:
        self.worker_count: int | None = None  # threads; None for the default
        self._store = store
        self._uploads = uploads
        self._publisher = publisher
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "analysis")
        self._jobs: dict[str, list[_AnalysisJob]] = {}  # by specimen ID: the running job, and at most one queued
        self._errors: dict[str, str] = {}

    def start(self, specimen_id: str) -> None:
        """Queue a job for the specimen's pending files, unless one is queued already."""
        with self._lock:
            jobs = self._jobs.setdefault(specimen_id, [])
            if all(job.has_started or job.cancel.is_set() for job in jobs):
                jobs.append(_AnalysisJob())
                self._executor.submit(self._run_job, specimen_id, jobs[-1])

    def cancel(self, specimen_id: str) -> None:
        with self._lock:
            for job in self._jobs.get(specimen_id, ()):
                job.cancel.set()

    def close(self) -> None:
        for specimen_id in list(self._jobs):
            self.cancel(specimen_id)
        self._executor.shutdown()

    def _get_current_job(self, specimen_id: str) -> _AnalysisJob | None:
        return next(
            (job for job in self._jobs.get(specimen_id, ()) if job.has_started or not job.cancel.is_set()), None
        )

    def list_running(self) -> list[str]:
        with self._lock:
            return [specimen_id for specimen_id in self._jobs if self._get_current_job(specimen_id)]

    def get_progress(self, specimen_id: str) -> AnalysisProgress:
        with self._lock:
            job = self._get_current_job(specimen_id)
        missing = self._store.files.list_missing(specimen_id)
        if job:
            return AnalysisProgress(True, job.done, job.total, 0, "", missing)
        pending_count = len(self._list_pending_paths(specimen_id))
        return AnalysisProgress(False, 0, 0, pending_count, self._errors.get(specimen_id, ""), missing)

    def _list_pending_paths(self, specimen_id: str) -> set[Path]:
        pending = [
            Path(file.path)
            for file in self._store.files.list_for_specimen(specimen_id)
            if file.state is FileState.PENDING
        ]
        return {*pending, *self._uploads.list_pending(specimen_id)}

    def _discover_files(self, specimen_id: str, paths: set[Path]) -> Discovery:
        """Group `paths`. The whole upload directory is scanned, to distinguish a slide from its data files."""
        directory = self._uploads.get_directory(specimen_id)
        roots = {directory if path.is_relative_to(directory) else path for path in paths}
        discovery = discover_sources(sorted(roots))
        pending_paths = set(map(str, paths))
        groups = [
            replace(group, sources=[file for file in group.sources if file.path in pending_paths])
            for group in discovery.groups
        ]
        return Discovery([group for group in groups if group.sources], self._store.files.get_unreachable_paths())

    def _create_workers(self, model: Model, file_count: int) -> AbstractContextManager[WorkerPool]:
        return create_thread_pool(model, self.worker_count)

    def _analyse(self, specimen_id: str, job: _AnalysisJob) -> None:
        def report_progress(done: float, total: int) -> None:
            job.done = int(done)
            job.total = total

        if job.cancel.is_set() or not (paths := self._list_pending_paths(specimen_id)):
            return
        with self._publisher.defer_rewrites():
            request = AnalysisRequest(self._discover_files(specimen_id, paths), specimen=specimen_id)
            run_analysis(self._store, request, report_progress, job.cancel, self._create_workers)
        self._uploads.mark_processed(specimen_id, paths)  # they are in the store now, even if the job was cancelled

    def _run_job(self, specimen_id: str, job: _AnalysisJob) -> None:
        with self._lock:
            job.has_started = True
        self._errors.pop(specimen_id, None)
        try:
            self._analyse(specimen_id, job)
        except Exception as error:  # every error is reported to the page
            if not isinstance(error, BloodfilmError | OSError):
                log.exception("The analysis failed")
            self._errors[specimen_id] = str(error) or "out of memory"
        with self._lock:
            self._jobs[specimen_id] = [other for other in self._jobs[specimen_id] if other is not job]
