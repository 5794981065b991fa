"""What a detector with attack `families` learns from: varied clean images, and many kinds of attack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.carlini import CarliniWagner
from advsieve.attacks.deepfool import DeepFool
from advsieve.attacks.pgd import Pgd, short_pgd
from advsieve.attacks.rays import RayS
from advsieve.attacks.square import Square
from advsieve.attacks.threats import Patch, Sparse, Subspace
from advsieve.attacks.upload import Upload
from advsieve.data import harmless
from advsieve.images import Pairs, is_small, to_uint8
from advsieve.nets.adapter import NO_LABEL

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData

FAMILIES = (
    "fgsm",
    "pgd",
    "pgd_l2",
    "cw",
    "deepfool",
    "square",
    "rays",
    "upload",
    "patch",
    "sparse",
    "smooth",
    "brightness",
    "colour",
    "transfer",
)

_FEWEST_SUCCESSES = 10
# Their widths, and their queries for each image. Neither is the substitute that an evaluation attacks with.
_SUBSTITUTES = {(16, 40): 1, (12, 32, 48): 3}
# Repeats weigh a change.
_CHANGES: Sequence[harmless.Change] = (
    *[harmless.noise, harmless.blur, harmless.jpeg, harmless.camera, harmless.exposure] * 2,
    harmless.grain,
    harmless.webp,
    harmless.sharpening,
    harmless.tone,
    harmless.grey,
    harmless.crop,
    harmless.shrinking,
)


def varied_examples(data: FitData, families: Sequence[str], count: int | None) -> Pairs:
    """Clean images, and successful attacks of those families and of the one that the user chose."""
    count = count or lesson_count(data.defence[0])
    attacked = [each for _, each in attacked_lessons(data, families, count)]
    if data.attack:
        share = (column[: -(-count // (len(attacked) + 1))] for column in data.defence)
        made = data.attacked("Attacking for the detector", data.attack, *share)
        attacked.append(to_uint8(made.images[made.succeeded]))
    return clean_lessons(data.defence[0], count, data.runtime.seed), torch.cat(attacked)


def lesson_count(images: Tensor) -> int:
    """Fewer of larger images, which cost more and whose statistics vary less: 12,000 of 32², 245 of 224²."""
    return max(1, min(12000, 12000 * 32**2 // images[0, 0].numel(), 8 * len(images)))


def curriculum(eps: float, shape: Sequence[int]) -> dict[str, list[Attack]]:
    """Each family's attacks, from faint ones up to `eps`. They are short, as only their traces matter."""
    values, levels = shape[0] * shape[1] * shape[2], max(1, round(Budget("linf", eps).radius * 255))
    small, colour = is_small(shape), shape[0] == 3
    steps = short_pgd(eps, shape).steps

    def size(share: float) -> float:
        return min(255, max(1, round(levels * share))) / 255

    def linf(share: float, upload: Upload | None = None) -> Budget:
        return Budget("linf", size(share), upload=upload)

    def l2(share: float) -> Budget:
        return Budget("l2", share * levels / 255 * values**0.5)

    def within(share: float, grid: float = 1, only: Literal["brightness", "colour"] | None = None) -> Attack:
        return Pgd(Subspace("linf", size(share), share=grid, only=only), steps)

    def more(*attacks: Attack) -> list[Attack]:
        """For small images alone. A photo gives these away at once, or they would cost too much."""
        return [*attacks] * small

    return {
        "fgsm": [Pgd(linf(share), 1, 1, random_start=False) for share in (1 / 4, 1 / 4, 1 / 2, 1)],
        "pgd": [
            Pgd(linf(1 / 8), steps),
            Pgd(linf(1 / 4), steps, targeted=True),
            Pgd(linf(1), steps),
            *more(Pgd(linf(1), steps, targeted=True)),
        ],
        "pgd_l2": [Pgd(l2(1 / 12), 4), *more(Pgd(l2(1 / 4), steps))],
        "cw": [CarliniWagner(l2(1), 30 if small else 8)],
        "deepfool": [DeepFool(l2(1), 10 if small else 4, rivals=1)] * 3,
        "square": [Square(linf(1), 150 if small else 2)] * (2 if small else 1),
        "rays": more(*[RayS(linf(1), 200)] * 4),
        "upload": [
            Pgd(linf(1 / 4, Upload(quality=80, scale=1.5)), steps),
            Pgd(linf(1 / 2, Upload(quality=70)), steps),
            Pgd(linf(1, Upload(quality=60)), steps),
            Pgd(linf(1, Upload(quality=80, scale=1.5)), steps, targeted=True),
            *more(
                *(
                    Pgd(linf(1, Upload(quality=quality, survive=quality < 70)), steps)
                    for quality in (45, 50, 55, 65, 70, 75, 85)
                )
            ),
        ],
        "patch": [
            Pgd(Patch("linf", 1, share=0.04), 10, 3),
            *more(Pgd(Patch("linf", 1, share=0.02), 10, 3), Pgd(Patch("linf", 0.3, share=0.08), 8, 3)),
        ],
        "sparse": [
            Pgd(Sparse("linf", 1, share=0.005), steps, 4, False),
            *more(Pgd(Sparse("linf", 0.5, share=0.02), steps, 4, False)),
        ],
        "smooth": [within(1, grid=0.25), *more(within(3 / 4, grid=0.5))],
        "brightness": [within(1 / 4, only="brightness"), *more(within(3 / 4, only="brightness"))] * colour,
        "colour": [within(2, grid=0.25, only="colour"), *more(within(1, grid=0.5, only="colour"))] * colour,
    }


