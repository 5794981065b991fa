"""A guard for the user's own classifier and images, with every setting chosen from their size."""

import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.calibration import images_needed
from advsieve.classify import device_of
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

_FEWEST_TO_FIT = 10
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
    if len(distinct) < needed + _FEWEST_TO_FIT:
        raise InputError(
            f"Guard.fit needs at least {needed + _FEWEST_TO_FIT} different images, and there are "
            f"{len(distinct)}: "
            f"{needed} to set the threshold and {_FEWEST_TO_FIT} to learn from. "
            "Give more, or raise false_alarm."
        )
    order = distinct[torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))]
    held_out = needed and max(needed, min(len(order) // 2, len(order) - _FEWEST_TO_FIT, _MOST_TO_CALIBRATE))
    defence = images[order[held_out:]], labels[order[held_out:]]

    device = device_of(classifier, torch.device("cpu"))
    runtime = Runtime.beside(classifier, seed, progress)
    plan = _repair_plan(defence[0]) if repair else None
    fitted = fit_guard(
        runtime, classifier, detector, attack, false_alarm, plan, defence, defence, images[order[:held_out]]
    )
    return fitted.to(device)


def _repair_plan(images: Tensor) -> RepairPlan:
    count, channels, height, width = images.shape
    # The search costs about the same for each pixel, and needs fewer of the larger images.
    purifier = PurifierPlan(pairs=max(40, 2**20 // (height * width)))
    regressor = RegressorPlan(
        (16, 32, 64), channels == 3 and min(height, width) > 8, 0.0, Recipe(64, 32, 0.01)
    )
    batch_size = 32 if height * width <= 64**2 else 8
    return RepairPlan(purifier, regressor, RecoveryPlan(count, Recipe(10, batch_size, 0.01, one_cycle=True)))
