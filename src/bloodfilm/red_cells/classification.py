"""From each object's network outputs, and those of its neighbours, to its reported finding."""

from collections.abc import Sequence

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, RecordArray
from bloodfilm.domain.objects import (
    CONTENT_LABELS,
    ORIGIN_LABELS,
    OUTLINE_FIELDS,
    ContentClass,
    DetectionOrigin,
    ObjectDetections,
)
from bloodfilm.domain.red_cell_report import OBJECT_FINDINGS, RED_CELL_FINDINGS, Finding
from bloodfilm.inference.parameters import RedCellConfig, RedShapeConfig, RedStainConfig

# Each shape's share of the red cells in the films that a lab sees.
USUAL_SHARES = {Finding.NORMAL: 0.55, Finding.UNREADABLE: 0.2}
USUAL_ABNORMAL_SHARE = 0.025
USUAL_WEIGHT_CELLS = 30  # the weight of the usual shares as a film's prior
FILM_WEIGHT_CELLS = 40  # the weight of the film's shares as an area's prior
EM_ITERATIONS = 4
MIN_CELLS_TO_COMPARE = 3
MIN_CELLS_IN_TAIL = 12  # readable cells of an area, before it can be called the film's tail
CLEAR_PALLOR = 0.2
MIN_SHARE_WITH_PALLOR = 0.15
_SPHEROCYTE, _NORMAL, _UNREADABLE = map(
    RED_CELL_FINDINGS.index, (Finding.SPHEROCYTE, Finding.NORMAL, Finding.UNREADABLE)
)


def map_columns(values: FloatArray, labels: Sequence[str], target_labels: Sequence[str]) -> FloatArray:
    """Reorder the last axis of `values` from `labels` to `target_labels`. A missing label's column is zero."""
    mapped = np.zeros((*values.shape[:-1], len(target_labels)), values.dtype)
    mapped[..., [target_labels.index(label) for label in labels]] = values
    return mapped


