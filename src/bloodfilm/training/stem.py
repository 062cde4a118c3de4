"""A first convolution in the form that ONNX Runtime runs fastest."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_GROUP = 4  # pixels of a row that are taken as the channels of one


class GroupedStem(nn.Module):
    """A 4x4 convolution of stride 2, with its norm and ReLU, rearranged without changing its output.

    The quick 8-bit kernels need a multiple of four input channels. So four pixels of a row are taken as one, and each
    step gives two pixels of the result. The width must be a multiple of four.
    """

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        conv, norm, _ = layers.children()
        assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        fused = nn.utils.fuse_conv_bn_eval(copy.deepcopy(conv).eval(), copy.deepcopy(norm).eval())
        assert fused.bias is not None
        shifted = torch.cat([F.pad(fused.weight, (0, 4)), F.pad(fused.weight, (2, 2))])
        weight = shifted.unflatten(3, (2, _GROUP)).permute(0, 4, 1, 2, 3).flatten(1, 2)
        self.inputs = conv.in_channels
        self.outputs = conv.out_channels
        self.conv = nn.Conv2d(_GROUP * self.inputs, 2 * self.outputs, (4, 2), stride=(2, 1), padding=(1, 0))
        self.conv.load_state_dict({"weight": weight, "bias": fused.bias.repeat(2)})

    def forward(self, rows: Tensor) -> Tensor:
        """(n, height, width × channels) to (n, outputs, height / 2, width / 2)."""
        padded = F.pad(rows, (self.inputs, (_GROUP - 1) * self.inputs))
        pairs = self.conv(padded.unflatten(2, (-1, _GROUP * self.inputs)).permute(0, 3, 1, 2)).relu()
        return pairs.permute(0, 2, 3, 1).flatten(2).unflatten(2, (-1, self.outputs)).permute(0, 3, 1, 2)
