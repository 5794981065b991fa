"""Classifiers that are given rather than trained: by name, or by the user's own code and weights."""

import pickle
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.nets.pretrained import TimmNet, TorchvisionNet

# What Lightning modules, guards, DataParallel and torch.compile put before a network's own names.
_PREFIXES = ("", "classifier.", "classifier.net.", "network.", "model.", "net.", "module.", "_orig_mod.")


def imported(name: str) -> Any:
    """The user's `module:name` or `module.name`. As for a script, the working directory is searched."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {name}: {error}. Write it as module:name, for a module.py that is in the "
            "working directory or installed."
        ) from error


def own_classifier(factory: str, options: Mapping[str, Any] | None = None) -> nn.Module:
    made = imported(factory)
    try:
        network = made if isinstance(made, nn.Module) else made(**options or {})
    except TypeError as error:
        raise InputError(
            f"Cannot call {factory}: {error}. Give a function or class that makes the network."
        ) from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{factory} must return an nn.Module, not {type(network).__name__}.")
    return network.eval()


def given_classifier(name: str, weights: Path | None, options: Mapping[str, Any] | None = None) -> nn.Module:
    """`name` is a timm model, `torchvision/NAME` or `module:factory`."""
    if ":" in name:
        network = own_classifier(name, options)
        if weights is not None:
            load_weights(network, weights)
        return network
    if options:
        raise InputError(f"There is no setting 'classifier.{min(options)}'. Add --help to see them all.")
    kind = TorchvisionNet if name.startswith("torchvision/") else TimmNet
    if weights is None:
        return kind(name, pretrained=True).eval()
    named, state = kind(name), _read_weights(weights)
    # The last layer's size tells how many classes the weights were fine-tuned for.
    last, usual = [*named.net.state_dict().items()][-1]
    tuned = _own_names(named.net, state).get(last, usual)
    if tuned.shape != usual.shape:
        named = kind(name, classes=len(tuned))
    _load_state(named.net, state, weights)
    return named.eval()


def _read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict, a Lightning checkpoint's, or a guard's weights."""
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load(path.read_bytes())
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        return dict(
            next(
                (state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state
            ).items()
        )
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


def load_weights(network: nn.Module, path: Path) -> None:
    _load_state(network, _read_weights(path), path)


def _load_state(network: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    try:
        network.load_state_dict(_own_names(network, state))
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit this classifier "
            f"({str(error).splitlines()[1].strip()[:120]}…). "
            "Set classifier.widths or classifier.name to match."
        ) from error


def _own_names(network: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    first = next(iter(network.state_dict()), "")
    prefix = next((each for each in _PREFIXES if each + first in state), "")
    return {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
