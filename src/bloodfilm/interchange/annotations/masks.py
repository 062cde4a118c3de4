"""Label images: 0 background, 1 cytoplasm, 2 nucleus."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np

from bloodfilm.domain.arrays import IntArray, UInt8Array
from bloodfilm.domain.geometry import Outline, unpack_outline
from bloodfilm.domain.observation import ImageKind
from bloodfilm.interchange.annotations import photos
from bloodfilm.interchange.annotations.labelled_images import LabelledImage, map_in_threads
from bloodfilm.io.output import OutputTransaction

CYTOPLASM = 1
NUCLEUS = 2
_CELLS_PER_BATCH = 48


@dataclass(frozen=True)
class _LabelPatch:
    """One cell's labels, within its bounding box."""

    left: int
    top: int
    labels: UInt8Array

    def paste(self, labels: UInt8Array, origin: tuple[int, int] = (0, 0)) -> None:
        x, y = self.left - origin[0], self.top - origin[1]
        visible = self.labels[max(0, -y) : max(0, len(labels) - y), max(0, -x) : max(0, labels.shape[1] - x)]
        target = labels[max(0, y) :, max(0, x) :][: len(visible), : visible.shape[1]]
        np.maximum(target, visible, out=target)


def _rasterize_shapes(shapes: list[list[np.ndarray]], boxes: IntArray, starts: IntArray, value: int) -> UInt8Array:
    """`value` between each pair of edges along a row. OpenCV would fill every pixel that an edge touches.

    Each shape is a list of rings, and has a box (left, top, width, height). The boxes' pixels follow each other in
    the flat result, from `starts` on.
    """
    rings = [ring for shape in shapes for ring in shape]
    if not rings:
        return np.zeros(starts[-1], np.uint8)
    lengths = np.array([len(ring) for ring in rings])
    shape_indices = np.arange(len(shapes)).repeat([len(shape) for shape in shapes]).repeat(lengths)
    x, y = (np.concatenate(rings) - boxes[shape_indices, :2]).T
    next_indices = np.arange(1, len(x) + 1)
    next_indices[lengths.cumsum() - 1] -= lengths
    rows_above = np.ceil(y - 0.5).astype(int)
    crossed = np.abs(rows_above[next_indices] - rows_above)
    edges = np.arange(len(x)).repeat(crossed)
    rows = (
        np.arange(len(edges)) + (np.minimum(rows_above, rows_above[next_indices]) - crossed.cumsum() + crossed)[edges]
    )
    crossings = x[edges] + (rows + 0.5 - y[edges]) * (x[next_indices] - x)[edges] / (y[next_indices] - y)[edges]
    widths = boxes[shape_indices[edges], 2]
    switches = np.sort(
        starts[shape_indices[edges]] + rows * widths + np.ceil(crossings - 0.5).clip(0, widths).astype(int)
    )
    values = np.zeros(len(switches) + 1, np.uint8)
    values[1::2] = value
    return values.repeat(np.diff(switches, prepend=0, append=starts[-1]))


def _iter_patches(outlines: Iterable[Outline]) -> Iterator[_LabelPatch]:
    """Rasterize outlines, sampling at pixel centres."""
    for batch in batched(outlines, _CELLS_PER_BATCH, strict=False):
        cells = [[outline.cell] for outline in batch]
        nuclei = [[ring for lobe in outline.nucleus for ring in lobe] for outline in batch]
        per_cell = [np.concatenate(cell + nucleus) for cell, nucleus in zip(cells, nuclei, strict=True)]
        first_indices = np.cumsum([0, *map(len, per_cell[:-1])])
        points = np.concatenate(per_cell)
        corners = np.floor(np.minimum.reduceat(points, first_indices))
        ends = np.ceil(np.maximum.reduceat(points, first_indices))
        boxes = np.hstack([corners, ends - corners]).astype(int)
        starts = np.cumsum([0, *boxes[:, 2:].prod(axis=1)])
        flat = np.maximum(
            _rasterize_shapes(cells, boxes, starts, CYTOPLASM), _rasterize_shapes(nuclei, boxes, starts, NUCLEUS)
        )
        for (left, top, width, height), labels in zip(boxes.tolist(), np.split(flat, starts[1:-1]), strict=True):
            yield _LabelPatch(left, top, labels.reshape(height, width))


def paint_outline(labels: UInt8Array, outline: Outline, origin: tuple[int, int] = (0, 0)) -> None:
    """Draw a cell into `labels`, whose top left corner is at `origin`."""
    next(_iter_patches([outline])).paste(labels, origin)


def write_masks(images: list[LabelledImage], outlines: Mapping[str, bytes], output: OutputTransaction) -> None:
    """Write a PNG per photo, or per cell's box for a slide. `outlines` maps cell ids to packed outlines."""
    batches = list(batched(images, _CELLS_PER_BATCH, strict=False))
    map_in_threads(lambda batch: _write_batch(batch, outlines, output), batches)


def _write_batch(images: Sequence[LabelledImage], outlines: Mapping[str, bytes], output: OutputTransaction) -> None:
    outlined_cells = [[cell for cell in image.cells if cell.cell_id in outlines] for image in images]
    patches = _iter_patches(unpack_outline(outlines[cell.cell_id]) for cells in outlined_cells for cell in cells)
    for image, cells in zip(images, outlined_cells, strict=True):
        if image.record.kind is ImageKind.SLIDE:
            for cell in cells:
                labels = np.zeros((cell.height, cell.width), np.uint8)
                next(patches).paste(labels, (cell.x, cell.y))
                output.write(f"{image.stem}/{cell.cell_id}.png", photos.encode_png(labels))
        else:
            labels = np.zeros(image.record.size[::-1], np.uint8)
            for patch in islice(patches, len(cells)):
                patch.paste(labels)
            output.write(f"{image.stem}.png", photos.encode_png(labels))
