"""Previewing and applying a details sheet, for the command, the Python interface and the app."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum

from bloodfilm.domain.details import COUNT_FIELDS, Details
from bloodfilm.io.tables.detail_fields import DetailsError, validate_details
from bloodfilm.io.tables.sheet import Sheet, SheetRow, UnitQuestion
from bloodfilm.services.review import signing
from bloodfilm.services.review.editing import set_details
from bloodfilm.services.specimens.patients import (
    DISTINCTIVE_FIELDS,
    PROTECTED_FIELDS,
    DetailsIndex,
    describe_differences,
    is_other_sample,
)
from bloodfilm.services.specimens.row_matching import Batch, RowMatcher, RowTargets, normalize_key
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count

BATCH_DURATION = timedelta(hours=12)
MAX_LISTED_NAMES = 200  # in one notice


class RowOutcome(StrEnum):
    SET = "set"
    UNCHANGED = "unchanged"
    REFUSED = "refused"
    UNMATCHED = "unmatched"


@dataclass(frozen=True)
class RowMatch:
    number: int
    key: str
    details: Details
    outcome: RowOutcome
    specimen_id: str = ""
    specimen_name: str = ""
    message: str = ""  # why the row is not used, or which count it replaces
    conflicts: tuple[str, ...] = ()  # with other specimens
    is_invalid: bool = False  # the fault is in the sheet itself


@dataclass(frozen=True)
class SheetPreview:
    rows: list[RowMatch]
    unread_columns: list[str]
    films_without_row: list[str]
    unit_questions: list[UnitQuestion]
    summary: str

    def list_row_notices(self) -> list[str]:
        """Return a sentence for each refusal, replaced count and conflict."""
        notices = []
        for row in self.rows:
            if row.message:
                outcome_text = " were not used" if row.outcome is RowOutcome.REFUSED else " were used"
                notices.append(f"the details of {row.key!r}{outcome_text}: {row.message}")
            notices += [f"{row.specimen_name}: {conflict}" for conflict in row.conflicts]
        return notices

    def list_notices(self) -> list[str]:
        """Return everything that needs a person's attention, followed by the summary. Empty if nothing does."""
        unmatched_keys = [
            repr(row.key) if row.key else f"row {row.number}"
            for row in self.rows
            if row.outcome is RowOutcome.UNMATCHED
        ]
        lists = {
            "these rows match no specimen": list(dict.fromkeys(unmatched_keys)),
            "these specimens have no row": self.films_without_row,
            "these columns were not read": self.unread_columns,
        }
        notices = self.list_row_notices() + [f"{text}: {_join_names(names)}" for text, names in lists.items() if names]
        return [*notices, self.summary] if notices else []


def _join_names(names: list[str]) -> str:
    remainder = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + remainder


def select_batch(store: Store, specimen_ids: Collection[str] | None = None) -> Batch:
    """Return the batch of `specimen_ids`. By default it is the specimens created within 12 hours of the newest."""
    all_ids = [specimen.id for specimen in store.specimens.list_all()]
    if specimen_ids is None:
        specimen_ids = _select_recent(store, all_ids)
    return Batch(list(specimen_ids), earlier_ids=all_ids)


def _select_recent(store: Store, specimen_ids: Collection[str]) -> list[str]:
    """Return those of `specimen_ids` that were created within BATCH_DURATION of the newest."""
    times = {
        specimen.id: datetime.fromisoformat(specimen.created) for specimen in map(store.specimens.get, specimen_ids)
    }
    newest_time = max(times.values(), default=datetime.min)
    return [specimen_id for specimen_id, time in times.items() if newest_time - time <= BATCH_DURATION]


def _merge_row(stored: Details, row: Details) -> Details:
    """A stored identifier keeps its spelling, and a collection date can only gain its time."""
    kept = {field: value for field in PROTECTED_FIELDS if (value := getattr(stored, field))}
    kept["collected"] = max(stored.collected, row.collected, key=len)
    return replace(stored.merge(row), **kept)


