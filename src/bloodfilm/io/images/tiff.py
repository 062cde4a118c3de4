"""TIFF and its dialects: which series show film, and how their pages map to images."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import TiffImagePlugin

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import layout, pixels, tiff_pages
from bloodfilm.io.images.layout import (
    SLIDE_PIXELS,
    Plane,
    PlaneStack,
    UntiledPlane,
    get_rgb_order,
    is_auxiliary_image_name,
)
from bloodfilm.io.images.slide import compute_square_pixel_scale
from bloodfilm.io.images.tiff_pages import TRUNCATED_MESSAGE, TiffMetadata, TiffPageReader, TiffPlane, TileCache

UNCONVERTED_PHOTOMETRICS = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
MAX_THUMBNAIL_PX = 512  # a larger picture is a field of its own, unless the file calls it a copy


@dataclass(frozen=True)
class TiffSeries:
    levels: list[tifffile.TiffPageSeries]  # largest first
    metadata: TiffMetadata

    @property
    def page(self) -> tifffile.TiffPage:
        return self.levels[0].keyframe

    @property
    def is_slide(self) -> bool:
        """Tiled, and either a pyramid or larger than a camera's frame."""
        page = self.page
        is_large = len(self.levels) > 1 or page.imagewidth * page.imagelength >= SLIDE_PIXELS
        return bool(page.is_tiled and is_large and is_decoded_as_rgb(page))

    @property
    def sizes(self) -> dict[str, int]:
        """The axes along which the pages are stacked."""
        series = self.levels[0]
        sizes: dict[str, int] = {}
        for axis, size in zip(series.axes, series.shape, strict=True):
            if math.prod(sizes.values()) * self.page.size >= series.size:
                break
            if size > 1:
                sizes[axis + "'" * len(sizes) if axis in sizes else axis] = size
        return sizes


def is_decoded_as_rgb(page: tifffile.TiffPage) -> bool:
    """Tifffile converts no colour space but a JPEG's."""
    is_jpeg = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG, 33003, 33005, 34712)
    return page.photometric in UNCONVERTED_PHOTOMETRICS or (page.photometric == tifffile.PHOTOMETRIC.YCBCR and is_jpeg)


def _is_smaller_copy(small: tifffile.TiffPage, large: tifffile.TiffPage) -> bool:
    downsample = large.imagewidth / small.imagewidth
    return downsample > 1.9 and abs(large.imagelength / downsample - small.imagelength) <= 2 + 0.01 * small.imagelength


def _is_field_sized(page: tifffile.TiffPage) -> bool:
    return not page.is_tiled and not page.is_reduced and max(page.imagewidth, page.imagelength) > MAX_THUMBNAIL_PX


def _group_levels(series: tifffile.TiffPageSeries) -> list[list[tifffile.TiffPageSeries]]:
    """The levels of each image. In a plain TIFF, tifffile takes any page of half another's size for its level."""
    levels = [level for level in series.levels if not tiff_pages.is_auxiliary_page(level.keyframe)] or [series]
    is_two_fields = series.kind == "generic" and len(levels) == 2 and _is_field_sized(levels[1].keyframe)
    return [[level] for level in levels] if is_two_fields else [levels]


def _attach_levels(series_list: list[TiffSeries]) -> list[TiffSeries]:
    """Join to each image the smaller copies that tifffile lists apart, and drop its thumbnails."""
    retained: list[TiffSeries] = []
    for series in series_list:
        page = series.page
        may_be_copy = page.is_reduced or (series.levels[0].kind != "ome" and not _is_field_sized(page))
        originals = [other for other in series_list if may_be_copy and _is_smaller_copy(page, other.page)]
        if not originals:
            retained.append(series)
        elif retained and retained[-1] in originals and page.is_tiled and series.sizes == retained[-1].sizes:
            levels = sorted(retained[-1].levels + series.levels, key=lambda level: -level.keyframe.imagewidth)
            retained[-1].levels[:] = levels
    return retained


def list_film_series(file: tifffile.TiffFile) -> list[TiffSeries]:
    layout.check_plane_count(tiff_pages.count_declared_planes(file))
    if not file.series:
        raise UnreadableImageError(TRUNCATED_MESSAGE)
    named = [
        TiffSeries(levels, metadata)
        for series, metadata in zip(file.series, tiff_pages.read_series_metadata(file), strict=True)
        if not is_auxiliary_image_name(series.name)
        and not (len(series) == 1 and tiff_pages.is_auxiliary_page(series.keyframe))
        for levels in _group_levels(series)
    ]
    series_list = _attach_levels(named)
    series_list = [series for series in series_list if not series.page.is_reduced] or series_list
    slides = [series for series in series_list if series.is_slide]
    if not slides:
        return series_list
    # Beside a scan, a small picture without a name is its label or overview, unless it was taken at the scan's scale.
    scales = {compute_square_pixel_scale(series.metadata.pixel_um)[0] for series in slides} - {None}
    return [
        series
        for series in series_list
        if series.is_slide or compute_square_pixel_scale(series.metadata.pixel_um)[0] in scales
    ]


_RAW = (tifffile.PHOTOMETRIC.CFA, tifffile.PHOTOMETRIC.LINEAR_RAW)
_UNNAMED_AXES = "IQ"


def _decode_with_pillow(path: Path, index: int) -> UInt8Array:
    with TiffImagePlugin.TiffImageFile(path) as image:
        image.seek(index)
        return pixels.from_pillow(image)


def _read_contiguous_planes(path: Path, offsets: list[int], dtype: np.dtype, shape: tuple[int, ...]) -> UInt8Array:
    """ImageJ writes the tags of only the first page of a very large stack."""
    return np.dstack([np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape) for offset in offsets])


