"""Boxes in YOLO's layout, as Ultralytics reads it."""

import json

from bloodfilm.domain.cells import Cell
from bloodfilm.interchange.annotations.labelled_images import LabelledImage, list_class_names
from bloodfilm.io.output import OutputTransaction

IMAGE_DIRECTORY = "images"


def write_labels(images: list[LabelledImage], output: OutputTransaction) -> None:
    """Write every file except the photos."""
    class_indices = {name: number for number, name in enumerate(list_class_names(images))}
    for image in images:
        lines = (f"{class_indices[cell.cell_type]} {_format_box(cell, *image.record.size)}\n" for cell in image.cells)
        output.write(f"labels/{image.stem}.txt", "".join(lines).encode())
    names = json.dumps(list(class_indices), ensure_ascii=False)  # JSON strings are YAML strings
    output.write(
        "data.yaml",
        f"train: {IMAGE_DIRECTORY}\nval: {IMAGE_DIRECTORY}\nnc: {len(class_indices)}\nnames: {names}\n".encode(),
    )


def _format_box(cell: Cell, width: int, height: int) -> str:
    """Format the normalized centre and size of the box, clipped to the image."""
    left = max(cell.x, 0) / width
    top = max(cell.y, 0) / height
    right = min(cell.x + cell.width, width) / width
    bottom = min(cell.y + cell.height, height) / height
    return f"{(left + right) / 2:.8f} {(top + bottom) / 2:.8f} {right - left:.8f} {bottom - top:.8f}"