class _SheetPlanner:
    """Decides the outcome of each row without writing to the store."""

    def __init__(self, store: Store, sheet: Sheet, batch: Batch, assignments: Mapping[int, str], amend: str) -> None:
        self._store = store
        self._sheet = sheet
        self._batch = batch
        self._writable_ids = {*batch.specimen_ids, *assignments.values()}
        self._amend = amend
        self._index = DetailsIndex(store)
        matcher = RowMatcher(store, sheet, batch, self._index)
        self._targets = {
            row.number: RowTargets(
                [store.specimens.get_active(assigned_id).id for assigned_id in [assignments[row.number]] if assigned_id]
            )
            if row.number in assignments
            else matcher.find_targets(row)
            for row in sheet.rows
        }
        self._rows_by_specimen: dict[str, list[SheetRow]] = defaultdict(list)
        for row in sheet.rows:
            if len(chosen_ids := self._targets[row.number].chosen_ids) == 1:
                self._rows_by_specimen[chosen_ids[0]].append(row)
        self._recent_ids = {*_select_recent(store, self._rows_by_specimen), *assignments.values()}

    def build_preview(self) -> SheetPreview:
        rows = [self._evaluate_row(row) for row in self._sheet.rows]
        questions = {
            row.unit_question.field: row.unit_question
            for row, match in zip(self._sheet.rows, rows, strict=True)
            if row.unit_question and match.is_invalid
        }
        films_without_row = [
            self._get_name(specimen_id)
            for specimen_id in self._batch.specimen_ids
            if specimen_id in self._index.details
            and specimen_id not in self._rows_by_specimen
            and not self._store.signatures.is_sealed(specimen_id)
        ]
        summary = _summarize(rows, len(films_without_row))
        return SheetPreview(rows, self._sheet.unread_columns, films_without_row, list(questions.values()), summary)

    def _get_name(self, specimen_id: str) -> str:
        return self._store.specimens.get(specimen_id).name

    def _evaluate_row(self, row: SheetRow) -> RowMatch:
        match = RowMatch(row.number, row.key, row.details, RowOutcome.REFUSED)
        targets = self._targets[row.number]
        if not targets.chosen_ids:
            return replace(match, outcome=RowOutcome.UNMATCHED)
        if len(targets.chosen_ids) > 1:
            names = _join_names([self._get_name(chosen_id) for chosen_id in targets.chosen_ids])
            message = f"it could mean any of {names}; give each a row under its own name"
            return replace(match, message=row.error or message, is_invalid=bool(row.error))
        (specimen_id,) = targets.chosen_ids
        match = replace(match, specimen_id=specimen_id, specimen_name=self._get_name(specimen_id))
        if error := row.error or self._check_duplicates(row, specimen_id):
            return replace(match, message=error, is_invalid=True)
        stored = self._index.details[specimen_id]
        merged = _merge_row(stored, row.details)
        if refusal := self._check_row(row, match, stored, merged):
            return replace(match, message=refusal)
        if merged == stored:
            return replace(match, outcome=RowOutcome.UNCHANGED)
        self._index.set_details(specimen_id, merged)
        replaced_fields = stored.list_conflicts(merged, COUNT_FIELDS)
        message = (
            f"{match.specimen_name} had {describe_differences(stored, merged, replaced_fields)}"
            if replaced_fields
            else ""
        )
        conflicts = tuple(self._index.find_conflicts(specimen_id, merged))
        return replace(match, outcome=RowOutcome.SET, message=message, conflicts=conflicts)

    def _check_duplicates(self, row: SheetRow, specimen_id: str) -> str:
        other = next((other for other in self._rows_by_specimen[specimen_id] if other.details != row.details), None)
        return f"row {other.number} gives other details for {self._get_name(specimen_id)}" if other else ""

    def _check_row(self, row: SheetRow, match: RowMatch, stored: Details, merged: Details) -> str:
        """Return why the row cannot be applied to its specimen, or an empty string."""
        name = match.specimen_name
        if fields := stored.list_conflicts(row.details, PROTECTED_FIELDS):
            return (
                f"{name} has {describe_differences(stored, row.details, fields)}, so they may be another patient's or "
                "another sample's; if the film's are wrong, correct them under Edit details in the app"
            )
        newer_ids = [
            candidate_id
            for candidate_id in self._targets[row.number].newer_ids
            if candidate_id not in self._rows_by_specimen
        ]
        if newer_id := next(
            (candidate_id for candidate_id in newer_ids if self._index.details[candidate_id] == Details()), ""
        ):
            return f"they are those of the earlier film {name}; call the new film's row {self._get_name(newer_id)}"
        if merged == stored:
            return ""
        if match.specimen_id not in self._writable_ids:
            return f"they are those of {name}, which is not in this batch"
        if match.specimen_id not in self._recent_ids and not stored.list_matches(row.details, DISTINCTIVE_FIELDS):
            is_named_in_full = normalize_key(row.key) == normalize_key(name)
            if not is_named_in_full or is_other_sample(stored, row.details):
                return f"{name} is from an earlier day than the sheet's other films; give it a sheet of its own"
        if self._store.signatures.is_sealed(match.specimen_id) and not self._amend:
            return f"{name} is signed; open an amendment first, in the app or with --amend REASON"
        try:
            validate_details(merged)
        except DetailsError as error:
            return str(error)
        return ""


