"""Observing the red cells and platelets of tiles, and selecting those that keep a thumbnail."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import cv2
import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, RecordArray, UInt8Array
from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.objects import (
    OBJECT_DTYPE,
    OUTLINE_FIELDS,
    ContentClass,
    DetectionOrigin,
    ObservedObjects,
)
from bloodfilm.domain.red_cell_report import OBJECT_FINDINGS, Finding
from bloodfilm.inference.model import Model
from bloodfilm.inference.parameters import RedCellConfig, RedStainConfig
from bloodfilm.io.images.slide import estimate_background_color
from bloodfilm.red_cells import classification, crops, inference, outlines
from bloodfilm.red_cells.classification import CODES, map_columns
from bloodfilm.red_cells.extraction import RedCellTile, TileCrops, crop_tiles

PER_TILE = 400
PER_IMAGE = 2_000
PER_FINDING = 12  # in a tile, unless every one matters
EXAMPLES = 3  # of what is normal
OBJECTS_PER_EXAMPLE = 30  # a film of small pictures has many of them
_CRITICAL = (Finding.SCHISTOCYTE, Finding.SICKLE_CELL, Finding.PLATELET_CLUMP, Finding.GIANT_PLATELET)
_ORDINARY = (Finding.NORMAL, Finding.UNREADABLE, Finding.PLATELET)


def select_thumbnail_rows(records: RecordArray, findings: IntArray, max_count: int, config: RedStainConfig) -> IntArray:
    """Return up to `max_count` rows: possible parasites and critical findings first, then examples of the others."""
    priorities = np.full(len(records), np.inf)
    examples = min(EXAMPLES, 1 + len(records) // OBJECTS_PER_EXAMPLE)
    for code in set(findings.tolist()) - {CODES[Finding.ARTEFACT]}:
        finding = OBJECT_FINDINGS[code]
        rows = np.flatnonzero(findings == code)
        quota = (examples if finding in _ORDINARY else PER_FINDING) * (max_count // PER_TILE) ** 2
        if finding not in _CRITICAL and len(rows) > quota:
            rows = rows[np.arange(quota) * len(rows) // quota]
        priorities[rows] = np.arange(len(rows)) / (8 if finding in _CRITICAL else 1)
    parasite_probabilities = records["contents"][:, ContentClass.INFECTED]
    suspects = np.argsort(-parasite_probabilities, kind="stable")[
        : np.count_nonzero(parasite_probabilities >= config.thumbnail_probability)
    ]
    priorities[suspects] = np.minimum(priorities[suspects], np.arange(len(suspects)) / 32)
    return np.sort(np.argsort(priorities, kind="stable")[: min(max_count, np.isfinite(priorities).sum())])


MAX_OBJECTS = 24_000  # of one image
TOUCHING_UM = 4.0  # between the centres of platelets that lie together
MAX_DIAMETER_RATIO = 1.2  # an object's diameter over its box's
USUAL_BOX_UM = 9.0  # assumed for a crop that has no box


def _count_clusters(centres_um: FloatArray) -> IntArray:
    """Return each cluster's platelet count on its member with the most neighbours, and 0 on the others."""
    distances = np.linalg.norm(centres_um[:, None] - centres_um, axis=2)
    neighbours = (distances < TOUCHING_UM).sum(axis=1)
    ranks = neighbours - np.arange(len(neighbours)) / (len(neighbours) + 1)
    is_centre = ranks >= np.where(distances < 2 * TOUCHING_UM, ranks, 0).max(axis=1)
    return np.minimum(neighbours, 255) * is_centre


