"""Supervised training of the white-cell classifier: sampling and losses."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.vocabulary import ATTRIBUTES, TYPE_HEAD, get_parent_type, get_subtype_head
from bloodfilm.training.bundled import augment, corpus, cutouts
from bloodfilm.training.bundled.describer import HEAD_WIDTHS, HEADS, SUBTYPE_HEAD_COUNT, TRAINED_SUBTYPES
from bloodfilm.training.loop import Batch, TrainingTask

# Loss weight per head on a recoloured, rescaled sample.
RESTAINED_LOSS_WEIGHTS = {"cell_size": 0.0, "cytoplasm_colour": 0.1, "chromatin_density": 0.5, "cytoplasm_texture": 0.5}
DATASET_WEIGHTS = {"pbc": 0.8, "jhu": 1.25, "raabin": 1.1, "munich": 1.0, "mll_marrow": 0.6, "bcisc": 0.9, "bccd": 0.7}
DATASET_WEIGHTS |= {"erlangen": 0.8, "pcmmd": 1.2, "cnmc": 0.35}
# Types that other labs' films confuse are drawn more often, and easy ones less.
CLASS_WEIGHTS = {
    ("pbc", "immature_granulocyte"): 2.0,
    ("pbc", "neutrophil"): 1.7,
    ("pbc", "monocyte"): 1.6,
    ("pbc", "lymphocyte"): 1.5,
    ("pbc", "platelet"): 0.4,
    ("jhu", "blast"): 3.0,
    ("jhu", "plasma_cell"): 1.5,
    ("jhu", "smudge_cell"): 0.5,
    ("munich", "blast"): 1.3,
    ("raabin", "neutrophil"): 0.5,
    ("bccd", "eosinophil"): 2.5,
    ("bccd", "lymphocyte"): 2.0,
    ("erlangen", "blast"): 3.2,
    ("erlangen", "lymphocyte"): 1.6,
    ("erlangen", "erythroblast"): 3.5,
    ("erlangen", "platelet"): 1.5,
    ("erlangen", "neutrophil"): 0.6,
    ("erlangen", "immature_granulocyte"): 0.8,
}
# Sampling weights within one dataset's type.
SUBTYPE_WEIGHTS = {"band": 3, "basophilic": 4, "proerythroblast": 2, "polychromatic": 1.5, "abnormal_promyelocyte": 1.5}
# Logit adjustment: the loss adds these fractions of the log priors, so the network need not learn them: of types per
# lab, and of an attribute's values in each type.
TYPE_PRIOR_SHARE = 0.6
ATTRIBUTE_PRIOR_SHARE = 0.25
REACTIVE_LOG_PRIOR = -1.5
ORIGINAL_STAIN_PROBABILITY = 0.2
# Munich has only blasts and neutrophils: in its own colours it would teach that they mean "blast".
ALWAYS_RESTAINED = ("munich", *cutouts.DATASETS)
# Assumed rate of wrong type labels. It is 0 for blast labels.
LABEL_NOISE = {"jhu": 0.12, "mll_marrow": 0.05, "bccd": 0.08, "raabin": 0.01, "erlangen": 0.04, "cnmc": 0.15}
UNLABELLED = -1
# WBCAtt has only one lab's mature cells. Other cells get the values that their type or subtype implies, at this weight.
IMPLIED_LOSS_WEIGHT = 0.3
IMPLIED_ATTRIBUTES = {
    ("chromatin_density", "loosely"): ("blast", "promyelocyte"),
    ("chromatin_density", "densely"): ("lymphocyte", "neutrophil", "eosinophil"),
    ("granularity", "yes"): ("immature_granulocyte", "eosinophil", "basophil"),
    ("granule_type", "round"): ("eosinophil",),
    ("granule_colour", "red"): ("eosinophil",),
}


@dataclass(frozen=True)
class BatchComposition:
    """How many samples of each kind make a batch."""

    any_lab: int = 22  # drawn evenly over labs and types, mostly in another lab's stain
    with_attributes: int = 6  # in true colours
    pbc: int = 3  # likewise
    negative: int = 1  # with no white cell
    negatives: augment.NegativeCrops = field(default_factory=lambda: augment.NegativeCrops(*[np.zeros(0)] * 3))


class _BatchRow(NamedTuple):
    """One row of a batch."""

    pixels: np.ndarray
    mask: np.ndarray
    outlined: bool
    targets: np.ndarray  # per head
    weights: np.ndarray  # per head
    log_priors: np.ndarray  # per logit
    noise: np.float32
    row: int = -1  # in the corpus; -1 for a negative


def compute_noisy_cross_entropy(logits: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
    """Return the per-cell loss when a fraction `noise` of the labels is uniformly random."""
    log_likelihood = -F.cross_entropy(logits, targets, reduction="none")
    return -torch.logaddexp(log_likelihood + torch.log1p(-noise), torch.log(noise / logits.shape[1]))


def encode_targets(table: pd.DataFrame) -> np.ndarray:
    """(cells, heads) label indices, UNLABELLED where a cell has none."""
    columns = []
    for head, values in HEADS.items():
        parent = get_parent_type(head)
        column = table["subtype" if parent else head].map({value: index for index, value in enumerate(values)})
        if parent:  # Only JHU tells reactive lymphocytes from the rest.
            column = column.where((table.cell_type == parent) & ((table.subtype != "") | (table.dataset == "jhu")))
        columns.append(column.fillna(UNLABELLED).to_numpy(np.int64))
    return np.column_stack(columns)


def _add_implied_attributes(targets: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    """Fill unlabelled `targets` in place from IMPLIED_ATTRIBUTES, and return the (cells, heads) loss weights."""
    weights = np.ones(targets.shape, np.float32)
    for (head, value), names in IMPLIED_ATTRIBUTES.items():
        column = list(HEADS).index(head)
        is_implied = (table.cell_type.isin(names) | table.subtype.isin(names)) & (table.subtype != "reactive")
        rows = is_implied.to_numpy() & (targets[:, column] == UNLABELLED)
        targets[rows, column] = HEADS[head].index(value)
        weights[rows, column] = IMPLIED_LOSS_WEIGHT
    return weights


def _compute_sampling_probabilities(table: pd.DataFrame, is_outlined: pd.Series) -> pd.Series:
    """Sample each dataset's type by the square root of its size, and cells with a mask twice as often."""
    groups = [table.dataset, table.cell_type]
    share = table.groupby(groups).path.transform("size") ** 0.5 * table.dataset.map(DATASET_WEIGHTS)
    share *= [CLASS_WEIGHTS.get(group, 1.0) for group in zip(*groups, strict=True)]
    cell_weights = (1.0 + is_outlined[table.index]) * table.subtype.map(SUBTYPE_WEIGHTS).fillna(1)
    weights = share * cell_weights / cell_weights.groupby(groups).transform("sum")
    return weights / weights.sum()


