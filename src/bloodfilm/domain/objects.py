"""Detections and classifications of individual red cells and platelets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, RecordArray
from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.red_cell_report import (
    OBJECT_FINDINGS,
    PLATELET_FINDINGS,
    RED_CELL_FINDINGS,
    Finding,
    ObjectKind,
    ParasiteState,
)


class ContentClass(IntEnum):
    """The classes of the stain network. The values are column indices of the `contents` field."""

    RED_CELL = 0
    INFECTED = 1
    PLATELET = 2
    CLUMP = 3
    WHITE_CELL = 4
    DIRT = 5


class DetectionOrigin(IntEnum):
    """The detector's class for an object."""

    WHITE_CELL = 0
    RED_CELL = 1
    PLATELET = 2
    MISSED = 3


# The in-memory record of one detected object. The store saves the layout beside the bytes, so it may change.
OBJECT_DTYPE = np.dtype(
    [
        ("box", "<i4", 4),  # left, top, right and bottom, in the image's pixels
        ("area", "<u2"),  # which of the image's areas it lies in; a photo usually has one
        ("origin", "u1"),
        ("cut", "?"),  # by the image's edge
        ("pictured", "?"),
        ("unstained", "?"),  # the red cells of its area are colourless
        ("clump", "?"),  # the clump head accepted its box
        ("cluster", "u1"),  # platelets lying together, on the one in their middle
        ("contents", "<f2", len(ContentClass)),  # probabilities
        ("shapes", "<f2", len(RED_CELL_FINDINGS)),  # probabilities, if it is a whole red cell
        ("diameter_um", "<f2"),  # of a disc of its area
        ("pallor", "<f2"),  # how much paler its centre is than its rim, from 0 to 1
        ("density", "<f2"),  # of its rim, as a multiple of the area's typical red cell's
        # The outline of a whole red cell. All are 0 if it merges with a neighbour, and in analyses before 0.5.0.
        ("area_um2", "<f2"),
        ("length_um", "<f2"),  # this and the width are the sides of the smallest enclosing rectangle
        ("width_um", "<f2"),
        ("solidity", "<f2"),  # its area over that of its convex hull
        ("stages", "<f2", len(PARASITE_STAGES)),  # probabilities, if it may be infected and the network has stages
    ]
)
OUTLINE_FIELDS = ("area_um2", "length_um", "width_um", "solidity")
ORIGIN_LABELS = tuple(origin.name.lower() for origin in DetectionOrigin)
CONTENT_LABELS = tuple(content.name.lower() for content in ContentClass)
PARASITE_STATES = tuple(ParasiteState)


@dataclass(frozen=True)
class ObservedObjects:
    """The objects of one tile or image."""

    records: RecordArray = field(default_factory=lambda: np.zeros(0, OBJECT_DTYPE))
    thumbnails: dict[int, bytes] = field(default_factory=dict)  # JPEGs, by row of `records`


def format_object_id(key: str, box: Sequence[int]) -> str:
    """Build an object's id from its image's `key` and its `box`."""
    return "{}.{}_{}_{}_{}".format(key, *box)


def parse_object_id(identifier: str) -> tuple[str, tuple[int, ...]] | None:
    """Return the image key and the box, or None if `identifier` is not a valid object id."""
    key, _, corners = identifier.rpartition(".")
    numbers = corners.split("_")
    if len(numbers) != 4 or not all(number.isdecimal() and len(number) < 10 for number in numbers):
        return None
    box = tuple(map(int, numbers))
    return (key, box) if format_object_id(key, box) == identifier else None


@dataclass(frozen=True)
class ObjectDetections:
    """The unclassified objects of a specimen, ordered by image."""

    keys: tuple[str, ...]  # of the images
    images: IntArray  # (n,) indices into `keys`
    records: RecordArray  # (n,) `OBJECT_DTYPE`

    @classmethod
    def from_images(cls, images: dict[str, np.ndarray]) -> ObjectDetections:
        """Concatenate the record arrays of `images`, which are by image key."""
        image_indices = np.repeat(np.arange(len(images)), [len(records) for records in images.values()]).astype(int)
        return cls(
            tuple(images),
            image_indices,
            np.frombuffer(b"".join(records.tobytes() for records in images.values()), OBJECT_DTYPE),
        )

    def __len__(self) -> int:
        return len(self.records)

    @property
    def boxes(self) -> IntArray:
        return self.records["box"]

    @cached_property
    def _image_indices(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.keys)}

    def get_image_rows(self, key: str) -> slice:
        """Return the rows of the image `key`."""
        index = self._image_indices.get(key, len(self.keys))
        return slice(*np.searchsorted(self.images, [index, index + 1]).tolist())

    def find_row(self, identifier: str) -> int | None:
        if (parsed := parse_object_id(identifier)) is None:
            return None
        key, box = parsed
        rows = self.get_image_rows(key)
        matches = np.flatnonzero((self.boxes[rows] == box).all(axis=1))
        return rows.start + int(matches[0]) if len(matches) else None


