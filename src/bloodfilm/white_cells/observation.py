"""Observing one white cell: its crop, the classifier's output, its outline and its measurements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.domain.cells import Reason
from bloodfilm.domain.observation import CellCrop, Detection
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.model import Model
from bloodfilm.io.images.photo import to_jpeg
from bloodfilm.io.images.slide import Slide, compute_square_window, extract_crop
from bloodfilm.white_cells import morphology
from bloodfilm.white_cells.morphology import add_hull_channel, compute_neck_ratios, count_lobes
from bloodfilm.white_cells.probabilities import compute_head, compute_heads

GraphOutputs = dict[str, np.ndarray]  # of the graph, by name


@dataclass(frozen=True)
class ModelOutput:
    card: ModelCard
    outputs: GraphOutputs  # logits and embedding are means over `views`
    views: list[GraphOutputs]
    logits: FloatArray  # of all the card's heads, before calibration

    @cached_property
    def probabilities(self) -> dict[str, dict[str, float]]:
        """Calibrated, by head and value. The types add up to 1 without `other`."""
        heads = compute_heads(self.card, self.logits[None])
        return {
            name: dict(zip(head.names, head.probabilities[0].tolist(), strict=True)) for name, head in heads.items()
        }

    @property
    def unfamiliarity(self) -> float:
        """The probability that the cell is of none of the model's types."""
        return (
            float(compute_head(self.card, TYPE_HEAD, self.logits[None]).other[0])
            if TYPE_HEAD in self.card.heads
            else 0.0
        )


