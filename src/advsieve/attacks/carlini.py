"""Carlini and Wagner's attack (2017): the smallest change that wins by a margin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.pgd import required_gradient
from advsieve.errors import InputError
from advsieve.nets.adapter import logits_of, margin_against

_MOMENTUM = 0.7
_REWEIGHT = 1.5
_SHRINK = 0.9


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """Minimises distance + c · max(`confidence` − margin, 0), and returns the nearest success.

    The distance is ‖δ‖² for an L2 budget. For L∞ it is the squared excess over τ, which falls below each
    success. Each image's c rises at every step that fails and falls at every one that succeeds, which
    replaces the original's outer search.
    """

    steps: int = 100
    confidence: float = 0.0
    targeted: bool = False

    def __post_init__(self) -> None:
        if self.steps < 1 or self.confidence < 0 or self.budget.norm == "l1":
            raise InputError("CW needs steps ≥ 1, a confidence of 0 or more, and the norm l2 or linf.")

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        def margins(points: Tensor) -> Tensor:
            against = margin_against(logits_of(target, points), labels.clone())
            return -against if self.targeted else against

        size = partial(torch.linalg.vector_norm, dim=(1, 2, 3), keepdim=True)
        current, best, velocity = images.clone(), images.clone(), torch.zeros_like(images)
        nearest = torch.full_like(size(images), torch.inf)
        weight, least = torch.ones_like(nearest), nearest.clone()
        for step in range(self.steps):
            point = self.budget.as_stored(current)
            margin, gradient = required_gradient(margins, point)
            lacking = (self.confidence - margin)[:, None, None, None]
            length = self.budget.length(point - images)
            closer = (lacking < 0) & (length < nearest)
            # Until one reaches the confidence, the best is the one that comes closest.
            best = torch.where(closer | (nearest.isinf() & (lacking < least)), point, best)
            nearest, least = torch.where(closer, length, nearest), torch.minimum(least, lacking)

            change = current - images
            if self.budget.norm == "linf":
                limit = (_SHRINK * nearest).clamp(max=self.budget.radius)
                change = change - change.clamp(-limit, limit)
                gradient = gradient.sign()
            weight = torch.where(lacking < 0, weight / _REWEIGHT, weight * _REWEIGHT).clamp(1 / 8, 8)
            towards = weight * gradient / size(gradient).clamp(min=1e-30)
            heading = (towards - change / size(change).clamp(min=1e-30)) / (weight + 1)
            velocity = torch.lerp(heading, velocity, _MOMENTUM)
            # Steps grow until the first success, and then anneal in proportion to the change.
            reach = size(current - images).clamp(min=math.sqrt(images[0].numel()) / 255 / 8)
            annealed = 0.02 + 0.2 * (1 + math.cos(math.pi * step / self.steps))
            pace = reach * torch.where(nearest.isinf(), 0.5, annealed)
            current = (current + pace * velocity).clamp(0, 1)
            if self.budget.norm == "linf":
                current = images + self.budget.project(current - images)
        return best
