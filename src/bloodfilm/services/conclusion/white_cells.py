"""A specimen's white cells: classified, deduplicated and corrected."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, ObjectArray
from bloodfilm.domain.cells import BOX, SET_BY_REVIEWER, Cells, ClassifierOutputs, Reason, list_attribute_names
from bloodfilm.domain.edits import Correction
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.vocabulary import (
    MATURE,
    MEASUREMENTS,
    NOT_COUNTED,
    SUBTYPES,
    TYPE_HEAD,
    UNIDENTIFIED,
    HeadKind,
    get_head_kind,
)
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.parameters import BlastConfig
from bloodfilm.services.conclusion.images import ImageDuplicates
from bloodfilm.store.images import StoredCells, decode_classifications
from bloodfilm.store.models import Models
from bloodfilm.white_cells.blasts import apply_film_context
from bloodfilm.white_cells.classification import classify_cells
from bloodfilm.white_cells.grouping import add_group_columns
from bloodfilm.white_cells.lab_calibration import FilmOutputs, LabCalibration


def sort_by_image(stored: StoredCells, images: list[ImageRecord]) -> StoredCells:
    """Sort `stored` in the order of `images`."""
    ranks = {image.id: rank for rank, image in enumerate(images)}
    return stored.take(np.argsort([ranks[image] for image in stored.images.tolist()], kind="stable").astype(int))


def decode_matrix(rows: ObjectArray, dtype: str) -> FloatArray:
    """Decode `rows` of bytes to (n, width). A missing row, or one of another width than the first, is NaN."""
    size = next((len(row) for row in rows if row), 0)
    width = size // np.dtype(dtype).itemsize
    blank = np.full(width, np.nan, dtype).tobytes()
    joined = b"".join(row if row and len(row) == len(blank) else blank for row in rows)
    return np.frombuffer(joined, dtype).reshape(len(rows), width).astype(np.float32)


def _classify_batch(
    stored: StoredCells, card: ModelCard, calibration: LabCalibration, is_counted: BoolArray
) -> tuple[Cells, ClassifierOutputs]:
    """Classify detections that share one model and one storage format."""
    length = len(stored.cell_ids)
    outputs = ClassifierOutputs((), np.zeros((length, 0)), decode_matrix(stored.embeddings, "<f2"))
    if stored.logits[0] is None:
        return Cells.from_columns(decode_classifications(stored.classifications.tolist()), length), outputs
    logits = decode_matrix(stored.logits, "<f4")
    if logits.shape[1] != sum(map(len, card.heads.values())):
        raise BloodfilmError("the analysis is damaged: the number of a cell's logits does not match its model")
    measurements = dict(zip(MEASUREMENTS, stored.measurements.T, strict=True))
    film = FilmOutputs(logits, outputs.embeddings, measurements["nucleus_area_um2"], measurements["nc_ratio"])
    heads = calibration.compute_film_heads(card, film, is_counted)
    if types := heads.get(TYPE_HEAD):
        outputs = replace(outputs, types=types.names, probabilities=types.probabilities)
    attributes = {name: head for name, head in heads.items() if get_head_kind(name) is HeadKind.ATTRIBUTE}
    outputs = replace(
        outputs,
        attribute_values={name: head.names for name, head in attributes.items()},
        attribute_probabilities={name: head.probabilities.astype(np.float32) for name, head in attributes.items()},
    )
    return Cells.from_columns(classify_cells(heads, card.calibration, stored.faults), length), outputs


def classify_detections(
    stored: StoredCells,
    images: list[ImageRecord],
    models: Models,
    is_counted: BoolArray,
    calibrations: Mapping[str, LabCalibration],
) -> tuple[Cells, ClassifierOutputs]:
    """Classify each detection with its own model and calibration, relative to the `is_counted` ones."""
    batches: dict[tuple[str, bool], list[int]] = {}
    for row, (model, logits) in enumerate(zip(stored.models, stored.logits, strict=True)):
        batches.setdefault((model, logits is None), []).append(row)
    parts = [
        _classify_batch(
            stored.take(np.array(rows)),
            models.get_card(model),
            calibrations.get(model, LabCalibration()),
            is_counted[rows],
        )
        for (model, _), rows in batches.items()
    ]
    order = np.argsort([row for rows in batches.values() for row in rows]).astype(int)
    columns = dict(Cells.concatenate([cells for cells, _ in parts]).take(order).columns)
    records = {image.id: image for image in images}
    cell_images = [records[image] for image in stored.images.tolist()]
    columns["specimen"] = np.array([image.specimen for image in cell_images], object)
    columns["image"] = np.array([image.image for image in cell_images], object)
    columns["cell_id"] = stored.cell_ids
    columns |= zip(BOX, stored.boxes.T, strict=True)
    columns |= zip(MEASUREMENTS, stored.measurements.T, strict=True)
    return Cells(columns), ClassifierOutputs.concatenate([outputs for _, outputs in parts]).take(order)


class _CellEditor:
    def __init__(self, cells: Cells, extra_columns: set[str], subtypes: Mapping[str, Sequence[str]]) -> None:
        self.subtypes = subtypes
        self.columns = {name: cells.get(name).copy() for name in {*cells.columns, *extra_columns}}
        self.attributes = list_attribute_names(self.columns)

    def _set_cell_type(self, row: int, cell_type: str) -> None:
        columns = self.columns
        if cell_type != columns["cell_type"][row]:
            columns["subtype"][row] = ""
        columns["cell_type"][row] = cell_type
        columns["reviewed"][row] = True
        if cell_type == UNIDENTIFIED:
            columns["reason"][row] = Reason.LEFT_OPEN.value
            return
        is_described = cell_type not in NOT_COUNTED and any(columns[name][row] for name in self.attributes)
        columns["reason"][row] = ""
        columns["possible_blast"][row] = cell_type == "blast"
        columns["extrapolated"][row] = is_described and cell_type not in MATURE

    def apply(self, row: int, changes: dict[str, str]) -> None:
        columns = self.columns
        if "cell_type" in changes:
            self._set_cell_type(row, changes["cell_type"])
        # An undo of the type's edit can leave a subtype of another type.
        if changes.get("subtype", "") not in ("", *self.subtypes.get(columns["cell_type"][row], ())):
            changes = {name: value for name, value in changes.items() if name != "subtype"}
        for name, value in changes.items():
            columns[name][row] = value
        columns[SET_BY_REVIEWER][row] = " ".join(dict.fromkeys([*columns[SET_BY_REVIEWER][row].split(), *changes]))

    def to_cells(self) -> Cells:
        is_uncounted = np.isin(self.columns["cell_type"], NOT_COUNTED)
        for name in self.attributes:
            self.columns[name][is_uncounted] = ""
        return Cells.from_columns(self.columns, len(is_uncounted))


def apply_corrections(
    cells: Cells,
    counted_rows: IntArray,
    corrections: Sequence[Correction],
    subtypes: Mapping[str, Sequence[str]] = SUBTYPES,
) -> Cells:
    """Return `cells` with `corrections` applied, oldest first, to every detection of each cell."""
    if not corrections:
        return cells
    detection_rows = defaultdict(list)
    for row, counted_row in enumerate(counted_rows.tolist()):
        detection_rows[counted_row].append(row)
    counted_by_id = dict(zip(cells["cell_id"].tolist(), counted_rows.tolist(), strict=True))
    editor = _CellEditor(cells, {name for correction in corrections for name in correction.changes}, subtypes)
    for correction in corrections:
        for row in detection_rows[counted_by_id.get(correction.cell_id, -1)]:
            editor.apply(row, correction.changes)
    return editor.to_cells()


def conclude_white_cells(
    stored: StoredCells,
    images: list[ImageRecord],
    models: Models,
    repeats: ImageDuplicates,
    corrections: Sequence[Correction],
    separate_ids: Collection[str],
    config: BlastConfig,
    calibrations: Mapping[str, LabCalibration],
    with_groups: bool = True,
) -> tuple[Cells, ClassifierOutputs]:
    """Return a row per detection. `separate_ids` has the ids of those that a person marked as not duplicates.

    Unless `with_groups`, the columns `group_id` and `runner_up` are blank.
    """
    stored = sort_by_image(stored, images)
    cells, outputs = classify_detections(stored, images, models, np.ones(len(stored.cell_ids), bool), calibrations)
    counted_rows = repeats.compute_counted_rows(stored, cells, separate_ids)
    is_counted = counted_rows == np.arange(len(cells))
    if not is_counted.all():  # so that a second photo of the same cells changes no classification
        cells, outputs = classify_detections(stored, images, models, is_counted, calibrations)
    cells = Cells({**cells.columns, "duplicate_of": np.where(is_counted, "", stored.cell_ids[counted_rows])})
    if all(logits is not None for logits in stored.logits):  # format 1 stored final classifications
        cells = apply_film_context(cells, config)
    if with_groups:
        cells = add_group_columns(cells, outputs, counted_rows)
    subtypes = models.get_card(stored.models[-1]).subtypes if len(cells) else SUBTYPES
    return apply_corrections(cells, counted_rows, corrections, subtypes), outputs
