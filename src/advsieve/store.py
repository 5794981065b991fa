"""Results of slow stages, named by a hash of all that affects them."""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from advsieve.files import write_atomically

# Raise it when a stage would give another result for the same inputs, so that old entries are not hit.
REVISION = 3
_LIBRARIES = ("advsieve", "torch", "torchvision", "timm")
_PLAIN = (int, float, str, list, tuple, Tensor)

Tensors = dict[str, Tensor]


def packed(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous CPU copies that share no memory, as safetensors requires."""
    return {
        name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
    }


def fingerprint(*inputs: Any) -> str:
    """A hash of plain values, dataclasses, tensors, and modules by their weights and `config`."""
    text = json.dumps([REVISION, inputs], default=_describe, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [str(value.dtype), value.shape, hashlib.sha256(data.data).hexdigest()]
    if isinstance(value, nn.Module):
        return [type(value).__name__, getattr(value, "config", None), value.state_dict(), *_code_of(value)]
    if not dataclasses.is_dataclass(value):
        return repr(value)
    return [
        type(value).__name__,
        {field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
    ]


def _code_of(module: nn.Module) -> list[Any]:
    """The layout, attributes and source of a user's modules, which can change while the weights stay."""
    own = [part for part in module.modules() if type(part).__module__.partition(".")[0] not in _LIBRARIES]
    if not own:
        return []
    attributes = [
        {
            name: repr(value)
            for name, value in vars(part).items()
            if name != "training" and isinstance(value, _PLAIN)
        }
        for part in own
    ]
    homes = {getattr(sys.modules.get(type(part).__module__), "__file__", None) or "" for part in own}
    sources = [
        hashlib.sha256(file.read_bytes()).hexdigest() for file in map(Path, sorted(homes)) if file.is_file()
    ]
    return [repr(module), attributes, sources]


class Store:
    """One safetensors file for each entry, under `folder/stage/`. With no folder it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def get(self, stage: str, key: str) -> Tensors | None:
        """The entry, or None if it is missing or damaged."""
        if self.folder is None:
            return None
        try:
            tensors = safetensors.torch.load((self.folder / stage / f"{key}.safetensors").read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            return None
        checksum = tensors.pop("checksum", torch.empty(0))
        return tensors if checksum.tolist() == list(fingerprint(tensors).encode()) else None

    def remove(self, stage: str, key: str) -> None:
        if self.folder is not None:
            (self.folder / stage / f"{key}.safetensors").unlink(missing_ok=True)

    def put(self, stage: str, key: str, tensors: Tensors) -> None:
        if self.folder is not None:
            checksum = torch.tensor(list(fingerprint(tensors).encode()), dtype=torch.uint8)
            content = safetensors.torch.save(packed(tensors) | {"checksum": checksum})
            write_atomically(self.folder / stage / f"{key}.safetensors", content)
