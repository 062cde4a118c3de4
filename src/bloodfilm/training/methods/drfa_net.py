"""After DRFA-Net: two refinement chains find the cell, and the type is read from where it is."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.training import backbones
from bloodfilm.training.base_method import TypeMethod, compute_type_loss
from bloodfilm.training.crops import TrainingCrop, apply_jitter
from bloodfilm.training.loop import Batch, get_warmup_factor
from bloodfilm.training.recipe import Recipe

_LEVELS = 5
_NORM_GROUPS = 8


@dataclass(frozen=True, kw_only=True)
class DRFARecipe(Recipe):
    width: int  # of the chains
    stride: int  # of the score map, in pixels
    sgd: bool = False
    attention: bool = True
    shallow_to_deep: bool = True
    deep_to_shallow: bool = True


def _build_conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    return nn.Sequential(convolution, nn.GroupNorm(_NORM_GROUPS, outputs), nn.ReLU())


class RefinementChain(nn.Module):
    """A1 = conv(F1), then Ai = A(i-1) + f([A(i-1); Fi])."""

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.start = _build_conv_block(width, width)
        self.steps = nn.ModuleList(_build_conv_block(2 * width, width) for _ in range(levels - 1))

    def forward(self, levels: list[Tensor]) -> Tensor:
        refined = self.start(levels[0])
        for step, level in zip(self.steps, levels[1:], strict=True):
            refined = refined + step(torch.cat([refined, level], 1))
        return refined


class DRFANet(TypeMethod[DRFARecipe]):
    PRESETS: ClassVar = {
        "cpu": DRFARecipe(
            backbone="convnext_atto.d2_in1k", size=128, batch=32, rate=5e-4, epochs=60, steps=1300, width=32, stride=8
        ),
        "paper": DRFARecipe(
            backbone="resnext101_32x8d.tv_in1k",
            size=320,
            batch=4,
            rate=5e-3,
            epochs=300,
            steps=20_000,
            width=256,
            stride=4,
            sgd=True,
        ),
    }
    FIRST_STAGE = "detector"
    NEEDS_OUTLINES = True

    @classmethod
    def list_ablations(cls, recipe: DRFARecipe) -> dict[str, DRFARecipe]:
        return {
            "without the score map": replace(recipe, attention=False),
            "without shallow to deep": replace(recipe, shallow_to_deep=False),
            "without deep to shallow": replace(recipe, deep_to_shallow=False),
        }

    def get_stages(self) -> dict[str, float]:
        return {self.FIRST_STAGE: 0.25, "fine-tuning": 0.75}

    def build(self) -> None:
        recipe = self.recipe
        width = recipe.width
        self.directions = [1] * recipe.shallow_to_deep + [-1] * recipe.deep_to_shallow
        if not self.directions or width % _NORM_GROUPS or not width or not recipe.stride:
            raise BloodfilmError("drfa-net needs at least one chain, a stride, and a width that is a multiple of 8")
        self.body: Any = backbones.create_timm_model(
            recipe.backbone, recipe.size, recipe.pretrained, features_only=True
        )
        self.level_widths = self.body.feature_info.channels()[-_LEVELS:]
        self.laterals = nn.ModuleList(_build_conv_block(channels, width, 1) for channels in self.level_widths)
        self.chains = nn.ModuleList(RefinementChain(width, len(self.laterals)) for _ in self.directions)
        self.score = nn.Conv2d(width * len(self.chains), 1, 3, padding=1)
        stacked_maps = len(self.laterals) + (0 if recipe.attention else len(self.chains))
        self.aggregate = _build_conv_block(width * stacked_maps, 4 * width, stride=2)
        self.head = nn.Linear(4 * width, self.widths[0])
        self.first_head = nn.Linear(4 * width, len(self.first_types))
        if derived := sum(crop.example.mask is None for crop in [*self.main_crops, *(self.first_crops or ())]):
            self.notes.append(f"{derived} cells have no mask; theirs are model-labelled by the bundled model.")
        if not self.first_crops:
            self.notes.append("With no --first-stage, the detector is trained on LABELS too.")

    def start_stage(self, stage: str) -> None:
        super().start_stage(stage)
        for detector_part in (self.chains, self.score):
            detector_part.requires_grad_(self.in_first_stage or not self.recipe.attention)

    def augment(self, crop: TrainingCrop, rng: np.random.Generator) -> np.ndarray:
        """RGB and, as a fourth channel, the cell's mask."""
        cell_mask = np.minimum(np.asarray(crop.mask), 1) * np.uint8(255)
        return apply_jitter(np.dstack([crop.sample_copy(rng), cell_mask]), rng, zoom=0.15)

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        return self.create_sgd(rate, 5e-4) if self.recipe.sgd else super().create_optimiser(rate)

    def get_rate_factor(self, progress: float) -> float:
        """The "poly" schedule."""
        return get_warmup_factor(progress) * (1 - progress) ** 0.9

    def _extract_levels(self, pixels: Tensor) -> list[Tensor]:
        """The backbone's maps, brought to one width and one size."""
        side = max(1, self.recipe.size // self.recipe.stride)
        maps = self.body(backbones.normalize_pixels(pixels))[-_LEVELS:]
        levels = []
        for level, channels, lateral in zip(maps, self.level_widths, self.laterals, strict=True):
            level = level if level.shape[1] == channels else level.permute(0, 3, 1, 2)
            level = F.avg_pool2d(level, max(1, level.shape[2] // side))
            levels.append(F.interpolate(lateral(level), (side, side), mode="bilinear"))
        return levels

    def _compute_embedding_and_score(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        levels = self._extract_levels(pixels)
        refined = [chain(levels[::direction]) for chain, direction in zip(self.chains, self.directions, strict=True)]
        score = self.score(torch.cat(refined, 1))
        stacked = torch.cat(levels, 1) * score.sigmoid() if self.recipe.attention else torch.cat(levels + refined, 1)
        return self.aggregate(stacked).mean((2, 3)), score

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        embedding, score = self._compute_embedding_and_score(batch["pixels"])
        head = self.first_head if self.in_first_stage else self.head
        losses = compute_type_loss(head(embedding), batch)
        if self.recipe.attention:
            mask = F.adaptive_avg_pool2d(batch["pixels"][:, None, ..., 3] / 255, score.shape[2])
            losses["mask"] = F.binary_cross_entropy_with_logits(score.float(), mask.clamp(0, 1))
        return losses

    def predict(self, pixels: Tensor) -> dict[str, Tensor]:
        embedding, score = self._compute_embedding_and_score(pixels)
        score_map = {"score_map": score.sigmoid()} if self.recipe.attention else {}
        return {"logits": self.head(embedding), "embedding": embedding, **score_map}
