"""The one service that runs an analysis, for the command, the Python interface and the app."""

import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from threading import Event

from filelock import FileLock, Timeout

from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.specimen import Settings, Specimen
from bloodfilm.inference.model import Model
from bloodfilm.io.images.discovery import Discovery, SourceGroup
from bloodfilm.io.images.slide import check_scale
from bloodfilm.io.images.sources import Source
from bloodfilm.io.tables.sheet import Sheet, SheetRow
from bloodfilm.services.analysis.intake import Intake
from bloodfilm.services.analysis.placement import Placement, add_digest, assign_to_specimen, merge_bloodless_specimen
from bloodfilm.services.analysis.scheduling import ObservationTask, Observer, RunCancelledError
from bloodfilm.services.analysis.workers import WorkerPool, create_thread_pool
from bloodfilm.services.review import signing
from bloodfilm.services.specimens import sheets
from bloodfilm.services.specimens.row_matching import Batch, list_spellings, normalize_key
from bloodfilm.store.files import FileState
from bloodfilm.store.overlaps import match_images
from bloodfilm.store.shared_images import find_mix_ups, touch_with_partners
from bloodfilm.store.store import Store

WorkerFactory = Callable[[Model, int], AbstractContextManager[WorkerPool]]  # takes the model and the file count
ProgressCallback = Callable[[float, int], None]  # takes the completed and the total file count
TasksByConfiguration = dict[tuple[str, Settings], list[ObservationTask]]  # by the model's identity and the settings
MAX_LISTED_ERRORS = 20
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnalysisRequest:
    """What to analyse, and how. A known specimen keeps its own model and settings, but for those given here."""

    discovery: Discovery
    settings: Settings = field(default_factory=Settings)
    model: Model | None = None  # by default the lab's, or else the bundled one
    provider: str = "cpu"
    redo: bool = False  # observe known files again, with only what is given here
    details: Mapping[str, Details] = field(default_factory=dict)  # by the specimen's name, as typed
    sheet: Sheet | None = None  # used instead of `details`
    only_details: Details | None = None  # for the only specimen of the run
    specimen: str = ""  # the id of the specimen that a person assigned all the files to
    drawn: bool = False  # the images are the demo's
    amend: str = ""  # the reason for amending each sealed specimen that the run would change

    def __post_init__(self) -> None:
        check_scale(self.settings.um_per_px)


@dataclass(frozen=True)
class AnalysisOutcome:
    specimens: list[str]  # the ids of those that the files belong to
    files: set[int]  # the ids of the stored files that were given
    notices: list[str]  # messages for the user, one sentence each
    cancelled: bool


@contextmanager
def lock_output_directory(store: Store) -> Generator[None]:
    """Allow one run at a time per output directory. The system releases the lock if the process is killed."""
    try:
        with FileLock(store.directory / ".lock", timeout=0) if store.directory else nullcontext():
            yield
    except Timeout:
        raise BloodfilmError(
            f"another run is writing to {store.directory}; wait for it, or choose another folder"
        ) from None


def load_default_model(store: Store, provider: str = "cpu") -> Model:
    """Return the model for new specimens: the lab's if one is chosen, or else the bundled one."""
    return store.models.load(store.lab.get_profile().model, provider)


def _assign_groups(
    store: Store, request: AnalysisRequest, groups: list[SourceGroup], sheet: Sheet, model_identity: str
) -> list[Placement]:
    if request.specimen:
        return [assign_to_specimen(store, group, request.specimen) for group in groups]
    details_by_key = defaultdict(list)
    for row in sheet.rows:
        details_by_key[normalize_key(row.key)].append(row.details)

    def create_specimen(group: SourceGroup, name: str) -> Specimen:
        seed = " ".join(source.digest for source in group.sources)
        specimen = store.specimens.create(seed, name, group.label, group.directory, request.settings, model_identity)
        store.specimens.save(replace(specimen, drawn=request.drawn))
        return specimen

    def list_given_details(group: SourceGroup, specimen: Specimen) -> list[Details]:
        keys = (normalize_key(specimen.name), *list_spellings(group.label)[1:])
        rows = next((details_by_key[key] for key in keys if key in details_by_key), [])
        return [*rows, *filter(None, [request.only_details])]

    intake = Intake(store, create_specimen, list_given_details, request.amend)
    return [intake.assign_group(group) for group in groups]


