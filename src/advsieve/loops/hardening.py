"""Adversarial training (Madry et al. 2018): every batch is attacked before it is learnt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.classify import eval_mode
from advsieve.errors import InputError
from advsieve.loops.training import ClassifierModule, Recipe

# The budget grows from 0 over this share of the training, since at full size at once it can stall.
_RAMP = 0.2


@dataclass(frozen=True)
class Hardening:
    """PGD of `steps` steps that add up to `travel` budgets, at `eps_scale` times ε."""

    steps: int
    travel: float = 2.5
    eps_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.steps < 1 or min(self.travel, self.eps_scale) <= 0:
            raise InputError("Hardening needs steps of at least 1, and a positive travel and eps_scale.")


class HardenedModule(ClassifierModule):
    def __init__(
        self,
        name: str,
        network: nn.Module,
        recipe: Recipe,
        report: Callable[[Mapping[str, float]], None],
        hardening: Hardening,
        eps: float,
    ) -> None:
        super().__init__(name, network, recipe, report)
        self.hardening, self.eps = hardening, eps
        self.settings = recipe, hardening, eps

    def prepared(self, images: Tensor, targets: Tensor) -> Tensor:
        ramp = min(1.0, self.done / _RAMP)
        budget = Budget("linf", min(1.0, self.eps * self.hardening.eps_scale * ramp), rounded=False)
        generators = [np.random.default_rng(int(torch.randint(2**62, ())))] * len(images)
        attack = Pgd(budget, self.hardening.steps, self.hardening.travel)
        with eval_mode(self.network):
            return attack(self.network, super().prepared(images, targets), targets, generators)