def compute_type_adjustment(shares: np.ndarray) -> np.ndarray:
    """Return the logits that the loss adds for a lab whose types have these `shares`."""
    return TYPE_PRIOR_SHARE * np.log(shares + 0.015)


def _compute_log_priors(table: pd.DataFrame, probabilities: pd.Series) -> np.ndarray:
    """(cells, logits) to add in the loss. `probabilities` are those of drawing each training cell."""
    parts = {head: np.zeros((len(table), len(values))) for head, values in HEADS.items()}
    drawn = table.loc[probabilities.index]
    types = pd.crosstab(drawn.dataset, drawn.cell_type, probabilities, aggfunc="sum", normalize="index")
    types = types.reindex(index=table.dataset, columns=HEADS[TYPE_HEAD], fill_value=0.0)
    parts[TYPE_HEAD] = compute_type_adjustment(types.to_numpy())
    for name, values in ATTRIBUTES.items():
        shares = pd.crosstab(drawn.cell_type, drawn[name].where(drawn[name] != ""), normalize="index")
        shares = shares.reindex(index=table.cell_type, columns=values, fill_value=0.0)
        parts[name] = ATTRIBUTE_PRIOR_SHARE * np.log(shares.to_numpy() + 0.01)
    parts[get_subtype_head("lymphocyte")][:, TRAINED_SUBTYPES["lymphocyte"].index("reactive")] = REACTIVE_LOG_PRIOR
    # Only JHU has abnormal promyelocytes, so without its whole prior every other lab would mean "not APL".
    blasts = drawn[(drawn.cell_type == "blast") & (drawn.subtype != "")]
    shares = pd.crosstab(blasts.dataset, blasts.subtype, normalize="index")
    shares = shares.reindex(index=table.dataset, columns=TRAINED_SUBTYPES["blast"], fill_value=0.0)
    parts[get_subtype_head("blast")] = np.log(shares.to_numpy() + 0.03)
    return np.hstack(list(parts.values())).astype(np.float32)


