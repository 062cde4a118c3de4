"""Routes that return images of cells and fields."""

import math
from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import Response

from bloodfilm.app.api.film import find_cell_row
from bloodfilm.app.routing import Routes, create_jpeg_response
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import parse_object_id
from bloodfilm.domain.observation import ImageKind, ImageRecord
from bloodfilm.io.images.photo import to_jpeg
from bloodfilm.io.images.slide import Slide
from bloodfilm.reporting import galleries
from bloodfilm.reporting.galleries import build_svg_paths

MAX_REGION_SIDE_PX = 2400
THUMBNAIL_PX = 220
CLOSEUP_PX = 900
CLOSEUP_UM = 30
MIN_SLIDE_ZOOM = 0.08  # below this, a slide without small levels would have to be read almost whole
MAX_OUTLINES = 1000
_MISSING_ORIGINAL_MESSAGE = "the image has been moved or changed"
routes = Routes()


@dataclass(frozen=True)
class CellOutlinePaths:
    cell_path: str
    nucleus_path: str
    side_px: int  # of the crop, in the image


@dataclass(frozen=True)
class ReportCell:
    data_url: str
    label: str


@dataclass(frozen=True)
class Closeup:
    data_url: str
    width_um: float | None
    is_original: bool


def _find_image(conclusion: Conclusion, image_id: int) -> ImageRecord:
    for image in conclusion.images:
        if image_id and image.id == image_id:
            return image
    raise BloodfilmError(f"image {image_id} is not in this specimen")


@routes.get
def get_crop(workspace: Workspace, cell_id: str) -> Response:
    return create_jpeg_response(workspace.store.thumbnails.load_crop(cell_id).jpeg)


@routes.get
def get_outlines(workspace: Workspace, cell_ids: str) -> dict[str, CellOutlinePaths]:
    """Return the outlines of the comma-separated `cell_ids`, except those that a running analysis has replaced."""
    outlines = {}
    for cell_id in cell_ids.split(",")[:MAX_OUTLINES]:
        with suppress(BloodfilmError):
            stored = workspace.store.thumbnails.load_crop(cell_id)
            outlines[cell_id] = CellOutlinePaths(*build_svg_paths(stored), stored.window[2])
    return outlines


def _load_object_jpeg(workspace: Workspace, specimen: str, object_id: str) -> bytes:
    """Return the stored thumbnail, a crop of the photo's overview, or a crop of the original slide."""
    conclusion = workspace.load_recent_conclusion(specimen)
    image, corners = _locate_item(conclusion, object_id)
    if jpeg := galleries.load_object_jpeg(conclusion, object_id, workspace.store.thumbnails):
        return jpeg
    if (slide := workspace.open_original(image.id)) is None:
        raise BloodfilmError(_MISSING_ORIGINAL_MESSAGE)
    left, top, side = galleries.compute_object_window(image, [int(value) for value in corners])
    return _encode_region(slide, (left, top, side, side), galleries.OBJECT_TILE_PX / side)


@routes.get
def get_object_image(workspace: Workspace, specimen: str, object_id: str) -> Response:
    return create_jpeg_response(_load_object_jpeg(workspace, specimen, object_id))


@routes.get
def has_original(workspace: Workspace, specimen: str, image: int) -> bool:
    return workspace.open_original(_find_image(workspace.load_recent_conclusion(specimen), image).id) is not None


def _encode_region(slide: Slide, box: tuple[int, int, int, int], zoom: float) -> bytes:
    size = (max(1, round(box[2] * zoom)), max(1, round(box[3] * zoom)))
    return to_jpeg(slide.read_region(*box, size), 90)


def _load_overview(workspace: Workspace, specimen: str, image_id: int) -> bytes:
    """Return the stored overview as JPEG. Crops and images without blood have none, and fall back to the original."""
    conclusion = workspace.load_recent_conclusion(specimen)
    image = _find_image(conclusion, image_id)
    if stored := workspace.store.thumbnails.load_overview(image.id):
        return stored
    if image.kind is not ImageKind.SLIDE and (slide := workspace.open_original(image.id)):
        zoom = min(1, CLOSEUP_PX / max(slide.width, slide.height))
        return _encode_region(slide, (0, 0, slide.width, slide.height), zoom)
    for cell_id in conclusion.cells["cell_id"][conclusion.cells["image"] == image.image]:
        return workspace.store.thumbnails.load_crop(cell_id).jpeg
    raise BloodfilmError(_MISSING_ORIGINAL_MESSAGE)


