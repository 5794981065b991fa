"""What a detector with attack `families` learns from: varied clean images, and many kinds of attack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.carlini import CarliniWagner
from advsieve.attacks.deepfool import DeepFool
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.square import Square
from advsieve.data.variants import unfamiliar, varied
from advsieve.images import Pairs, to_uint8
from advsieve.nets.adapter import NO_LABEL

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData

_FEWEST_SUCCESSES = 10
_MOST_VARIANTS = 3


def varied_examples(data: "FitData", families: Sequence[str], count: int | None) -> Pairs:
    """Clean images, and successful attacks of those families and of the one that the user chose."""
    count = count or lesson_count(data.defence[0])
    pool = clean_lessons(data.defence[0], count, data.runtime.seed)
    attacked = [each for _, each in attacked_lessons(data, families, pool, count)]
    if data.attack:
        share = (column[: -(-count // (len(attacked) + 1))] for column in data.defence)
        made = data.attacked("Attacking for the detector", data.attack, *share)
        attacked.append(to_uint8(made.images[made.succeeded]))
    return with_unfamiliar(pool, data.runtime.seed), torch.cat(attacked)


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


def clean_lessons(images: Tensor, count: int, seed: int) -> Tensor:
    """About `count` uint8 images in a seeded order: the given ones, and harmless variants of them."""
    images = images[: -(-count // 2)]
    turns = min(_MOST_VARIANTS, max(1, round(count / len(images)) - 1))
    pool = torch.cat([images, *(varied(images, seed, turn) for turn in range(turns))])
    return pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))]


def with_unfamiliar(pool: Tensor, seed: int) -> Tensor:
    """All the clean lessons. Without the unfamiliar ones, mere doubt would pass for a faint attack."""
    return torch.cat([pool, unfamiliar(pool[: -(-len(pool) * 3 // 4)], seed)])


def attacked_lessons(
    data: "FitData", families: Sequence[str], pool: Tensor, count: int
) -> Iterator[tuple[str, Tensor]]:
    """Each family's successful attacks on its share of the pool, against the classifier's own labels."""
    plan = curriculum(data.eps, pool.shape[1:])
    slots = [(family, attack) for family, attacks in plan.items() for attack in attacks]
    labels = data.labels(pool)
    # A crop of a picture can be blank, which some classifiers cannot label.
    pool, labels = pool[labels != NO_LABEL], labels[labels != NO_LABEL]
    share = min(len(pool), -(-count // len(slots)))
    for family in families:
        made = []
        for slot, (name, attack) in enumerate(slots):
            if name == family:
                rows = (slot * share + torch.arange(share)) % len(pool)
                attack = replace(attack, half=data.runtime.half) if isinstance(attack, Pgd) else attack
                title = f"Attacking for the detector: {family}, {attack.budget}"
                made.append(data.attacked(title, attack, pool[rows], labels[rows]))
        images, succeeded = (
            torch.cat([each.images for each in made]),
            torch.cat([each.succeeded for each in made]),
        )
        # A classifier that resists leaves only attempts to learn from.
        yield family, images[succeeded] if succeeded.sum() >= min(_FEWEST_SUCCESSES, share) else images
