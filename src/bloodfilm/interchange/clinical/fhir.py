"""FHIR R4 encoding: a transaction of a DiagnosticReport, its Observations, the Specimen and the Patient."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import format_label
from bloodfilm.interchange.clinical.message import NAMESPACE, TEST_TEXT, Message, ResultStatus
from bloodfilm.reporting.results import PANEL_LOINC, PANEL_NAME, CodedResult, CodedValue, Quantity, ResultUnit

SUFFIX = ".json"
_LOCAL_SYSTEM = NAMESPACE.urn
_HL7_SYSTEMS = "http://terminology.hl7.org/CodeSystem/"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_RESULT_STATUSES = {
    ResultStatus.PRELIMINARY: "preliminary",
    ResultStatus.FINAL: "final",
    ResultStatus.AMENDED: "amended",
    ResultStatus.CORRECTED: "corrected",
    ResultStatus.WITHDRAWN: "entered-in-error",
    ResultStatus.RETRACTED: "entered-in-error",
}
_REPORT_STATUSES = _RESULT_STATUSES | {ResultStatus.PRELIMINARY: "partial"}
_VOID_STATUSES = (ResultStatus.WITHDRAWN, ResultStatus.RETRACTED)

Json = dict[str, Any]


@dataclass(frozen=True)
class IdentifierSystems:
    """The URIs of the namespaces in which patient IDs and accessions are unique. An empty one is unset."""

    patient_id: str = ""
    accession: str = ""

    def __post_init__(self) -> None:
        for uri in filter(None, (self.patient_id, self.accession)):
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*:\S+", uri):
                raise BloodfilmError(f"the identifier system {uri!r} must be a URI, such as https://example.org/mrn")

    def with_defaults(self, defaults: IdentifierSystems) -> IdentifierSystems:
        return IdentifierSystems(self.patient_id or defaults.patient_id, self.accession or defaults.accession)


UNSET_SYSTEMS = IdentifierSystems()


def derive_systems(issuer_id: str) -> IdentifierSystems:
    """Return systems that are unique to `issuer_id`, so that a server never merges two issuers' patients."""
    return IdentifierSystems(*(uuid.uuid5(NAMESPACE, f"{issuer_id}/{key}").urn for key in ("patient-id", "accession")))


def encode_message(message: Message, systems: IdentifierSystems = UNSET_SYSTEMS) -> bytes:
    """Encode an idempotent transaction bundle, with the report first. An unset system is unique to the analysis."""
    systems = systems.with_defaults(derive_systems(message.analysis_id))
    patient = _build_patient(message, systems)
    signers = [_build_signer(message, name) for name in message.signers]
    context: Json = {
        "subject": _build_reference(patient, message.details.patient_name),
        "effectiveDateTime": message.collected,
        "issued": message.issued,
    }
    specimen = _build_specimen(message, context["subject"], systems)
    specimen_reference = _build_reference(specimen, message.specimen_name)
    performers = list(map(_build_reference, signers, message.signers, strict=True))
    report = _build_report(message) | context | {"specimen": [specimen_reference], "resultsInterpreter": performers}
    context |= {"specimen": specimen_reference, "performer": performers}
    observations = [_build_observation(message, result, status) | context for result, status in message.results]
    resources = [report, *observations, specimen, patient, *signers]
    entries = [_build_entry(resource, systems) for resource in resources if resource]
    return _encode_bundle(message.id, message.issued, entries, message.specimen.drawn)


def encode_test_message(message_id: uuid.UUID, time: str) -> bytes:
    """Encode a transaction that checks write access. It has one cancelled report, which the next test replaces."""
    report = _build_resource("DiagnosticReport", uuid.uuid5(NAMESPACE, "test")) | {
        "meta": _build_test_meta(),
        "status": "cancelled",
        "code": {"text": TEST_TEXT},
    }
    return _encode_bundle(message_id, time, [_build_entry(report, UNSET_SYSTEMS)], is_test=True)


def _build_test_meta() -> Json:
    return {"security": [_build_coding(_HL7_SYSTEMS + "v3-ActReason", "HTEST")]}


def _encode_bundle(bundle_id: uuid.UUID, time: str, entries: list[Json], is_test: bool) -> bytes:
    bundle = _build_resource("Bundle", bundle_id) | {
        "identifier": _build_uri_identifier(bundle_id),
        "meta": _build_test_meta() if is_test else None,
        "type": "transaction",
        "timestamp": time,
        "entry": entries,
    }
    return json.dumps(_remove_blanks(bundle), indent=1).encode()


def _build_entry(resource: Json, systems: IdentifierSystems) -> Json:
    """A Patient with an ID is created conditionally, so that the server's own record is never overwritten."""
    entry = {"fullUrl": f"urn:uuid:{resource['id']}", "resource": resource}
    identifier = resource["identifier"][0]
    if resource["resourceType"] != "Patient" or identifier["system"] != systems.patient_id:
        return entry | {"request": {"method": "PUT", "url": f"{resource['resourceType']}/{resource['id']}"}}
    system, value = (quote(re.sub(r"[\\|,$]", r"\\\g<0>", identifier[key]), safe=":/") for key in ("system", "value"))
    return entry | {"request": {"method": "POST", "url": "Patient", "ifNoneExist": f"identifier={system}|{value}"}}


