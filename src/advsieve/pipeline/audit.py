"""Running the adaptive attacks over the devices, and reviewing them."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from advsieve.adaptive.checks import Evidence
from advsieve.adaptive.plan import Adaptive, Findings, find_worst
from advsieve.adaptive.review import Review, stand_in_verdict
from advsieve.adaptive.study import StudyPlan
from advsieve.adaptive.traits import Traits, probe
from advsieve.guard.core import Guard
from advsieve.images import to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import classify_set
from advsieve.loops.shards import map_jobs, map_shards
from advsieve.loops.store import Tensors
from advsieve.nets.convnet import ConvNet
from advsieve.ops.devices import evaluating, placed
from advsieve.training.fit import seeded, train
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Recipe

_SUBSTITUTE_PIXELS = 2**20
_STUDY_PIXELS = 2**16
_PROBED = 16
_PLACING = ("devices", "num_nodes", "strategy", "plugins")


def attack_guard(
    runtime: Runtime, title: str, attack: Adaptive, guard: Guard, images: Tensor, labels: Tensor
) -> tuple[Findings, Traits]:
    """The worst image found for each float image, and the traits that the attacks relied on."""
    with placed(runtime.device, guard), evaluating(guard), torch.no_grad():
        traits = probe(guard, images[:_PROBED].to(runtime.device), labels)
    substitute = (
        _substitute(runtime, guard.classifier, images, traits.classes)
        if "transfer" in attack.effort.attacks
        else None
    )

    def work(images: Tensor, labels: Tensor) -> Tensors:
        return find_worst(
            guard, traits, images, labels, attack.budget, attack.effort, runtime.seed, substitute
        )._asdict()

    networks = nn.ModuleList([guard] if substitute is None else [guard, substitute])
    cache = "audits", _settings(runtime, attack, guard, traits)
    return Findings(**map_shards(runtime, title, work, networks, (images, labels), cache)), traits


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

    def work(images: Tensor, labels: Tensor) -> Tensors:
        return {"undetected": stand_in_verdict(guard, traits, images, labels, runtime.seed)}

    expected = map_shards(runtime, "Checking the stand-in", work, guard, (worst, labels))["undetected"]
    evidence, few = Evidence(*findings[1:], undetected, expected == undetected), attack.effort.study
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


def _substitute(runtime: Runtime, classifier: nn.Module, images: Tensor, classes: int) -> nn.Module:
    """A small network that learns the classifier's labels for these images, and for blends of them."""
    count, channels, height, width = images.shape
    generator = torch.Generator().manual_seed(runtime.seed)
    wanted = max(32, _SUBSTITUTE_PIXELS // (height * width))
    own, other = torch.arange(wanted) % count, torch.randint(count, (wanted,), generator=generator)
    queries = to_uint8(images[own].lerp(images[other], torch.rand(wanted, 1, 1, 1, generator=generator) / 2))
    answers = classify_set(runtime, classifier, queries).clamp(min=0)
    widths = (16, 32, 64)[: min(height, width).bit_length() - 1]
    network = seeded(lambda: ConvNet(channels, classes, widths), runtime.seed)
    learner = ClassifierModule(network, Recipe(6, 32, 0.1, one_cycle=True), "substitute")
    # The user's callbacks and limits are for the guard's networks, and must not weaken its attacker.
    plain = replace(
        runtime, options=lambda: {key: each for key, each in runtime.options().items() if key in _PLACING}
    )
    train(plain, learner, (queries, answers), (queries[:32], answers[:32]))
    return network
