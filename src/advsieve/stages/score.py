"""Judging a guard: one verdict per source image and attack."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.attacks.base import Attack
from advsieve.classify import predict
from advsieve.guard import Guard
from advsieve.images import to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards
from advsieve.metrics import Outcomes
from advsieve.stages.attack import attack_set
from advsieve.store import Tensors

_EXAMPLES = 8


class Judged(NamedTuple):
    outcomes: Outcomes
    # The first few images, as judged and as purified, in uint8.
    examples: Tensor
    purified: Tensor | None


def judge_guard(
    runtime: Runtime, guard: Guard, attacks: Mapping[str, Attack], images: Tensor, labels: Tensor
) -> dict[str, Judged]:
    """The clean images' outcomes under "clean", then each attack's. Attacks see only the bare classifier."""

    def work(images: Tensor) -> Tensors:
        verdict = guard(images)
        purified_label = verdict.label.clone()
        purified_label[~verdict.flagged] = guard.recover(images[~verdict.flagged])
        bare = predict(guard.classifier, images / 255)
        return verdict._asdict() | {"classifier_label": bare, "purified_label": purified_label}

    def judge(name: str, images: Tensor, targets: Tensor, succeeded: Tensor) -> Judged:
        verdicts = map_shards(runtime, f"Judging {name}", work, guard, (images,))
        examples = images[:_EXAMPLES].clone()
        purified = None if guard.purifier is None else to_uint8(guard.purify(examples))
        return Judged(Outcomes(labels, targets, succeeded=succeeded, **verdicts), examples, purified)

    judged = {"clean": judge("clean", images, torch.full_like(labels, -1), torch.zeros_like(labels).bool())}
    for name, attack in attacks.items():
        attacked = attack_set(runtime, f"Attacking with {name}", attack, guard.classifier, images, labels)
        judged[name] = judge(name, attacked.images, attacked.targets, attacked.succeeded)
    return judged
