"""HL7 v2.5.1 encoding: one ORU^R01 message in UTF-8."""

import re
import uuid
from collections.abc import Iterator
from datetime import datetime

from bloodfilm.domain.counts import Interpretation, ReferenceInterval
from bloodfilm.domain.details import Sex
from bloodfilm.domain.vocabulary import format_label
from bloodfilm.interchange.clinical.message import TEST_TEXT, Message, ResultStatus, is_date_only
from bloodfilm.reporting.results import PANEL_LOINC, PANEL_NAME, CodedResult, CodedValue, Quantity

SUFFIX = ".hl7"
_SENDER = "bloodfilm"
_LOCAL_SYSTEM = "99BLOODFILM"  # HL7 reserves the prefix 99 for local coding systems
_CONTROL_ID_LENGTH = 20
_ESCAPES = {"\\": "E", "|": "F", "^": "S", "&": "T", "~": "R"}
_NEEDS_ESCAPE = re.compile(r'[\\|^&~\x00-\x1f\x7f-\x9f\u2028\u2029]|^"(?="$)')  # "" alone is HL7's delete marker
_SEXES = {Sex.FEMALE: "F", Sex.MALE: "M", Sex.OTHER: "O", Sex.UNKNOWN: ""}
_RESULT_STATUSES = {
    ResultStatus.PRELIMINARY: "P",
    ResultStatus.FINAL: "F",
    ResultStatus.AMENDED: "C",
    ResultStatus.CORRECTED: "C",
    ResultStatus.WITHDRAWN: "D",
    ResultStatus.RETRACTED: "W",
}
_ORDER_STATUSES = _RESULT_STATUSES | {ResultStatus.RETRACTED: "C"}  # OBR-25's table has no W
_INDETERMINATE_NOTE = "The count cannot tell whether this is within the interval"
_NO_COLLECTION_TIME_NOTE = "The time of collection was not given. The time shown is that of the analysis."


def encode_message(message: Message) -> bytes:
    """Encode the segments, each terminated by a carriage return."""
    notes = [*message.notes, "" if message.collected else _NO_COLLECTION_TIME_NOTE]
    header = _build_msh(message.id, message.issued, message.specimen.drawn)
    segments = [header, *_build_pid(message), _build_obr(message), *_build_notes(notes)]
    for set_id, (result, status) in enumerate(message.results, 1):
        segments += _build_obx(set_id, result, status, message)
    return "\r".join([*segments, _build_spm(message), ""]).encode()


def encode_test_message(message_id: uuid.UUID, time: str) -> bytes:
    """Encode a training message without a patient, which checks a connection."""
    order = {1: "1", 3: "BLOODFILM-TEST", 4: _join_components(PANEL_LOINC, PANEL_NAME, "LN"), 7: _format_time(time)}
    comment = {1: "1", 2: "TX", 3: _join_components("comment", "Comment", _LOCAL_SYSTEM), 5: TEST_TEXT, 11: "F"}
    segments = [_build_segment("OBR", order | {25: "F"}), _build_segment("OBX", comment)]
    return "\r".join([_build_msh(message_id, time, is_training=True), *segments, ""]).encode()


def _escape_text(text: str) -> str:
    def to_sequence(match: re.Match[str]) -> str:
        return "\\" + (_ESCAPES.get(match[0]) or "X" + match[0].encode().hex().upper()) + "\\"

    return _NEEDS_ESCAPE.sub(to_sequence, text)


def _join_components(*texts: str) -> str:
    return "^".join(map(_escape_text, texts)).rstrip("^")


def _build_segment(name: str, fields: dict[int, str]) -> str:
    """`fields` holds escaped values, keyed by their field number."""
    first = 2 if name == "MSH" else 1  # MSH-1 is the separator itself
    return "|".join([name, *(fields.get(number, "") for number in range(first, max(fields) + 1))]).rstrip("|")


def _format_time(iso_time: str) -> str:
    """A date takes MSH-7's zone, which is the lab's. Every time carries its own offset."""
    if is_date_only(iso_time):
        return iso_time.replace("-", "")
    return datetime.fromisoformat(iso_time).strftime("%Y%m%d%H%M%S%z")


def _format_number(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".")


def _get_report_id(message: Message) -> str:
    return message.derive_id("report").hex[:12]


