"""The teacher network, which is not shipped, and the distillation tasks."""

import copy

import cv2
import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.vocabulary import MATURE, TYPES, get_subtype_head
from bloodfilm.training.bundled import corpus
from bloodfilm.training.bundled.describer import (
    HEAD_WIDTHS,
    HEADS,
    SUBTYPE_HEAD_COUNT,
    WhiteCellClassifier,
    balance_colours,
)
from bloodfilm.training.bundled.labelled import BatchComposition, SupervisedTask
from bloodfilm.training.loop import Batch

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
LAYER_DECAY = 0.88
TEACHER_SHARE = 0.5  # of the soft targets' logits; the rest is the student's, frozen before distillation
TEMPERATURE = 2.0
RESTORED_TYPES = ("immature_granulocyte", "blast", "erythroblast")  # and the mature ones
RESTORED_SHARE = 0.75  # of the change in logits; the blast-to-lymphocyte log odds are restored in full
BLURRED_TYPES = ("lymphocyte", "blast")
BLUR_SIGMA_RANGE_PX = (1.0, 3.0)
RIDGE_PENALTY = 20
NORMAL_DATASETS = ("pbc", "raabin", "bcisc", "bccd")
REACTIVE_HEAD_INDEX = list(HEADS).index(get_subtype_head("lymphocyte"))