class SupervisedTask(TrainingTask):
    """Trains any network with the classifier's outputs. `masks` holds the corpus's label images."""

    def __init__(self, net: nn.Module, cells: corpus.Corpus, masks: np.ndarray, mix: BatchComposition) -> None:
        super().__init__()
        self.net: Any = net.to(memory_format=torch.channels_last)
        self.mix = mix
        table = cells.table
        is_outlined = pd.Series(corpus.is_outlined(masks))
        is_cutout = table.dataset.isin(cutouts.DATASETS)  # usable only with an outline to paste it by
        training = table[(table.split == "train") & ~corpus.find_mislabelled(cells) & (is_outlined | ~is_cutout)]
        probabilities = _compute_sampling_probabilities(training, is_outlined)
        self.rows = training.index.to_numpy()
        self.probabilities = probabilities.to_numpy()
        self.targets = encode_targets(table)
        self.rows_with_attributes = self.rows[self.targets[self.rows, -1] != UNLABELLED]
        self.label_weights = _add_implied_attributes(self.targets, table)
        self.pbc_rows = self.rows[training.dataset == "pbc"]
        self.log_priors = _compute_log_priors(table, probabilities)
        self.noise = table.dataset.map(LABEL_NOISE).fillna(0).mask(table.cell_type == "blast", 0).to_numpy(np.float32)
        self.plain_shares = ORIGINAL_STAIN_PROBABILITY * (~table.dataset.isin(ALWAYS_RESTAINED)).to_numpy()
        self.foreign_weights = np.array([RESTAINED_LOSS_WEIGHTS.get(head, 1.0) for head in HEADS], np.float32)
        hosts = training[(training.cell_type != "platelet") & ~is_cutout[training.index]]
        labs = [lab.index.to_numpy() for _, lab in hosts.groupby("dataset")]
        self.augmenter = augment.CellAugmenter(cells, masks, labs, mix.negatives)

    def _sample_cell(self, row: int, is_original: bool, rng: np.random.Generator) -> _BatchRow:
        sample = self.augmenter.sample_original(row, rng) if is_original else self.augmenter.sample_restained(row, rng)
        weights = self.label_weights[row] * (1 if is_original else self.foreign_weights)
        outlined = bool(sample.mask.any())
        return _BatchRow(
            sample.pixels,
            sample.mask,
            outlined,
            self.targets[row],
            weights,
            self.log_priors[row],
            self.noise[row],
            int(row),
        )

    def _sample_negative(self, rng: np.random.Generator) -> _BatchRow:
        sample = self.augmenter.sample_negative(rng)
        targets = np.full(len(HEADS), UNLABELLED)
        targets[0] = HEADS[TYPE_HEAD].index("artefact")
        no_priors = np.zeros(sum(HEAD_WIDTHS), np.float32)
        return _BatchRow(sample.pixels, sample.mask, True, targets, self.foreign_weights, no_priors, np.float32(0))

    def sample_batch(self, rng: np.random.Generator, progress: float) -> dict[str, np.ndarray]:
        mix = self.mix
        plain = [*rng.choice(self.rows_with_attributes, mix.with_attributes), *rng.choice(self.pbc_rows, mix.pbc)]
        items = [self._sample_cell(row, True, rng) for row in plain]
        for row in rng.choice(self.rows, mix.any_lab, p=self.probabilities):
            items.append(self._sample_cell(row, rng.random() < self.plain_shares[row], rng))
        items += [self._sample_negative(rng) for _ in range(mix.negative)]
        return dict(zip(_BatchRow._fields, map(np.stack, zip(*items, strict=True)), strict=True))

    def prepare_step(self, step: int) -> None:
        # On a CPU the gradient of the 7x7 depthwise kernels costs a third of a step; they need it least.
        for name, parameter in self.net.named_parameters():
            if "conv_dw" in name:
                parameter.requires_grad_(step % 5 == 0 or parameter.is_cuda)

    def compute_label_losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        types, *heads = (logits + batch["log_priors"]).split(HEAD_WIDTHS, 1)
        type_targets, *targets = batch["targets"].T
        losses = [
            compute_noisy_cross_entropy(types, type_targets, batch["noise"]) - 0.004 * types.log_softmax(1).mean(1)
        ]
        losses += [
            F.cross_entropy(head, target, ignore_index=UNLABELLED, reduction="none", label_smoothing=0.02)
            for head, target in zip(heads, targets, strict=True)
        ]
        per_head = (torch.stack(losses, 1) * batch["weights"]).mean(0)
        return {
            "type": 1.5 * per_head[0],
            "subtype": 0.4 * per_head[1 : 1 + SUBTYPE_HEAD_COUNT].sum(),
            "attributes": 0.6 * per_head[1 + SUBTYPE_HEAD_COUNT :].sum(),
        }

    def compute_mask_loss(self, masks: Tensor, batch: Batch) -> dict[str, Tensor]:
        truth = F.avg_pool2d(batch["mask"].permute(0, 3, 1, 2).float(), 2) / 255
        outline = F.binary_cross_entropy_with_logits(masks, truth, reduction="none").mean((1, 2, 3))
        return {"outline": 6 * (outline * batch["outlined"]).mean()}

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        logits, masks, _ = self.net(batch["pixels"])
        return self.compute_label_losses(logits, batch) | self.compute_mask_loss(masks, batch)