def _get_channel_order(series: TiffSeries, channels: int) -> list[int]:
    primaries = series.metadata.primaries
    return get_rgb_order(primaries if len(primaries) == channels else [None] * channels)


def _compute_downsample(base_level: tifffile.TiffPage, level: tifffile.TiffPage) -> float:
    """Levels are rounded to whole pixels, so a whole factor that fits is the true one."""
    factor = base_level.imagewidth / level.imagewidth
    return round(factor) if abs(base_level.imagewidth / max(1, round(factor)) - level.imagewidth) < 1 else factor


def _create_plane(series: TiffSeries, indices: list[int], path: Path, cache: TileCache) -> Plane:
    """The colour plane made of the series' pages at `indices`."""
    page = series.page
    base_level = series.levels[0]
    if page.photometric in _RAW:
        raise UnreadableImageError("a camera's raw data is not read: save it as JPEG or TIFF in a photo program")
    if not is_decoded_as_rgb(page):
        return UntiledPlane(partial(_decode_with_pillow, path, base_level[indices[0]].index))
    if base_level.is_truncated:
        offsets = [base_level.dataoffset + index * page.nbytes for index in indices]
        dtype = page.dtype.newbyteorder(base_level.parent.byteorder)
        return UntiledPlane(partial(_read_contiguous_planes, path, offsets, dtype, page.shape))
    levels = series.levels if series.is_slide else [base_level]
    if any(level[index] is None for level in levels for index in indices):
        raise UnreadableImageError(f"{TRUNCATED_MESSAGE}, or another file of its set is missing")
    pages = [
        [TiffPageReader(level[index], cache if series.is_slide else None) for index in indices] for level in levels
    ]
    has_channels = page.samplesperpixel > 1 and len(series.metadata.primaries) == page.samplesperpixel
    order = _get_channel_order(series, page.samplesperpixel) if has_channels else None
    return TiffPlane(pages, [_compute_downsample(page, level.keyframe) for level in levels], order)


def _is_local_film_page(series: TiffSeries, index: int) -> bool:
    """Whether page `index` is a film image stored in this file, not a label or a page of another file of the set."""
    base_level = series.levels[0]
    if base_level.is_truncated or (page := base_level[index]) is None:
        return not base_level.is_multifile
    if page.parent is not base_level.parent:
        return False
    return base_level.kind in ("ome", "imagej") or not tiff_pages.is_auxiliary_page(page.aspage())


def _iter_page_indices(series: TiffSeries) -> Iterator[list[list[int]]]:
    """For each picture of a series, the pages of each of its planes."""
    sizes = series.sizes
    is_colour = series.page.samplesperpixel > 1 or series.page.photometric not in UNCONVERTED_PHOTOMETRICS
    channels = [{}] if is_colour else [{"C": channel} for channel in _get_channel_order(series, sizes.get("C", 1))]
    stack_sizes = {axis: size for axis, size in sizes.items() if is_colour or axis != "C"}
    focus_axis = next((axis for axis in "Z" + _UNNAMED_AXES if axis in stack_sizes), "Z")
    # Pages of a scan are not compared, so only a stated focus axis joins them.
    for stack in layout.iter_stacks(stack_sizes, "Z" if series.is_slide else focus_axis):
        planes = [[layout.to_flat_index(position | channel, sizes) for channel in channels] for position in stack]
        if series.levels[0].is_multifile:
            planes = planes if _is_local_film_page(series, planes[0][0]) else []
        else:
            planes = [indices for indices in planes if _is_local_film_page(series, indices[0])]
        if planes:
            yield planes


def _list_stacks(series: TiffSeries, path: Path, cache: TileCache) -> list[PlaneStack]:
    page = series.page
    template = PlaneStack([], page.imagewidth, page.imagelength, series.is_slide, series.metadata.pixel_um)
    if is_decoded_as_rgb(page):  # otherwise Pillow applies these
        orientation = int(page.tags.valueof("Orientation", 1))
        template = replace(template, bits=series.metadata.bits, profile=page.iccprofile, orientation=orientation)
    try:
        stacks = [
            [_create_plane(series, indices, path, cache) for indices in planes] for planes in _iter_page_indices(series)
        ]
    except UnreadableImageError as error:
        return [replace(template, error=str(error))]
    return [replace(template, planes=planes) for planes in stacks]


def _has_missing_pages(file: tifffile.TiffFile) -> bool:
    """Does the last page point to another? Tifffile only logs that."""
    file.filehandle.seek(file.pages.next_page_offset)
    pointer = file.filehandle.read(file.tiff.offsetsize).ljust(file.tiff.offsetsize, b"\0")
    return struct.unpack(file.tiff.offsetformat, pointer)[0] >= file.filehandle.size - file.tiff.tagnosize


def read_stacks(path: Path) -> list[PlaneStack]:
    """Return the film stacks of a TIFF; none if another file of its multi-file set yields its pages."""
    with tifffile.TiffFile(path) as file:
        series_list = list_film_series(file)
        if not series_list:
            raise UnreadableImageError("it holds only a slide's label or overview, which is never read")
        cache = TileCache()
        truncated = [PlaneStack([], 0, 0, error=TRUNCATED_MESSAGE)] if _has_missing_pages(file) else []
        return [template for series in series_list for template in _list_stacks(series, path, cache)] + truncated


def is_slide(path: Path) -> bool:
    """Whether the file contains a scan. False if it is corrupt; reading it as a photo reports the error."""
    try:
        with tifffile.TiffFile(path) as file:
            return any(series.is_slide for series in list_film_series(file))
    except Exception:
        return False


def has_focus_stack(path: Path) -> bool:
    with tifffile.TiffFile(path) as file:
        return any("Z" in series.axes for series in file.series)
