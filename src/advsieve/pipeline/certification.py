"""The noise-tuned copy of a classifier, and certified accuracy beside what an attack leaves."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.guard.core import Guard
from advsieve.images import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_jobs
from advsieve.loops.store import Tensors
from advsieve.metrics import rate
from advsieve.ops.devices import batch_size_for, trainable_copy
from advsieve.ops.randomness import image_generators
from advsieve.smoothing.certificates import certificates, majority
from advsieve.smoothing.classifier import Smoothed
from advsieve.training.fit import train
from advsieve.training.modules import SmoothingModule
from advsieve.training.recipe import Certification, SmoothingPlan

_CURVE_IMAGES = 256
# Radii, in multiples of σ.
_DRAWN, _ATTACKED = [step / 4 for step in range(11)], (1, 2)


def fit_noise_tuned(data: FitData, plan: SmoothingPlan, examples: Pairs) -> nn.Module:
    copy = trainable_copy(data.classifier)
    learner = SmoothingModule(Smoothed(copy, plan.sigma), plan.training, plan.consistency)
    taught = examples[0][: plan.images], examples[1][: plan.images]
    watched = data.defence[0][:_CURVE_IMAGES], data.defence[1][:_CURVE_IMAGES]
    train(data.runtime, learner, taught, watched, data.tuning_precision)
    return copy


def certified_accuracy(
    runtime: Runtime, guard: Guard, plan: Certification, images: Tensor, labels: Tensor
) -> dict[str, Any]:
    """The `certified` section of `metrics.json`, for uint8 images."""
    smoothed = Smoothed(guard.for_smoothing, plan.sigma, plan.denoiser)

    def work(shard: Pairs, device: torch.device) -> Tensors:
        images, labels = shard[0].to(device) / 255, shard[1].to(device)
        found = certificates(smoothed, images, runtime.seed, plan.alpha, None, plan.draws)._asdict()
        generators = image_generators(images, runtime.seed, "smoothed attack")
        for times in _ATTACKED:
            attack = Pgd(Budget("l2", times * plan.sigma, rounded=False), plan.steps, random_start=False)
            attacked = attack(partial(smoothed, draws=plan.attack_draws), images, labels, generators)  # type: ignore[arg-type]
            found[str(times)] = torch.from_numpy(majority(smoothed.votes(attacked, generators, plan.votes)))
        return found

    # An image costs a thousand passes, so shards are as small as the attack's batches.
    rows = max(1, batch_size_for(images) // plan.attack_draws)
    shards = list(zip(images.split(rows), labels.split(rows), strict=True))
    parts = map_jobs(runtime, "Certifying", work, smoothed, shards, ("certificates", (plan, runtime.seed)))
    found = {name: torch.cat([each[name] for each in parts]) for name in parts[0]}

    def point(times: float) -> dict[str, Any]:
        radius = times * plan.sigma
        certified = (found["label"] == labels) & (found["radius"] >= radius)
        linf = radius / images[0].numel() ** 0.5
        known = {"radius": radius, "linf": linf, "certified": rate(certified)._asdict()}
        if times not in _ATTACKED:
            return known
        left = found[str(int(times))] == labels
        return known | {"attacked": rate(left)._asdict(), "broken": int((certified & ~left).sum())}

    return {
        "classifier": "the guard's own" if guard.noise_tuned is None else "the guard's noise-tuned",
        "abstained": rate(found["label"] < 0)._asdict(),
        "curve": [*map(point, _DRAWN)],
        "settings": vars(plan),
    }
