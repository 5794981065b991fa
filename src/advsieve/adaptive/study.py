"""Further attacks on a few of the images: curves, controls, and what the checks need."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advsieve.adaptive.binarization import binarization_test
from advsieve.adaptive.blackbox import random_corners
from advsieve.adaptive.plan import QUICK, WHITE_BOX, Adaptive, find_worst
from advsieve.adaptive.traits import Traits, unguarded
from advsieve.attacks.budget import Budget
from advsieve.guard.core import Guard
from advsieve.guard.verdict import Verdict
from advsieve.loops.store import Tensors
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


class Trial(NamedTuple):
    """One piece of a study. Pieces share nothing, so each can be stored, and run on any device."""

    kind: Literal["point", "controls", "planted"]
    eps: float = 0.0
    steps: int = 0
    attacks: tuple[str, ...] = QUICK


@dataclass(frozen=True)
class StudyPlan:
    """`worst` holds the audit's results for the float `images`."""

    guard: Guard
    traits: Traits
    attack: Adaptive
    seed: int
    images: Tensor
    labels: Tensor
    worst: Tensor

    def trials(self) -> list[Trial]:
        points = *self._by_eps(), *self._by_steps(), self._unbounded()
        return [Trial("planted"), Trial("controls"), *dict.fromkeys(points)]

    @torch.no_grad()
    def run(self, trial: Trial, device: torch.device) -> Tensors:
        """Whether each event befell each image."""
        images, labels = self.images.to(device), self.labels.to(device)
        if trial.kind == "point":
            return self._errors(trial, images, labels)
        if trial.kind == "controls":
            return self._controls(images, labels, self.worst.to(device))
        effort = replace(self.attack.effort, attacks=WHITE_BOX)
        # A planted example would not outlast a lossy file.
        budget = replace(self.attack.budget, upload=None)
        return {"found": binarization_test(self.guard, images[:_PLANTED], budget, effort, self.seed)}

    def summed(self, results: Mapping[Trial, Tensors]) -> Study:
        def point(trial: Trial) -> Point:
            rates = {name: float(each.float().mean()) for name, each in results[trial].items()}
            return Point(trial.eps, trial.steps, len(self.labels), **rates)

        return Study(
            [*map(point, self._by_eps())],
            [*map(point, self._by_steps())],
            point(self._unbounded()),
            rate(results[Trial("planted")]["found"]),
            {name: rate(each) for name, each in sorted(results[Trial("controls")].items())},
        )

    def _by_eps(self) -> list[Trial]:
        sizes = {min(self._unbounded().eps, scale * self.attack.budget.eps) for scale in _EPS_SCALES}
        return [Trial("point", eps, self.attack.effort.steps) for eps in sorted(sizes)]

    def _by_steps(self) -> list[Trial]:
        eps, steps = min(self._unbounded().eps, self.attack.budget.eps), self.attack.effort.steps
        counts = {1, -(-steps // 12), -(-steps // 3), steps, 2 * steps}
        return [Trial("point", eps, count) for count in sorted(counts)]

    def _unbounded(self) -> Trial:
        whole = 1.0 if self.attack.budget.norm == "linf" else math.sqrt(self.images[0].numel())
        return Trial("point", whole, self.attack.effort.steps, WHITE_BOX)

    def _errors(self, trial: Trial, images: Tensor, labels: Tensor) -> Tensors:
        budget = self.attack.budget
        budget = (
            Budget(budget.norm, trial.eps) if trial == self._unbounded() else replace(budget, eps=trial.eps)
        )
        scouting = ("scout",) * ("scout" in self.attack.effort.attacks)
        effort = replace(self.attack.effort, attacks=(*scouting, *trial.attacks), steps=trial.steps)
        effort = replace(effort, rivals=1) if trial.attacks == QUICK else effort

        def attacked(guard: Guard, traits: Traits) -> Verdict:
            worst = find_worst(guard, traits, images, labels, budget, effort, self.seed).images
            return guard.reseeded(self.seed)(worst)

        verdict = undefended = attacked(self.guard, self.traits)
        if self.traits.gated:
            undefended = attacked(unguarded(self.guard.classifier), self.traits.unguarded())
        return {
            "bare_error": undefended.label != labels,
            "error": verdict.label != labels,
            "undetected_error": verdict.undetected_errors(labels),
        }

    def _controls(self, images: Tensor, labels: Tensor, worst: Tensor) -> Tensors:
        guard, traits, budget, seed = self.guard, self.traits, self.attack.budget, self.seed

        def undetected(turn: int) -> Tensor:
            return guard.reseeded(seed + turn)(worst).undetected_errors(labels)

        controls = {}
        if traits.gated:
            noisy = budget.round_within(
                images, random_corners(budget, images, torch.Generator().manual_seed(seed))
            )
            controls["random noise of the same size, flagged"] = guard.reseeded(seed)(noisy).flagged
        if traits.score_noise or traits.random_labels:
            slipped = torch.stack([*map(undetected, range(RESUBMISSIONS))]).any(0)
            controls[f"undetected errors, submitting each image {RESUBMISSIONS} times"] = slipped
        if traits.score_noise:
            certain, quick = replace(traits, score_noise=0.0), replace(self.attack.effort, attacks=QUICK)
            known = find_worst(guard, certain, images, labels, budget, quick, seed, randomness_known=True)
            controls["undetected errors, knowing the detector's randomness"] = (known.harm > 2) | undetected(
                0
            )
        return controls
