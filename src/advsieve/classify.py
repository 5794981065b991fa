"""The adapter for a network that someone else owns: float32 logits, in eval mode, in batches that fit."""

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from advsieve.errors import InputError

# The label of an image whose logits are not numbers.
NO_LABEL = -1
# About twice what VGG-16 or ResNet-50 keeps for a gradient.
_GPU_BYTES_A_PIXEL = 4096
# A masked class is put this far below the lowest other, where it has no weight in a softmax.
_MASKED_BELOW, _MASKED_GAP = -1e30, 30

Network = TypeVar("Network", bound=nn.Module)

# How many calls, in any thread, are keeping each module out of train mode.
_HOLDERS: Counter[nn.Module] = Counter()
_HOLDERS_LOCK = threading.Lock()


def device_of(module: nn.Module, otherwise: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), otherwise)


@torch.no_grad()
def copy_of(network: nn.Module) -> nn.Module:
    """Without gradients, or a TorchScript copy's weights would hang on the original's."""
    return copy.deepcopy(network)


def in_eval_mode(network: Network) -> Network:
    """For good. An exported network has no `eval()`."""
    for part in network.modules():
        if getattr(part, "training", False):
            part.training = False
    return network


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """So that batch statistics and dropout cannot change an answer. The last caller to leave undoes it."""
    with _HOLDERS_LOCK:
        held = [part for part in module.modules() if getattr(part, "training", False) or part in _HOLDERS]
        _HOLDERS.update(held)
        for part in held:
            part.training = False
    try:
        yield
    finally:
        with _HOLDERS_LOCK:
            _HOLDERS.subtract(held)
            for part in held:
                if not _HOLDERS[part]:
                    del _HOLDERS[part]
                    part.training = True


@contextmanager
def full_precision() -> Iterator[None]:
    """A caller's autocast would move the scores that a threshold was set on."""
    if device_type := next(filter(torch.is_autocast_enabled, ("cpu", "cuda")), None):
        with torch.autocast(device_type, enabled=False), full_precision():
            yield
    else:
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with eval_mode(module), full_precision():
        yield


def batch_size_for(images: Tensor) -> int:
    """Batches that stay in a CPU's cache, or fit a GPU's memory."""
    pixels = 2**17
    if images.is_cuda:
        pixels = torch.cuda.get_device_properties(images.device).total_memory // _GPU_BYTES_A_PIXEL
    return max(1 if images.shape[2] > 512 else 8, pixels // (images.shape[2] * images.shape[3]))


def in_batches(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    with full_precision():
        return torch.cat([function(batch) for batch in images.split(batch_size_for(images))])


def logits_of(classifier: nn.Module, images: Tensor) -> Tensor:
    """N×K float32 logits with K ≥ 2. A single logit z stands for the two classes (0, z)."""
    logits = _logits_in(_output_of(classifier, images), len(images)).float()
    if logits.shape[1] == 1:
        return torch.cat([torch.zeros_like(logits), logits], dim=1)
    if (masked := logits < _MASKED_BELOW).any():
        lowest = logits.masked_fill(masked, torch.inf).amin(1, keepdim=True)
        return torch.where(masked, lowest - _MASKED_GAP, logits)
    return logits


def _output_of(classifier: nn.Module, images: Tensor) -> Any:
    """It is given a copy, which it may change in place."""
    try:
        return classifier(images.clone())
    except RuntimeError:
        # Only now, as a network that casts for itself may want to normalise in float32 first.
        weights = chain(classifier.parameters(), classifier.buffers())
        others = [each.dtype for each in weights if each.is_floating_point() and each.dtype != images.dtype]
        if not others:
            raise
    return classifier(images.to(others[0]))


def _logits_in(output: Any, count: int) -> Tensor:
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    output = getattr(output, "logits", output)
    parts = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, tuple | list)
        else [output]
    )
    # A network that ends in squeeze() drops the batch's axis for a single image.
    rows = [
        each
        for each in parts
        if isinstance(each, Tensor)
        and each.is_floating_point()
        and (count == 1 or each.shape[:1] == (count,))
        and each.squeeze().ndim <= (1 if count == 1 else 2)
    ]
    if len(rows) != 1:
        raise InputError(
            "A classifier must return one row of logits per image, alone or as its output's `logits`. "
            "Wrap yours so that it does."
        )
    return rows[0].reshape(count, -1) if count else rows[0].reshape(0, rows[0].shape[1:].numel())


def labels_in(logits: Tensor) -> Tensor:
    return torch.where(logits.isfinite().all(1), logits.argmax(1), NO_LABEL)


@torch.no_grad()
def predict(classifier: nn.Module, images: Tensor) -> Tensor:
    """The (N,) labels of float images, on the images' device."""
    if not len(images):
        return images.new_empty(0, dtype=torch.long)
    device = device_of(classifier, images.device)
    with evaluating(classifier):
        labels = in_batches(lambda batch: labels_in(logits_of(classifier, batch.to(device))), images)
    return labels.to(images.device)


def margin_against(logits: Tensor, labels: Tensor) -> Tensor:
    """The best other logit less the label's: above 0 where the label loses."""
    others = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return others - logits.gather(1, labels[:, None])[:, 0]


def hookable(network: nn.Module) -> list[nn.Module]:
    """Its modules that take hooks, which TorchScript's do not."""
    return [part for part in network.modules() if not isinstance(part, torch.jit.ScriptModule)]
