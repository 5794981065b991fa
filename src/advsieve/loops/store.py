"""Results of slow stages, named by a hash of all that affects them."""

import dataclasses
import hashlib
import inspect
import json
import pickle
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from advsieve.files import write_atomically

# Raise it when a stage would give another result for the same inputs, so that old entries are not hit.
REVISION = 7
_LIBRARIES = ("advsieve", "torch", "torchvision", "timm", "transformers")
_PLAIN = (int, float, str, list, tuple, dict, Tensor)
_EVERY_MODULES = set(vars(nn.Module()))

Tensors = dict[str, Tensor]


def packed(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous CPU copies that share no memory, as safetensors requires."""
    return {
        name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
    }


def fingerprint(*inputs: Any) -> str:
    """A hash of plain values, dataclasses, tensors, and modules by their weights, settings and code."""
    text = json.dumps([REVISION, inputs], default=_describe, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def weights_hash(network: nn.Module) -> str:
    """The SHA-256 of its state dict as a safetensors file."""
    return hashlib.sha256(safetensors.torch.save(packed(network.state_dict()))).hexdigest()


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [str(value.dtype), value.shape, hashlib.sha256(data.data).hexdigest()]
    if isinstance(value, nn.Module):
        tensors = dict(value.named_buffers()) | value.state_dict()
        return [tensors, [*map(_settings_of, value.modules())], _sources_of(value.modules())]
    if not _is_users(type(value)) and dataclasses.is_dataclass(value):
        return [
            type(value).__name__,
            {each.name: getattr(value, each.name) for each in dataclasses.fields(value)},
        ]
    if hasattr(value, "budget"):  # the user's attack
        return [_settings_of(value), _sources_of([value])]
    return repr(value)


def _settings_of(part: Any) -> list[Any]:
    """What can change while the weights stay, such as the mean in torchvision's `Normalize`."""
    kept = {name: value for name, value in vars(part).items() if name not in _EVERY_MODULES}
    if not _is_users(type(part)):
        kept = {name: value for name, value in kept.items() if name[0] != "_" and isinstance(value, _PLAIN)}
    return [type(part).__name__, {name: _attribute(value) for name, value in kept.items()}]


def _attribute(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, _PLAIN):
        # Such as a fitted scikit-learn model, whose text leaves out what it learnt.
        with suppress(Exception):
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
    return repr(value)


def _is_users(thing: Any) -> bool:
    home = inspect.getmodule(thing)
    return home is not None and home.__name__.partition(".")[0] not in _LIBRARIES


def _sources_of(parts: Iterable[Any]) -> list[str]:
    """Hashes of the files that define the user's modules, and of the project's files that those import."""
    waiting = [inspect.getmodule(type(part)) for part in parts if _is_users(type(part))]
    found: dict[Path, str] = {}
    while waiting:
        home = waiting.pop()
        if (file := Path(getattr(home, "__file__", None) or "")) in found or not file.is_file():
            continue
        found[file] = hashlib.sha256(file.read_bytes()).hexdigest()
        if not file.is_relative_to(sys.prefix) and not file.is_relative_to(sys.base_prefix):
            used = (
                each for each in vars(home).values() if isinstance(each, ModuleType | FunctionType | type)
            )
            waiting += map(inspect.getmodule, filter(_is_users, used))
    return sorted(found.values())


class Store:
    """One safetensors file for each entry, under `folder/stage/`. With no folder it keeps nothing.

    `context` goes into every name. It is for what all of a run's stages depend on.
    """

    def __init__(self, folder: Path | None, context: Any = None) -> None:
        self.folder, self._context, self._writable = (
            folder,
            None if context is None else fingerprint(context),
            True,
        )

    def get(self, stage: str, key: str) -> Tensors | None:
        """The entry, or None if it is missing or damaged."""
        if self.folder is None:
            return None
        try:
            tensors = safetensors.torch.load(self._path(stage, key).read_bytes())
        except OSError, safetensors.SafetensorError:
            return None
        checksum = tensors.pop("checksum", torch.empty(0))
        return tensors if checksum.tolist() == list(fingerprint(tensors).encode()) else None

    def drop(self, stage: str, key: str) -> None:
        if self.folder is not None:
            with suppress(OSError):
                self._path(stage, key).unlink()

    def put(self, stage: str, key: str, tensors: Tensors) -> None:
        if self.folder is None or not self._writable:
            return
        checksum = torch.tensor(list(fingerprint(tensors).encode()), dtype=torch.uint8)
        content = safetensors.torch.save(packed(tensors) | {"checksum": checksum})
        try:
            write_atomically(self._path(stage, key), content)
        except OSError as error:
            self._writable = False
            print(
                f"Cannot write to {self.folder} ({error.strerror}), so this run could not be resumed. "
                "Set XDG_CACHE_HOME to a writable folder.",
                file=sys.stderr,
            )

    def _path(self, stage: str, key: str) -> Path:
        name = fingerprint(self._context, key) if self._context else key
        return Path(self.folder or "", stage, f"{name}.safetensors")
