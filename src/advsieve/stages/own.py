"""A guard for the user's own classifier and images, with every setting chosen from their size."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.attacks.base import check_labels
from advsieve.behaviour import class_count
from advsieve.calibration import images_needed
from advsieve.classify import device_of
from advsieve.data.source import ImageSet
from advsieve.data.splits import FEWEST_TO_FIT
from advsieve.detectors import Detector
from advsieve.errors import InputError
from advsieve.guard import Guard, Images, named, stacked
from advsieve.images import as_images, mark_of, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.training import Recipe
from advsieve.pictures.choice import choose_preprocessing
from advsieve.pictures.decode import main_frame, shape_of
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.stages.detector import default_attack, false_alarm_for, make_detector
from advsieve.stages.fit import RepairPlan, fit_guard
from advsieve.stages.labels import PurifierPlan
from advsieve.stages.recovery import RecoveryPlan
from advsieve.stages.regressor import RegressorPlan
from advsieve.stages.vetting import check_agreement, predictions

_IMAGES_PER_CLASS = 3
_MOST_TO_CALIBRATE = 2000
_LOOKED_AT = 64
_LABEL_MEND = (
    "that it normalises [0, 1] images itself, and the order of the labels. If it really is that weak, give "
    "its own predictions as the labels."
)


def model_inputs(
    classifier: nn.Module, images: Images, **steps: Any
) -> tuple[list[str], Tensor, Preprocessing]:
    """The names and uint8 images of a batch or of pictures. `steps` are `choose_preprocessing`'s."""
    if isinstance(images, Tensor):
        images = to_uint8(as_images(images)).cpu()
        names, shape = [f"images[{at}]" for at in range(len(images))], tuple(images.shape[1:])
        steps["size"] = steps["size"] or shape[1:]
        preprocessing = choose_preprocessing(classifier, {shape}, **steps, channels=shape[0])
        # A batch at the classifier's size is its input already.
        if shape == preprocessing.shape:
            return names, images, preprocessing
        pictures = list(zip(images, names, strict=True))
    else:
        pictures = list(named(images))
        some = pictures[:: -(-len(pictures) // _LOOKED_AT) or 1]
        preprocessing = choose_preprocessing(
            classifier, {shape_of(main_frame(*each)) for each in some}, **steps
        )
    return [name for _, name in pictures], stacked([preprocessing(*each) for each in pictures]), preprocessing


def fit_own_guard(
    classifier: nn.Module,
    preprocessing: Preprocessing,
    given: ImageSet,
    eps: float,
    false_alarm: float | None,
    detector: str | Detector,
    repair: bool,
    seed: int,
    progress: bool,
) -> Guard:
    attack = default_attack(eps)
    detector = make_detector(detector, classifier, {}) if isinstance(detector, str) else detector
    false_alarm = false_alarm_for(detector, false_alarm)

    # A repeated image counts once.
    distinct = torch.tensor(list({mark_of(image): row for row, image in enumerate(given.images)}.values()))
    needed = 0 if false_alarm is None else images_needed(false_alarm)
    if len(distinct) < needed + FEWEST_TO_FIT:
        raise InputError(
            f"Guard.fit needs at least {needed + FEWEST_TO_FIT} different images, and there are "
            f"{len(distinct)}: "
            f"{needed} to set the threshold and {FEWEST_TO_FIT} to learn from. "
            "Give more, or raise false_alarm."
        )
    order = distinct[torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))].tolist()
    held_out = needed and max(needed, min(len(order) // 2, len(order) - FEWEST_TO_FIT, _MOST_TO_CALIBRATE))
    calibration, defence = given.rows(order[:held_out]), given.rows(order[held_out:])[1:]

    device = device_of(classifier, torch.device("cpu"))
    runtime = Runtime.beside(classifier, seed, progress)
    check_labels(class_count(classifier, preprocessing.shape), given.labels)
    check_agreement(given.labels, predictions(runtime, classifier, given), _LABEL_MEND)
    plan = repair_plan(classifier, defence[0]) if repair else None
    fitted, _ = fit_guard(
        runtime,
        classifier,
        preprocessing,
        detector,
        eps,
        attack,
        false_alarm,
        plan,
        defence,
        defence,
        calibration,
    )
    return fitted.to(device)


def repair_plan(classifier: nn.Module, images: Tensor, purifier: PurifierPlan | None = None) -> RepairPlan:
    """How to learn the repair from these few uint8 images. `purifier` gives its settings, less the sizes."""
    count, channels, height, width = images.shape
    # With few images of each class, fine-tuning would forget more than it learns.
    recovers = count >= _IMAGES_PER_CLASS * class_count(classifier, images.shape[1:])
    # A frozen TorchScript network has no weights to tune.
    recovers &= any(each.is_floating_point() for each in classifier.parameters())
    batch_size = 32 if height * width <= 64**2 else 8
    recovery = RecoveryPlan(count, Recipe(10, batch_size, 0.01, one_cycle=True)) if recovers else None
    purifier = purifier or PurifierPlan(10_000, eps_scales=(0.5, 1.0), grid=None)
    # The search costs about the same for each pixel, and needs fewer of the larger images.
    pairs = min(purifier.pairs, max(6 * len(purifier.eps_scales), 2**19 // (height * width)))
    regressor = RegressorPlan(
        (16, 32, 64), channels == 3 and min(height, width) > 8, 0.0, Recipe(64, 32, 0.01)
    )
    return RepairPlan(replace(purifier, pairs=pairs), regressor, recovery)
