"""Routes for the page's settings, and for the lab's name, phrases, custom classes and model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bloodfilm.app import model_adaptation, uploads
from bloodfilm.app.api.rules import FormError
from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import CURRENT_SESSION, Account, Permission
from bloodfilm.domain.details import FIELD_LABELS
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.findings import FINDINGS
from bloodfilm.domain.vocabulary import validate_name
from bloodfilm.interchange.formats import FORMATS, ExportFormat
from bloodfilm.io.tables.blood_counts import UNIT_CHOICES
from bloodfilm.io.tables.detail_fields import MAX_TEXT_LENGTH
from bloodfilm.services.review import lab_settings
from bloodfilm.store.store import Store

DEFAULT_PHRASES = (
    "No significant morphological abnormality.",
    "Blasts are present. Urgent haematology review is advised.",
    "Abnormal promyelocytes are present. Acute promyelocytic leukaemia must be excluded urgently.",
    "An abnormal mononuclear population is present. Haematology review is advised.",
    "Monomorphic lymphocytosis. Flow cytometry is suggested.",
    "Severe neutropenia is confirmed on the film.",
    "Left shift with toxic granulation.",
    "Reactive lymphocytes are present.",
    "Leucoerythroblastic picture.",
    "Red-cell fragments are present.",
    "Fragments with low platelets. A thrombotic microangiopathy must be excluded urgently.",
    "Sickle cells are present.",
    "Malaria parasites are present.",
    "No parasites seen. A thin film cannot exclude malaria; repeat if it is still suspected.",
    "Hypochromic, microcytic red cells. Iron studies are suggested.",
    "Macrocytosis with hypersegmented neutrophils. B12 and folate levels are suggested.",
    "The low platelet count is confirmed on the film.",
    "Platelet clumps are present; the count may be falsely low.",
    "The result was telephoned to the ward.",
    "The film is too poor to assess.",
    "Please repeat the film.",
)
MAX_PHRASES = 100
MAX_PHRASE_LENGTH = 500
MAX_NAME_LENGTH = 100
_HAS_CUSTOM_PHRASES_KEY = "app_has_own_phrases"
routes = Routes()


@dataclass(frozen=True)
class InputLimits:
    file_bytes: int = uploads.MAX_FILE_BYTES
    text_length: int = MAX_TEXT_LENGTH
    name_length: int = MAX_NAME_LENGTH


@dataclass(frozen=True)
class PageSettings:
    id: str
    key: str
    directory: str
    lab_name: str
    phrases: tuple[str, ...]
    only_specimen: str  # the ID of the workspace's only specimen, which the page opens at start-up
    colours: dict[str, str]
    formats: list[ExportFormat]
    field_labels: dict[str, str]
    count_units: Mapping[str, Sequence[str]]  # by field of `Details`, the standard unit first
    limits: InputLimits
    account: Account | None  # None under `bloodfilm app`
    permissions: tuple[Permission, ...]


@dataclass(frozen=True)
class ProfileForm:
    name: str
    phrases: tuple[str, ...]


@dataclass(frozen=True)
class CustomClass:
    name: str
    is_white: bool


@dataclass(frozen=True)
class CandidateModel:
    is_better: bool
    is_active: bool
    summary: str
    changes: list[tuple[str, int, str, str]]  # metric, cell count, value before and value after
    advice: list[str]


@dataclass(frozen=True)
class ModelStatus:
    active_model: str
    previous_model: str  # empty if there is nothing to revert to
    signed_film_count: int
    min_film_count: int
    progress: tuple[int, int] | None
    error: str
    candidate: CandidateModel | None


def _load_profile(store: Store) -> ProfileForm:
    profile = store.lab.get_profile()
    has_custom_phrases = profile.phrases or store.database.get_meta(_HAS_CUSTOM_PHRASES_KEY, bool)
    return ProfileForm(profile.name, profile.phrases if has_custom_phrases else DEFAULT_PHRASES)


@routes.get
def get_settings(workspace: Workspace) -> PageSettings:
    profile = _load_profile(workspace.store)
    specimens = workspace.store.specimens
    session = CURRENT_SESSION.get()
    return PageSettings(
        id=workspace.id,
        key=workspace.key,
        directory=str(workspace.directory).encode(errors="replace").decode(),
        lab_name=profile.name,
        phrases=profile.phrases,
        only_specimen=specimens.list_all()[0].id if specimens.count_active() == 1 else "",
        colours={name: finding.colour for name, finding in FINDINGS.items()},
        formats=list(FORMATS.values()),
        field_labels=FIELD_LABELS,
        count_units=UNIT_CHOICES,
        limits=InputLimits(),
        account=session.account if session else None,
        permissions=session.permissions if session else tuple(Permission),
    )


def _merge_field[Value](field: str, label: str, base: Value, submitted: Value, stored: Value) -> Value:
    """Merge three ways: `submitted` and `stored` both derive from `base`, and at most one may differ from it."""
    if submitted == base:
        return stored
    if stored not in (base, submitted):
        raise FormError(f"Not saved: “{label}” was changed elsewhere. Reload the page to see it.", field)
    return submitted


@routes.post
@require(Permission.CONFIGURE)
def set_profile(workspace: Workspace, profile: ProfileForm, base: ProfileForm) -> None:
    """Store the fields of `profile` that differ from `base`, which is what the form was opened with."""
    name = profile.name.strip() and validate_name(profile.name, MAX_NAME_LENGTH)
    phrases = tuple(dict.fromkeys(phrase.strip() for phrase in profile.phrases if phrase.strip()))
    if len(phrases) > MAX_PHRASES or any(len(phrase) > MAX_PHRASE_LENGTH for phrase in phrases):
        message = f"Standard phrases: there can be {MAX_PHRASES}, each of up to {MAX_PHRASE_LENGTH} characters."
        raise FormError(message, "phrases")
    store = workspace.store
    with store.database.transaction(write=True):
        stored = _load_profile(store)
        name = _merge_field("name", "The lab's name", base.name, name, stored.name)
        phrases = _merge_field("phrases", "Standard phrases", base.phrases, phrases, stored.phrases)
        store.lab.set_profile(replace(store.lab.get_profile(), name=name, phrases=phrases))
        store.database.set_meta(_HAS_CUSTOM_PHRASES_KEY, True)


@routes.get
def list_classes(workspace: Workspace) -> list[CustomClass]:
    return [CustomClass(*entry) for entry in lab_settings.get_lab_classes(workspace.store).items()]


@routes.post
@require(Permission.CONFIGURE)
def add_class(workspace: Workspace, name: str, is_white: bool) -> CustomClass:
    """Add a class. An existing `name` is rejected, since another `is_white` would change every film's count."""
    with workspace.store.database.transaction(write=True):
        existing = lab_settings.get_lab_classes(workspace.store)
        if (class_name := lab_settings.add_class(workspace.store, name, is_white)) in existing:
            raise BloodfilmError(f"the lab has a class {name!r} already")
    return CustomClass(class_name, is_white)


