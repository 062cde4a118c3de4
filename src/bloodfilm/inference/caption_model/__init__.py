"""The network that finds burnt-in captions. It is part of no model directory, so that every model has the latest."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import msgspec
import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.inference.runtime import OnnxGraph

DIRECTORY = Path(__file__).parent
FEATURE_COUNT = 10
_CARD_NAME = "card.json"
_GRAPH_NAME = "captions.onnx"
_STRIP_HEIGHT_PX = 1024  # bounds the memory that a large photo needs
_STRIP_MARGIN_PX = 112  # exceeds the network's receptive radius
_COMPANDING_TABLE = (128 + 26 * np.arcsinh(np.arange(-128, 128) / 2)).round().astype(np.uint8)


def _extract_strokes(planes: UInt8Array) -> UInt8Array:
    """Return the median filter's residual, which omits the edges of cells, companded to amplify faint strokes."""
    return cv2.LUT(cv2.addWeighted(planes, 1, cv2.medianBlur(planes, 5), -1, 128), _COMPANDING_TABLE)


def compute_features(rgb: UInt8Array) -> UInt8Array:
    """Return the network's (height / 2, width / 2, FEATURE_COUNT) input for `rgb`, whose sides must be even."""
    strokes = _extract_strokes(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))
    # JPEG stores chroma at half resolution.
    colors = cv2.cvtColor(cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2YCrCb)
    row_pairs = strokes.reshape(len(colors), 2, -1, 2)
    return cv2.merge([row_pairs[:, 0], row_pairs[:, 1], _extract_strokes(colors), colors])


@dataclass(frozen=True)
class CaptionThresholds:
    min_logit: float  # of a block in a caption
    seed_logit: float
    min_seed_count: int  # blocks above `seed_logit` in a caption
    # A larger image has more false peaks, so `seed_logit` rises with the logarithm of its area, up to this.
    max_seed_logit: float


@dataclass(frozen=True)
class CaptionCard:
    stride_px: int  # the side of the block that each logit describes
    input_multiple_px: int
    pyramid_factor: int  # the network covers font sizes over more than this ratio
    reference_area_px: int  # up to which an image's `seed_logit` is unchanged
    seed_logit_slope: float  # per unit of the logarithm of the area
    recheck_margin: float  # a peak less than this below the seed logit is doubtful,
    certain_logit: float  # unless it exceeds this
    single: CaptionThresholds  # for one photo
    mean: CaptionThresholds  # for the mean of a specimen's photos
    reduced: CaptionThresholds  # for reduced pyramid levels, where red cells resemble letters and a false box is large


@dataclass(frozen=True)
class CaptionModel:
    card: CaptionCard
    graph: OnnxGraph

    def predict_logits(self, rgb: UInt8Array) -> FloatArray:
        """Return (rows, columns) logits for (height, width, 3) `rgb`. The last blocks may lie outside it."""
        bottom, right = (-side % self.card.input_multiple_px for side in rgb.shape[:2])
        padded = cv2.copyMakeBorder(rgb, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
        strips = []
        for top in range(0, len(padded), _STRIP_HEIGHT_PX):
            start = max(0, top - _STRIP_MARGIN_PX)
            logits = self.graph(compute_features(padded[start : top + _STRIP_HEIGHT_PX + _STRIP_MARGIN_PX]))["logits"]
            strips.append(logits[(top - start) // self.card.stride_px :][: _STRIP_HEIGHT_PX // self.card.stride_px])
        return np.concatenate(strips)


@cache
def compute_model_digest() -> str:
    """Hash the card and the graph, without loading them."""
    return hashlib.sha256(b"".join((DIRECTORY / name).read_bytes() for name in (_CARD_NAME, _GRAPH_NAME))).hexdigest()


@cache
def load_caption_model() -> CaptionModel:
    card = msgspec.json.decode((DIRECTORY / _CARD_NAME).read_bytes(), type=CaptionCard)
    return CaptionModel(card, OnnxGraph((DIRECTORY / _GRAPH_NAME).read_bytes()))
