"""The messages that a report yields for other systems: their identifiers, statuses and retractions."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta, timezone
from enum import Enum, auto
from itertools import pairwise

from bloodfilm.domain.details import Details
from bloodfilm.domain.report import Report, Signature
from bloodfilm.domain.specimen import Specimen
from bloodfilm.reporting.results import CodedResult, list_results

NAMESPACE = uuid.UUID("b100df11-7c3e-4f5a-9d26-51a0e8c4b7d3")
TEST_TEXT = "A test of the connection from bloodfilm. It holds no result."
_RETRACTED = "Retracted: these results were reported for the wrong patient or accession."


class ResultStatus(Enum):
    PRELIMINARY = auto()
    FINAL = auto()
    AMENDED = auto()  # signed again, with additions only
    CORRECTED = auto()
    WITHDRAWN = auto()  # a result that only an earlier signed version has
    RETRACTED = auto()  # reported for the wrong patient or accession


@dataclass(frozen=True)
class Message:
    """The format-independent content of one HL7 message or FHIR bundle."""

    namespace: str  # prefix of the report's and results' ids; changes only after a retraction
    revision: str  # distinguishes the messages of one namespace
    analysis_id: str
    specimen: Specimen
    report: Report
    status: ResultStatus
    signature: Signature | None
    issued: str  # ISO time of signing, or else of the latest edit, with the lab's UTC offset
    collected: str  # ISO date, ISO time with a UTC offset, or empty
    results: list[tuple[CodedResult, ResultStatus]]
    notes: list[str]

    @property
    def id(self) -> uuid.UUID:
        """Equal for a repeated message, and distinct for any other."""
        return self.derive_id(f"message/{self.revision}")

    @property
    def details(self) -> Details:
        return self.report.details

    @property
    def signers(self) -> tuple[str, ...]:
        return self.signature.signers if self.signature else ()

    @property
    def specimen_name(self) -> str:
        """The name at the time of signing."""
        return self.report.differential.specimen

    @property
    def has_patient(self) -> bool:
        details = self.details
        return any((details.patient_id, details.patient_name, details.birth_date, details.sex))

    @property
    def name_parts(self) -> tuple[str, str]:
        """(family, given), split at a comma or HL7's caret. Without either, `given` is empty."""
        family, _, given = self.details.patient_name.replace("^", ",").partition(",")
        return (family.strip(), given.strip(" ,")) if family.strip() else (self.details.patient_name, "")

    def derive_id(self, key: str) -> uuid.UUID:
        return uuid.uuid5(NAMESPACE, f"{self.namespace}/{key}")


def is_date_only(iso_time: str) -> bool:
    return len(iso_time) <= len(date.min.isoformat())


def build_draft_message(analysis_id: str, specimen: Specimen, report: Report, last_edit_time: str) -> Message:
    """Build the preliminary message of a specimen that has never been signed."""
    return Message(
        namespace=f"{analysis_id}/{specimen.id}",
        revision=f"{last_edit_time}/{report!r}",
        analysis_id=analysis_id,
        specimen=specimen,
        report=report,
        status=ResultStatus.PRELIMINARY,
        signature=None,
        issued=_apply_offset(last_edit_time, None),
        collected=_resolve_collection_time(report.details.collected, None),
        results=[(result, ResultStatus.PRELIMINARY) for result in list_results(report)],
        notes=_list_notes(specimen, "Not signed."),
    )


def build_signed_messages(analysis_id: str, specimen: Specimen, signatures: Sequence[Signature]) -> list[Message]:
    """Build the messages of one signed version. Reads neither the store, the clock nor the lab's settings.

    Args:
        analysis_id: `Store.identity`.
        specimen: Only its `id`, `created` and `drawn` are used.
        signatures: Oldest first, ending with the version to send, which must have a report.

    Returns:
        In delivery order: a retraction, if this version has another patient or accession; then the result.
    """
    message = _build_result_message(analysis_id, specimen, signatures)
    if len(signatures) < 2 or not needs_retraction(*signatures[-2:]):
        return [message]
    previous = _build_result_message(analysis_id, specimen, signatures[:-1])
    retraction = replace(
        previous,
        revision=f"retraction/{message.revision}",
        status=ResultStatus.RETRACTED,
        signature=message.signature,
        issued=message.issued,
        results=[(result, ResultStatus.RETRACTED) for result, _ in previous.results],
        notes=_list_notes(specimen, _RETRACTED),
    )
    return [retraction, message]


