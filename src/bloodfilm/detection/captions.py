"""Detection and masking of captions and scale bars that a camera's software has burnt into an image.

An overlay never passed through the optics, so its edges are one pixel wide. Among the shapes with such edges, text is
a run of glyphs of one colour on a common baseline, and a scale bar is exactly straight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from bloodfilm.domain.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from bloodfilm.domain.geometry import compute_areas
from bloodfilm.io.images.slide import Photo, Slide, halve_size

CaptionBox = tuple[int, int, int, int]  # x, y, width and height, in image pixels

MAX_SEARCH_PIXELS = 5e6  # a larger image is halved first
MIN_STROKE_STRENGTH = 18  # grey levels; see _count_strokes_by_row
MIN_STAINED_STROKE_STRENGTH = 31  # for a stroke with the colour of a stain
MIN_STROKE_COUNT = 8  # pixels on strokes, within STROKE_CLUSTER_PX rows
STROKE_CLUSTER_PX = 64
MIN_SEARCH_MARGIN_PX = 64  # above and below the clusters
MIN_EDGE_CONTRAST = 18  # grey levels
FILM_EDGE_FACTOR = 1.3  # times the contrast that the strongest edge reaches in a fifth of the image's blocks
MIN_EDGE_STEEPNESS = 0.6  # the range within 3 pixels, as a fraction of the range within 7
MIN_GLYPH_HEIGHT_PX = 6
MIN_GLYPH_COUNT = 4
MIN_AXIS_FRACTION = 0.36  # of a text line's gradient energy is horizontal or vertical; a circle has 0.25
MIN_BAR_LENGTH_PX = 32
TICK_REACH = 3  # from a bar's middle, in multiples of its thickness
MIN_LABEL_REACH_PX = 30  # from a bar to the far side of its label
MAX_LABEL_REACH = 0.05  # the same, as a fraction of the image's longer side
MAX_SHAPE_COUNT = 1500  # per plane and polarity; bounds the pairwise comparisons
MASK_SAMPLE_COUNT = 7  # across the shorter side of a masked box: too few to render a glyph
_SQUARE_3 = np.ones((3, 3), np.uint8)
_SQUARE_5 = np.ones((5, 5), np.uint8)


@dataclass(frozen=True)
class _SharpShapes:
    """Connected components on the dark side of the sharp edges of `plane`."""

    plane: UInt8Array
    mask: UInt8Array
    corners: IntArray  # (n, 4) left, top, right and bottom
    ink_levels: IntArray  # (n,) the darkest level of each
    contrasts: IntArray  # (n,) the largest step at its edge

    @cached_property
    def bars(self) -> list[np.ndarray]:
        return list(_find_bars(self))

    def transpose(self) -> _SharpShapes:
        return replace(self, plane=self.plane.T, mask=self.mask.T, corners=self.corners[:, [1, 0, 3, 2]])


def _compute_level(levels: UInt8Array) -> float:
    """Return the 80th percentile, in a tenth of the time of `np.percentile`."""
    return float(np.sort(levels, axis=None, kind="stable")[levels.size * 4 // 5])


def _extract_shapes(plane: UInt8Array) -> Iterator[_SharpShapes]:
    """Yield the shapes of dark ink, then those of light ink on the inverted plane."""
    low, high = cv2.erode(plane, _SQUARE_3), cv2.dilate(plane, _SQUARE_3)
    step = cv2.subtract(high, low)
    # Relative to the film's own edges, which are sharp too at a low magnification.
    film_contrast = _compute_level(cv2.dilate(step[::3, ::3], _SQUARE_5)[::5, ::5])
    threshold = max(MIN_EDGE_CONTRAST, FILM_EDGE_FACTOR * film_contrast)
    is_edge = cv2.threshold(step, threshold, 255, cv2.THRESH_BINARY)[1]
    if cv2.countNonZero(is_edge) < 2 * MIN_BAR_LENGTH_PX:
        return
    low, high = cv2.erode(low, _SQUARE_5), cv2.dilate(high, _SQUARE_5)
    is_edge &= cv2.compare(step, cv2.convertScaleAbs(high - low, alpha=MIN_EDGE_STEEPNESS), cv2.CMP_GE)
    is_edge[:2] = is_edge[-2:] = is_edge[:, :2] = is_edge[:, -2:] = 0  # many cameras leave a dark frame
    is_dark = cv2.compare(plane - low, high - plane, cv2.CMP_LT)
    for levels, mask in ((plane, is_edge & is_dark), (~plane, is_edge & ~is_dark)):
        if cv2.countNonZero(mask) < MIN_BAR_LENGTH_PX:
            continue
        contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        outer = [c for c in contours if len(c) >= 2 * MIN_GLYPH_HEIGHT_PX - 2 and cv2.contourArea(c, True) <= 0]
        if not outer:
            continue
        corners = np.array([cv2.boundingRect(contour) for contour in outer])
        corners[:, 2:] += corners[:, :2]
        x, y = np.concatenate(outer)[:, 0].T
        starts = np.cumsum([0, *map(len, outer[:-1])])
        ink_levels = np.minimum.reduceat(levels[y, x], starts).astype(int)
        contrasts = np.maximum.reduceat(step[y, x], starts).astype(int)
        rows = np.argsort(-contrasts, kind="stable")[:MAX_SHAPE_COUNT]
        yield _SharpShapes(levels, mask, corners[rows], ink_levels[rows], contrasts[rows])


def _enclose(corners: IntArray) -> IntArray:
    return np.concatenate([corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)])


def _has_glyph_strokes(shapes: _SharpShapes, corners: IntArray) -> bool:
    """Whether the region has the upright stems and the dense strokes of text. A row of cells has neither."""
    left, top, right, bottom = corners
    region = np.s_[max(0, top - 1) : bottom + 1, max(0, left - 1) : right + 1]
    levels = np.ascontiguousarray(shapes.plane[region])
    dx, dy = (np.abs(cv2.Scharr(levels, cv2.CV_32F, *order)) for order in ((1, 0), (0, 1)))
    energy = dx**2 + dy**2
    axis_fraction = energy[np.minimum(dx, dy) < 0.2 * np.maximum(dx, dy)].sum() / (energy.sum() + 1)
    crossings = np.count_nonzero(np.diff(shapes.mask[region], axis=1)) / (right - left)
    return axis_fraction >= MIN_AXIS_FRACTION and crossings >= 2.4


def _is_isolated(shapes: _SharpShapes, corners: IntArray) -> bool:
    """Whether the strips above and below the region are nearly clear. Among granules, a few line up by chance."""
    left, top, right, bottom = corners
    columns = shapes.mask[:, left:right]
    margin = max(2, (bottom - top) // 2)
    neighbours = np.count_nonzero(columns[max(0, top - margin) : top]) + np.count_nonzero(columns[bottom:][:margin])
    return bool(neighbours < 0.17 * np.count_nonzero(columns[top:bottom]))


def _find_text_lines(shapes: _SharpShapes) -> Iterator[np.ndarray]:
    """Yield the rows of each horizontal run of glyphs that share a baseline or a top line."""
    left, top, right, bottom = shapes.corners.T
    heights, widths = bottom - top, right - left
    rows = np.flatnonzero((heights >= MIN_GLYPH_HEIGHT_PX) & (widths < 12 * heights))
    if len(rows) < 3:
        return
    rows = rows[np.argsort(left[rows], kind="stable")]
    height = heights[rows, None]
    gaps = left[rows] - right[rows, None]
    first, second = np.nonzero(np.triu((gaps >= -0.15 * height) & (gaps <= 1.2 * height), 1))
    first, second = rows[first], rows[second]
    taller = np.maximum(heights[first], heights[second])
    offsets = np.minimum(np.abs(bottom[first] - bottom[second]), np.abs(top[first] - top[second]))
    is_pair = (offsets <= np.round(0.04 * taller + 0.2)) & (np.minimum(heights[first], heights[second]) > 0.6 * taller)
    is_pair &= np.abs(shapes.ink_levels[first] - shapes.ink_levels[second]) <= 0.3 * shapes.contrasts[first]
    runs: dict[int, list[int]] = {}  # by the row of the last glyph
    for previous, following in zip(first[is_pair].tolist(), second[is_pair].tolist(), strict=True):
        runs[following] = max(runs.get(following, []), [*runs.get(previous, [previous]), following], key=len)
    for run in (np.array(run) for run in runs.values() if len(run) >= 3):
        glyph_count = np.maximum(1, widths[run] // heights[run]).sum()  # small glyphs touch
        line = _enclose(shapes.corners[run])
        min_count = MIN_GLYPH_COUNT + (line[3] - line[1] < 12)  # small glyphs are the size of granules
        is_long = glyph_count >= min_count and line[2] - line[0] >= 2.2 * (line[3] - line[1])
        if is_long and (len(run) >= 8 or _is_isolated(shapes, line)) and _has_glyph_strokes(shapes, line):
            yield run


def _has_straight_edge(shapes: _SharpShapes, row: int | np.integer) -> bool:
    left, top, right, bottom = shapes.corners[row]
    return np.count_nonzero(shapes.mask[top:bottom, left:right], axis=1).max() >= 0.88 * (right - left)


def _find_bars(shapes: _SharpShapes) -> Iterator[np.ndarray]:
    """Yield the row of each horizontal bar. One that reaches the image's border is the edge of a padding or frame."""
    left, top, right, bottom = shapes.corners.T
    height, width = shapes.plane.shape
    is_long = right - left >= np.maximum(max(MIN_BAR_LENGTH_PX, width / 30), 4 * (bottom - top))
    for row in np.flatnonzero(is_long & (left > 2) & (right < width - 2) & (top > 2) & (bottom < height - 2)):
        strip = shapes.plane[top[row] - 2 : bottom[row] + 2, left[row] + 2 : right[row] - 2]
        profile = np.median(strip, axis=1)
        depth = min(profile[0], profile[-1]) - profile.min()  # a bar has two sides, and a seam has one
        is_uniform = strip[profile.argmin()].std() < 0.15 * depth
        is_rim = abs(profile[0] - profile[-1]) > 0.7 * depth  # of an eyepiece, with film on one side only
        min_depth = MIN_EDGE_CONTRAST if profile.min() < 5 else 2 * MIN_EDGE_CONTRAST  # pure white is faint on glass
        if depth >= min_depth and is_uniform and not is_rim and _has_straight_edge(shapes, row):
            yield np.array([row])