def _apply_sheet(store: Store, sheet: Sheet, placements: list[Placement], amend: str) -> list[str]:
    """Apply the rows to the run's specimens, and return the notices. An invalid row for one of them fails the run."""
    aliases = defaultdict(list)
    for placement in placements:
        for specimen_id in [placement.specimen_id] if placement.specimen_id else placement.specimen_ids:
            aliases[specimen_id].append(placement.group.label)
    earlier_ids = [
        specimen.id
        for placement in placements
        for specimen in store.specimens.list_in_directory(placement.group.directory)
    ]
    new_ids = [placement.specimen_id for placement in placements if placement.is_new]
    preview = sheets.apply_sheet(
        store, sheet, Batch(_list_specimen_ids(placements), earlier_ids, new_ids, aliases), amend=amend
    )
    errors = [f"row {row.number}: {row.message}" for row in preview.rows if row.is_invalid]
    if errors:
        hints = [
            f"Put the unit in the heading, as in `{question.heading} ({question.units[0]})`"
            for question in preview.unit_questions
        ]
        raise BloodfilmError("\n".join(["the details sheet cannot be used", *errors[:MAX_LISTED_ERRORS], *hints]))
    return preview.list_notices()


def _apply_only_details(store: Store, details: Details, placements: list[Placement], amend: str) -> list[str]:
    specimen_ids = {placement.specimen_id for placement in placements}
    if len(specimen_ids) > 1 or "" in specimen_ids:
        raise BloodfilmError("a white count belongs to one specimen, and this run has several; use --details")
    (specimen_id,) = specimen_ids
    row = SheetRow(1, store.specimens.get(specimen_id).name, details)
    return sheets.apply_sheet(
        store, Sheet([row]), Batch([specimen_id]), {row.number: specimen_id}, amend
    ).list_row_notices()


def _apply_settings(store: Store, request: AnalysisRequest, specimen: Specimen, model_identity: str) -> list[str]:
    """Give a specimen the requested model and settings. Returns a notice if it is sealed and keeps its own."""
    defaults = asdict(Settings())
    overrides = {name: value for name, value in asdict(request.settings).items() if value != defaults[name]}
    settings = request.settings if request.redo else replace(specimen.settings, **overrides)
    model = model_identity if request.model or request.redo else specimen.model
    if not request.redo and (settings, model) == (specimen.settings, specimen.model):
        return []
    if store.signatures.is_sealed(specimen.id):
        if not request.amend:
            return [f"{specimen.name} is signed, so it was not analysed again; --amend REASON opens an amendment"]
        signing.open_amendment(store, specimen.id, request.amend)
    store.specimens.save(replace(specimen, settings=settings, model=model))
    store.files.mark_pending(specimen.id)
    return []


def _list_pending_tasks(store: Store, request: AnalysisRequest, placements: list[Placement]) -> TasksByConfiguration:
    """Return a task for each input file that is not yet observed. Sealed specimens have none."""
    sources = _collect_sources(placements)
    tasks = defaultdict(list)
    for specimen in map(store.specimens.get, _list_specimen_ids(placements)):
        if store.signatures.is_sealed(specimen.id):
            continue
        shared_file_ids = find_mix_ups(store, specimen.id).files
        files = store.files.list_for_specimen(specimen.id)
        blood_digests = {file.digest for file in files if file.shows_blood}
        for file in files:
            is_unclaimed = (
                file.state is FileState.ELSEWHERE
                and file.id not in shared_file_ids
                and file.digest not in blood_digests
            )
            is_due = is_unclaimed or file.state in (FileState.PENDING, FileState.FAILED)
            if is_due and file.id in sources:
                tasks[specimen.model, specimen.settings].append(ObservationTask(file, sources[file.id]))
    return tasks


