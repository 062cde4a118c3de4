"""Sending one encoded message to a destination. Each function returns only once the message is acknowledged."""

import asyncio
from contextlib import closing
from pathlib import Path

import msgspec

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.addresses import parse_socket_address
from bloodfilm.io.durability import flush_directory, flush_file

_FHIR_MEDIA_TYPE = "application/fhir+json"
_MAX_REASON_LENGTH = 300


class DeliveryError(BloodfilmError):
    """The destination did not acknowledge a message. It may or may not have stored it."""


def _create_refusal(code: object, reasons: list[str]) -> DeliveryError:
    reason = " ".join("; ".join(dict.fromkeys(filter(None, reasons))).split())[:_MAX_REASON_LENGTH]
    return DeliveryError(f"the receiver refused it ({code})" + (f": {reason}" if reason else ""))


def write_to_directory(directory: Path, name: str, content: bytes) -> None:
    """Write a file that appears whole. A missing `directory` is not created, as it may be an unmounted share."""
    temporary_path = directory / f".{name}.part"
    try:
        temporary_path.write_bytes(content)
        flush_file(temporary_path)
        temporary_path.replace(directory / name)
        flush_directory(directory)
    except OSError as error:
        raise DeliveryError(f"cannot write to {directory}: {error.strerror}") from error


async def _exchange_blocks(address: str, content: bytes, timeout_s: float) -> bytes:
    from hl7.mllp import open_hl7_connection

    async with asyncio.timeout(timeout_s):
        reader, writer = await open_hl7_connection(*parse_socket_address(address))
        with closing(writer):
            writer.writeblock(content)
            return await reader.readblock()


def send_mllp(address: str, content: bytes, timeout_s: float) -> None:
    """Send an HL7 message on a new connection, so that a late reply to an earlier one cannot be taken for its ACK."""
    from hl7.mllp import InvalidBlockError

    from bloodfilm.interchange.clinical.analyser import get_field, parse_messages

    try:
        reply = parse_messages(asyncio.run(_exchange_blocks(address, content, timeout_s)))[0]
        acknowledgement = reply.segment("MSA")
    except TimeoutError as error:
        raise DeliveryError(f"{address} did not answer within {timeout_s:g} seconds") from error
    except (EOFError, ConnectionResetError) as error:
        raise DeliveryError(f"{address} closed the connection without an acknowledgement") from error
    except OSError as error:
        raise DeliveryError(f"cannot connect to {address}: {_describe_os_error(error)}") from error
    except (InvalidBlockError, BloodfilmError, KeyError) as error:
        raise DeliveryError(f"the answer from {address} is not an HL7 acknowledgement") from error
    if (code := get_field(acknowledgement, 1)) not in ("AA", "CA"):
        errors = [segment for segment in reply if str(segment[0]) == "ERR"]
        reasons = [get_field(segment, 8) or get_field(segment, 3, 2) for segment in errors]
        raise _create_refusal(code, [get_field(acknowledgement, 3), *reasons])
    if get_field(acknowledgement, 2) != get_field(parse_messages(content)[0].segment("MSH"), 10):
        raise DeliveryError(f"{address} acknowledged another message")


def _describe_os_error(error: OSError) -> str:
    return "nothing listens there" if isinstance(error, ConnectionRefusedError) else error.strerror or str(error)


class _IssueDetails(msgspec.Struct):
    text: str = ""


class _Issue(msgspec.Struct):
    diagnostics: str = ""
    details: _IssueDetails = msgspec.field(default_factory=_IssueDetails)


class _EntryResponse(msgspec.Struct):
    status: str = ""


class _Entry(msgspec.Struct):
    response: _EntryResponse = msgspec.field(default_factory=_EntryResponse)


class _FhirResource(msgspec.Struct):
    """The members of a Bundle or an OperationOutcome that decide whether a transaction succeeded."""

    type: str = ""
    entry: list[_Entry] = []
    issue: list[_Issue] = []


def _parse_resource(content: bytes) -> _FhirResource:
    try:
        return msgspec.json.decode(content, type=_FhirResource)
    except msgspec.DecodeError, UnicodeError:
        return _FhirResource()


def post_transaction(base_url: str, content: bytes, authorization: str, timeout_s: float) -> None:
    """Post a transaction bundle, through no proxy and no redirect. HTTPS uses the system's trust store."""
    import httpx2

    headers = {"content-type": _FHIR_MEDIA_TYPE, "accept": _FHIR_MEDIA_TYPE, "prefer": "return=minimal"}
    if authorization:
        headers["authorization"] = authorization

    async def post_content() -> httpx2.Response:
        # The client's own timeout is for each read, so a reply that trickles in would block the queue indefinitely.
        async with asyncio.timeout(timeout_s), httpx2.AsyncClient(timeout=None, trust_env=False) as client:
            return await client.post(base_url, content=content, headers=headers)

    try:
        response = asyncio.run(post_content())
    except TimeoutError as error:
        raise DeliveryError(f"{base_url} did not answer within {timeout_s:g} seconds") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise DeliveryError(f"no answer from {base_url}: {error}") from error
    reply = _parse_resource(response.content)
    if not response.is_success:
        reasons = [issue.details.text or issue.diagnostics for issue in reply.issue]
        raise _create_refusal(f"HTTP {response.status_code}", reasons or [response.reason_phrase])
    if reply.type != "transaction-response" or len(reply.entry) != len(_parse_resource(content).entry):
        raise DeliveryError(f"the answer from {base_url} is not a FHIR transaction response; check the base URL")
    if statuses := [entry.response.status for entry in reply.entry if not entry.response.status.startswith("2")]:
        raise _create_refusal("in part", statuses)
