"""Background workers for delivery, the analyser's counts and scheduled backups. Each polls the store's settings."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from bloodfilm.app.publishing import Publisher
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io import host_lease
from bloodfilm.services.analyser import attaching
from bloodfilm.services.delivery import credentials, sending
from bloodfilm.services.maintenance import backup, erasing
from bloodfilm.store.connections import AnalyserSettings
from bloodfilm.store.store import Store

if TYPE_CHECKING:
    from bloodfilm.services.analyser.receiving import AnalyserListener, DirectoryWatcher

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 1.0
DIRECTORY_POLL_INTERVAL_S = 3.0
BACKUP_RETRY_DELAY_S = 900.0
_EXPIRY_INTERVAL_S = 3600.0
_ERASURE_INTERVAL_S = 60.0
_JOIN_TIMEOUT_S = 1.0  # a task that is cut off is repeated after the next start


class PollingWorker:
    """Runs `task` at intervals on its own thread. `error` describes its last failure, until it next succeeds."""

    def __init__(
        self, task: Callable[[], None], error_prefix: str, interval_s: float, retry_delay_s: float = 0
    ) -> None:
        self.error = ""
        self.is_stopping = False
        self._task = task
        self._error_prefix = error_prefix
        self._interval_s = interval_s
        self._retry_delay_s = retry_delay_s or interval_s
        self._wake_event = threading.Event()
        self.thread = threading.Thread(target=self._run_loop, daemon=True)

    def wake(self) -> None:
        self._wake_event.set()

    def _run_loop(self) -> None:
        while not self.is_stopping:
            try:
                self._task()
                self.error = ""
            except Exception as error:  # every error is reported to the page
                if not isinstance(error, BloodfilmError | OSError) and not self.error:
                    log.exception(self._error_prefix)
                self.error = f"{self._error_prefix}: {error}"
            self._wake_event.wait(self._retry_delay_s if self.error else self._interval_s)
            self._wake_event.clear()


class ConnectionWorkers:
    def __init__(self, store: Store, publisher: Publisher) -> None:
        self._store = store
        self._publisher = publisher
        self._listener: AnalyserListener | None = None
        self._listener_lock = threading.Lock()
        self._watcher: DirectoryWatcher | None = None
        self._attached_version: list[tuple] = []
        self._expiry_time_s = 0.0
        self.is_backup_pending = False  # one is requested or running
        self.delivery = PollingWorker(self._deliver_results, "Results are not being delivered", POLL_INTERVAL_S)
        self.backup = PollingWorker(self._run_backup, "The backup failed", POLL_INTERVAL_S, BACKUP_RETRY_DELAY_S)
        self._analyser_workers = (
            PollingWorker(self.update_listener, "The listener for the analyser cannot start", POLL_INTERVAL_S),
            PollingWorker(self._poll_directory, "The analyser's folder cannot be read", DIRECTORY_POLL_INTERVAL_S),
            PollingWorker(self._attach_counts, "The analyser's counts cannot be attached", POLL_INTERVAL_S),
        )
        self._erasure = PollingWorker(self._finish_erasure, "Erasing a patient is unfinished", _ERASURE_INTERVAL_S)
        lease = PollingWorker(self._renew_lease, "The workspace is not reserved", host_lease.RENEWAL_INTERVAL_S)
        self._workers = (lease, self.delivery, self.backup, self._erasure, *self._analyser_workers)

    def start(self) -> None:
        for worker in self._workers:
            worker.thread.start()

    def wake(self) -> None:
        for worker in self._workers:
            worker.wake()

    def close(self) -> None:
        for worker in self._workers:
            worker.is_stopping = True
        self.wake()
        for worker in self._workers:
            if worker.thread.is_alive():
                worker.thread.join(_JOIN_TIMEOUT_S)
        with self._listener_lock:
            self._close_listener()

    def _renew_lease(self) -> None:
        if self._store.directory:
            host_lease.renew_host_lease(self._store.directory)

    def list_errors(self) -> list[str]:
        """Return the failures that everyone in the lab should see."""
        return [worker.error for worker in self._workers if worker.error]

    def list_analyser_errors(self) -> list[str]:
        listener, watcher = self._listener, self._watcher
        errors = [worker.error for worker in self._analyser_workers]
        errors += [listener.error if listener else "", *(watcher.errors.values() if watcher else ())]
        return list(filter(None, errors))

    def _deliver_results(self) -> None:
        credentials.encrypt_stored_authorization(self._store)
        while not self.delivery.is_stopping and sending.deliver_next(self._store):
            pass

    def _run_backup(self) -> None:
        schedule = self._store.connections.get_active_settings().backup
        if schedule and (self.is_backup_pending or backup.is_backup_due(self._store, schedule, datetime.now(UTC))):
            self.is_backup_pending = True
            try:
                backup.run_scheduled_backup(self._store, schedule)
            finally:
                self.is_backup_pending = False

    def _finish_erasure(self) -> None:
        erasing.finish_erasure(self._store)

    def _get_analyser_settings(self) -> AnalyserSettings:
        return self._store.connections.get_active_settings().analyser

    def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def update_listener(self) -> None:
        """Start, restart or stop the listener, to match the settings. Raises OSError if it cannot listen."""
        with self._listener_lock:
            settings = self._get_analyser_settings()
            if self._listener and self._listener.settings != settings:
                self._close_listener()
            if settings.listen_address and not self._listener and not self.delivery.is_stopping:
                from bloodfilm.services.analyser.receiving import AnalyserListener

                self._listener = AnalyserListener(self._store, settings)

    def _poll_directory(self) -> None:
        if not (settings := self._get_analyser_settings()).directory:
            self._watcher = None
            return
        if not self._watcher or self._watcher.settings != settings:
            from bloodfilm.services.analyser.receiving import DirectoryWatcher

            self._watcher = DirectoryWatcher(self._store, settings)
        self._watcher.poll_directory()

    def _attach_counts(self) -> None:
        """Match again after each revision, since any may give a film its accession."""
        if not self._store.analyser_results.get_latest_time():
            return
        if (version := self._store.database.query("SELECT max(revision) FROM specimens")) != self._attached_version:
            attaching.attach_counts(self._store)
            self._attached_version = version
            self._publisher.schedule()
        if time.monotonic() > self._expiry_time_s:
            attaching.delete_expired_results(self._store)
            self._expiry_time_s = time.monotonic() + _EXPIRY_INTERVAL_S