def get_top_label(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def _have_same_type(model: Model, views: list[GraphOutputs]) -> bool:
    logits = np.array([model.compute_logits(view) for view in views])
    return len(set(compute_head(model.card, TYPE_HEAD, logits).top_labels)) == 1


def _apply_tta(model: Model, pixels: UInt8Array, first: GraphOutputs, thorough: bool) -> ModelOutput:
    views = [first, model.classifier(cv2.flip(pixels, -1))]
    if thorough or not _have_same_type(model, views):
        transposed = cv2.transpose(pixels)
        views += map(model.classifier, (transposed, cv2.flip(transposed, -1)))
    outputs = first | {name: np.mean([view[name] for view in views], axis=0) for name in ("logits", "embedding")}
    return ModelOutput(model.card, outputs, views, model.compute_logits(outputs))


def classify_crops(model: Model, crops: Sequence[np.ndarray], thorough: bool = False) -> list[ModelOutput]:
    """Classify each crop: in two orientations if its type is uncertain, and four if those differ or if `thorough`."""
    card = model.card
    crops = [add_hull_channel(pixels) for pixels in crops] if card.takes_hull else crops
    results = [
        ModelOutput(card, view, [view], model.compute_logits(view))
        for view in [model.classifier(pixels) for pixels in crops]
    ]
    needs_tta = np.full(len(crops), thorough)
    if results and TYPE_HEAD in card.heads:
        logits = np.array([first.logits for first in results])
        needs_tta |= compute_head(card, TYPE_HEAD, logits).confidence < card.calibration.second_look
    for row in np.flatnonzero(needs_tta).tolist():
        results[row] = _apply_tta(model, crops[row], results[row].outputs, thorough)
    return results


Box = tuple[float, float, float, float]
MAX_WINDOW_SCALE = 1.3
NEIGHBOUR_UM = 2.0  # an outline this far outside the detector's box includes a neighbour
CUT_CHORD = 0.8  # a cell is cut when the image's edge runs along this share of its width
BATCH_SIZE = 16


@dataclass(frozen=True)
class CellRegion:
    """The location of a cell on a slide."""

    slide: Slide
    box: Box
    um_per_px: float
    measured: bool  # values in µm are given only where the scale was measured
    fault: Reason = Reason.NONE


@dataclass(frozen=True)
class CellAnalysis:
    detection: Detection  # unclassified
    output: ModelOutput
    pixels: UInt8Array  # the classifier's input


def compute_crop_window(box: Box, um_per_px: float, window_um: float) -> tuple[int, int, int]:
    """Return the classifier's square crop window: `window_um` wide, or slightly more for a larger `box`."""
    left, top, right, bottom = box
    side = window_um / um_per_px
    side = min(MAX_WINDOW_SCALE * side, max(side, 1.04 * (right - left), 1.04 * (bottom - top)))
    return compute_square_window((left + right) / 2, (top + bottom) / 2, side)


def measure_sharpness(pixels: UInt8Array, um_per_px: float) -> float:
    """Return the ratio of detail at about 0.5 µm to detail at 2 µm in a crop's centre. Contrast-invariant."""
    margin = len(pixels) // 6
    green = pixels[margin:-margin, margin:-margin, 1]
    side = max(8, round(len(green) * um_per_px / 0.34))
    green = cv2.resize(green, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)
    blurred = cv2.GaussianBlur(green, (5, 5), 1.0)
    return cv2.norm(green, blurred, cv2.NORM_L1) / (cv2.norm(blurred, cv2.blur(blurred, (9, 9)), cv2.NORM_L1) + 1)


def _is_cut(mask: UInt8Array, window: tuple[int, int, int], slide: Slide) -> bool:
    left, top, side = window
    zoom = len(mask) / side
    edges = [(-left, 0, 2), (slide.width - left, 0, -3), (-top, 1, 2), (slide.height - top, 1, -3)]
    for edge, axis, inwards in edges:
        if 0 <= (line := round(edge * zoom) + inwards) < len(mask) and 0 < edge < side:
            chords = np.count_nonzero(mask, axis=axis)
            if chords[line] >= CUT_CHORD * chords.max():
                return True
    return False


def _round_box(box: Box, slide: Slide) -> tuple[int, int, int, int]:
    """x, y, width and height, inside the slide."""
    x = min(max(0, round(box[0])), slide.width - 1)
    y = min(max(0, round(box[1])), slide.height - 1)
    right = min(slide.width, round(box[2]))
    bottom = min(slide.height, round(box[3]))
    return x, y, max(1, right - x), max(1, bottom - y)


def _build_detection(
    card: ModelCard,
    region: CellRegion,
    window: tuple[int, int, int],
    pixels: UInt8Array,
    output: ModelOutput,
    neck: float,
) -> Detection:
    left, top, side = window
    zoom = side / card.crop_px
    fault = region.fault
    measurements: dict[str, float] = {}
    packed = None
    masks = output.outputs.get("masks") if fault is not Reason.NO_CELL else None
    bounds = [
        (edge - start + outwards * NEIGHBOUR_UM / region.um_per_px) / zoom
        for edge, start, outwards in zip(region.box, (left, top) * 2, (-1, -1, 1, 1), strict=True)
    ]
    if masks is not None and (traced := morphology.trace_cell(masks, card.crop_px, bounds)):
        packed = geometry.pack_outline((left, top, zoom), traced.cell, traced.nucleus)
        if _is_cut(traced.cell_mask, window, region.slide):
            fault = Reason.CUT
        else:
            measurements = morphology.measure(traced, region.um_per_px * zoom if region.measured else None)
            if traced.nucleus:
                measurements["lobes"] = count_lobes(pixels, traced.cell_mask, traced.nucleus_mask, neck)
    detail = measure_sharpness(pixels, region.um_per_px * zoom)
    return Detection(
        box=_round_box(region.box, region.slide),
        fault=fault or (Reason.BLURRED if detail < card.calibration.white_cells.min_sharpness else Reason.NONE),
        sharpness=detail,
        measurements=measurements,
        logits=output.logits,
        embedding=output.outputs["embedding"].astype(np.float16),
        crop=CellCrop(to_jpeg(pixels), window, packed),
    )


def analyze_cells(model: Model, regions: Sequence[CellRegion], thorough: bool = False) -> Iterator[CellAnalysis]:
    """Analyse `regions` in batches, so that the weights stay in the processor's cache between crops."""
    card = model.card
    for start in range(0, len(regions), BATCH_SIZE):
        batch = regions[start : start + BATCH_SIZE]
        windows = [compute_crop_window(region.box, region.um_per_px, card.window_um) for region in batch]
        crops = [
            extract_crop(region.slide, *window, card.crop_px) for region, window in zip(batch, windows, strict=True)
        ]
        outputs = classify_crops(model, crops, thorough)
        necks = compute_neck_ratios(card, np.array([output.logits for output in outputs])).tolist()
        yield from [
            CellAnalysis(_build_detection(card, region, window, pixels, output, neck), output, pixels)
            for region, window, pixels, output, neck in zip(batch, windows, crops, outputs, necks, strict=True)
        ]


def analyze_cell(model: Model, region: CellRegion, thorough: bool = False) -> CellAnalysis:
    return next(analyze_cells(model, [region], thorough))
