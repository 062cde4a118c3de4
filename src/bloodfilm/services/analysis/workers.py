"""Worker pools that run jobs in order, a bounded number at a time: threads, processes and Dask."""

import importlib.util
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import cv2

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.version import __version__
from bloodfilm.inference.model import Model


def count_cpus() -> int:
    return os.process_cpu_count() or 1


@dataclass(frozen=True)
class WorkerPool:
    """Threads, processes or a cluster, each of which holds the model."""

    submit: Callable[[Callable, Any], Future]
    size: int
    remote: bool = False

    def map[Item, Done](self, work: Callable[[Model, Item], Done], jobs: Iterable[Item]) -> Iterator[Done]:
        pending: deque[Future] = deque()
        try:
            for job in jobs:
                pending.append(self.submit(work, job))
                if len(pending) > 3 * self.size:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


@contextmanager
def create_thread_pool(model: Model, size: int | None = None) -> Generator[WorkerPool]:
    size = size or min(count_cpus(), 8)
    with ThreadPoolExecutor(size) as pool:
        yield WorkerPool(lambda work, job: pool.submit(work, model, job), size)


MIN_IMAGES_FOR_PROCESSES = 400  # below this, process start-up costs more than GIL contention
MAX_WORKERS = 16
MAX_WINDOWS_PROCESSES = 61  # the limit of ProcessPoolExecutor there
_model_cache: dict[str, Model] = {}  # per worker, by model identity and provider


def _cache_model(model: Model) -> Model:
    cv2.setNumThreads(1)
    cache_key = model.identity + model.provider
    if cache_key not in _model_cache:
        _model_cache.clear()
    return _model_cache.setdefault(cache_key, model)


def _initialize_process(model: Model, parent_pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _cache_model(model)

    def exit_with_parent() -> None:
        wait([parent_pipe])
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_process(function: Callable, job: Any) -> Any:
    return function(next(iter(_model_cache.values())), job)


def _run_on_cluster(model: Model, payload: bytes) -> Any:
    function, job = pickle.loads(payload)
    return function(_cache_model(model), job)


@contextmanager
def open_process_pool(model: Model, worker_count: int) -> Generator[WorkerPool]:
    """Open a pool of processes, which exit with their parent even if it is killed."""
    from loky import ProcessPoolExecutor  # unlike the standard library's, it does not run the caller's script again

    reader, writer = multiprocessing.Pipe(duplex=False)
    options = {"initializer": _initialize_process, "initargs": (model, reader), "env": {"OPENBLAS_NUM_THREADS": "1"}}
    try:
        with reader, writer, ProcessPoolExecutor(worker_count, **options) as pool:
            yield WorkerPool(lambda function, job: pool.submit(_run_in_process, function, job), worker_count)
    except BrokenExecutor as error:
        raise BloodfilmError(
            "a worker died, perhaps for lack of memory; run again with fewer --workers to resume"
        ) from error


def _check_versions(client: Any) -> None:
    """Raise unless the scheduler and all workers run this version; Dask pickles functions by name."""

    def get_version() -> str:  # nested, so that it is pickled by value
        import importlib.util

        return importlib.import_module("bloodfilm").__version__ if importlib.util.find_spec("bloodfilm") else "none"

    for name, version in ({"scheduler": client.run_on_scheduler(get_version)} | client.run(get_version)).items():
        if version != __version__:
            raise BloodfilmError(f"Dask's {name} needs bloodfilm {__version__} installed, and has {version}")


@contextmanager
def open_cluster_pool(model: Model, address: str) -> Generator[WorkerPool]:
    """A Dask cluster whose workers have bloodfilm installed and see the images at the same paths."""
    if importlib.util.find_spec("distributed") is None:
        raise BloodfilmError("--scheduler needs the dask extra: install bloodfilm[dask]")
    from distributed import Client, KilledWorker
    from distributed.comm.addressing import get_address_host_port

    try:
        get_address_host_port(address)  # the client would take half a minute to refuse a malformed one
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BloodfilmError(f"no Dask scheduler answers at {address}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=60)
        except TimeoutError as error:
            raise BloodfilmError(f"the Dask scheduler at {address} has no workers") from error
        _check_versions(client)
        # A task, not scattered data: the scheduler can make it again when a worker dies.
        model_future = client.submit(Model, model.card, model.files, model.provider, pure=False)

        def submit(function: Callable, job: Any) -> Any:
            # As bytes, or Dask would walk through every job in search of tasks.
            return client.submit(_run_on_cluster, model_future, pickle.dumps((function, job)), pure=False)

        try:
            yield WorkerPool(submit, sum(client.nthreads().values()), remote=True)
        except KilledWorker as error:
            raise BloodfilmError("the same images killed several Dask workers; run again to resume") from error
        except CancelledError as error:
            raise BloodfilmError(f"the Dask scheduler at {address} was lost; run again to resume") from error


def open_local_pool(
    model: Model, image_count: int, worker_count: int | None = None
) -> AbstractContextManager[WorkerPool]:
    """Open the fastest kind of pool on this computer for `image_count` images."""
    process_count = worker_count or min(count_cpus(), MAX_WORKERS)
    may_spawn = model.provider == "cpu" and not multiprocessing.current_process().daemon
    if image_count >= MIN_IMAGES_FOR_PROCESSES and process_count > 1 and may_spawn:
        return open_process_pool(model, min(process_count, MAX_WINDOWS_PROCESSES) if os.name == "nt" else process_count)
    return create_thread_pool(model, process_count)


def open_worker_pool(
    model: Model, image_count: int, worker_count: int | None = None, scheduler: str | None = None
) -> AbstractContextManager[WorkerPool]:
    """Open a command's pool. This limits OpenCV to one thread in the whole process, which a library must not do."""
    cv2.setNumThreads(1)
    return open_cluster_pool(model, scheduler) if scheduler else open_local_pool(model, image_count, worker_count)
