"""Routes that return the state of one specimen."""

from dataclasses import dataclass

import numpy as np
from starlette.responses import Response

from bloodfilm.annotation.review_queue import load_questions
from bloodfilm.app.analysis_queue import AnalysisProgress
from bloodfilm.app.api.catalog import MEASUREMENT_LABELS, Catalog, build_catalog
from bloodfilm.app.api.tables import DEFAULT_OBJECT_LIMIT, CellTable, ObjectTable, build_cell_table, build_object_table
from bloodfilm.app.routing import Routes, create_document_response
from bloodfilm.app.workspace import Workspace, compute_digest
from bloodfilm.domain.accounts import Action, get_author
from bloodfilm.domain.cells import is_among, list_attribute_names
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.descriptions import describe_morphology
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import ImageKind, ImageRecord, QualityHint
from bloodfilm.domain.report import Amendment, Report
from bloodfilm.domain.specimen import Status
from bloodfilm.reporting.report import format_blood_counts
from bloodfilm.services.delivery.publishing import render_page
from bloodfilm.services.review import editing, signing
from bloodfilm.services.review.comparison import list_changes
from bloodfilm.services.specimens import arranging, patients
from bloodfilm.services.staff.consultation import Consultation, load_consultation
from bloodfilm.services.staff.history import record_activity
from bloodfilm.store.store import Store
from bloodfilm.white_cells.grouping import compute_features, find_smaller_cluster
from bloodfilm.white_cells.reasoning import TypeReasoning

MAX_COMPARED_FILMS = 4
MAX_SIMILAR_CELLS = 60
_OBSTACLES_TRACKED_BY_PAGE = ("files_waiting", "undecided_blasts", "unseen_cells", "undecided_parasites")
routes = Routes()


@dataclass(frozen=True)
class Advice:
    label: str
    advice: str

    @classmethod
    def from_hints(cls, hints: tuple[QualityHint, ...]) -> list[Advice]:
        return [cls(hint.label, hint.advice) for hint in hints]


@dataclass(frozen=True)
class ImageView:
    id: int
    file: int
    name: str
    kind: ImageKind
    width: int | None
    height: int | None
    um_per_px: float | None
    error: str
    note: str
    hints: list[Advice]

    @classmethod
    def from_record(cls, image: ImageRecord) -> ImageView:
        size = (image.width, image.height, image.um_per_px)
        hints = Advice.from_hints(image.hints)
        return cls(image.id, image.file, image.image, image.kind, *size, image.error, image.note, hints)


@dataclass(frozen=True)
class SignatureView:
    version: int
    name: str
    time: str
    reason: str
    has_report: bool


@dataclass(frozen=True)
class ComparedFilm:
    id: str
    name: str
    date: str
    is_later: bool
    warning: str  # names the identifiers that differ from the displayed film's
    status: Status
    report: Report


@dataclass(frozen=True)
class FilmChanges:
    date: str  # of the patient's previous film
    is_signed: bool
    descriptions: list[str]


@dataclass(frozen=True)
class SharedPhotoView:
    file_id: int
    name: str
    patient: str
    other_specimen_id: str
    other_specimen_name: str
    other_patient: str
    image: dict[str, str | int] | None  # the `specimen` and `id` of an analysed image of this file


@dataclass(frozen=True)
class UndoView:
    key: str
    description: str
    targets: list[str]  # only the first, to which the page moves its cursor


@dataclass(frozen=True)
class FilmView:
    name: str
    date: str
    drawn: bool
    status: Status
    token: str
    revision: int
    report: Report
    red_shortfall: str
    blood_counts: str
    changes: FilmChanges | None
    mixed_with: tuple[str, ...]
    shared_photos: list[SharedPhotoView]
    obstacles: list[str]
    signatures: list[SignatureView]
    amendment: Amendment | None
    undoable: UndoView | None
    images: list[ImageView]
    active_calibration_version: int  # differs from the report's if the calibration changed during the review
    window_um: float  # the width of a crop
    catalog: Catalog
    choices: dict[str, list[str]]
    questions: dict[str, list[str]]
    earlier: list[ComparedFilm]
    other_film_count: int
    consultation: Consultation


@dataclass(frozen=True)
class FilmResponse:
    version: str
    run: AnalysisProgress
    about: FilmView | None = None  # None if the page already has this version
    cells: CellTable | None = None


@dataclass(frozen=True)
class CellDescription:
    id: str
    sentence: str
    reasons: list[str]  # the sentences of `TypeReasoning`
    attributes_disagree: bool
    extrapolated: bool
    duplicate_count: int
    attributes: dict[str, str]
    measurements: dict[str, float]  # by label