@routes.get
def get_overview(workspace: Workspace, specimen: str, image: int) -> Response:
    return create_jpeg_response(_load_overview(workspace, specimen, image))


@routes.get
def get_thumbnail(workspace: Workspace, specimen: str, image: int) -> Response:
    return create_jpeg_response(galleries.downscale_jpeg(_load_overview(workspace, specimen, image), THUMBNAIL_PX))


@routes.get
def get_region(
    workspace: Workspace, specimen: str, image: int, x: int, y: int, width: int, height: int, zoom: float
) -> Response:
    """Return a box of the original, scaled by at most `zoom`."""
    record = _find_image(workspace.load_recent_conclusion(specimen), image)
    if (slide := workspace.open_original(record.id)) is None:
        raise BloodfilmError(_MISSING_ORIGINAL_MESSAGE)
    is_inside = 0 <= x < x + width <= slide.width and 0 <= y < y + height <= slide.height
    if not is_inside or not 0 < zoom < math.inf:
        raise BloodfilmError(
            f"box ({x=}, {y=}, {width=}, {height=}) at {zoom=} is invalid for a {slide.width} × {slide.height} image"
        )
    zoom = min(1, zoom, MAX_REGION_SIDE_PX / max(width, height))
    if record.kind is not ImageKind.SLIDE or zoom >= MIN_SLIDE_ZOOM:
        return create_jpeg_response(_encode_region(slide, (x, y, width, height), zoom))
    if (pixels := slide.read_thumbnail(x, y, width, height, 1 / zoom)) is None:
        return Response(status_code=204)  # the page keeps the overview until the zoom is higher
    return create_jpeg_response(to_jpeg(pixels, 90))


def _locate_item(conclusion: Conclusion, item: str) -> tuple[ImageRecord, tuple[float, ...]]:
    """Return the image and the box corners of a white cell, a red cell or a platelet."""
    if parsed := parse_object_id(item):
        key, corners = parsed
        return _find_image(conclusion, next((image.id for image in conclusion.images if image.key == key), 0)), corners
    (cell,) = conclusion.cells.take([find_cell_row(conclusion, item)]).records()
    return next(image for image in conclusion.images if image.image == cell.image), cell.corners


@routes.get
def get_closeup(workspace: Workspace, specimen: str, item: str) -> Closeup:
    """Return `CLOSEUP_UM` of film around `item`, so that any two cells can be compared."""
    image, (left, top, right, bottom) = _locate_item(workspace.load_recent_conclusion(specimen), item)
    scale = image.um_per_px
    if slide := workspace.open_original(image.id):
        extent = max(right - left, bottom - top)
        side = int(min(max(CLOSEUP_UM / scale, 1.2 * extent) if scale else 2 * extent, slide.width, slide.height))
        x = int(min(max(0, (left + right - side) / 2), slide.width - side))
        y = int(min(max(0, (top + bottom - side) / 2), slide.height - side))
        jpeg = _encode_region(slide, (x, y, side, side), CLOSEUP_PX / side)
        return Closeup(galleries.to_data_url(jpeg), scale and side * scale, is_original=True)
    if parse_object_id(item):
        return Closeup(galleries.to_data_url(_load_object_jpeg(workspace, specimen, item)), None, is_original=False)
    stored = workspace.store.thumbnails.load_crop(item)
    return Closeup(galleries.to_data_url(stored.jpeg), scale and stored.window[2] * scale, is_original=False)


@routes.get
def list_report_cells(workspace: Workspace, specimen: str) -> list[ReportCell]:
    """Return the cells on the first page of a specimen's report."""
    tiles = galleries.build_first_page_tiles(workspace.load_conclusion(specimen), workspace.store.thumbnails)
    return [ReportCell(tile.source, tile.name) for tile in tiles]
