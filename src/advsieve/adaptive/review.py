"""The checks, curves and controls that go with an audit's figures, as plain values."""

from typing import Any

import torch
from torch import Tensor

from advsieve.adaptive.checks import attack_checks, guard_checks, study_checks
from advsieve.adaptive.plan import ATTACKS, Adaptive, Findings, attackers_seed
from advsieve.adaptive.standin import StandIn, label_margin
from advsieve.adaptive.study import study
from advsieve.adaptive.traits import Traits
from advsieve.classify import in_batches
from advsieve.guard import Guard

_STUDY_PIXELS = 2**16


@torch.no_grad()
def review(
    guard: Guard,
    traits: Traits,
    images: Tensor,
    labels: Tensor,
    findings: Findings,
    undetected: Tensor,
    attack: Adaptive,
    seed: int,
) -> dict[str, Any]:
    """`undetected` is the real guard's final verdict on the findings."""
    budget, effort = attack.budget, attack.effort
    worst, stand_in = findings.images / 255, StandIn(guard, traits, attackers_seed(seed))
    fooled = label_margin(in_batches(lambda batch: stand_in.logits(batch, "slip"), worst), labels) > 0
    passed = in_batches(stand_in.scores, worst) <= guard.threshold
    checks = [*guard_checks(traits), *attack_checks(findings, undetected, (fooled & passed) == undetected)]
    counts = findings.found_by[findings.harm > 0].bincount(minlength=len(ATTACKS) + 1).tolist()
    result: dict[str, Any] = {
        "found_by": {name: n for name, n in zip(("no attack needed", *ATTACKS), counts, strict=True) if n}
    }

    few = (
        max(4, _STUDY_PIXELS // (images.shape[2] * images.shape[3])) if effort.study is None else effort.study
    )
    if few:
        studied = study(guard, traits, images[:few], labels[:few], worst[:few], budget, effort, seed)
        checks += study_checks(studied)
        curves = {"eps": studied.by_eps, "steps": studied.by_steps}
        result["curves"] = {axis: [point._asdict() for point in points] for axis, points in curves.items()}
        result["controls"] = {name: each._asdict() for name, each in studied.controls.items()}
    return result | {"checks": [check._asdict() for check in checks]}
