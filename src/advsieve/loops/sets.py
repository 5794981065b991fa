"""Stored attack sets and labels, and the data that a guard's parts are fitted on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from advsieve.attacks.base import Attack, Attacked, run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.images import Pairs, as_images, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_images, map_shards
from advsieve.loops.store import Tensors
from advsieve.nets.adapter import predict

# The NSS paper fits on 1,000 clean images and their attacked copies.
_PAIRS = 1000


def attack_set(
    runtime: Runtime,
    title: str,
    attack: Attack,
    classifier: nn.Module,
    images: Tensor,
    labels: Tensor,
    targets: Tensor | None = None,
) -> Attacked:
    def work(images: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensors:
        return run_attack(attack, classifier, images, labels, runtime.seed, targets)._asdict()

    columns = (images, labels) if targets is None else (images, labels, targets)
    return Attacked(
        **map_shards(runtime, title, work, classifier, columns, ("attacks", (attack, runtime.seed)))
    )


def classify_set(runtime: Runtime, classifier: nn.Module, images: Tensor) -> Tensor:
    return map_images(
        runtime, "Classifying", lambda shard: predict(classifier, as_images(shard)), classifier, images
    )


@dataclass
class FitData:
    """What a detector or purifier is fitted on. Images are uint8 on the CPU.

    `eps` is the L∞ budget that the guard is for, and `attack` the one that the user chose to learn from, if
    any. `recovers` says whether purified images will go to a recovery classifier. A part may put plain data
    into `findings`, which the guard keeps.
    """

    runtime: Runtime
    classifier: nn.Module
    defence: Pairs
    eps: float
    attack: Attack | None = None
    recovers: bool = False
    findings: dict[str, Any] = field(default_factory=dict)

    def attacked(self, title: str, attack: Attack, images: Tensor, labels: Tensor) -> Attacked:
        return attack_set(self.runtime, title, attack, self.classifier, images, labels)

    def labels(self, images: Tensor) -> Tensor:
        return classify_set(self.runtime, self.classifier, images)

    def pairs(self) -> Pairs:
        """Clean images, and an attacked copy of each."""
        images, labels = (column[:_PAIRS] for column in self.defence)
        attack = self.attack or usual_attack(self.eps)
        return images, to_uint8(self.attacked("Attacking, to learn from", attack, images, labels).images)

    def measured(self, part: nn.Module, measure: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """`measure(images)`, spread over the devices and stored under the `part` that it belongs to."""
        return map_images(self.runtime, "Measuring", measure, part, images, ("measures", None))


def usual_attack(eps: float) -> Pgd:
    return Pgd(Budget("linf", eps))
