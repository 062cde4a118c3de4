"""The caption network's search for faint, small, blurred or slanted text, which `captions` misses.

It also erases some film, so only research exports use it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from math import ceil, log

import cv2
import numpy as np

from bloodfilm.detection.captions import CaptionBox
from bloodfilm.domain.arrays import FloatArray, IntArray, UInt8Array
from bloodfilm.inference.caption_model import CaptionModel, CaptionThresholds, load_caption_model
from bloodfilm.io.images.slide import resize

MIN_LEVEL_SIDE_PX = 48  # of a pyramid level; a smaller one has no room for a name in a large font
FRAME_PX = 2  # many cameras leave a dark frame, which resembles a scale bar
MIN_BOX_FILL = 0.6  # a slanted line fills less of its box, and gets several
LINE_EXTENSION_BLOCKS = 3  # at each end, or else its thickness; the first and last glyphs have the lowest logits
CONTEXT_PX = 16  # around a doubtful region, in each view of it
# A camera puts every patient's caption at one position. Stain deposit and granules recur far less.
MIN_RECURRENCE_SHARE = 0.4
MIN_RECURRENCE_COUNT = 2
RECURRENCE_BLOCK_PX = 4
# (zoom, angle) of each view. The network is most sensitive to level or upright text, and to small text enlarged.
_VIEW_GROUPS = (((1, 90), (1.5, 180), (1.5, 270), (1, 180)), ((1, 45), (1.5, 135), (1.5, 225), (1, 315)))
_SQUARE_3 = np.ones((3, 3), np.uint8)


def _enclose_blocks(blocks: IntArray) -> Iterator[CaptionBox]:
    """Yield boxes that cover the (n, 2) `blocks` and little else, in units of blocks."""
    x, y, width, height = cv2.boundingRect(blocks)
    if len(blocks) >= MIN_BOX_FILL * width * height or max(width, height) < 5:
        yield x, y, width, height
        return
    is_first_half = blocks[:, 0] < x + width // 2 if width >= height else blocks[:, 1] < y + height // 2
    yield from _enclose_blocks(blocks[is_first_half])
    yield from _enclose_blocks(blocks[~is_first_half])


def _extend_line(blocks: UInt8Array) -> None:
    """Extend the mask `blocks` along its major axis, in place, if it is elongated."""
    centre, (width, height), angle = cv2.minAreaRect(cv2.findNonZero(blocks))
    if max(width, height) > 2 * min(width, height):
        extension = 2 * max(LINE_EXTENSION_BLOCKS, min(width, height))
        size = (width + extension, height / 2) if width > height else (width / 2, height + extension)
        cv2.fillConvexPoly(blocks, cv2.boxPoints((centre, size, angle)).round().astype(np.int32), 1)


def _decode_captions(logits: FloatArray, thresholds: CaptionThresholds) -> Iterator[CaptionBox]:
    """Yield the boxes of the captions in (rows, columns) `logits`, in units of blocks."""
    is_seed = logits > thresholds.seed_logit
    if np.count_nonzero(is_seed) < thresholds.min_seed_count:
        return
    is_caption = (logits > thresholds.min_logit).view(np.uint8)
    labels = cv2.connectedComponents(cv2.dilate(is_caption, _SQUARE_3))[1]
    is_caption = cv2.morphologyEx(is_caption, cv2.MORPH_CLOSE, _SQUARE_3)  # a glyph on a nucleus may be missed
    for label in np.flatnonzero(np.bincount(labels[is_seed]) >= thresholds.min_seed_count):
        blocks = is_caption & (labels == label)
        _extend_line(blocks)
        yield from _enclose_blocks(cv2.findNonZero(blocks).reshape(-1, 2))


def _adapt_to_area(model: CaptionModel, thresholds: CaptionThresholds, area_px: int) -> CaptionThresholds:
    offset = model.card.seed_logit_slope * log(max(1, area_px / model.card.reference_area_px))
    return replace(thresholds, seed_logit=min(thresholds.seed_logit + offset, thresholds.max_seed_logit))


def _predict_view(model: CaptionModel, rgb: UInt8Array, box: CaptionBox, zoom: float, angle: float) -> FloatArray:
    """Return the logits of the blocks in `box`, from a view that is enlarged and rotated by `angle` degrees."""
    stride = model.card.stride_px
    x, y, width, height = box
    transform = cv2.getRotationMatrix2D((0, 0), angle, zoom)
    corners = np.array(list(product((x, x + width), (y, y + height)))) * stride @ transform[:, :2].T
    transform[:, 2] = (CONTEXT_PX - corners.min(axis=0)).round()
    size = (np.ptp(corners, axis=0) + 2 * CONTEXT_PX).astype(int).tolist()
    view = cv2.warpAffine(rgb, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    transform[:, 2] = transform @ (x + 0.5, y + 0.5, 1 / stride) - 0.5  # between the centres of blocks
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(model.predict_logits(view), transform, (width, height), flags=flags).astype(np.float32)


def _average_views(
    model: CaptionModel, rgb: UInt8Array, box: CaptionBox, views: Sequence[tuple[float, float]], min_logit: float
) -> FloatArray:
    """Return the mean logits of `views`, in which chance patterns fade. Stop once none exceeds `min_logit`."""
    view_logits = []
    for zoom, angle in views:
        view_logits.append(_predict_view(model, rgb, box, zoom, angle))
        if np.mean(view_logits, axis=0).max() < min_logit:
            break
    return np.mean(view_logits, axis=0)


def _predict_verified_logits(model: CaptionModel, rgb: UInt8Array, thresholds: CaptionThresholds) -> FloatArray:
    """Return the logits of `rgb`. Around each doubtful peak they are the mean of several views."""
    logits = model.predict_logits(rgb)
    recheck_logit = thresholds.seed_logit - model.card.recheck_margin
    is_peak = logits > recheck_logit
    if np.count_nonzero(is_peak) < thresholds.min_seed_count:
        return logits
    _, labels, regions, _ = cv2.connectedComponentsWithStats(cv2.dilate(is_peak.view(np.uint8), _SQUARE_3))
    for label in np.flatnonzero(np.bincount(labels[is_peak]) >= thresholds.min_seed_count):
        x, y, width, height, _ = regions[label].tolist()
        region = np.s_[y : y + height, x : x + width]
        if logits[region].max() > model.card.certain_logit:
            continue
        box = (x, y, width, height)
        min_logit = recheck_logit - model.card.recheck_margin
        logits[region] = np.maximum(*(_average_views(model, rgb, box, views, min_logit) for views in _VIEW_GROUPS))
    return logits


def _search_pyramid(rgb: UInt8Array, thresholds: CaptionThresholds) -> tuple[CaptionBox, ...]:
    """Search `rgb` with `thresholds`, and then its reductions for larger text."""
    model = load_caption_model()
    size = rgb.shape[1::-1]
    boxes: list[CaptionBox] = []
    interior = rgb[FRAME_PX:-FRAME_PX, FRAME_PX:-FRAME_PX]
    level = cv2.copyMakeBorder(interior, *[FRAME_PX] * 4, cv2.BORDER_REPLICATE) if interior.size else rgb
    while True:
        zoom = np.tile(np.divide(size, level.shape[1::-1]), 2) * model.card.stride_px
        thresholds = _adapt_to_area(model, thresholds, size[0] * size[1])
        for x, y, width, height in _decode_captions(_predict_verified_logits(model, level, thresholds), thresholds):
            corners = (np.array([x, y, x + width, y + height]) * zoom).round().clip(0, size * 2)
            left, top, right, bottom = corners.astype(int).tolist()
            if left < right and top < bottom:
                boxes.append((left, top, right - left, bottom - top))
        level_size = [side // model.card.pyramid_factor for side in level.shape[1::-1]]
        if min(level_size) < MIN_LEVEL_SIDE_PX:
            return tuple(sorted(boxes))
        level = resize(level, *level_size)
        thresholds = model.card.reduced


def find_faint_captions(rgb: UInt8Array) -> tuple[CaptionBox, ...]:
    """Return the boxes of the captions in one (height, width, 3) image."""
    return _search_pyramid(rgb, load_caption_model().card.single)


class PhotoMean:
    """The running mean of one camera's photos, in which the cells fade and a caption at a fixed position does not."""

    total: FloatArray  # at the size of the first photo
    count = 0

    def add(self, rgb: UInt8Array) -> None:
        if self.count:
            self.total += resize(rgb, *self.total.shape[1::-1])
        else:
            self.total = rgb.astype(np.float32)
        self.count += 1

    def find_captions(self) -> tuple[CaptionBox, ...]:
        return _search_pyramid(cv2.convertScaleAbs(self.total, alpha=1 / self.count), load_caption_model().card.mean)


