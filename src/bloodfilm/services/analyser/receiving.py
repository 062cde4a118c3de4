"""Receiving the analyser's results, by HL7 over MLLP or from a watched directory."""

import asyncio
import ipaddress
import socket
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from hl7 import Message
from hl7.ack import AckError
from hl7.mllp import HL7StreamReader, HL7StreamWriter, InvalidBlockError, start_hl7_server

from bloodfilm.domain.details import COUNT_FIELDS, FIELD_LABELS
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.interchange.clinical.analyser import SampleCounts, get_field, parse_messages, read_counts
from bloodfilm.io.addresses import check_external_directory, parse_socket_address
from bloodfilm.io.tables.blood_counts import get_unit_factor
from bloodfilm.io.tables.sheet import read_sheet
from bloodfilm.services.analyser.attaching import RETENTION, store_counts
from bloodfilm.store.connections import AnalyserSettings
from bloodfilm.store.store import Store

MAX_MESSAGE_BYTES = 16 << 20
MAX_FILE_BYTES = 32 << 20
_SHEET_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_HL7_SUFFIX = ".hl7"


def _parse_ip_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError as error:
        raise BloodfilmError(f"{text!r} must be an IP address, such as 192.168.1.20") from error


def set_analyser_settings(store: Store, settings: AnalyserSettings) -> None:
    """Validate and store the settings. A running app applies them."""
    senders = tuple(dict.fromkeys(map(_parse_ip_address, settings.senders)))
    if settings.listen_address:
        _parse_ip_address(parse_socket_address(settings.listen_address)[0])
        if not senders:
            raise BloodfilmError("list the IP address of each analyser that may send; the listener accepts no other")
    if settings.directory:
        check_external_directory(settings.directory, store.directory)
    for field, unit in settings.units.items():
        if field not in COUNT_FIELDS or not get_unit_factor(field, unit):
            raise BloodfilmError(f"{unit!r} is not a unit of {FIELD_LABELS.get(field, field)}")
    with store.database.transaction(write=True):
        analyser = replace(settings, senders=senders)
        store.connections.set_settings(replace(store.connections.get_settings(), analyser=analyser))


def _create_acknowledgements(message: Message, error: AckError | None = None) -> list[Message]:
    """Return an application ACK, or in enhanced mode a commit ACK and then any application ACK that MSH-16 requests."""
    header = message.segment("MSH")
    result = "R" if error else "A"
    codes = [f"A{result}"]
    if get_field(header, 15) == "AL":
        codes = [f"C{result}", *(codes if not error and get_field(header, 16) in ("AL", "SU") else ())]
    return [message.create_ack(code, error=error) for code in codes]


class AnalyserListener:
    """An MLLP server on its own thread. It acknowledges a message only after the store has committed it."""

    def __init__(self, store: Store, settings: AnalyserSettings) -> None:
        """Raises OSError if `settings.listen_address` cannot be bound."""
        self.settings = settings
        self.error = ""  # the last refused connection or message, until one is accepted
        self._store = store
        host, port = parse_socket_address(settings.listen_address)
        self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._loop = asyncio.new_event_loop()
        self._stop_event = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="analyser", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()

    def _run_loop(self) -> None:
        asyncio.run(self._serve_connections(), loop_factory=lambda: self._loop)

    async def _serve_connections(self) -> None:
        with closing(await start_hl7_server(self._handle_connection, sock=self._socket, limit=MAX_MESSAGE_BYTES)):
            await self._stop_event.wait()

    async def _handle_connection(self, reader: HL7StreamReader, writer: HL7StreamWriter) -> None:
        with closing(writer), suppress(EOFError, OSError):
            sender = (writer.get_extra_info("peername") or ["an unknown address"])[0]
            if sender not in self.settings.senders:
                self.error = f"A connection from {sender} was refused, because it is not a listed sender."
                return
            try:
                while True:
                    for reply in self._process_block(await reader.readblock()):
                        writer.writeblock(reply)
                    await writer.drain()
            except (InvalidBlockError, BloodfilmError) as error:
                self.error = f"A message from {sender} could not be read: {error}"

    def _process_block(self, block: bytes) -> list[bytes]:
        replies = []
        for message in parse_messages(block):
            try:
                store_counts(self._store, read_counts(message, self.settings.units), datetime.now(UTC))
            except BloodfilmError as error:
                self.error = f"A message was refused: {error}"
                replies += _create_acknowledgements(message, AckError(text=str(error)))
            else:
                self.error = ""
                replies += _create_acknowledgements(message)
        return [f"{str(reply).rstrip()}\r".encode() for reply in replies]


def _read_file(path: Path, units: Mapping[str, str]) -> list[SampleCounts]:
    if path.suffix.lower() == _HL7_SUFFIX:
        return [sample for message in parse_messages(path.read_bytes()) for sample in read_counts(message, units)]
    return [
        SampleCounts(replace(row.details, accession=row.details.accession or row.key), row.error)
        for row in read_sheet(path, units).rows
        if row.key and (row.error or row.details.get_known_values().keys() & COUNT_FIELDS)
    ]


class DirectoryWatcher:
    """Reads each recent file of a directory once it has stopped changing. It never moves or deletes one."""

    def __init__(self, store: Store, settings: AnalyserSettings) -> None:
        self.settings = settings
        self.errors: dict[Path, str] = {}
        self._store = store
        self._previous_stamps: dict[Path, tuple[float, int]] = {}  # modification time and size, at the last poll
        self._read_stamps: dict[Path, tuple[float, int]] = {}

    def _list_stamps(self) -> dict[Path, tuple[float, int]]:
        stamps = {}
        min_time_s = (datetime.now(UTC) - RETENTION).timestamp()
        for path in Path(self.settings.directory).iterdir():
            if path.suffix.lower() in (_HL7_SUFFIX, *_SHEET_SUFFIXES) and not path.name.startswith((".", "~$")):
                with suppress(FileNotFoundError):
                    if (status := path.stat()).st_mtime >= min_time_s and path.is_file():
                        stamps[path] = status.st_mtime, status.st_size
        return stamps

    def poll_directory(self) -> None:
        """Raises OSError if the directory cannot be listed. A file's error goes to `errors`."""
        stamps = self._list_stamps()
        stable_paths = [path for path, stamp in stamps.items() if stamp == self._previous_stamps.get(path)]
        self._previous_stamps = stamps
        self._read_stamps = {path: stamp for path, stamp in self._read_stamps.items() if stamps.get(path) == stamp}
        self.errors = {path: error for path, error in self.errors.items() if path in self._read_stamps}
        for path in sorted(set(stable_paths) - self._read_stamps.keys(), key=stamps.__getitem__):
            modified_s, size_bytes = stamps[path]
            try:
                if size_bytes > MAX_FILE_BYTES:
                    raise BloodfilmError(f"it is over {MAX_FILE_BYTES >> 20} MB")
                samples = _read_file(path, self.settings.units)
            except (BloodfilmError, OSError) as error:
                self.errors = self.errors | {path: f"{path.name} could not be read: {error}"}
                if isinstance(error.__cause__ or error, OSError):  # it may be locked, so the next poll tries again
                    continue
            else:
                store_counts(self._store, samples, min(datetime.now(UTC), datetime.fromtimestamp(modified_s, UTC)))
            self._read_stamps[path] = stamps[path]
