"""Feature tables per cell and per specimen, with matching embedding arrays."""

from collections.abc import Sequence

import numpy as np

from bloodfilm.domain.arrays import FloatArray, IntArray, ObjectArray
from bloodfilm.domain.cells import SET_BY_REVIEWER, Cells, ClassifierOutputs, list_attribute_names
from bloodfilm.domain.conclusion import SpecimenAnnotations
from bloodfilm.domain.vocabulary import (
    ATTRIBUTES,
    DROPPED,
    MEASUREMENTS,
    NOT_COUNTED,
    PARENTS,
    PER_100_WHITE,
    TYPE_HEAD,
    TYPES,
    UNIDENTIFIED,
    get_probability_column,
    normalize_name,
)
from bloodfilm.io.output import OutputTransaction
from bloodfilm.reporting.tables import write_columns, write_csv

CELL_TABLE = "cell_features.csv"
SPECIMEN_TABLE = "specimen_features.csv"
CELL_EMBEDDINGS = "cell_embeddings.npy"
SPECIMEN_EMBEDDINGS = "specimen_embeddings.npy"
_NOT_WHITE = frozenset({*NOT_COUNTED, *PER_100_WHITE})
_DECIMALS = 5


def _select_counted_rows(specimen: SpecimenAnnotations) -> IntArray:
    """Return the indices of the cells that are neither duplicates nor dropped."""
    cells = specimen.cells
    return np.flatnonzero((cells["duplicate_of"] == "") & (cells["cell_type"] != DROPPED))


def _get_likeliest_types(cells: Cells) -> ObjectArray:
    return np.where(cells["cell_type"] == UNIDENTIFIED, cells["best_guess"], cells["cell_type"])


def _compute_nanmean(values: FloatArray) -> FloatArray:
    """Average over axis 0, ignoring NaN; an all-NaN column gives NaN without a warning."""
    is_valid = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(is_valid, values, 0).sum(axis=0) / is_valid.sum(axis=0)


def _list_attribute_values(cells: Cells) -> dict[str, list[str]]:
    """WBCAtt's values are always listed, so that all exports have the same columns."""
    return {
        name: list(ATTRIBUTES.get(name) or sorted(set(cells[name]) - {""}))
        for name in list_attribute_names(cells.columns)
    }


def _get_type_columns(outputs: ClassifierOutputs) -> dict[str, FloatArray]:
    return {
        get_probability_column(TYPE_HEAD, name): column
        for name, column in zip(outputs.types, outputs.probabilities.T, strict=True)
    }


def _get_attribute_columns(outputs: ClassifierOutputs) -> dict[str, FloatArray]:
    return {
        get_probability_column(name, value): column
        for name, values in outputs.attribute_values.items()
        for value, column in zip(values, outputs.attribute_probabilities[name].T, strict=True)
    }


def _compute_specimen_features(
    cells: Cells, model_outputs: ClassifierOutputs, types: list[str], attributes: dict[str, list[str]]
) -> tuple[dict[str, float], FloatArray]:
    """Return a specimen's features, and the mean embedding of its white cells."""
    likeliest_types = _get_likeliest_types(cells)
    is_white = np.array([name not in _NOT_WHITE for name in likeliest_types], bool)
    white = cells.take(is_white)
    features = {f"share_{name}": _compute_nanmean((cells["cell_type"] == name).astype(float)) for name in types}
    features |= {f"mean_{name}": _compute_nanmean(column) for name, column in _get_type_columns(model_outputs).items()}
    features |= {
        f"share_{parent}_{name}": _compute_nanmean((cells["subtype"] == name).astype(float))
        for name, parent in PARENTS.items()
    }
    for name in MEASUREMENTS:
        features[f"mean_{name}"] = mean = _compute_nanmean(white[name])
        features[f"sd_{name}"] = np.sqrt(_compute_nanmean((white[name] - mean) ** 2))
    for name, values in attributes.items():
        present_values = white[name][white[name] != ""]
        features |= {
            f"share_{name}_{normalize_name(value)}": _compute_nanmean((present_values == value).astype(float))
            for value in values
        }
    features |= {
        f"mean_{name}": _compute_nanmean(column[is_white])
        for name, column in _get_attribute_columns(model_outputs).items()
    }
    counts = {"cells": len(cells), "white_cells": len(white)}
    rounded = {name: round(float(value), _DECIMALS) for name, value in features.items()}
    return counts | rounded, _compute_nanmean(model_outputs.embeddings[is_white])


def _write_cells(output: OutputTransaction, cells: Cells, model_outputs: ClassifierOutputs, models: np.ndarray) -> None:
    columns = {name: column for name, column in cells.columns.items() if name not in ("duplicate_of", SET_BY_REVIEWER)}
    columns["model"] = models
    probabilities = _get_type_columns(model_outputs) | _get_attribute_columns(model_outputs)
    columns |= {name: column.astype(float).round(_DECIMALS) for name, column in probabilities.items()}
    write_columns(output.stage_path(CELL_TABLE), columns)
    np.save(output.stage_path(CELL_EMBEDDINGS), model_outputs.embeddings.astype(np.float32))


def write_tables(specimens: Sequence[SpecimenAnnotations], output: OutputTransaction) -> None:
    """Write both tables and their row-aligned embeddings. `specimens` must be non-empty."""
    counted_rows = list(map(_select_counted_rows, specimens))
    cells = Cells.concatenate([source.cells.take(rows) for source, rows in zip(specimens, counted_rows, strict=True)])
    model_outputs = ClassifierOutputs.concatenate(
        [source.outputs.take(rows) for source, rows in zip(specimens, counted_rows, strict=True)]
    )
    specimen_indices = np.repeat(np.arange(len(specimens)), list(map(len, counted_rows)))
    models = np.array([specimen.model for specimen in specimens])
    _write_cells(output, cells, model_outputs, models[specimen_indices])
    types = list(dict.fromkeys([*TYPES, UNIDENTIFIED, *sorted(set(cells["cell_type"]))]))
    attributes = _list_attribute_values(cells)
    blocks = np.split(np.arange(len(cells)), np.cumsum(list(map(len, counted_rows)))[:-1])
    per_specimen = [
        _compute_specimen_features(cells.take(rows), model_outputs.take(rows), types, attributes) for rows in blocks
    ]
    table = (
        [specimen.name, specimen.model, *features.values()]
        for specimen, (features, _) in zip(specimens, per_specimen, strict=True)
    )
    write_csv(output.stage_path(SPECIMEN_TABLE), ["specimen", "model", *per_specimen[0][0]], table)
    np.save(output.stage_path(SPECIMEN_EMBEDDINGS), np.array([embedding for _, embedding in per_specimen], np.float32))
