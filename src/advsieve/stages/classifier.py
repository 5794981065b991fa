"""Building and training the classifier."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from advsieve.classify import Network
from advsieve.errors import InputError
from advsieve.loops.datamodule import Pairs
from advsieve.loops.hardening import HardenedModule, Hardening
from advsieve.loops.runtime import Runtime
from advsieve.loops.training import ClassifierModule, Recipe, fit
from advsieve.nets.checkpoints import load_weights
from advsieve.nets.convnet import ConvNet


def seeded(build: Callable[[], Network], seed: int) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build()


def build_classifier(
    shape: Sequence[int],
    classes: int,
    widths: Sequence[int],
    weights: Path | None,
    seed: int,
    contrast: float = 0.0,
) -> ConvNet:
    """A network for C×H×W images, with the given weights or seeded random ones."""
    if min(shape[1:]) >> len(widths) == 0:
        raise InputError(
            f"Each of classifier.widths halves the image, and {len(widths)} are too many. Give fewer."
        )
    network = seeded(lambda: ConvNet(shape[0], classes, widths, contrast), seed)
    if weights is not None:
        load_weights(network, weights)
    return network.eval()


def train_classifier(
    runtime: Runtime,
    network: nn.Module,
    recipe: Recipe,
    train: Pairs,
    validation: Pairs,
    hardening: Hardening | None = None,
    eps: float = 0.0,
) -> None:
    """With `hardening`, it is trained against attacks of size `eps`."""
    common = "classifier", network, recipe, runtime.log
    learner = ClassifierModule(*common) if hardening is None else HardenedModule(*common, hardening, eps)
    fit(runtime, learner, train, validation, runtime.training_precision())