def _summarize(rows: list[RowMatch], films_without_row_count: int) -> str:
    totals = Counter(row.outcome for row in rows)
    parts = {
        f"{format_count(totals[RowOutcome.UNCHANGED], 'row')} changed nothing": totals[RowOutcome.UNCHANGED],
        f"{format_count(totals[RowOutcome.REFUSED], 'row')} could not be used": totals[RowOutcome.REFUSED],
        f"{format_count(totals[RowOutcome.UNMATCHED], 'row')} matched no specimen": totals[RowOutcome.UNMATCHED],
        f"{format_count(films_without_row_count, 'specimen')} had no row": films_without_row_count,
    }
    first_part = f"New details for {format_count(totals[RowOutcome.SET], 'specimen')}"
    return "; ".join([first_part, *(text for text, total in parts.items() if total)]) + "."


def preview_sheet(
    store: Store,
    sheet: Sheet,
    specimen_ids: Collection[str] | Batch | None = None,
    assignments: Mapping[int, str] | None = None,
    amend: str = "",
) -> SheetPreview:
    """Return what `apply_sheet` would do, without writing anything.

    Args:
        store: The store that holds the specimens.
        sheet: The result of `read_sheet`.
        specimen_ids: The specimens that the sheet is for; see `select_batch`.
        assignments: A person's choice of specimen id by row number. An empty id skips the row.
        amend: The reason for amending the sealed specimens that a row changes. Without it such rows are refused.
    """
    with store.database.transaction():
        batch = specimen_ids if isinstance(specimen_ids, Batch) else select_batch(store, specimen_ids)
        return _SheetPlanner(store, sheet, batch, assignments or {}, amend).build_preview()


def apply_sheet(
    store: Store,
    sheet: Sheet,
    specimen_ids: Collection[str] | Batch | None = None,
    assignments: Mapping[int, str] | None = None,
    amend: str = "",
) -> SheetPreview:
    """Store the rows that `preview_sheet` accepts, in one transaction, and return that preview."""
    with store.database.transaction(write=True):
        preview = preview_sheet(store, sheet, specimen_ids, assignments, amend)
        for row in preview.rows:
            if row.outcome is RowOutcome.SET:
                if store.signatures.is_sealed(row.specimen_id):
                    signing.open_amendment(store, row.specimen_id, amend)
                set_details(store, row.specimen_id, _merge_row(store.edits.get_details(row.specimen_id), row.details))
    return preview