def _extend_line(shapes: _SharpShapes, rows: IntArray) -> IntArray:
    """Return the corners of a text line, with the remaining glyphs of its ink on either side."""
    left, top, right, bottom = shapes.corners.T
    line = _enclose(shapes.corners[rows])
    height = line[3] - line[1]
    is_glyph = (top >= line[1] - 0.6 * height) & (bottom <= line[3] + 0.6 * height) & _match_ink(shapes, rows)
    is_glyph[rows] = True
    while True:
        is_near = is_glyph & (left <= line[2] + 4 * height) & (right >= line[0] - 4 * height)
        if np.array_equal(extended := _enclose(shapes.corners[is_near]), line):
            return line
        line = extended


def _extend_bar(shapes: _SharpShapes, row: int) -> IntArray:
    """Return the corners of a bar, with the stretches of its ink where compression has softened its edges."""
    left, top, right, bottom = shapes.corners[row]
    profile = shapes.plane[top - 2 : bottom + 2, left:right].mean(axis=1)
    middle = top - 2 + profile.argmin()
    levels = shapes.plane[middle]
    # The shape also holds the cells that touch the bar, which reach further than its ticks.
    reach = TICK_REACH * max(3, np.count_nonzero(profile < profile.min() + 0.3 * np.ptp(profile)))
    top, bottom = max(top, middle - reach), min(bottom, middle + reach + 1)
    gaps = np.flatnonzero(levels > np.median(levels[left:right]) + 0.3 * shapes.contrasts[row])
    length = right - left
    start, end = gaps[gaps <= left].max(initial=0), gaps[gaps >= right - 1].min(initial=len(levels))
    return np.array([max(start, left - 3 * length), top, min(end + 1, right + 3 * length), bottom])


