"""A plain backbone with one linear head: the default, and the control for the published methods."""

from typing import ClassVar

from torch import Tensor, nn

from bloodfilm.training.backbones import normalize_pixels
from bloodfilm.training.base_method import Method, compute_type_loss
from bloodfilm.training.loop import Batch
from bloodfilm.training.recipe import Recipe


class Plain[RecipeType: Recipe](Method[RecipeType]):
    PRESETS: ClassVar = {
        "cpu": Recipe(backbone="convnext_atto.d2_in1k", size=128, batch=32, rate=4e-4, epochs=60, steps=1700),
        "paper": Recipe(backbone="resnet50.a1_in1k", size=224, batch=128, rate=3e-4, epochs=30),
    }
    FIRST_STAGE = "first stage"

    def get_stages(self) -> dict[str, float]:
        return {self.FIRST_STAGE: 0.3, "training": 0.7} if self.first_crops else super().get_stages()

    def build(self) -> None:
        self.body = self.create_backbone()
        self.head = nn.Linear(self.body.width, sum(self.widths))
        if self.first_crops:
            self.first_head = nn.Linear(self.body.width, len(self.first_types))

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        if self.in_first_stage:
            return compute_type_loss(self.first_head(self.body(normalize_pixels(batch["pixels"]))), batch)
        return super().forward(batch, progress)

    def predict(self, pixels: Tensor) -> dict[str, Tensor]:
        embedding = self.body(normalize_pixels(pixels))
        return {"logits": self.head(embedding), "embedding": embedding}
