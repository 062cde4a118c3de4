"""Parsing an analyser's HL7 v2 result messages (ORU^R01) into blood counts by accession."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import hl7

from bloodfilm.domain.details import COUNT_FIELDS, FIELD_LABELS, Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.tables.detail_fields import MAX_TEXT_LENGTH, DetailsError, parse_details

MAX_DELIMITER_COUNT = 1_000_000  # the parser allocates an object for each field and component
_CODES = {  # LOINC, then the local codes that analysers use
    "wbc": ("6690-2", "26464-8", "WBC"),
    "rbc": ("789-8", "26453-1", "RBC"),
    "hb": ("718-7", "59260-0", "HGB", "HB"),
    "mcv": ("787-2", "30428-7", "MCV"),
    "plt": ("777-3", "26515-7", "PLT"),
}
_FIELDS = {code: field for field, codes in _CODES.items() for code in codes}
_RETRACTED_STATUSES = ("D", "W")  # OBX-11: deleted, or wrong
_VOID_STATUSES = ("I", "N", "X")  # OBX-11: pending, not asked, or not obtained
_NON_PATIENT_MODES = ("D", "Q", "T")  # MSH-11: debugging, Mindray's quality control, and training
_SEXES = {"F": "female", "M": "male"}


@dataclass(frozen=True)
class SampleCounts:
    details: Details  # the accession, the counts and any patient identifiers; only the accession if there is an error
    error: str = ""
    # Set if the message retracts the sample's earlier counts: its time and control id, which identify a repeat.
    retraction_id: str = ""


def parse_messages(content: bytes) -> list[hl7.Message]:
    """Parse one message or a batch, in UTF-8 or in the part of ISO 8859 that MSH-18 names."""
    if len(content) - len(content.translate(None, b"|^~&\r\n")) > MAX_DELIMITER_COUNT:
        raise BloodfilmError(f"it has over {MAX_DELIMITER_COUNT:,} fields; send fewer results at a time")
    content = b"\r".join(content.splitlines())
    charset = re.search(rb"(?:^|\r)MSH[^\r]{0,1000}\|8859/(15|[1-9])\b", content)
    text = content.decode(f"iso8859_{charset[1].decode()}" if charset else "utf-8-sig", errors="replace")
    try:
        messages = [message for batch in hl7.parse_file(text) for message in batch]
    except (hl7.HL7Exception, IndexError, AssertionError) as error:
        raise BloodfilmError("it is not an HL7 message") from error
    if not messages:
        raise BloodfilmError("it holds no HL7 message")
    return messages


def get_field(segment: hl7.Segment, number: int, component: int = 1) -> str:
    """Return an unescaped component of a field's first repetition. An absent or null one is empty."""
    try:
        text = segment.extract_field(field_num=number, component_num=component).strip()
    except IndexError:
        return ""
    return "" if text == '""' else text


def _read_patient(pid: hl7.Segment) -> dict[str, str]:
    birth_date = re.match(r"(\d{4})(\d\d)(\d\d)", get_field(pid, 7))
    return {
        "patient_id": get_field(pid, 3) or get_field(pid, 2),
        "patient_name": ", ".join(filter(None, (get_field(pid, 5, 1), get_field(pid, 5, 2)))),
        "birth_date": "-".join(birth_date.groups()) if birth_date else "",
        "sex": _SEXES.get(get_field(pid, 8)[:1].upper(), ""),
    }


def _read_value(obx: hl7.Segment) -> str:
    """A structured numeric (SN) has a comparator, a number, and for a range or ratio a separator and another number."""
    components = [get_field(obx, 5, component) for component in range(1, 5)]
    return "".join(components).removeprefix("=") if get_field(obx, 2) == "SN" else "^".join(filter(None, components))


def _read_unit(obx: hl7.Segment) -> str:
    """Many analysers leave the caret of `10^9/L` unescaped, which splits the unit into two components."""
    unit = get_field(obx, 6)
    return f"{unit}^{get_field(obx, 6, 2)}" if unit.endswith("10") else unit


def _list_orders(message: hl7.Message) -> list[tuple[dict[str, str], list[hl7.Segment]]]:
    """Return the identifiers and the OBX segments of each OBR."""
    patient: dict[str, str] = {}
    orders: list[tuple[dict[str, str], list[hl7.Segment]]] = []
    for segment in message:
        match str(segment[0]):
            case "PID":
                patient = _read_patient(segment)
            case "OBR":
                orders.append((patient | {"accession": get_field(segment, 3) or get_field(segment, 2)}, []))
            case "OBX" if orders:
                orders[-1][1].append(segment)
    return orders


def read_counts(message: hl7.Message, default_units: Mapping[str, str]) -> list[SampleCounts]:
    """Return the counts of each order that has or retracts any. A quality control or training message has none.

    Args:
        message: An ORU message.
        default_units: By field, the unit of a count whose OBX-6 is empty.

    Raises:
        BloodfilmError: If `message` is of another type, or has counts without an accession.
    """
    header = message.segment("MSH")
    if get_field(header, 9) != "ORU":
        raise BloodfilmError("only result messages (ORU) are accepted")
    if get_field(header, 11) in _NON_PATIENT_MODES:
        return []
    samples = []
    for texts, observations in _list_orders(message):
        units: dict[str, str] = {}
        error = retraction_id = ""
        for obx in observations:
            field = _FIELDS.get(get_field(obx, 3).upper()) or _FIELDS.get(get_field(obx, 3, 4).upper())
            if field and get_field(obx, 11) in _RETRACTED_STATUSES:
                retraction_id = f"{get_field(header, 7)}/{get_field(header, 10)}"
            elif field and get_field(obx, 11) not in _VOID_STATUSES:
                value, unit = _read_value(obx), _read_unit(obx) or default_units.get(field, "")
                if units.get(field) == unit and texts[field] != value:
                    error = (
                        f"the message has two values for {FIELD_LABELS[field]}: {texts[field][:20]} and {value[:20]}"
                    )
                texts[field], units[field] = value, unit
        if not (units or retraction_id):
            continue
        if not texts["accession"]:
            raise BloodfilmError("OBR-3 has no sample number")
        try:
            details = parse_details(texts, units=units)
        except DetailsError as details_error:
            error = str(details_error)
        if error:
            samples.append(SampleCounts(Details(accession=texts["accession"][:MAX_TEXT_LENGTH]), error, retraction_id))
        elif retraction_id or details.get_known_values().keys() & COUNT_FIELDS:
            samples.append(SampleCounts(details, "", retraction_id))
    return samples