def _match_ink(shapes: _SharpShapes, rows: IntArray) -> BoolArray:
    contrast = np.median(shapes.contrasts[rows])
    is_similar = np.abs(shapes.ink_levels - np.median(shapes.ink_levels[rows])) <= 0.35 * contrast
    return is_similar & (shapes.contrasts >= 0.45 * contrast)


def _find_regions(shapes: _SharpShapes, with_bars: bool) -> Iterator[np.ndarray]:
    """Yield the corners of each horizontal text line and bar, and of the label above or below a bar."""
    left, top, right, bottom = shapes.corners.T
    is_covered = np.zeros(len(left), bool)
    for rows in (*_find_text_lines(shapes), *(shapes.bars if with_bars else ())):
        if is_covered[rows].all():
            continue
        is_covered[rows] = True
        line = _extend_line(shapes, rows) if len(rows) > 1 else _extend_bar(shapes, rows[0])
        if len(rows) > 1:
            yield line + np.array([-1, 0, 1, 0]) * ((line[3] - line[1]) // 2)  # an end glyph may be too faint
            continue
        yield line
        reach = max(MIN_LABEL_REACH_PX, min(0.5 * (line[2] - line[0]), MAX_LABEL_REACH * max(shapes.plane.shape)))
        is_near = (left > line[0] - reach) & (right < line[2] + reach) & (top > line[1] - reach)
        is_label = is_near & (bottom < line[3] + reach) & (shapes.contrasts >= 0.4 * shapes.contrasts[rows[0]])
        for is_beside in (bottom <= line[1], top >= line[3]):
            glyphs = shapes.corners[is_label & is_beside]
            # A reticle or the seam of a mosaic is a bar too, and the shapes beside it are cells.
            if len(glyphs) and _has_glyph_strokes(shapes, _enclose(glyphs)):
                yield _enclose(glyphs)


def _find_panels(shapes: _SharpShapes, regions: IntArray) -> Iterator[np.ndarray]:
    """Yield the corners of each rectangle that lies behind one of `regions`."""
    corners = shapes.corners[:, None]
    contains = ((corners[..., :2] <= regions[:, :2]) & (corners[..., 2:] >= regions[:, 2:])).all(axis=2).any(axis=1)
    for row in np.setdiff1d(np.flatnonzero(contains), [rows[0] for rows in shapes.bars]):
        left, top, right, bottom = shapes.corners[row]
        if (right - left) * (bottom - top) < shapes.plane.size / 5 and _has_straight_edge(shapes, row):
            yield shapes.corners[row]


def _search_plane(plane: UInt8Array, with_bars: bool) -> list[np.ndarray]:
    polarities = list(_extract_shapes(plane))
    regions = [region for shapes in polarities for region in _find_regions(shapes, with_bars)]
    regions += [
        region[[1, 0, 3, 2]] for shapes in polarities for region in _find_regions(shapes.transpose(), with_bars)
    ]
    return regions and regions + [panel for shapes in polarities for panel in _find_panels(shapes, np.array(regions))]


def _merge_regions(regions: list[np.ndarray]) -> list[np.ndarray]:
    """Join the regions whose enclosing box covers little more film than they do apart."""
    merged: list[np.ndarray] = []
    for region in sorted(regions, key=compute_areas, reverse=True):
        for index, other in enumerate(merged):
            union = _enclose(np.array([region, other]))
            if compute_areas(union) <= compute_areas(other) + 2 * compute_areas(region):
                merged[index] = union
                break
        else:
            merged.append(region)
    return merged


def _count_strokes_by_row(darkest: UInt8Array, rgb: UInt8Array) -> IntArray:
    """Return each row's number of pixels on short, straight, sharp strokes."""

    def shift(dx: int, dy: int) -> UInt8Array:
        return darkest[3 + dy : len(darkest) - 3 + dy, 3 + dx : darkest.shape[1] - 3 + dx]

    counts = np.zeros(len(darkest), int)
    for dx, dy in ((1, 0), (0, 1)):
        curvature = cv2.absdiff(cv2.addWeighted(shift(dx, dy), 0.5, shift(-dx, -dy), 0.5, 0), shift(0, 0))
        strength = cv2.subtract(curvature, cv2.absdiff(shift(dy, dx), shift(0, 0)))
        strength = cv2.erode(strength, np.ones((1 + 3 * dx, 1 + 3 * dy), np.uint8))
        points = cv2.findNonZero(cv2.threshold(strength, MIN_STROKE_STRENGTH, 1, cv2.THRESH_BINARY)[1])
        if points is not None:
            x, y = points.reshape(-1, 2).T
            red, green, blue = rgb[y + 3, x + 3].astype(int).T
            # Granules are sharp too, and every stain absorbs green.
            is_stained = (green < np.minimum(red, blue) + 25) & (green < np.maximum(red, blue) - 12)
            is_ink = ~is_stained | (strength[y, x] > MIN_STAINED_STROKE_STRENGTH)
            counts += np.bincount(y[is_ink] + 3, minlength=len(counts))
    return counts


def _find_search_rows(stroke_counts: IntArray) -> slice | None:
    """Return the band of rows around all clusters of strokes, or None. This spares most of a film the full search."""
    cluster_counts = np.convolve(stroke_counts, np.ones(STROKE_CLUSTER_PX, int))[STROKE_CLUSTER_PX // 2 :]
    if not len(rows := np.flatnonzero(cluster_counts >= MIN_STROKE_COUNT)):
        return None
    margin = max(MIN_SEARCH_MARGIN_PX, rows[-1] - rows[0] - STROKE_CLUSTER_PX)
    return slice(max(0, rows[0] - margin) // 2 * 2, rows[-1] + margin)  # even, as chroma has half the resolution


def find_captions(image: np.ndarray | Photo) -> tuple[CaptionBox, ...]:
    """Return the boxes of the captions and scale bars in `image`, a photo or (height, width, 3) uint8 RGB."""
    photo = image if isinstance(image, Photo) else Photo(image)
    rgb = photo.get_preview()
    while rgb.shape[0] * rgb.shape[1] > MAX_SEARCH_PIXELS:
        rgb = halve_size(rgb)
    zoom = np.tile([photo.width / rgb.shape[1], photo.height / len(rgb)], 2)
    red, green, blue = cv2.split(rgb)
    darkest = cv2.min(cv2.min(red, green), blue)  # 0 for black and any pure colour, 255 only for white
    if min(darkest.shape) < 16 or not (rows := _find_search_rows(_count_strokes_by_row(darkest, rgb))):
        return ()
    rgb, darkest = rgb[rows], darkest[rows]
    highlights = cv2.max(darkest, _compute_level(darkest[::16, ::16]))  # white text is faint on glass
    chroma = cv2.split(cv2.cvtColor(halve_size(rgb), cv2.COLOR_RGB2YCrCb))[1:]  # JPEG stores it at half resolution
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    regions = [*_search_plane(grey, True), *_search_plane(darkest, True), *_search_plane(highlights, True)]
    regions += [2 * region for plane in chroma for region in _search_plane(plane, False)]  # colour fringes are no bars
    boxes = []
    for corners in _merge_regions(regions):
        margin = 4 + min(*(corners[2:] - corners[:2]), 60) // 6  # for accents and JPEG ringing
        padded = (corners + (0, rows.start) * 2 + np.array([-1, -1, 1, 1]) * margin) * zoom
        left, top, right, bottom = padded.round().clip(0, (photo.width, photo.height) * 2).astype(int).tolist()
        boxes.append((left, top, right - left, bottom - top))
    return tuple(sorted(boxes))


def _find_film_pixels(patch: UInt8Array, is_inside: BoolArray) -> FloatArray:
    """Return float32 weights: 0 on and beside ink, which is any colour much commoner inside the box than around it."""
    colors = (patch >> 4).astype(np.int32) @ np.array([256, 16, 1], np.int32)
    inside, outside = (np.bincount(colors[m], minlength=4096) / max(1, m.sum()) for m in (is_inside, ~is_inside))
    is_ink = (inside > 6 * outside)[colors] & is_inside
    return 1 - cv2.dilate(is_ink.view(np.uint8), _SQUARE_5).astype(np.float32)


def mask_captions(rgb: UInt8Array, boxes: Sequence[CaptionBox]) -> UInt8Array:
    """Return a copy of `rgb` with `boxes` replaced by a coarse estimate of the film behind them; `rgb` if none.

    A flat fill would cut the cells under a caption into fragments, which would be counted.
    """
    rgb = rgb.copy() if boxes else rgb
    for x, y, width, height in boxes:
        margin = max(16, min(width, height))
        left, top = max(0, x - margin), max(0, y - margin)
        patch = rgb[top : y + height + margin, left : x + width + margin]
        is_inside = np.zeros(patch.shape[:2], bool)
        is_inside[y - top : y - top + height, x - left : x - left + width] = True
        weights = _find_film_pixels(patch, is_inside)
        step = max(3, min(width, height) / MASK_SAMPLE_COUNT)
        size = max(2, round(patch.shape[1] / step)), max(2, round(len(patch) / step))
        coverage = cv2.resize(weights, size, interpolation=cv2.INTER_AREA)
        sums = cv2.resize(patch * weights[..., None], size, interpolation=cv2.INTER_AREA)
        coarse = cv2.convertScaleAbs(sums / np.maximum(coverage, 1e-3)[..., None])
        coarse = cv2.inpaint(coarse, (coverage < 0.2).view(np.uint8), 2, cv2.INPAINT_NS)
        patch[is_inside] = cv2.resize(coarse, patch.shape[1::-1], interpolation=cv2.INTER_CUBIC)[is_inside]
    return rgb


def mask_slide(slide: Slide, boxes: Sequence[CaptionBox] | None) -> Slide:
    """Return `slide` with `boxes` masked. Only a photo can have captions."""
    if not boxes or not isinstance(slide, Photo):
        return slide
    return Photo(mask_captions(slide.pixels, boxes), slide.um_per_px, slide.origin, slide.orientation, slide.stretch)
