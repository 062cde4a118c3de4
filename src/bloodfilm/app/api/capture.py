"""Routes that create a phone link, and those that the link opens. Its specimen is the session's, never an argument."""

import time
from dataclasses import dataclass
from pathlib import Path

import segno
from starlette.exceptions import HTTPException

from bloodfilm.app.analysis_queue import AnalysisProgress
from bloodfilm.app.api import files
from bloodfilm.app.api.accounts import get_session_manager
from bloodfilm.app.api.film import Advice
from bloodfilm.app.authentication import get_current_session
from bloodfilm.app.live import MAX_FRAME_BYTES
from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Permission
from bloodfilm.io.durability import flush_file
from bloodfilm.services.staff.sessions import PHONE_LINK_LIFETIME_S

MAX_PHOTO_BYTES = 100 << 20
routes = Routes()


@dataclass(frozen=True)
class PhoneLink:
    url: str
    qr_code_url: str
    lifetime_s: int = PHONE_LINK_LIFETIME_S


@dataclass(frozen=True)
class PhotoStatus:
    name: str
    error: str
    hints: list[Advice]


@dataclass(frozen=True)
class CaptureStatus:
    queue_key: str  # identifies the specimen in the phone's storage
    specimen_name: str
    patient_name: str
    patient_id: str
    white_cell_count: int
    is_analysing: bool
    error: str
    photos: list[PhotoStatus]
    remaining_s: int


@routes.post
def create_phone_link(workspace: Workspace, specimen: str) -> PhoneLink:
    token = get_session_manager(workspace).create_phone_link(get_current_session().account, specimen)
    url = f"{workspace.public_url}/capture#{token}"  # browsers send no fragment, so it reaches no log
    return PhoneLink(url, segno.make(url, error="m").svg_data_uri(scale=6, light="#fff"))


def _get_linked_specimen_id(workspace: Workspace) -> str:
    specimen = workspace.store.specimens.get(get_current_session().specimen_id or "")
    if specimen.sealed or specimen.removed:
        raise HTTPException(401, "this link has ended, because the film was signed or removed")
    return specimen.id


def _describe_problem(progress: AnalysisProgress) -> str:
    if progress.problem:
        return "The photos are stored, but their analysis failed. See the film."
    return (
        "Some photos are stored, but not counted yet. They are counted with the next one." if progress.waiting else ""
    )


@routes.get
@require(Permission.CAPTURE)
def get_capture_status(workspace: Workspace) -> CaptureStatus:
    specimen_id = _get_linked_specimen_id(workspace)
    progress = workspace.analysis_queue.get_progress(specimen_id)
    conclusion = workspace.load_conclusion(specimen_id)
    report = conclusion.report
    return CaptureStatus(
        queue_key=f"{workspace.store.identity} {specimen_id}",
        specimen_name=conclusion.specimen.name,
        patient_name=report.details.patient_name,
        patient_id=report.details.patient_id,
        white_cell_count=report.differential.white_cells,
        is_analysing=progress.active,
        error=_describe_problem(progress),
        photos=[
            PhotoStatus(image.image, image.error, Advice.from_hints(image.hints))
            for image in conclusion.images
            if image.image.startswith("phone-") and (image.id or not progress.active)
        ],
        remaining_s=int(get_current_session().expires_at - time.time()),
    )


@routes.put(MAX_PHOTO_BYTES)
@require(Permission.CAPTURE)
def upload_capture(workspace: Workspace, name: str, body: Path) -> None:
    """Store and analyse one photo. Repeating `name` with the same content stores nothing."""
    specimen_id = _get_linked_specimen_id(workspace)
    flush_file(body)  # the phone deletes its copy when this request succeeds
    files.upload_file(workspace, specimen_id, name, body)
    workspace.uploads.flush_entries(specimen_id)
    workspace.analysis_queue.start(specimen_id)


@routes.put(MAX_FRAME_BYTES)
@require(Permission.CAPTURE)
def add_capture_frame(workspace: Workspace, session: str, body: bytes) -> list[Advice]:
    return files.add_frame(workspace, _get_linked_specimen_id(workspace), session, body).hints


@routes.post
@require(Permission.CAPTURE)
def stop_capture_camera(workspace: Workspace, session: str) -> None:
    files.stop_camera(workspace, _get_linked_specimen_id(workspace), session)
