"""Masking of burnt-in captions in the stored images that an earlier release did not search."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, floor

import numpy as np

from bloodfilm.detection.captions import CaptionBox, find_captions, mask_captions
from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.conclusion import ThumbnailSource
from bloodfilm.domain.objects import parse_object_id
from bloodfilm.domain.observation import CellCrop, ImageKind, ImageRecord
from bloodfilm.io.images.photo import from_jpeg, to_jpeg

_JPEG_QUALITY = 92
_OBJECT_MARGIN_UM = 12  # exceeds the context around an object in its stored image


class RedactedImages:
    """Wraps a `ThumbnailSource`, and masks the captions of the photos whose `ImageRecord.captions` is None.

    Args:
        pictures: The stored images.
        records: The record of every image that may be requested.
        cell_records: Pairs of a cell id and its image's record.
    """

    def __init__(
        self, pictures: ThumbnailSource, records: Iterable[ImageRecord], cell_records: Iterable[tuple[str, ImageRecord]]
    ) -> None:
        self._pictures = pictures
        self._records = {
            record.id: record for record in records if record.kind is not ImageKind.SLIDE and record.captions is None
        }
        self._records_by_key = {record.key: record for record in self._records.values()}
        self._records_by_cell = {cell_id: record for cell_id, record in cell_records if record.id in self._records}
        self._captions: dict[int, list[CaptionBox] | None] = {}

    def load_crop(self, cell_id: str) -> CellCrop:
        crop = self._pictures.load_crop(cell_id)
        if (record := self._records_by_cell.get(cell_id)) is None or (captions := self._find_captions(record)) == []:
            return crop
        pixels = from_jpeg(crop.jpeg)
        boxes = find_captions(pixels) if captions is None else project_to_crop(captions, record, crop, pixels)
        return replace(crop, jpeg=to_jpeg(mask_captions(pixels, boxes), _JPEG_QUALITY)) if boxes else crop

    def load_overview(self, image_id: int) -> bytes | None:
        jpeg = self._pictures.load_overview(image_id)
        if not jpeg or not (record := self._records.get(image_id)) or not (captions := self._find_captions(record)):
            return jpeg
        pixels = from_jpeg(jpeg)
        boxes = _project_boxes(captions, (0, 0), pixels.shape[1] / (record.width or 1), pixels)
        return to_jpeg(mask_captions(pixels, boxes), _JPEG_QUALITY)

    def load_object_thumbnail(self, object_id: str) -> bytes | None:
        """Return None for an object near a caption, as the window of its image is not stored."""
        if (parsed := parse_object_id(object_id)) and (record := self._records_by_key.get(parsed[0])):
            left, top, right, bottom = parsed[1]
            margin = _OBJECT_MARGIN_UM / record.um_per_px if record.um_per_px else np.inf
            for x, y, width, height in self._find_captions(record) or ():
                if max(x - right, left - x - width, y - bottom, top - y - height) < margin:
                    return None
        return self._pictures.load_object_thumbnail(object_id)

    def _find_captions(self, record: ImageRecord) -> list[CaptionBox] | None:
        """Return the captions in the original's pixels, or None if only the image's crops can be searched."""
        if record.id not in self._captions:
            pixels = from_jpeg(jpeg) if (jpeg := self._pictures.load_overview(record.id)) else None
            self._captions[record.id] = (
                None if pixels is None else project_to_original(find_captions(pixels), record, pixels)
            )
        return self._captions[record.id]


def project_to_original(boxes: Sequence[CaptionBox], record: ImageRecord, source: np.ndarray) -> list[CaptionBox]:
    """Map `boxes` from `source`, which shows the whole of `record`'s image at any scale, to that image."""
    scale = (record.width or 1) / source.shape[1]
    return [
        (floor(x * scale), floor(y * scale), ceil(width * scale), ceil(height * scale)) for x, y, width, height in boxes
    ]


def project_to_crop(
    boxes: Sequence[CaptionBox], record: ImageRecord, crop: CellCrop, target: UInt8Array
) -> list[CaptionBox]:
    """Map `boxes` from `record`'s image to `target`, the pixels of `crop`."""
    left, top, side = crop.window
    return _project_boxes(_add_reflections(boxes, record), (left, top), len(target) / side, target)


def _add_reflections(boxes: Sequence[CaptionBox], record: ImageRecord) -> list[CaptionBox]:
    """Add each box's mirror images, since a crop that extends past the image's edge was padded by reflection."""
    right, bottom = 2 * (record.width or 0), 2 * (record.height or 0)
    return [
        (left, top, width, height)
        for x, y, width, height in boxes
        for left, top in product((x, -x - width, right - x - width), (y, -y - height, bottom - y - height))
    ]


def _project_boxes(
    boxes: list[CaptionBox], origin: tuple[int, int], scale: float, target: UInt8Array
) -> list[CaptionBox]:
    """Map `boxes` into `target`, which shows the image from `origin` at `scale`, and clip them to it."""
    projected = []
    for x, y, width, height in boxes:
        left, top = max(0, floor((x - origin[0]) * scale)), max(0, floor((y - origin[1]) * scale))
        right = min(target.shape[1], ceil((x + width - origin[0]) * scale))
        bottom = min(target.shape[0], ceil((y + height - origin[1]) * scale))
        if left < right and top < bottom:
            projected.append((left, top, right - left, bottom - top))
    return projected
