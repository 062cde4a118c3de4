"""Opening a specimen's original images, and adding the cells that a person marks in them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bloodfilm.detection.captions import mask_slide
from bloodfilm.domain import geometry
from bloodfilm.domain.edits import NO_CONTEXT, EditContext, FieldChange, Topic
from bloodfilm.domain.errors import BloodfilmError, UnreadableImageError
from bloodfilm.io.images.kinds import FileKind, classify_file
from bloodfilm.io.images.photo import from_jpeg
from bloodfilm.io.images.scenes import open_scene
from bloodfilm.io.images.slide import Photo, Slide, resize
from bloodfilm.io.images.sources import compute_file_digest
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.observation.single_cell import observe_marked_cell
from bloodfilm.services.review.editing import record_edit
from bloodfilm.store.files import StoredFile
from bloodfilm.store.observations import SAME_CELL_IOU, compute_cell_id
from bloodfilm.store.store import Store


@dataclass(frozen=True)
class StoredOverview:
    """An image's stored overview, addressed in the pixel coordinates of the original."""

    pixels: np.ndarray
    width: int
    height: int
    um_per_px: None = None
    origin: tuple[int, int] = (0, 0)

    def read_region(self, left: int, top: int, width: int, height: int, size: tuple[int, int]) -> np.ndarray:
        zoom = self.pixels.shape[1] / self.width
        x = min(int(left * zoom), self.pixels.shape[1] - 1)
        y = min(int(top * zoom), len(self.pixels) - 1)
        return resize(self.pixels[y : y + max(1, round(height * zoom)), x : x + max(1, round(width * zoom))], *size)

    def read_thumbnail(self, left: int, top: int, width: int, height: int, downsample: float) -> None:
        return None


def find_unchanged_path(file: StoredFile) -> str | None:
    """Return the file's path, or None if it is missing or its content has changed."""
    is_unchanged = file.digest and (file.is_at_stored_path or compute_file_digest(file.path).startswith(file.digest))
    return file.path if is_unchanged else None


def open_unmasked(store: Store, image_id: int) -> Slide | None:
    """Open an image with its captions, or return None if its file is unavailable."""
    image = store.images.get(image_id)
    if (path := find_unchanged_path(store.files.get(image.file))) is None:
        return None
    try:
        if classify_file(path) is not FileKind.VIDEO:
            return open_scene(path, image.part)
        from bloodfilm.io.images.video import read_frame

        return Photo(read_frame(Path(path), int(image.part)).pixels)
    except UnreadableImageError:
        return None


def open_original(store: Store, image_id: int) -> Slide | None:
    """Open an image as it was observed, or return None if its file is unavailable."""
    slide = open_unmasked(store, image_id)
    return slide and mask_slide(slide, store.images.get(image_id).record.captions)


def open_overview(store: Store, image_id: int) -> StoredOverview | None:
    """Open the substitute for an original. Returns None for a crop, or an image without blood."""
    size = store.images.get(image_id).record
    jpeg = store.images.load_overview(image_id)
    return StoredOverview(from_jpeg(jpeg), size.width or 1, size.height or 1) if jpeg else None


def add_cell(
    store: Store,
    specimen_id: str,
    image_id: int,
    point: tuple[float, float],
    context: EditContext = NO_CONTEXT,
) -> str:
    """Add an untyped cell around `point` of an image, as an edit, and return the cell's id."""
    if edit_id := store.edits.find(context.idempotency_key):
        return next((change.target for change in store.edits.list_edit_changes(specimen_id, edit_id)), "")
    conclusion = conclude(store, specimen_id)
    image = next((image for image in conclusion.images if image.id == image_id), None)
    if image is None or not image_id:
        raise BloodfilmError("that image is not in this specimen; reload the page")
    if (slide := open_original(store, image_id) or open_overview(store, image_id)) is None:
        raise BloodfilmError("the image has been moved or changed; the analysis holds only its crop")
    model = store.models.load(conclusion.specimen.model)
    other_boxes = conclusion.cells.boxes[conclusion.cells["image"] == image.image]
    detection = observe_marked_cell(model, slide, point, image.um_per_px, other_boxes)
    if geometry.match_boxes(np.array([detection.corners], float), other_boxes, SAME_CELL_IOU):
        raise BloodfilmError("that cell is in the analysis already")
    with store.database.transaction(write=True):
        key = f"{image.key}+{store.edits.get_latest_id()}"  # unique even if the same cell was added and undone before
        new_id = compute_cell_id(key, detection.box)
        edit = record_edit(store, specimen_id, [FieldChange(Topic.CELL, new_id, "", image.file)], context)
        store.models.put(model)
        store.observations.add_cells(image_id, key, model.identity, [detection], added_by=edit)
    return new_id
