"""The cells, objects and fields that a report shows, with their colours and outlines."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from bloodfilm.domain.cells import Cells
from bloodfilm.domain.conclusion import Conclusion, ThumbnailSource
from bloodfilm.domain.descriptions import describe_morphology
from bloodfilm.domain.edits import MAX_CHOSEN_CELLS
from bloodfilm.domain.findings import DEFAULT_COLOUR, FINDINGS, get_definition
from bloodfilm.domain.geometry import unpack_outline
from bloodfilm.domain.objects import parse_object_id
from bloodfilm.domain.observation import CellCrop, ImageKind, ImageRecord
from bloodfilm.domain.red_cell_report import OBJECT_FINDINGS, Finding, Grade, ParasiteState
from bloodfilm.domain.vocabulary import DROPPED, NOT_COUNTED, UNIDENTIFIED, format_label
from bloodfilm.io.images.photo import from_jpeg, to_jpeg
from bloodfilm.io.images.slide import resize

COLOURS = {name: row.colour for name, row in FINDINGS.items() if row.colour != DEFAULT_COLOUR}


def get_colour(cell_type: str) -> str:
    return get_definition(cell_type).colour


def build_svg_paths(crop: CellCrop) -> tuple[str, str]:
    """Return SVG path data for (cell, nucleus), in a 128-unit view box of the crop."""
    if not crop.outline:
        return "", ""
    outline = unpack_outline(crop.outline)
    left, top, side = crop.window

    def format_path(rings: list[np.ndarray]) -> str:
        grids = (((ring - (left, top)) * 128 / side).round().astype(int) for ring in rings)
        return "".join("M" + " ".join(map(str, ring.ravel().tolist())) + "Z" for ring in grids)

    return format_path([outline.cell]), format_path([ring for part in outline.nucleus for ring in part])


MAX_APPENDIX_CELLS = 120
MAX_APPENDIX_FIELDS = 2
FIELD_PX = 800
MAX_BOXES_PER_FIELD = 600
POSSIBLE_BLAST = "possible_blast"
_PRIORITY_GROUPS = ("blast", POSSIBLE_BLAST, "immature_granulocyte", "erythroblast")  # shown first on the first page


@dataclass(frozen=True)
class GalleryTile:
    source: str  # a data URL
    name: str
    note: str = ""
    sentence: str = ""
    paths: tuple[str, str] = ("", "")
    location: str = ""


@dataclass(frozen=True)
class Gallery:
    name: str
    colour: str
    total: int
    tiles: list[GalleryTile]


@dataclass(frozen=True)
class BoxOverlay:
    box: tuple[int, int, int, int]  # x, y, width and height
    colour: str


@dataclass(frozen=True)
class FieldFigure:
    record: ImageRecord
    source: str
    boxes: list[BoxOverlay]
    cell_count: int


def to_data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def _group_rows(cells: Cells, conclusion: Conclusion) -> dict[str, np.ndarray]:
    """Return row indices by type, in ascending confidence. Possible blasts form their own group."""
    is_suspect = cells["possible_blast"] & (cells["cell_type"] != "blast") & (cells["cell_type"] != DROPPED)
    types = [line.cell_type for line in conclusion.report.differential.lines if not line.part_of]
    names = [name for name in dict.fromkeys(["blast", UNIDENTIFIED, *types]) if name != DROPPED]
    masks = {POSSIBLE_BLAST: is_suspect} | {name: (cells["cell_type"] == name) & ~is_suspect for name in names}
    order = np.argsort(np.nan_to_num(cells["confidence"]) + cells["reviewed"], kind="stable")
    return {name: order[mask[order]] for name, mask in masks.items() if mask.any()}


def _build_tiles(cells: Cells, pictures: ThumbnailSource) -> list[GalleryTile]:
    tiles = []
    for row in cells:
        crop = pictures.load_crop(row["cell_id"])
        name = format_label(row["subtype"] or row["cell_type"])
        if row["possible_blast"] and row["cell_type"] != "blast":
            name = format_label(POSSIBLE_BLAST)
        if row["reviewed"]:
            note = "reviewed"
        elif row["reason"] and row["reason"] != name.lower():
            note = row["reason"]
        else:
            note = f"{min(99, row['confidence'] * 100):.0f}%" if row["best_guess"] and not row["reason"] else ""
        description = describe_morphology(row) + ("*" if row["extrapolated"] else "")
        location = f"{row['image']} at {row['x']}, {row['y']}"
        tiles.append(GalleryTile(to_data_url(crop.jpeg), name, note, description, build_svg_paths(crop), location))
    return tiles


def _allocate_budget(sizes: list[int], weights: list[int], budget: int) -> list[int]:
    """Distribute `budget` over groups by weighted round robin, up to each group's size."""
    counts = [0] * len(sizes)
    while sum(counts) < min(budget, sum(sizes)):
        for index, weight in enumerate(weights):
            counts[index] += min(weight, sizes[index] - counts[index], budget - sum(counts))
    return counts