def clean_lessons(images: Tensor, count: int, seed: int) -> Tensor:
    """uint8 images as they are, after harmless changes, and upside down.

    A classifier is unsure of the last, as of other people's pictures. Without them, mere doubt would pass
    for a faint attack.
    """
    images = images[:count]
    forms = [(each, _CHANGES) for each in (images, images, images, images.flip(2))]
    # Compression alone can change a small image's label. It must be as common here as among the attacks.
    # So must noise, which a transferred attack resembles.
    if is_small(images.shape[1:]):
        forms += [(images, (each,)) for each in (harmless.jpeg, harmless.jpeg, harmless.noise)]
    return torch.cat(
        [images, *(harmless.changed(*form, seed, f"lesson/{turn}") for turn, form in enumerate(forms))]
    )


def attacked_lessons(data: FitData, families: Sequence[str], count: int) -> Iterator[tuple[str, Tensor]]:
    """Each family's successes on its share of the images, against the classifier's own labels."""
    seed, images = data.runtime.seed, data.defence[0][:count]
    pool = torch.cat([images, harmless.changed(images[::2], _CHANGES, seed, "attacked")])
    pool = pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))][:count]
    # A crop of a picture can be blank, which some classifiers cannot label.
    labels = data.labels(pool, data.half)
    pool, labels = pool[labels != NO_LABEL], labels[labels != NO_LABEL]
    slots = [
        (family, attack)
        for family, attacks in curriculum(data.eps, pool.shape[1:]).items()
        for attack in attacks
    ]
    share = min(len(images), -(-count // len(slots)))

    def made(slot: int, family: str, attack: Attack) -> tuple[Tensor, Tensor, Tensor]:
        """Clean images, their attacked copies, and where those succeeded."""
        rows = (slot * share + torch.arange(share)) % len(pool)
        if family == "pgd" and isinstance(attack, Pgd) and not attack.targeted:
            clean, found = images[:share], data.first_attacked(attack, share)
        else:
            attack = replace(attack, half=data.half) if isinstance(attack, Pgd) else attack
            clean = pool[rows]
            found = data.attacked(
                f"Attacking for the detector: {family}, {attack.budget}", attack, clean, labels[rows]
            )
        return clean, found.images, found.succeeded

    for family in families:
        if family == "transfer" and is_small(pool.shape[1:]):
            last = slice(-max(4, count // 8), None)
            yield family, _transferred(data, images, pool[last], labels[last])
        elif pairs := [made(slot, *each) for slot, each in enumerate(slots) if each[0] == family]:
            clean, attacked, succeeded = map(torch.cat, zip(*pairs, strict=True))
            # A classifier that resists leaves only attempts to learn from.
            if succeeded.sum() >= min(_FEWEST_SUCCESSES, len(clean) / 5):
                clean, attacked = clean[succeeded], attacked[succeeded]
            some = slice(None, None, 3 if is_small(pool.shape[1:]) else 2)
            yield family, torch.cat([attacked, _weakened(data, clean[some], attacked[some])])


def _transferred(data: FitData, taught: Tensor, images: Tensor, labels: Tensor) -> Tensor:
    """Attacks on substitutes. Few succeed, but all leave the traces that a better substitute's would."""
    from advsieve.training.transfer import Transfer, substitute_for  # Lightning is slow to import

    pixels, budget = taught[:, 0].numel(), Budget("linf", max(data.eps, 1 / 255))
    sources = (
        substitute_for(data.runtime, data.classifier, taught, times * pixels, widths)
        for widths, times in _SUBSTITUTES.items()
    )
    attacks = [Transfer(budget, steps, source=each) for each in sources for steps in (1, 8)]
    shares = zip(attacks, images.chunk(len(attacks)), labels.chunk(len(attacks)), strict=False)
    return torch.cat([data.attacked("Attacking for the detector: transfer", *each).images for each in shares])


def _weakened(data: FitData, clean: Tensor, attacked: Tensor) -> Tensor:
    """More lessons at no further gradient: from part of an attack's way, and after a harmless change."""
    along = torch.linspace(0.5, 1, len(clean))[:, None, None, None]
    weakened = harmless.changed(
        to_uint8((clean / 255).lerp(attacked / 255, along)), _CHANGES, data.runtime.seed, "weakened"
    )
    given, wanted = data.labels(torch.cat([weakened, clean]), data.half).chunk(2)
    return weakened[given != wanted]
