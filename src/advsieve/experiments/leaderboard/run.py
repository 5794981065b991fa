"""Detectors and purifiers side by side: the same images, attacks and false-alarm rate."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.adaptive.plan import Adaptive, Effort
from advsieve.adaptive.traits import NoDetector
from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.data.source import ImageSet
from advsieve.detectors import Detector
from advsieve.experiments.leaderboard.tables import Entry, leaderboard_report
from advsieve.guard.core import Guard
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import FitData
from advsieve.metrics import Outcomes, rate
from advsieve.ops.devices import evaluating, placed
from advsieve.pipeline.fit import FitPlan, fit, fit_part
from advsieve.pipeline.judge import judge_adaptive, judge_guard
from advsieve.pipeline.vetting import labels_of
from advsieve.purifiers import Purifier
from advsieve.report.page import Report

_TIMED_PIXELS = 2**16


@dataclass(frozen=True)
class LeaderboardPlan:
    """`detectors` and `purifiers` hold each entry's config. The audit takes the first `audited` test images.

    The `matched` entries are also fitted afresh on each attack that they are tested on.
    """

    detectors: Mapping[str, dict[str, Any]]
    audited: int
    effort: Effort
    matched: Sequence[str] = ()
    purifiers: Mapping[str, dict[str, Any]] = field(default_factory=dict)


def rank(
    runtime: Runtime,
    plan: LeaderboardPlan,
    classifier: nn.Module,
    usual: FitPlan,
    detectors: Mapping[str, Callable[[], Detector]],
    purifiers: Mapping[str, Purifier],
    attacks: Mapping[str, Attack | Adaptive],
    dataset: str,
    defence: ImageSet,
    calibration: ImageSet,
    test: ImageSet,
) -> Report:
    """Each detector is fitted as `usual` says."""
    images, labels = test.images, labels_of(runtime, classifier, test)
    unaware = {key: each for key, each in attacks.items() if not isinstance(each, Adaptive)}

    def fitted(name: str, attack: Attack | None) -> Guard:
        return fit(
            runtime,
            classifier,
            None,
            replace(usual, detector=detectors[name](), attack=attack),
            defence,
            calibration,
        )

    def judged(guard: Guard, against: Mapping[str, Attack | Adaptive]) -> dict[str, Outcomes]:
        return {
            key: each.outcomes
            for key, each in judge_guard(runtime, guard, against, [(images, labels)]).items()
        }

    audit, entries, repairs = Adaptive(Budget("linf", usual.eps), plan.effort), {}, {}
    for name in detectors:
        runtime.say(f"Entering {name}.")
        guard, few = fitted(name, usual.attack), slice(plan.audited)
        audited = judge_adaptive(runtime, "the audit", audit, guard, images[few] / 255, labels[few])[
            0
        ].outcomes
        matched = {
            key: judged(fitted(name, each), {key: each})
            for key, each in unaware.items()
            if name in plan.matched
        }
        seconds = _seconds(runtime, guard.detector, images)
        entries[name] = Entry(judged(guard, attacks), seconds, rate(audited.undetected_errors()), matched)
    for name, purifier in purifiers.items():
        pairs = defence.images, labels_of(runtime, classifier, defence)
        fit_part(purifier, FitData(runtime, classifier, pairs, usual.eps, usual.attack))
        repairs[name] = judged(Guard(classifier, NoDetector(), -1.0, purifier), unaware)
    return leaderboard_report(dataset, usual.rate or 0, entries, repairs)


@torch.no_grad()
def _seconds(runtime: Runtime, detector: Detector, images: Tensor) -> float:
    """For scoring one image, in a batch."""
    images = images[: max(2, _TIMED_PIXELS // images[0, 0].numel())].to(runtime.device)
    with placed(runtime.device, detector), evaluating(detector):
        detector.score(images[:1])
        start = time.perf_counter()
        detector.score(images).cpu()
        return (time.perf_counter() - start) / len(images)
