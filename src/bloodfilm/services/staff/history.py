"""A film's history as people read it."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from bloodfilm.domain.accounts import Action, Event, get_author
from bloodfilm.services.review.editing import describe_changes
from bloodfilm.store.store import Store

REPEAT_INTERVAL = timedelta(minutes=10)


@dataclass(frozen=True)
class HistoryEntry:
    time: str
    author: str
    action: Action
    detail: str


def record_activity(store: Store, specimen_id: str, action: Action, detail: str = "") -> None:
    """Record a continuous activity, such as viewing, at most once per author and `REPEAT_INTERVAL`."""
    start = datetime.now(UTC) - REPEAT_INTERVAL
    with store.database.transaction(write=True):
        if not any(
            (event.author, event.detail) == (get_author(), detail) and datetime.fromisoformat(event.time) > start
            for event in store.events.list_by_specimen(specimen_id, action)
        ):
            store.events.add(specimen_id, action, detail)


def _describe_event(store: Store, event: Event) -> str:
    if event.edit_id:
        return " ".join(filter(None, (event.detail, describe_changes(store.edits.list_all_changes(event.edit_id)))))
    if event.action is Action.TELEPHONED:
        return f"{event.detail} (at {datetime.fromisoformat(event.reference):%Y-%m-%d %H:%M %z})"
    return event.detail


def list_history(store: Store, specimen_id: str) -> list[HistoryEntry]:
    """Return the history of a specimen and of those merged into it, oldest first, without empty edits."""
    entries: dict[int, HistoryEntry] = {}  # by event id
    with store.database.transaction():
        for specimen in map(store.specimens.get, store.arrangements.add_merged_parts([specimen_id])):
            for event in store.events.list_by_specimen(specimen.id):
                if (detail := _describe_event(store, event)) or event.action is not Action.CHANGED:
                    detail = detail if specimen.id == specimen_id else f"{detail} (on {specimen.name})".lstrip()
                    entries[event.id] = HistoryEntry(event.time, event.author, event.action, detail)
    return [entries[event_id] for event_id in sorted(entries)]
