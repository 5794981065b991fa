"""Running the adaptive attacks over the devices, and reviewing them."""

import torch
from torch import Tensor, nn

from advsieve.adaptive.checks import Evidence
from advsieve.adaptive.plan import Adaptive, Findings, find_worst
from advsieve.adaptive.review import Review, companion_falls, stand_in_verdict
from advsieve.adaptive.smallest import Smallest, SmallestAttack
from advsieve.adaptive.study import StudyPlan
from advsieve.adaptive.traits import Traits, probe
from advsieve.guard.core import Guard
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_jobs, map_shards
from advsieve.loops.store import Tensors
from advsieve.ops.devices import evaluating, placed
from advsieve.training.transfer import substitute_for

_STUDY_PIXELS = 2**16
_PROBED = 16


def attack_guard(
    runtime: Runtime, title: str, attack: Adaptive, guard: Guard, images: Tensor, labels: Tensor
) -> tuple[Findings, Traits]:
    """The worst image found for each float image, and the traits that the attacks relied on."""
    traits = _probed(runtime, guard, images, labels)
    substitute = (
        substitute_for(runtime, guard.classifier, images) if "transfer" in attack.effort.attacks else None
    )

    def work(images: Tensor, labels: Tensor) -> Tensors:
        return find_worst(
            guard, traits, images, labels, attack.budget, attack.effort, runtime.seed, substitute
        )._asdict()

    networks = nn.ModuleList([guard] if substitute is None else [guard, substitute])
    cache = "audits", _settings(runtime, attack, guard, traits)
    return Findings(**map_shards(runtime, title, work, networks, (images, labels), cache)), traits


def attack_least(
    runtime: Runtime, attack: SmallestAttack, guard: Guard, images: Tensor, labels: Tensor
) -> Smallest:
    traits = _probed(runtime, guard, images, labels)

    def work(images: Tensor, labels: Tensor) -> Tensors:
        return attack(guard, traits, images, labels, runtime.seed)._asdict()

    cache = "audits", (attack, traits, runtime.seed, guard)
    return Smallest(
        **map_shards(runtime, "Finding the smallest attacks", work, guard, (images, labels), cache)
    )


def _probed(runtime: Runtime, guard: Guard, images: Tensor, labels: Tensor) -> Traits:
    with placed(runtime.device, guard), evaluating(guard), torch.no_grad():
        return probe(guard, images[:_PROBED].to(runtime.device), labels)


def review_attack(
    runtime: Runtime,
    attack: Adaptive,
    guard: Guard,
    traits: Traits,
    images: Tensor,
    labels: Tensor,
    findings: Findings,
    undetected: Tensor,
) -> Review:
    """`undetected` is the real guard's final verdict on the findings."""
    worst, settings = findings.images / 255, _settings(runtime, attack, guard, traits)

    def work(worst: Tensor, images: Tensor, labels: Tensor) -> Tensors:
        return {
            "undetected": stand_in_verdict(guard, traits, worst, labels, runtime.seed),
            "companion": companion_falls(guard, traits, attack, images, labels, runtime.seed),
        }

    found = map_shards(runtime, "Checking the stand-in", work, guard, (worst, images, labels))
    evidence = Evidence(*findings[1:], undetected, found["undetected"] == undetected, found["companion"])
    few = attack.effort.study
    if few is None:
        few = max(4, _STUDY_PIXELS // images[0, 0].numel())
    if not few:
        return Review(attack, traits, evidence, None)
    rows = images[:few], labels[:few], worst[:few]
    plan = StudyPlan(guard, traits, attack, runtime.seed, *rows)
    trials = plan.trials()
    results = map_jobs(runtime, "Checking the attack", plan.run, guard, trials, ("checks", (settings, rows)))
    return Review(attack, traits, evidence, plan.summed(dict(zip(trials, results, strict=True))))


def _settings(runtime: Runtime, attack: Adaptive, guard: Guard, traits: Traits) -> tuple[object, ...]:
    return attack, traits, runtime.seed, guard
