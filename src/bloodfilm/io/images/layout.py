"""One image as a file describes it before any pixel is decoded, and the mapping of its axes to colour planes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.pixels import GREYSCALE_MESSAGE

SLIDE_PIXELS = 25e6  # more than a microscope camera's frame
RgbColor = tuple[int, int, int]  # red, green and blue, from 0 to 255

# The word must end the name: "macro image" is no film, but "macro-ovalocytes" is.
_AUXILIARY_NAME_PATTERN = re.compile(
    r"(?<![a-z])(label|macro|overview|thumbnail|preview|barcode|slidepreview)([\W_]*(image|img|\d))*[\W_]*$", re.I
)
_PRIMARIES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}


class Plane(Protocol):
    """Colour pixels at one focus, in one size or several."""

    @property
    def downsamples(self) -> Sequence[float]:
        """How many times smaller each level is than the first, in rising order."""

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        """A rectangle in the level's own pixels, as (height, width, 3 or 4) RGB(A) of the stored depth."""


@dataclass(frozen=True)
class UntiledPlane:
    """A plane that can only be decoded all at once."""

    decode: Callable[[], np.ndarray]
    downsamples: Sequence[float] = (1.0,)

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> UInt8Array:
        return self.decode()[top : top + height, left : left + width]


@dataclass(frozen=True)
class PlaneStack:
    planes: Sequence[Plane]  # several where it may be a focus stack
    width: int
    height: int
    is_slide: bool = False
    pixel_um: tuple[float, float] | None = None  # width and height of a pixel as stated, however unlikely
    bits: int | None = None  # significant bits per sample, if stated
    profile: bytes | None = None  # ICC
    orientation: int = 1
    origin: tuple[int, int] = (0, 0)
    error: str = ""  # why it cannot be analysed; empty if it can


def is_auxiliary_image_name(name: str | None) -> bool:
    """Whether `name` denotes a scanner's label, macro or overview image."""
    return bool(name and _AUXILIARY_NAME_PATTERN.search(name[-80:]))


def get_primary_index(name: str | None, color: RgbColor | None) -> int | None:
    """Return 0, 1 or 2 for a red, green or blue channel, -1 for another colour, or None if unspecified."""
    if name and name.strip().lower() in _PRIMARIES:
        return _PRIMARIES[name.strip().lower()]
    if color is None or min(color) == max(color):
        return None
    return color.index(max(color)) if sorted(color)[1] < max(color) / 2 else -1


def get_rgb_order(primaries: Sequence[int | None]) -> list[int]:
    """Return the indices of the red, green and blue channels, given each channel's primary index."""
    if len(primaries) < 3:
        raise UnreadableImageError(GREYSCALE_MESSAGE)
    if all(primaries.count(primary) == 1 for primary in range(3)):
        return [primaries.index(primary) for primary in range(3)]
    if len(primaries) <= 4 and set(primaries) == {None}:
        return [0, 1, 2]
    raise UnreadableImageError(
        f"its {len(primaries)} channels are not red, green and blue: export it as a brightfield colour (RGB) image"
    )


MAX_PLANE_COUNT = 100_000  # in one file

AxisPosition = dict[str, int]  # an index along each named axis


def check_plane_count(count: int) -> None:
    if count > MAX_PLANE_COUNT:
        raise UnreadableImageError(
            f"oversized or damaged file: it states {count} images, and the limit is {MAX_PLANE_COUNT}"
        )


def iter_stacks(sizes: Mapping[str, int], focus: str = "Z") -> Iterator[list[AxisPosition]]:
    """For each stage position, time and so on, the positions of its planes along the axis `focus`.

    >>> list(iter_stacks({"T": 2, "Z": 2}))
    [[{'T': 0, 'Z': 0}, {'T': 0, 'Z': 1}], [{'T': 1, 'Z': 0}, {'T': 1, 'Z': 1}]]
    """
    check_plane_count(math.prod(sizes.values()))
    other_axes = [axis for axis in sizes if axis != focus]
    for indices in product(*(range(sizes[axis]) for axis in other_axes)):
        position = dict(zip(other_axes, indices, strict=True))
        yield [position | {focus: depth} for depth in range(sizes[focus])] if focus in sizes else [position]


def to_flat_index(position: AxisPosition, sizes: Mapping[str, int]) -> int:
    """Return the plane's index in row-major order of `sizes`."""
    index = 0
    for axis, size in sizes.items():
        index = index * size + position[axis]
    return index
