"""Ways round the steps of a network that hide its gradient."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from advsieve.nets.adapter import logits_of
from advsieve.ops.bpda import with_identity_gradient


def logits_past_preprocessing(classifier: nn.Module, images: Tensor) -> Tensor:
    """The logits, as if all that happens before the first layer with weights were the identity."""
    first: nn.Module | None = None

    def attach(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal first
        fits = inputs and isinstance(inputs[0], Tensor) and inputs[0].numel() == images.numel()
        if not fits or first not in (None, layer):
            return None
        first = layer
        return with_identity_gradient(inputs[0], images), *inputs[1:]

    layers = (part for part in [*classifier.modules()][1:] if list(part.parameters(recurse=False)))
    hooks = [layer.register_forward_pre_hook(attach) for layer in layers]
    try:
        return logits_of(classifier, images.detach())
    finally:
        for hook in hooks:
            hook.remove()


def around_last_layer(classifier: nn.Module, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """The last linear layer's input and output during `forward`; without one, its result twice."""
    seen: list[tuple[Tensor, Tensor]] = []
    layers = (part for part in classifier.modules() if isinstance(part, nn.Linear))
    hooks = [
        layer.register_forward_hook(
            lambda _, inputs, output: seen.append((inputs[0].float(), output.float()))
        )
        for layer in layers
    ]
    try:
        result = forward()
    finally:
        for hook in hooks:
            hook.remove()
    return seen[-1] if seen and seen[-1][1].shape == result.shape else (result, result)
