"""Fitting a detector, and setting its threshold."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.calibration import conformal_threshold
from advsieve.detectors import DETECTORS, Detector
from advsieve.errors import InputError
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards
from advsieve.stages.attack import attack_set
from advsieve.store import Tensors, fingerprint

DEFAULT_FALSE_ALARM = 0.02
# The NSS paper fits on 1,000 clean images and their attacked copies.
FIT_IMAGES = 1000


def make_detector(name: str, classifier: nn.Module, options: Mapping[str, Any]) -> Detector:
    if name not in DETECTORS:
        raise InputError(f"There is no detector {name!r}. Choose from: {', '.join(DETECTORS)}.")
    try:
        return DETECTORS[name].for_classifier(classifier, **options)
    except TypeError as error:
        raise InputError(
            f"The {name} detector cannot take the options {dict(options)}. Check their names and types."
        ) from error


def false_alarm_for(detector: Detector, asked: float | None) -> float | None:
    """The rate to calibrate for, or None where the method's own rule stands."""
    return DEFAULT_FALSE_ALARM if asked is None and detector.published_threshold() is None else asked


def fit_detector(
    runtime: Runtime, detector: Detector, classifier: nn.Module, attack: Attack, defence: Pairs
) -> None:
    if not detector.learns:
        return
    images, labels = (column[:FIT_IMAGES] for column in defence)
    attacked = attack_set(runtime, "Attacking for the detector", attack, classifier, images, labels).images
    key = fingerprint(detector, images, attacked)
    if stored := runtime.store.get("detector", key):
        detector.load_state_dict(stored)
    else:
        detector.fit(images, attacked)
        runtime.store.put("detector", key, detector.state_dict())


def calibrate(runtime: Runtime, detector: Detector, clean: Tensor, false_alarm: float | None) -> float:
    """The threshold for this rate on held-out clean images or, given no rate, the published one."""
    if false_alarm is None and (published := detector.published_threshold()) is not None:
        return published

    def work(images: Tensor) -> Tensors:
        return {"score": detector.score(images)}

    scores = map_shards(runtime, "Calibrating", work, detector, (clean,))["score"]
    return conformal_threshold(scores, DEFAULT_FALSE_ALARM if false_alarm is None else false_alarm)
