"""P4BC: attributes from candidate label sets by prototypes and contrast, then the type from the attributes."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.scoring import Candidates, drop_ambiguous_examples
from bloodfilm.training import contrast, knowledge_files
from bloodfilm.training.base_method import NO_LABEL, Method, compute_type_loss
from bloodfilm.training.loop import Batch
from bloodfilm.training.recipe import Recipe
from bloodfilm.training.subtypes import Heads

ATTRIBUTE_PHASE = "phase 1"
TYPE_PHASE = "phase 2"
AGREEMENT_WEIGHT = 0.5  # the paper's delta
MIN_WEIGHT = 0.1  # the paper's u
PICO_WEIGHT = 0.5
WARM_UP = 0.1  # the share of phase 1 in which prototypes form and pseudo-labels wait
DEFAULT_VALUE_ODDS = 3.0  # the starting odds of the first value that every type allows


@dataclass(frozen=True, kw_only=True)
class P4BCRecipe(Recipe):
    queue: int
    candidates: str = ""  # a file in place of the paper's table
    attribute: str = ""  # learn only this one
    a: bool = True  # prototypes per attribute
    b: bool = True  # one-hot pseudo-labels
    c: bool = True  # a backward pass per attribute
    pico: bool = False  # the paper's baseline, without A, B and C
    clean: bool = True
    lean: bool = True

    @property
    def files(self) -> list[Path]:
        return [Path(self.candidates or Path(__file__).with_suffix(".toml"))]

    def load_candidates(self) -> Candidates:
        return {
            cell_type: {name: values for name, values in table.items() if self.attribute in ("", name)}
            for cell_type, table in knowledge_files.read_candidates(self.files[0]).items()
        }


class P4BC(Method[P4BCRecipe]):
    PRESETS: ClassVar = {
        "cpu": P4BCRecipe(
            backbone="convnext_atto.d2_in1k", size=96, batch=32, rate=2e-3, epochs=60, steps=1700, queue=1024
        ),
        "paper": P4BCRecipe(backbone="resnet50.a1_in1k", size=224, batch=32, rate=1e-2, epochs=500, queue=8192),
    }
    allowed: Tensor  # (types, all values)
    pseudo_labels: Tensor  # (cells, all values)
    prototypes: Tensor  # (groups, values, width)
    queue: Tensor  # (keys, width)
    queued_labels: Tensor  # (keys, attributes)

    @classmethod
    def list_ablations(cls, recipe: P4BCRecipe) -> dict[str, P4BCRecipe]:
        return {
            "without C": replace(recipe, c=False),
            "without B and C": replace(recipe, b=False, c=False),
            "without A, B and C": replace(recipe, a=False, b=False, c=False),
        }

    @classmethod
    def filter_labels(cls, examples: list[Example], recipe: P4BCRecipe) -> list[Example]:
        known = recipe.load_candidates()
        kept = drop_ambiguous_examples(examples) if recipe.clean else examples
        return [knowledge_files.keep_type_label(example) for example in kept if example.cell_type in known]

    def choose_heads(self, label_values: Heads) -> Heads:
        self.candidates = self.recipe.load_candidates()
        tables = self.candidates.values()
        self.attributes = {
            name: sorted({value for table in tables for value in table.get(name, ())})
            for name in dict.fromkeys(name for table in tables for name in table)
        }
        return {TYPE_HEAD: label_values[TYPE_HEAD], **self.attributes} if self.attributes else {}

    def get_stages(self) -> dict[str, float]:
        return {ATTRIBUTE_PHASE: 0.75, TYPE_PHASE: 0.25}

    def build(self) -> None:
        if self.recipe.pico:
            self.recipe = replace(self.recipe, a=False, b=False, c=False)
        types, *widths = self.widths
        self.query_encoder = contrast.Encoder(self.create_backbone(), sum(widths))
        self.key_encoder = copy.deepcopy(self.query_encoder).requires_grad_(False)
        self.type_encoder = copy.deepcopy(self.query_encoder)
        self.type_head = nn.Linear(sum(widths), types)
        groups = len(widths) if self.recipe.a else 1
        self.register_buffer("allowed", torch.tensor(list(map(self._get_allowed_mask, self.heads[TYPE_HEAD]))))
        self.register_buffer("pseudo_labels", self._initialize_pseudo_labels())
        self.register_buffer("prototypes", torch.zeros(groups, max(widths), contrast.PROJECTION_WIDTH))
        self.register_buffer("queue", torch.zeros(self.recipe.queue, contrast.PROJECTION_WIDTH))
        self.register_buffer("queued_labels", torch.full((self.recipe.queue, len(widths)), NO_LABEL))
        self.about["candidates"] = self.candidates
        self.notes.append("Attribute labels are not learnt from: each cell's candidate sets come from its type.")

    def _get_allowed_mask(self, cell_type: str) -> list[bool]:
        table = self.candidates[cell_type]
        return [value in table.get(name, values) for name, values in self.attributes.items() for value in values]

    def _split_by_attribute(self, columns: Tensor) -> tuple[Tensor, ...]:
        return columns.split(self.widths[1:], 1)

    def _initialize_pseudo_labels(self) -> Tensor:
        types = self.encode_targets(np.arange(len(self.crops)), self.heads)[:, 0]
        listed = self.candidates[self.heads[TYPE_HEAD][0]]
        per_attribute = self._split_by_attribute(self.allowed[types].float())
        for (name, values), odds in zip(self.attributes.items(), per_attribute, strict=True):
            # The sets rule no such value out, so training would settle on it or on another by chance.
            universal = [index for index in map(values.index, listed.get(name, values)) if odds[:, index].all()]
            if self.recipe.lean and universal:
                odds[:, universal[0]] = DEFAULT_VALUE_ODDS
        return torch.cat([odds / odds.sum(1, keepdim=True) for odds in per_attribute], 1)

    def start_stage(self, stage: str) -> None:
        super().start_stage(stage)
        if stage == TYPE_PHASE:  # on a copy, or it would undo the attributes
            self.type_encoder.load_state_dict(self.query_encoder.state_dict())

    def sample_batch(self, rng: np.random.Generator, progress: float) -> dict[str, np.ndarray]:
        batch = super().sample_batch(rng, progress)
        return batch | {"key_views": np.stack([self.augment(self.crops[row], rng) for row in batch["rows"]])}

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        return self.create_sgd(rate, 1e-5)

    @torch.no_grad()
    def _encode_keys(self, pixels: Tensor) -> Tensor:
        for slow, fast in zip(self.key_encoder.parameters(), self.query_encoder.parameters(), strict=True):
            slow.lerp_(fast, 1 - contrast.MOMENTUM)
        return self.key_encoder(pixels)[1]

    @torch.no_grad()
    def _update_pseudo_labels(self, batch: Batch, queries: Tensor, predictions: Tensor, progress: float) -> None:
        """Move each cell's pseudo-labels to its nearest allowed prototypes, and the prototypes to the guesses."""
        # The prototypes move once per cell and attribute: thousands of tiny steps, for which a GPU is slow.
        groups = self.prototypes.cpu()
        queries = queries.cpu()
        predictions = predictions.cpu()
        nearest = []
        for attribute, allowed in enumerate(self._split_by_attribute(self.allowed[batch["targets"][:, 0]].cpu())):
            values = allowed.shape[1]
            prototypes = groups[attribute if self.recipe.a else 0, :values]
            nearest.append(F.one_hot(contrast.select_candidate(queries @ prototypes.T, allowed), values).float())
            prototypes.copy_(contrast.update_prototypes(prototypes, queries, predictions[:, attribute]))
        self.prototypes.copy_(groups)
        if progress >= WARM_UP:
            step = 1.0 if self.recipe.b else 0.05 + 0.15 * progress
            earlier = self.pseudo_labels[batch["rows"]]
            self.pseudo_labels[batch["rows"]] = earlier.lerp(torch.cat(nearest, 1).to(earlier.device), step)

    def _compute_attribute_losses(
        self, batch: Batch, logits: Tensor, pool: Tensor, predictions: Tensor
    ) -> dict[str, Tensor]:
        queries = pool[: len(logits)]
        pool_labels = torch.cat([predictions, predictions, self.queued_labels])
        pseudo_labels = self._split_by_attribute(self.pseudo_labels[batch["rows"]])
        # C: a backward pass per attribute adds up their gradients, as one pass over the sum does.
        divisor = 1 if self.recipe.c else len(self.attributes)
        losses = {}
        for index, (name, attribute_logits) in enumerate(
            zip(self.attributes, self._split_by_attribute(logits), strict=True)
        ):
            agreement = pseudo_labels[index].gather(1, predictions[:, index, None])[:, 0]
            weights = AGREEMENT_WEIGHT * agreement + MIN_WEIGHT
            if self.recipe.pico:
                weights = torch.full_like(agreement, PICO_WEIGHT)
            contrastive = contrast.compute_contrastive_loss(queries, pool, pool_labels[:, index], weights)
            losses[name] = (F.cross_entropy(attribute_logits, pseudo_labels[index]) + contrastive) / divisor
        return losses

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        if self.stage == TYPE_PHASE:
            return compute_type_loss(self._compute_type_logits(batch["pixels"]), batch)
        logits, queries = self.query_encoder(batch["pixels"])
        keys = self._encode_keys(batch["key_views"])
        allowed = self._split_by_attribute(self.allowed[batch["targets"][:, 0]])
        predictions = torch.stack(
            list(map(contrast.select_candidate, self._split_by_attribute(logits.detach()), allowed, strict=True)), 1
        )
        with torch.autocast(keys.device.type, enabled=False):
            self._update_pseudo_labels(batch, queries, predictions, progress)
            losses = self._compute_attribute_losses(batch, logits, torch.cat([queries, keys, self.queue]), predictions)
        self.queue = torch.cat([keys, self.queue])[: self.recipe.queue]
        self.queued_labels = torch.cat([predictions, self.queued_labels])[: self.recipe.queue]
        return losses

    def _compute_type_logits(self, pixels: Tensor) -> Tensor:
        return self.type_head(self.type_encoder(pixels)[0])

    def predict(self, pixels: Tensor) -> dict[str, Tensor]:
        logits, embedding = self.query_encoder(pixels)
        return {"logits": torch.cat([self._compute_type_logits(pixels), logits], 1), "embedding": embedding}
