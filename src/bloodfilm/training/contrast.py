"""P4BC's contrastive parts: its encoder, its loss, and the prototypes that choose among candidate labels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.training import backbones

TEMPERATURE = 0.07
MOMENTUM = 0.99  # of the prototypes and of the key encoder
PROJECTION_WIDTH = 128


class Encoder(nn.Module):
    def __init__(self, body: backbones.Backbone, logits: int) -> None:
        super().__init__()
        self.body = body
        self.classifier = nn.Linear(body.width, logits)
        hidden = backbones.build_mlp(body.width, body.width)
        self.projection = nn.Sequential(hidden, nn.Linear(body.width, PROJECTION_WIDTH))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The attributes' logits, and a projection of unit length."""
        features = self.body(backbones.normalize_pixels(pixels))
        return self.classifier(features).float(), F.normalize(self.projection(features).float())


def select_candidate(scores: Tensor, allowed: Tensor) -> Tensor:
    """The index of the best value inside each candidate set."""
    return scores.masked_fill(~allowed, -torch.inf).argmax(1)


def compute_contrastive_loss(queries: Tensor, pool: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Weighted supervised contrastive loss. `pool` starts with `queries`; a label of -1 marks an unused slot."""
    count = len(queries)
    others = ~torch.eye(count, len(pool), dtype=torch.bool, device=pool.device) & (labels >= 0)
    log_probabilities = (queries @ pool.T / TEMPERATURE).masked_fill(~others, -1e4).log_softmax(1)
    positive = (labels[:count, None] == labels) & others
    return -(weights * (log_probabilities * positive).sum(1) / positive.sum(1).clamp(min=1)).mean()


def update_prototypes(prototypes: Tensor, queries: Tensor, labels: Tensor) -> Tensor:
    """Move each label's prototype towards its queries, by an exponential moving average."""
    prototypes = prototypes.clone()
    for query, label in zip(queries, labels.tolist(), strict=True):
        prototypes[label] = F.normalize(MOMENTUM * prototypes[label] + (1 - MOMENTUM) * query, dim=0)
    return prototypes
