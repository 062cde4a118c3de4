"""Debounced rewriting of the workspace's tables and reports. Changes are durable in the store before that."""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.store.store import Store

log = logging.getLogger(__name__)

DEBOUNCE_S = 1.0
MAX_DELAY_S = 30.0  # bounds the debounce, which several reviewers would otherwise restart indefinitely
# The tables have rows for every specimen. From this count on, a child process writes them, so that requests do not
# wait for the GIL, and it then rests for `IDLE_FACTOR` times as long as it ran.
MIN_SPECIMENS_FOR_CHILD_PROCESS = 300
IDLE_FACTOR = 30


class Publisher:
    def __init__(self, store: Store) -> None:
        self.error = ""
        self._store = store
        self._condition = threading.Condition()
        self._publish_lock = threading.Lock()
        self._is_thread_running = False
        self._request_times_s: tuple[float, float] | None = None  # of the first and the latest unserved request
        self._idle_until_s = 0.0
        self._is_deferred = False

    def _publish_in_child_process(self) -> None:
        start_s = time.monotonic()
        command = [sys.executable, "-P", "-m", __name__, self._store.database.directory or ""]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise BloodfilmError(process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}")
        self._idle_until_s = time.monotonic() + IDLE_FACTOR * (time.monotonic() - start_s)

    def _publish(self) -> None:
        try:
            with self._publish_lock:
                if self._store.specimens.count_active() >= MIN_SPECIMENS_FOR_CHILD_PROCESS:
                    self._publish_in_child_process()
                else:
                    publish(self._store)
            self.error = ""
        except Exception as error:  # every error is reported to the page
            if not isinstance(error, BloodfilmError | OSError):
                log.exception("Publishing failed")
            self.error = f"The tables and reports in the workspace's folder could not be rewritten: {error}"

    def _wait_until_due(self) -> bool:
        """Take the pending request once it is due. Returns False, which ends the thread, if there is none."""
        with self._condition:
            while self._request_times_s:
                first_s, latest_s = self._request_times_s
                debounce_s = MAX_DELAY_S if self._is_deferred else DEBOUNCE_S
                due_s = max(min(latest_s + debounce_s, first_s + MAX_DELAY_S), self._idle_until_s)
                if due_s <= time.monotonic():
                    self._request_times_s = None
                    return True
                self._condition.wait(due_s - time.monotonic())
            self._is_thread_running = False
            return False

    def _run_loop(self) -> None:
        while self._wait_until_due():
            self._publish()

    @contextmanager
    def defer_rewrites(self) -> Generator[None]:
        """Delay rewrites by MAX_DELAY_S while an analysis outdates them anyway, and schedule one at its end."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
            self.schedule()

    def cancel(self) -> None:
        """Cancel the scheduled rewrite, if any."""
        with self._condition:
            self._request_times_s = None
            self._condition.notify()

    def schedule(self) -> None:
        with self._condition:
            now_s = time.monotonic()
            self._request_times_s = (self._request_times_s[0] if self._request_times_s else now_s), now_s
            if not self._is_thread_running:
                self._is_thread_running = True
                threading.Thread(target=self._run_loop, name="publisher", daemon=True).start()
            self._condition.notify()

    def close(self) -> None:
        self.cancel()
        self._publish()


if __name__ == "__main__":
    try:
        with Store(Path(sys.argv[1])) as child_store:
            publish(child_store)
    except (BloodfilmError, OSError) as child_error:
        sys.exit(str(child_error))
