"""A guard for the user's own classifier and images, with every setting chosen from their size."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.calibration import images_needed
from advsieve.classify import class_count, device_of
from advsieve.data.splits import FEWEST_TO_FIT
from advsieve.detectors import Detector
from advsieve.errors import InputError
from advsieve.guard import Guard
from advsieve.images import as_images, as_labels, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.training import Recipe
from advsieve.stages.detector import false_alarm_for, make_detector
from advsieve.stages.fit import RepairPlan, fit_guard
from advsieve.stages.labels import PurifierPlan
from advsieve.stages.recovery import RecoveryPlan
from advsieve.stages.regressor import RegressorPlan

_IMAGES_PER_CLASS = 3
_MOST_TO_CALIBRATE = 2000
_ATTACK_STEPS = 40


def fit_own_guard(
    classifier: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    false_alarm: float | None,
    detector: str | Detector,
    repair: bool,
    seed: int,
    progress: bool,
) -> Guard:
    attack = Pgd(Budget("linf", eps), _ATTACK_STEPS)
    images, labels = to_uint8(as_images(images)).cpu(), as_labels(labels, len(images)).cpu()
    detector = make_detector(detector, classifier, {}) if isinstance(detector, str) else detector
    false_alarm = false_alarm_for(detector, false_alarm)

    # A repeated image could otherwise both teach the detector and set its threshold.
    distinct = torch.tensor(list({image.numpy().tobytes(): row for row, image in enumerate(images)}.values()))
    needed = 0 if false_alarm is None else images_needed(false_alarm)
    if len(distinct) < needed + FEWEST_TO_FIT:
        raise InputError(
            f"Guard.fit needs at least {needed + FEWEST_TO_FIT} different images, and there are "
            f"{len(distinct)}: "
            f"{needed} to set the threshold and {FEWEST_TO_FIT} to learn from. "
            "Give more, or raise false_alarm."
        )
    order = distinct[torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))]
    held_out = needed and max(needed, min(len(order) // 2, len(order) - FEWEST_TO_FIT, _MOST_TO_CALIBRATE))
    defence = images[order[held_out:]], labels[order[held_out:]]

    device = device_of(classifier, torch.device("cpu"))
    runtime = Runtime.beside(classifier, seed, progress)
    plan = repair_plan(classifier, defence[0]) if repair else None
    fitted, _ = fit_guard(
        runtime, classifier, detector, attack, false_alarm, plan, defence, defence, images[order[:held_out]]
    )
    return fitted.to(device)


def repair_plan(classifier: nn.Module, images: Tensor, purifier: PurifierPlan | None = None) -> RepairPlan:
    """How to learn the repair from these few uint8 images. `purifier` gives its settings, less the sizes."""
    count, channels, height, width = images.shape
    # With few images of each class, fine-tuning would forget more than it learns.
    recovers = count >= _IMAGES_PER_CLASS * class_count(classifier, images.shape[1:])
    batch_size = 32 if height * width <= 64**2 else 8
    recovery = RecoveryPlan(count, Recipe(10, batch_size, 0.01, one_cycle=True)) if recovers else None
    purifier = purifier or PurifierPlan(10_000, eps_scales=(0.5, 1.0), grid=None)
    # The search costs about the same for each pixel, and needs fewer of the larger images.
    pairs = min(purifier.pairs, max(6 * len(purifier.eps_scales), 2**19 // (height * width)))
    regressor = RegressorPlan(
        (16, 32, 64), channels == 3 and min(height, width) > 8, 0.0, Recipe(64, 32, 0.01)
    )
    return RepairPlan(replace(purifier, pairs=pairs), regressor, recovery)
