"""Stored attack sets and labels, and the data that a guard's parts are fitted on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from advsieve.attacks.base import Attack, Attacked, run_attack, sent_through
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.images import Pairs, as_images, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_images, map_shards
from advsieve.loops.store import Tensors
from advsieve.nets.adapter import predict
from advsieve.nets.behaviour import suits_bfloat16
from advsieve.pictures.preprocessing import Preprocessing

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
    if prepare := getattr(attack, "prepared", None):
        attack = prepare(runtime, classifier, images)

    def work(images: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensors:
        return run_attack(attack, classifier, images, labels, runtime.seed, targets)._asdict()

    columns = (images, labels) if targets is None else (images, labels, targets)
    return Attacked(
        **map_shards(runtime, title, work, classifier, columns, ("attacks", (attack, runtime.seed)))
    )


def classify_set(runtime: Runtime, classifier: nn.Module, images: Tensor, half: bool = False) -> Tensor:
    return map_images(
        runtime, "Classifying", lambda shard: predict(classifier, as_images(shard), half), classifier, images
    )


@dataclass
class FitData:
    """What a detector or purifier is fitted on. Images are uint8 on the CPU.

    `eps` is the L∞ budget that the guard is for, and `attack` the one that the user chose to learn from, if
    any. A part may put plain data into `findings`, which the guard keeps.
    """

    runtime: Runtime
    classifier: nn.Module
    defence: Pairs
    eps: float
    attack: Attack | None = None
    findings: dict[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    _shared: dict[Pgd, Attacked] = field(default_factory=dict)

    @cached_property
    def half(self) -> bool:
        """Whether what only makes training data may use bfloat16."""
        return self.runtime.half and suits_bfloat16(self.classifier, self.defence[0][:4] / 255)

    @property
    def tuning_precision(self) -> str:
        """Lightning's precision for fine-tuning a copy of the classifier."""
        chosen = self.half or self.runtime.precision != "auto"
        return self.runtime.training_precision() if chosen else "32-true"

    def attacked(self, title: str, attack: Attack, images: Tensor, labels: Tensor) -> Attacked:
        return attack_set(
            self.runtime, title, sent_through(attack, self.preprocessing), self.classifier, images, labels
        )

    def first_attacked(self, attack: Pgd, count: int) -> Attacked:
        """The first defence images, attacked away from the classifier's own labels. Parts share these."""
        images, kept = self.defence[0][:count], self._shared.get(attack)
        if kept is None or len(kept.images) < len(images):
            own = self.labels(images, self.half).clamp(min=0)
            kept = self._shared[attack] = self.attacked(
                f"Attacking at {attack.budget}", replace(attack, half=self.half), images, own
            )
        return Attacked(*(column[:count] for column in kept))

    def labels(self, images: Tensor, half: bool = False) -> Tensor:
        return classify_set(self.runtime, self.classifier, images, half)

    def pairs(self) -> Pairs:
        """Clean images, and an attacked copy of each."""
        images, labels = (column[:_PAIRS] for column in self.defence)
        attack = self.attack or usual_attack(self.eps)
        return images, to_uint8(self.attacked("Attacking, to learn from", attack, images, labels).images)

    def measured(
        self, part: nn.Module, measure: Callable[[Tensor], Tensor], images: Tensor, settings: Any = None
    ) -> Tensor:
        """`measure(images)`, spread over the devices and stored under the `part` that it belongs to."""
        return map_images(self.runtime, "Measuring", measure, part, images, ("measures", settings))


def usual_attack(eps: float) -> Pgd:
    return Pgd(Budget("linf", eps))