def infer_records(
    model: Model,
    pixels: UInt8Array,
    film: FloatArray,
    origins: np.ndarray | int = DetectionOrigin.RED_CELL,
    cut: np.ndarray | bool = False,
    box_sizes_um: np.ndarray | float = USUAL_BOX_UM,
    tile_indices: IntArray | None = None,
) -> RecordArray:
    """Return object records, without boxes, for (n, size_px, size_px, 3) crops.

    `film` is the colour of the film's red cells: (3,) for all crops, or (n, 3). By default each crop is its own tile.
    Only whole red cells get a shape and an outline, and only those and platelets a diameter.
    """
    config = model.card.red_cells
    small = crops.pool_crops(pixels, config.crops)
    glass = crops.estimate_glass(small)
    densities = crops.compute_densities(small, glass)
    rims = np.maximum(crops.measure_cell_colours(densities)[:, 1], 0.01)
    normalised = crops.normalize_crops(pixels, glass, film, config.crops)
    records = np.zeros(len(pixels), OBJECT_DTYPE)
    records["origin"] = origins
    screened = inference.screen_crops(model, normalised)
    may_skip = records["origin"] == DetectionOrigin.RED_CELL
    records["cut"] = cut
    shapes = np.zeros(records["shapes"].shape, np.float32)
    diameters_um = np.zeros(len(pixels), np.float32)

    def add_shapes(mask: BoolArray) -> None:
        screened_rows = {name: values[mask] for name, values in screened.items()}
        shapes[mask], diameters_um[mask] = inference.infer_shapes(
            model, normalised[mask], screened_rows, may_skip[mask]
        )

    is_plain = may_skip & inference.is_plainly_uninfected(model, screened)
    add_shapes(is_plain & ~records["cut"])
    tile_indices = np.arange(len(pixels)) if tile_indices is None else tile_indices
    is_settled = is_plain & ~inference.has_critical_shape(shapes)
    stain = inference.infer_contents(model, normalised, screened, is_settled, tile_indices)
    records["density"] = rims / np.maximum(film[..., 1], 0.01)
    records["contents"] = stain["contents"]
    classification.reclassify_nuclei(records, config.stain)
    if config.stain.stage_labels:
        is_candidate = records["contents"][:, ContentClass.INFECTED] >= config.stain.thumbnail_probability
        records["stages"][is_candidate] = map_columns(
            stain["stages"][is_candidate], config.stain.stage_labels, list(PARASITE_STAGES)
        )
    records["unstained"] = film[..., 1] - film.min(axis=-1) < config.stain.min_stain_chroma
    contents = classification.compute_contents(records, config.stain)
    records["diameter_um"] = np.where(contents.argmax(axis=1) == ContentClass.PLATELET, stain["platelet_um"][:, 0], 0)
    has_shape = classification.has_shape(records, contents, config.stain)
    add_shapes(has_shape & ~is_plain)
    if len(rows := np.flatnonzero(has_shape)):
        records["shapes"][rows] = shapes[rows]
        records["diameter_um"][rows] = diameters_um[rows]
        measurements = outlines.measure_outlines(
            normalised[rows], np.broadcast_to(box_sizes_um, (len(pixels), 2))[rows], config.crops
        )
        for name, values in zip(OUTLINE_FIELDS, measurements.T, strict=True):
            records[name][rows] = values
    center = slice(small.shape[1] // 2 - 2, small.shape[1] // 2 + 2)
    records["pallor"] = np.clip(1 - densities[:, center, center, 1].min(axis=(1, 2)) / rims, 0, 1)
    return records


def observe_tiles(model: Model, tiles: Sequence[RedCellTile]) -> list[ObservedObjects]:
    """Run both networks on the candidates of `tiles`, which may be of different images, in one batch.

    Example:
        (observed,) = observe_tiles(model, [RedCellTile(photo, 0.1, (0, 0, photo.width, photo.height), candidates)])
    """
    config = model.card.red_cells
    crops_by_tile = crop_tiles(tiles, config.crops)
    filled = [tile_crops for tile_crops in crops_by_tile if tile_crops]
    if not filled:
        return [ObservedObjects() for _ in tiles]
    lengths = [len(tile_crops.boxes) for tile_crops in filled]
    boxes = np.concatenate([tile_crops.boxes for tile_crops in filled])
    um_per_px = np.repeat([tile_crops.um_per_px for tile_crops in filled], lengths)
    records = infer_records(
        model,
        np.concatenate([tile_crops.pixels for tile_crops in filled]),
        np.repeat([tile_crops.film for tile_crops in filled], lengths, axis=0),
        np.concatenate([tile_crops.origins for tile_crops in filled]),
        np.concatenate([tile_crops.is_cut for tile_crops in filled]),
        (boxes[:, 2:] - boxes[:, :2]) * um_per_px[:, None],
        np.repeat(np.arange(len(filled)), lengths),
    )
    records["box"] = boxes
    box_um = geometry.compute_diameters(records["box"]) * um_per_px
    records["diameter_um"] = np.where(
        records["diameter_um"], np.minimum(records["diameter_um"], MAX_DIAMETER_RATIO * box_um), box_um
    )
    spans = [slice(start, end) for start, end in pairwise(accumulate(lengths, initial=0))]
    is_platelet = (
        classification.compute_contents(records, config.stain)[:, [ContentClass.PLATELET, ContentClass.CLUMP]].sum(
            axis=1
        )
        > config.stain.min_cluster_probability
    )
    centres_um = geometry.compute_centers(records["box"]) * um_per_px[:, None]
    for span in spans:
        if len(rows := span.start + np.flatnonzero(is_platelet[span])):
            records["cluster"][rows] = _count_clusters(centres_um[rows])
    findings, _ = classification.classify_without_context(records, config)
    observed = (
        _attach_thumbnails(records[span], findings[span], tile_crops, config.stain)
        for tile_crops, span in zip(filled, spans, strict=True)
    )
    return [next(observed) if tile_crops else ObservedObjects() for tile_crops in crops_by_tile]


def _attach_thumbnails(
    records: RecordArray, findings: IntArray, tile: TileCrops, config: RedStainConfig
) -> ObservedObjects:
    rows = select_thumbnail_rows(records, findings, PER_TILE, config)
    records["pictured"][rows] = True
    # The networks' crops are mirrored at the image's edge, where a person would see one object as two.
    thumbnails = tile.area.extract_crops(
        geometry.compute_centers(tile.boxes[rows]), fill_colour=estimate_background_color(tile.area.pixels)
    )
    return ObservedObjects(records, dict(zip(rows.tolist(), map(_encode_jpeg, thumbnails), strict=True)))


def _encode_jpeg(crop: UInt8Array) -> bytes:
    # Colour keeps its full resolution, since a parasite's chromatin dot is a few pixels wide.
    settings = [cv2.IMWRITE_JPEG_QUALITY, 88, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", crop[..., ::-1], [*settings, cv2.IMWRITE_JPEG_OPTIMIZE, 1])[1].tobytes()


def merge_tiles(tiles: Sequence[ObservedObjects], config: RedCellConfig) -> ObservedObjects:
    """Merge an image's `tiles`. Beyond `MAX_OBJECTS`, an evenly spaced subset of tiles is kept."""
    tiles = [tile for tile in tiles if len(tile.records)]
    if not tiles:
        return ObservedObjects()
    if len(tiles) == 1:
        return tiles[0]
    share = min(1.0, MAX_OBJECTS / sum(len(tile.records) for tile in tiles))
    tiles = [
        tiles[index] for index in np.linspace(0, len(tiles) - 1, max(1, int(share * len(tiles)))).round().astype(int)
    ]
    lengths = [len(tile.records) for tile in tiles]
    starts = np.cumsum([0, *lengths[:-1]]).tolist()
    jpegs = {
        start + row: jpeg for start, tile in zip(starts, tiles, strict=True) for row, jpeg in tile.thumbnails.items()
    }
    records = np.concatenate([tile.records for tile in tiles])
    records["area"] = np.repeat(np.arange(len(tiles)), lengths)
    if len(jpegs) > PER_IMAGE:
        rows = np.flatnonzero(records["pictured"])
        findings, _ = classification.classify_without_context(records[rows], config)
        jpegs = {
            row: jpegs[row]
            for row in rows[select_thumbnail_rows(records[rows], findings, PER_IMAGE, config.stain)].tolist()
        }
        records["pictured"] = np.isin(np.arange(len(records)), list(jpegs))
    return ObservedObjects(records, jpegs)
