"""Running the red-cell networks on normalised crops."""

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from bloodfilm.domain.objects import CONTENT_LABELS, ContentClass
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS, Finding
from bloodfilm.inference.model import Model
from bloodfilm.inference.runtime import OnnxGraph
from bloodfilm.red_cells.classification import map_columns

_POINTED = (Finding.SCHISTOCYTE, Finding.TEARDROP, Finding.ACANTHOCYTE, Finding.ECHINOCYTE)  # most often confused
_BATCH = 16  # crops whose activations fit the processor's cache
_SCREENING_BATCH = 64
_MIN_SUSPECT_PROBABILITY = 0.7  # of infection; no tile's background raises a lower one to a suspect's
# Of a tile's cells, by their screened scores. Omitting the rest lowers its background by 0.08 log odds on average.
_BACKGROUND_SHARE = 0.5
_MIN_BACKGROUND_COUNT = 60
_CRITICAL = (Finding.SCHISTOCYTE, Finding.SICKLE_CELL)
_MIN_CRITICAL_PROBABILITY = 0.05
_PLAIN = (Finding.NORMAL, Finding.UNREADABLE)

GraphOutputs = dict[str, FloatArray]


def run_graph(graph: OnnxGraph, normalised: UInt8Array, batch_size: int = _BATCH) -> GraphOutputs:
    """Run `graph` in batches. Its input is crops stacked vertically into one image."""
    parts = [
        graph(normalised[start : start + batch_size].reshape(-1, *normalised.shape[2:]))
        for start in range(0, len(normalised), batch_size)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in graph.outputs}


def _average_views(
    graph: OnnxGraph, output_name: str, normalised: UInt8Array, probabilities: FloatArray, mask: BoolArray
) -> None:
    """Replace the `mask` rows of `probabilities` with the geometric mean of `output_name` over four orientations."""
    if len(selected := normalised[mask]):
        views = np.concatenate(
            [selected[:, ::-1, ::-1], selected.swapaxes(1, 2)[:, ::-1], selected.swapaxes(1, 2)[:, :, ::-1]]
        )
        others = run_graph(graph, views)[output_name].reshape(3, len(selected), -1)
        means = (probabilities[mask] * others.prod(axis=0, dtype=np.float64)) ** 0.25
        probabilities[mask] = means / means.sum(axis=1, keepdims=True)


def screen_crops(model: Model, normalised: UInt8Array) -> GraphOutputs:
    """Return the screening network's outputs. Without that network they are zeros, which settle no cell."""
    if model.red_screening:
        return run_graph(model.red_screening, normalised, _SCREENING_BATCH)
    config = model.card.red_cells
    widths = {"contents": len(config.stain.labels), "shapes": len(config.shapes.labels), "red_cell_um": 1}
    return {name: np.zeros((len(normalised), width), np.float32) for name, width in widths.items()}


def _run_stain_network(model: Model, normalised: UInt8Array, mask: BoolArray, outputs: GraphOutputs) -> None:
    """Overwrite the `mask` rows of `outputs` with the stain network's."""
    if not mask.any():
        return
    config = model.card.red_cells.stain
    selected = normalised[mask]
    stain = run_graph(model.red_stain, selected)
    infected = map_columns(stain["contents"], config.labels, CONTENT_LABELS)[:, ContentClass.INFECTED]
    _average_views(model.red_stain, "contents", selected, stain["contents"], infected >= config.tta_threshold)
    stain["contents"] = map_columns(stain["contents"], config.labels, CONTENT_LABELS)
    for name, values in outputs.items():
        values[mask] = stain[name]


def is_plainly_uninfected(model: Model, screened: GraphOutputs) -> BoolArray:
    """Return the mask of the crops that are uninfected red cells by their `screened` outputs."""
    config = model.card.red_cells.stain
    contents = map_columns(screened["contents"], config.labels, CONTENT_LABELS)
    return contents[:, ContentClass.RED_CELL] > config.screening_probability


def has_critical_shape(shapes: FloatArray) -> BoolArray:
    """Return the mask of the (n, RED_CELL_FINDINGS) `shapes` that the stain network must tell from dirt."""
    return shapes[:, np.isin(RED_CELL_FINDINGS, _CRITICAL)].sum(axis=1) >= _MIN_CRITICAL_PROBABILITY


def infer_contents(
    model: Model, normalised: UInt8Array, screened: GraphOutputs, is_settled: BoolArray, tile_indices: IntArray
) -> GraphOutputs:
    """Return the stain network's outputs, with `contents` in `ContentClass` order.

    The `is_settled` crops keep their `screened` outputs. But a possible parasite's probability is corrected by the
    highest tenth of its tile's scores, so there the network also sees the cells likeliest to be among those.
    """
    config = model.card.red_cells.stain
    contents = map_columns(screened["contents"], config.labels, CONTENT_LABELS)
    screened_scores = contents[:, ContentClass.INFECTED].copy()
    outputs = {"contents": contents, "platelet_um": np.zeros((len(normalised), 1), np.float32)}
    if config.stage_labels:
        outputs["stages"] = np.zeros((len(normalised), len(config.stage_labels)), np.float32)
    _run_stain_network(model, normalised, ~is_settled, outputs)
    is_background = np.zeros(len(normalised), bool)
    for tile_index in np.unique(tile_indices[contents[:, ContentClass.INFECTED] >= _MIN_SUSPECT_PROBABILITY]):
        rows = np.flatnonzero(tile_indices == tile_index)
        count = max(_MIN_BACKGROUND_COUNT, round(_BACKGROUND_SHARE * len(rows)))
        is_background[rows[np.argsort(-screened_scores[rows], kind="stable")[:count]]] = True
    _run_stain_network(model, normalised, is_settled & is_background, outputs)
    return outputs


def infer_shapes(
    model: Model, normalised: UInt8Array, screened: GraphOutputs, may_skip: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Return the shape network's probabilities, in RED_CELL_FINDINGS order, and its diameters in µm.

    It skips those of the `may_skip` crops that are normal or unreadable by their `screened` outputs.
    """
    config = model.card.red_cells.shapes
    shapes, diameters_um = screened["shapes"].copy(), screened["red_cell_um"].copy()
    plain_probabilities = shapes[:, np.isin(config.labels, _PLAIN)].sum(axis=1)
    if len(rows := np.flatnonzero(~may_skip | (plain_probabilities <= config.screening_probability))):
        selected = normalised[rows]
        outputs = run_graph(model.red_shapes, selected)
        is_pointed = np.isin(config.labels, _POINTED)[outputs["shapes"].argmax(axis=1)]
        is_uncertain = is_pointed & (outputs["shapes"].max(axis=1) < config.tta_threshold)
        _average_views(model.red_shapes, "shapes", selected, outputs["shapes"], is_uncertain)
        shapes[rows], diameters_um[rows] = outputs["shapes"], outputs["red_cell_um"]
    return map_columns(shapes, config.labels, RED_CELL_FINDINGS), diameters_um[:, 0]
