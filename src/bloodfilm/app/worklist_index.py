"""The worklist's rows, in order. A row is built again only when its specimen has changed."""

import threading
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from bloodfilm.domain.conclusion import Summary
from bloodfilm.domain.counts import Flag
from bloodfilm.domain.priority import Priority, rank_film, sort_flags
from bloodfilm.domain.specimen import Status, to_natural_sort_key
from bloodfilm.services.conclusion.specimen import MIX_UP_FLAG
from bloodfilm.services.delivery.publishing import compute_stamps
from bloodfilm.store.store import Store


@dataclass(frozen=True, slots=True)
class WorklistRow:
    id: str
    name: str
    patient_name: str
    patient_id: str
    accession: str
    collected: str
    created: str
    drawn: bool
    status: Status
    signed_by: str
    signed_at: str
    priority: Priority
    urgent: bool  # it awaits action: it is urgent and not signed, or it shares a photo with another film
    flags: list[Flag]  # the first one sets `priority`, unless that is routine
    white_cells: int
    missing_file_count: int = 0  # announced, but not uploaded
    pending_file_count: int = 0  # uploaded, but not analysed

    @property
    def is_finished(self) -> bool:
        return self.status is Status.SIGNED and not self.urgent


@dataclass(frozen=True)
class WorklistRows:
    open_rows: list[WorklistRow]  # by urgency, and oldest first among equals
    finished_rows: list[WorklistRow]  # latest signature first
    finished_version: str  # changes with `finished_rows`


def build_row(summary: Summary) -> WorklistRow:
    report = summary.report
    # A signed report's flags are frozen, so a photo that later turns up under another patient is not among them.
    other_flags = [flag for flag in report.flags if flag.code != MIX_UP_FLAG.code]
    report = replace(report, flags=[MIX_UP_FLAG] * bool(summary.mixed_with) + other_flags)
    return WorklistRow(
        id=summary.id,
        name=summary.name,
        patient_name=report.details.patient_name,
        patient_id=report.details.patient_id,
        accession=report.details.accession,
        collected=report.details.collected,
        created=summary.created,
        drawn=summary.drawn,
        status=summary.status,
        signed_by=summary.signed_by,
        signed_at=summary.signed_at,
        priority=report.priority,
        urgent=bool(summary.mixed_with) or (summary.status is not Status.SIGNED and report.priority is Priority.URGENT),
        flags=sort_flags(dict.fromkeys(filter(None, [report.leading_flag, *report.flags]))),
        white_cells=report.differential.white_cells,
    )


def sort_open_rows(rows: Iterable[WorklistRow]) -> list[WorklistRow]:
    def rank_row(row: WorklistRow) -> tuple:
        film_rank = rank_film(next(iter(row.flags), None))
        return not row.urgent, film_rank, row.status is Status.SIGNED, row.created, to_natural_sort_key(row.name)

    return sorted(rows, key=rank_row)


class WorklistIndex:
    """Holds rows and no summaries, which are twenty times as large and would make garbage collection pause."""

    def __init__(
        self,
        store: Store,
        iter_summaries: Callable[[Collection[str]], Iterable[Summary]],
        list_running: Callable[[], list[str]],
    ) -> None:
        """`list_running` gives the ids of the specimens under analysis, whose summaries may lag behind the store."""
        self._list_running = list_running
        self._store = store
        self._iter_summaries = iter_summaries
        self._lock = threading.Lock()
        self._stamps: dict[str, str] = {}
        self._open_rows: dict[str, WorklistRow] = {}  # by specimen id, as is `_finished_rows`
        self._finished_rows: dict[str, WorklistRow] = {}
        self._rows = WorklistRows([], [], "")

    def load_rows(self) -> WorklistRows:
        with self._lock:
            stamps = compute_stamps(self._store)
            stamps |= dict.fromkeys(stamps.keys() & self._list_running(), uuid.uuid4().hex)
            changed_ids = [id_ for id_, stamp in stamps.items() if self._stamps.get(id_) != stamp]
            rows = [build_row(summary) for summary in self._iter_summaries(changed_ids)]
            has_finished_changes = any(row.is_finished for row in rows)
            for specimen_id in [*changed_ids, *(self._stamps.keys() - stamps.keys())]:
                self._open_rows.pop(specimen_id, None)
                has_finished_changes |= bool(self._finished_rows.pop(specimen_id, None))
            for row in rows:
                (self._finished_rows if row.is_finished else self._open_rows)[row.id] = row
            self._stamps = stamps
            self._rows = replace(self._rows, open_rows=sort_open_rows(self._open_rows.values()))
            if has_finished_changes:
                finished_rows = sorted(self._finished_rows.values(), key=lambda row: row.signed_at, reverse=True)
                self._rows = replace(self._rows, finished_rows=finished_rows, finished_version=uuid.uuid4().hex)
            return self._rows

    def clear(self) -> None:
        with self._lock:
            self._stamps = dict.fromkeys(self._stamps, "")
