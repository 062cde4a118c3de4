"""Export of the trained detector and classifier as a model."""

import copy
from typing import Any

import numpy as np
from torch import Tensor, nn

from bloodfilm.detection import maps
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.model import Model
from bloodfilm.training import fading, graphs
from bloodfilm.training.bundled import augment, describer
from bloodfilm.training.bundled.finder import DetectorNet, ExportedDetector
from bloodfilm.training.bundled.mosaics import MosaicSampler

CALIBRATION_MOSAICS = 200


def export_detector(net: DetectorNet, mosaics: MosaicSampler) -> bytes:
    rng = np.random.default_rng(0)
    images = (
        mosaics.sample_mosaic(maps.UM_PER_PX * np.exp(rng.normal(0, 0.3)), rng).pixels
        for _ in range(CALIBRATION_MOSAICS)
    )
    return graphs.quantize_convolutions(graphs.to_onnx(ExportedDetector(net), 128, ["maps"], any_size=True), images)


class _LinearDownsample(nn.Module):
    """A 2x2 convolution of stride 2 as a linear layer, for one image. Its name has it quantised with the blocks'."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.mlp = nn.Linear(4 * conv.in_channels, conv.out_channels)
        self.mlp.load_state_dict({"weight": conv.weight.permute(0, 2, 3, 1).flatten(1), "bias": conv.bias})

    def forward(self, x: Tensor) -> Tensor:
        width = int(x.shape[1])
        side = int(x.shape[2]) // 2
        squares = x.permute(0, 2, 3, 1).reshape(side, 2, side, 2 * width).transpose(1, 2)
        return self.mlp(squares.reshape(1, side, side, 4 * width)).permute(0, 3, 1, 2)


def _fold_layers(net: describer.WhiteCellClassifier) -> describer.WhiteCellClassifier:
    """Return an equivalent, faster copy: layer scales are folded into weights, and downsampling is linear."""
    net = copy.deepcopy(net).requires_grad_(False)
    for stage in net.stages[1:]:
        stage.downsample[1] = _LinearDownsample(stage.downsample[1])
    blocks: list[Any] = [block for block in net.modules() if hasattr(block, "gamma")]
    for block in blocks:
        block.mlp.fc2.weight.mul_(block.gamma[:, None])
        block.mlp.fc2.bias.mul_(block.gamma)
        block.gamma = None
    return net


def build_model(name: str, net: describer.WhiteCellClassifier, other_graphs: dict[str, bytes], training: dict) -> Model:
    fp32 = graphs.to_onnx(_fold_layers(net), augment.SIZE, ["logits", "masks", "embedding"], defaults=fading.DEFAULTS)
    graph = graphs.quantize_linear_layers(fp32, within="mlp")
    heads = {head: list(values) for head, values in describer.HEADS.items()}
    card = ModelCard(name, "bundled", augment.SIZE, augment.UM_PER_PX, heads, training=training)
    return Model(card, {"describer.onnx": graph, **other_graphs})