def _remove_blanks(element: Any) -> Any:
    """FHIR forbids null, empty strings, lists and objects, and most control characters."""
    if isinstance(element, dict):
        values = ((name, _remove_blanks(value)) for name, value in element.items())
        return {name: value for name, value in values if value is not None} or None
    if isinstance(element, list):
        return [value for value in map(_remove_blanks, element) if value is not None] or None
    return (_CONTROL_CHARACTERS.sub(" ", element).strip() or None) if isinstance(element, str) else element


def _build_coding(system: str, code: str) -> Json:
    return {"system": system, "code": code}


def _build_concept(system: str, code: str) -> Json:
    return {"coding": [_build_coding(system, code)]}


def _build_identifier(type_code: str, system: str, value: str) -> Json:
    return {"type": _build_concept(_HL7_SYSTEMS + "v2-0203", type_code), "system": system, "value": value}


def _build_uri_identifier(resource_id: uuid.UUID) -> Json:
    return {"system": "urn:ietf:rfc:3986", "value": resource_id.urn}


def _build_resource(resource_type: str, resource_id: uuid.UUID) -> Json:
    return {"resourceType": resource_type, "id": str(resource_id), "identifier": [_build_uri_identifier(resource_id)]}


def _build_reference(resource: Json | None, display: str) -> Json | None:
    return resource and {"reference": f"urn:uuid:{resource['id']}", "display": display}


def _build_report(message: Message) -> Json:
    active_results = [result for result, status in message.results if status not in _VOID_STATUSES]
    findings = [*(flag.text for flag in message.report.flags), message.report.comment.strip()] if active_results else []
    return _build_resource("DiagnosticReport", message.derive_id("report")) | {
        "status": _REPORT_STATUSES[message.status],
        "category": [_build_concept(_HL7_SYSTEMS + "v2-0074", "HM")],
        "code": _build_concept("http://loinc.org", PANEL_LOINC) | {"text": PANEL_NAME},
        "result": [{"reference": message.derive_id(result.code).urn} for result in active_results],
        "conclusion": "\n".join(filter(None, [*findings, *message.notes])),
    }


def _build_quantity(value: float | None, unit: ResultUnit) -> Json | None:
    if value is None:
        return None
    return {"value": value, "unit": unit.text, "system": "http://unitsofmeasure.org", "code": unit.ucum}


def _build_value(result: CodedResult) -> Json:
    value = result.value
    if isinstance(value, CodedValue):
        return {"valueCodeableConcept": _build_concept(_LOCAL_SYSTEM, value.code) | {"text": format_label(value.code)}}
    if not isinstance(value, Quantity):
        return {"valueString": value}
    interval = result.interval
    bounds = interval and {
        "low": _build_quantity(interval.low, value.unit),
        "high": _build_quantity(interval.high, value.unit),
    }
    return {"valueQuantity": _build_quantity(value.value, value.unit), "referenceRange": [bounds]}


def _build_observation(message: Message, result: CodedResult, status: ResultStatus) -> Json:
    loinc = _build_coding("http://loinc.org", result.loinc) if result.loinc else None
    observation = _build_resource("Observation", message.derive_id(result.code)) | {
        "status": _RESULT_STATUSES[status],
        "category": [_build_concept(_HL7_SYSTEMS + "observation-category", "laboratory")],
        "code": {"coding": [loinc, _build_coding(_LOCAL_SYSTEM, quote(result.code))], "text": result.name},
    }
    if status in _VOID_STATUSES:
        return observation
    interpretation = _build_concept(_HL7_SYSTEMS + "v3-ObservationInterpretation", result.interpretation)
    return observation | {
        **_build_value(result),
        "interpretation": [interpretation if result.interpretation else None],
        "note": [{"text": result.note}],
        "device": {"display": "bloodfilm"},
    }


def _build_specimen(message: Message, subject: Json | None, systems: IdentifierSystems) -> Json:
    accession = message.details.accession
    return _build_resource("Specimen", message.derive_id("specimen")) | {
        "accessionIdentifier": accession and _build_identifier("ACSN", systems.accession, accession),
        "status": "entered-in-error" if message.status is ResultStatus.RETRACTED else None,
        "type": _build_concept(_HL7_SYSTEMS + "v2-0487", "BLD") | {"text": "Blood, as a stained film"},
        "subject": subject,
        "collection": {"collectedDateTime": message.collected},
    }


def _build_patient(message: Message, systems: IdentifierSystems) -> Json | None:
    """Films with one patient ID share a Patient, across analyses. A film without an ID has its own."""
    if not message.has_patient:
        return None
    details = message.details
    if details.patient_id:
        patient = _build_resource("Patient", uuid.uuid5(NAMESPACE, f"{systems.patient_id}|{details.patient_id}"))
        patient["identifier"] = [_build_identifier("MR", systems.patient_id, details.patient_id)]
    else:
        patient = _build_resource("Patient", message.derive_id("patient"))
    family, given = message.name_parts
    return patient | {
        "name": [{"text": details.patient_name, "family": given and family, "given": [given]}],
        "gender": details.sex.value,
        "birthDate": details.birth_date,
    }


def _build_signer(message: Message, name: str) -> Json:
    signer_id = uuid.uuid5(NAMESPACE, f"{message.analysis_id}/signer/{name}")
    return _build_resource("Practitioner", signer_id) | {"name": [{"text": name}]}
