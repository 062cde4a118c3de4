"""TWO-DCNN: a first module learns on good images, and hands its weights to a second with deformable convolutions."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.training import backbones
from bloodfilm.training.base_method import TypeMethod, compute_type_loss
from bloodfilm.training.crops import TrainingCrop, apply_jitter
from bloodfilm.training.loop import Batch
from bloodfilm.training.recipe import Recipe
from bloodfilm.training.weight_transfer import check_transfer, transfer_weights

SECOND_MODULE = "second module"


@dataclass(frozen=True, kw_only=True)
class TwoDCNNRecipe(Recipe):
    first_backbone: str = ""  # by default, the second module's
    deformable_layers: int  # one after each of that many last blocks
    transfer: bool = True
    degraded: bool = True


def apply_deformable_conv(images: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    """A 3x3 convolution whose nine taps move by `offsets`: (n, 18, h, w), y before x, in pixels."""
    count, channels, height, width = images.shape
    taps = np.indices((3, 3)).reshape(2, 9).T - 1
    unmoved = torch.from_numpy(taps[..., None, None] + np.indices((height, width))).to(images.device)
    positions = offsets.float().unflatten(1, (9, 2)) + unmoved
    positions = (2 * positions + 1) / positions.new_tensor([height, width])[:, None, None] - 1
    grid = torch.stack([positions[:, :, 1], positions[:, :, 0]], -1).flatten(1, 2)
    samples = F.grid_sample(images.float(), grid, align_corners=False)
    return F.conv2d(samples.reshape(count, channels * 9, height, width), weight.flatten(1)[..., None, None])


class DeformableLayer(nn.Module):
    """Offsets, deformable kernel, ReLU and batch norm. It starts as the identity, to keep what was transferred."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(width, 18, 3, padding=1)
        self.kernel = nn.Conv2d(width, width, 3, bias=False)
        self.norm = nn.BatchNorm2d(width)
        for parameter in (*self.offsets.parameters(), self.norm.weight):
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.norm(apply_deformable_conv(images, self.offsets(images), self.kernel.weight).relu())

    def apply_as_hook(self, block: nn.Module, inputs: tuple, maps: Tensor) -> Tensor:
        return self(maps)


def stretch_contrast(pixels: Tensor) -> Tensor:
    """Each image's intensities spread over the full range."""
    levels = pixels.float()
    darkest = levels.amin((1, 2, 3), keepdim=True)
    brightest = levels.amax((1, 2, 3), keepdim=True)
    return backbones.normalize_pixels((levels - darkest) * 255 / (brightest - darkest).clamp(min=1))


def _build_classifier(*widths: int) -> nn.Module:
    return nn.Sequential(backbones.build_mlp(*widths[:-1]), nn.Linear(widths[-2], widths[-1]))


class TwoDCNN(TypeMethod[TwoDCNNRecipe]):
    PRESETS: ClassVar = {
        "cpu": TwoDCNNRecipe(
            backbone="convnext_atto.d2_in1k", size=128, batch=32, rate=6e-4, epochs=60, steps=1200, deformable_layers=2
        ),
        "paper": TwoDCNNRecipe(
            backbone="vgg16.tv_in1k",
            first_backbone="vgg19.tv_in1k",
            size=224,
            batch=80,
            rate=1e-4,
            epochs=200,
            deformable_layers=5,
        ),
    }
    FIRST_STAGE = "first module"

    @classmethod
    def list_ablations(cls, recipe: TwoDCNNRecipe) -> dict[str, TwoDCNNRecipe]:
        return {
            "without deformable layers": replace(recipe, deformable_layers=0),
            "without the first module": replace(recipe, transfer=False),
        }

    def get_stages(self) -> dict[str, float]:
        return {self.FIRST_STAGE: 0.4, SECOND_MODULE: 0.6} if self.recipe.transfer else {SECOND_MODULE: 1.0}

    def build(self) -> None:
        self.first_body = self.create_backbone(self.recipe.first_backbone)
        self.body = self.create_backbone()
        check_transfer(self.first_body.network, self.body.network)
        self.first_head = _build_classifier(self.first_body.width, 512, 256, len(self.first_types))
        self.head = _build_classifier(self.body.width, 1024, 512, 256, self.widths[0])
        blocks = self.body.blocks if self.body.is_convolutional else []
        self.deformable = nn.ModuleList()
        for block in blocks[max(0, len(blocks) - self.recipe.deformable_layers) :]:
            layer = DeformableLayer(block["num_chs"])
            self.body.network.get_submodule(block["module"]).register_forward_hook(layer.apply_as_hook)
            self.deformable.append(layer)
        if not blocks:
            self.notes.append("The second module has no deformable layers: they need a convolutional backbone.")
        if self.recipe.transfer and not self.first_crops:
            self.notes.append("With no --first-stage, the first module learns LABELS as they are.")

    def start_stage(self, stage: str) -> None:
        super().start_stage(stage)
        if stage == SECOND_MODULE and self.recipe.transfer:
            transfer_weights(self.first_body.network, self.body.network)
            transfer_weights(self.first_body.norm, self.body.norm)

    def augment(self, crop: TrainingCrop, rng: np.random.Generator) -> UInt8Array:
        return apply_jitter(crop.pixels, rng) if self.in_first_stage else super().augment(crop, rng)

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        return torch.optim.RAdam(self.parameters(), rate, (0.9, 0.99), foreach=True)

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        if self.in_first_stage:
            return compute_type_loss(self.first_head(self.first_body(stretch_contrast(batch["pixels"]))), batch)
        return super().forward(batch, progress)

    def predict(self, pixels: Tensor) -> dict[str, Tensor]:
        embedding = self.body(stretch_contrast(pixels))
        return {"logits": self.head(embedding), "embedding": embedding}
