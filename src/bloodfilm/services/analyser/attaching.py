"""Attaching the analyser's counts to films by accession. Patient identifiers are compared, and never copied."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from bloodfilm.domain.details import COUNT_FIELDS, Details
from bloodfilm.domain.edits import EditContext
from bloodfilm.domain.specimen import Specimen
from bloodfilm.interchange.clinical.message import is_date_only
from bloodfilm.services.specimens.patients import PROTECTED_FIELDS, describe_differences
from bloodfilm.store.analyser_results import AnalyserResult
from bloodfilm.store.edits import diff_details
from bloodfilm.store.store import Store

if TYPE_CHECKING:
    from bloodfilm.interchange.clinical.analyser import SampleCounts

MATCH_WINDOW = timedelta(days=3)  # between a result and its film's creation, because labs reuse accessions
RETENTION = timedelta(days=7)
SHORT_ACCESSION_WINDOW = timedelta(hours=12)  # for an accession that may be a counter that restarts each day
_MAX_SHORT_ACCESSION_DIGITS = 4
_RETRACTED_ERROR = "the analyser retracted them"  # stored in `AnalyserResult.error`
_CONTEXT = EditContext(author="Analyser")


def store_counts(store: Store, samples: Iterable[SampleCounts], time: datetime) -> None:
    """Store results that were produced at `time`, durably, and attach those that have a film."""
    iso_time = time.astimezone(UTC).isoformat(timespec="seconds")
    with store.database.transaction(write=True):
        for sample in samples:
            if sample.retraction_id:
                _retract_results(store, sample, iso_time)
            if not sample.retraction_id or sample.error or sample.details.get_known_values().keys() & COUNT_FIELDS:
                store.analyser_results.add(sample.details, sample.error, iso_time, sample.retraction_id)
        attach_counts(store)


def _retract_results(store: Store, sample: SampleCounts, iso_time: str) -> None:
    """Invalidate the sample's earlier results. The retraction is stored too, so that a sealed film gets a note."""
    results = store.analyser_results
    if results.add(sample.details, _RETRACTED_ERROR, iso_time, sample.retraction_id):
        for result in results.list_by_accession(sample.details.accession):
            if result.time <= iso_time and not result.details.list_conflicts(sample.details, PROTECTED_FIELDS):
                results.set_error(result.id, _RETRACTED_ERROR)


def delete_expired_results(store: Store) -> None:
    store.analyser_results.delete_older((datetime.now(UTC) - RETENTION).isoformat(timespec="seconds"))


def attach_counts(store: Store) -> None:
    """Attach each result that now has a film, and detach each that is retracted or no longer fits its film."""
    with store.database.transaction(write=True):
        results_by_accession = defaultdict(list)
        for result in store.analyser_results.list_unsettled():
            results_by_accession[result.details.accession.casefold()].append(result)
        groups = [_AccessionGroup(store, results) for results in results_by_accession.values()]
        for group in groups:  # first, so that a film with a corrected accession has room for its own counts
            group.detach_mismatched()
        for group in groups:
            group.attach_waiting()


def _is_within_window(first_time: str, second_time: str) -> bool:
    return abs(datetime.fromisoformat(first_time) - datetime.fromisoformat(second_time)) <= MATCH_WINDOW


def _may_be_from_another_day(result: AnalyserResult, film: Specimen, stored: Details) -> bool:
    """Whether only a short accession links `result` to `film`, and their times suggest two samples."""
    digits = re.sub(r"\D", "", stored.accession).lstrip("0")
    if len(digits) > _MAX_SHORT_ACCESSION_DIGITS or stored.list_matches(result.details, ("patient_id", "patient_name")):
        return False
    result_time = datetime.fromisoformat(result.time).astimezone()
    if stored.collected and is_date_only(stored.collected):
        return result_time.date().isoformat() != stored.collected
    film_time = datetime.fromisoformat(stored.collected or film.created).astimezone()
    return abs(result_time - film_time) > SHORT_ACCESSION_WINDOW


