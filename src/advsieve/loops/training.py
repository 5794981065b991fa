"""The LightningModules that train classifiers and λ regressors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from advsieve.classify import device_of
from advsieve.data.augment import augment
from advsieve.errors import InputError
from advsieve.loops.datamodule import ImageData, Pairs
from advsieve.loops.runtime import Runtime
from advsieve.store import fingerprint, packed


@dataclass(frozen=True)
class Recipe:
    """SGD with momentum 0.9. `one_cycle` warms the rate up and anneals it; otherwise it is constant."""

    epochs: int
    batch_size: int
    rate: float
    one_cycle: bool = False
    weight_decay: float = 0.0
    shift: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        if (
            min(self.epochs, self.batch_size) < 1
            or not self.rate > 0
            or min(self.weight_decay, self.shift) < 0
        ):
            raise InputError(
                "Training needs epochs and batch_size of at least 1, a positive rate, and nothing negative."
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
        measures = self.measure(self.network(images), targets)
        named = {f"{self.name}/{split}_{key}": value for key, value in measures.items()}
        self.log_dict(named, on_step=False, on_epoch=True, batch_size=len(images), sync_dist=True)
        return measures["loss"]

    def on_train_epoch_end(self) -> None:
        means = {key: float(value) for key, value in self.trainer.callback_metrics.items()}
        if not torch.tensor(means[f"{self.name}/train_loss"]).isfinite():
            raise InputError(f"Training the {self.name} diverged. Lower its rate, now {self.recipe.rate:g}.")
        self.report(means | {f"{self.name}/epoch": self.current_epoch + 1})

    def configure_optimizers(self) -> Any:
        recipe = self.recipe
        optimiser = torch.optim.SGD(
            self.parameters(),
            recipe.rate,
            0.9,
            weight_decay=recipe.weight_decay,
            nesterov=recipe.one_cycle,
            foreach=True,
        )
        if not recipe.one_cycle:
            return optimiser
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / (0.2 * steps), (steps - step) / (0.8 * steps), 1)
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class ClassifierModule(Learner):
    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        loss = F.cross_entropy(outputs, targets, label_smoothing=0.1)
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
    state = runtime.store.get(learner.name, key)
    if state is None:
        share = -(-len(train[0]) // runtime.processes)
        # The recipe's batch is shared out, so that more devices take the same steps.
        batch_size = min(max(1, recipe.batch_size // runtime.processes), share)
        steps, home = recipe.epochs * (share // batch_size), device_of(network, torch.device("cpu"))
        with (
            runtime.trainer(
                f"Training the {learner.name} network", steps, max_epochs=recipe.epochs, precision=precision
            ) as trainer,
            torch.random.fork_rng(),
        ):
            torch.manual_seed(runtime.seed + trainer.global_rank)
            trainer.fit(learner.train(), datamodule=ImageData(train, validation, batch_size))
        # Batch statistics differ a little between processes, and all must go on with one network.
        state = trainer.strategy.broadcast(packed(network.state_dict()))
        network.to(home).zero_grad()
        if trainer.is_global_zero:
            runtime.store.put(learner.name, key, state)
    else:
        runtime.say(f"Reusing the trained {learner.name} network.")
    network.load_state_dict(state)
    network.eval()
