"""Attributes without labels, or with a few: a network learns what textbook rules say about measured cells."""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from bloodfilm.domain.vocabulary import ATTRIBUTES, TYPE_HEAD
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.training import knowledge_files, soft_labels
from bloodfilm.training.base_method import NO_LABEL, compute_type_loss
from bloodfilm.training.loop import Batch
from bloodfilm.training.methods.plain import Plain
from bloodfilm.training.recipe import UNLIMITED, Recipe
from bloodfilm.training.subtypes import Heads


@dataclass(frozen=True, kw_only=True)
class KnowledgeRecipe(Recipe):
    knowledge: str = ""  # a file in place of the bundled rules
    labelled: int = UNLIMITED  # the maximum number of cells whose attribute labels are used

    @property
    def files(self) -> list[Path]:
        return [Path(self.knowledge or Path(__file__).with_suffix(".toml"))]

    def load_rules(self) -> knowledge_files.Rules:
        return knowledge_files.read_attribute_rules(self.files[0])


def _sample_stratified(examples: list[Example], rows: list[int], recipe: KnowledgeRecipe) -> list[int]:
    by_type: dict[str, list[int]] = {}
    for row in np.random.default_rng(recipe.seed).permutation(rows).tolist():
        by_type.setdefault(examples[row].cell_type, []).append(row)
    interleaved = [row for turn in zip_longest(*by_type.values()) for row in turn if row is not None]
    return interleaved[: recipe.labelled]


class Knowledge(Plain[KnowledgeRecipe]):
    PRESETS: ClassVar = {
        "cpu": KnowledgeRecipe(backbone="convnext_atto.d2_in1k", size=128, batch=32, rate=4e-4, epochs=60, steps=1700),
        "paper": KnowledgeRecipe(backbone="resnet50.a1_in1k", size=224, batch=64, rate=3e-4, epochs=30),
    }
    FIRST_STAGE = ""
    NEEDS_OUTLINES = True

    @classmethod
    def filter_labels(cls, examples: list[Example], recipe: KnowledgeRecipe) -> list[Example]:
        """At most `labelled` cells keep their attributes, drawn at random, evenly over types, outside the val split."""
        known = recipe.load_rules()
        examples = [example for example in examples if example.cell_type in known]
        described = [row for row, example in enumerate(examples) if example.labels.keys() - {TYPE_HEAD, "subtype"}]
        if len(described) > recipe.labelled:
            described = _sample_stratified(examples, [row for row in described if examples[row].split != "val"], recipe)
        kept = set(described)
        return [
            example if row in kept else knowledge_files.keep_type_label(example) for row, example in enumerate(examples)
        ]

    def choose_heads(self, label_values: Heads) -> Heads:
        values = {name: set(labelled) for name, labelled in label_values.items() if name != TYPE_HEAD}
        for table in self.recipe.load_rules().values():
            for name, written in table.items():
                values.setdefault(name, set()).update(rule.value for rule in written)
        self.attributes = {
            name: sorted({*attribute_values, *ATTRIBUTES.get(name, ())}) for name, attribute_values in values.items()
        }
        return {TYPE_HEAD: label_values[TYPE_HEAD], **self.attributes} if self.attributes else {}

    def build(self) -> None:
        super().build()
        targets = self.encode_targets(np.arange(len(self.crops)), self.attributes)
        self.soft_labels = soft_labels.compute_soft_labels(
            self.crops, self.recipe.load_rules(), self.attributes, targets
        )
        self.labelled_rows = np.flatnonzero((targets != NO_LABEL).any(axis=1))
        self.notes.append(
            f"{len(self.labelled_rows)} cells have attribute labels; "
            "the rest are labelled by rules on the bundled model's outlines."
        )

    def sample_rows(self, rng: np.random.Generator) -> np.ndarray:
        rows = super().sample_rows(rng)
        if len(self.labelled_rows):  # otherwise a few true labels would be outweighed by thousands of pseudo-labels
            rows[: len(rows) // 8] = rng.choice(self.labelled_rows, len(rows) // 8)
        return rows

    def sample_batch(self, rng: np.random.Generator, progress: float) -> dict[str, np.ndarray]:
        batch = super().sample_batch(rng, progress)
        return batch | {"soft_labels": self.soft_labels[batch["rows"]]}

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        type_logits, *attribute_logits = self.predict(batch["pixels"])["logits"].float().split(self.widths, 1)
        losses = map(F.cross_entropy, attribute_logits, batch["soft_labels"].split(self.widths[1:], 1), strict=True)
        return compute_type_loss(type_logits, batch) | dict(zip(self.attributes, losses, strict=True))
