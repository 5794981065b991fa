"""Fitting a detector, and setting its threshold."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.behaviour import probe_images
from advsieve.calibration import check_can_flag, conformal_threshold
from advsieve.classify import device_of, evaluating
from advsieve.data.source import ImageSet
from advsieve.detectors import DETECTORS, Detector
from advsieve.detectors.base import above
from advsieve.errors import InputError
from advsieve.guard import reseeded
from advsieve.images import to_uint8
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards, stored_for_all
from advsieve.nets.named import imported
from advsieve.stages.attack import attack_set
from advsieve.stages.lessons import attacked_lessons, clean_lessons, lesson_count, with_unfamiliar
from advsieve.stages.vetting import check_judged
from advsieve.store import Tensors, fingerprint

DEFAULT_FALSE_ALARM = 0.02
# The NSS paper fits on 1,000 clean images and their attacked copies.
FIT_IMAGES = 1000
_ATTACK_STEPS = 40


def make_detector(name: str, classifier: nn.Module, options: Mapping[str, Any]) -> Detector:
    """`name` is a built-in one, or the user's `module:Class`."""
    kind = imported(name) if ":" in name else DETECTORS.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Detector)):
        raise InputError(
            f"There is no detector {name!r}. Choose from: {', '.join(DETECTORS)}, "
            "or name a subclass of advsieve.Detector as module:Class."
        )
    try:
        return kind.for_classifier(classifier, **options)
    except TypeError as error:
        raise InputError(
            f"The {name} detector cannot take the options {dict(options)}. Check their names and types."
        ) from error


def detector_name(detector: Detector) -> str:
    return next((name for name, kind in DETECTORS.items() if type(detector) is kind), type(detector).__name__)


def false_alarm_for(detector: Detector, asked: float | None) -> float | None:
    """The rate to calibrate for, or None where the method's own rule stands."""
    return DEFAULT_FALSE_ALARM if asked is None and detector.published_threshold() is None else asked


def default_attack(eps: float) -> Pgd:
    """What a guard against L∞ attacks of size `eps` learns from."""
    if not (budget := Budget("linf", eps)).moves_pixels:
        raise InputError(
            f"eps={eps:g} is less than one grey level, so there is no attack. Use at least 1/255."
        )
    return Pgd(budget, _ATTACK_STEPS)


def fit_detector(
    runtime: Runtime, detector: Detector, classifier: nn.Module, eps: float, attack: Attack, defence: Pairs
) -> None:
    """A detector with `families` learns from those, up to L∞ `eps`, and also from any unusual `attack`."""
    if not detector.learns:
        return
    usual, title = default_attack(eps), "Attacking for the detector"
    if detector.families:
        count = detector.lessons or lesson_count(defence[0])
        pool = clean_lessons(runtime, defence[0], count)
        lessons = [
            each for _, each in attacked_lessons(runtime, classifier, detector.families, eps, pool, count)
        ]
        if attack != usual:
            share = (column[: -(-count // (len(lessons) + 1))] for column in defence)
            made = attack_set(runtime, title, attack, classifier, *share)
            lessons.append(to_uint8(made.images[made.succeeded]))
        images, attacked = with_unfamiliar(runtime, pool), torch.cat(lessons)
    else:
        images, labels = (column[:FIT_IMAGES] for column in defence)
        attacked = to_uint8(attack_set(runtime, title, attack, classifier, images, labels).images)
    # Only the built-in ones are known to keep all that they learn in their state.
    key = fingerprint(detector, images, attacked) if type(detector) in DETECTORS.values() else None
    if key and (stored := stored_for_all(runtime, "detector", key)):
        detector.load_state_dict(stored, strict=False)
        return
    if detector.learns_from_rows:
        rows = (measure_set(runtime, detector, each) for each in (images, attacked))
        # What cannot be measured is flagged whatever is learnt.
        detector.learn(*(each[each.reshape(len(each), -1).isfinite().all(1)] for each in rows))
    else:
        detector.fit(images, attacked)
    if key:
        runtime.store.put("detector", key, detector.own_state())


def measure_set(runtime: Runtime, detector: Detector, images: Tensor) -> Tensor:
    def work(images: Tensor) -> Tensors:
        return {"rows": detector.measure(images)}

    return map_shards(runtime, "Measuring", work, detector, (images,), ("measures", None))["rows"]


def clean_scores(runtime: Runtime, detector: Detector, clean: ImageSet) -> Tensor:
    """With the run's randomness. The detector keeps its own, which may be a secret."""
    seeded = reseeded(detector, runtime.seed)

    def work(images: Tensor) -> Tensors:
        return {"score": seeded.score(images)}

    scores = map_shards(runtime, "Calibrating", work, detector, (clean.images,), ("scores", runtime.seed))[
        "score"
    ]
    check_judged(scores.isfinite(), clean.names, "detector's score is")
    return scores


def calibrate(runtime: Runtime, detector: Detector, clean: ImageSet, false_alarm: float | None) -> float:
    """The threshold for this rate on held-out clean images or, given no rate, the published one."""
    if false_alarm is None and (published := detector.published_threshold()) is not None:
        return published
    scores, rate = clean_scores(runtime, detector, clean), false_alarm or DEFAULT_FALSE_ALARM
    if (highest := _highest_score(detector, clean.images, scores)) is not None:
        check_can_flag(scores, rate, highest)
    return conformal_threshold(scores, rate)


@torch.no_grad()
def _highest_score(detector: Detector, clean: Tensor, scores: Tensor) -> float | None:
    """A score that clean images share as their highest, and that noise cannot beat, is taken for a bound."""
    if detector.highest_score is not None or (scores == scores.max()).sum() < 2:
        return detector.highest_score
    patterns = probe_images(clean.shape[1:])
    noisy = torch.cat([patterns, *(patterns.lerp(each / 255, 0.9) for each in clean[:4])])
    with evaluating(detector):
        beaten = above(detector.score(noisy.to(device_of(detector, noisy.device))), float(scores.max())).any()
    return None if beaten else float(scores.max())
