"""The log of merges, splits, renames, removals and photo assignments, with the state that an undo restores."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from bloodfilm.domain.accounts import Action
from bloodfilm.store.database import Database, from_json, get_current_time, to_json
from bloodfilm.store.events import EventLog
from bloodfilm.store.files import FileState


class ArrangementAction(StrEnum):
    MERGE = "merge"
    SPLIT = "split"
    RENAME = "rename"
    REMOVE = "remove"
    RESTORE = "restore"
    ASSIGN = "assign"


@dataclass(frozen=True)
class SpecimenState:
    """A specimen's state before an arrangement."""

    name: str
    pinned: bool
    removed: bool


@dataclass(frozen=True)
class Arrangement:
    act: ArrangementAction
    description: str
    specimens: dict[str, SpecimenState]  # by id
    files: dict[int, str] = field(default_factory=dict)  # the previous specimen id of each moved file
    edit: int | None = None  # the id of the edit that merged the details and comments
    reassigned: dict[int, tuple[FileState, bool]] = field(default_factory=dict)  # earlier state and `shows_blood`
    swapped: tuple[tuple[int, int], ...] = ()  # pairs of files that exchanged their specimens and paths


class Arrangements:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _add_events(self, arrangement: Arrangement, prefix: str = "") -> None:
        for specimen_id in arrangement.specimens:
            EventLog(self._database).add(specimen_id, Action.CHANGED, prefix + arrangement.description)

    def add(self, arrangement: Arrangement) -> None:
        self._add_events(arrangement)
        self._database.execute(
            "INSERT INTO arrangements (time, record) VALUES (?, ?)", get_current_time(), to_json(arrangement)
        )

    def list_all(self, undone: bool = False) -> list[Arrangement]:
        """Return the active arrangements, or the undone ones if `undone`, oldest first."""
        rows = self._database.query("SELECT record FROM arrangements WHERE undone = ? ORDER BY id", undone)
        return [from_json(record, Arrangement) for (record,) in rows]

    def add_merged_parts(self, specimen_ids: Iterable[str]) -> list[str]:
        """Return `specimen_ids` and the specimens that were merged into them, which keep their details and history."""
        all_ids = dict.fromkeys(specimen_ids)
        for step in reversed(self.list_all()):
            target_id, *part_ids = step.specimens
            if step.act is ArrangementAction.MERGE and target_id in all_ids:
                all_ids |= dict.fromkeys(part_ids)
        return list(all_ids)

    def mark_latest_undone(self) -> None:
        self._add_events(self.list_all()[-1], "Undid: ")
        sql = "UPDATE arrangements SET undone = 1 WHERE id = (SELECT max(id) FROM arrangements WHERE NOT undone)"
        self._database.execute(sql)
