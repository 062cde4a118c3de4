"""AttriGen: a convolutional network for the type and a transformer for the attributes, as one profile."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.training.backbones import normalize_pixels
from bloodfilm.training.base_method import Method, compute_cross_entropy
from bloodfilm.training.crops import TrainingCrop, apply_jitter
from bloodfilm.training.loop import Batch
from bloodfilm.training.recipe import Recipe
from bloodfilm.training.subtypes import Heads

TYPE = "type"
ATTRIBUTES = "attributes"


@dataclass(frozen=True, kw_only=True)
class AttriGenRecipe(Recipe):
    type_backbone: str  # `backbone` learns the attributes
    type_share: float = 0.3  # of the steps


class AttriGen(Method[AttriGenRecipe]):
    """A stage per network, named after what it learns."""

    PRESETS: ClassVar = {
        "cpu": AttriGenRecipe(
            backbone="vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            type_backbone="convnext_atto.d2_in1k",
            size=128,
            batch=32,
            rate=3e-4,
            epochs=60,
            steps=1100,
        ),
        "paper": AttriGenRecipe(
            backbone="swin_small_patch4_window7_224.ms_in22k_ft_in1k",
            type_backbone="vgg16.tv_in1k",
            size=224,
            batch=32,
            rate=1e-4,
            epochs=60,
        ),
    }

    @classmethod
    def list_ablations(cls, recipe: AttriGenRecipe) -> dict[str, AttriGenRecipe]:
        return {"without the transformer": replace(recipe, backbone=recipe.type_backbone)}

    def _get_stage_heads(self, stage: str) -> Heads:
        return {head: values for head, values in self.heads.items() if (head == TYPE_HEAD) == (stage == TYPE)}

    def build(self) -> None:
        if not 0 < self.recipe.type_share < 1:
            raise BloodfilmError("type_share must lie between 0 and 1")
        names = {TYPE: self.recipe.type_backbone, ATTRIBUTES: self.recipe.backbone}
        widths = {stage: sum(map(len, self._get_stage_heads(stage).values())) for stage in names}
        trained_stages = [stage for stage in names if widths[stage]]
        bodies = [self.create_backbone(names[stage]) for stage in trained_stages]
        self.bodies = nn.ModuleList(bodies)
        self.classifiers = nn.ModuleList(
            nn.Linear(body.width, widths[stage]) for stage, body in zip(trained_stages, bodies, strict=True)
        )
        if len(trained_stages) == 1:
            self.notes.append(f"Only the network for the {trained_stages[0]} is trained: the labels hold nothing else.")

    def get_stages(self) -> dict[str, float]:
        shares = {TYPE: self.recipe.type_share, ATTRIBUTES: 1 - self.recipe.type_share}
        trained_stages = [stage for stage in shares if self._get_stage_heads(stage)]
        return shares if len(trained_stages) > 1 else {trained_stages[0]: 1.0}

    def start_stage(self, stage: str) -> None:
        super().start_stage(stage)
        heads = self._get_stage_heads(stage)
        self.crops = [crop for crop in self.main_crops if crop.example.labels.keys() & heads.keys()]

    def augment(self, crop: TrainingCrop, rng: np.random.Generator) -> np.ndarray:
        if self.stage == TYPE:
            return apply_jitter(crop.sample_copy(rng), rng, zoom=0.3, shear=0.3)
        return super().augment(crop, rng)

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        network = list(self.get_stages()).index(self.stage)
        heads = self._get_stage_heads(self.stage)
        logits = self.classifiers[network](self.bodies[network](normalize_pixels(batch["pixels"])))
        per_head = logits.split([len(values) for values in heads.values()], 1)
        targets = dict(zip(self.heads, batch["targets"].T, strict=True))
        return {
            head: compute_cross_entropy(head_logits, targets[head])
            for head, head_logits in zip(heads, per_head, strict=True)
        }

    def predict(self, pixels: Tensor) -> dict[str, Tensor]:
        embeddings = [body(normalize_pixels(pixels)) for body in self.bodies]
        logits = [classifier(embedding) for classifier, embedding in zip(self.classifiers, embeddings, strict=True)]
        return {"logits": torch.cat(logits, 1), "embedding": torch.cat(embeddings, 1)}