@dataclass(frozen=True)
class FilmObject:
    """One red cell or platelet."""

    object_id: str
    image: str  # its key
    x: int  # the box's left and top, in the image's pixels
    y: int
    width: int
    height: int
    kind: ObjectKind | None  # None for an artefact
    finding: Finding
    confidence: float  # 1 where a person typed it
    parasite_probability: float | None  # None unless it is a red cell
    parasite: ParasiteState
    retyped: bool
    counted: bool  # False where an overlapping image shows it too
    pictured: bool
    diameter_um: float  # of a disc of its area
    area_um2: float | None  # this and the next three are None unless it is a red cell with an outline
    length_um: float | None
    width_um: float | None
    solidity: float | None


@dataclass(frozen=True)
class Objects:
    """A column table of a specimen's classified objects, with a row per detection.

    Example:
        for cell in objects.records(objects.gallery(Finding.SCHISTOCYTE)):
            print(cell.object_id, cell.confidence)
    """

    detections: ObjectDetections
    findings: IntArray  # (n,) indices into OBJECT_FINDINGS
    confidences: FloatArray
    parasite_probabilities: FloatArray
    parasites: IntArray  # (n,) indices into PARASITE_STATES
    retyped: BoolArray  # (n,) bool
    counted: BoolArray  # (n,) bool

    def __len__(self) -> int:
        return len(self.findings)

    def has_finding(self, *findings: Finding) -> BoolArray:
        """Return the (n,) mask of the objects that have one of `findings`."""
        return np.array([finding in findings for finding in OBJECT_FINDINGS])[self.findings]

    def has_parasite_state(self, *states: ParasiteState) -> BoolArray:
        return np.array([state in states for state in PARASITE_STATES])[self.parasites]

    def _rank_thumbnail_rows(self, mask: BoolArray, ranks: FloatArray) -> IntArray:
        rows = np.flatnonzero(mask & self.counted & self.detections.records["pictured"])
        return rows[np.argsort(-ranks[rows], kind="stable")]

    def list_gallery_rows(self, finding: Finding) -> IntArray:
        """Return the counted rows of `finding` that have a thumbnail, by descending confidence."""
        return self._rank_thumbnail_rows(self.has_finding(finding), self.confidences)

    def suspects(self, *states: ParasiteState) -> IntArray:
        """Return the rows in `states` (by default all suspected ones) with a thumbnail, by descending probability."""
        mask = self.has_parasite_state(*states or PARASITE_STATES[1:]) & self.has_finding(*RED_CELL_FINDINGS)
        return self._rank_thumbnail_rows(mask, self.parasite_probabilities)

    def records(self, rows: IntArray | None = None) -> Iterator[FilmObject]:
        """Yield `rows`, by default all, as records."""
        rows = np.arange(len(self)) if rows is None else rows
        records = self.detections.records
        columns = (self.detections.images, records["box"], self.findings, self.confidences, self.parasite_probabilities)
        flag_columns = (self.parasites, self.retyped, self.counted, records["pictured"])
        sizes = [records[name] for name in ("diameter_um", *OUTLINE_FIELDS)]
        table = zip(*(column[rows].tolist() for column in (*columns, *flag_columns, *sizes)), strict=True)
        for image, box, code, confidence, probability, state, retyped, counted, has_thumbnail, *measured in table:
            key = self.detections.keys[image]
            kind = _KINDS.get(OBJECT_FINDINGS[code])
            diameter_um, *outline = (round(value, 2) for value in measured)
            area_um2, length_um, width_um, solidity = (
                outline if kind is ObjectKind.RED_CELL and outline[0] else [None] * 4
            )
            yield FilmObject(
                format_object_id(key, box),
                key,
                x=box[0],
                y=box[1],
                width=box[2] - box[0],
                height=box[3] - box[1],
                kind=kind,
                finding=OBJECT_FINDINGS[code],
                confidence=round(confidence, 3),
                parasite_probability=round(probability, 4) if kind is ObjectKind.RED_CELL else None,
                parasite=PARASITE_STATES[state],
                retyped=retyped,
                counted=counted,
                pictured=has_thumbnail,
                diameter_um=diameter_um,
                area_um2=area_um2,
                length_um=length_um,
                width_um=width_um,
                solidity=solidity,
            )


_KINDS = dict.fromkeys(RED_CELL_FINDINGS, ObjectKind.RED_CELL) | dict.fromkeys(PLATELET_FINDINGS, ObjectKind.PLATELET)
