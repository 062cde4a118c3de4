"""Routes for uploads, camera frames, their analysis, and exports."""

import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import quote

from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from bloodfilm.app import uploads
from bloodfilm.app.api.film import Advice
from bloodfilm.app.live import MAX_FRAME_BYTES, Overlay
from bloodfilm.app.routing import Routes
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Action, get_author
from bloodfilm.domain.errors import BloodfilmError, SealedSpecimenError
from bloodfilm.io.images.kinds import PHOTO_SUFFIXES, RAW_SUFFIXES, FileKind, classify_file, get_conversion_advice

_SLIDE_DATA_SUFFIXES = (".dat", ".ini", ".opt")  # not images, but required by some scanners' slides
_CHUNK_BYTES = 1 << 20
routes = Routes()


@dataclass(frozen=True)
class FrameResponse:
    overlays: list[Overlay]
    hints: list[Advice]


def _check_accepts_files(workspace: Workspace, specimen_id: str) -> None:
    specimen = workspace.store.specimens.get_active(specimen_id)
    if specimen.sealed:
        raise SealedSpecimenError(specimen.name)


@routes.post
def announce_files(workspace: Workspace, specimen: str, names: list[str]) -> None:
    """Record files before their upload starts. Each counts as missing until it arrives or is dismissed."""
    _check_accepts_files(workspace, specimen)
    uploads.check_file_count(len(names))
    workspace.store.files.expect_files(specimen, names)


@routes.post
def dismiss_missing_files(workspace: Workspace, specimen: str, names: list[str]) -> None:
    workspace.store.files.dismiss_missing(specimen, names)


def _is_raw_companion(workspace: Workspace, specimen_id: str, name: str) -> bool:
    """Return whether `name` is a camera's raw file whose JPEG or other photo is announced or already uploaded."""
    path = uploads.sanitize_path(name)
    if path.suffix.lower() not in RAW_SUFFIXES:
        return False
    # In this order, a photo that arrives between the two reads is in at least one of them.
    announced = [Path(missing) for missing in workspace.store.files.list_missing(specimen_id)]
    uploaded = (workspace.uploads.get_directory(specimen_id) / path.parent).glob("*")
    return any(other.stem == path.stem and other.suffix.lower() in PHOTO_SUFFIXES for other in (*announced, *uploaded))


@routes.put(uploads.MAX_FILE_BYTES)
def upload_file(workspace: Workspace, specimen: str, name: str, body: Path) -> None:
    """Store one file for analysis. An image in an unsupported format is rejected, and stays recorded as missing."""
    _check_accepts_files(workspace, specimen)
    file = uploads.rename_upload(body, name)
    is_document = classify_file(file) is FileKind.OTHER and file.suffix.lower() not in _SLIDE_DATA_SUFFIXES
    if not is_document and not _is_raw_companion(workspace, specimen, name):
        if advice := get_conversion_advice(file):
            raise BloodfilmError(advice)
        workspace.uploads.store_file(specimen, name, file)
        workspace.store.events.add_file(specimen, uploads.sanitize_path(name).as_posix())
    workspace.store.files.dismiss_missing(specimen, [name])
    if is_document:
        raise BloodfilmError("it is no photo, video or slide")


@routes.post
def start_analysis(workspace: Workspace, specimen: str) -> None:
    workspace.analysis_queue.start(workspace.store.specimens.get_active(specimen).id)


@routes.post
def cancel_analysis(workspace: Workspace, specimen: str) -> None:
    workspace.analysis_queue.cancel(specimen)


@routes.put(MAX_FRAME_BYTES)
def add_frame(workspace: Workspace, specimen: str, session: str, body: bytes) -> FrameResponse:
    _check_accepts_files(workspace, specimen)
    overlays, hints = workspace.live.add_frame(workspace.load_recent_conclusion(specimen), session, body)
    return FrameResponse(overlays, Advice.from_hints(hints))


@routes.post
def stop_camera(workspace: Workspace, specimen: str, session: str) -> None:
    workspace.live.stop(specimen, session)


def write_zip(directory: Path, output: IO[bytes]) -> None:
    """Write the non-hidden files of `directory` to `output` as a ZIP archive, and rewind `output`."""
    with zipfile.ZipFile(output, "w", strict_timestamps=False) as archive:
        for path in sorted(directory.rglob("*")):
            if path.is_file() and not path.name.startswith("."):
                archive.write(path, path.relative_to(directory))
    output.seek(0)


@routes.post
def export_results(workspace: Workspace, format: str, specimen: str = "", keep_names: bool | None = None) -> Response:
    """Return a ZIP archive for `specimen`, or for all if it is empty. Notices are in the `bloodfilm-notes` header."""
    from bloodfilm.services.delivery import exporting

    with tempfile.TemporaryDirectory() as directory:
        specimen_ids = [specimen] if specimen else None
        result = exporting.export(workspace.store, format, Path(directory), specimen_ids, keep_names=keep_names)
        archive = tempfile.TemporaryFile()  # noqa: SIM115 - closed after the response is sent
        write_zip(Path(directory), archive)
    if get_author():
        with workspace.store.database.transaction(write=True):
            for specimen_id in [specimen] if specimen else [entry.id for entry in workspace.store.specimens.list_all()]:
                detail = format if specimen else f"{format}, in an export of the whole worklist"
                workspace.store.events.add(specimen_id, Action.EXPORTED, detail)
    return StreamingResponse(
        iter(lambda: archive.read(_CHUNK_BYTES), b""),
        headers={"bloodfilm-notes": quote("\n".join(result.notes)[:2000])},
        media_type="application/zip",
        background=BackgroundTask(archive.close),
    )