def find_recurring_boxes(boxes_by_photo: Sequence[Sequence[CaptionBox]], size: tuple[int, int]) -> list[CaptionBox]:
    """Return boxes over each position where many photos of one `size` have a caption, to the extent of the longest."""
    min_count = max(MIN_RECURRENCE_COUNT, MIN_RECURRENCE_SHARE * len(boxes_by_photo))
    if sum(map(bool, boxes_by_photo)) < min_count:
        return []
    step = RECURRENCE_BLOCK_PX
    regions_by_photo = [
        [
            np.s_[y // step : ceil((y + height) / step), x // step : ceil((x + width) / step)]
            for x, y, width, height in boxes
        ]
        for boxes in boxes_by_photo
    ]
    shape = ceil(size[1] / step), ceil(size[0] / step)
    counts = np.zeros(shape, np.int32)
    for regions in filter(None, regions_by_photo):
        counts += _rasterize_regions(regions, shape)
    recurring = [region for region in chain(*regions_by_photo) if counts[region].max(initial=0) >= min_count]
    label_count, labels = cv2.connectedComponents(_rasterize_regions(recurring, shape))
    return [
        (x * step, y * step, width * step, height * step)
        for label in range(1, label_count)
        for x, y, width, height in _enclose_blocks(cv2.findNonZero((labels == label).view(np.uint8)).reshape(-1, 2))
    ]


def _rasterize_regions(regions: Sequence[tuple[slice, slice]], shape: tuple[int, int]) -> UInt8Array:
    mask = np.zeros(shape, np.uint8)
    for region in regions:
        mask[region] = 1
    return mask


def erase_captions(rgb: UInt8Array, boxes: Sequence[CaptionBox]) -> UInt8Array:
    """Return a copy of `rgb` with `boxes` filled with its median colour, which retains no stroke; `rgb` if none."""
    if not boxes:
        return rgb
    erased = rgb.copy()
    color = np.median(rgb[::16, ::16], axis=(0, 1))
    for x, y, width, height in boxes:
        erased[y : y + height, x : x + width] = color
    return erased
