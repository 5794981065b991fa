"""The checks, curves and controls that go with an audit's figures."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from advsieve.adaptive.checks import Evidence, attack_checks, guard_checks, study_checks
from advsieve.adaptive.plan import ATTACKS, Adaptive, attackers_seed
from advsieve.adaptive.standin import StandIn, label_margin
from advsieve.adaptive.study import Study
from advsieve.adaptive.traits import Traits
from advsieve.guard.core import Guard
from advsieve.ops.devices import in_batches


class Review(NamedTuple):
    attack: Adaptive
    traits: Traits
    evidence: Evidence
    study: Study | None

    @staticmethod
    def joined(parts: list["Review"]) -> "Review":
        evidence = Evidence(*map(torch.cat, zip(*(part.evidence for part in parts), strict=True)))
        return parts[0]._replace(evidence=evidence)

    def plain(self) -> dict[str, Any]:
        checks = [*guard_checks(self.traits), *attack_checks(self.evidence, self.attack)]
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
    fooled = label_margin(in_batches(lambda batch: stand_in.logits(batch, "slip"), images), labels) > 0
    return fooled & (in_batches(stand_in.scores, images) <= guard.threshold)
