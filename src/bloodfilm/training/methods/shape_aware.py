"""The shape-aware network: a colour branch, a branch for the nucleus's hull, and attention from shape to colour."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.training.backbones import build_mlp, normalize_pixels
from bloodfilm.training.base_method import TypeMethod
from bloodfilm.training.crops import TrainingCrop, apply_jitter
from bloodfilm.training.recipe import Recipe
from bloodfilm.white_cells.morphology import add_hull_channel


@dataclass(frozen=True, kw_only=True)
class ShapeAwareRecipe(Recipe):
    shape_backbone: str
    shape_shrink: int = 1  # the hull goes in this many times smaller
    sgd: bool = False
    colour_jitter: float = 0.0  # the most by which brightness, contrast and saturation change
    least_rate: float = 0.0  # where the schedule starts and ends, as a share of the rate
    rgb_only: bool = False


class ShapeAttention(nn.Module):
    """[r; s; a * r], where a = sigmoid(W2 relu(W1 s))."""

    def __init__(self, colour_width: int, shape_width: int, hidden: int = 256) -> None:
        super().__init__()
        self.squeeze = nn.Linear(shape_width, hidden)
        self.excite = nn.Linear(hidden, colour_width)

    def forward(self, colour: Tensor, shape: Tensor) -> Tensor:
        return torch.cat([colour, shape, self.excite(self.squeeze(shape).relu()).sigmoid() * colour], 1)


def _jitter_colours(pixels: np.ndarray, max_change: float, rng: np.random.Generator) -> np.ndarray:
    image = Image.fromarray(pixels)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(1 - max_change, 1 + max_change))
    return np.asarray(image)


class ShapeAware(TypeMethod[ShapeAwareRecipe]):
    PRESETS: ClassVar = {
        "cpu": ShapeAwareRecipe(
            backbone="convnext_atto.d2_in1k",
            shape_backbone="convnext_atto.d2_in1k",
            shape_shrink=2,
            size=128,
            batch=32,
            rate=4e-4,
            epochs=60,
            steps=1200,
        ),
        "paper": ShapeAwareRecipe(
            backbone="swin_small_patch4_window7_224.ms_in22k_ft_in1k",
            shape_backbone="vgg19.tv_in1k",
            size=224,
            batch=32,
            rate=1e-3,
            epochs=300,
            sgd=True,
            colour_jitter=0.4,
            least_rate=0.1,
        ),
    }
    TAKES_HULL = True

    @classmethod
    def list_ablations(cls, recipe: ShapeAwareRecipe) -> dict[str, ShapeAwareRecipe]:
        return {"without the hull": replace(recipe, rgb_only=True)}

    def build(self) -> None:
        recipe = self.recipe
        if not recipe.shape_shrink or max(recipe.colour_jitter, recipe.least_rate) > 1:
            raise BloodfilmError("shape_shrink must be 1 or more, and colour_jitter and least_rate at most 1")
        self.colour = self.create_backbone()
        width = self.colour.width
        if not recipe.rgb_only:
            self.shape = self.create_backbone(recipe.shape_backbone, recipe.size // recipe.shape_shrink)
            self.attention = ShapeAttention(width, self.shape.width)
            width = 2 * width + self.shape.width
            self.notes.append("The hull of each nucleus is derived from its colours.")
        self.hidden = build_mlp(width, 512, 256, dropout=0.4)
        self.head = nn.Linear(256, self.widths[0])
        self._hulls: dict[int, np.ndarray] = {}  # by the `id` of a crop's pixels

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        return self.create_sgd(rate, 2e-5) if self.recipe.sgd else super().create_optimiser(rate)

    def get_rate_factor(self, progress: float) -> float:
        min_factor = self.recipe.least_rate
        return min_factor + (1 - min_factor) * super().get_rate_factor(progress)

    def augment(self, crop: TrainingCrop, rng: np.random.Generator) -> np.ndarray:
        """RGB and, as a fourth channel, the hull."""
        pixels = crop.sample_copy(rng)
        if id(pixels) not in self._hulls:
            self._hulls[id(pixels)] = add_hull_channel(pixels)[..., 3].copy()
        hull = self._hulls[id(pixels)]
        if self.recipe.colour_jitter:
            pixels = _jitter_colours(pixels, self.recipe.colour_jitter, rng)
        return apply_jitter(np.dstack([pixels, hull]), rng)

    def predict(self, pixels: Tensor) -> dict[str, Tensor]:
        features = self.colour(normalize_pixels(pixels))
        if not self.recipe.rgb_only:
            hull = normalize_pixels(pixels[..., 3:].float().expand(-1, -1, -1, 3))
            features = self.attention(features, self.shape(F.avg_pool2d(hull, self.recipe.shape_shrink)))
        return {"logits": self.head(self.hidden(features)), "embedding": features}
