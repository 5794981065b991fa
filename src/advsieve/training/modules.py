"""The LightningModules that train classifiers and regressors."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.errors import InputError
from advsieve.images import Pairs
from advsieve.nets.adapter import logits_of
from advsieve.nets.convnet import ConvNet
from advsieve.ops.winograd import QuickConvolutions
from advsieve.smoothing.classifier import Smoothed
from advsieve.training.augment import augment
from advsieve.training.hardening import OverfittingWatch, averaging, pgd_batch, training_batch
from advsieve.training.muon import Muon
from advsieve.training.recipe import Hardening, Recipe

# Over this share of the steps, the rate warms up and a hardening budget grows. At once, either can stall.
_RAMP = 0.2
_ENTROPY = 0.05
# Held-out images that are attacked after each epoch of hardening, and the steps of that.
_WATCHED, _WATCH_STEPS = 256, 7


class Learner(LightningModule):
    """Fits a network by a recipe, and logs each epoch's means under `name/`."""

    # All else that affects what it learns.
    settings: Any = None

    def __init__(self, network: nn.Module, recipe: Recipe, name: str = "classifier") -> None:
        super().__init__()
        self.network, self.recipe, self.name = network, recipe, name

    def prepared(self, images: Tensor, targets: Tensor) -> Tensor:
        return augment(images, self.recipe.shift, self.recipe.flip)

    def measure(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The `loss`, and anything else worth watching."""
        raise NotImplementedError

    def training_step(self, batch: Pairs) -> Tensor:
        images = self.prepared(*batch)
        with QuickConvolutions():
            measures = self.measure(images, batch[1])
        self._log("train", measures, len(images))
        return measures["loss"]

    def validation_step(self, batch: Pairs, index: int) -> None:
        self._log("val", self.measure(*batch), len(batch[1]))

    def _log(self, split: str, measures: dict[str, Tensor], count: int) -> None:
        plain = {f"{split}_{key}": value for key, value in measures.items()}
        named = {
            f"{self.name}/{key}": value
            for key, value in (plain | {"epoch": self.current_epoch + 1.0}).items()
        }
        # The plain names are for a callback that serves every network of a run.
        for values, logged in ((named, True), (plain, False)):
            self.log_dict(
                values,
                logger=logged and None,
                on_step=False,
                on_epoch=True,
                batch_size=count,
                sync_dist=True,
            )

    def on_train_epoch_end(self) -> None:
        if not self.trainer.callback_metrics["train_loss"].isfinite():
            raise InputError(f"Training the {self.name} diverged. Lower its rate, now {self.recipe.rate:g}.")

    def configure_optimizers(self) -> Any:
        recipe, steps = self.recipe, int(self.trainer.estimated_stepping_batches)
        usual: dict[str, Any] = {"lr": recipe.rate, "weight_decay": recipe.weight_decay}
        sgd: dict[str, Any] = usual | {"momentum": 0.9, "nesterov": recipe.one_cycle, "foreach": True}
        filters = [each for part in self.modules() if isinstance(part, ConvNet) for each in part.filters()]
        if recipe.optimizer:
            optimiser = _called(recipe.optimizer, self.parameters(), usual)
        elif recipe.muon and filters:
            others = [each for each in self.parameters() if not any(each is other for other in filters)]
            optimiser = Muon(filters, others, recipe.muon, **sgd)
        else:
            optimiser = torch.optim.SGD(self.parameters(), **sgd)

        def share(step: int) -> float:
            up, down = (step + 1) / steps / _RAMP, (steps - step) / ((1 - _RAMP) * steps)
            return min(up, down, 1) if recipe.one_cycle else 1

        if recipe.scheduler:
            scheduler = _called(
                recipe.scheduler, optimiser, {"total_steps": steps, "T_max": steps, "max_lr": recipe.rate}
            )
        else:
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, share)
        on_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        schedule = {"interval": "epoch", "monitor": "val_loss"} if on_plateau else {"interval": "step"}
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, **schedule}}


class ClassifierModule(Learner):
    """With `hardening`, every batch is attacked at `eps` before it is learnt (Madry et al. 2018)."""

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        name: str = "classifier",
        hardening: Hardening | None = None,
        eps: float = 0.0,
    ) -> None:
        super().__init__(network, recipe, name)
        self.hardening, self.eps = self.settings = hardening, eps
        self.attack_steps = hardening.steps if hardening else 0

    def configure_callbacks(self) -> list[Callback]:
        if self.hardening is None:
            return []
        # The watch comes first, so that it still finds the averaged weights in place.
        watch: list[Callback] = [OverfittingWatch()] if self.hardening.steps == 1 else []
        return watch + ([averaging(self.hardening.average)] if self.hardening.average else [])

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.network, images)

    def prepared(self, images: Tensor, targets: Tensor) -> Tensor:
        if self.hardening is None:
            return super().prepared(images, targets)
        ramp = min(1.0, (self.global_step + 1) / self.trainer.estimated_stepping_batches / _RAMP)
        eps, images = min(1.0, self.eps * self.hardening.eps_scale * ramp), super().prepared(images, targets)
        return training_batch(self.network, images, targets, eps, self.attack_steps, self.hardening.travel)

    def validation_step(self, batch: Pairs, index: int) -> None:
        super().validation_step(batch, index)
        if self.hardening and index * self.recipe.batch_size < _WATCHED:
            budget = Budget("linf", self.eps, rounded=False)
            attacks = {"fgsm": Pgd(budget, 1, 1, random_start=False), "pgd": Pgd(budget, _WATCH_STEPS)}
            for name, attack in attacks.items():
                accuracy = self.measure(pgd_batch(self.network, *batch, attack), batch[1])["accuracy"]
                self._log("val", {f"{name}_accuracy": accuracy}, len(batch[1]))

    def measure(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        loss = F.cross_entropy(logits := self(images), targets, label_smoothing=self.recipe.smoothing)
        return {"loss": loss, "accuracy": (logits.argmax(1) == targets).float().mean()}


class SmoothingModule(Learner):
    """Learns each label from two noisy draws, and to agree on them (Jeong and Shin 2020)."""

    network: Smoothed

    def __init__(self, network: Smoothed, recipe: Recipe, consistency: float) -> None:
        super().__init__(network, recipe, "smoothing")
        self.consistency, self.settings = consistency, (network.sigma, consistency)

    def measure(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        draws = self.network.sampled(images, 2).log_softmax(2)
        mean = draws.logsumexp(0) - math.log(2)
        divergence = (mean.exp() * (mean - draws)).sum(2).mean()
        # Without it, a flat answer would be the easiest way to agree.
        entropy = -(mean.exp() * mean).sum(1).mean()
        loss = F.cross_entropy(draws.flatten(0, 1), targets.repeat(2), label_smoothing=self.recipe.smoothing)
        return {
            "loss": loss + self.consistency * (divergence + _ENTROPY * entropy),
            "accuracy": (draws.argmax(2) == targets).float().mean(),
        }


class RegressorModule(Learner):
    def measure(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(self.network(images), targets)}


class ChanceModule(Learner):
    """For a network whose outputs are the log-odds of several events, given targets in [0, 1]."""

    def measure(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        losses = F.binary_cross_entropy_with_logits(self.network(images), targets, reduction="none")
        return {"loss": losses.sum(1).mean() / targets.shape[1] ** 0.5}


def _called(make: Callable[..., Any], first: Any, usual: dict[str, Any]) -> Any:
    """With those of the `usual` arguments that it takes and was not given."""
    takes = inspect.signature(make, annotation_format=Format.STRING).parameters
    given = getattr(make, "keywords", {})
    return make(first, **{key: value for key, value in usual.items() if key in takes and key not in given})
