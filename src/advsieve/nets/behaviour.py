"""What a classifier computes, read off fixed images. Its weights alone do not tell."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.nets.adapter import logits_in_batches, logits_of
from advsieve.ops.devices import device_of, evaluating, has_bfloat16

_JITTER = 1e-4
# The share of the logits' range that other hardware may move them by.
_ROUNDING = 1e-3
# In bfloat16, the share of their spread that logits may move by.
_ROUGHEST = 0.1
# A smaller network spends its time outside the arithmetic.
LEAST_WEIGHTS = 100_000
_USUAL_SIDES = (32, 28, 224, *range(1, 129), 256, 299, 384)


class Behaviour(NamedTuple):
    logits: Tensor
    tolerance: float

    def matches(self, other: Behaviour) -> bool:
        tolerance = max(self.tolerance, other.tolerance)
        return self.logits.shape == other.logits.shape and torch.allclose(
            self.logits, other.logits, rtol=0, atol=tolerance, equal_nan=True
        )


def probe_images(shape: Sequence[int]) -> Tensor:
    """Noise, and noisy waves of three lengths. Saved guards rely on these never changing."""
    noise = np.random.RandomState(0).rand(4, *shape)
    channel, row, column = np.indices(shape)
    waves = [
        np.sin(2 * channel + turns * (row / shape[1] + 0.7 * column / shape[2])) for turns in (3, 11, 29)
    ]
    patterns = np.stack([noise[0], *(0.45 + 0.45 * np.stack(waves) + 0.1 * noise[1:])])
    return (torch.from_numpy(patterns) * 255).round().float() / 255


@torch.no_grad()
def response(classifier: nn.Module, images: Tensor, seed: int = 0) -> Tensor:
    """Logits on the CPU, which repeat even if the classifier is random."""
    device = device_of(classifier, torch.device("cpu"))
    with evaluating(classifier), torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        torch.default_generator.manual_seed(seed)
        return logits_of(classifier, images.to(device)).cpu()


def behaviour_of(classifier: nn.Module, shape: Sequence[int]) -> Behaviour:
    """The tolerance is wider for a network that works in few bits or draws random numbers."""
    patterns = probe_images(shape)
    logits = response(classifier, patterns)
    jittered = response(classifier, patterns.lerp(patterns.flip(0, 2), _JITTER), seed=1)
    spread = (logits - logits.median(1, keepdim=True).values).nan_to_num(0, 0, 0).clamp(min=-100).abs().max()
    return Behaviour(
        logits, float(_ROUNDING * spread + 4 * (jittered - logits).nan_to_num(0, 0, 0).abs().max())
    )


def signature_of(classifier: nn.Module, shape: Sequence[int]) -> Tensor:
    """For naming cached results: its exact logits, on grey patterns and on black and white ones."""
    patterns = probe_images(shape)
    return torch.cat([response(classifier, each) for each in (patterns, patterns.round())])


def suits_bfloat16(classifier: nn.Module, images: Tensor) -> bool:
    """Whether it is quicker so, runs so with gradients, and gives these float images much the same logits."""
    device = device_of(classifier, torch.device("cpu"))
    if not has_bfloat16(device.type) or sum(each.numel() for each in classifier.parameters()) < LEAST_WEIGHTS:
        return False
    exact = response(classifier, images)
    with suppress(RuntimeError, TypeError), torch.enable_grad():
        rough = logits_in_batches(classifier, images := images.clone().requires_grad_(), half=True)
        (gradient,) = torch.autograd.grad(rough.amax(1).sum(), images)
        return bool(gradient.isfinite().all() and (rough - exact).std() < _ROUGHEST * exact.std())
    return False


def usual_shape(classifier: nn.Module) -> tuple[int, int, int] | None:
    """Some C×H×W that it takes, for a guard that was never told."""
    for side, channels in product(_USUAL_SIDES, (3, 1)):
        with suppress(Exception):
            response(classifier, probe_images((channels, side, side)))
            return channels, side, side
    return None


def class_count(classifier: nn.Module, shape: Sequence[int]) -> int:
    """How many classes it tells apart in C×H×W images. A classifier that cannot be guarded is refused."""
    try:
        logits = response(classifier, patterns := probe_images(shape))
    except InputError:
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1][:100]
        raise InputError(
            f"The classifier fails on images of C×H×W = {tuple(shape)} ({cause}). "
            "Set dataset.size and dataset.channels to what it takes, or give it such images."
        ) from error
    if logits.shape[1] == 2 and not logits[:, 0].any():
        # A logit leaves [0, 1] for some input, if need be one far outside the range.
        with suppress(RuntimeError, AssertionError, ValueError):
            logits = torch.cat(
                [logits, *(response(classifier, (patterns - 0.5) * each) for each in (99, -99))]
            )
        if not ((logits < 0) | (logits > 1)).any():
            raise InputError(
                "The classifier's one output stays in [0, 1], so it is a probability. Remove its final "
                "sigmoid so that it returns a logit."
            )
    return logits.shape[1]
