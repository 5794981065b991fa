"""Training a network once: the result is stored, and an interrupted run goes on from its last epoch."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint

from advsieve.images import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import from_first_process
from advsieve.loops.store import Store, fingerprint, packed
from advsieve.ops.devices import in_eval_mode, placed
from advsieve.training.data import ImageDataModule
from advsieve.training.modules import Learner


def seeded[Network: torch.nn.Module](build: Callable[[], Network], seed: int) -> Network:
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


class _LastEpoch(Checkpoint):
    """Lightning's checkpoint, kept in the store. Other runs share that, and Lightning's own writes are not
    safe from them.
    """

    def __init__(self, store: Store, key: str, scratch: Path) -> None:
        self.store, self.key, self.path = store, key, scratch / "last.ckpt"

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        if trainer.is_global_zero:
            content = torch.frombuffer(bytearray(self.path.read_bytes()), dtype=torch.uint8)
            self.store.put(
                "epochs", self.key, {"checkpoint": content, "done": torch.tensor(trainer.current_epoch + 1)}
            )


def train(
    runtime: Runtime, learner: Learner, data: Pairs, validation: Pairs, precision: str = "32-true"
) -> None:
    """Train the learner's network in place and leave it in eval mode, or load the stored result."""
    network, name, store = learner.network, learner.name, runtime.store
    settings = learner.recipe, learner.settings, runtime.identity
    key = fingerprint(network, settings, data, runtime.seed, precision, runtime.processes)
    # Not under its name, so that a hardened classifier also serves as a companion.
    if state := from_first_process(runtime, lambda: store.get("networks", key)):
        runtime.say(f"Reusing the trained {name} network.")
    else:
        module = ImageDataModule(data, validation, learner.recipe.batch_size, runtime.seed)
        with TemporaryDirectory() as scratch, placed(None, network), torch.random.fork_rng():
            last, resumed = _LastEpoch(store, key, Path(scratch)), None
            callbacks = [SeedEachEpoch(runtime.seed), *[last] * (store.folder is not None)]
            trainer = runtime.trainer(name, callbacks, max_epochs=learner.recipe.epochs, precision=precision)
            # The first process's, since other nodes have other disks.
            if kept := from_first_process(runtime, lambda: store.get("epochs", key)):
                runtime.say(f"Going on with the {name} network after epoch {int(kept['done'])}.")
                (resumed := last.path).write_bytes(kept["checkpoint"].numpy().data)
            with runtime.running(trainer, f"Training the {name} network"):
                trainer.fit(learner.train(), datamodule=module, ckpt_path=resumed, weights_only=True)
            # Batch statistics differ a little between processes, and all must go on with one network.
            state = trainer.strategy.broadcast(packed(network.state_dict()))
        network.zero_grad()
        if runtime.leads:
            store.put("networks", key, state)
            store.drop("epochs", key)
    network.load_state_dict(state)
    in_eval_mode(network)
