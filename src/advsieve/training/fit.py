"""Training a network once: the result is stored, and an interrupted run goes on from its last epoch."""

from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

from advsieve.images import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import from_first_process
from advsieve.loops.store import fingerprint, packed
from advsieve.ops.devices import Network, in_eval_mode, placed
from advsieve.training.data import ImageDataModule
from advsieve.training.modules import Learner


def seeded(build: Callable[[], Network], seed: int) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build()


class SeedEachEpoch(Callback):
    """So that a resumed run draws what an unbroken one would."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, _: Any) -> None:
        entropy = [self.seed, trainer.current_epoch, trainer.global_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class _LastEpoch(ModelCheckpoint):
    """A class of its own, so that Lightning keeps its state apart from that of the user's checkpoints."""


def train(
    runtime: Runtime, learner: Learner, data: Pairs, validation: Pairs, precision: str = "32-true"
) -> None:
    """Train the learner's network in place and leave it in eval mode, or load the stored result."""
    network, name, store = learner.network, learner.name, runtime.store
    settings = (
        learner.recipe,
        getattr(learner, "hardening", None),
        getattr(learner, "eps", 0),
        runtime.identity,
    )
    key = fingerprint(network, settings, data, runtime.seed, precision, runtime.processes)
    if state := from_first_process(runtime, lambda: store.get(name, key)):
        runtime.say(f"Reusing the trained {name} network.")
    else:
        last = store.place("epochs", key, ".ckpt")
        callbacks: list[Callback] = [SeedEachEpoch(runtime.seed)]
        if last:
            callbacks.append(
                _LastEpoch(last.parent, last.stem, enable_version_counter=False, save_on_train_epoch_end=True)
            )
        trainer = runtime.trainer(name, callbacks, max_epochs=learner.recipe.epochs, precision=precision)
        module = ImageDataModule(data, validation, learner.recipe.batch_size, runtime.seed)
        with TemporaryDirectory() as scratch, placed(None, network), torch.random.fork_rng():
            resumed = _resumed(runtime, name, last, Path(scratch))
            with runtime.running(trainer, f"Training the {name} network"):
                trainer.fit(learner.train(), datamodule=module, ckpt_path=resumed, weights_only=True)
            # Batch statistics differ a little between processes, and all must go on with one network.
            state = trainer.strategy.broadcast(packed(network.state_dict()))
        network.zero_grad()
        if runtime.leads:
            store.put(name, key, state)
            if last:
                last.unlink(missing_ok=True)
    network.load_state_dict(state)
    in_eval_mode(network)


def _resumed(runtime: Runtime, name: str, last: Path | None, scratch: Path) -> Path | None:
    """A copy of the first process's checkpoint, if it has a sound one. Other nodes have other disks."""

    def read() -> tuple[bytes, int] | None:
        with suppress(Exception):
            content = last.read_bytes()  # type: ignore[union-attr]
            return content, torch.load(BytesIO(content), "cpu", weights_only=True)["epoch"] + 1
        return None

    if not (found := from_first_process(runtime, read)):
        return None
    runtime.say(f"Going on with the {name} network after epoch {found[1]}.")
    (scratch / "last.ckpt").write_bytes(found[0])
    return scratch / "last.ckpt"
