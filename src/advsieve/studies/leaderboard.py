"""Detectors side by side: the same images, attacks and false-alarm rate."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.adaptive.plan import Adaptive, Effort
from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.calibration import conformal_threshold
from advsieve.classify import device_of, evaluating
from advsieve.data.source import ImageSet
from advsieve.detectors import Detector
from advsieve.guard import Guard
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.metrics import Outcomes, rate
from advsieve.report.leaderboard import Entry
from advsieve.stages.detector import clean_scores, fit_detector, make_detector
from advsieve.stages.score import judge_adaptive, judge_guard

_TIMED_PIXELS = 2**16


@dataclass(frozen=True)
class LeaderboardPlan:
    """`detectors` holds each entry's config. The audit takes the first `audited` test images.

    The `matched` entries are also fitted afresh on each attack that they are tested on.
    """

    detectors: Mapping[str, dict[str, Any]]
    audited: int
    effort: Effort
    matched: Sequence[str] = ()


def enter(
    runtime: Runtime,
    plan: LeaderboardPlan,
    classifier: nn.Module,
    eps: float,
    lesson: Attack,
    attacks: Mapping[str, Attack | Adaptive],
    false_alarm: float,
    defence: Pairs,
    calibration: ImageSet,
    test: Pairs,
) -> dict[str, Entry]:
    def build(name: str) -> Detector:
        options = dict(plan.detectors[name])
        detector = make_detector(options.pop("name"), classifier, options)
        detector.reseed(runtime.seed)
        return detector

    def fitted(detector: Detector, attack: Attack) -> Guard:
        fit_detector(runtime, detector, classifier, eps, attack, defence)
        # One that can flag nothing at this rate is ranked so, not refused.
        return Guard(
            classifier,
            detector,
            conformal_threshold(clean_scores(runtime, detector, calibration), false_alarm),
        )

    def judged(guard: Guard, against: Mapping[str, Attack | Adaptive]) -> dict[str, Outcomes]:
        return {key: each.outcomes for key, each in judge_guard(runtime, guard, against, [test]).items()}

    # All are built first, so that a mistake in the last one does not cost the others' time.
    detectors = {name: build(name) for name in plan.detectors}
    audit, entries = Adaptive(Budget("linf", eps), plan.effort), {}
    for name, detector in detectors.items():
        runtime.say(f"Entering {name}.")
        guard = fitted(detector, lesson)
        audited = judge_adaptive(
            runtime, "the audit", audit, guard, test[0][: plan.audited] / 255, test[1][: plan.audited]
        )[0]
        matched = {
            key: judged(fitted(build(name), attack), {key: attack})
            for key, attack in attacks.items()
            if name in plan.matched and not isinstance(attack, Adaptive)
        }
        seconds = _seconds(runtime, detector, test[0])
        entries[name] = Entry(
            judged(guard, attacks), seconds, rate(audited.outcomes.undetected_errors()), matched
        )
    return entries


@torch.no_grad()
def _seconds(runtime: Runtime, detector: Detector, images: Tensor) -> float:
    """For scoring one image, in a batch."""
    home = device_of(detector, images.device)
    images = images[: max(2, _TIMED_PIXELS // images[0, 0].numel())].to(runtime.device)
    with evaluating(detector.to(runtime.device)):
        detector.score(images[:1])
        start = time.perf_counter()
        detector.score(images).cpu()
        seconds = time.perf_counter() - start
    detector.to(home)
    return seconds / len(images)
