"""Projected gradient descent. FGSM is its one-step case."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.errors import InputError
from advsieve.images import is_small
from advsieve.nets.adapter import logits_of

_NUDGE = 0.5 / 255


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log(P(other classes) / P(label)).

    It rises with the cross-entropy and has the same gradient direction, but does not round to a
    zero gradient when the classifier is very sure.
    """
    others = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return others - logits.gather(1, labels[:, None])[:, 0]


def gradient_of(function: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor | None]:
    """A function's N or N×K values, and their N×C×H×W or N×K×C×H×W gradients if it has any.

    A root or a power has no useful slope at black or white, nor has an edge's length on a flat patch. Such
    an image gets the gradient of a point beside it. One whose value is not a number gets none.
    """
    values, gradient = _differentiate(function, images)
    if gradient is None:
        return values, None
    if (stuck := _stuck(images, gradient)).any():
        jitter = torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(0)).to(images) - 0.5
        beside = _differentiate(function, images.clamp(_NUDGE, 1 - _NUDGE) + _NUDGE * jitter)[1]
        gradient[stuck] = beside[stuck]  # type: ignore[index]
        gradient[~values.reshape(len(images), -1).isfinite().all(1)] = 0
    return values, gradient[:, 0] if values.ndim == 1 else gradient


def _differentiate(function: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor | None]:
    # Both switches are needed inside Lightning's evaluation loop.
    with torch.inference_mode(False), torch.enable_grad():
        images = images.detach().clone().requires_grad_()
        values = function(images)
        columns = values.reshape(len(images), -1).unbind(1) if values.requires_grad else ()
        gradients = [
            torch.autograd.grad(each.sum(), images, retain_graph=each is not columns[-1], allow_unused=True)[
                0
            ]
            for each in columns
        ]
    return values.detach(), None if not gradients or gradients[0] is None else torch.stack(gradients, dim=1)


def _stuck(images: Tensor, gradient: Tensor) -> Tensor:
    """The images whose gradient is not finite, or is zero on all their black or on all their white."""
    sizes, pixels = gradient.flatten(2).abs().sum(1), images.detach().flatten(1)
    stuck = ~sizes.sum(1).isfinite()
    if sizes.amin() > 0:
        return stuck
    for end in (pixels == 0, pixels == 1):
        stuck |= end.any(1) & ((sizes * end).sum(1) == 0)
    return stuck


def required_gradient(function: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    """As `gradient_of`, for an attack that cannot do without."""
    values, gradient = gradient_of(function, images)
    if gradient is None:
        raise InputError(
            "The classifier has no gradient to attack. Remove any detach() or no_grad in it, "
            "or use advsieve.audit, which works round it."
        )
    if not gradient.sum().isfinite():
        raise InputError(
            "The classifier's gradient is NaN or infinite, so an attack would look weaker than it is. Look "
            "for a root, logarithm or division at 0, even in a branch that torch.where does not take."
        )
    return values, gradient


@dataclass(frozen=True)
class Pgd(Attack):
    """`steps` steps whose lengths add up to `travel` times the budget, or of length `stride` each.

    `half` takes the gradients in bfloat16, which serves for making training data.
    """

    steps: int = 40
    travel: float = 2.5
    random_start: bool = True
    targeted: bool = False
    half: bool = False
    stride: float | None = None

    def __post_init__(self) -> None:
        if self.steps < 1 or min(self.travel, self.stride or 1) <= 0:
            raise InputError(f"An attack needs steps ≥ 1 and travel > 0, not {self.steps} and {self.travel}.")

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        start = torch.zeros_like(images)
        if self.random_start:
            start = torch.stack([self.budget.draw(each, images.shape[1:]) for each in generators]).to(images)

        def loss(current: Tensor) -> Tensor:
            with torch.autocast(images.device.type, torch.bfloat16) if self.half else nullcontext():
                logits = logits_of(target, current)
            # Cloned, since a tensor made in inference mode cannot be saved for the backward pass.
            against = log_odds_against(logits, labels.clone())
            return -against if self.targeted else against

        current, step = (
            self.budget.moved(images, images, start),
            self.budget.radius * self.travel / self.steps,
        )
        step = self.stride or step
        for _ in range(self.steps):
            gradient = required_gradient(loss, current)[1]
            current = self.budget.moved(images, current, step * self.budget.steepest(gradient))
        return current


def short_pgd(eps: float, shape: Sequence[int]) -> Pgd:
    """Enough to leave an attack's traces in C×H×W images."""
    return Pgd(Budget("linf", eps), 8 if is_small(shape) else 4)
