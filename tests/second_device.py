"""A GPU, or else a stand-in whose tensors live on the CPU, but refuse to mix with others or become arrays."""

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

REAL = torch.cuda.is_available()
DEVICE, CPU = torch.device("cuda" if REAL else "xpu", 0), torch.device("cpu")
# These take tensors of any device.
FREE = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "grad",
    "backward",
    "expand_as",
    "view_as",
    "_parse_to",
}
INDEXING = {"__getitem__", "__setitem__"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "on_second_device", False)


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def moved_there(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_second_device = True
    return result


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), function.__name__
        if name == "__get__":
            name, result = function.__self__.__name__, function(*arguments)
            if name == "device":
                return DEVICE if is_there(arguments[0]) else CPU
            return moved_there(result) if name == "grad" and is_there(arguments[0]) else result
        if name in ("to", "cpu"):
            return self._to(*arguments, **keywords) if name == "to" else self._to(arguments[0], CPU)
        if name in ("numpy", "__array__") and is_there(arguments[0]):
            raise TypeError("A tensor on the second device cannot become an array.")
        if (device := keywords.get("device")) is not None and name != "_parse_to":
            result = function(*arguments, **keywords | {"device": CPU})
            return self._to(result, torch.device(device))
        given = tensors_in(arguments, keywords)
        places = {is_there(each) for each in given if each.ndim or is_there(each)}
        if name in INDEXING and is_there(arguments[0]):
            places = {is_there(each) for each in tensors_in(arguments[0], arguments[2:]) if each.ndim}
        if len(places) > 1 and name not in FREE and not name.startswith("new_"):
            raise RuntimeError(f"{name} was given tensors on two devices.")
        result = function(*arguments, **keywords)
        if name in ("__set__", "copy_") or not given or (not is_there(given[0]) and True not in places):
            return result
        return moved_there(result)

    def _to(self, tensor, *arguments, **keywords):
        if arguments and isinstance(arguments[0], Tensor):
            arguments = DEVICE if is_there(arguments[0]) else CPU, arguments[0].dtype
        copy = keywords.pop("copy", False)
        device, kind, _, layout = torch._C._nn._parse_to(*arguments, **keywords)
        there = is_there(tensor) if device is None else device.type == DEVICE.type
        result = tensor.to(
            kind or tensor.dtype,
            copy=copy or there != is_there(tensor),
            memory_format=layout or torch.preserve_format,
        )
        return moved_there(result) if there else result


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    return {"strategy": SingleDeviceStrategy(DEVICE)}