def _build_msh(message_id: uuid.UUID, time: str, is_training: bool) -> str:
    fields = {
        2: "^~\\&",
        3: _SENDER,
        7: _format_time(time),
        9: "ORU^R01^ORU_R01",
        10: message_id.hex[:_CONTROL_ID_LENGTH],
        11: "T" if is_training else "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    return _build_segment("MSH", fields)


def _build_pid(message: Message) -> list[str]:
    """PID-3 and PID-5 are required. They default to the report's id and the name type "unspecified"."""
    if not message.has_patient:
        return []
    details = message.details
    patient_id = details.patient_id
    fields = {
        1: "1",
        3: f"{_escape_text(patient_id)}^^^^MR" if patient_id else f"{_get_report_id(message)}^^^{_SENDER}",
        5: _join_components(*message.name_parts) or "^^^^^^U",
        7: _format_time(details.birth_date),
        8: _SEXES[details.sex],
    }
    return [_build_segment("PID", fields)]


def _build_obr(message: Message) -> str:
    accession = _escape_text(message.details.accession)
    fields = {
        1: "1",
        2: accession,
        3: accession or _join_components(_get_report_id(message), _SENDER),
        4: _join_components(PANEL_LOINC, PANEL_NAME, "LN"),
        7: _format_time(message.collected or message.specimen.created),
        22: _format_time(message.issued),
        24: "HM",
        25: _ORDER_STATUSES[message.status],
    }
    # The principal and the assistant result interpreter.
    fields |= {number: f"&{_escape_text(name)}" for number, name in enumerate(message.signers, 32)}
    return _build_segment("OBR", fields)


def _build_notes(texts: list[str]) -> Iterator[str]:
    for set_id, text in enumerate(filter(None, texts), 1):
        yield _build_segment("NTE", {1: str(set_id), 2: "L", 3: _escape_text(text)})


def _format_interval(interval: ReferenceInterval | None) -> str:
    if interval is None:
        return ""
    if interval.high is None:
        return f">{_format_number(interval.low or 0)}"
    return f"{_format_number(interval.low or 0)}-{_format_number(interval.high)}"


def _build_value_fields(result: CodedResult) -> dict[int, str]:
    """Build the OBX fields that depend on the value's type."""
    value = result.value
    if isinstance(value, Quantity):
        unit = _join_components(value.unit.ucum, value.unit.text, "UCUM")
        return {2: "NM", 5: _format_number(value.value), 6: unit, 7: _format_interval(result.interval)}
    if isinstance(value, CodedValue):
        return {2: "CE", 5: _join_components(value.code, format_label(value.code), _LOCAL_SYSTEM)}
    return {2: "TX", 5: "~".join(map(_escape_text, value.splitlines()))}


def _build_obx(set_id: int, result: CodedResult, status: ResultStatus, message: Message) -> list[str]:
    loinc = (result.loinc, result.name, "LN") if result.loinc else ()
    identifier = _join_components(*loinc, result.code, result.name, _LOCAL_SYSTEM)
    fields = {1: str(set_id), 3: identifier, 11: _RESULT_STATUSES[status], 14: _format_time(message.collected)}
    if status is ResultStatus.WITHDRAWN:
        return [_build_segment("OBX", fields | {2: _build_value_fields(result)[2]})]
    fields |= _build_value_fields(result)
    if status is ResultStatus.RETRACTED:  # W marks the original value as wrong; some receivers skip an empty OBX
        return [_build_segment("OBX", fields)]
    is_indeterminate = result.interpretation == Interpretation.INDETERMINATE  # v2.5.1 has no code for it
    fields[8] = "" if is_indeterminate else result.interpretation
    fields[16] = "~".join(_join_components("", name) for name in message.signers)
    return [_build_segment("OBX", fields), *_build_notes([result.note, _INDETERMINATE_NOTE * is_indeterminate])]


def _build_spm(message: Message) -> str:
    fields = {
        1: "1",
        2: f"{_escape_text(message.details.accession)}^{_get_report_id(message)}&{_SENDER}",
        4: _join_components("BLD", "Whole blood", "HL70487"),
        14: _escape_text(message.specimen_name),
        17: _format_time(message.collected),
    }
    return _build_segment("SPM", fields)
