"""The administrator's routes: delivery, the analyser, scheduled backups, and erasing a patient."""

from contextlib import suppress
from dataclasses import dataclass, replace

from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Permission
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.tables.blood_counts import UNIT_CHOICES
from bloodfilm.services.delivery import sending
from bloodfilm.services.maintenance import backup, erasing
from bloodfilm.store.connections import AnalyserSettings, BackupSchedule, ConnectionSettings, Destination

MAX_LISTED_MESSAGES = 100
routes = Routes()


@dataclass(frozen=True)
class QueuedMessage:
    id: int
    specimen: str
    name: str
    version: int
    is_retraction: bool
    attempt_count: int
    error: str


@dataclass(frozen=True)
class ConnectionsResponse:
    settings: ConnectionSettings  # without the destination's authorization
    has_authorization: bool
    is_paused: bool
    pending: list[QueuedMessage]  # the oldest ones
    pending_count: int
    held_film_count: int
    unit_choices: dict[str, tuple[str, ...]]
    last_counts_time: str
    waiting_counts_count: int
    analyser_errors: list[str]
    last_backup: backup.ScheduledBackup | None
    is_backup_pending: bool
    backup_error: str


@routes.get
@require(Permission.ADMINISTER)
def get_connections(workspace: Workspace) -> ConnectionsResponse:
    store = workspace.store
    with store.database.transaction():
        settings = store.connections.get_settings()
        destination = settings.destination
        pending = store.deliveries.list_pending()
        return ConnectionsResponse(
            settings=replace(settings, destination=destination and replace(destination, authorization="")),
            has_authorization=bool(destination and destination.authorization),
            is_paused=store.connections.is_paused(),
            pending=[
                QueuedMessage(
                    *(entry.id, entry.specimen, store.specimens.get(entry.specimen).name),
                    *(entry.version, entry.is_retraction, entry.attempt_count, entry.error),
                )
                for entry in pending[:MAX_LISTED_MESSAGES]
            ],
            pending_count=len(pending),
            held_film_count=len(store.deliveries.list_held_specimens()),
            unit_choices={field: units for field, units in UNIT_CHOICES.items() if len(units) > 1},
            last_counts_time=store.analyser_results.get_latest_time(),
            waiting_counts_count=store.analyser_results.count_waiting(),
            analyser_errors=workspace.connections.list_analyser_errors(),
            last_backup=backup.get_last_backup(store),
            is_backup_pending=workspace.connections.is_backup_pending,
            backup_error=workspace.connections.backup.error,
        )


@routes.post
@require(Permission.ADMINISTER)
def resume_connections(workspace: Workspace) -> None:
    workspace.store.connections.resume()
    workspace.connections.wake()


def _keep_authorization(workspace: Workspace, destination: Destination) -> Destination:
    """The page never gets the stored authorization. It is kept only for the address that it was entered for."""
    stored = workspace.store.connections.get_settings().destination
    if destination.authorization or not stored or stored.address != destination.address:
        return destination
    return replace(destination, authorization=stored.authorization)


@routes.post
@require(Permission.ADMINISTER)
def set_destination(workspace: Workspace, destination: Destination | None) -> None:
    sending.set_destination(workspace.store, destination and _keep_authorization(workspace, destination))
    workspace.connections.delivery.wake()


@routes.post
@require(Permission.ADMINISTER)
def send_test_message(workspace: Workspace, destination: Destination) -> None:
    sending.send_test_message(workspace.store, _keep_authorization(workspace, destination))


@routes.post
@require(Permission.ADMINISTER)
def retry_deliveries(workspace: Workspace) -> None:
    workspace.store.deliveries.reset_retry_times()
    workspace.connections.delivery.wake()


@routes.post
@require(Permission.ADMINISTER)
def release_held_deliveries(workspace: Workspace) -> None:
    workspace.store.deliveries.release_held()
    workspace.connections.delivery.wake()


@routes.post
@require(Permission.ADMINISTER)
def skip_delivery(workspace: Workspace, delivery: int) -> None:
    workspace.store.deliveries.skip(delivery)
    workspace.connections.delivery.wake()


@routes.post
@require(Permission.ADMINISTER)
def set_analyser_settings(workspace: Workspace, settings: AnalyserSettings) -> None:
    from bloodfilm.services.analyser import receiving

    receiving.set_analyser_settings(workspace.store, settings)
    with suppress(OSError):  # the worker tries again, and reports it
        workspace.connections.update_listener()
    workspace.connections.wake()


@routes.post
@require(Permission.ADMINISTER)
def set_backup_schedule(workspace: Workspace, schedule: BackupSchedule | None) -> None:
    backup.set_backup_schedule(workspace.store, schedule)
    workspace.connections.backup.wake()


@routes.post
@require(Permission.ADMINISTER)
def start_backup(workspace: Workspace) -> None:
    if not workspace.store.connections.get_active_settings().backup:
        raise BloodfilmError("set a folder for backups, and resume if this workspace is paused")
    workspace.connections.is_backup_pending = True
    workspace.connections.backup.wake()


@routes.get
@require(Permission.ADMINISTER)
def list_erasures(workspace: Workspace) -> list[erasing.ErasureRecord]:
    return erasing.list_erasures(workspace.store)


@routes.post
@require(Permission.ADMINISTER)
def plan_erasure(workspace: Workspace, patient_id: str = "", film_name: str = "") -> erasing.ErasurePlan:
    """It writes nothing. It is a POST so that the patient's ID is in no URL."""
    return erasing.plan_erasure(workspace.store, patient_id, [film_name] if film_name.strip() else [])


@routes.post
@require(Permission.ADMINISTER)
def erase_patient(workspace: Workspace, plan: erasing.ErasurePlan) -> dict[str, list[str]]:
    try:
        return {"mentions": erasing.erase_patient(workspace.store, plan)}
    finally:
        workspace.clear_caches()
