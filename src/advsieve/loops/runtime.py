"""Where and how loops run."""

import logging
import os
import signal
import sys
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from tqdm import tqdm

from advsieve.errors import InputError
from advsieve.loops.store import Store
from advsieve.ops.devices import device_of, has_bfloat16

# One process may work long while the others wait. A dead one is noticed by its closed connections.
_PATIENCE = timedelta(days=1)
# These are for training. In the loop they would drop images, round the verdicts or rule out gradients.
_NOT_IN_THE_LOOP = (
    "fast_dev_run",
    "overfit_batches",
    "limit_test_batches",
    "inference_mode",
    "use_distributed_sampler",
)


@dataclass(frozen=True)
class Runtime:
    """`options` makes the arguments of a Lightning Trainer, afresh for each. `identity` stands for them in
    the store. `precision` is for training alone: judged attacks and verdicts do not depend on it.
    """

    accelerator: Any = "auto"
    options: Callable[[], dict[str, Any]] = dict
    identity: Any = None
    precision: str = "auto"
    progress: bool = True
    seed: int = 0
    store: Store = field(default_factory=lambda: Store(None))
    loggers: Sequence[Logger] = ()

    @classmethod
    def beside(cls, network: nn.Module, seed: int, progress: bool) -> Self:
        """One process on the network's own device, keeping nothing on disk."""
        device = device_of(network, torch.device("cpu"))
        accelerator, devices = ("cuda", [device.index]) if device.type == "cuda" else ("cpu", 1)
        return cls(accelerator, lambda: {"devices": devices}, progress=progress, seed=seed)

    @cached_property
    def loop(self) -> Trainer:
        """The one Trainer of all that is not training."""
        return self.trainer(None, inference_mode=False)

    @property
    def device(self) -> torch.device:
        return self.loop.strategy.root_device

    @property
    def processes(self) -> int:
        return self.loop.world_size

    @property
    def leads(self) -> bool:
        """Whether this process reports. A lone one does, even inside someone else's distributed job."""
        return self.loop.is_global_zero

    def say(self, message: str) -> None:
        if self.progress and self.leads:
            print(message, file=sys.stderr, flush=True)

    def training_precision(self) -> str:
        if self.precision != "auto":
            return self.precision
        return "bf16-mixed" if has_bfloat16(self.device.type) else "32-true"

    @property
    def half(self) -> bool:
        """Whether attacks that only make training data may use bfloat16."""
        return self.training_precision() == "bf16-mixed"

    def trainer(self, network: str | None, callbacks: Sequence[Callback] = (), **usual: Any) -> Trainer:
        """For training the named `network`, or with None for the loop. The user's options come last."""
        given = {key: each for key, each in self.options().items() if network or key not in _NOT_IN_THE_LOOP}
        # A callback that monitors `classifier/val_loss` is for that network alone.
        own = [
            each
            for each in given.pop("callbacks", ())
            if (getattr(each, "monitor", None) or "").rpartition("/")[0] in ("", network)
        ]
        keeps = given.get("enable_checkpointing", True)
        own += [each for each in callbacks if keeps or not isinstance(each, Checkpoint)]
        loggers = [*(self.loggers if network else ()), *filter(None, [given.pop("logger", None)])]
        # Nothing is ever in it. Under SLURM, Lightning would load any hpc_ckpt_N.ckpt that it found there.
        root = Path(given.pop("default_root_dir", tempfile.gettempdir()), f"advsieve-{uuid.uuid4().hex}")
        options = (
            {
                "accelerator": _accelerator(self.accelerator),
                "devices": 1,
                "logger": [each for each in loggers if each is not True] or False,
                "enable_checkpointing": any(isinstance(each, Checkpoint) for each in own),
                "enable_progress_bar": any(isinstance(each, ProgressBar) for each in own),
                "enable_model_summary": False,
                "num_sanity_val_steps": 0,
            }
            | usual
            | given
        )
        try:
            with _quiet_lightning():
                return Trainer(**_placed(options), callbacks=[*own, _Progress()], default_root_dir=root)
        except InputError:
            raise
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(f"{' '.join(str(error).split())} Change the trainer settings.") from error

    @contextmanager
    def running(self, trainer: Trainer, title: str) -> Iterator[None]:
        """Quietly, with one progress bar. Lightning exits on Ctrl-C, even in a notebook, and after SIGTERM
        it exits with 0 or carries on. Here both stop the run as they would any program.
        """
        hidden, pace = not (title and self.progress and self.leads), 0.2 if sys.stderr.isatty() else 30
        progress = next(each for each in trainer.callbacks if isinstance(each, _Progress))  # type: ignore[attr-defined]
        on_interrupt = signal.getsignal(signal.SIGINT)
        with _quiet_lightning(), tqdm(desc=title, disable=hidden, mininterval=pace) as progress.bar:
            try:
                yield
            except SystemExit as stopped:
                if isinstance(stopped.__context__, KeyboardInterrupt):
                    signal.signal(signal.SIGINT, on_interrupt)
                    raise KeyboardInterrupt from None
                if not trainer.received_sigterm:
                    raise
        if trainer.received_sigterm:
            sys.exit(128 + signal.SIGTERM)


def _accelerator(wanted: Any) -> Any:
    # Apple's MPS has no float64, which the NSS features need.
    return ("cuda" if torch.cuda.is_available() else "cpu") if wanted == "auto" else wanted


def _placed(options: dict[str, Any]) -> dict[str, Any]:
    """With the strategy and the cluster that suit this many processes."""
    sizes = {key: options[key] for key in ("accelerator", "devices", "num_nodes") if key in options}
    probe = Trainer(**sizes, plugins=[LightningEnvironment()], barebones=True)
    processes, strategy = probe.num_devices * options.get("num_nodes", 1), options.get("strategy", "auto")
    if strategy == "ddp" or (strategy == "auto" and processes > 1):
        strategy = DDPStrategy(timeout=_PATIENCE)
    if any(
        each in str(getattr(strategy, "_start_method", strategy)) for each in ("spawn", "fork", "notebook")
    ):
        raise InputError("A strategy that spawns or forks cannot hand its results back. Use ddp.")
    plugins, tasks = list(options.get("plugins", ())), int(os.environ.get("SLURM_NTASKS", 1))
    in_slurm = SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ
    if not any(isinstance(each, ClusterEnvironment) for each in plugins):
        if processes == 1 or (in_slurm and tasks == options.get("num_nodes", 1) == 1):
            # It works alone, or starts the other processes itself, whatever job it is part of.
            plugins.append(LightningEnvironment())
        elif in_slurm and tasks != processes:
            raise InputError(
                f"SLURM has {tasks} tasks for {processes} processes. Give srun --ntasks-per-node equal to "
                "trainer.devices, and --nodes equal to trainer.num_nodes."
            )
        elif in_slurm:
            plugins.append(SLURMEnvironment(auto_requeue=False))
    return options | {"strategy": strategy, "plugins": plugins}


class _Progress(Callback):
    bar: tqdm

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self.bar.reset(trainer.estimated_stepping_batches * trainer.accumulate_grad_batches)
        self.bar.update(trainer.global_step * trainer.accumulate_grad_batches)

    def on_test_start(self, trainer: Trainer, _: Any) -> None:
        self.bar.reset(trainer.num_test_batches[0])

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()

    on_test_batch_end = on_train_batch_end


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide its banner and its advice on loader workers, which do not help with data held in memory."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="(pytorch_lightning|lightning_fabric)")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
