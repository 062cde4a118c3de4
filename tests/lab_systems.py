"""Stand-ins for a lab's systems on 127.0.0.1: hl7apy's MLLP server, a strict FHIR server, and an analyser."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fhir.resources.R4B.bundle import Bundle
from hl7apy.mllp import AbstractHandler, MLLPServer

from bloodfilm.store.connections import Destination, DestinationKind

HOST = "127.0.0.1"
# With "drop" and "hang" the receiver stores the message, so only the sender believes that it failed.
FAULTS = ("refuse", "drop", "hang")


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.01)
    return value


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Receiver:
    """Records what it stores. `faults` yields the behaviour for each request; after it, all are accepted."""

    destination = None

    def __init__(self):
        self.faults = iter(())
        self.messages = []  # (id, accession, status, content)
        self.hang_count = 0
        self.release_event = threading.Event()

    def receive_message(self, *message):
        fault = next(self.faults, None)
        if fault != "refuse":
            self.messages.append(message)
        if fault == "hang":
            self.hang_count += 1
            self.release_event.wait(60)
        return fault

    def list_statuses(self):
        """Return (accession, status) for each distinct message, in order of arrival."""
        return list({message[0]: message[1:3] for message in self.messages}.values())


class _Hl7Handler(AbstractHandler):
    def __init__(self, message, receiver):
        super().__init__(message)
        self.receiver = receiver

    def reply(self):
        segments = {}
        for line in self.incoming_message.split("\r"):
            segments.setdefault(line[:3], line.split("|"))
        control_id = segments["MSH"][9]
        status = "W" if segments["OBX"][11] == "W" else segments["OBR"][25]
        fault = self.receiver.receive_message(control_id, segments["OBR"][3], status, self.incoming_message)
        if fault in ("drop", "hang"):
            raise ConnectionError  # the server closes the connection
        outcome = {"refuse": f"AE|{control_id}|Unknown patient", "other_id": "AA|0"}.get(fault, f"AA|{control_id}")
        body = "Welcome" if fault == "garbage" else f"MSH|^~\\&|LIS||||20260101||ACK|1|P|2.5.1\rMSA|{outcome}\r"
        return f"\x0b{body}\x1c\r"


class _FhirHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["content-length"]))
        if self.headers["authorization"] != "Bearer secret":
            return self._send_outcome(401, "No token")
        bundle = Bundle.model_validate_json(content)
        full_urls = {entry.fullUrl for entry in bundle.entry}
        references = {part.partition('"')[0] for part in content.decode().split('"reference": "')[1:]}
        is_valid = bundle.type == "transaction" and references <= full_urls and len(full_urls) == len(bundle.entry)
        for entry in bundle.entry:
            resource_url = f"{entry.resource.get_resource_type()}/{entry.resource.id}"
            is_valid &= (
                entry.request.url == resource_url if entry.request.method == "PUT" else bool(entry.request.ifNoneExist)
            )
        if not is_valid or (self.path, self.headers["content-type"]) != ("/fhir", "application/fhir+json"):
            return self._send_outcome(400, "Invalid transaction")
        accessions = [getattr(entry.resource, "accessionIdentifier", None) for entry in bundle.entry]
        accession = next((identifier.value for identifier in accessions if identifier), "")
        status = {"final": "F", "entered-in-error": "W"}.get(bundle.entry[0].resource.status, "C")
        fault = self.server.receiver.receive_message(bundle.id, accession, status, content.decode())
        if fault == "refuse":
            self._send_outcome(422, "Unknown patient")
        elif fault == "trickle":
            self._send_json(200, [])
            while not self.server.receiver.release_event.wait(0.05):
                self.wfile.write(b" ")
        elif fault not in ("drop", "hang"):
            entries = [{"response": {"status": "409 Conflict" if fault == "partial" else "201 Created"}}] * len(
                bundle.entry
            )
            reply = {"resourceType": "Bundle", "type": "transaction-response", "entry": entries}
            self._send_json(200, "Welcome" if fault == "garbage" else reply)

    def _send_outcome(self, status, text):
        self._send_json(status, {"resourceType": "OperationOutcome", "issue": [{"diagnostics": text}]})

    def _send_json(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def start_receiver(kind):
    receiver = Receiver()
    if kind == "mllp":
        server = MLLPServer(HOST, 0, {"ORU^R01^ORU_R01": (_Hl7Handler, receiver)})
        receiver.destination = Destination(DestinationKind.MLLP, f"{HOST}:{server.server_address[1]}")
    else:
        server = ThreadingHTTPServer((HOST, 0), _FhirHandler)
        server.receiver = receiver
        url = f"http://{HOST}:{server.server_port}/fhir"
        receiver.destination = Destination(DestinationKind.FHIR, url, "https://lab.example/mrn", "", "Bearer secret")
    server.handle_error = lambda *arguments: None  # a killed sender breaks its connection
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    with server:
        try:
            yield receiver
        finally:
            receiver.release_event.set()
            server.shutdown()
            thread.join()


def build_analyser_message(accession, patient="", wbc="7.25", mode="P"):
    """Return a result message in the form of Mindray's BC series. `patient` holds PID-3 to PID-8."""
    segments = [
        f"MSH|^~\\&|BC-5380|Mindray|||20260302101500||ORU^R01|41|{mode}|2.3.1||||||UNICODE",
        f"PID|1||{patient}",
        f"OBR|1||{accession}|00001^Automated Count^99MRC",
        "OBX|1|IS|08001^Take Mode^99MRC||O||||||F",
        f"OBX|2|NM|6690-2^WBC^LN||{wbc}|10*9/L|4.00-10.00|N|||F",
        "OBX|3|NM|789-8^RBC^LN||4.51|10^12/L|||||F",
        "OBX|4|NM|718-7^HGB^LN||13.4|g/dL|||||F",
        "OBX|5|NM|787-2^MCV^LN||****|fL|||||F",
        "OBX|6|NM|777-3^PLT^LN||212|10*3/uL|||||F",
    ]
    return "".join(f"{segment}\r" for segment in segments).encode()


def send_block(port, content):
    """Send one MLLP block, and return the reply, which is empty if the connection is closed without one."""
    reply = b""
    with socket.create_connection((HOST, port), 30) as connection:
        try:
            connection.sendall(b"\x0b" + content + b"\x1c\r")
            while not reply.endswith(b"\x1c\r") and (chunk := connection.recv(4096)):
                reply += chunk
        except ConnectionError:
            pass
    return reply.decode()
