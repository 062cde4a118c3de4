"""Delivering signed results to the lab's system: at least once, in order per specimen, and with a stable id."""

import logging
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import BaseFileLock, FileLock

from bloodfilm.domain.accounts import Action
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.interchange.clinical import fhir, hl7
from bloodfilm.interchange.clinical.message import build_signed_messages
from bloodfilm.io.addresses import check_base_url, check_external_directory, parse_socket_address
from bloodfilm.services.delivery import credentials, transports
from bloodfilm.services.delivery.identifier_systems import resolve_systems
from bloodfilm.store.connections import Destination, DestinationKind
from bloodfilm.store.database import get_current_time
from bloodfilm.store.deliveries import Delivery
from bloodfilm.store.store import Store

TIMEOUT_S = 30.0
FIRST_RETRY_DELAY_S = 5.0  # doubles with each failure
MAX_RETRY_DELAY_S = 300.0
PAUSED_REASON = "paused, because this workspace was moved, copied or restored"
_log = logging.getLogger(__name__)
_FHIR_KINDS = (DestinationKind.FHIR, DestinationKind.FHIR_DIRECTORY)


@dataclass(frozen=True)
class DeliveryStatus:
    """Why a specimen's signed result has not reached the destination."""

    text: str
    is_problem: bool  # it needs a person's attention


def _check_destination(store: Store, destination: Destination) -> None:
    fhir.IdentifierSystems(destination.patient_id_system, destination.accession_system)  # validates both URIs
    if not (destination.authorization.isascii() and destination.authorization.isprintable()):
        raise BloodfilmError("the authorization must be one line of ASCII characters")
    match destination.kind:
        case DestinationKind.MLLP:
            parse_socket_address(destination.address)
        case DestinationKind.FHIR:
            check_base_url(destination.address)
        case _:
            check_external_directory(destination.address, store.directory)


def set_destination(store: Store, destination: Destination | None) -> None:
    """Set where results go from now on, including those that are pending. None stops delivery."""
    if destination:
        _check_destination(store, destination)
        authorization = destination.authorization if destination.kind is DestinationKind.FHIR else ""
        destination = replace(destination, authorization=credentials.encrypt_authorization(authorization))
    credentials.encrypt_stored_authorization(store)
    with store.database.transaction(write=True):
        store.connections.set_settings(replace(store.connections.get_settings(), destination=destination))
        store.deliveries.reset_retry_times()


def _send_content(destination: Destination, file_stem: str, content: bytes) -> None:
    match destination.kind:
        case DestinationKind.MLLP:
            transports.send_mllp(destination.address, content, TIMEOUT_S)
        case DestinationKind.FHIR:
            authorization = credentials.decrypt_authorization(destination.authorization)
            transports.post_transaction(destination.address, content, authorization, TIMEOUT_S)
        case _:
            suffix = fhir.SUFFIX if destination.kind in _FHIR_KINDS else hl7.SUFFIX
            transports.write_to_directory(Path(destination.address), file_stem + suffix, content)


def send_test_message(store: Store, destination: Destination) -> None:
    """Send a message that is marked as a test and has no patient. Raises BloodfilmError unless it is acknowledged."""
    _check_destination(store, destination)
    encoder = fhir if destination.kind in _FHIR_KINDS else hl7
    message_id = uuid.uuid4()
    _send_content(destination, f"test-{message_id}", encoder.encode_test_message(message_id, get_current_time()))


def _send_delivery(store: Store, delivery: Delivery, destination: Destination) -> None:
    signatures = store.signatures.list_by_specimen(delivery.specimen)[: delivery.version]
    messages = build_signed_messages(store.identity, store.specimens.get(delivery.specimen), signatures)
    message = messages[0 if delivery.is_retraction else -1]
    is_fhir = destination.kind in _FHIR_KINDS
    content = fhir.encode_message(message, resolve_systems(store)) if is_fhir else hl7.encode_message(message)
    _send_content(destination, f"{delivery.id:09}-{message.id}", content)


def lock_delivery(store: Store) -> BaseFileLock:
    """Return the lock that is held during each attempt, so that two processes never send one message."""
    return FileLock(Path(store.database.directory or "") / ".delivery.lock")


def deliver_next(store: Store, due_by_s: float | None = None) -> bool:
    """Attempt one due message, and record the outcome. Returns False if there is none, or no active destination.

    Args:
        store: A store with an output directory.
        due_by_s: Leave the retries that are scheduled after this Unix time. The default is now.
    """

    def find_due() -> Delivery | None:
        return store.deliveries.find_due(due_by_s or time.time(), time.time() + MAX_RETRY_DELAY_S)

    if not (store.connections.get_active_settings().destination and find_due()):
        return False
    with lock_delivery(store):
        destination = store.connections.get_active_settings().destination
        if not (destination and (delivery := find_due())):
            return False
        try:
            _send_delivery(store, delivery, destination)
        except Exception as error:  # a message that cannot be encoded must not block other specimens either
            if not isinstance(error, BloodfilmError):
                _log.exception("Delivery %d failed", delivery.id)
            delay_s = min(FIRST_RETRY_DELAY_S * 2 ** min(delivery.attempt_count, 16), MAX_RETRY_DELAY_S)
            store.deliveries.record_failure(delivery.id, str(error), time.time() + delay_s)
        else:
            subject = (
                f"Retraction of version {delivery.version - 1}"
                if delivery.is_retraction
                else f"Version {delivery.version}"
            )
            with store.database.transaction(write=True):
                store.deliveries.record_success(delivery.id, destination.address)
                store.events.add(delivery.specimen, Action.SENT, f"{subject} to {destination.address}")
    return True


def deliver_pending(store: Store) -> None:
    """Attempt each pending message once, without waiting for its retry time."""
    store.deliveries.reset_retry_times()
    start_s = time.time()
    while deliver_next(store, start_s):
        pass


def get_statuses(store: Store) -> dict[str, DeliveryStatus]:
    """Return the status of each specimen with an undelivered message, by its id. Empty if delivery was never set up."""
    with store.database.transaction():
        has_destination = bool(store.connections.get_settings().destination)
        blocker = PAUSED_REASON if store.connections.is_paused() else "" if has_destination else "no destination is set"
        held_ids = store.deliveries.list_held_specimens() if has_destination else []
        statuses = dict.fromkeys(held_ids, DeliveryStatus("Not sent: signed before delivery was set up", False))
        for delivery in store.deliveries.list_skipped():
            text = f"{'Retraction not' if delivery.is_retraction else 'Not'} sent: an administrator gave it up"
            statuses[delivery.specimen] = DeliveryStatus(text, False)
        for delivery in reversed(store.deliveries.list_pending()):  # the oldest message blocks the others
            reason = blocker or delivery.error
            text = f"{'Retraction not' if delivery.is_retraction else 'Not'} delivered: {reason}"
            statuses[delivery.specimen] = DeliveryStatus(text if reason else "Waiting to be sent", bool(reason))
        return statuses
