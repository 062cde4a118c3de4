"""The positions of overlapping images on the film. A point is the complex number x + iy."""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

import numpy as np

from bloodfilm.domain.arrays import BoolArray, ComplexArray, FloatArray

DIRECTIONS = np.exp(2j * np.pi * np.arange(32) / 32).astype(np.complex64)


@dataclass(frozen=True, slots=True)
class Transform:
    """A similarity transform: `turn * point + shift`, where `is_mirrored` first conjugates the point."""

    turn: complex = 1
    shift: complex = 0
    is_mirrored: bool = False

    def __call__[PointsT: (np.ndarray, complex)](self, points: PointsT) -> PointsT:
        return self.turn * (points.conjugate() if self.is_mirrored else points) + self.shift  # ty: ignore[invalid-explicit-return]

    @property
    def zoom(self) -> float:
        return abs(self.turn)

    def invert(self) -> Transform:
        unmirrored = Transform(1 / self.turn, -self.shift / self.turn)
        return unmirrored.compose(Transform(is_mirrored=True)) if self.is_mirrored else unmirrored

    def compose(self, other: Transform) -> Transform:
        turn = self.turn.conjugate() if other.is_mirrored else self.turn
        return Transform(other.turn * turn, other(self.shift), self.is_mirrored != other.is_mirrored)

    def to_matrix(self) -> FloatArray:
        """As the (2, 3) matrix that OpenCV takes."""
        columns = np.array([self.turn, self.turn * (-1j if self.is_mirrored else 1j), self.shift], complex)
        return np.array([columns.real, columns.imag])

    @classmethod
    def from_point_pairs(cls, source: ComplexArray, target: ComplexArray) -> Transform:
        """The least-squares fit to two or more pairs of points."""
        source_centre = complex(source.sum()) / len(source)
        target_centre = complex(target.sum()) / len(target)
        offsets = source - source_centre
        turn = complex(np.vdot(offsets, target - target_centre) / np.vdot(offsets, offsets))
        return cls(turn, target_centre - turn * source_centre)


@dataclass(frozen=True, slots=True)
class Overlap:
    """Two images that show some of the same film. `transform` takes pixels of `first` to pixels of `second`."""

    first: int
    second: int
    transform: Transform


@dataclass(frozen=True, eq=False)
class Footprint:
    """The part of an image that shows film: all of it, or what lies inside an eyepiece's rim."""

    extents: FloatArray  # (32,) how far the film extends along each of DIRECTIONS, in pixels
    um_per_px: float
    sharpness: float  # only for comparing images of the same film

    @classmethod
    def from_corners(cls, corners: ComplexArray, um_per_px: float, sharpness: float) -> Footprint:
        return cls(project_on_directions(corners).max(axis=0).astype(np.float32), um_per_px, sharpness)


@dataclass(frozen=True)
class SpecimenOverlaps:
    """The overlaps within a specimen, and the footprint of every image that has one."""

    overlaps: list[Overlap]
    footprints: dict[int, Footprint]


def project_on_directions(points: ComplexArray) -> FloatArray:
    """Each point's distance along each of DIRECTIONS, in a new last axis."""
    return (points[..., None] * DIRECTIONS.conj()).real


def to_complex(xy: np.ndarray) -> ComplexArray:
    return xy[..., 0] + 1j * xy[..., 1]


MAX_NEIGHBOR_COUNT = 48


@dataclass(frozen=True)
class NeighborTransforms:
    """The images near one image, and the transforms from its pixels to theirs."""

    images: list[int]
    turns: ComplexArray
    shifts: ComplexArray
    is_mirrored: BoolArray

    def project_points(self, points: ComplexArray) -> ComplexArray:
        """(neighbours, points): where the image's points lie in each neighbour."""
        return self.turns[:, None] * np.where(self.is_mirrored[:, None], points.conj(), points) + self.shifts[:, None]


def compute_depths_px(extents: FloatArray, points: ComplexArray) -> FloatArray:
    """How far points lie inside a footprint's `extents`; negative outside it."""
    return (extents - project_on_directions(points)).min(axis=-1)


def _compute_enclosing_circle(footprint: Footprint) -> tuple[complex, float]:
    right, bottom, left, top = footprint.extents[::8].tolist()
    return complex(right - left, bottom - top) / 2, abs(complex(right + left, bottom + top)) / 2


class OverlapLayout:
    """Overlaps too thin to be found are filled in from those that were: A lies against C as B lies against both.

    Each image is placed only against those around it, so small errors do not add up along a strip.
    """

    def __init__(self, matches: SpecimenOverlaps) -> None:
        self.footprints = matches.footprints
        self._circles = {image: _compute_enclosing_circle(footprint) for image, footprint in self.footprints.items()}
        self._links: dict[int, dict[int, Transform]] = defaultdict(dict)
        for overlap in sorted(
            matches.overlaps, key=lambda pair: (self._get_sort_key(pair.first), self._get_sort_key(pair.second))
        ):
            self._links[overlap.first][overlap.second] = overlap.transform
            self._links[overlap.second][overlap.first] = overlap.transform.invert()
        self.ranks = self._rank_images()

    def _get_sort_key(self, image: int) -> tuple[float, int]:
        return -self.footprints[image].sharpness, image

    def _rank_images(self) -> dict[int, int]:
        """Sharp images first, but each after one that it overlaps, so that one image leads any pile of a field."""
        ranks: dict[int, int] = {}
        for start in sorted(map(self._get_sort_key, self._links)):
            heap = [start]
            while heap:
                image = heapq.heappop(heap)[1]
                if image not in ranks:
                    ranks[image] = len(ranks)
                    for other in self._links[image].keys() - ranks.keys():
                        heapq.heappush(heap, self._get_sort_key(other))
        return ranks

    def _can_overlap(self, image: int, other: int, transform: Transform) -> bool:
        centre, radius = self._circles[image]
        other_centre, other_radius = self._circles[other]
        return abs(transform(centre) - other_centre) < radius * transform.zoom + other_radius

    def find_neighbors(self, image: int) -> NeighborTransforms:
        """Return the images that may overlap `image`, by breadth-first search of the overlap graph."""
        transforms = {image: Transform()} | self._links[image]
        neighbor_ids = list(self._links[image])
        for neighbor_id in neighbor_ids:
            if len(neighbor_ids) >= MAX_NEIGHBOR_COUNT:
                break
            for other, step in islice(self._links[neighbor_id].items(), MAX_NEIGHBOR_COUNT):
                if other not in transforms:
                    transforms[other] = transforms[neighbor_id].compose(step)
                    if self._can_overlap(image, other, transforms[other]):
                        neighbor_ids.append(other)
        turns = np.array([transforms[other].turn for other in neighbor_ids], np.complex64)
        shifts = np.array([transforms[other].shift for other in neighbor_ids], np.complex64)
        return NeighborTransforms(
            neighbor_ids, turns, shifts, np.array([transforms[other].is_mirrored for other in neighbor_ids], bool)
        )
