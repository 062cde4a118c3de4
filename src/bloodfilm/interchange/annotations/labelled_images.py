"""Each exported image with its cells, under a portable and collision-free file name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from unicodedata import normalize

import numpy as np

from bloodfilm.domain.cells import Cell
from bloodfilm.domain.conclusion import SpecimenAnnotations
from bloodfilm.domain.observation import ImageRecord, QualityHint
from bloodfilm.domain.vocabulary import DROPPED, TYPES, UNIDENTIFIED

_MAX_BYTES = 200
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f]')
# Windows reserves these names for devices, and a leading dot hides a file.
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|\..*", re.IGNORECASE)
# Ultralytics derives a label's path by replacing the last directory of this name in the image's path.
_ULTRALYTICS_DIRECTORY = "images"


@lru_cache(1024)
def sanitize_name(name: str) -> str:
    """Return a portable path component that cannot escape its directory."""
    name = _FORBIDDEN.sub("_", name).encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore")
    name = name.replace("?", "_").rstrip(". ") or "_"
    return "_" + name if _RESERVED.fullmatch(name) else name


def get_copied_suffix(record: ImageRecord) -> str:
    """Return the suffix of a JPEG or PNG file, which its copy keeps, or else an empty string."""
    suffix = "." + record.image.rpartition(".")[2]
    return suffix if suffix.casefold() in (".jpg", ".jpeg", ".png") else ""


def assign_stems(records: Sequence[ImageRecord]) -> list[str]:
    """Each image's path without its suffix; where two would collide, with the specimen, the suffix or a number.

    Example:
        >>> assign_stems([ImageRecord("p1", "a.jpg"), ImageRecord("p2", "a.jpg"), ImageRecord("p2", "b.jpg")])
        ['p1/a', 'p2/a', 'b']
    """
    attempts = [0] * len(records)
    names = [_build_stem(record, 0) for record in records]
    while collisions := _find_collisions(names):
        for index in collisions:
            attempts[index] += 1
            names[index] = _build_stem(records[index], attempts[index], index)
    return names


def _find_collisions(names: list[str]) -> list[int]:
    """Return the indices of the names that collide on a case-insensitive file system."""
    folded = [normalize("NFC", name).casefold() for name in names]
    counts = Counter(folded)
    return [index for index, name in enumerate(folded) if counts[name] > 1]


def _build_stem(record: ImageRecord, attempt: int, index: int = 0) -> str:
    stem = re.sub(r"(?<=[^/])\.\w+$", "", record.image)
    if attempt == 0:
        return _sanitize_path(stem)
    directory = "" if record.image.startswith(f"{record.specimen}/") else f"{record.specimen}/"
    if attempt == 1:
        return _sanitize_path(directory + stem)
    return _sanitize_path(directory + record.image) + (f"-{index + 1}" * (attempt - 2))


def _sanitize_path(path: str) -> str:
    *directories, name = map(sanitize_name, path.split("/"))
    return "/".join(
        [*(directory + "_" * (directory.casefold() == _ULTRALYTICS_DIRECTORY) for directory in directories), name]
    )


_MAX_THREADS = 4
_NO_BLOOD_NOTE = "no blood film"  # prefix of `ImageRecord.note`
_BLOOD_TYPES = frozenset(TYPES) - {"artefact"}


@dataclass(frozen=True, slots=True)
class LabelledImage:
    record: ImageRecord
    cells: list[Cell]
    stem: str  # relative path without a suffix, unique regardless of letter case
    last_edit: int  # id of the latest edit that `cells` reflects

    @property
    def shows_film(self) -> bool:
        """False for an image without blood, which may show a slide label or request form and is never exported."""
        has_no_blood = QualityHint.NO_BLOOD in self.record.hints or self.record.note.startswith(_NO_BLOOD_NOTE)
        return not has_no_blood or any(cell.cell_type in _BLOOD_TYPES or cell.reviewed for cell in self.cells)


def list_labelled_images(specimens: Iterable[SpecimenAnnotations], latest_edit: int) -> list[LabelledImage]:
    """List every readable image with its cells, except dropped ones. `latest_edit` applies to unsigned specimens."""
    entries: list[tuple[ImageRecord, list[Cell], int]] = []
    for specimen in specimens:
        cells: dict[str, list[Cell]] = defaultdict(list)
        for cell in specimen.cells.records():
            if cell.cell_type != DROPPED:
                cells[cell.image].append(cell)
        last_edit = latest_edit if specimen.signed_edit is None else specimen.signed_edit
        entries += [(record, cells[record.image], last_edit) for record in specimen.images if record.kind]
    stems = assign_stems([record for record, _, _ in entries])
    return [
        LabelledImage(record, image_cells, stem, last_edit)
        for (record, image_cells, last_edit), stem in zip(entries, stems, strict=True)
    ]


def get_box_ring(cell: Cell) -> np.ndarray:
    """Return the box's (4, 2) corners, the fallback for a missing outline."""
    left, top, right, bottom = cell.corners
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)


def list_class_names(images: Iterable[LabelledImage]) -> list[str]:
    """Built-in types have the same indices in every export; the lab's classes follow."""
    built_in = (*TYPES, UNIDENTIFIED)
    return [*built_in, *sorted({cell.cell_type for image in images for cell in image.cells} - set(built_in))]


def map_in_threads[Task, Done](function: Callable[[Task], Done], tasks: Sequence[Task]) -> list[Done]:
    """Apply `function` to each task in a thread pool. Codecs and file I/O release the GIL."""
    with ThreadPool(min(_MAX_THREADS, os.process_cpu_count() or 1)) as pool:
        return pool.map(function, tasks, chunksize=min(16, len(tasks) // 16 + 1))
