"""Calling a network that someone else owns: in eval mode, on its device, in batches that fit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from advsieve.errors import InputError

# About twice what VGG-16 or ResNet-50 keeps for a gradient.
_GPU_BYTES_A_PIXEL = 4096


def device_of(module: nn.Module, otherwise: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), otherwise)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while, so that batch statistics and dropout cannot change an answer."""
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True


def batch_size_for(images: Tensor) -> int:
    """Batches that stay in a CPU's cache, or fit a GPU's memory."""
    pixels = 2**17
    if images.is_cuda:
        pixels = torch.cuda.get_device_properties(images.device).total_memory // _GPU_BYTES_A_PIXEL
    return max(1 if images.shape[2] > 512 else 8, pixels // (images.shape[2] * images.shape[3]))


def in_batches(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return torch.cat([function(batch) for batch in images.split(batch_size_for(images))])


def logits_of(classifier: nn.Module, images: Tensor) -> Tensor:
    logits = classifier(images)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(images):
        raise InputError("A classifier must return one row of logits per image. Wrap yours so that it does.")
    return logits


@torch.no_grad()
def predict(classifier: nn.Module, images: Tensor) -> Tensor:
    """The (N,) labels of float images, on the images' device."""
    if not len(images):
        return images.new_empty(0, dtype=torch.long)
    device = device_of(classifier, images.device)
    with evaluating(classifier):
        labels = in_batches(lambda batch: logits_of(classifier, batch.to(device)).argmax(1), images)
    return labels.to(images.device)


def margin_against(logits: Tensor, labels: Tensor) -> Tensor:
    """The best other logit less the label's: above 0 where the label loses."""
    others = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return others - logits.gather(1, labels[:, None])[:, 0]


@torch.no_grad()
def class_count(classifier: nn.Module, shape: Sequence[int]) -> int:
    """How many logits it gives a C×H×W image."""
    with evaluating(classifier):
        blank = torch.zeros(2, *shape, device=device_of(classifier, torch.device("cpu")))
        return logits_of(classifier, blank).shape[1]
