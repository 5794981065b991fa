"""The checks, curves and controls that go with an audit's figures."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advsieve.adaptive.checks import Evidence, attack_checks, companion_check, guard_checks, study_checks
from advsieve.adaptive.plan import ATTACKS, Adaptive, attackers_seed, find_worst
from advsieve.adaptive.standin import StandIn
from advsieve.adaptive.study import Study
from advsieve.adaptive.traits import Traits, unguarded
from advsieve.guard.core import Guard
from advsieve.ops.devices import batch_size_for, in_batches


class Review(NamedTuple):
    attack: Adaptive
    traits: Traits
    evidence: Evidence
    study: Study | None

    @staticmethod
    def joined(parts: list[Review]) -> Review:
        evidence = Evidence(*map(torch.cat, zip(*(part.evidence for part in parts), strict=True)))
        return parts[0]._replace(evidence=evidence)

    def plain(self) -> dict[str, Any]:
        checks = [*guard_checks(self.traits), *attack_checks(self.evidence, self.attack)]
        checks += [companion_check(self.evidence)] if self.traits.companion else []
        counts = self.evidence.found_by[self.evidence.harm > 0].bincount(minlength=len(ATTACKS) + 1).tolist()
        result: dict[str, Any] = {
            "found_by": {
                name: n for name, n in zip(("no attack needed", *ATTACKS), counts, strict=True) if n
            },
            "ran": {
                name: n for name, n in zip(ATTACKS, self.evidence.tried.sum(0).tolist(), strict=True) if n
            },
        }
        if self.study:
            checks += study_checks(self.study)
            curves = {"eps": self.study.by_eps, "steps": self.study.by_steps}
            result["curves"] = {
                axis: [point._asdict() for point in points] for axis, points in curves.items()
            }
            result["controls"] = {name: each._asdict() for name, each in self.study.controls.items()}
        return result | {"checks": [check._asdict() for check in checks]}


@torch.no_grad()
def stand_in_verdict(guard: Guard, traits: Traits, images: Tensor, labels: Tensor, seed: int) -> Tensor:
    """Which float images the attacker's stand-in takes for undetected errors."""
    stand_in = StandIn(guard, traits, attackers_seed(seed))
    size = batch_size_for(images)
    batches = zip(images.split(size), labels.split(size), strict=True)
    fooled = torch.cat([stand_in.fooling(*each, "slip") for each in batches]) > 0
    return fooled & (in_batches(stand_in.scores, images) <= guard.threshold)


def companion_falls(
    guard: Guard, traits: Traits, attack: Adaptive, images: Tensor, labels: Tensor, seed: int
) -> Tensor:
    """Which float images the companion gets wrong when it is attacked as a classifier of its own."""
    if guard.companion is None or traits.companion is None:
        return torch.zeros_like(labels, dtype=torch.bool)
    alone = replace(traits, classifier=traits.companion).unguarded()
    effort = replace(attack.effort, attacks=("scout", "pgd"))
    return (
        find_worst(
            unguarded(guard.companion.network), alone, images, labels, attack.budget, effort, seed
        ).harm
        > 0
    )
