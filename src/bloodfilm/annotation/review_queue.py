"""The review queue: an analysis of the uncertain cells, with the columns to label in each."""

from pathlib import Path

from bloodfilm.annotation.label_store import LEFT_BLANK, Channel, Labels, LabelStore
from bloodfilm.annotation.sheet import to_relative_path
from bloodfilm.domain.cells import Cell
from bloodfilm.domain.specimen import Settings
from bloodfilm.domain.vocabulary import TYPE_HEAD, UNIDENTIFIED
from bloodfilm.inference.model import Model
from bloodfilm.io.images.discovery import Discovery, SourceGroup
from bloodfilm.io.images.sources import Source
from bloodfilm.services.analysis.runner import AnalysisRequest, run_analysis
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store

DIRECTORY_NAME = "review"
_SPECIMEN = "Queue"
Questions = dict[str, list[str]]


def _get_meta_key(specimen_id: str) -> str:
    return f"annotate_questions_{specimen_id}"


def load_questions(store: Store, specimen_id: str) -> Questions:
    """By cell id, the columns that the latest round asks a person for. Empty for an ordinary analysis.

    A column is answered once it is in the cell's `set_by_reviewer`.
    """
    return store.database.get_meta(_get_meta_key(specimen_id), Questions) or {}


def _list_cells_with_files(store: Store, specimen_id: str) -> list[tuple[Cell, str, str]]:
    """Each cell with the digest and the last path of its file."""
    cells = list(conclude(store, specimen_id).cells.records())
    files = {file.id: file for file in store.files.list_for_specimen(specimen_id)}
    file_ids = store.images.get_cell_file_ids(specimen_id, [cell.cell_id for cell in cells])
    return [(cell, (file := files[file_ids[cell.cell_id]]).digest, file.path) for cell in cells]


def _get_reviewer_labels(cell: Cell) -> Labels:
    values = {TYPE_HEAD: cell.cell_type, "subtype": cell.subtype, **cell.attributes}
    return {name: LEFT_BLANK if values[name] == UNIDENTIFIED else values[name] for name in cell.set_by_reviewer}


def collect_queue_labels(store: Store, label_store: LabelStore, directory: Path) -> None:
    """Merge the queue's labels into `label_store`, and retract those that were undone there."""
    reviewed: dict[str, Labels] = {}
    for specimen in store.specimens.list_all():
        for cell, digest, path in _list_cells_with_files(store, specimen.id):
            if labels := reviewed.setdefault(digest, {}) | _get_reviewer_labels(cell):
                reviewed[digest] = labels
                label_store.get_or_create(digest, to_relative_path(Path(path), directory))
    for digest in reviewed.keys() & label_store.images.keys():
        label_store.images[digest].retract_channel(Channel.REVIEW, reviewed[digest])
        label_store.images[digest].merge_channel(Channel.REVIEW, reviewed[digest])


def enqueue_questions(
    store: Store, sources: list[Source], questions: Questions, model: Model, um_per_px: float | None
) -> None:
    """Queue the images that `questions` names by digest. Those of earlier rounds stay, with nothing asked."""
    specimen = arranging.create_specimen(store, _SPECIMEN, "annotate")
    queued_digests = questions.keys() | {file.digest for file in store.files.list_for_specimen(specimen.id)}
    queued = list({source.digest: source for source in sources if source.digest in queued_digests}.values())
    if queued:
        discovery = Discovery([SourceGroup(_SPECIMEN, "", queued)])
        request = AnalysisRequest(
            discovery, Settings(single_cell=True, um_per_px=um_per_px), model, specimen=specimen.id
        )
        run_analysis(store, request)
    cells = _list_cells_with_files(store, specimen.id)
    with store.database.transaction(write=True):
        by_cell = {cell.cell_id: questions[digest] for cell, digest, _ in cells if digest in questions}
        store.database.set_meta(_get_meta_key(specimen.id), by_cell)
    publish(store)
