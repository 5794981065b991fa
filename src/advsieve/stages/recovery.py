"""The recovery classifier: a copy of the classifier, fine-tuned on purified images."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.classify import copy_of
from advsieve.errors import InputError
from advsieve.images import to_uint8
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards
from advsieve.loops.training import ClassifierModule, Recipe, fit
from advsieve.stages.attack import attack_set
from advsieve.store import Tensors

# One image in this many is also shown clean, since false alarms reach the recovery classifier too.
_CLEAN_EVERY = 4


@dataclass(frozen=True)
class RecoveryPlan:
    """Attack up to this many training images, and every second one also towards a random class."""

    images: int
    training: Recipe
    attack_steps: int = 10

    def __post_init__(self) -> None:
        if self.images < 1:
            raise InputError(
                "recovery.images must be at least 1. For no recovery classifier use recovery=none."
            )


def fit_recovery(
    runtime: Runtime,
    classifier: nn.Module,
    purifier: nn.Module,
    plan: RecoveryPlan,
    budget: Budget,
    train: Pairs,
    validation: Pairs,
) -> nn.Module:
    """`validation` holds attacked images, and serves only the logged curves."""
    clean, labels = (column[: plan.images] for column in train)
    untargeted = Pgd(budget, plan.attack_steps, half=runtime.half)
    # With untargeted attacks alone, it could learn to read the label off the perturbation.
    shares = {untargeted: np.s_[:], replace(untargeted, targeted=True): np.s_[::2]}
    images, truths = [clean[1::_CLEAN_EVERY]], [labels[1::_CLEAN_EVERY]]
    for attack, share in shares.items():
        title = f"Attacking for recovery, {'targeted' if attack.targeted else 'untargeted'}"
        images.append(attack_set(runtime, title, attack, classifier, clean[share], labels[share]).images)
        truths.append(labels[share])

    def work(images: Tensor) -> Tensors:
        return {"images": to_uint8(purifier(images))}

    def purified(images: Tensor) -> Tensor:
        return map_shards(runtime, "Purifying", work, purifier, (images,), ("purified", None))["images"]

    recovery = copy_of(classifier)
    for weights in recovery.parameters():
        weights.requires_grad_(weights.is_floating_point())
    fit(
        runtime,
        ClassifierModule("recovery", recovery, plan.training, runtime.log),
        (purified(torch.cat(images)), torch.cat(truths)),
        (purified(validation[0]), validation[1]),
        runtime.training_precision(),
    )
    return recovery
