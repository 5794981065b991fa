"""The regressor's ground truth: attacked images, each with the λ that the search chooses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.bm3d.search import search
from advsieve.errors import InputError
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_shards
from advsieve.loops.store import Tensors
from advsieve.purifiers.paper_bm3d.purifier import PaperBm3d

_STEPS = 10


class LambdaLabels(NamedTuple):
    source: Tensor  # which clean image each row comes from
    attacked: Tensor
    label: Tensor
    lam: Tensor
    repaired: Tensor

    def rows(self, chosen: Tensor | slice) -> LambdaLabels:
        return LambdaLabels(*(column[chosen] for column in self))


def label_lambdas(purifier: PaperBm3d, data: FitData, grid: Sequence[float]) -> LambdaLabels:
    """Rows go by source image, then by ε. Only correctly classified images are used."""
    levels = (min(255, round(Budget("linf", data.eps).radius * 255 * scale)) for scale in purifier.eps_scales)
    attacks = [Pgd(Budget("linf", level / 255), _STEPS) for level in levels]
    correct = data.labels(data.defence[0]) == data.defence[1]
    clean, labels = (
        column[correct][: (purifier.pairs or len(correct)) // len(attacks)] for column in data.defence
    )
    if len(clean) < 2:
        raise InputError(
            f"The classifier gets {len(clean)} of {len(correct)} defence images right, too few to "
            "learn λ from. "
            "Check that the labels are in the classifier's order, or train it longer."
        )
    sets = [data.attacked(f"Attacking at {each.budget}", each, clean, labels) for each in attacks]
    attacked = torch.stack([each.images for each in sets], dim=1).flatten(0, 1)
    source = torch.arange(len(clean)).repeat_interleave(len(attacks))
    # The package would take months, so it never does the search.
    backend = "auto" if purifier.backend == "package" else purifier.backend

    def work(clean: Tensor, attacked: Tensor, labels: Tensor) -> Tensors:
        return search(data.classifier, clean, attacked, labels, grid, purifier.profile, backend)._asdict()

    columns, cache = (clean[source], attacked, labels[source]), ("lambda", (grid, purifier.profile))
    found = map_shards(data.runtime, "Searching for λ", work, data.classifier, columns, cache)
    return LambdaLabels(source, attacked, labels[source], found["lam"], found["repaired"])
