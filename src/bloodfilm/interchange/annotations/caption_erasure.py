"""The erasure of burnt-in captions, through which every pixel of a research export passes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import count, pairwise
from math import ceil
from typing import Protocol

from bloodfilm.detection.captions import CaptionBox, find_captions
from bloodfilm.detection.faint_captions import PhotoMean, erase_captions, find_faint_captions, find_recurring_boxes
from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.conclusion import ThumbnailSource
from bloodfilm.domain.observation import CellCrop, ImageKind, ImageRecord
from bloodfilm.domain.version import __version__
from bloodfilm.inference.caption_model import compute_model_digest
from bloodfilm.interchange.annotations.labelled_images import map_in_threads
from bloodfilm.io.images.photo import from_jpeg
from bloodfilm.io.images.slide import Photo, Slide
from bloodfilm.io.manifest import hash_bytes
from bloodfilm.reporting.redaction import project_to_crop, project_to_original

MAX_AVERAGED_PHOTOS = 10
_RECURRING_PREFIX = "recurring:"  # followed by the key of a signed photo, which is a batch by itself
SearchResults = dict[str, list[list[CaptionBox]]]  # the boxes in each photo of a batch, by the key of the batch


class OriginalSource(Protocol):
    """Each method returns None if the image's file is missing or has changed. `open` masks nothing.

    `find_path` also returns None if the file has several images.
    """

    def find_path(self, record: ImageRecord) -> str | None: ...

    def open(self, record: ImageRecord) -> Slide | None: ...


def _split_into_batches(records: Iterable[ImageRecord]) -> list[list[ImageRecord]]:
    """Return even batches of consecutive photos that have one specimen, size and orientation. Slides are left out."""
    groups = defaultdict(list)
    for record in records:
        if record.kind is not ImageKind.SLIDE:
            groups[record.specimen, record.size, record.orientation].append(record)
    batches = []
    for group in groups.values():
        batch_count = ceil(len(group) / MAX_AVERAGED_PHOTOS)
        edges = (index * len(group) // batch_count for index in range(batch_count + 1))
        batches += [group[start:end] for start, end in pairwise(edges)]
    return batches


def _compute_batch_key(batch: Sequence[ImageRecord]) -> str:
    """Hash all that the search of `batch` depends on. An image's key derives from its content."""
    inputs = (__version__, compute_model_digest(), [(record.key, record.captions is None) for record in batch])
    return hash_bytes(repr(inputs).encode())


class CaptionEraser:
    """Returns pixels with the captions erased: those that the analysis found, and after `search` any others."""

    def __init__(self, records: Sequence[ImageRecord], originals: OriginalSource, thumbnails: ThumbnailSource) -> None:
        self.originals = originals
        self.erased_image_ids: set[int] = set()  # of the pixels returned so far
        self._records = records
        self._thumbnails = thumbnails
        self._boxes = {record.id: list(record.captions or ()) for record in records}  # in the original's pixels
        self._unsearched_ids: set[int] = set()  # of the images whose original awaits a search

    def search(
        self, cache: dict[str, SearchResults], signed_names: Collection[str], progress: Callable[[int, int], None]
    ) -> None:
        """Search the photos that `cache` lacks.

        Args:
            cache: By `ImageRecord.specimen`. It gains each result at once, and loses outdated ones at the end.
            signed_names: These specimens keep the recurring boxes of their first export, whatever films follow.
            progress: Takes the number of completed batches, and their total.
        """
        self._unsearched_ids = set(self._boxes)
        batches = _split_into_batches(self._records)
        completed_counts = count(1)
        used_keys = set()

        def process_batch(batch: Sequence[ImageRecord]) -> None:
            results, key = cache[batch[0].specimen], _compute_batch_key(batch)
            if found := results.get(key):
                self._unsearched_ids.difference_update([record.id for record in batch])
            else:
                found = self._search_batch(batch)
            for record, boxes in zip(batch, found, strict=True):
                self._boxes[record.id] += boxes
            if not any(record.id in self._unsearched_ids for record in batch):
                results[key] = found
                used_keys.add(key)
            progress(next(completed_counts), len(batches))

        map_in_threads(process_batch, batches)
        records = [record for batch in batches if len(batch) < MAX_AVERAGED_PHOTOS for record in batch]
        recurring_boxes = self._find_recurring_boxes(records)
        for record in records:
            boxes = recurring_boxes[record.size]
            if record.specimen in signed_names:
                used_keys.add(key := _RECURRING_PREFIX + record.key)
                (boxes,) = cache[record.specimen].setdefault(key, [boxes])
            self._boxes[record.id] += boxes
        for results in cache.values():
            for key in results.keys() - used_keys:
                del results[key]

    def _find_recurring_boxes(self, records: Iterable[ImageRecord]) -> dict[tuple[int, int], list[CaptionBox]]:
        """Return, by photo size, the positions at which many of `records`, of any specimen, have a caption."""
        boxes_by_size = defaultdict(list)
        for record in records:
            boxes_by_size[record.size].append(self._boxes[record.id])
        return {size: find_recurring_boxes(boxes_by_photo, size) for size, boxes_by_photo in boxes_by_size.items()}

    def _load_search_pixels(self, record: ImageRecord) -> UInt8Array | None:
        if isinstance(original := self.originals.open(record), Photo):
            self._unsearched_ids.discard(record.id)
            return original.pixels
        return from_jpeg(jpeg) if (jpeg := self._thumbnails.load_overview(record.id)) else None

    def _search_batch(self, batch: Sequence[ImageRecord]) -> list[list[CaptionBox]]:
        mean = PhotoMean()
        found: list[list[CaptionBox]] = []
        for record in batch:
            if (pixels := self._load_search_pixels(record)) is None:
                found.append([])
            else:
                found.append(project_to_original(_search_pixels(pixels, record), record, pixels))
                mean.add(pixels)
        shared_boxes = project_to_original(mean.find_captions(), batch[0], mean.total) if mean.count > 1 else []
        return [boxes + shared_boxes for boxes in found]

    def is_clear(self, record: ImageRecord) -> bool:
        """Whether the original needs no further search and has no caption, so that it may be copied as it is."""
        return record.id not in self._unsearched_ids and not self._boxes[record.id]

    def load_photo(self, record: ImageRecord) -> UInt8Array | None:
        """Return None for a slide, and for a photo whose file is unavailable now or was during the search."""
        if record.id in self._unsearched_ids or not isinstance(original := self.originals.open(record), Photo):
            return None
        return self._erase_boxes(original.pixels, self._boxes[record.id], record)

    def load_crop(self, cell_id: str, record: ImageRecord) -> tuple[CellCrop, UInt8Array]:
        """Return the stored crop of a cell in `record`'s image, and its pixels."""
        crop = self._thumbnails.load_crop(cell_id)
        pixels = from_jpeg(crop.jpeg)
        boxes = project_to_crop(self._boxes[record.id], record, crop, pixels)
        if record.id in self._unsearched_ids:  # an overview is too coarse to show small text
            boxes += (*find_captions(pixels), *find_faint_captions(pixels))
        return crop, self._erase_boxes(pixels, boxes, record)

    def _erase_boxes(self, pixels: UInt8Array, boxes: Sequence[CaptionBox], record: ImageRecord) -> UInt8Array:
        if boxes:
            self.erased_image_ids.add(record.id)
        return erase_captions(pixels, boxes)


def _search_pixels(pixels: UInt8Array, record: ImageRecord) -> tuple[CaptionBox, ...]:
    """Search with the network, and by edges too if the analysis did not."""
    return find_faint_captions(pixels) + (find_captions(pixels) if record.captions is None else ())
