"""Classifiers that are given rather than trained: by name, or by the user's own code and weights."""

import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from advsieve.errors import InputError
from advsieve.nets.checkpoints import inner_state, load_state, load_weights, read_state
from advsieve.nets.huggingface import TransformersNet
from advsieve.nets.pretrained import TimmNet, TorchvisionNet, headless
from advsieve.ops.devices import in_eval_mode

_HUB = ("hf-hub:", "hf_hub:", "local-dir:")
_OPTIONS = {
    TimmNet: ("in_chans", "img_size", "zoom"),
    TorchvisionNet: ("transform_input",),
    TransformersNet: (),
}
# A count that no layer but the head has.
_MARKER = 13


def imported(name: str) -> Any:
    """The user's `module:name` or `module.name`. As for a script, the working directory is searched."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"Cannot import {name}: {error}. Write it as module:name, for a module.py that is in the "
            "working directory or installed."
        ) from error


def is_factory(name: str | None) -> bool:
    return name is not None and ":" in name and not name.startswith(_HUB) and not Path(name).is_dir()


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
    return in_eval_mode(network)


def load_classifier(name: str, weights: str | Path | None = None, **options: Any) -> nn.Module:
    """A timm model, `torchvision/NAME`, a Hugging Face `OWNER/NAME` or folder, or `module:factory`.

    A library's model takes [0, 1] images, and has that library's `preprocessing`. It is pretrained unless
    `weights` names a checkpoint.
    """
    path = None if weights is None else Path(weights)
    if is_factory(name):
        network = own_classifier(name, options)
        if path is not None:
            load_weights(network, path)
        return network
    for prefix in _HUB[:2]:
        name = name.removeprefix(prefix) if name.startswith(f"{prefix}timm/") else name
    kind = _library_of(name)
    _limit_hub_timeout()
    if unknown := set(options) - set(_OPTIONS[kind]):
        raise InputError(f"There is no setting 'classifier.{min(unknown)}'. Add --help to see them all.")
    if kind is TransformersNet:
        return _from_transformers(name, path).eval()
    return (
        kind(name, pretrained=True, **options) if path is None else _tuned(kind, name, path, options)
    ).eval()


def with_classes(network: Any, classes: int, kept: Sequence[int] = ()) -> nn.Module:
    """A library's model to fine-tune, with a fresh head, or with its own rows for the `kept` classes."""
    if type(network) not in _OPTIONS:
        raise InputError(f"The data has {classes} classes, and this network another number. Give it as many.")
    other = (
        {"settings": network.config["settings"] | {"num_labels": classes}}
        if "settings" in network.config
        else {"classes": classes}
    )
    fresh = type(network)(**network.config | other)
    state = fresh.net.state_dict()
    for name, own in network.net.state_dict().items():
        own = own[list(kept)] if kept and own.shape != state[name].shape else own
        state[name] = own if own.shape == state[name].shape else state[name]
    fresh.net.load_state_dict(state)
    fresh.mean, fresh.deviation, fresh.preprocessing = network.mean, network.deviation, network.preprocessing
    return fresh.eval()


def _limit_hub_timeout() -> None:
    """For a slow mirror it may be set to decades, which overflows in the hub's HTTP client."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


def _library_of(name: str) -> Any:
    if name.startswith(_HUB):
        raise InputError(
            f"{name} is not one of timm's own models. Give its architecture as classifier.name, and its "
            "downloaded weights as classifier.weights=FILE."
        )
    if name.startswith("torchvision/"):
        return TorchvisionNet
    on_hub = "/" in name and not name.startswith("timm/")
    return TransformersNet if on_hub or Path(name, "config.json").is_file() else TimmNet


def _from_transformers(name: str, path: Path | None) -> nn.Module:
    if path is None:
        return TransformersNet.named(name)
    state = read_state(path)
    heads = [key[key.rindex("classifier") :] for key in state if "classifier" in key]
    return TransformersNet.named(name, inner_state(state, heads, path))


def _tuned(kind: Any, name: str, path: Path, options: dict[str, Any]) -> nn.Module:
    """The sizes of the first and last layers tell which channels and classes the weights are for."""
    layout = kind(name, classes=_MARKER, **options).net.state_dict()
    state = inner_state(read_state(path), layout, path)
    heads = [key for key, t in layout.items() if t.shape[:1] == (_MARKER,)]
    if not any(key in state for key in heads) and next(iter(layout)) in state:
        raise headless(str(path))
    classes = next((len(state[key]) for key in heads if key in state), None)
    stem = next((key for key, t in layout.items() if t.ndim == 4 and t.shape[1] == 3), None)
    if kind is TimmNet and stem in state and state[stem].shape[1:2] == (1,):
        options = options | {"in_chans": 1}
    network = kind(name, classes=classes, **options)
    load_state(network.net, state, path)
    return network
