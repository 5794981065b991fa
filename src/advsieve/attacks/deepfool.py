"""DeepFool (Moosavi-Dezfooli et al. 2016): step across the nearest linearised boundary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.pgd import required_gradient
from advsieve.errors import InputError
from advsieve.nets.adapter import logits_of

_BISECTIONS = 14
# The most grey levels that a step is stretched to, where pixels round away or saturate.
_MOST_STRETCH = 1000.0


@dataclass(frozen=True)
class DeepFool(Attack):
    """Each image has its own `rivals`, its likeliest wrong classes, so the batch does not matter."""

    steps: int = 50
    rivals: int = 9
    overshoot: float = 0.02
    targeted: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if min(self.steps, self.rivals) < 1 or self.overshoot < 0:
            raise InputError("DeepFool needs steps and rivals of at least 1, and an overshoot of 0 or more.")

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        logits = logits_of(target, images)
        others = logits.scatter(1, labels[:, None], -torch.inf)
        classes = torch.cat([labels[:, None], others.topk(min(self.rivals, logits.shape[1] - 1)).indices], 1)
        current, live = images.clone(), torch.nonzero(logits.argmax(1) == labels)[:, 0]

        def leads(points: Tensor) -> Tensor:
            chosen = logits_of(target, points).gather(1, classes[live])
            return chosen[:, 1:] - chosen[:, :1]

        for _ in range(self.steps):
            if not len(live):
                break
            lead, normals = required_gradient(leads, current[live])
            nearest = (-lead / normals.flatten(2).norm(dim=2).clamp(min=1e-20)).argmin(1)
            rows = torch.arange(len(live), device=live.device)
            gap = -lead[rows, nearest] * (1 + self.overshoot) + 1e-4
            current[live] = self._cross(current[live], normals[rows, nearest], gap[:, None, None, None])
            live = live[logits_of(target, current[live]).argmax(1) == labels[live]]
        return current

    def _cross(self, points: Tensor, normals: Tensor, gap: Tensor) -> Tensor:
        """The shortest step along the normal that closes the gap once it is clipped and rounded."""
        exact = normals * gap / normals.square().sum((1, 2, 3), keepdim=True).clamp(min=1e-30)
        # A step far below half a grey level would round to nothing.
        largest = exact.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
        low = torch.ones_like(gap)
        high = (_MOST_STRETCH / 255 / largest).clamp(min=2)
        for _ in range(_BISECTIONS):
            middle = (low * high).sqrt()
            moved = self.budget.as_stored(points + middle * exact)
            closed = ((moved - points) * normals).sum((1, 2, 3), keepdim=True) >= gap
            low, high = torch.where(closed, low, middle), torch.where(closed, middle, high)
        return self.budget.as_stored(points + high * exact)
