"""Routes for uploaded sheets: patients' details, and manual counts for validation."""

import io
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import msgspec
from starlette.responses import Response

from bloodfilm.app.api.files import write_zip
from bloodfilm.app.routing import Routes, create_document_response
from bloodfilm.app.uploads import rename_upload
from bloodfilm.app.workspace import ValidationOutput, ValidationSummary, Workspace, compute_digest
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.specimen import Specimen
from bloodfilm.io.tables.sheet import Sheet, read_sheet
from bloodfilm.services.delivery.publishing import get_page_name
from bloodfilm.services.specimens import sheets
from bloodfilm.store.database import get_current_time

MAX_SHEET_BYTES = 32 << 20
routes = Routes()


@dataclass(frozen=True)
class SheetOptions:
    """The user's choices in the preview."""

    day: str = ""  # the ISO date on which the sheet's films were added, "all", or empty for the latest batch
    units: dict[str, str] = field(default_factory=dict)  # by field of `Details`
    assignments: dict[int, str] = field(default_factory=dict)  # specimen ID by row number; an empty ID skips the row


@dataclass(frozen=True)
class FilmOption:
    id: str
    name: str
    patient: str
    created: str


@dataclass(frozen=True)
class SheetResponse:
    preview: sheets.SheetPreview
    digest: str  # of `preview`
    is_applied: bool = False
    days: list[str] = field(default_factory=list)  # on which unsigned films were added, newest first
    films: list[FilmOption] = field(default_factory=list)  # that a row can be assigned to


@dataclass(frozen=True)
class ValidationResponse:
    summary: ValidationSummary | None


@contextmanager
def _open_upload(body: Path, name: str) -> Generator[Path]:
    """Yield the upload under its original `name`, and strip its temporary directory from error messages."""
    path = rename_upload(body, name)
    try:
        yield path
    except BloodfilmError as error:
        raise BloodfilmError(str(error).replace(str(path), path.name)) from None


def _get_local_date(specimen: Specimen) -> str:
    return datetime.fromisoformat(specimen.created).astimezone().date().isoformat()


def _read_request(
    workspace: Workspace, name: str, options_json: str, body: Path
) -> tuple[Sheet, list[str] | None, dict[int, str]]:
    """Return the arguments that `sheets.preview_sheet` and `sheets.apply_sheet` take after the store."""
    options = msgspec.json.decode(options_json, type=SheetOptions)
    with _open_upload(body, name) as path:
        sheet = read_sheet(path, units=options.units)
    specimens = workspace.store.specimens.list_all()
    specimen_ids = [specimen.id for specimen in specimens if options.day in ("all", _get_local_date(specimen))]
    return sheet, specimen_ids if options.day else None, options.assignments


@routes.put(MAX_SHEET_BYTES)
def preview_sheet(workspace: Workspace, name: str, body: Path, options: str = "{}") -> SheetResponse:
    """Return what `apply_sheet` would do. `options` is `SheetOptions` as JSON."""
    store = workspace.store
    preview = sheets.preview_sheet(store, *_read_request(workspace, name, options, body))
    unsigned = [specimen for specimen in store.specimens.list_all() if not specimen.sealed]
    films = []
    for specimen in sorted(unsigned, key=lambda specimen: specimen.created, reverse=True):
        details = store.edits.get_details(specimen.id)
        films.append(
            FilmOption(specimen.id, specimen.name, details.patient_name or details.patient_id, specimen.created)
        )
    days = sorted(set(map(_get_local_date, unsigned)), reverse=True)
    return SheetResponse(preview, compute_digest(preview), days=days, films=films)


@routes.put(MAX_SHEET_BYTES)
def apply_sheet(workspace: Workspace, name: str, digest: str, body: Path, options: str = "{}") -> SheetResponse:
    """Apply a sheet only if its preview still has `digest`, since another tab may have added or changed films."""
    arguments = _read_request(workspace, name, options, body)
    with workspace.store.database.transaction(write=True):
        preview = sheets.preview_sheet(workspace.store, *arguments)
        if (current_digest := compute_digest(preview)) != digest:
            return SheetResponse(preview, current_digest)
        result = sheets.apply_sheet(workspace.store, *arguments)
    workspace.publisher.schedule()
    return SheetResponse(result, digest, is_applied=True)


@routes.put(MAX_SHEET_BYTES)
def run_validation(workspace: Workspace, name: str, body: Path) -> None:
    from bloodfilm.validation import api

    def get_report_url(specimen_id: str) -> str:
        return (workspace.directory / get_page_name(specimen_id)).as_uri()

    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as directory, _open_upload(body, name) as path:
        validation = api.validate(workspace.store, path, Path(directory), get_report_url)
        write_zip(Path(directory), archive)
        html = Path(directory, "validation.html").read_text(encoding="utf-8")
    notes = [f"the row {row.specimen!r} matches no specimen" for row in validation.unmatched]
    summary = ValidationSummary(path.name, get_current_time(), len(validation.films), notes)
    workspace.validation = ValidationOutput(summary, html, archive.getvalue())


def _require_validation(workspace: Workspace) -> ValidationOutput:
    if workspace.validation is None:
        raise BloodfilmError("choose the sheet of manual counts again")
    return workspace.validation


@routes.get
def get_validation(workspace: Workspace) -> ValidationResponse:
    return ValidationResponse(workspace.validation.summary if workspace.validation else None)


@routes.get
def get_validation_page(workspace: Workspace) -> Response:
    return create_document_response(_require_validation(workspace).html)


@routes.get
def get_validation_archive(workspace: Workspace) -> Response:
    return Response(_require_validation(workspace).archive, media_type="application/zip")
