"""A specimen's cells and objects as compact tables for the page."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from bloodfilm.domain.arrays import BoolArray
from bloodfilm.domain.cells import BOX, SET_BY_REVIEWER, Cells
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.objects import parse_object_id
from bloodfilm.domain.red_cell_report import OBJECT_FINDINGS, RED_CELL_FINDINGS, ParasiteState
from bloodfilm.white_cells.grouping import compute_outlier_scores, suggest_types

DEFAULT_OBJECT_LIMIT = 300  # per finding, not counting those that a person has retyped
OBJECTS_PER_NEXT_LIKELIEST = 5  # the parasite ranking continues past the suspects for this fraction of the limit
MAX_SUSPECTS = 10_000
_CLASSIFICATION_COLUMNS = ("cell_type", "subtype", "best_guess", "reason", "possible_blast", "reviewed", "duplicate_of")
_PROBABILITY_COLUMNS = ("confidence", "blast_probability")
_OBJECT_COLUMNS = ("id", "image", *BOX, "finding", "confidence", "parasite", "parasite_probability", "reviewed")
_column_cache: WeakKeyDictionary[Cells, dict[str, np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class CellTable:
    columns: list[str]
    rows: list[tuple]
    is_complete: bool  # if false, `rows` has only the changed rows
    seen_ids: list[str]  # of the cells that have been displayed; empty unless `is_complete`


@dataclass(frozen=True)
class ObjectTable:
    columns: tuple[str, ...]
    rows: list[tuple]
    totals: dict[str, int]  # by finding, listed or not
    next_likeliest_ids: list[str]  # of the undecided red cells that follow the suspects, in order


def _get_cell_columns(conclusion: Conclusion) -> dict[str, np.ndarray]:
    if conclusion.cells not in _column_cache:
        _column_cache[conclusion.cells] = _compute_cell_columns(conclusion)
    return _column_cache[conclusion.cells]


def _compute_cell_columns(conclusion: Conclusion) -> dict[str, np.ndarray]:
    cells = conclusion.cells
    image_ids = {image.image: image.id for image in conclusion.images}
    return {
        "id": cells["cell_id"],
        "image": np.array([image_ids[name] for name in cells["image"]], int),
        "edited_fields": cells[SET_BY_REVIEWER],
        **{name: cells[name] for name in (*BOX, *_CLASSIFICATION_COLUMNS, "group_id", "runner_up")},
        "suggestion": suggest_types(cells, conclusion.outputs),
        "outlier_score": compute_outlier_scores(conclusion.outputs.embeddings, cells["group_id"])
        .astype(float)
        .round(3),
        **{name: cells[name].round(3) for name in _PROBABILITY_COLUMNS},
    }


def _find_changes(current: np.ndarray, previous: np.ndarray) -> BoolArray:
    if current.dtype.kind == "f":
        return ~np.isclose(current, previous, equal_nan=True)
    return current != previous


def build_cell_table(
    conclusion: Conclusion, previous: Conclusion | None, seen_ids: list[str] | None = None
) -> CellTable | None:
    """Return all rows, or those that differ from `previous`. Return None if `previous` has other cell ids."""
    columns = _get_cell_columns(conclusion)
    rows = np.ones(len(conclusion.cells), bool)
    if previous:
        if not np.array_equal(previous.cells["cell_id"], columns["id"]):
            return None
        previous_columns = _get_cell_columns(previous)
        rows = np.logical_or.reduce([_find_changes(column, previous_columns[name]) for name, column in columns.items()])
    values = [column[rows].tolist() for column in columns.values()]
    return CellTable(list(columns), list(zip(*values, strict=True)), previous is None, seen_ids or [])


def _rank_rows(mask: np.ndarray, scores: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(mask)
    return rows[np.argsort(-scores[rows], kind="stable")]


def build_object_table(conclusion: Conclusion, limit: int = DEFAULT_OBJECT_LIMIT) -> ObjectTable:
    """Return `limit` objects of each finding by descending confidence, the suspects, and the next likeliest cells.

    Objects with a stored thumbnail come first, since the others are cropped on request.
    """
    if (objects := conclusion.objects) is None or conclusion.report.red is None:
        return ObjectTable(_OBJECT_COLUMNS, [], {}, [])
    scores = objects.confidences + objects.detections.records["pictured"] + 2 * objects.retyped
    galleries = [_rank_rows(objects.counted & objects.has_finding(finding), scores) for finding in OBJECT_FINDINGS]
    parts = [rows[: limit + objects.retyped[rows].sum()] for rows in galleries]
    is_red_cell = objects.counted & objects.has_finding(*RED_CELL_FINDINGS)
    is_unsuspected = objects.has_parasite_state(ParasiteState.NOT_SUSPECTED)
    is_undecided = objects.has_parasite_state(ParasiteState.SUSPECTED)
    suspects = _rank_rows(is_red_cell & ~is_unsuspected, objects.parasite_probabilities + is_undecided)
    next_likeliest = _rank_rows(is_red_cell & is_unsuspected, objects.parasite_probabilities)
    next_likeliest = next_likeliest[: limit // OBJECTS_PER_NEXT_LIKELIEST]
    indices = dict.fromkeys(np.concatenate([*parts, suspects[: MAX_SUSPECTS + limit], next_likeliest]).tolist())
    image_ids = {image.key: image.id for image in conclusion.images}
    rows: list[tuple] = [
        (
            *(record.object_id, image_ids[record.image], record.x, record.y, record.width, record.height),
            *(record.finding, record.confidence, record.parasite, record.parasite_probability, record.retyped),
        )
        for record in objects.records(np.array(list(indices), int))
    ]
    for object_id in conclusion.report.red.parasites.marked_ids:
        key, (left, top, right, bottom) = parse_object_id(object_id) or ("", ())
        box = (left, top, right - left, bottom - top)
        rows.append((object_id, image_ids[key], *box, "", 1, ParasiteState.CONFIRMED, 0, False))
    totals = np.bincount(objects.findings[objects.counted], minlength=len(OBJECT_FINDINGS)).tolist()
    next_ids = [record.object_id for record in objects.records(next_likeliest)]
    return ObjectTable(_OBJECT_COLUMNS, rows, dict(zip(map(str, OBJECT_FINDINGS), totals, strict=True)), next_ids)
