"""Backbones from timm, by name."""

import math
from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.training.fading import apply_fade

_IMAGENET_MEAN = (123.7, 116.3, 103.5)
_IMAGENET_STD = (58.4, 57.1, 57.4)


def normalize_pixels(pixels: Tensor) -> Tensor:
    """(n, h, w, 3 or more) levels of 255 to (n, 3, h, w) on ImageNet's scale."""
    rgb = pixels[..., :3].float()
    return ((rgb - rgb.new_tensor(_IMAGENET_MEAN)) / rgb.new_tensor(_IMAGENET_STD)).permute(0, 3, 1, 2)


def create_timm_model(name: str, size: int, pretrained: bool, **options: Any) -> Any:
    if not timm.is_model(name):
        raise BloodfilmError(f"timm has no backbone {name!r}; timm.list_models() lists them")
    try:
        if timm.models.get_pretrained_cfg(name).fixed_input_size:
            options["img_size"] = size
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # the hub's client raises many kinds
        hint = " Without a network, pass --set pretrained=false." if pretrained else ""
        raise BloodfilmError(f"the backbone {name!r} cannot be loaded at {size} px: {error}.{hint}") from error


class Backbone(nn.Module):
    """Any convolutional network or transformer, as the mean of its last feature map: (n, width)."""

    def __init__(self, name: str, size: int, pretrained: bool) -> None:
        super().__init__()
        self.network: Any = create_timm_model(name, size, pretrained, num_classes=0)
        self.width: int = self.network.num_features
        self.is_convolutional = not self.network.pretrained_cfg.get("fixed_input_size")
        self.norm = nn.LayerNorm(self.width)
        # Unused, and VGG's are most of its weights.
        self.network.head = nn.Identity()
        self.network.pre_logits = nn.Identity()

    @property
    def _prefix_tokens(self) -> int:
        return getattr(self.network, "num_prefix_tokens", 0)

    @property
    def _has_channels_last(self) -> bool:
        return getattr(self.network, "output_fmt", "NCHW") == "NHWC"

    def _to_grid(self, features: Tensor) -> Tensor:
        """A layer's output as (n, h, w, channels), whichever layout the network uses."""
        if features.ndim == 3:
            patches = features[:, self._prefix_tokens :]
            return patches.unflatten(1, (math.isqrt(patches.shape[1]), -1))
        return features if self._has_channels_last else features.permute(0, 2, 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        grid = self._to_grid(self.network.forward_features(images))
        return self.norm(grid).permute(0, 3, 1, 2).mean((2, 3))

    @property
    def blocks(self) -> list[dict[str, Any]]:
        """timm's `module`, `num_chs` and `reduction` at the end of each block. VGG's last pooling is no block."""
        ends = getattr(self.network, "feature_info", [])
        return [end for end in ends if not isinstance(self.network.get_submodule(end["module"]), nn.MaxPool2d)]

    def register_fade_hook(self, fade: Tensor) -> RemovableHandle:
        """Apply `fade` before the last downsampling, or a third of the way up a ViT, until the handle is removed."""

        def run_hook(layer: nn.Module, inputs: tuple, features: Tensor) -> Tensor:
            maps = apply_fade(self._to_grid(features).permute(0, 3, 1, 2), fade)
            if features.ndim == 3:
                return torch.cat([features[:, : self._prefix_tokens], maps.flatten(2).transpose(1, 2)], 1)
            return maps.permute(0, 2, 3, 1) if self._has_channels_last else maps

        blocks = self.blocks
        finer = [block for block in blocks if block["reduction"] < blocks[-1]["reduction"]]
        middle = finer[-1] if finer else blocks[len(blocks) // 3]
        return self.network.get_submodule(middle["module"]).register_forward_hook(run_hook)


def build_mlp(*widths: int, dropout: float = 0.0) -> nn.Sequential:
    """Linear layers through `widths`, each followed by ReLU and dropout."""
    pairs = pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout))))
