"""Where and how loops run."""

import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.rank_zero import rank_zero_only
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from tqdm import tqdm

from advsieve.classify import device_of
from advsieve.errors import InputError
from advsieve.screening import has_bfloat16
from advsieve.store import Store

# One process may work long while the others wait. A dead one is noticed by its closed connections.
_PATIENCE = timedelta(days=1)


def is_main_process() -> bool:
    return rank_zero_only.rank == 0  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Runtime:
    """`precision` is for training alone: judged attacks and verdicts do not depend on it."""

    accelerator: str = "auto"
    devices: int | list[int] = 1
    num_nodes: int = 1
    precision: str = "auto"
    progress: bool = True
    seed: int = 0
    store: Store = field(default_factory=lambda: Store(None))
    log: Callable[[Mapping[str, float]], None] = lambda metrics: None

    @classmethod
    def beside(cls, network: nn.Module, seed: int, progress: bool) -> Self:
        """One float32 process on the network's own device, keeping nothing on disk."""
        device = device_of(network, torch.device("cpu"))
        if device.type == "cuda":
            return cls("cuda", [device.index], precision="32-true", progress=progress, seed=seed)
        return cls("cpu", precision="32-true", progress=progress, seed=seed)

    @property
    def device_type(self) -> str:
        # Apple's MPS has no float64, which the NSS features need.
        if self.accelerator == "auto":
            return "cuda" if torch.cuda.is_available() else "cpu"
        return "cuda" if self.accelerator == "gpu" else self.accelerator

    @property
    def device(self) -> torch.device:
        """Where the first process works."""
        if self.device_type != "cuda":
            return torch.device(self.device_type)
        return torch.device("cuda", 0 if isinstance(self.devices, int) else self.devices[0])

    @property
    def processes(self) -> int:
        return self.num_nodes * (self.devices if isinstance(self.devices, int) else len(self.devices))

    @property
    def leads(self) -> bool:
        """Whether this process reports. A lone one does, even inside someone else's distributed job."""
        return self.processes == 1 or is_main_process()

    def say(self, message: str) -> None:
        if self.progress and self.leads:
            print(message, file=sys.stderr, flush=True)

    def training_precision(self) -> str:
        if self.precision != "auto":
            return self.precision
        return "bf16-mixed" if has_bfloat16(self.device_type) else "32-true"

    @property
    def half(self) -> bool:
        """Whether attacks that only make training data may use bfloat16."""
        return self.training_precision() == "bf16-mixed"

    @contextmanager
    def trainer(self, title: str, steps: int, **options: Any) -> Iterator[Trainer]:
        """A quiet Trainer with one progress bar over its `steps` batches."""
        hidden = not (self.progress and self.leads)
        bar = tqdm(desc=title, total=steps, disable=hidden, mininterval=0.2 if sys.stderr.isatty() else 30)
        with _quiet_lightning(), bar:
            try:
                trainer = Trainer(
                    accelerator=self.device_type,
                    devices=self.devices,
                    num_nodes=self.num_nodes,
                    strategy=DDPStrategy(timeout=_PATIENCE) if self.processes > 1 else "auto",
                    callbacks=[_Progress(bar)],
                    logger=False,
                    enable_checkpointing=False,
                    enable_progress_bar=False,
                    enable_model_summary=False,
                    num_sanity_val_steps=0,
                    **options,
                )
            except (MisconfigurationException, ValueError) as error:
                raise InputError(f"{error} Change the trainer settings.") from error
            with _plain_signals(trainer):
                yield trainer


@contextmanager
def _plain_signals(trainer: Trainer) -> Iterator[None]:
    """Lightning exits on Ctrl-C, even in a notebook. After SIGTERM it exits with 0, or carries on."""
    on_interrupt = signal.getsignal(signal.SIGINT)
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


class _Progress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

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
