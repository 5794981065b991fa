"""The recovery classifier: a copy of the classifier, fine-tuned on purified images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.images import Pairs, is_small, to_uint8
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_images
from advsieve.nets.behaviour import class_count
from advsieve.ops.devices import is_tunable, trainable_copy
from advsieve.purifiers import Purifier
from advsieve.training.fit import train
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Recipe, RecoveryPlan

# One image in this many is also shown clean, since false alarms reach the recovery classifier too.
_CLEAN_EVERY = 4
_CURVE_IMAGES = 256
_IMAGES_PER_CLASS = 3


def recovery_plan(classifier: nn.Module, images: Tensor) -> RecoveryPlan | None:
    """For these few images. With very few of each class, fine-tuning would forget more than it learns."""
    count = len(images)
    if not is_tunable(classifier) or count < _IMAGES_PER_CLASS * class_count(classifier, images.shape[1:]):
        return None
    return RecoveryPlan(count, Recipe(10, 32 if is_small(images.shape[1:]) else 8, 0.01, one_cycle=True))


def fit_recovery(data: FitData, purifier: Purifier, plan: RecoveryPlan, examples: Pairs) -> nn.Module:
    runtime, (clean, labels) = data.runtime, (column[: plan.images] for column in examples)
    untargeted = Pgd(Budget("linf", data.eps), plan.attack_steps, half=data.half)
    shares = {
        "untargeted": (untargeted, np.s_[:]),
        # With untargeted attacks alone, it could learn to read the label off the perturbation.
        "targeted": (replace(untargeted, targeted=True), np.s_[::2]),
        # One whole step leaves more behind the purifier than many small ones do.
        "in one step": (replace(untargeted, steps=1, travel=1, random_start=False), np.s_[1::2]),
    }
    images, truths = [clean[1::_CLEAN_EVERY]], [labels[1::_CLEAN_EVERY]]
    for kind, (attack, share) in shares.items():
        title = f"Attacking for recovery, {kind}"
        images.append(data.attacked(title, attack, clean[share], labels[share]).images)
        truths.append(labels[share])

    def purified(images: Tensor) -> Tensor:
        return map_images(
            runtime,
            "Purifying",
            lambda shard: to_uint8(purifier.for_recovery(shard / 255)),
            purifier,
            images,
            ("purified", None),
        )

    # These serve only the logged curves.
    watched, answers = (column[: min(_CURVE_IMAGES, len(clean) // 4 + 1)] for column in data.defence)
    validation = (
        purified(data.attacked("Attacking for the curves", untargeted, watched, answers).images),
        answers,
    )
    recovery = trainable_copy(data.classifier)
    learner = ClassifierModule(recovery, plan.training, "recovery")
    train(
        runtime,
        learner,
        (purified(torch.cat(images)), torch.cat(truths)),
        validation,
        data.tuning_precision,
    )
    return recovery