def needs_retraction(previous: Signature, current: Signature) -> bool:
    """Whether `current` changes or removes an identifier under which a receiver has filed `previous`."""
    if not previous.report or not current.report:
        return False
    old, new = previous.report.details, current.report.details
    pairs = [(old.patient_id, new.patient_id), (old.accession, new.accession)]
    if not old.patient_id:
        pairs += [(old.patient_name.casefold(), new.patient_name.casefold()), (old.birth_date, new.birth_date)]
    return any(old_value and old_value != new_value for old_value, new_value in pairs)


def _build_result_message(analysis_id: str, specimen: Specimen, signatures: Sequence[Signature]) -> Message:
    signature = signatures[-1]
    if (report := signature.report) is None:
        raise ValueError(f"version {signature.version} of specimen {specimen.id} has no stored report")
    # The index of the first version for the current patient and accession.
    start = max((index for index, pair in enumerate(pairwise(signatures), 1) if needs_retraction(*pair)), default=0)
    earlier_reports = [earlier.report for earlier in signatures[start:-1]]
    results = list_results(report)
    histories = [list_results(earlier) if earlier else [] for earlier in earlier_reports]
    is_refiled = start > 0 or any(not earlier or _alters_context(earlier, report) for earlier in earlier_reports)
    statuses = [
        ResultStatus.CORRECTED
        if is_refiled or any(result not in history for history in histories)
        else ResultStatus.FINAL
        for result in results
    ]
    codes = {result.code for result in results}
    withdrawn = {result.code: result for history in histories for result in history if result.code not in codes}
    # After a retraction, the amendment's reason may name the other patient.
    reason = f"Amended: {signature.reason}" if signature.reason and earlier_reports else ""
    signed_offset, collected_offset = signature.utc_offsets or (None, None)
    return Message(
        namespace=f"{analysis_id}/{specimen.id}" + (f"/v{signatures[start].version}" if start else ""),
        revision=f"v{signature.version}/{signature.time}",
        analysis_id=analysis_id,
        specimen=specimen,
        report=report,
        status=_get_report_status(report, earlier_reports[-1] if earlier_reports else None, len(signatures)),
        signature=signature,
        issued=_apply_offset(signature.time, signed_offset),
        collected=_resolve_collection_time(report.details.collected, collected_offset),
        results=[
            *zip(results, statuses, strict=True),
            *((result, ResultStatus.WITHDRAWN) for result in withdrawn.values()),
        ],
        notes=_list_notes(specimen, reason),
    )


def _alters_context(previous: Report, current: Report) -> bool:
    """Whether a detail that `previous` stated about the patient or the collection has changed."""
    old, new = previous.details, current.details
    return bool(old.list_conflicts(new)) or old.collected not in ("", new.collected) or old.sex not in ("", new.sex)


def _get_report_status(report: Report, previous: Report | None, version_count: int) -> ResultStatus:
    if version_count == 1:
        return ResultStatus.FINAL
    if not previous or _alters_context(previous, report):
        return ResultStatus.CORRECTED
    results = list_results(report)
    is_superset = all(result in results for result in list_results(previous) if result.code != "comment")
    return ResultStatus.AMENDED if is_superset else ResultStatus.CORRECTED


def _to_zone(offset_s: int | None) -> timezone | None:
    return None if offset_s is None else timezone(timedelta(seconds=offset_s))


def _apply_offset(iso_time: str, offset_s: int | None) -> str:
    """Convert an instant to the UTC offset `offset_s`; None means this computer's zone."""
    return datetime.fromisoformat(iso_time).astimezone(_to_zone(offset_s)).isoformat(timespec="seconds")


def _resolve_collection_time(collected: str, offset_s: int | None) -> str:
    """Add the UTC offset `offset_s` to a time that was typed without one; None means this computer's zone."""
    if is_date_only(collected):
        return collected
    time = datetime.fromisoformat(collected)
    if not time.tzinfo:
        time = time.astimezone() if offset_s is None else time.replace(tzinfo=_to_zone(offset_s))
    return time.isoformat(timespec="seconds")


def _list_notes(specimen: Specimen, note: str) -> list[str]:
    notes = ["Drawn images, and no real blood." if specimen.drawn else "", note, "For research use only."]
    return list(filter(None, notes))
