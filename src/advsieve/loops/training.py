"""The LightningModules that train classifiers and λ regressors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from advsieve.classify import device_of, logits_of
from advsieve.data.augment import augment
from advsieve.errors import InputError
from advsieve.loops.datamodule import ImageData, Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import stored_for_all
from advsieve.store import Tensors, fingerprint, packed


@dataclass(frozen=True)
class Recipe:
    """SGD with momentum 0.9. `one_cycle` warms the rate up and anneals it; otherwise it is constant.

    `smoothing` is a classifier's label smoothing.
    """

    epochs: int
    batch_size: int
    rate: float
    one_cycle: bool = False
    weight_decay: float = 0.0
    shift: int = 0
    flip: bool = False
    smoothing: float = 0.1

    def __post_init__(self) -> None:
        if (
            min(self.epochs, self.batch_size) < 1
            or not self.rate > 0
            or min(self.weight_decay, self.shift) < 0
            or not 0 <= self.smoothing < 1
        ):
            raise InputError(
                "Training needs epochs and batch_size of at least 1, a positive rate, smoothing below 1, "
                "and nothing negative."
            )


class Learner(LightningModule):
    """Fits a network by SGD, and reports each epoch's means under `name/`."""

    def __init__(
        self, name: str, network: nn.Module, recipe: Recipe, report: Callable[[Mapping[str, float]], None]
    ) -> None:
        super().__init__()
        self.name, self.network, self.recipe, self.report = name, network, recipe, report
        # All but the network and the data that affects the result.
        self.settings: tuple[Any, ...] = (recipe,)
        self.seed, self.first_epoch = 0, 0
        self.done = 0.0  # the share of all the steps
        self.momentum: Tensors = {}
        self.keep: Callable[[], None] = lambda: None

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def prepared(self, images: Tensor, targets: Tensor) -> Tensor:
        return augment(images, self.recipe.shift, self.recipe.flip)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The `loss`, and anything else worth watching."""
        raise NotImplementedError

    def training_step(self, batch: Pairs) -> Tensor:
        return self._step("train", self.prepared(*batch), batch[1])

    def validation_step(self, batch: Pairs) -> None:
        self._step("val", *batch)

    def _step(self, split: str, images: Tensor, targets: Tensor) -> Tensor:
        measures = self.measure(self(images), targets)
        named = {f"{self.name}/{split}_{key}": value for key, value in measures.items()}
        self.log_dict(named, on_step=False, on_epoch=True, batch_size=len(images), sync_dist=True)
        return measures["loss"]

    def on_train_epoch_end(self) -> None:
        means = {key: float(value) for key, value in self.trainer.callback_metrics.items()}
        if not torch.tensor(means[f"{self.name}/train_loss"]).isfinite():
            raise InputError(f"Training the {self.name} diverged. Lower its rate, now {self.recipe.rate:g}.")
        self.report(means | {f"{self.name}/epoch": self.epoch + 1})
        if self.epoch + 1 < self.recipe.epochs:
            self.keep()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        recipe = self.recipe
        optimiser = torch.optim.SGD(
            self.parameters(),
            recipe.rate,
            0.9,
            weight_decay=recipe.weight_decay,
            nesterov=recipe.one_cycle,
            foreach=True,
        )
        for name, parameter in self.network.named_parameters():
            if name in self.momentum:
                optimiser.state[parameter]["momentum_buffer"] = self.momentum[name].to(parameter.device)
        return optimiser

    def on_train_epoch_start(self) -> None:
        # Each epoch has its own stream, so that a resumed run draws what an unbroken one would.
        torch.manual_seed(
            int(np.random.SeedSequence([self.seed, self.epoch, self.global_rank]).generate_state(1)[0])
        )

    def on_train_batch_start(self, batch: Pairs, index: int) -> None:
        steps = self.trainer.num_training_batches
        step, total = self.epoch * steps + index, self.recipe.epochs * steps
        self.done = (step + 1) / total
        if self.recipe.one_cycle:
            share = min(self.done / 0.2, (total - step) / (0.8 * total), 1)
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.recipe.rate * share

    @property
    def epoch(self) -> int:
        return self.first_epoch + self.current_epoch

    def snapshot(self) -> Tensors:
        """All that training needs to go on after this epoch."""
        state = self.trainer.optimizers[0].state
        momentum = {
            f"momentum.{name}": state[each]["momentum_buffer"]
            for name, each in self.network.named_parameters()
            if each in state
        }
        return (
            self.network.state_dict(prefix="network.") | momentum | {"epochs": torch.tensor(self.epoch + 1)}
        )

    def restore(self, snapshot: Tensors) -> None:
        network, self.momentum = (
            {name.removeprefix(prefix): t for name, t in snapshot.items() if name.startswith(prefix)}
            for prefix in ("network.", "momentum.")
        )
        self.network.load_state_dict(network)
        self.first_epoch = int(snapshot["epochs"])


class ClassifierModule(Learner):
    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.network, images)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        loss = F.cross_entropy(outputs, targets, label_smoothing=self.recipe.smoothing)
        return {"loss": loss, "accuracy": (outputs.argmax(1) == targets).float().mean()}


class RegressorModule(Learner):
    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(outputs, targets)}


def fit(
    runtime: Runtime, learner: Learner, train: Pairs, validation: Pairs, precision: str = "32-true"
) -> None:
    """Train the learner's network in place and leave it in eval mode, or load the stored result."""
    network, recipe = learner.network, learner.recipe
    key = fingerprint(network, *learner.settings, train, runtime.seed, precision, runtime.processes)
    state = stored_for_all(runtime, learner.name, key)
    if state is None:
        if snapshot := stored_for_all(runtime, "epochs", key):
            learner.restore(snapshot)
            runtime.say(f"Going on with the {learner.name} network after epoch {learner.first_epoch}.")
        if runtime.leads and runtime.store.folder:
            learner.keep = lambda: runtime.store.put("epochs", key, learner.snapshot())
        # The recipe's batch is shared out, so that more devices take the same steps.
        share = max(1, min(recipe.batch_size, len(train[0])) // runtime.processes)
        steps, epochs = (
            max(1, len(train[0]) // (share * runtime.processes)),
            recipe.epochs - learner.first_epoch,
        )
        data = ImageData(train, validation, share, steps, runtime.seed, learner.first_epoch)
        learner.seed, home = runtime.seed, device_of(network, torch.device("cpu"))
        options: dict[str, Any] = {
            "max_epochs": epochs,
            "precision": precision,
            "use_distributed_sampler": False,
        }
        with (
            runtime.trainer(f"Training the {learner.name} network", steps * epochs, **options) as trainer,
            torch.random.fork_rng(),
        ):
            trainer.fit(learner.train(), datamodule=data)
        # Batch statistics differ a little between processes, and all must go on with one network.
        state = trainer.strategy.broadcast(packed(network.state_dict()))
        network.to(home).zero_grad()
        if trainer.is_global_zero:
            runtime.store.put(learner.name, key, state)
            runtime.store.remove("epochs", key)
    else:
        runtime.say(f"Reusing the trained {learner.name} network.")
    network.load_state_dict(state)
    network.eval()
