"""Block-wise reading of multi-resolution slides of any format."""

import math
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import decoding, pixels
from bloodfilm.io.images.formats import translate_decoder_errors
from bloodfilm.io.images.layout import Plane, PlaneStack
from bloodfilm.io.images.slide import compute_square_pixel_scale, resize

BLOCK_PX = 2048  # read at once, which bounds memory where a file has no smaller level
ZONE_PX = 2048  # a film is not flat, so the sharp plane is chosen for each square of this side
SAMPLE_PX = 256
StackReader = Callable[[Path], list[PlaneStack]]


class Pyramid:
    """Stack `index` of those that `reader` returns for `path`. Unpickling reopens the file."""

    def __init__(self, reader: StackReader, path: Path, index: int, stack: PlaneStack) -> None:
        if stack.error:
            raise UnreadableImageError(stack.error)
        self.path = path
        self._reader = reader
        self._index = index
        self._stack = stack
        self._white: float | None = None
        self._sharp_planes: dict[tuple[int, int], int] = {}
        self.um_per_px, self.stretch = compute_square_pixel_scale(stack.pixel_um)
        self.width = round(stack.width * self.stretch[0])
        self.height = round(stack.height * self.stretch[1])
        self.origin = stack.origin

    def __reduce__(self) -> tuple:
        return _reopen_pyramid, (self._reader, self.path, self._index), {"_white": self._white}

    def _sample_blocks(
        self, plane: Plane, left: int, top: int, width: int, height: int, grid_size: int
    ) -> list[np.ndarray]:
        """`grid_size` by `grid_size` small blocks at full size, spread over a rectangle of stored pixels."""
        size = min(SAMPLE_PX, width), min(SAMPLE_PX, height)
        fractions = (np.arange(grid_size) + 0.5) / grid_size
        return [
            plane.read_block(0, left + int(x * (width - size[0])), top + int(y * (height - size[1])), *size)
            for x, y in product(fractions, fractions)
        ]

    def _to_rgb(self, block: UInt8Array) -> UInt8Array:
        if block.dtype != np.uint8 and self._white is None:  # one level for the slide, or its tiles would differ
            stack = self._stack
            samples = self._sample_blocks(stack.planes[0], 0, 0, stack.width, stack.height, grid_size=7)
            self._white = pixels.estimate_white_level(np.vstack(samples)[..., :3], stack.bits)
        return pixels.to_rgb(block, self._white or 255)

    def _select_sharpest_plane(self, x: float, y: float) -> Plane:
        stack = self._stack
        if len(stack.planes) == 1:
            return stack.planes[0]
        # The last zone of a row or column is moved inwards, so that none is a sliver.
        width, height = min(ZONE_PX, stack.width), min(ZONE_PX, stack.height)
        corner = (
            min(int(x // ZONE_PX) * ZONE_PX, stack.width - width),
            min(int(y // ZONE_PX) * ZONE_PX, stack.height - height),
        )
        if corner not in self._sharp_planes:
            samples = (self._sample_blocks(plane, *corner, width, height, grid_size=3) for plane in stack.planes)
            scores = [sum(decoding.compute_sharpness(self._to_rgb(block)) for block in blocks) for blocks in samples]
            self._sharp_planes[corner] = int(np.argmax(scores))
        return stack.planes[self._sharp_planes[corner]]

    def _select_level(self, downsample: float) -> tuple[int, float]:
        """Return the index and downsample of the coarsest level whose downsample is at most `downsample`."""
        downsamples = self._stack.planes[0].downsamples
        level = max(0, int(np.searchsorted(downsamples, downsample, side="right")) - 1)
        return level, downsamples[level]

    def read_region(self, left: int, top: int, width: int, height: int, size: tuple[int, int]) -> UInt8Array:
        corner = np.divide((left, top), self.stretch)
        extent = np.divide((width, height), self.stretch)
        zoom = extent / size
        # A slightly coarser level is preferred to decoding four times as many pixels.
        level, downsample = self._select_level(1.15 * zoom.min())
        columns, rows = (
            np.unique(
                np.linspace(0, output_length, math.ceil(float(stored_length) / downsample / BLOCK_PX) + 1)
                .round()
                .astype(int)
            ).tolist()
            for stored_length, output_length in zip(extent, size, strict=True)
        )
        output = np.empty((size[1], size[0], 3), np.uint8)
        with translate_decoder_errors():
            plane = self._select_sharpest_plane(*(corner + extent / 2))
            for (y, bottom), (x, right) in product(pairwise(rows), pairwise(columns)):
                start = np.round((corner + zoom * (x, y)) / downsample).astype(int)
                span = np.maximum(1, np.round(zoom * (right - x, bottom - y) / downsample)).astype(int)
                block = self._to_rgb(plane.read_block(level, *start.tolist(), *span.tolist()))
                output[y:bottom, x:right] = resize(block, right - x, bottom - y)
        return pixels.to_srgb(output, self._stack.profile)

    def read_thumbnail(self, left: int, top: int, width: int, height: int, downsample: float) -> UInt8Array | None:
        if self._select_level(downsample)[1] < downsample / 3:
            return None
        return self.read_region(
            left, top, width, height, (math.ceil(width / downsample), math.ceil(height / downsample))
        )


def _reopen_pyramid(reader: StackReader, path: Path, index: int) -> Pyramid:
    with translate_decoder_errors():
        return Pyramid(reader, path, index, reader(path)[index])
