"""The model's input crops in a directory per class, and labels.csv with the source of each label."""

import numpy as np

from bloodfilm.domain.cells import Cell
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.interchange.annotations import photos
from bloodfilm.interchange.annotations.caption_erasure import CaptionEraser
from bloodfilm.interchange.annotations.labelled_images import LabelledImage, map_in_threads, sanitize_name
from bloodfilm.io.output import OutputTransaction
from bloodfilm.reporting.tables import write_columns


def write_crops(
    images: list[LabelledImage], eraser: CaptionEraser, signed_names: set[str], output: OutputTransaction
) -> None:
    """Write each counted cell with its scale. Types in the specimens `signed_names` count as labelled by a person."""
    tasks = [(cell, image.record) for image in images for cell in image.cells if not cell.duplicate_of]

    def write_crop(task: tuple[Cell, ImageRecord]) -> None:
        cell, record = task
        crop, pixels = eraser.load_crop(cell.cell_id, record)
        scale = record.um_per_px and record.um_per_px * crop.window[2] / pixels.shape[1]
        content = photos.encode_png(pixels, level=0, um_per_px=scale)  # compression would dominate the time
        output.write(_get_crop_path(cell), content)

    map_in_threads(write_crop, tasks)
    cells = [cell for cell, _ in tasks]
    attributes = list(dict.fromkeys(name for cell in cells for name in cell.attributes))
    header = ["path", "group", "image", "subtype"]
    header += [column for name in (TYPE_HEAD, *attributes) for column in (name, f"{name}_source")]
    rows = [_build_row(cell, attributes, cell.specimen in signed_names) for cell in cells]
    columns = np.array(rows, object).reshape(-1, len(header)).T
    write_columns(output.stage_path("labels.csv"), dict(zip(header, columns, strict=True)))


def _get_crop_path(cell: Cell) -> str:
    return f"{sanitize_name(cell.cell_type)}/{cell.cell_id}.png"


def _build_row(cell: Cell, attributes: list[str], is_signed: bool) -> list[str]:
    type_source = "person" if cell.reviewed or (is_signed and not cell.reason) else "model"
    row = [_get_crop_path(cell), cell.specimen, cell.image, cell.subtype, cell.cell_type, type_source]
    for name in attributes:
        row += cell.attributes.get(name, ""), "person" if name in cell.set_by_reviewer else "model"
    return row