@routes.post
@require(Permission.CONFIGURE)
def rename_class(workspace: Workspace, name: str, new_name: str) -> None:
    lab_settings.rename_class(workspace.store, name, new_name)


@routes.post
@require(Permission.CONFIGURE)
def remove_class(workspace: Workspace, name: str) -> None:
    if name in lab_settings.get_lab_classes(workspace.store):  # idempotent, since an undo may be sent twice
        lab_settings.remove_class(workspace.store, name)


def _get_model_name(workspace: Workspace, identity: str) -> str:
    return workspace.store.models.get_card(identity).name if identity else "the bundled model"


def _describe_candidate(workspace: Workspace, active_identity: str) -> CandidateModel | None:
    if (result := workspace.model_adapter.candidate) is None:
        return None
    changes = [(change.what, change.cells, change.before, change.after) for change in result.changes if result.helped]
    return CandidateModel(
        result.helped, result.model.identity == active_identity, result.summary, changes, result.advice
    )


@routes.get
def get_model_status(workspace: Workspace) -> ModelStatus:
    learner = workspace.model_adapter
    active_identity = workspace.store.lab.get_profile().model
    history = learner.load_model_history() or ([""] if active_identity else [])
    return ModelStatus(
        active_model=_get_model_name(workspace, active_identity),
        previous_model=_get_model_name(workspace, history[-1]) if history else "",
        signed_film_count=len(workspace.store.specimens.list_signed_real_ids()),
        min_film_count=model_adaptation.MIN_NEW_FILMS,
        progress=learner.progress,
        error=learner.error,
        candidate=_describe_candidate(workspace, active_identity),
    )


@routes.post
@require(Permission.CONFIGURE)
def start_adaptation(workspace: Workspace) -> None:
    workspace.model_adapter.start()


@routes.post
@require(Permission.CONFIGURE)
def activate_model(workspace: Workspace) -> None:
    workspace.model_adapter.activate_candidate()


@routes.post
@require(Permission.CONFIGURE)
def revert_model(workspace: Workspace) -> None:
    workspace.model_adapter.revert_model()
