"""Running a network that someone else owns: on the right device, in eval mode, in batches that fit."""

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

# About twice what VGG-16 or ResNet-50 keeps for a gradient.
_GPU_BYTES_A_PIXEL = 4096
# Each of these can be set to multiply float32 in fewer bits. cuDNN's is by default.
_BACKENDS = (torch.backends.cudnn.conv, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


# What is being overridden, by how many calls in any thread, and what it was before.
_HOLDERS: Counter[Any] = Counter()
_BEFORE: dict[Any, Any] = {}
_LOCK = threading.Lock()


def device_of(module: nn.Module, otherwise: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), otherwise)


def is_tunable(network: nn.Module) -> bool:
    """A quantised network has no weights to tune, and an exported one's `train()` raises."""
    exported = any("train" in vars(part) for part in network.modules())
    return not exported and any(each.is_floating_point() for each in network.parameters())


def trainable_copy(network: nn.Module) -> nn.Module:
    for weights in (twin := copy.deepcopy(network)).parameters():
        weights.requires_grad_(weights.is_floating_point())
    return twin


def in_eval_mode[Network: nn.Module](network: Network) -> Network:
    """For good. An exported network has no `eval()`."""
    for part in network.modules():
        part.training = False
    return network


@contextmanager
def _overriding(owners: Iterable[Any], name: str, value: Any, unless: tuple[Any, ...]) -> Iterator[None]:
    """Set an attribute wherever it is not among `unless`. The last caller to leave sets it back."""
    with _LOCK:
        held = [each for each in owners if getattr(each, name) not in unless or each in _HOLDERS]
        for each in held:
            _BEFORE.setdefault(each, getattr(each, name))
            setattr(each, name, value)
        _HOLDERS.update(held)
    try:
        yield
    finally:
        with _LOCK:
            _HOLDERS.subtract(held)
            for each in held:
                if not _HOLDERS[each]:
                    del _HOLDERS[each]
                    setattr(each, name, _BEFORE.pop(each))


def eval_mode(module: nn.Module) -> AbstractContextManager[None]:
    """So that batch statistics and dropout cannot change an answer."""
    return _overriding(module.modules(), "training", False, (False,))


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """True float32. A caller's autocast, or TF32, would move the scores that a threshold was set on."""
    with without_autocast(), _overriding(_BACKENDS, "fp32_precision", "ieee", ("ieee", "none")):
        yield


@contextmanager
def placed(device: torch.device | None, *modules: nn.Module | None) -> Iterator[None]:
    """On the `device` for a while, if one is given. However the while ends, each goes back to its own."""
    homes = [(each, device_of(each, torch.device("cpu"))) for each in modules if each is not None]
    try:
        for each, _ in homes if device else ():
            each.to(device)
        yield
    finally:
        for each, home in homes:
            each.to(home)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with eval_mode(module), full_precision():
        yield


def batch_size_for(images: Tensor, passes: int = 1) -> int:
    """Batches that stay in a CPU's cache, or whose gradient through so many `passes` fits a GPU's memory."""
    area = images.shape[2] * images.shape[3]
    if images.is_cuda:
        return gpu_batch_size(torch.cuda.get_device_properties(images.device).total_memory, area, passes)
    return max(1 if images.shape[2] > 512 else 8, 2**17 // area)


def gpu_batch_size(memory: int, area: int, passes: int) -> int:
    return max(1, memory // (_GPU_BYTES_A_PIXEL * area * passes))


def in_batches(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return function(images)
    with full_precision():
        return torch.cat([function(batch) for batch in images.split(batch_size_for(images))])


@cache
def has_bfloat16(device_type: str) -> bool:
    """Whether the hardware does it natively. Elsewhere it is many times slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    from llvmlite.binding import get_host_cpu_features

    return device_type == "cpu" and get_host_cpu_features().get("avx512bf16", False)
