"""Further attacks on a few of the images: curves, controls, and what the checks need."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.adaptive.binarization import binarization_test
from advsieve.adaptive.blackbox import random_corners
from advsieve.adaptive.plan import QUICK, WHITE_BOX, Effort, find_worst
from advsieve.adaptive.traits import Traits, unguarded
from advsieve.attacks.budget import Budget
from advsieve.guard import Guard
from advsieve.metrics import Estimate, rate

RESUBMISSIONS = 10
_EPS_SCALES = (0, 0.25, 0.5, 1, 2)
_PLANTED = 16


class Point(NamedTuple):
    """Error rates under the quick attacks at one budget and number of steps."""

    eps: float
    steps: int
    n: int
    bare_error: float
    error: float
    undetected_error: float


@dataclass(frozen=True)
class Study:
    by_eps: list[Point]
    by_steps: list[Point]  # one step first; the audit's own number and twice that last
    unbounded: Point
    planted_found: Estimate
    controls: dict[str, Estimate]


@torch.no_grad()
def study(
    guard: Guard,
    traits: Traits,
    images: Tensor,
    labels: Tensor,
    worst: Tensor,
    budget: Budget,
    effort: Effort,
    seed: int,
) -> Study:
    """`worst` holds the audit's results for these images."""
    quick, judge = replace(effort, attacks=QUICK), guard.reseeded(seed)
    bare = unguarded(guard.classifier)
    bare_traits = replace(
        traits,
        recovery=traits.classifier,
        detector_gradient=None,
        purifier_gradient=None,
        purifier_random=False,
        score_noise=0.0,
    )

    def measure(eps: float, steps: int, attacks: tuple[str, ...] = QUICK) -> Point:
        within, trying = Budget(budget.norm, eps), replace(effort, attacks=attacks, steps=steps)
        verdict = judge(find_worst(guard, traits, images, labels, within, trying, seed).images)
        undefended = verdict
        if traits.gated:
            undefended = bare(find_worst(bare, bare_traits, images, labels, within, trying, seed).images)
        events = undefended.label != labels, verdict.label != labels, verdict.undetected_errors(labels)
        return Point(eps, steps, len(labels), *(float(each.float().mean()) for each in events))

    whole = 1.0 if budget.norm == "linf" else math.sqrt(images[0].numel())
    by_eps = {
        eps: measure(eps, effort.steps) for eps in {min(whole, scale * budget.eps) for scale in _EPS_SCALES}
    }
    step_counts = sorted({1, -(-effort.steps // 12), -(-effort.steps // 3), effort.steps, 2 * effort.steps})
    by_steps = [
        by_eps[min(whole, budget.eps)] if steps == effort.steps else measure(budget.eps, steps)
        for steps in step_counts
    ]

    def undetected(by: Guard) -> Tensor:
        return by(worst).undetected_errors(labels)

    controls = {}
    if traits.gated:
        noisy = random_corners(budget, images, torch.Generator().manual_seed(seed))
        controls["random noise of the same size, flagged"] = rate(
            judge(budget.round_within(images, noisy)).flagged
        )
    if traits.score_noise or traits.random_labels:
        slipped = torch.stack([undetected(guard.reseeded(seed + turn)) for turn in range(RESUBMISSIONS)]).any(
            0
        )
        controls[f"undetected errors, submitting each image {RESUBMISSIONS} times"] = rate(slipped)
    if traits.score_noise:
        certain = replace(traits, score_noise=0.0)
        known = find_worst(guard, certain, images, labels, budget, quick, seed, randomness_known=True)
        controls["undetected errors, knowing the detector's randomness"] = rate(
            (known.harm > 2) | undetected(judge)
        )

    planted = binarization_test(guard, images[:_PLANTED], budget, replace(effort, attacks=WHITE_BOX), seed)
    return Study(
        sorted(by_eps.values()), by_steps, measure(whole, effort.steps, WHITE_BOX), rate(planted), controls
    )
