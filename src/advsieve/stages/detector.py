"""Fitting a detector, and setting its threshold."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.calibration import conformal_threshold
from advsieve.detectors import DETECTORS, Detector
from advsieve.errors import InputError
from advsieve.images import to_uint8
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards, stored_for_all
from advsieve.stages.attack import attack_set
from advsieve.stages.given import imported
from advsieve.stages.lessons import attacked_lessons, clean_lessons, lesson_count, with_unfamiliar
from advsieve.store import Tensors, fingerprint

DEFAULT_FALSE_ALARM = 0.02
# The NSS paper fits on 1,000 clean images and their attacked copies.
FIT_IMAGES = 1000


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


def fit_detector(
    runtime: Runtime, detector: Detector, classifier: nn.Module, attack: Attack, defence: Pairs
) -> None:
    if not detector.learns:
        return
    if detector.families:
        count = detector.lessons or lesson_count(defence[0])
        images = clean_lessons(runtime, defence[0], count)
        lessons = attacked_lessons(runtime, classifier, detector.families, attack.budget.eps, images, count)
        attacked, images = torch.cat([each for _, each in lessons]), with_unfamiliar(runtime, images)
    else:
        images, labels = (column[:FIT_IMAGES] for column in defence)
        attacked = attack_set(
            runtime, "Attacking for the detector", attack, classifier, images, labels
        ).images
        attacked = to_uint8(attacked)
    key = fingerprint(detector, images, attacked)
    if stored := stored_for_all(runtime, "detector", key):
        detector.load_state_dict(stored, strict=False)
        return
    if detector.learns_from_rows:
        detector.learn(*(measure_set(runtime, detector, each) for each in (images, attacked)))
    else:
        detector.fit(images, attacked)
    learnt = {name: t for name, t in detector.state_dict().items() if not name.startswith("classifier.")}
    runtime.store.put("detector", key, learnt)


def measure_set(runtime: Runtime, detector: Detector, images: Tensor) -> Tensor:
    def work(images: Tensor) -> Tensors:
        return {"rows": detector.measure(images)}

    return map_shards(runtime, "Measuring", work, detector, (images,), ("measures", None))["rows"]


def calibrate(runtime: Runtime, detector: Detector, clean: Tensor, false_alarm: float | None) -> float:
    """The threshold for this rate on held-out clean images or, given no rate, the published one."""
    if false_alarm is None and (published := detector.published_threshold()) is not None:
        return published

    def work(images: Tensor) -> Tensors:
        return {"score": detector.score(images)}

    scores = map_shards(runtime, "Calibrating", work, detector, (clean,), ("scores", runtime.seed))["score"]
    return conformal_threshold(scores, DEFAULT_FALSE_ALARM if false_alarm is None else false_alarm)
