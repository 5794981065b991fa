"""Training the classifier, or taking given weights."""

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn

from advsieve.errors import InputError
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.training import ClassifierModule, Recipe, fit
from advsieve.nets.convnet import ConvNet
from advsieve.nets.timm_net import TimmNet

Network = TypeVar("Network", bound=nn.Module)


def seeded(build: Callable[[], Network], seed: int) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build()


def build_classifier(
    shape: Sequence[int], classes: int, widths: Sequence[int], weights: Path | None, seed: int
) -> ConvNet:
    """A network for C×H×W images, with the given weights or seeded random ones."""
    if min(shape[1:]) >> len(widths) == 0:
        raise InputError(
            f"Each of classifier.widths halves the image, and {len(widths)} are too many. Give fewer."
        )
    network = seeded(lambda: ConvNet(shape[0], classes, widths), seed)
    if weights is not None:
        load_weights(network, weights)
    return network.eval()


def train_classifier(
    runtime: Runtime, network: nn.Module, recipe: Recipe, train: Pairs, validation: Pairs
) -> None:
    learner = ClassifierModule("classifier", network, recipe, runtime.log)
    fit(runtime, learner, train, validation, runtime.training_precision())


def pretrained_classifier(name: str, weights: Path | None) -> TimmNet:
    network = TimmNet(name, pretrained=weights is None)
    if weights is not None:
        load_weights(network.net, weights)
    return network.eval()


def load_weights(network: nn.Module, path: Path) -> None:
    """Load a state dict, a Lightning checkpoint's, or the classifier in a guard's weights file."""
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load(path.read_bytes())
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state)
    except (
        OSError,
        EOFError,
        RuntimeError,
        AttributeError,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ) as error:
        cause = error.strerror if isinstance(error, OSError) else "it does not hold plain tensors"
        raise InputError(
            f"Cannot read classifier.weights={path}: {cause}. Give a state dict as .safetensors or .pt."
        ) from error
    first = next(iter(network.state_dict()))
    if prefix := next((each for each in ("classifier.", "network.") if each + first in state), None):
        state = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit this classifier "
            f"({str(error).splitlines()[1].strip()[:120]}…). "
            "Set classifier.widths or classifier.name to match. "
            "For a network of your own, use advsieve.Guard.fit."
        ) from error
