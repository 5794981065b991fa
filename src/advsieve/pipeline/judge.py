"""Judging a guard: one verdict per source image and attack."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.adaptive.plan import Adaptive
from advsieve.adaptive.review import Review
from advsieve.adaptive.smallest import SmallestAttack
from advsieve.attacks.base import Attack
from advsieve.attacks.budget import TOLERANCE, Budget
from advsieve.attacks.pgd import Pgd
from advsieve.data.harmless import HARMLESS, changed
from advsieve.data.source import ImageSet
from advsieve.errors import InputError
from advsieve.guard.core import Guard
from advsieve.images import Pairs, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import attack_set
from advsieve.loops.shards import map_images, map_shards, shard_rows
from advsieve.loops.store import Tensors
from advsieve.metrics import Estimate, Outcomes, rate
from advsieve.ops.devices import placed
from advsieve.pipeline.audit import attack_guard, attack_least, review_attack
from advsieve.pipeline.vetting import labels_of
from advsieve.report.ladder import breaking_point

_EXAMPLES = 8
_SHARDS_AT_ONCE = 32
# Those that a fit attacks, to say what it detects.
_HELD_OUT_PIXELS = 2**18

AnyAttack = Attack | Adaptive | SmallestAttack


class Judged(NamedTuple):
    outcomes: Outcomes
    # The first few images, as judged and as purified, in uint8.
    examples: Tensor
    purified: Tensor | None
    review: Review | None = None
    distance: Tensor | None = None  # of each image's smallest attack


def chunk_size(runtime: Runtime, height: int, width: int) -> int:
    """How many images to hold at once: whole shards, so that the cut changes no result."""
    return max(_SHARDS_AT_ONCE, runtime.processes) * shard_rows(runtime, height, width)


def judge_guard(
    runtime: Runtime,
    guard: Guard,
    attacks: Mapping[str, AnyAttack],
    chunks: Iterable[Pairs],
    twin: Callable[[], Guard] | None = None,
) -> dict[str, Judged]:
    """The outcomes of the clean uint8 images under "clean", then each attack's. Only verdicts are kept.

    `twin` gives the guard of an attacker who knows the recipe.
    """
    parts = [_judge_chunk(runtime, guard, attacks, *chunk, not at, twin) for at, chunk in enumerate(chunks)]
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _judge_chunk(
    runtime: Runtime,
    guard: Guard,
    attacks: Mapping[str, AnyAttack],
    images: Tensor,
    labels: Tensor,
    first: bool,
    twin: Callable[[], Guard] | None,
) -> dict[str, Judged]:
    judged = {"clean": judge_images(runtime, "clean", guard, images, labels)}
    clean = judged["clean"].outcomes
    # The smallest attack goes first, as it gives the first answer.
    for name, attack in sorted(attacks.items(), key=lambda each: not isinstance(each[1], SmallestAttack)):
        if isinstance(attack, Adaptive | SmallestAttack):
            judged[name] = _judge_aware(runtime, name, attack, guard, images / 255, labels, first, twin)
            outcomes = judged[name].outcomes
            succeeded = clean.correct(clean.classifier_label) & ~outcomes.correct(outcomes.classifier_label)
            outcomes = outcomes._replace(succeeded=succeeded)
        else:
            attacked = attack_set(runtime, f"Attacking with {name}", attack, guard.classifier, images, labels)
            judged[name] = judge_images(runtime, name, guard, attacked.images, labels)
            outcomes = judged[name].outcomes._replace(
                target=attacked.targets, succeeded=attacked.succeeded, out_of_budget=attacked.out_of_budget
            )
        judged[name] = judged[name]._replace(outcomes=outcomes)
    return (
        judged
        if first
        else {
            name: each._replace(examples=images[:0].clone(), purified=None) for name, each in judged.items()
        }
    )


def _judge_aware(
    runtime: Runtime,
    name: str,
    attack: Adaptive | SmallestAttack,
    guard: Guard,
    images: Tensor,
    labels: Tensor,
    first: bool,
    twin: Callable[[], Guard] | None,
) -> Judged:
    if isinstance(attack, SmallestAttack):
        distance, least = attack_least(runtime, attack, guard, images, labels)
        if first:
            runtime.say(f"First answer: {breaking_point(distance, attack.budget.norm)}")
        within = (distance <= attack.budget.eps + TOLERANCE)[:, None, None, None]
        judged = judge_images(runtime, name, guard, to_uint8(torch.where(within, least, images)), labels)
        return judged._replace(distance=distance)
    if attack.knows == "guard":
        attack = attack if first else replace(attack, effort=replace(attack.effort, study=0))
        return judge_adaptive(runtime, name, attack, guard, images, labels)[0]
    target = twin() if twin and attack.knows == "recipe" else guard
    findings, _ = attack_guard(runtime, f"Attacking with {name}", attack, target, images, labels)
    return judge_images(runtime, name, guard, findings.images, labels)


def _joined(parts: list[Judged]) -> Judged:
    outcomes = Outcomes(*map(torch.cat, zip(*(part.outcomes for part in parts), strict=True)))
    reviews = [part.review for part in parts if part.review]
    distances = [part.distance for part in parts if part.distance is not None]
    return parts[0]._replace(
        outcomes=outcomes,
        review=Review.joined(reviews) if reviews else None,
        distance=torch.cat(distances) if distances else None,
    )


def judge_adaptive(
    runtime: Runtime, name: str, attack: Adaptive, guard: Guard, images: Tensor, labels: Tensor
) -> tuple[Judged, Tensor]:
    """The fresh verdicts on the worst images found, with their review, and those images."""
    findings, traits = attack_guard(runtime, f"Attacking with {name}", attack, guard, images, labels)
    judged = judge_images(runtime, name, guard, findings.images, labels)
    undetected = judged.outcomes.undetected_errors()
    review = review_attack(runtime, attack, guard, traits, images, labels, findings, undetected)
    return judged._replace(review=review), findings.images


def judge_images(runtime: Runtime, name: str, guard: Guard, images: Tensor, labels: Tensor) -> Judged:
    guard = guard.reseeded(runtime.seed)

    def work(images: Tensor) -> Tensors:
        verdict = guard(images)
        purified_label = verdict.label.clone()
        if guard.relabels:
            purified_label[~verdict.flagged] = guard.recover(images[~verdict.flagged])
        return verdict._asdict() | {
            "classifier_label": verdict.classifier_label,
            "purified_label": purified_label,
        }

    verdicts = map_shards(
        runtime,
        f"Judging {name}",
        work,
        guard,
        (images,),
        ("verdicts", runtime.seed),
    )
    examples = to_uint8(images[:_EXAMPLES]).clone()
    with placed(runtime.device, guard):
        purified = None if guard.purifier is None else to_uint8(guard.purify(examples))
    never = torch.zeros_like(labels).bool()
    outcomes = Outcomes(labels, torch.full_like(labels, -1), succeeded=never, out_of_budget=never, **verdicts)
    return Judged(outcomes, examples, purified)


def flags_after_changes(runtime: Runtime, guard: Guard, images: Tensor) -> dict[str, Tensor]:
    """Which clean uint8 images are flagged after each harmless change."""
    guard = guard.reseeded(runtime.seed)

    def work(images: Tensor) -> Tensors:
        return {
            name: guard.flag(changed(images.cpu(), [change], runtime.seed, name, strength))
            for name, (change, strength) in HARMLESS.items()
        }

    flags = map_shards(
        runtime, "Judging harmless changes", work, guard, (images,), ("harmless", runtime.seed)
    )
    return {name: flags[name] for name in HARMLESS}


def held_out_detection(runtime: Runtime, guard: Guard, clean: ImageSet) -> Estimate:
    """The share of successful PGD attacks that is flagged, on a few images that taught the guard nothing."""
    some = clean.rows(range(len(clean.names))[: max(12, _HELD_OUT_PIXELS // clean.images.shape[2:].numel())])
    if not some.names:
        return Estimate(None, 0)
    attack, labels = (
        Pgd(Budget("linf", guard.provenance.eps or 0), 10),
        labels_of(runtime, guard.classifier, some),
    )
    try:
        made = attack_set(runtime, "Attacking held-out images", attack, guard.classifier, some.images, labels)
    except InputError:
        # Only the audit can attack a classifier that has no gradient.
        return Estimate(None, 0)
    flags = map_images(runtime, "Judging them", guard.reseeded(runtime.seed).flag, guard, made.images)
    return rate(flags[made.succeeded])