def build_first_page_tiles(conclusion: Conclusion, pictures: ThumbnailSource) -> list[GalleryTile]:
    """Use the reviewer's choice, or else the most confident cells of each type, abnormal types first."""
    cells = conclusion.cells.counted
    chosen_rows = np.flatnonzero(np.isin(cells["cell_id"], conclusion.report.chosen) & (cells["cell_type"] != DROPPED))
    if len(chosen_rows):
        return _build_tiles(cells.take(chosen_rows[:MAX_CHOSEN_CELLS]), pictures)
    groups = _group_rows(cells, conclusion)
    names = [name for name in dict.fromkeys([*_PRIORITY_GROUPS, *groups]) if name in groups]
    names = [name for name in names if name not in (UNIDENTIFIED, *NOT_COUNTED)]
    weights = [3 if name in _PRIORITY_GROUPS[:2] else 1 for name in names]
    tile_counts = _allocate_budget([len(groups[name]) for name in names], weights, MAX_CHOSEN_CELLS)
    rows = [
        int(row) for name, tile_count in zip(names, tile_counts, strict=True) for row in groups[name][::-1][:tile_count]
    ]
    return _build_tiles(cells.take(np.array(rows, int)), pictures)


def build_type_galleries(conclusion: Conclusion, pictures: ThumbnailSource) -> list[Gallery]:
    """Possible blasts come first. A type with too many cells is sampled evenly over its confidence ranks."""
    cells = conclusion.cells.counted
    groups = _group_rows(cells, conclusion)
    weights = [2 if name in _PRIORITY_GROUPS[:2] else 1 for name in groups]
    tile_counts = _allocate_budget([len(rows) for rows in groups.values()], weights, MAX_APPENDIX_CELLS)
    galleries = []
    for (name, rows), tile_count in zip(groups.items(), tile_counts, strict=True):
        sampled_rows = rows[np.linspace(0, len(rows) - 1, tile_count).round().astype(int)]
        colour = get_colour("blast" if name == POSSIBLE_BLAST else name)
        galleries.append(
            Gallery(format_label(name), colour, len(rows), _build_tiles(cells.take(sampled_rows), pictures))
        )
    return galleries


def downscale_jpeg(jpeg: bytes, max_side_px: int) -> bytes:
    pixels = from_jpeg(jpeg)
    scale = max_side_px / max(pixels.shape[:2])
    if scale >= 1:
        return jpeg
    return to_jpeg(resize(pixels, max(1, round(pixels.shape[1] * scale)), max(1, round(len(pixels) * scale))), 72)


def _build_overlays(cells: Cells) -> list[BoxOverlay]:
    marked_cells = cells.take(np.argsort(~cells["possible_blast"], kind="stable")[:MAX_BOXES_PER_FIELD])
    return [
        BoxOverlay(
            (cell.x, cell.y, cell.width, cell.height), get_colour("blast" if cell.possible_blast else cell.cell_type)
        )
        for cell in marked_cells.records()
    ]


def build_field_figures(conclusion: Conclusion, pictures: ThumbnailSource) -> list[FieldFigure]:
    """Select the fields with the most possible blasts, then those with the most cells."""
    cells = conclusion.cells.take(conclusion.cells["cell_type"] != DROPPED)
    scores: dict[str, int] = {}
    for name, is_possible_blast in zip(cells["image"], cells["possible_blast"].tolist(), strict=True):
        scores[name] = scores.get(name, 0) + 1 + 1000 * is_possible_blast
    records = [record for record in conclusion.images if record.kind in (ImageKind.FIELD, ImageKind.SLIDE)]
    figures: list[FieldFigure] = []
    for record in sorted(records, key=lambda record: -scores.get(record.image, 0)):
        if len(figures) == MAX_APPENDIX_FIELDS:
            break
        if jpeg := pictures.load_overview(record.id):
            image_cells = cells.take(cells["image"] == record.image)
            figures.append(
                FieldFigure(
                    record, to_data_url(downscale_jpeg(jpeg, FIELD_PX)), _build_overlays(image_cells), len(image_cells)
                )
            )
    return figures