def apply_shape_priors(shapes: FloatArray, areas: IntArray, counted: BoolArray, config: RedShapeConfig) -> FloatArray:
    """Reweight the network's (n, findings) probabilities by priors estimated from the same cells.

    The network learnt from far more abnormal cells than a film has. So the shares are estimated by expectation
    maximisation, first for the film, from its `counted` cells, and then for each of the ascending `areas`.
    """
    priors = [
        [USUAL_SHARES.get(Finding(label), USUAL_ABNORMAL_SHARE) for label in config.labels],
        config.training_shares,
    ]
    usual_shares, training_shares = map_columns(np.array(priors, np.float32), config.labels, RED_CELL_FINDINGS)
    training_shares[training_shares == 0] = 1  # a shape that the network lacks has probability zero
    max_shares = np.ones_like(usual_shares)
    max_shares[CODES[Finding.SCHISTOCYTE]] = config.max_fragment_share

    def apply_prior(probabilities: FloatArray, shares: FloatArray) -> FloatArray:
        weighted = probabilities * (np.clip(shares, config.min_share, max_shares) / training_shares)
        return weighted / np.maximum(weighted.sum(axis=1, keepdims=True), 1e-12)

    film = usual_shares
    values_subset = shapes[counted]
    for _ in range(EM_ITERATIONS):
        film = (apply_prior(values_subset, film).sum(axis=0) + USUAL_WEIGHT_CELLS * usual_shares) / (
            len(values_subset) + USUAL_WEIGHT_CELLS
        )
    probabilities = apply_prior(shapes, film)
    _, starts, lengths = np.unique(areas, return_index=True, return_counts=True)
    for _ in range(EM_ITERATIONS // 2):
        totals = np.add.reduceat(probabilities, starts) + FILM_WEIGHT_CELLS * film
        probabilities = apply_prior(shapes, np.repeat(totals / totals.sum(axis=1, keepdims=True), lengths, axis=0))
    return probabilities


def compute_area_quantiles(
    values: FloatArray, areas: IntArray, mask: BoolArray, min_count: int = 1, quantile: float = 0.5
) -> FloatArray:
    """Return for each object the `quantile` of the `mask` values in its area; NaN if there are under `min_count`."""
    lengths = np.bincount(areas[mask], minlength=areas.max(initial=0) + 1)
    values_subset = values[mask].astype(np.float32)
    ordered = np.append(values_subset[np.lexsort([values_subset, areas[mask]])], np.float64("nan"))
    indices = np.cumsum(lengths) - lengths + (quantile * lengths).astype(int)
    return ordered[np.where(lengths >= min_count, indices, -1)][areas]


def reclassify_flattened_cells(
    findings: IntArray, records: RecordArray, areas: IntArray, counted: BoolArray, config: RedShapeConfig
) -> IntArray:
    """Reclassify the spherocytes in `findings` that only lost their pallor, as cells do in a film's tail.

    True spherocytes are smaller and denser than the other cells of their area. Where they are not, they are normal
    cells. Where most cells are like them, the area is the tail, and nothing in it can be read.
    """
    raw_findings = records["shapes"].argmax(
        axis=1
    )  # weighing would leave a spherocytosis too few normal cells to compare
    is_spherocyte = raw_findings == _SPHEROCYTE
    is_normal = raw_findings == _NORMAL
    readable = findings != _UNREADABLE

    def compute_ratio(values: FloatArray) -> FloatArray:
        """Of spherocytes to normal cells: halfway between each area's and the film's, since an area has few."""
        values_subset = compute_area_quantiles(values, areas, is_spherocyte) / compute_area_quantiles(
            values, areas, is_normal, MIN_CELLS_TO_COMPARE
        )
        finite_ratios = values_subset[np.isfinite(values_subset) & counted]
        return (values_subset + np.median(finite_ratios)) / 2 if len(finite_ratios) else values_subset

    width = compute_ratio(records["diameter_um"])
    compactness = compute_ratio(records["density"]) / width
    is_distinct = (width <= config.max_spherocyte_width) & (compactness >= config.min_spherocyte_compactness)
    round_cells = np.bincount(areas, is_spherocyte | is_normal)[areas]
    with_pallor = np.bincount(areas, readable & (records["pallor"] >= CLEAR_PALLOR))[areas]
    has_enough_cells = round_cells >= MIN_CELLS_IN_TAIL
    mostly_flat = np.bincount(areas, is_spherocyte)[areas] > round_cells / 2
    in_tail = has_enough_cells & ~is_distinct & (mostly_flat | (with_pallor < MIN_SHARE_WITH_PALLOR * round_cells))
    is_flattened = (findings == _SPHEROCYTE) & ~is_distinct & (has_enough_cells | np.isfinite(width))
    cell_width, cell_density = (
        records[name] / compute_area_quantiles(records[name], areas, is_normal, MIN_CELLS_TO_COMPARE)
        for name in ("diameter_um", "density")
    )
    is_flattened |= (findings == _SPHEROCYTE) & (
        (cell_width > config.max_spherocyte_cell_width)
        | (cell_density < config.min_spherocyte_cell_compactness * cell_width)
    )
    return np.select([in_tail & readable, is_flattened], [_UNREADABLE, _NORMAL], findings)


def find_artefact_patches(records: RecordArray, areas: IntArray, config: RedShapeConfig) -> BoolArray:
    """Return the mask of the `records` whose area has many echinocytes or target cells, if the median area has few.

    A patient's shapes occur all over the film, whereas slow drying crenates patches of it, or leaves refractile rings.
    """
    raw_findings = records["shapes"].argmax(axis=1)
    is_readable = records["shapes"].any(axis=1) & (raw_findings != _UNREADABLE)
    readable_counts = np.bincount(areas, is_readable)
    is_judged = readable_counts >= MIN_CELLS_IN_TAIL
    is_patch = np.zeros(len(readable_counts), bool)
    for finding in (Finding.ECHINOCYTE, Finding.TARGET_CELL):
        shares = np.bincount(areas, is_readable & (raw_findings == CODES[finding])) / np.maximum(readable_counts, 1)
        if is_judged.any() and np.median(shares[is_judged]) < config.patchy_echinocyte_share:
            is_patch |= is_judged & (shares > config.min_patch_share)
    return is_patch[areas]


CODES = {finding: code for code, finding in enumerate(OBJECT_FINDINGS)}
GIANT_UM = 6.5  # nearly as wide as a red cell
MIN_CLUMP_SIZE = 4


def compute_contents(records: RecordArray, config: RedStainConfig) -> FloatArray:
    """Probabilities of each Content, where a red cell may be an infected one."""
    weights = np.array([config.origin_weights[origin] for origin in ORIGIN_LABELS], np.float32)
    contents = records["contents"] * map_columns(weights, config.labels, CONTENT_LABELS)[records["origin"]]
    contents /= np.maximum(contents.sum(axis=1, keepdims=True), 1e-9)
    contents[:, ContentClass.RED_CELL] += contents[:, ContentClass.INFECTED]
    return contents


def reclassify_nuclei(records: RecordArray, config: RedStainConfig) -> None:
    """Move the parasite and platelet probabilities of dense white-cell candidates to WHITE_CELL, in place.

    The network takes some small, clumped nuclei for schizonts or giant platelets, which are far less dense.
    """
    if config.min_nucleus_density is None:
        return
    is_nucleus = (records["origin"] == DetectionOrigin.WHITE_CELL) & (records["density"] >= config.min_nucleus_density)
    contents = records["contents"]
    for content in (ContentClass.INFECTED, ContentClass.PLATELET):
        contents[is_nucleus, ContentClass.WHITE_CELL] += contents[is_nucleus, content]
        contents[is_nucleus, content] = 0


def _match_boxes(boxes: FloatArray, records: RecordArray) -> BoolArray:
    """Return the (boxes, records) mask of equal boxes. A record's box is rounded."""
    return (np.abs(boxes[:, None] - records["box"]) <= 1).all(axis=2)


def find_clump_rows(records: RecordArray, boxes: FloatArray, config: RedStainConfig) -> IntArray:
    """Return the rows of the whole `records` that have one of the clump head's (n, 4) `boxes` and are no red cells."""
    is_not_red = records["contents"][:, ContentClass.RED_CELL] <= config.max_clump_red_probability
    return np.flatnonzero(_match_boxes(boxes, records).any(axis=0) & is_not_red & ~records["cut"])


def find_non_white_boxes(
    records: RecordArray, boxes: FloatArray, is_lymphoid: BoolArray, config: RedStainConfig
) -> BoolArray:
    """Return the mask of the (n, 4) white-cell candidate `boxes` whose record is surely a red cell or a platelet.

    A candidate that `is_lymphoid` (a lymphocyte or a possible blast) must be surely uninfected or surely infected, and
    is never in the mask as a platelet or a clump.
    """
    records = records[~records["cut"]]  # of any origin: a box that is also a red cell's has only one record
    contents = records["contents"].astype(np.float32)
    non_white = np.maximum(
        contents[:, ContentClass.RED_CELL] + contents[:, ContentClass.INFECTED],
        contents[:, ContentClass.PLATELET] + contents[:, ContentClass.CLUMP],
    )
    is_non_white = np.where(
        is_lymphoid[:, None],
        (contents[:, ContentClass.RED_CELL] > config.non_white_probability)
        | (contents[:, ContentClass.INFECTED] > config.lymphoid_infected_probability),
        (np.minimum(non_white, 1) > config.non_white_probability) | records["clump"],
    )
    return (_match_boxes(boxes, records) & is_non_white).any(axis=1)


def find_red_cell_boxes(records: RecordArray, boxes: FloatArray, config: RedStainConfig) -> BoolArray:
    """Return the mask of the (n, 4) white-cell candidate `boxes` that need no classifier: they are surely red cells."""
    contents = records["contents"].astype(np.float32)
    is_red = contents[:, ContentClass.RED_CELL] + contents[:, ContentClass.INFECTED] > config.non_white_probability
    is_red &= records["density"] < config.max_red_cell_density
    return _match_boxes(boxes, records[is_red]).any(axis=1)


def has_shape(records: RecordArray, contents: FloatArray, config: RedStainConfig) -> BoolArray:
    return ~records["cut"] & ~records["clump"] & (contents[:, ContentClass.RED_CELL] >= config.min_red_cell_probability)


def _correct_shapes(records: RecordArray, config: RedShapeConfig) -> FloatArray:
    """Return the shape probabilities, corrected by each cell's size, pallor and outline."""
    shapes = records["shapes"].astype(np.float32)
    is_ring = (records["diameter_um"] >= config.ring_diameter_um) & (records["pallor"] >= config.ring_pallor)
    shapes[is_ring, CODES[Finding.SCHISTOCYTE]] *= config.ring_discount
    is_pair = (records["diameter_um"] >= config.pair_diameter_um) & (records["pallor"] < config.pair_pallor)
    shapes[is_pair, CODES[Finding.UNREADABLE]] += shapes[is_pair, CODES[Finding.ELLIPTOCYTE]]
    shapes[is_pair, CODES[Finding.ELLIPTOCYTE]] = 0
    is_foreign = records["contents"][:, ContentClass.RED_CELL] < config.min_sickle_clean_probability
    shapes[is_foreign, _UNREADABLE] += shapes[is_foreign, CODES[Finding.SICKLE_CELL]]
    shapes[is_foreign, CODES[Finding.SICKLE_CELL]] = 0
    for finding in (Finding.HYPOCHROMIC, Finding.TARGET_CELL):  # the rings of an unstained cell are refraction
        shapes[records["unstained"], _UNREADABLE] += shapes[records["unstained"], CODES[finding]]
        shapes[records["unstained"], CODES[finding]] = 0
    rows = np.flatnonzero(records["area_um2"])
    shapes[rows] = _apply_outlines(shapes[rows], records[rows], config)
    return shapes


def _apply_outlines(shapes: FloatArray, records: RecordArray, config: RedShapeConfig) -> FloatArray:
    """Return `shapes` with the fragments and sickle cells that the outlines in `records` contradict or add."""
    area, length, width, solidity = (records[name].astype(np.float32) for name in OUTLINE_FIELDS)
    is_oval = (area >= config.min_oval_area_um2) & (solidity >= config.min_oval_solidity)
    for finding, is_contradicted in (
        (Finding.SCHISTOCYTE, is_oval | (area > config.max_fragment_area_um2)),
        (Finding.SICKLE_CELL, length < config.min_sickle_elongation * width),
    ):
        shapes[is_contradicted, _UNREADABLE] += config.unreadable_fallback * shapes[is_contradicted, CODES[finding]]
        shapes[is_contradicted, CODES[finding]] = 0
    is_boat = (
        (length >= config.boat_length_um)
        & (length >= config.boat_elongation * width)
        & (area < config.max_boat_extent * length * width)
    )
    shapes[is_boat, CODES[Finding.SICKLE_CELL]] += shapes[is_boat, CODES[Finding.ELLIPTOCYTE]]
    shapes[is_boat, CODES[Finding.ELLIPTOCYTE]] = 0
    return shapes


def classify_without_context(records: RecordArray, config: RedCellConfig) -> tuple[IntArray, FloatArray]:
    """Return each record's index into OBJECT_FINDINGS and its confidence, without context."""
    contents = compute_contents(records, config.stain)
    content = contents.argmax(axis=1)
    shapes = _correct_shapes(records, config.shapes)
    is_red = content == ContentClass.RED_CELL
    is_whole = ~records["cut"]
    is_shaped = has_shape(records, contents, config.stain)
    is_platelet = (
        (content == ContentClass.PLATELET) & is_whole & (records["diameter_um"] >= config.stain.min_platelet_um)
    )
    is_platelet &= (
        contents[:, [ContentClass.PLATELET, ContentClass.CLUMP]].sum(axis=1) >= config.stain.min_platelet_probability
    )
    if config.stain.min_nucleus_density:  # the detector also boxes some lymphocytes as platelets
        is_platelet &= (records["diameter_um"] < GIANT_UM) | (records["density"] < config.stain.min_nucleus_density)
    is_clump = ((contents[:, ContentClass.CLUMP] >= config.stain.min_clump_probability) & is_whole) | (
        is_platelet & (records["cluster"] >= MIN_CLUMP_SIZE)
    )
    cases = [
        (records["clump"], CODES[Finding.PLATELET_CLUMP]),
        (is_shaped, shapes.argmax(axis=1)),
        (is_red, CODES[Finding.UNREADABLE]),
        (is_clump, CODES[Finding.PLATELET_CLUMP]),
        (is_platelet & (records["diameter_um"] >= GIANT_UM), CODES[Finding.GIANT_PLATELET]),
        (is_platelet, CODES[Finding.PLATELET]),
    ]
    findings = np.select([condition for condition, _ in cases], [code for _, code in cases], CODES[Finding.ARTEFACT])
    return findings, np.where(is_shaped, shapes.max(axis=1, initial=0), contents.max(axis=1, initial=0))


def compute_area_indices(detections: ObjectDetections) -> IntArray:
    """Return each object's (n,) zero-based area index, unique across images."""
    changes = (np.diff(detections.images) != 0) | (np.diff(detections.records["area"]) != 0)
    return np.concatenate([[0], np.cumsum(changes)])[: len(detections)]


def classify_objects(
    detections: ObjectDetections, counted: BoolArray, config: RedCellConfig
) -> tuple[IntArray, FloatArray]:
    """As `classify_without_context`, with each red cell adjusted by its area and by the `counted` cells of its film."""
    findings, confidences = classify_without_context(detections.records, config)
    rows = np.flatnonzero(
        has_shape(detections.records, compute_contents(detections.records, config.stain), config.stain)
    )
    if len(rows):
        records = detections.records[rows]
        areas = compute_area_indices(detections)[rows]
        shapes = apply_shape_priors(_correct_shapes(records, config.shapes), areas, counted[rows], config.shapes)
        findings[rows] = reclassify_flattened_cells(shapes.argmax(axis=1), records, areas, counted[rows], config.shapes)
        findings[rows[find_artefact_patches(records, areas, config.shapes)]] = _UNREADABLE
        confidences[rows] = shapes.max(axis=1)
    return findings, confidences
