"""COCO with attributes, in the directory layout of CVAT and Datumaro."""

import json
from collections.abc import Mapping
from typing import Any

import cv2
import msgspec
import numpy as np

from bloodfilm.domain.cells import Cell
from bloodfilm.domain.geometry import unpack_outline
from bloodfilm.domain.vocabulary import DROPPED
from bloodfilm.interchange.annotations import baseline, photos
from bloodfilm.interchange.annotations.labelled_images import LabelledImage, get_box_ring, list_class_names
from bloodfilm.io.output import OutputTransaction
from bloodfilm.reporting.galleries import get_colour

IMAGE_DIRECTORY = "images/default"
_ANNOTATION_PATHS = ("annotations/instances_default.json", "coco.json")
_CVAT_LABELS_PATH = "cvat-labels.txt"
_INFO = {"description": "Model-labelled by bloodfilm, but for cells marked reviewed"}


def write_annotations(images: list[LabelledImage], outlines: Mapping[str, bytes], output: OutputTransaction) -> None:
    """Write every file except the photos. `outlines` maps cell ids to packed outlines."""
    category_ids = {name: number for number, name in enumerate(list_class_names(images), 1)}
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        for cell in image.cells:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": category_ids[cell.cell_type]}
            geometry = _build_geometry(cell, outlines.get(cell.cell_id), image.record.size)
            annotations.append({**ids, **geometry, "attributes": _build_attributes(cell, image.last_edit)})
    document = {
        "info": _INFO,
        "licenses": [],
        "categories": [{"id": number, "name": name, "supercategory": ""} for name, number in category_ids.items()],
        "images": [_build_image_entry(number, image) for number, image in enumerate(images, 1)],
        "annotations": annotations,
    }
    content = _encode_ascii_json(document)
    for name in _ANNOTATION_PATHS:
        output.write(name, content)
    output.write(_CVAT_LABELS_PATH, _encode_ascii_json(_build_cvat_labels([*category_ids, DROPPED], annotations)))
    output.write(f"{IMAGE_DIRECTORY}/.keep", b"")  # Datumaro requires the directory, even if it is empty


def _encode_ascii_json(document: object) -> bytes:
    """pycocotools reads files in the locale's encoding, so non-ASCII characters are escaped."""
    content = msgspec.json.encode(document)
    return content if content.isascii() else json.dumps(document).encode()


def _build_image_entry(number: int, image: LabelledImage) -> dict[str, Any]:
    width, height = image.record.size
    name = photos.get_file_name(image)
    return {"id": number, "file_name": name, "width": width, "height": height, "specimen": image.record.specimen}


def _build_geometry(cell: Cell, packed: bytes | None, size: tuple[int, int]) -> dict[str, Any]:
    if packed is None or len(ring := unpack_outline(packed).cell) < 3:
        ring = get_box_ring(cell)
    ring = np.minimum(np.maximum(ring, 0), size).round(2)
    return {
        "bbox": [cell.x, cell.y, cell.width, cell.height],
        "segmentation": [ring.ravel().tolist()],
        "area": round(cv2.contourArea((ring - ring[0]).astype(np.float32)), 1),
        "iscrowd": 0,
    }


def _build_attributes(cell: Cell, last_edit: int) -> dict[str, str | bool]:
    return {
        "cell_id": cell.cell_id,
        "cell_type": cell.cell_type,
        "subtype": cell.subtype,
        "possible_blast": cell.possible_blast,
        "extrapolated": cell.extrapolated,
        "reviewed": cell.reviewed,
        "duplicate_of": cell.duplicate_of,
        **cell.attributes,
        "exported": baseline.to_text(cell, last_edit),
    }


def _build_cvat_labels(names: list[str], annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Build the text for CVAT's raw label editor; CVAT keeps only declared attributes."""
    declared = {name: value for annotation in annotations for name, value in annotation["attributes"].items()}
    attributes = [
        {"name": name, "input_type": "text", "mutable": False, "values": [""], "default_value": ""}
        for name, value in declared.items()
        if isinstance(value, str)
    ]
    return [{"name": name, "color": get_colour(name), "type": "any", "attributes": attributes} for name in names]
