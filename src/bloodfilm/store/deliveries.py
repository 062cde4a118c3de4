"""The durable queue of messages for the lab's system. Each specimen's messages leave in the order of signing."""

from dataclasses import dataclass
from enum import StrEnum

import msgspec

from bloodfilm.store.connections import Connections
from bloodfilm.store.database import Database, get_current_time

_IS_FIRST_OF_SPECIMEN = "id IN (SELECT min(id) FROM deliveries WHERE state = 'pending' GROUP BY specimen)"


class DeliveryState(StrEnum):
    HELD = "held"  # signed while no destination was set
    PENDING = "pending"
    DELIVERED = "delivered"
    SKIPPED = "skipped"  # by an administrator


@dataclass(frozen=True)
class Delivery:
    id: int
    specimen: str
    version: int  # the signed version that it reports or, for a retraction, that caused it
    is_retraction: bool
    state: DeliveryState
    time: str  # of the last change to `state`
    attempt_count: int
    retry_at: float  # Unix time
    error: str  # of the last attempt
    destination: str  # the address that acknowledged it


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _select(self, condition: str, *values: object) -> list[Delivery]:
        return msgspec.convert(
            self._database.select_rows("deliveries", condition, *values), list[Delivery], strict=False
        )

    def enqueue(self, specimen_id: str, version: int, has_retraction: bool) -> None:
        """Queue a signed version, behind the specimen's earlier ones. Call it in the signing transaction."""
        with self._database.transaction(write=True):
            for is_retraction in (True, False) if has_retraction else (False,):
                sql = (
                    "INSERT INTO deliveries (specimen, version, is_retraction, state, time) VALUES (?, ?, ?, 'held', ?)"
                )
                self._database.execute(sql, specimen_id, version, is_retraction, get_current_time())
            # A receiver that has one version must get the next, even if the destination is unset for a while.
            was_released = self._select("specimen = ? AND state != 'held'", specimen_id)
            if was_released or Connections(self._database).get_settings().destination:
                self._set_state(DeliveryState.PENDING, "state = 'held' AND specimen = ?", specimen_id)

    def _set_state(self, state: DeliveryState, condition: str, *values: object) -> None:
        sql = f"UPDATE deliveries SET state = ?, time = ? WHERE {condition}"
        self._database.execute(sql, state, get_current_time(), *values)

    def release_held(self) -> None:
        self._set_state(DeliveryState.PENDING, "state = 'held'")

    def reset_retry_times(self) -> None:
        self._database.execute("UPDATE deliveries SET retry_at = 0 WHERE state = 'pending'")

    def skip(self, delivery_id: int) -> None:
        """Stop trying a message, so that the specimen's next one can leave."""
        self._set_state(DeliveryState.SKIPPED, "id = ? AND state IN ('held', 'pending')", delivery_id)

    def find_due(self, due_by_s: float, max_retry_at: float) -> Delivery | None:
        """Return the message to attempt next. One beyond `max_retry_at` is due, because the clock was set back."""
        due = self._select(f"{_IS_FIRST_OF_SPECIMEN} AND retry_at NOT BETWEEN ? AND ?", due_by_s, max_retry_at)
        return min(due, key=lambda delivery: delivery.retry_at, default=None)

    def record_failure(self, delivery_id: int, error: str, retry_at: float) -> None:
        sql = "UPDATE deliveries SET attempt_count = attempt_count + 1, error = ?, retry_at = ? WHERE id = ?"
        self._database.execute(sql, error, retry_at, delivery_id)

    def record_success(self, delivery_id: int, destination: str) -> None:
        sql = """UPDATE deliveries SET state = 'delivered', attempt_count = attempt_count + 1, error = '', time = ?,
            destination = ? WHERE id = ?"""
        self._database.execute(sql, get_current_time(), destination, delivery_id)

    def list_by_specimen(self, specimen_id: str) -> list[Delivery]:
        return self._select("specimen = ?", specimen_id)

    def list_pending(self) -> list[Delivery]:
        return self._select("state = 'pending'")

    def list_held_specimens(self) -> list[str]:
        sql = "SELECT DISTINCT specimen FROM deliveries WHERE state = 'held'"
        return [specimen_id for (specimen_id,) in self._database.query(sql)]

    def list_skipped(self) -> list[Delivery]:
        """Return the skipped retractions, and the skipped results that no later message replaces."""
        is_last = "id = (SELECT max(id) FROM deliveries AS later WHERE later.specimen = deliveries.specimen)"
        return self._select(f"state = 'skipped' AND (is_retraction OR {is_last})")
