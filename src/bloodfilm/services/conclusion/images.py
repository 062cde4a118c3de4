"""A specimen's image records, and counting each cell once where images overlap or a file is duplicated."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import BoolArray, IntArray
from bloodfilm.domain.cells import Cells, Reason
from bloodfilm.domain.objects import ObjectDetections as ObjectSightings
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.specimen import to_natural_sort_key
from bloodfilm.registration.duplicates import WhiteCellBoxes, mark_counted_objects, select_representative_rows
from bloodfilm.registration.geometry import SpecimenOverlaps
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.images import StoredCells, StoredImage
from bloodfilm.store.shared_images import MixUps

STALE_NOTE = "the cells are from an earlier run, when the file could be read"
PENDING_NOTE = "not analysed yet"
ELSEWHERE_NOTE = "not counted here, since it is a photo of another specimen"
SHARED_NOTE = "another specimen shows the same field"


def _build_placeholder_record(name: str, file: StoredFile) -> ImageRecord:
    notes = {FileState.PENDING: PENDING_NOTE, FileState.ELSEWHERE: ELSEWHERE_NOTE}
    return ImageRecord(name, file.name, error=file.error, note=notes.get(file.state, ""), file=file.id)


def _build_image_record(name: str, file: StoredFile, image: StoredImage, is_only: bool, mix_ups: MixUps) -> ImageRecord:
    is_shared = file.id in mix_ups.files or image.id in mix_ups.images
    is_stale = bool(file.error) and is_only
    notes = (image.record.note, STALE_NOTE if is_stale else "", SHARED_NOTE if is_shared else "")
    return replace(
        image.record,
        specimen=name,
        image=f"{file.name}#{image.part}" if image.part else file.name,
        error=file.error if is_stale else "",
        note="; ".join(filter(None, notes)),
        id=image.id,
        file=file.id,
        key=image.key,
    )


def _build_file_records(name: str, file: StoredFile, images: list[StoredImage], mix_ups: MixUps) -> list[ImageRecord]:
    is_only = len(images) == 1 and not images[0].part
    records = [_build_image_record(name, file, image, is_only, mix_ups) for image in images]
    if not records or (file.error and not is_only):
        records.append(_build_placeholder_record(name, file))
    return records


def build_image_records(
    name: str, files: list[StoredFile], images: list[StoredImage], mix_ups: MixUps
) -> list[ImageRecord]:
    """Return a record for each image of the specimen `name`, and for each file that is unread or truncated."""
    by_file = defaultdict(list)
    for image in images:
        by_file[image.file].append(image)
    records = [
        record
        for file in files
        if file.state not in (FileState.ELSEWHERE, FileState.REASSIGNED) or file.id in mix_ups.files
        for record in _build_file_records(name, file, by_file[file.id], mix_ups)
    ]
    records.sort(key=lambda record: to_natural_sort_key(record.image))
    name_counts = Counter[str]()  # a merge can bring together two files of one name
    renamed_records = []
    for record in records:
        name_counts[record.image] += 1
        count = name_counts[record.image]
        renamed_records.append(replace(record, image=f"{record.image} ({count})") if count > 1 else record)
    return renamed_records


# Added to a detection's sharpness, which is below 1, so that a possible blast outranks a normal detection of its cell.
_NO_FAULT_BONUS = 4
_POSSIBLE_BLAST_BONUS = 2


@dataclass(frozen=True)
class ImageDuplicates:
    """The overlaps and exact copies among a specimen's images."""

    matches: SpecimenOverlaps
    originals: dict[int, int]  # the original's image id, by the image id of each exact copy

    @classmethod
    def from_images(
        cls, matches: SpecimenOverlaps, files: list[StoredFile], images: list[StoredImage]
    ) -> ImageDuplicates:
        digests = {file.id: file.digest or file.key for file in files}
        first_image_ids: dict[tuple[str, str], int] = {}
        originals = {
            image.id: first_image_ids.setdefault((digests[image.file], image.part), image.id) for image in images
        }
        return cls(matches, {copy: original for copy, original in originals.items() if copy != original})

    def compute_counted_rows(self, stored: StoredCells, cells: Cells, separate_ids: Collection[str]) -> IntArray:
        """Return the row of the counted detection for each detection. Those in `separate_ids` count themselves."""
        is_separate = np.array([cell_id in separate_ids for cell_id in stored.cell_ids], bool)
        quality = np.nan_to_num(stored.sharpness).clip(0, 1)
        quality += _NO_FAULT_BONUS * (stored.faults == "") + _POSSIBLE_BLAST_BONUS * cells["possible_blast"]
        is_whole = cells["reason"] != Reason.CUT.value
        counted = select_representative_rows(
            self.matches, WhiteCellBoxes(stored.images, cells.boxes, is_whole, quality, is_separate)
        )
        if self.originals:  # a crop may be too small to be matched by its surroundings
            positions = zip(stored.images.tolist(), map(tuple, stored.boxes.tolist()), strict=True)
            rows = {position: row for row, position in enumerate(positions) if not is_separate[row]}
            for (image, box), row in rows.items():
                if (original_row := rows.get((self.originals.get(image, 0), box))) is not None:
                    counted[counted == counted[row]] = counted[original_row]
        return counted

    def compute_counted_mask(self, objects: ObjectSightings, image_ids: dict[str, int]) -> BoolArray:
        """Return which red cells and platelets are counted. `image_ids` is by image key."""
        images = np.array([image_ids[key] for key in objects.keys], int)[objects.images]
        counted = mark_counted_objects(self.matches, images, geometry.compute_centers(objects.boxes))
        matched = {image for overlap in self.matches.overlaps for image in (overlap.first, overlap.second)}
        return counted & ~np.isin(images, list(self.originals.keys() - matched))
