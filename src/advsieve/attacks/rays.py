"""RayS (Chen and Gu 2020): an L∞ attack that asks for labels alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.errors import InputError
from advsieve.nets.adapter import logits_of

_BISECTIONS = 6


@dataclass(frozen=True)
class RayS(Attack):
    """Flips the signs of ever smaller blocks, and keeps a flip that brings the boundary nearer.

    An image stops once the boundary is within the budget, which it then uses in full.
    """

    rung = "queries"
    queries: int = 2000
    targeted: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.queries < 1 or self.budget.norm != "linf":
            raise InputError("RayS needs at least 1 query, and the norm linf.")

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        def fools(rows: Tensor, signs: Tensor, radius: Tensor) -> Tensor:
            asked[rows] += 1
            tried = (images[rows] + radius[:, None, None, None] * signs).clamp(0, 1)
            return logits_of(target, tried).argmax(1) != labels[rows]

        best, nearest, asked = torch.ones_like(images), images.new_ones(len(images)), torch.zeros_like(labels)
        for block in _blocks(images[0].numel()):
            live = torch.nonzero((nearest > self.budget.radius) & (asked < self.queries))[:, 0]
            if not len(live):
                break
            signs = best[live].contiguous()
            signs.view(len(live), -1)[:, block] *= -1
            kept = fools(live, signs, nearest[live])
            live, signs = live[kept], signs[kept]
            # Most gains are small, so the search is on a logarithmic scale of the gain.
            low, high = torch.full_like(nearest[live], 1e-3), torch.ones_like(nearest[live])
            gain = torch.zeros_like(low)
            for _ in range(_BISECTIONS if len(live) else 0):
                middle = (low * high).sqrt()
                still = fools(live, signs, nearest[live] * (1 - middle))
                low, high, gain = (
                    middle.where(still, low),
                    high.where(still, middle),
                    middle.where(still, gain),
                )
            best[live], nearest[live] = signs, nearest[live] * (1 - gain)
        return (images + self.budget.radius * best).clamp(0, 1)


def _blocks(values: int) -> Iterator[slice]:
    """The whole, then halves, then quarters, and from single values back to the whole."""
    for level in count():
        size = -(-values // 2 ** (level % (values.bit_length() + 1)))
        yield from (slice(start, start + size) for start in range(0, values, size))
