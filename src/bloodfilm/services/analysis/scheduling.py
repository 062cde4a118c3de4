"""Observing files into a store. A kill loses at most the last second of photos, or the current slide or video."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

from bloodfilm.detection.scale import BY_SPECIMEN, compute_expected_scales
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.domain.specimen import Settings
from bloodfilm.inference.model import Model
from bloodfilm.io.images.kinds import FileKind
from bloodfilm.io.images.scenes import Scene, iter_scenes
from bloodfilm.io.images.slide import Photo
from bloodfilm.io.images.sources import Source, check_unchanged
from bloodfilm.services.analysis.workers import WorkerPool, create_thread_pool
from bloodfilm.services.observation.images import FileObservation, observe_files, observe_photos, observe_slide
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.observations import compute_image_key
from bloodfilm.store.store import Store

MAX_JOB_BYTES = 2_000_000
MAX_JOB_FILES = 32
COMMIT_INTERVAL_S = 1.0
_log = logging.getLogger(__name__)


class RunCancelledError(Exception):
    """The run was cancelled. Completed work is stored."""


@dataclass(frozen=True)
class ObservationTask:
    file: StoredFile
    source: Source


def split_into_jobs(
    tasks: Iterable[ObservationTask], max_files: int = MAX_JOB_FILES
) -> Iterator[list[ObservationTask]]:
    """Batch small files, so that the cost of dispatching a job is negligible."""
    job = []
    size = 0
    for task in tasks:
        job.append(task)
        size += task.source.size_bytes
        if size >= MAX_JOB_BYTES or len(job) >= max_files:
            yield job
            job = []
            size = 0
    if job:
        yield job


def _uses_common_scale(result: FileObservation) -> bool:
    return [image.record.scale_source for image in result.images] == [BY_SPECIMEN]


@dataclass(frozen=True)
class Observer:
    """Observes files with one model and one choice of settings."""

    store: Store
    model: Model
    settings: Settings
    workers: WorkerPool
    advance: Callable[[float], None]  # takes the number of files completed since its last call
    cancel: Event

    def observe(self, tasks: Sequence[ObservationTask]) -> None:
        self._observe_photos([task for task in tasks if task.source.kind not in (FileKind.SLIDE, FileKind.VIDEO)])
        for task in tasks:
            if task.source.kind in (FileKind.SLIDE, FileKind.VIDEO):
                self._observe_streaming(task)

    def reobserve_scale_outliers(self, specimen_id: str, sources: Mapping[int, Source]) -> None:
        """Observe again the photos whose scale disagrees with the specimen's. `sources` is keyed by file id."""
        images = self.store.images.list_by_specimen(specimen_id)
        by_scale = defaultdict(list)
        for image, expected_um_per_px in zip(
            images, compute_expected_scales([image.record for image in images]), strict=True
        ):
            if expected_um_per_px and image.file in sources and not image.part:
                by_scale[expected_um_per_px].append(
                    ObservationTask(self.store.files.get(image.file), sources[image.file])
                )
        for expected_um_per_px, tasks in by_scale.items():
            for results in self._run_jobs(tasks, expected_um_per_px):
                self._commit([(task, result) for task, result in results if _uses_common_scale(result)])
                self._check_cancel()

    def _check_cancel(self) -> None:
        if self.cancel.is_set():
            raise RunCancelledError

    def _finish(self, file: StoredFile, error: str) -> None:
        with self.store.database.transaction(write=True):
            self.store.observations.finish(file, error)
            if not (error and file.state is FileState.FAILED and file.error == error):
                self.store.specimens.revise(file.specimen)
        _log.debug("%s: %s", file.name, error or "observed")

    def _commit(self, results: list[tuple[ObservationTask, FileObservation]]) -> None:
        with self.store.database.transaction(write=True):
            for task, result in results:
                self.store.observations.begin(task.file)
                for observation in result.images:
                    self.store.observations.add(task.file, self.model.identity, observation)
                self._finish(task.file, result.error)

    def _run_jobs(
        self, tasks: list[ObservationTask], expected_um_per_px: float | None = None
    ) -> Iterator[list[tuple[ObservationTask, FileObservation]]]:
        """Yield the results of one job at a time."""
        max_files = min(MAX_JOB_FILES * (2 if self.workers.remote else 1), len(tasks) // (4 * self.workers.size) + 1)
        jobs = list(split_into_jobs(tasks, max_files))
        work = partial(observe_files, settings=self.settings, expected_um_per_px=expected_um_per_px)
        results = self.workers.map(work, ([task.source for task in job] for job in jobs))
        return (list(zip(job, job_results, strict=True)) for job, job_results in zip(jobs, results, strict=True))

    def _observe_photos(self, tasks: list[ObservationTask]) -> None:
        uncommitted: list[tuple[ObservationTask, FileObservation]] = []
        committed_at = time.monotonic()
        for results in self._run_jobs(tasks):
            uncommitted += results
            self.advance(len(results))
            if self.cancel.is_set():
                break
            if time.monotonic() - committed_at > COMMIT_INTERVAL_S:
                self._commit(uncommitted)
                uncommitted = []
                committed_at = time.monotonic()
        self._commit(uncommitted)
        self._check_cancel()

    def _observe_streaming(self, task: ObservationTask) -> None:
        """Store a file's observations incrementally, so that memory use is independent of its size."""
        self._check_cancel()
        self.store.observations.begin(task.file)
        error = ""
        reported_fraction = 0.0

        def advance(fraction: float) -> None:
            nonlocal reported_fraction
            fraction = min(fraction, 1 - reported_fraction)
            reported_fraction += fraction
            self.advance(fraction)
            self._check_cancel()

        with create_thread_pool(self.model, None if self.workers.remote else self.workers.size) as local_workers:
            try:
                (self._observe_video if task.source.kind is FileKind.VIDEO else self._observe_slides)(
                    task, local_workers, advance
                )
                check_unchanged(task.source)
            except UnreadableImageError as read_error:
                error = str(read_error)
        self._finish(task.file, error)
        self.advance(1 - reported_fraction)

    def _observe_slides(
        self, task: ObservationTask, local_workers: WorkerPool, advance: Callable[[float], None]
    ) -> None:
        observations = self.store.observations
        for scene in iter_scenes(task.source.path):
            workers = self.workers if self.workers.remote and not isinstance(scene.slide, Photo) else local_workers

            def map_tiles(work: Callable, grid: list, workers: WorkerPool = workers) -> Iterator:
                for part in workers.map(work, grid):
                    advance(1 / len(grid))
                    yield part

            image_id = observations.add_image(task.file, scene.part)
            store_cells = partial(
                observations.add_cells, image_id, compute_image_key(task.file, scene.part), self.model.identity
            )
            observation = observe_slide(self.model, scene, self.settings, store_cells, map_tiles)
            observations.complete_image(task.file, image_id, self.model.identity, observation)

    def _observe_video(
        self, task: ObservationTask, local_workers: WorkerPool, advance: Callable[[float], None]
    ) -> None:
        from bloodfilm.io.images.video import iter_frames
        from bloodfilm.registration.frame_selection import select_frames

        read_errors = []

        def iterate_frames() -> Iterator[list[Scene]]:
            try:
                for frame in select_frames(iter_frames(Path(task.source.path))):
                    yield [Scene(str(frame.number), Photo(frame.pixels))]
            except UnreadableImageError as error:  # raised after the frames before it have been observed
                read_errors.append(error)

        for (observation,) in local_workers.map(partial(observe_photos, settings=self.settings), iterate_frames()):
            self.store.observations.add(task.file, self.model.identity, observation)
            advance(0)
        if read_errors:
            raise read_errors[0]
