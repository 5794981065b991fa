"""What a guard is like to attack, found by trying its parts on a few images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from advsieve.adaptive.bpda import around_last_layer, logits_past_preprocessing
from advsieve.attacks.base import are_probabilities, check_labels
from advsieve.attacks.pgd import gradient_of
from advsieve.detectors import Detector
from advsieve.guard.core import Guard, Images
from advsieve.guard.verdict import Verdict
from advsieve.nets.adapter import logits_of
from advsieve.nets.behaviour import class_count
from advsieve.pictures.preprocessing import Preprocessing


class NoDetector(Detector):
    """Makes a guard of a bare classifier."""

    def score(self, images: Tensor) -> Tensor:
        return images.new_zeros(len(images))


class _Unguarded(Guard):
    def forward(self, images: Images) -> Verdict:
        """With no guard, nothing flags even logits that are not numbers. They are an error."""
        (verdict := super().forward(images)).flagged.fill_(False)
        return verdict


def unguarded(classifier: nn.Module, preprocessing: Preprocessing | None = None) -> Guard:
    return _Unguarded(classifier, NoDetector(), 1.0, preprocessing=preprocessing)


def as_guard(network: nn.Module) -> Guard:
    return network if isinstance(network, Guard) else unguarded(network)


def surrogate_of(guard: Guard) -> Callable[[Tensor], Tensor]:
    return getattr(guard.detector, "surrogate", guard.detector.score)


@dataclass(frozen=True)
class NetworkTraits:
    probabilities: bool
    saturated: bool  # the softmax has lost its gradient to rounding
    random: bool
    gradient: bool = True
    bpda_gradient: bool = True

    def logits(self, network: nn.Module, images: Tensor) -> Tensor:
        """The network's logits, with a gradient if there is any way to one."""
        forward = partial(logits_of if self.gradient else logits_past_preprocessing, network, images)
        if not self.probabilities:
            return forward()
        return around_last_layer(network, forward)[1] if self.saturated else forward().clamp(min=1e-37).log()


@dataclass(frozen=True)
class Traits:
    """A part that the guard does not have is None."""

    classes: int
    classifier: NetworkTraits
    recovery: NetworkTraits
    detector_gradient: bool | None
    purifier_gradient: bool | None
    purifier_random: bool
    score_spread: float  # between clean images
    score_noise: float  # the most that fresh randomness moved a score
    companion: NetworkTraits | None = None

    @property
    def gated(self) -> bool:
        return self.detector_gradient is not None

    @property
    def random_labels(self) -> bool:
        return any(each.random for each in self.networks) or self.purifier_random

    @property
    def networks(self) -> list[NetworkTraits]:
        return [each for each in (self.classifier, self.recovery, self.companion) if each]

    @property
    def trusted(self) -> bool:
        """Whether a few gradient steps tell how near an image is to falling."""
        return all(each.gradient and not each.random for each in self.networks)

    def unguarded(self) -> Traits:
        """Those of the bare classifier."""
        return Traits(
            self.classes, self.classifier, self.classifier, None, None, False, self.score_spread, 0.0
        )


def probe(guard: Guard, images: Tensor, labels: Tensor) -> Traits:
    check_labels(classes := class_count(guard.classifier, images.shape[1:]), labels)
    images = images[: 16 if images.shape[2] <= 64 else 4]
    classifier = _network_traits(guard.classifier, images)
    first, second = (
        guard.reseeded(seed).detector.score(images).double().nan_to_num(0, 0, 0) for seed in (0, 1)
    )
    bare, purifier = isinstance(guard.detector, NoDetector), guard.repair
    return Traits(
        classes,
        classifier,
        classifier if guard.recovery is None else _network_traits(guard.recovery, images),
        None if bare else _has_gradient(surrogate_of(guard.reseeded(0)), images),
        None if purifier is None else _has_gradient(lambda x: purifier(x).square().sum((1, 2, 3)), images),
        purifier is not None and _varies(purifier, images),
        float(first.std(correction=0)) or abs(guard.threshold) or 1.0,
        0.0 if torch.allclose(first, second) else float((first - second).abs().max()),
        None if guard.companion is None else _network_traits(guard.companion.network, images),
    )


def _network_traits(network: nn.Module, images: Tensor) -> NetworkTraits:
    def has_gradient(traits: NetworkTraits) -> bool:
        return _has_gradient(lambda x: traits.logits(network, x).topk(2).values.diff()[:, 0], images)

    outputs = logits_of(network, images)
    if probabilities := are_probabilities(outputs):
        saturated = (outputs.topk(2).values < 1e-20).any()
    else:
        saturated = (outputs.float().softmax(1).amax(1) == 1).float().mean() > 0.5
    plain = NetworkTraits(probabilities, bool(saturated), _varies(partial(logits_of, network), images))
    if has_gradient(plain):
        return plain
    return replace(plain, gradient=False, bpda_gradient=has_gradient(replace(plain, gradient=False)))


def _has_gradient(function: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    try:
        gradient = gradient_of(function, images)[1]
    except RuntimeError:
        # Raised by code that leaves torch. Any other fault comes up again without gradients.
        return False
    return gradient is not None and bool(gradient.flatten(1).any(1).float().mean() >= 0.5)


def _varies(network: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    return not torch.allclose(network(images), network(images), rtol=1e-4, atol=1e-6, equal_nan=True)