MAX_TILES_PER_GALLERY = 10
OBJECT_WINDOW_UM = 14
OBJECT_TILE_PX = 112
MAX_FIRST_PAGE_TILES = 3
_PARASITES = {ParasiteState.CONFIRMED: "Parasite", ParasiteState.SUSPECTED: "Parasite suspect"}


_decode_overview = lru_cache(4)(from_jpeg)


def compute_object_window(image: ImageRecord, box: Sequence[int]) -> tuple[int, int, int]:
    """Return the left, top and side of the square of `image` that shows the object in `box`."""
    width, height = image.width or 1, image.height or 1
    extent = max(box[2] - box[0], box[3] - box[1])
    side = max(1, int(min(max(OBJECT_WINDOW_UM / (image.um_per_px or np.inf), 1.2 * extent), width, height)))
    left = min(max(0, (box[0] + box[2] - side) // 2), width - side)
    return left, min(max(0, (box[1] + box[3] - side) // 2), height - side), side


def load_object_jpeg(conclusion: Conclusion, object_id: str, pictures: ThumbnailSource) -> bytes | None:
    """Return an object's stored thumbnail, or else a crop of its photo's overview. A slide's is too coarse."""
    if jpeg := pictures.load_object_thumbnail(object_id):
        return jpeg
    key, box = parse_object_id(object_id) or (None, ())
    for image in conclusion.images:
        if image.key == key and image.kind is not ImageKind.SLIDE and (jpeg := pictures.load_overview(image.id)):
            pixels = _decode_overview(jpeg)
            zoom = pixels.shape[1] / (image.width or 1)
            left, top, side = (int(value * zoom) for value in compute_object_window(image, box))
            crop = pixels[top : top + side + 1, left : left + side + 1]
            return to_jpeg(resize(crop, OBJECT_TILE_PX, OBJECT_TILE_PX), 90)
    return None


def _build_gallery(
    name: str, conclusion: Conclusion, item_ids: Sequence[str], total: int, pictures: ThumbnailSource
) -> Gallery:
    jpegs = [
        load_object_jpeg(conclusion, item_id, pictures)
        if parse_object_id(item_id)
        else pictures.load_crop(item_id).jpeg
        for item_id in item_ids[:MAX_TILES_PER_GALLERY]
    ]
    return Gallery(name, DEFAULT_COLOUR, total, [GalleryTile(to_data_url(jpeg), name) for jpeg in jpegs if jpeg])


def build_evidence_galleries(conclusion: Conclusion, pictures: ThumbnailSource) -> list[Gallery]:
    """Build a gallery of the pinned cells of each finding that is present."""
    galleries = [
        _build_gallery(entry.label, conclusion, entry.evidence, len(entry.evidence), pictures)
        for entry in conclusion.report.checklist
        if entry.is_present
    ]
    return [gallery for gallery in galleries if gallery.tiles]


def build_finding_galleries(conclusion: Conclusion, pictures: ThumbnailSource) -> list[Gallery]:
    """Build galleries of parasites, then of each reported finding, from the most confident objects."""
    objects = conclusion.objects
    red = conclusion.report.red
    if objects is None or red is None:
        return []

    def list_ids(rows: np.ndarray) -> list[str]:
        return [record.object_id for record in objects.records(rows[:MAX_TILES_PER_GALLERY])]

    galleries = []
    for state, name in _PARASITES.items():
        rows = np.flatnonzero(objects.has_parasite_state(state) & objects.counted)
        marked_ids = red.parasites.marked_ids if state is ParasiteState.CONFIRMED else ()
        object_ids = [*list_ids(rows[np.argsort(-objects.parasite_probabilities[rows], kind="stable")]), *marked_ids]
        galleries.append(_build_gallery(name, conclusion, object_ids, len(rows) + len(marked_ids), pictures))
    graded = sorted(red.graded, key=lambda row: -list(Grade).index(row.grade))
    totals = {row.finding: row.count for row in graded if row.finding in OBJECT_FINDINGS}
    for finding, total in (totals | {Finding.PLATELET_CLUMP: red.platelets.clumps}).items():
        object_ids = list_ids(objects.list_gallery_rows(finding)[:total])
        galleries.append(_build_gallery(finding.label, conclusion, object_ids, total, pictures))
    return [gallery for gallery in galleries if gallery.tiles]


def insert_red_tiles(white_tiles: list[GalleryTile], galleries: list[Gallery], max_tiles: int) -> list[GalleryTile]:
    """Append the first tile of each leading gallery, truncating `white_tiles` to fit `max_tiles`."""
    red_tiles = [gallery.tiles[0] for gallery in galleries[:MAX_FIRST_PAGE_TILES]]
    return white_tiles[: max_tiles - len(red_tiles)] + red_tiles