class Teacher(nn.Module):
    """Maps (n, 128, 128, 3) uint8 to the classifier's logits."""

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.body = timm.create_model(BACKBONE, pretrained=pretrained, num_classes=0, img_size=126)
        for block in self.body.blocks:
            block.attn.fused_attn = False  # on a CPU the fused kernel's gradient is the slower
        self.norm = nn.LayerNorm(2 * self.body.num_features)
        self.head = nn.Linear(2 * self.body.num_features, sum(HEAD_WIDTHS))
        nn.init.zeros_(self.head.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.body.forward_features(balance_colours(pixels)[..., 1:-1, 1:-1] - 2.0)
        middle = tokens[:, 1:].unflatten(1, (9, 9))[:, 2:7, 2:7].mean((1, 2))
        return self.head(self.norm(torch.cat([tokens[:, 0], middle], 1))).float()


class TeacherTask(SupervisedTask):
    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        """Use layer-wise learning-rate decay, with a higher rate for the new head."""
        layers = list(self.net.body.blocks)
        shares = {
            self.net.body: LAYER_DECAY ** len(layers),
            self.net.body.norm: 1.0,
            self.net.norm: 8,
            self.net.head: 8,
        }
        shares |= {layer: LAYER_DECAY**depth for depth, layer in enumerate(reversed(layers))}
        shares_by_parameter = {parameter: share for part, share in shares.items() for parameter in part.parameters()}
        groups = [
            {"params": [p], "weight_decay": 0.05 * (p.ndim == 2), "share": share}
            for p, share in shares_by_parameter.items()
        ]
        return torch.optim.AdamW(groups, rate, fused=True)

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return self.compute_label_losses(self.net(batch["pixels"]), batch)


def _soften_logits(logits: Tensor) -> list[Tensor]:
    return [head.log_softmax(1) for head in (logits / TEMPERATURE).split(HEAD_WIDTHS, 1)]


def compute_divergence(logits: Tensor, soft_targets: Tensor) -> Tensor:
    """Return the (n, heads) KL divergence of the temperature-scaled `logits` from `soft_targets`."""
    heads = zip(_soften_logits(logits), _soften_logits(soft_targets), strict=True)
    per_head = [F.kl_div(student, target, reduction="none", log_target=True).sum(1) for student, target in heads]
    return TEMPERATURE**2 * torch.stack(per_head, 1)


class DistillationTask(SupervisedTask):
    """Every other sample also gets soft targets, which gives attributes to cells that have no such labels."""

    def __init__(
        self, net: WhiteCellClassifier, teacher: Teacher, cells: corpus.Corpus, masks: np.ndarray, mix: BatchComposition
    ) -> None:
        super().__init__(net, cells, masks, mix)
        self.teacher = teacher.requires_grad_(False)
        self.earlier = copy.deepcopy(net).requires_grad_(False)

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        logits, masks, _ = self.net(batch["pixels"])
        pixels = batch["pixels"][::2]
        types = batch["targets"][::2, 0]
        with torch.no_grad():
            soft_targets = self.earlier(pixels.transpose(1, 2).contiguous())[0].lerp(
                self.teacher(pixels), TEACHER_SHARE
            )
        divergences = compute_divergence(logits[::2], soft_targets)
        mature = torch.isin(types, types.new_tensor([TYPES.index(name) for name in MATURE]))
        attributes = (divergences * batch["weights"][::2])[:, 1 + SUBTYPE_HEAD_COUNT :].sum(1) * mature
        distilled = {"distilled type": 1.5 * divergences[:, 0].mean(), "distilled attributes": 0.5 * attributes.mean()}
        labels = {name: loss / 2 for name, loss in self.compute_label_losses(logits, batch).items()}
        return labels | distilled | self.compute_mask_loss(masks, batch)


class LastStageTask(SupervisedTask):
    """Trains only the last stage and the heads, and distils the initial network on the datasets of normal cells."""

    def __init__(
        self, net: WhiteCellClassifier, cells: corpus.Corpus, masks: np.ndarray, mix: BatchComposition
    ) -> None:
        super().__init__(net, cells, masks, mix)
        self.earlier = copy.deepcopy(net).requires_grad_(False)
        self.is_normal_dataset = cells.table.dataset.isin(NORMAL_DATASETS).to_numpy()

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        net = self.net.requires_grad_(False)
        parts = (net.stages[-1], net.norm, net.lateral[-1])
        body = [values for part in parts for name, values in part.named_parameters() if "conv_dw" not in name]
        head = [*net.head.parameters(), *net.granule_head.parameters()]
        for values in (*body, *head):
            values.requires_grad_(True)
        return torch.optim.AdamW([{"params": body}, {"params": head, "share": 8}], rate, weight_decay=0.02, fused=True)

    def prepare_step(self, step: int) -> None:
        """The depthwise kernels stay frozen."""

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        logits, masks, _ = self.net(batch["pixels"])
        with torch.no_grad():
            earlier_logits = self.earlier(batch["pixels"])[0]
        divergences = compute_divergence(logits, earlier_logits)
        is_normal = batch["row"].new_tensor(self.is_normal_dataset)[batch["row"]] * (batch["row"] >= 0)
        is_lymphocyte = batch["targets"][:, 0] == TYPES.index("lymphocyte")
        losses = self.compute_label_losses(logits, batch)
        return self.compute_mask_loss(masks, batch) | {
            "type": losses["type"],
            "subtype": 2 * losses["subtype"],
            "attributes": losses["attributes"] / 2,
            "distilled type": 0.5 * (divergences[:, 0] * is_normal).mean(),
            "distilled reactive": 2 * (divergences[:, REACTIVE_HEAD_INDEX] * is_lymphocyte).mean(),
            "distilled attributes": 0.3 * (divergences[:, 1 + SUBTYPE_HEAD_COUNT :].sum(1) * is_normal).mean(),
        }

    @torch.no_grad()
    def restore_type_logits(self, batch_count: int) -> None:
        """Regress the head's logits of the nucleated types towards the initial network's, on `batch_count` batches.

        Erlangen's lymphoblasts are blurred, so training on them also turns other labs' blurred lymphocytes into blasts.
        The regression therefore also fits a blurred copy of each sample of BLURRED_TYPES.
        """
        columns = [index for index, name in enumerate(TYPES) if name in (*MATURE, *RESTORED_TYPES)]
        inputs: list[Tensor] = []
        differences = []
        with self.net.head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            for seed in range(batch_count):
                rng = np.random.default_rng(seed)
                batch = self.sample_batch(rng, 1.0)
                is_blurred = np.isin(batch["targets"][:, 0], [TYPES.index(name) for name in BLURRED_TYPES])
                blurred_crops = [
                    cv2.GaussianBlur(crop, (0, 0), rng.uniform(*BLUR_SIGMA_RANGE_PX))
                    for crop in batch["pixels"][is_blurred]
                ]
                pixels = torch.from_numpy(np.stack([*batch["pixels"], *blurred_crops]))
                differences.append((self.earlier(pixels)[0] - self.net(pixels)[0])[:, columns])
        x = F.pad(torch.cat(inputs), (0, 1), value=1.0)
        change = torch.linalg.solve(x.T @ x + RIDGE_PENALTY * torch.eye(x.shape[1]), x.T @ torch.cat(differences))
        lymphocyte_index, blast_index = (columns.index(TYPES.index(name)) for name in ("lymphocyte", "blast"))
        log_odds_change = change[:, blast_index] - change[:, lymphocyte_index]
        change *= RESTORED_SHARE
        change[:, lymphocyte_index] = change[:, blast_index] - log_odds_change
        self.net.head.weight[columns] += change[:-1].T
        self.net.head.bias[columns] += change[-1]