def _get_date(conclusion: Conclusion) -> str:
    return conclusion.report.details.collected or conclusion.specimen.created


def _list_compared_films(workspace: Workspace, conclusion: Conclusion) -> list[ComparedFilm]:
    """Return the other films with this patient ID: earlier ones from the latest, then later ones."""
    other_films = patients.list_other_films(workspace.store, conclusion.specimen.id)
    summaries = {
        summary.id: summary for summary in workspace.iter_summaries([film.specimen_id for film in other_films])
    }
    date = _get_date(conclusion)
    films = []
    for other in other_films:
        if summary := summaries.get(other.specimen_id):
            precision = min(len(date), len(other.date))  # a date is neither before nor after a time on that date
            is_later = other.date[:precision] > date[:precision]
            warning = f"Differs in: {', '.join(other.conflicts)}" if other.conflicts else ""
            films.append(
                ComparedFilm(summary.id, summary.name, other.date, is_later, warning, summary.status, summary.report)
            )
    return sorted(films, key=lambda film: film.is_later)


def _compare_with_previous(report: Report, compared_films: list[ComparedFilm]) -> FilmChanges | None:
    """A film with another name or birth date may be another patient's, and is skipped."""
    for film in compared_films:
        if not film.is_later and not film.warning:
            return FilmChanges(film.date, film.status is Status.SIGNED, list_changes(film.report, report))
    return None


def _describe_patient(store: Store, specimen_id: str) -> str:
    details = store.edits.get_details(specimen_id)
    parts = (details.patient_name, details.patient_id, store.specimens.get(specimen_id).name)
    return " · ".join(filter(None, parts))


def _list_shared_photos(store: Store, specimen_id: str) -> list[SharedPhotoView]:
    if not (photos := arranging.list_shared_photos(store, specimen_id)):
        return []
    patients_by_id = {
        owner: _describe_patient(store, owner) for owner in {specimen_id, *(p.other_specimen_id for p in photos)}
    }
    images: dict[int, dict[str, str | int]] = {
        image.file: {"specimen": owner, "id": image.id}
        for owner in patients_by_id
        for image in store.images.list_by_specimen(owner)
    }
    return [
        SharedPhotoView(
            file_id=photo.file_id,
            name=photo.name,
            patient=patients_by_id[specimen_id],
            other_specimen_id=photo.other_specimen_id,
            other_specimen_name=photo.other_specimen_name,
            other_patient=patients_by_id[photo.other_specimen_id],
            image=images.get(photo.file_id) or images.get(photo.other_file_id),
        )
        for photo in photos
    ]


def _get_undo_view(store: Store, specimen_id: str) -> UndoView | None:
    """Return the latest edit if a page made it. One key press must not erase details from a sheet or from intake."""
    edit = editing.get_undoable_edit(store, specimen_id)
    return UndoView(edit.idempotency_key, edit.description, edit.targets[:1]) if edit and edit.idempotency_key else None


def _build_film_view(
    store: Store, conclusion: Conclusion, choices: dict[str, list[str]], compared_films: list[ComparedFilm]
) -> FilmView:
    specimen = conclusion.specimen
    report = conclusion.report
    obstacles = signing.list_obstacles(store, conclusion)
    return FilmView(
        name=specimen.name,
        date=_get_date(conclusion),
        drawn=specimen.drawn,
        status=conclusion.status,
        token=conclusion.token,
        revision=specimen.revision,
        report=report,
        red_shortfall=report.red.shortfall_text if report.red else "",
        blood_counts=format_blood_counts(report.details),
        changes=_compare_with_previous(report, compared_films),
        mixed_with=conclusion.mixed_with,
        shared_photos=_list_shared_photos(store, specimen.id),
        obstacles=[obstacle.text for obstacle in obstacles if obstacle.code not in _OBSTACLES_TRACKED_BY_PAGE],
        signatures=[
            SignatureView(signature.version, signature.name, signature.time, signature.reason, bool(signature.report))
            for signature in conclusion.signatures
        ],
        amendment=conclusion.amendment,
        undoable=_get_undo_view(store, specimen.id),
        images=[ImageView.from_record(image) for image in conclusion.images],
        active_calibration_version=store.calibrations.get_active_version(specimen.model),
        window_um=store.models.get_card(specimen.model).window_um,
        catalog=build_catalog(choices, store.models.get_card(specimen.model).subtypes),
        choices=choices,
        questions=load_questions(store, specimen.id),
        earlier=compared_films[:MAX_COMPARED_FILMS],
        other_film_count=len(compared_films),
        consultation=load_consultation(store, conclusion),
    )


