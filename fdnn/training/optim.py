"""Muon (Jordan et al. 2024) for hidden-layer matrices, and AdamW for the other parameters.

torch.optim.Muon rejects convolution kernels and always computes in bf16, which is slow on many CPUs.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .context import TrainingContext

MIN_MUON_WIDTH = 16


class Muon(Optimizer):
    """Orthogonalized Nesterov momentum, scaled so that AdamW's learning rate applies."""

    def __init__(
        self, parameters: Iterable[Tensor], context: TrainingContext, lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._orthogonalize = context.with_autocast(orthogonalize)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            gradients = [parameter.grad for parameter in parameters]
            for parameter in parameters:
                self.state[parameter] = self.state[parameter] or {"momentum_buffer": torch.zeros_like(parameter)}
            momentum_buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
            torch._foreach_lerp_(momentum_buffers, gradients, 1 - group["momentum"])
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            nesterov_updates = torch._foreach_lerp(gradients, momentum_buffers, group["momentum"])
            # Parameters of one shape are batched: on a GPU, kernel launches dominate the cost.
            groups_by_shape = defaultdict(list)
            for parameter, nesterov_update in zip(parameters, nesterov_updates, strict=True):
                groups_by_shape[parameter.shape].append((parameter, nesterov_update))
            for shape, pairs in groups_by_shape.items():
                updates = self._orthogonalize(torch.stack([update for _, update in pairs]).flatten(2))
                for (parameter, _), update in zip(pairs, updates, strict=True):
                    parameter.sub_(update.view(shape), alpha=group["lr"] * 0.2 * max(update.shape) ** 0.5)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz iterations toward the nearest matrices (N x rows x columns) with unit singular values."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def make_optimizers(
    network: nn.Module, context: TrainingContext, lr: float, momentum: float = 0.9, weight_decay: float = 0.02
) -> list[Optimizer]:
    """Muon, and AdamW for vectors and thin matrices (first and last layers, depthwise kernels)."""
    hidden_matrices: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, parameter in network.named_parameters():
        is_hidden = name.endswith("weight") and parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_MUON_WIDTH
        (hidden_matrices if is_hidden else other_parameters).append(parameter)
    adamw = torch.optim.AdamW(other_parameters, lr, betas=(momentum, 0.99), weight_decay=0, fused=True)
    return [Muon(hidden_matrices, context, lr, momentum, weight_decay), adamw] if hidden_matrices else [adamw]


def make_discriminator_optimizers(discriminator: nn.Module, context: TrainingContext) -> list[Optimizer]:
    """The weight decay keeps the adversarial gradient from growing during a long run."""
    return make_optimizers(discriminator, context, 0.003, momentum=0.5, weight_decay=0.1)
