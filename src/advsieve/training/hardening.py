"""The attack that adversarial training learns from, and what keeps that training from going wrong."""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import WeightAveraging
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd, log_odds_against, required_gradient
from advsieve.errors import InputError
from advsieve.nets.adapter import logits_of
from advsieve.ops.devices import eval_mode

# The one step starts from noise of this many budgets, and is not clipped (N-FGSM; de Jorge et al. 2022).
_NOISE = 2
_SAFE_STEPS = 3
# Overfitting is catastrophic where many steps leave under this share of what one step leaves, by this gap.
_KEPT_SHARE, _GAP = 0.5, 0.15


def pgd_batch(network: nn.Module, images: Tensor, labels: Tensor, attack: Pgd) -> Tensor:
    generators = [np.random.default_rng(int(torch.randint(2**62, ())))] * len(images)
    with eval_mode(network):
        return attack(network, images, labels, generators)


def training_batch(
    network: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int, travel: float
) -> Tensor:
    if steps > 1:
        return pgd_batch(network, images, labels, Pgd(Budget("linf", eps, rounded=False), steps, travel))
    start = (images + torch.empty_like(images).uniform_(-_NOISE * eps, _NOISE * eps)).clamp(0, 1)
    gradient = required_gradient(lambda each: log_odds_against(logits_of(network, each), labels), start)[1]
    return (start + eps * gradient.sign()).clamp(0, 1)


def averaging(share: float) -> Callback:
    """Weights averaged over about the last `share` of the steps so far."""

    def average(mean: Tensor, latest: Tensor, count: Tensor | int) -> Tensor:
        return mean + (latest - mean) / (1 + share * count) if mean.is_floating_point() else latest

    return WeightAveraging(avg_fn=average)


class OverfittingWatch(Callback):
    """Notices a network that has learnt to beat the one-step attack alone, on held-out images.

    Training then goes on with more steps. If it ends that way, the most robust earlier epoch is kept.
    """

    def __init__(self) -> None:
        self.state: dict[str, Any] = {"noticed": False, "overfit": False, "best": -1.0, "weights": None}

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if self.state["noticed"]:
            module.attack_steps = max(module.attack_steps, _SAFE_STEPS)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        one, many = (float(trainer.callback_metrics[f"val_{key}_accuracy"]) for key in ("fgsm", "pgd"))
        self.state["overfit"] = many < _KEPT_SHARE * one and one - many > _GAP
        if self.state["overfit"]:
            self.state["noticed"] = True
            module.print(
                f"Catastrophic overfitting in epoch {trainer.current_epoch + 1}: one step leaves {one:.0%} "
                f"right, and PGD {many:.0%}. From now on the attack takes more steps."
            )
        elif many > self.state["best"]:
            weights = {name: each.cpu().clone() for name, each in module.state_dict().items()}
            self.state |= {"best": many, "weights": weights}

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.state["overfit"]:
            return
        if self.state["weights"] is None:
            raise InputError(
                "Hardening overfitted its attack in every epoch, so the network is not robust. Raise "
                "hardening.steps or the epochs, or lower eps."
            )
        module.load_state_dict(self.state["weights"])
