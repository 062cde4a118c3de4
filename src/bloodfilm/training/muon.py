"""The Muon optimiser, with which the smallest networks converge in far fewer steps than with AdamW."""

import torch
from torch.nn import functional as F


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for convolution kernels, which `torch.optim.Muon` rejects; its sign for the rest."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # ty: ignore[incompatible-method-override]
        for group in self.param_groups:
            for weights in group["params"]:
                momentum = self.state[weights].setdefault("momentum", torch.zeros_like(weights))
                update = weights.grad.lerp(momentum.lerp_(weights.grad, 0.1), 0.9)
                if weights.ndim == 1:
                    weights -= 0.2 * group["lr"] * update.sign()
                    continue
                matrix = F.normalize(update.flatten(1), dim=(0, 1))
                for _ in range(5):  # Newton-Schulz iteration
                    gram = matrix @ matrix.T
                    matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
                weights -= group["lr"] * (matrix.view(weights.shape) + 0.03 * weights)
