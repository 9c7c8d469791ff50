"""Muon: momentum with each matrix's update made orthogonal (Jordan et al., 2024).

`torch.optim.Muon` always multiplies in bf16, which takes three quarters of a training step on a CPU without it.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)  # of the Newton-Schulz iteration
_ADAMW_RMS = 0.2  # the typical size of AdamW's update


class Muon(torch.optim.Optimizer):
    """Its update is scaled to AdamW's, so both take the same rates. It multiplies in `dtype`."""

    def __init__(self, groups: Iterable[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 1e-3, "weight_decay": 0.0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                momentum = state["momentum_buffer"].lerp_(parameter.grad, 1 - _MOMENTUM)
                nesterov = parameter.grad.lerp(momentum, _MOMENTUM)
                rate = group["lr"] * _ADAMW_RMS * math.sqrt(max(parameter.shape))
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(_orthogonalize(nesterov.to(self.dtype)), alpha=-rate)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Returns the matrix with each of its singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