class _AccessionGroup:
    """The unsettled results that have one accession, oldest first."""

    def __init__(self, store: Store, results: list[AnalyserResult]) -> None:
        self._store = store
        self._results = {result.id: result for result in results}

    def _save(self, result: AnalyserResult) -> None:
        if result != self._results[result.id]:
            self._results[result.id] = result
            self._store.analyser_results.save(result)

    def _set_details(self, specimen_id: str, details: Details) -> None:
        """The edit is not undoable, so that a reviewer's Undo still reverts the reviewer's last edit."""
        if changes := diff_details(self._store.edits.get_details(specimen_id), details):
            self._store.edits.append(specimen_id, changes, _CONTEXT, undoable=False)

    def _has_accession(self, film: Specimen, result: AnalyserResult) -> bool:
        stored = self._store.edits.get_details(film.id)
        return not film.removed and bool(stored.list_matches(result.details, ("accession",)))

    def _describe_mismatch(self, film: Specimen, result: AnalyserResult) -> str:
        """Return why `result` may be another patient's or sample's, or an empty string."""
        stored = self._store.edits.get_details(film.id)
        if fields := stored.list_conflicts(result.details, PROTECTED_FIELDS):
            return f"they have {describe_differences(result.details, stored, fields)}"
        if _may_be_from_another_day(result, film, stored):
            return "they may be of another day's sample with this accession"
        has_rival = any(
            other.error != _RETRACTED_ERROR
            and other.details.list_conflicts(result.details, PROTECTED_FIELDS)
            and not stored.list_conflicts(other.details, PROTECTED_FIELDS)
            and _is_within_window(other.time, film.created)
            for other in self._results.values()
        )
        return "the analyser has this accession for two patients or samples" if has_rival else ""

    def detach_mismatched(self) -> None:
        for result in list(self._results.values()):
            if result.attached_fields is None or result.specimen is None:
                continue
            film = self._store.specimens.get(result.specimen)
            if not result.error and self._has_accession(film, result) and not self._describe_mismatch(film, result):
                continue
            stored = self._store.edits.get_details(film.id)
            unedited_fields = stored.list_matches(result.details, result.attached_fields)
            self._set_details(film.id, replace(stored, **dict.fromkeys(unedited_fields)))
            self._save(replace(result, specimen=None, attached_fields=None, note=""))

    def attach_waiting(self) -> None:
        for result in list(self._results.values()):
            if result.attached_fields is None:
                self._save(self._match_result(result))

    def _match_result(self, result: AnalyserResult) -> AnalyserResult:
        films = [
            film
            for film in map(
                self._store.specimens.get, self._store.analyser_results.find_specimens(result.details.accession)
            )
            if _is_within_window(film.created, result.time) and self._has_accession(film, result)
        ]
        matching_films = [film for film in films if not self._describe_mismatch(film, result)]
        is_retracted = result.error == _RETRACTED_ERROR
        if not films or (is_retracted and not matching_films):
            return replace(result, specimen=None, note="")
        film = max(matching_films or films, key=lambda candidate: (not candidate.sealed, candidate.created))
        if is_retracted and film.sealed:
            return replace(result, specimen=film.id, note="The analyser retracted its counts: check the signed report")
        reason = result.error or self._describe_mismatch(film, result)
        if not reason and len(matching_films) > 1:
            reason = f"{len(matching_films)} films have this accession"
        if not reason and film.sealed:
            counts = tuple(result.details.get_known_values().keys() & COUNT_FIELDS)
            if len(self._store.edits.get_details(film.id).list_matches(result.details, counts)) < len(counts):
                reason = "the film was already signed"
        if reason:
            return replace(result, specimen=film.id, note=f"Analyser's counts not used: {reason}")
        return self._attach_result(result, film)

    def _attach_result(self, result: AnalyserResult, film: Specimen) -> AnalyserResult:
        """A rerun replaces the counts of an earlier run. A count from a person or a sheet stays."""
        stored = self._store.edits.get_details(film.id)
        replaceable_fields = {
            field
            for earlier in self._results.values()
            if earlier.specimen == film.id and earlier.attached_fields and earlier.time <= result.time
            for field in stored.list_matches(earlier.details, earlier.attached_fields)
        }
        differing_fields = stored.list_conflicts(result.details, COUNT_FIELDS)
        kept_fields = [field for field in differing_fields if field not in replaceable_fields]
        counts: dict[str, Any] = {
            field: value
            for field, value in result.details.get_known_values().items()
            if field in COUNT_FIELDS and field not in kept_fields
        }
        merged = stored.merge(Details(**counts))
        if "wbc" in counts and result.details.wbc_corrected is not None and stored.wbc != merged.wbc:
            merged = replace(merged, wbc_corrected=result.details.wbc_corrected)
        if not film.sealed:
            self._set_details(film.id, merged)
        note = ""
        if kept_fields:
            note = f"The analyser gives {describe_differences(result.details, stored, kept_fields)}"
        elif differing_fields:
            note = f"The analyser's rerun set {describe_differences(merged, stored, differing_fields)}"
        return replace(result, specimen=film.id, attached_fields=tuple(counts), note=note)
