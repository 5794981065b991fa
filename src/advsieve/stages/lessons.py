"""What a detector with attack `families` learns from: varied clean images, and many kinds of attack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.carlini import CarliniWagner
from advsieve.attacks.deepfool import DeepFool
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.square import Square
from advsieve.classify import NO_LABEL
from advsieve.data.variants import unfamiliar, varied
from advsieve.loops.runtime import Runtime
from advsieve.stages.attack import attack_set, classify_set

_FEWEST_SUCCESSES = 10
_MOST_VARIANTS = 3


def lesson_count(images: Tensor) -> int:
    """Fewer of larger images, which cost more and whose statistics vary less: 6,000 of 32², 430 of 224²."""
    return min(6000, round(6000 * (32**2 / (images.shape[2] * images.shape[3])) ** 0.68), 8 * len(images))


def curriculum(eps: float, shape: Sequence[int]) -> dict[str, list[Attack]]:
    """Each family's attacks, from faint ones up to `eps`. They are short, as only their traces matter."""
    values, levels = shape[0] * shape[1] * shape[2], max(1, round(Budget("linf", eps).radius * 255))

    def linf(share: float) -> Budget:
        return Budget("linf", max(1, round(levels * share)) / 255)

    def l2(share: float) -> Budget:
        return Budget("l2", share * levels / 255 * values**0.5)

    small = values <= 3 * 64**2
    return {
        "fgsm": [Pgd(linf(share), 1, 1, random_start=False) for share in (1 / 4, 1 / 4, 1 / 2, 1)],
        "pgd": [
            Pgd(linf(1 / 8), 5),
            Pgd(linf(1 / 4), 8, targeted=True),
            Pgd(linf(1), 8),
            Pgd(linf(1), 8, targeted=True),
        ],
        "pgd_l2": [Pgd(l2(1 / 12), 5), Pgd(l2(1 / 4), 8)],
        "cw": [CarliniWagner(l2(1), 30 if small else 15)] * 2,
        "deepfool": [DeepFool(l2(1), 10, rivals=1)] * 3,
        "square": [Square(linf(1), 100 if small else 10)] * (2 if small else 1),
    }


def clean_lessons(runtime: Runtime, images: Tensor, count: int) -> Tensor:
    """About `count` uint8 images in a seeded order: the given ones, and harmless variants of them."""
    images = images[: -(-count // 2)]
    turns = min(_MOST_VARIANTS, max(1, round(count / len(images)) - 1))
    pool = torch.cat([images, *(varied(images, runtime.seed, turn) for turn in range(turns))])
    return pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(runtime.seed))]


def with_unfamiliar(runtime: Runtime, pool: Tensor) -> Tensor:
    """All the clean lessons. Without the unfamiliar ones, mere doubt would pass for a faint attack."""
    return torch.cat([pool, unfamiliar(pool[: -(-len(pool) * 3 // 4)], runtime.seed)])


def attacked_lessons(
    runtime: Runtime, classifier: nn.Module, families: Sequence[str], eps: float, pool: Tensor, count: int
) -> Iterator[tuple[str, Tensor]]:
    """Each family's successful attacks on its share of the pool, against the classifier's own labels."""
    plan = curriculum(eps, pool.shape[1:])
    slots = [(family, attack) for family, attacks in plan.items() for attack in attacks]
    labels = classify_set(runtime, classifier, pool)
    # A crop of a picture can be blank, which some classifiers cannot label.
    pool, labels = pool[labels != NO_LABEL], labels[labels != NO_LABEL]
    share = min(len(pool), -(-count // len(slots)))
    for family in families:
        made = []
        for slot, (name, attack) in enumerate(slots):
            if name == family:
                rows = (slot * share + torch.arange(share)) % len(pool)
                attack = replace(attack, half=runtime.half) if isinstance(attack, Pgd) else attack
                title = f"Attacking for the detector: {family}, {attack.budget}"
                made.append(attack_set(runtime, title, attack, classifier, pool[rows], labels[rows]))
        images, succeeded = (
            torch.cat([each.images for each in made]),
            torch.cat([each.succeeded for each in made]),
        )
        # A classifier that resists leaves only attempts to learn from.
        yield family, images[succeeded] if succeeded.sum() >= min(_FEWEST_SUCCESSES, share) else images
