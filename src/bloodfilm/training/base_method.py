"""The base class of training methods: presets, stages, named losses, and the outputs to export."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bloodfilm.domain.arrays import IntArray, UInt8Array
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.evaluation.labels.examples import Example, collect_head_values
from bloodfilm.training import backbones
from bloodfilm.training.crops import TrainingCrop, apply_jitter
from bloodfilm.training.loop import Batch, TrainingTask
from bloodfilm.training.recipe import Recipe
from bloodfilm.training.subtypes import Heads

NO_LABEL = -1


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the batch, in which a cell without a label counts as no loss."""
    return F.cross_entropy(logits.float(), targets, ignore_index=NO_LABEL, reduction="none").mean()


class Method[RecipeType: Recipe](TrainingTask):
    """By default: batches of jittered crops, and cross-entropy on every head that has labels."""

    PRESETS: ClassVar[dict[str, Any]]  # a recipe by the preset's name
    FIRST_STAGE = ""  # the stage that learns from other images, if any are given
    NEEDS_OUTLINES = False
    TAKES_HULL = False

    def __init__(
        self, recipe: RecipeType, crops: list[TrainingCrop], first_crops: list[TrainingCrop] | None = None
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.main_crops = crops
        self.first_crops = first_crops
        self.crops = crops  # those of the present stage
        self.notes: list[str] = []  # what was derived, for the user and the card
        self.about: dict[str, Any] = {}  # for the card
        self.heads = self.choose_heads(collect_head_values([crop.example for crop in crops]))
        if not self.heads:
            raise BloodfilmError("these labels hold nothing that this method learns: it needs at least two classes")
        self.widths = [len(values) for values in self.heads.values()]
        self.build()
        self.stage = next(iter(self.get_stages()))

    @classmethod
    def filter_labels(cls, examples: list[Example], recipe: RecipeType) -> list[Example]:
        """The examples, with only the labels that the method may see, in training and in calibration."""
        return examples

    @classmethod
    def list_ablations(cls, recipe: RecipeType) -> dict[str, RecipeType]:
        """By name, the recipe with one of the method's ideas taken out."""
        return {}

    def choose_heads(self, label_values: Heads) -> Heads:
        return {head: values for head, values in label_values.items() if len(values) > 1}

    def build(self) -> None:
        raise NotImplementedError

    def predict(self, pixels: Tensor) -> dict[str, Tensor]:
        """`logits` of all heads and an `embedding`; optionally a `score_map`."""
        raise NotImplementedError

    def get_stages(self) -> dict[str, float]:
        """Each stage's share of the steps, in order."""
        return {"training": 1.0}

    def start_stage(self, stage: str) -> None:
        self.stage = stage
        self.crops = self.first_crops if self.in_first_stage and self.first_crops else self.main_crops

    @property
    def in_first_stage(self) -> bool:
        return self.stage == self.FIRST_STAGE

    @cached_property
    def first_types(self) -> list[str]:
        """The classes of the first stage's own labels."""
        return sorted({crop.example.cell_type for crop in self.first_crops or self.main_crops} - {""}) or [""]

    def create_backbone(self, name: str = "", size: int = 0) -> backbones.Backbone:
        return backbones.Backbone(name or self.recipe.backbone, size or self.recipe.size, self.recipe.pretrained)

    def augment(self, crop: TrainingCrop, rng: np.random.Generator) -> UInt8Array:
        """What the network sees of a crop in one step."""
        return apply_jitter(crop.sample_copy(rng), rng)

    def encode_targets(self, rows: IntArray, heads: Heads) -> IntArray:
        """(n, heads) label indices."""

        def encode_labels(labels: dict[str, str]) -> list[int]:
            return [
                values.index(labels[head]) if labels.get(head) in values else NO_LABEL for head, values in heads.items()
            ]

        return np.array([encode_labels(self.crops[row].example.labels) for row in rows])

    def sample_rows(self, rng: np.random.Generator) -> IntArray:
        return rng.choice(len(self.crops), self.recipe.batch, replace=len(self.crops) < self.recipe.batch)

    def sample_batch(self, rng: np.random.Generator, progress: float) -> dict[str, np.ndarray]:
        rows = self.sample_rows(rng)
        return {
            "rows": rows,
            "pixels": np.stack([self.augment(self.crops[row], rng) for row in rows]),
            "targets": self.encode_targets(rows, {TYPE_HEAD: self.first_types} if self.in_first_stage else self.heads),
        }

    def compute_head_losses(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        heads = zip(self.heads, logits.split(self.widths, 1), targets.T, strict=True)
        return {head: compute_cross_entropy(head_logits, head_targets) for head, head_logits, head_targets in heads}

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return self.compute_head_losses(self.predict(batch["pixels"])["logits"], batch["targets"])

    def create_sgd(self, rate: float, decay: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), rate, momentum=0.9, weight_decay=decay)


class TypeMethod[RecipeType: Recipe](Method[RecipeType]):
    """A method that learns the type alone."""

    def choose_heads(self, label_values: Heads) -> Heads:
        return super().choose_heads({TYPE_HEAD: label_values.get(TYPE_HEAD, [])})


def compute_type_loss(logits: Tensor, batch: Batch) -> dict[str, Tensor]:
    return {TYPE_HEAD: compute_cross_entropy(logits, batch["targets"][:, 0])}
