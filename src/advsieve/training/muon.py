"""Orthogonalised momentum (Muon; Jordan et al. 2024), which learns more in an epoch than plain SGD."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# Three rounds of this odd quintic bring all but the least singular values near 1.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 3
_MOMENTUM = 0.7


def orthogonalised(matrix: Tensor) -> Tensor:
    """Roughly U Vᵀ, for a `matrix` U S Vᵀ."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = _QUINTIC[0] * matrix + (_QUINTIC[1] * gram + _QUINTIC[2] * gram @ gram) @ matrix
    return matrix


class Muon(torch.optim.SGD):
    """Muon at `filter_rate` for convolutions' `filters`, and SGD for the `others`.

    The filters are held at unit length on average, so batch normalisation must follow each. torch's own
    Muon takes no filters, and works in bfloat16, which many processors lack.
    """

    def __init__(
        self, filters: Iterable[Tensor], others: Iterable[Tensor], filter_rate: float, **sgd: Any
    ) -> None:
        plain: dict[str, Any] = {"lr": filter_rate, "momentum": 0, "nesterov": False, "weight_decay": 0}
        groups: list[dict[str, Any]] = [{"params": list(others)}, {"params": list(filters), **plain}]
        super().__init__(groups, **sgd)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad(), torch.autocast(self.param_groups[1]["params"][0].device.type, enabled=False):
            for filters in self.param_groups[1]["params"]:
                velocity = self.state[filters].setdefault("velocity", torch.zeros_like(filters))
                ahead = filters.grad + _MOMENTUM * velocity.mul_(_MOMENTUM).add_(filters.grad)
                filters.grad.copy_(orthogonalised(ahead.flatten(1)).view(filters.shape))
                filters.mul_(len(filters) ** 0.5 / filters.norm())
        super().step()
        return loss
