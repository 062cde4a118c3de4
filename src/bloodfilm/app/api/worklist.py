"""Routes that list specimens, and that create, merge, split, rename, remove and restore them."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from bloodfilm.app.api.files import announce_files
from bloodfilm.app.demo import draw_films
from bloodfilm.app.routing import Routes
from bloodfilm.app.worklist_index import WorklistRow
from bloodfilm.app.workspace import Workspace, compute_digest
from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.tables.detail_fields import parse_details
from bloodfilm.services.analysis.runner import prepare_run
from bloodfilm.services.delivery import sending
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging, patients

PREVIEW_ROW_COUNT = 300  # finished films
routes = Routes()


@dataclass(frozen=True)
class RemovedRow:
    id: str
    name: str
    patient_name: str
    patient_id: str
    accession: str


@dataclass(frozen=True)
class Worklist:
    version: str  # empty for a preview that lacks some finished films
    running: list[str]
    rows: list[WorklistRow] | None = None  # None if the page has this version; the fields below are then unset too
    omits_finished: bool = False  # `rows` has only the open films, since the page has the finished ones
    removed: list[RemovedRow] | None = None
    last_arrangement: str = ""
    offers_model: bool = False
    error: str = ""
    deliveries: dict[str, sending.DeliveryStatus] | None = None  # of undelivered results, by specimen id
    counts_notes: dict[str, str] | None = None  # about the analyser's counts, by specimen id


@dataclass(frozen=True)
class NewSpecimen:
    name: str = ""  # of its directory
    files: list[str] = field(default_factory=list)  # names of the files that will be uploaded


@dataclass(frozen=True)
class CreationResponse:
    ids: list[str]
    conflicts: list[str]  # if there are any, nothing was created


@dataclass(frozen=True)
class ArrangementResponse:
    description: str


def _add_file_counts(workspace: Workspace, row: WorklistRow) -> WorklistRow:
    return replace(
        row,
        missing_file_count=len(workspace.store.files.list_missing(row.id)),
        pending_file_count=len(workspace.uploads.list_pending(row.id)),
    )


def _list_removed(workspace: Workspace) -> list[RemovedRow]:
    rows = []
    for specimen in arranging.list_removed(workspace.store):
        details = workspace.store.edits.get_details(specimen.id)
        rows.append(RemovedRow(specimen.id, specimen.name, details.patient_name, details.patient_id, details.accession))
    return rows


def _describe_last_arrangement(workspace: Workspace) -> str:
    return next((step.description for step in reversed(workspace.store.arrangements.list_all())), "")


@routes.get
def get_worklist(workspace: Workspace, since: str = "", preview: bool = False) -> Worklist:
    """Return what has changed since the version `since`. With `preview`, only the latest finished films are listed."""
    error = " ".join(filter(None, [workspace.publisher.error, *workspace.connections.list_errors()]))
    running = workspace.analysis_queue.list_running()
    version = compute_digest(id(workspace), workspace.get_store_version(), running, error)
    previous_version, _, previous_finished_version = since.partition(" ")
    if version == previous_version:
        return Worklist(since, running)
    rows = workspace.worklist.load_rows()
    omits_finished = bool(since) and previous_finished_version == rows.finished_version
    finished_rows = [] if omits_finished else rows.finished_rows[: PREVIEW_ROW_COUNT if preview else None]
    is_preview = not omits_finished and len(finished_rows) < len(rows.finished_rows)
    return Worklist(
        version="" if is_preview else f"{version} {rows.finished_version}",
        running=running,
        rows=[_add_file_counts(workspace, row) for row in rows.open_rows] + finished_rows,
        omits_finished=omits_finished,
        removed=_list_removed(workspace),
        last_arrangement=_describe_last_arrangement(workspace),
        offers_model=workspace.model_adapter.should_offer_model(),
        error=error,
        deliveries=sending.get_statuses(workspace.store),
        counts_notes=workspace.store.analyser_results.get_notes(),
    )


@routes.post
def create_specimens(
    workspace: Workspace,
    specimens: list[NewSpecimen],
    details: dict[str, str],
    idempotency_key: str,
    accept_conflicts: bool = False,
) -> CreationResponse:
    """Create specimens and announce their files, atomically. Each is named by accession, directory or the time."""
    store = workspace.store
    parsed = parse_details(details)
    if len(specimens) > 1 and parsed != Details():
        raise BloodfilmError(f"details apply to one specimen, but {len(specimens)} were given")
    keys = [f"{idempotency_key} {index} {specimen.name}" for index, specimen in enumerate(specimens)]
    specimen_ids = []
    with store.database.transaction(write=True):
        is_repeat = any(map(store.specimens.find_by_seed, keys))
        if not (accept_conflicts or is_repeat) and (conflicts := patients.find_conflicts(store, "", parsed)):
            return CreationResponse([], conflicts)
        for key, specimen in zip(keys, specimens, strict=True):
            directory_name = specimen.name.strip()[-arranging.MAX_NAME_LENGTH :]
            name = parsed.accession or directory_name or f"Film {datetime.now():%Y-%m-%d %H.%M}"
            specimen_ids.append(specimen_id := arranging.create_specimen(store, name, key).id)
            editing.set_details(store, specimen_id, parsed)
            announce_files(workspace, specimen_id, specimen.files)
    return CreationResponse(specimen_ids, [])


@routes.post
def create_demo(workspace: Workspace) -> None:
    placements, _ = prepare_run(workspace.store, draw_films(workspace.directory))
    for placement in placements:
        if placement.specimen_id:
            workspace.analysis_queue.start(placement.specimen_id)


def _check_files_complete(workspace: Workspace, *specimen_ids: str) -> None:
    for specimen_id in specimen_ids:
        name = workspace.store.specimens.get(specimen_id).name
        progress = workspace.analysis_queue.get_progress(specimen_id)
        if progress.active or workspace.uploads.list_pending(specimen_id):
            raise BloodfilmError(f"some files of {name} are not analysed yet; let that finish first")
        if progress.missing:
            raise BloodfilmError(f"some files of {name} have not arrived; add or clear them first")


@routes.post
def merge_specimens(workspace: Workspace, specimen: str, other: str) -> ArrangementResponse:
    _check_files_complete(workspace, specimen, other)
    return ArrangementResponse(arranging.merge_specimens(workspace.store, specimen, [other]))


@routes.post
def split_specimen(workspace: Workspace, specimen: str, files: list[int], name: str) -> ArrangementResponse:
    _check_files_complete(workspace, specimen)
    return ArrangementResponse(arranging.split_specimen(workspace.store, specimen, files, name))


@routes.post
def rename_specimen(workspace: Workspace, specimen: str, name: str) -> ArrangementResponse:
    return ArrangementResponse(arranging.rename_specimen(workspace.store, specimen, name))


@routes.post
def remove_specimen(workspace: Workspace, specimen: str) -> ArrangementResponse:
    workspace.analysis_queue.cancel(specimen)
    return ArrangementResponse(arranging.remove_specimen(workspace.store, specimen))


@routes.post
def restore_specimen(workspace: Workspace, specimen: str) -> ArrangementResponse:
    return ArrangementResponse(arranging.restore_specimen(workspace.store, specimen))


@routes.post
def undo_arrangement(workspace: Workspace, description: str) -> ArrangementResponse:
    """Undo the latest arrangement, provided that it has the `description` that the page shows."""
    with workspace.store.database.transaction(write=True):
        if description != _describe_last_arrangement(workspace):
            raise BloodfilmError("the list has been changed again since; the worklist shows the latest change")
        return ArrangementResponse(arranging.undo_arrangement(workspace.store))
