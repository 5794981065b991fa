"""The regressor's ground truth: attacked images, each with the λ that the search chooses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.bm3d.backends import check_backend
from advsieve.bm3d.profile import profile_named
from advsieve.bm3d.search import PAPER_GRID, candidate_grid, search
from advsieve.errors import InputError
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards
from advsieve.stages.attack import attack_set, classify_set
from advsieve.store import Tensors


@dataclass(frozen=True)
class PurifierPlan:
    """Up to `pairs` PGD images: each source image at every one of `eps_scales` times ε.

    With no `grid`, it is 4 levels in proportion to ε. The predicted λ is multiplied by the most accurate
    of `gains`; by default by 0.33 before a recovery classifier, which does better with mild filtering.
    """

    pairs: int
    eps_scales: Sequence[float] = (0.25, 0.5, 0.75, 1.0, 1.25)
    attack_steps: int = 10
    grid: Sequence[float] | None = PAPER_GRID
    gains: Sequence[float] | None = None
    profile: str = "standard"
    backend: str = "auto"

    def __post_init__(self) -> None:
        if not self.eps_scales or min(self.eps_scales) < 0 or self.attack_steps < 1:
            raise InputError(
                "The purifier needs eps_scales of 0 or more, such as [0.5,1], and attack_steps ≥ 1."
            )
        if self.pairs < 2 * len(self.eps_scales):
            raise InputError(
                f"purifier.pairs must be at least {2 * len(self.eps_scales)}: two images at each ε."
            )
        if self.gains is not None and not (self.gains and min(self.gains) > 0):
            raise InputError("purifier.gains must be positive, such as [1,2], or null.")
        candidate_grid(self.levels(1), 1)
        profile_named(self.profile)
        check_backend(self.backend)

    def levels(self, eps: float) -> Sequence[float]:
        if self.grid is not None:
            return self.grid
        # Up to 8 ε suits faint noise, and more than 0.5 only blurs.
        return [round(min(8 * max(eps, 1 / 255), 0.5) * step / 3, 4) for step in range(4)]

    def attacks(self, eps: float) -> list[Pgd]:
        levels = (min(255, round(Budget("linf", eps).radius * 255 * scale)) for scale in self.eps_scales)
        return [Pgd(Budget("linf", level / 255), self.attack_steps) for level in levels]


class LambdaLabels(NamedTuple):
    source: Tensor  # which clean image each row comes from
    attacked: Tensor
    label: Tensor
    lam: Tensor
    repaired: Tensor

    def rows(self, chosen: Tensor | slice) -> "LambdaLabels":
        return LambdaLabels(*(column[chosen] for column in self))


def label_lambdas(
    runtime: Runtime, classifier: nn.Module, plan: PurifierPlan, eps: float, defence: Pairs
) -> LambdaLabels:
    """Rows go by source image, then by ε. Only correctly classified images are used."""
    attacks = plan.attacks(eps)
    correct = classify_set(runtime, classifier, defence[0]) == defence[1]
    clean, labels = (column[correct][: plan.pairs // len(attacks)] for column in defence)
    if len(clean) < 2:
        raise InputError(
            f"The classifier gets {len(clean)} of {len(correct)} defence images right, too few to "
            "learn λ from. "
            "Check that the labels are in the classifier's order, or train it longer."
        )
    sets = [
        attack_set(runtime, f"Attacking at {each.budget}", each, classifier, clean, labels)
        for each in attacks
    ]
    attacked = torch.stack([each.images for each in sets], dim=1).flatten(0, 1)
    source = torch.arange(len(clean)).repeat_interleave(len(attacks))
    # The package would take months, so it never does the search.
    backend = "auto" if plan.backend == "package" else plan.backend

    def work(clean: Tensor, attacked: Tensor, labels: Tensor) -> Tensors:
        return search(classifier, clean, attacked, labels, plan.levels(eps), plan.profile, backend)._asdict()

    columns, cache = (clean[source], attacked, labels[source]), ("lambda", (plan.levels(eps), plan.profile))
    found = map_shards(runtime, "Searching for λ", work, classifier, columns, cache)
    return LambdaLabels(source, attacked, labels[source], found["lam"], found["repaired"])
