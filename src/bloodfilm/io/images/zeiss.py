"""Zeiss CZI files, through czifile. The label and preview are attachments, which are never read."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from czifile import CziFile, CziImage

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.io.images import layout
from bloodfilm.io.images.layout import SLIDE_PIXELS, PlaneStack
from bloodfilm.io.images.pixels import GREYSCALE_MESSAGE

_PIXEL_AXES = "YXS"


class _ReopeningStream(io.RawIOBase):
    """A file that is open only during each read. The planes outlive `read_stacks`, and Windows renames no open file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (self._path.stat().st_size if whence == os.SEEK_END else whence * self._position)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        with self._path.open("rb") as file:
            file.seek(self._position)
            byte_count = file.readinto(buffer)
        self._position += byte_count
        return byte_count


@dataclass(frozen=True)
class _CziPlane:
    scene: CziImage
    position: layout.AxisPosition
    downsamples: tuple[float, ...]

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> UInt8Array:
        x, y, base_width, base_height = (
            round(length * self.downsamples[level]) for length in (left, top, width, height)
        )
        area = (self.scene.bbox[0] + x, self.scene.bbox[1] + y, base_width, base_height)
        view = self.scene.levels[level](roi=area, pixeltype=None, storedsize=None, **self.position)
        fill_value = np.iinfo(view.dtype).max if view.dtype.kind == "u" else 1  # where nothing was scanned
        pixels = view.asarray(fillvalue=fill_value, maxworkers=1)
        return pixels.reshape(pixels.shape[-3:])


def _compute_downsample(level: CziImage) -> float:
    tile = level.directory_entries[0]
    x_axis = tile.dims.index("X")
    return tile.shape[x_axis] / tile.stored_shape[x_axis]


def _find_color_channel(scene: CziImage) -> layout.AxisPosition | None:
    """Return the position of the first colour channel, or None if all are greyscale."""
    for tile in scene.directory_entries:
        if tile.pixel_type.samples >= 3:
            return {"C": tile.start[tile.dims.index("C")]} if "C" in tile.dims else {}
    return None


def _list_stacks(scene: CziImage, bits: int | None) -> list[PlaneStack]:
    if (channel := _find_color_channel(scene)) is None:
        return [PlaneStack([], 0, 0, error=GREYSCALE_MESSAGE)]
    _, _, width, height = scene.bbox
    starts = dict(zip(scene.dims, scene.start, strict=True))
    sizes = {axis: size for axis, size in scene.sizes.items() if axis not in f"C{_PIXEL_AXES}"}
    downsamples = (1.0, *map(_compute_downsample, scene.levels[1:]))

    def create_plane(position: layout.AxisPosition) -> _CziPlane:
        return _CziPlane(scene, {axis: starts[axis] + index for axis, index in position.items()} | channel, downsamples)

    is_slide = width * height >= SLIDE_PIXELS
    return [
        PlaneStack([*map(create_plane, stack)], width, height, is_slide, scene.mpp, bits)
        for stack in layout.iter_stacks(sizes)
    ]


def read_stacks(path: Path) -> list[PlaneStack]:
    file = CziFile(cast(BinaryIO, _ReopeningStream(path)), squeeze=False)
    file.set_lock(True)
    metadata = file.xml_element
    bits = None if metadata is None else int(metadata.findtext(".//Image/ComponentBitCount") or 0) or None
    return [stack for scene in file.scenes.values() for stack in _list_stacks(scene, bits)]


def is_slide(path: Path) -> bool:
    """Whether the file contains a scan. False if it is corrupt; reading it as a photo reports the error."""
    try:
        return any(stack.is_slide for stack in read_stacks(path))
    except Exception:
        return False
