"""Finding a network's weights in the files that training tools write, without running anything in them."""

import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from advsieve.errors import InputError

State = dict[str, Tensor]

# What DataParallel, torch.compile, FSDP and activation checkpointing put into a name.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Where a file has several copies. Averaged weights come first, as in timm's own loader.
_CONTAINERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_PREFERRED = ("", "classifier.", "classifier.net.", "network.", "model.", "net.")


def read_state(path: Path) -> State:
    """The file's tensors, by their dotted paths in it."""
    try:
        content = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _unpickled(path)
    except OSError as error:
        raise InputError(f"Cannot read classifier.weights={path}: {error.strerror or error}.") from error
    except (
        EOFError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
        struct.error,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ) as error:
        raise _no_state(path, "it is damaged, or cannot be read without running code") from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in _CONTAINERS if any(_tensors(content.get(key)))), content)
    if not (state := {_WRAPPERS.sub("", name): tensor for name, tensor in _tensors(content)}):
        raise _no_state(path, "it holds no state dict, but perhaps a whole pickled model")
    return state


def inner_state(state: State, names: Collection[str], path: Path) -> State:
    """The part that holds a network with these names, whatever it was wrapped in."""
    wanted = {_WRAPPERS.sub("", name) for name in names if not name.endswith("num_batches_tracked")}
    anchor = max(wanted & {name for key in state for name in _endings(key)}, key=len, default="")
    prefixes = [key.removesuffix(anchor) for key in state if anchor in _endings(key)] or [""]
    found = {prefix: sum(prefix + name in state for name in wanted) for prefix in prefixes}
    best = [prefix for prefix, count in found.items() if count == max(found.values())]
    parts = [
        {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
        for prefix in [each for each in _PREFERRED if each in best][:1] or best
    ]
    if not all(_same(parts[0], each) for each in parts[1:]):
        raise InputError(
            f"{path} holds several such networks, under {' and '.join(best)}. Save the one to guard by "
            "itself, with torch.save(network.state_dict(), FILE)."
        )
    return parts[0]


def load_state(network: nn.Module, state: State, path: Path) -> None:
    own = {_WRAPPERS.sub("", name): name for name in network.state_dict()}
    try:
        network.load_state_dict({own.get(key, key): t for key, t in inner_state(state, own, path).items()})
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit this classifier "
            f"({str(error).splitlines()[1].strip()[:120]}…). "
            "Set classifier.widths or classifier.name to match."
        ) from error


def load_weights(network: nn.Module, path: Path) -> None:
    load_state(network, read_state(path), path)


class _Inert(list):
    """Stands in for any object in a checkpoint that is not plain data, such as its settings."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _InertMapping:
    """torch sets items only on a true dict."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _unpickled(path: Path) -> Any:
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    inert: list[Any] = [
        (type("Inert", (_InertMapping if name.lower().endswith("dict") else _Inert,), {}), name)
        for name in foreign
    ]
    with torch.serialization.safe_globals(inert):
        return torch.load(path, map_location="cpu", weights_only=True)


def _tensors(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _tensors(value, f"{prefix}{key}.")


def _endings(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(torch.equal(t, second[name]) for name, t in first.items())


def _no_state(path: Path, cause: str) -> InputError:
    return InputError(
        f"Cannot read classifier.weights={path}: {cause}. Save the weights with "
        "torch.save(network.state_dict(), FILE), or load the model in a function of your own and give that "
        "as classifier.name=module:factory."
    )
