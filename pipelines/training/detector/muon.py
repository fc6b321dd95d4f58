"""Muon for convolutions too, and inside a CUDA graph. torch's own takes only matrices, and one at a time."""

from typing import Any

import torch
from torch import Tensor

from ....models.precision import fast_dtype

_MOMENTUM = 0.95
_NEWTON_SCHULZ, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_ADAM_RMS = 0.2  # steps are as large as AdamW's at the same rate


def _matrix(weight: Tensor) -> Tensor:
    """A view. A convolution's weight must have its channels last."""
    return weight.movedim(1, -1).view(len(weight), -1)


def _orthogonal(matrices: Tensor) -> Tensor:
    is_tall, (a, b, c) = matrices.shape[1] > matrices.shape[2], _NEWTON_SCHULZ
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(fast_dtype(x.device))
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    """The weights of a group have one shape. Its `lr` is a tensor."""

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, state = group["params"], self.state[group["params"][0]]
            gradients = torch.stack([weight.grad.movedim(1, -1).flatten(1) for weight in weights])
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            change = _orthogonal(gradients.lerp_(state["momentum"].lerp_(gradients, 1 - _MOMENTUM), _MOMENTUM))
            matrices, size = list(map(_matrix, weights)), _ADAM_RMS * max(change.shape[1:]) ** 0.5
            change = (torch.stack(matrices) * group["weight_decay"]).add_(change, alpha=size)
            torch._foreach_sub_(matrices, change.mul_(group["lr"]).unbind())
