"""The adapter for a network that someone else owns: whatever it returns, in whatever precision, as logits."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.ops.devices import batch_size_for, device_of, eval_mode, evaluating, in_batches
from advsieve.ops.winograd import QuickConvolutions

# The label of an image whose logits are not numbers.
NO_LABEL = -1
# A masked class is put this far below the lowest other, where it has no weight in a softmax.
_MASKED_BELOW, _MASKED_GAP = -1e30, 30


def logits_of(classifier: nn.Module, images: Tensor) -> Tensor:
    """N×K float32 logits with K ≥ 2. A single logit z stands for the two classes (0, z)."""
    attacked = not torch.compiler.is_compiling() and images.requires_grad and torch.is_grad_enabled()
    with QuickConvolutions() if attacked else nullcontext():
        output = _output_of(classifier, images)
    logits = _logits_in(output, images.shape[0]).float()
    if logits.shape[1] == 1:
        return torch.cat([torch.zeros_like(logits), logits], dim=1)
    masked = logits < _MASKED_BELOW
    if torch.compiler.is_compiling() or masked.any():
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
    if isinstance(output, Tensor) and output.ndim == 2 and torch.compiler.is_compiling():
        return output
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


def logits_in_batches(classifier: nn.Module, images: Tensor, half: bool = False) -> Tensor:
    """In eval mode and on the images' device, wherever the classifier is. `half` is for bfloat16."""
    if torch.compiler.is_compiling():
        with eval_mode(classifier) if torch.compiler.is_exporting() else nullcontext():
            return logits_of(classifier, images)
    device = device_of(classifier, images.device)

    def logits(batch: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16) if half else nullcontext():
            return logits_of(classifier, batch.to(device)).to(images.device)

    with evaluating(classifier):
        return in_batches(logits, images)


@torch.no_grad()
def predict(classifier: nn.Module, images: Tensor, half: bool = False) -> Tensor:
    """The (N,) labels of float images, on the images' device."""
    if not len(images):
        return images.new_empty(0, dtype=torch.long)
    batches = images.split(batch_size_for(images))
    return torch.cat([labels_in(logits_in_batches(classifier, each, half)) for each in batches])


def lead_in(logits: Tensor) -> Tensor:
    """The best logit less the next."""
    first, second = logits.topk(2).values.unbind(1)
    return first - second


def margin_against(logits: Tensor, labels: Tensor) -> Tensor:
    """The best other logit less the label's: above 0 where the label loses."""
    others = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return others - logits.gather(1, labels[:, None])[:, 0]