def _list_seen_ids(store: Store, conclusion: Conclusion) -> list[str]:
    unseen_ids = set(signing.list_unviewed_cells(store, conclusion))
    return [cell_id for cell_id in conclusion.cells.counted["cell_id"] if cell_id not in unseen_ids]


@routes.get
def get_film(workspace: Workspace, specimen: str, since: str = "") -> FilmResponse:
    """Return the specimen's state, or only what has changed since the version `since`."""
    store = workspace.store
    run = workspace.analysis_queue.get_progress(
        specimen
    )  # read first, so that a finished run implies a complete cell table
    stamp, conclusion = workspace.load_keyed_conclusion(specimen)
    choices = editing.get_column_choices(store, specimen)
    compared_films = _list_compared_films(workspace, conclusion)
    if get_author() and not since:
        record_activity(store, specimen, Action.VIEWED)
    consultation = load_consultation(store, conclusion)
    version = f"{stamp} {compute_digest(consultation, choices, compared_films, load_questions(store, specimen))}"
    if version == since:
        return FilmResponse(version, run)
    previous = workspace.get_cached_conclusion(specimen, since.partition(" ")[0])
    changed_cells = build_cell_table(conclusion, previous) if previous else None
    cells = changed_cells or build_cell_table(conclusion, None, _list_seen_ids(store, conclusion))
    return FilmResponse(version, run, _build_film_view(store, conclusion, choices, compared_films), cells)


@routes.get
def get_objects(workspace: Workspace, specimen: str, scale: int = 1) -> ObjectTable:
    return build_object_table(workspace.load_conclusion(specimen), DEFAULT_OBJECT_LIMIT * max(1, min(scale, 1 << 20)))


def find_cell_row(conclusion: Conclusion, cell_id: str) -> int:
    if not len(rows := np.flatnonzero(conclusion.cells["cell_id"] == cell_id)):
        raise BloodfilmError("that cell is no longer in this specimen")
    return int(rows[0])


@routes.get
def describe_cell(workspace: Workspace, specimen: str, cell_id: str) -> CellDescription:
    """Describe a cell as of the page's last `get_film`. The page asks again for each new version."""
    conclusion = workspace.load_recent_conclusion(specimen)
    (row,) = conclusion.cells.take([find_cell_row(conclusion, cell_id)])
    reasoning = TypeReasoning.from_row(row)
    return CellDescription(
        id=cell_id,
        sentence=describe_morphology(row),
        reasons=reasoning.sentences,
        attributes_disagree=reasoning.disagrees,
        extrapolated=row["extrapolated"],
        duplicate_count=int((conclusion.cells["duplicate_of"] == cell_id).sum()),
        attributes={name: row[name] for name in list_attribute_names(row)},
        measurements={label: row[name] for name, label in MEASUREMENT_LABELS.items()},
    )


@routes.get
def list_similar_cells(workspace: Workspace, specimen: str, cell_id: str) -> list[str]:
    """Return `cell_id`, then the specimen's counted cells by descending cosine similarity of their embeddings."""
    conclusion = workspace.load_conclusion(specimen)
    row = find_cell_row(conclusion, cell_id)
    embeddings = np.nan_to_num(conclusion.outputs.embeddings)
    similarity = embeddings @ embeddings[row] / (np.linalg.norm(embeddings, axis=1) + 1e-9)
    nearest_ids = conclusion.cells.take(np.argsort(-similarity, kind="stable")).counted["cell_id"][:MAX_SIMILAR_CELLS]
    return list(dict.fromkeys([cell_id, *nearest_ids]))


@routes.post
def split_group(workspace: Workspace, specimen: str, cell_ids: list[str]) -> list[str]:
    """Return the smaller of two clusters among `cell_ids`, or nothing if they are all alike. Changes nothing."""
    conclusion = workspace.load_conclusion(specimen)
    rows = np.flatnonzero(is_among(conclusion.cells["cell_id"], cell_ids))
    features = compute_features(conclusion.cells, conclusion.outputs)[rows]
    return conclusion.cells["cell_id"][rows[find_smaller_cluster(features)]].tolist()


@routes.get
def get_report(workspace: Workspace, specimen: str, token: str) -> Response:
    """Return the report that `token` would sign."""
    conclusion = workspace.load_conclusion(specimen)
    if token != conclusion.token:
        raise BloodfilmError("the report has just changed")
    return create_document_response(render_page(workspace.store, conclusion))


@routes.get
def get_signed_report(workspace: Workspace, specimen: str, version: int) -> Response:
    conclusion = workspace.load_conclusion(specimen)
    for signature in conclusion.signatures:
        if signature.version == version and (page := signing.load_signed_page(workspace.store, conclusion, signature)):
            return create_document_response(page)
    raise BloodfilmError(f"no report was kept for version {version}")