def prepare_run(store: Store, request: AnalysisRequest) -> tuple[list[Placement], list[str]]:
    """Place the files and apply details and settings, in one transaction. Returns the placements and notices."""
    groups = [
        replace(group, sources=[add_digest(store, source) for source in group.sources])
        for group in request.discovery.groups
    ]
    with store.database.transaction(write=True):
        model = request.model or load_default_model(store, request.provider)
        store.models.put(model)
        sheet = request.sheet or Sheet.from_mapping(request.details)
        placements = _assign_groups(store, request, groups, sheet, model.identity)
        notices = _apply_sheet(store, sheet, placements, request.amend) if request.sheet or sheet.rows else []
        if request.only_details:
            notices += _apply_only_details(store, request.only_details, placements, request.amend)
        for specimen_id in _list_specimen_ids(placements):
            notices += _apply_settings(store, request, store.specimens.get(specimen_id), model.identity)
        store.files.set_unreachable_paths(request.discovery.unreachable)
    return placements, notices


def _collect_sources(placements: list[Placement]) -> dict[int, Source]:
    """Return the input files by stored file id."""
    return {file_id: source for placement in placements for file_id, source in placement.files.items()}


def _list_specimen_ids(placements: list[Placement]) -> list[str]:
    return list(
        dict.fromkeys(specimen_id for placement in placements for specimen_id in sorted(placement.specimen_ids))
    )


def _observe(
    store: Store,
    request: AnalysisRequest,
    tasks_by_configuration: TasksByConfiguration,
    sources: dict[int, Source],
    progress: ProgressCallback,
    cancel: Event,
    create_workers: WorkerFactory,
) -> None:
    total = sum(map(len, tasks_by_configuration.values()))
    done_count = 0.0

    def advance(files: float) -> None:
        nonlocal done_count
        done_count += files
        progress(done_count, total)

    advance(0)
    for (identity, settings), tasks in tasks_by_configuration.items():
        model = store.models.load(identity, request.provider)
        store.models.put(model)
        _log.info("Observing %d files with %s and %s", len(tasks), model.card.name, settings)
        with create_workers(model, len(tasks)) as workers:
            observer = Observer(store, model, settings, workers, advance, cancel)
            observer.observe(tasks)
            new_sources = {task.file.id: task.source for task in tasks}
            for specimen_id in dict.fromkeys(task.file.specimen for task in tasks):
                observer.reobserve_scale_outliers(
                    specimen_id, new_sources if store.specimens.is_started(specimen_id) else sources
                )


def run_analysis(
    store: Store,
    request: AnalysisRequest,
    progress: ProgressCallback = lambda done_count, total: None,
    cancel: Event | None = None,
    create_workers: WorkerFactory = lambda model, files: create_thread_pool(model),
) -> AnalysisOutcome:
    """Take files into a store, and observe those that are new. `publish` then writes the reports.

    Args:
        store: The store to extend. Other threads may read and edit it meanwhile.
        request: The input files and options.
        progress: Called from this thread.
        cancel: Stops the run when set. Completed work is kept, and the same request resumes it.
        create_workers: Creates the worker pool; by default a thread pool.

    Returns:
        The specimens that the files belong to, and what a person should be told.

    Example:
        outcome = analyse(store, Request(discover(["photos"])))
    """
    cancel = cancel or Event()
    with lock_output_directory(store):
        placements, notices = prepare_run(store, request)
        tasks_by_configuration = _list_pending_tasks(store, request, placements)
        with suppress(RunCancelledError):
            _observe(
                store, request, tasks_by_configuration, _collect_sources(placements), progress, cancel, create_workers
            )
        observed = dict.fromkeys(task.file.specimen for tasks in tasks_by_configuration.values() for task in tasks)
        for specimen_id in observed:
            match_images(store.database, store.images.list_ids(specimen_id))
        with store.database.transaction(write=True):
            for placement in placements:
                merge_bloodless_specimen(store, placement)
            for specimen_id in observed:
                touch_with_partners(store, specimen_id)
    return AnalysisOutcome(
        specimens=_list_specimen_ids(placements),
        files=set(_collect_sources(placements)),
        notices=[*(notice for placement in placements for notice in placement.notices), *notices],
        cancelled=cancel.is_set(),
    )
