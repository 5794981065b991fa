"""Attacks that are made on another network than the one that they are meant for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.upload import Behind
from advsieve.data.source import Source
from advsieve.images import as_images, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import classify_set
from advsieve.nets.behaviour import class_count
from advsieve.nets.convnet import ConvNet
from advsieve.nets.named import load_classifier
from advsieve.ops.devices import evaluating, placed
from advsieve.training.fit import seeded, train
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Recipe

_PLACING = ("devices", "num_nodes", "strategy", "plugins")


@dataclass(frozen=True)
class Transfer(Attack):
    """PGD on the `network` of that name, as for `load_classifier`. With none, a small substitute learns
    the classifier's labels for `pixels` of queries: on training images if there are some, and otherwise
    on those that it attacks.
    """

    rung = "transfer"
    steps: int = 20
    network: str | None = None
    weights: str | None = None
    pixels: int = 2**24
    targeted: bool = False
    source: nn.Module | None = None

    def prepared(self, runtime: Runtime, classifier: nn.Module, images: Tensor) -> Self:
        if self.source is not None:
            return self
        if self.network:
            return replace(self, source=load_classifier(self.network, self.weights))
        # Many blends of a few images would teach it no more.
        return replace(
            self,
            source=substitute_for(runtime, classifier, images, min(self.pixels, 16 * images[:, 0].numel())),
        )

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        assert self.source is not None
        source = Behind(self.budget.upload, self.source) if self.budget.upload else self.source
        with placed(images.device, source), evaluating(source):
            return Pgd(self.budget, self.steps, targeted=self.targeted)(source, images, labels, generators)


def with_substitute(attack: Any, runtime: Runtime, classifier: nn.Module, train: Source | None) -> Any:
    """A transfer attack whose substitute has learnt from training images, as a real attacker's would."""
    if not (isinstance(attack, Transfer) and train):
        return attack
    count = attack.pixels // train.read([0])[0, 0].numel()
    return attack.prepared(runtime, classifier, train.load(max(1, count)).images)


def substitute_for(
    runtime: Runtime,
    classifier: nn.Module,
    images: Tensor,
    pixels: int = 2**20,
    widths: Sequence[int] = (16, 32, 64),
) -> nn.Module:
    """A small network that learns the classifier's labels for these images, and for blends of them."""
    count, channels, height, width = (images := as_images(images)).shape
    classes = class_count(classifier, images.shape[1:])
    generator = torch.Generator().manual_seed(runtime.seed)
    wanted = max(32, pixels // (height * width))
    own, other = torch.arange(wanted) % count, torch.randint(count, (wanted,), generator=generator)
    blend = torch.rand(wanted, generator=generator) / 2 * (torch.arange(wanted) >= count)
    queries = to_uint8(images[own].lerp(images[other], blend[:, None, None, None]))
    answers = classify_set(runtime, classifier, queries).clamp(min=0)
    widths = widths[: min(height, width).bit_length() - 1]
    network = seeded(lambda: ConvNet(channels, classes, widths), runtime.seed)
    learner = ClassifierModule(network, Recipe(6, 32, 0.1, one_cycle=True, weight_decay=5e-4), "substitute")
    # The user's callbacks and limits are for the guard's networks, and must not weaken its attacker.
    plain = replace(
        runtime, options=lambda: {key: each for key, each in runtime.options().items() if key in _PLACING}
    )
    train(plain, learner, (queries, answers), (queries[:32], answers[:32]))
    return network
