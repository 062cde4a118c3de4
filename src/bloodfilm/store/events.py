"""The append-only history of each specimen."""

from dataclasses import replace

from bloodfilm.domain.accounts import Action, Event, get_author
from bloodfilm.store.database import Database, get_current_time


class EventLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self,
        specimen_id: str,
        action: Action,
        detail: str = "",
        *,
        author: str = "",
        time: str = "",
        edit_id: int | None = None,
        reference: str = "",
    ) -> None:
        """Append an event. `author` defaults to the current session's account, and `time` to the current time."""
        sql = "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)"
        origin = (time or get_current_time(), author or get_author())
        self._database.execute(sql, specimen_id, *origin, action, detail, edit_id, reference)

    def add_file(self, specimen_id: str, name: str) -> None:
        """Record a file once: an upload is recorded when it arrives, and its analysis then adds it to the store."""
        detail = f"File {name}"
        if not self._select("specimen = ? AND action = ? AND detail = ?", specimen_id, Action.ADDED, detail):
            self.add(specimen_id, Action.ADDED, detail)

    def _select(self, condition: str, *values: object) -> list[Event]:
        rows = self._database.query(f"SELECT * FROM events WHERE {condition} ORDER BY id", *values)
        return [replace(event := Event(*row), action=Action(event.action)) for row in rows]

    def list_by_specimen(self, specimen_id: str, *actions: Action) -> list[Event]:
        """Return the events of these `actions`, or all if none is given, oldest first."""
        condition = f" AND action IN ({', '.join('?' * len(actions))})" if actions else ""
        return self._select(f"specimen = ?{condition}", specimen_id, *actions)

    def get_latest_id(self, specimen_id: str, action: Action) -> int:
        """Return the id of the specimen's latest event of `action`, or 0."""
        sql = "SELECT coalesce(max(id), 0) FROM events INDEXED BY events_by_specimen WHERE specimen = ? AND action = ?"
        return self._database.query(sql, specimen_id, action)[0][0]

    def list_unresolved(self, action: Action, *resolving_actions: Action) -> list[Event]:
        """Return each active specimen's latest `action`, unless one of `resolving_actions` follows it."""
        placeholders = ", ".join("?" * (1 + len(resolving_actions)))
        condition = f"""action = ? AND EXISTS (SELECT 1 FROM specimens WHERE id = specimen AND NOT removed)
            AND NOT EXISTS (SELECT 1 FROM events AS later INDEXED BY events_by_specimen
                WHERE later.specimen = events.specimen AND later.action IN ({placeholders}) AND later.id > events.id)"""
        return self._select(condition, action, action, *resolving_actions)
