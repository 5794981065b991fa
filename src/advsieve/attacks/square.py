"""Square (after Andriushchenko et al. 2020): random search, one square at a time, with no gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.threats import square_mask
from advsieve.errors import InputError
from advsieve.nets.adapter import logits_of, margin_against

_DRAWN_AT_ONCE = 100


@dataclass(frozen=True)
class Square(Attack):
    """Stops at each image's first success."""

    rung = "queries"
    queries: int = 2000
    targeted: bool = False

    def __post_init__(self) -> None:
        if self.queries < 1:
            raise InputError(f"Square needs at least 1 query, not {self.queries}.")

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        def merit(rows: Tensor, tried: Tensor) -> Tensor:
            against = margin_against(logits_of(target, tried), labels[rows])
            return -against if self.targeted else against

        return square_search(self.budget, images, generators, self.queries, merit, lambda rows, *_: rows)


def square_search(
    budget: Budget,
    clean: Tensor,
    generators: Sequence[np.random.Generator],
    queries: int,
    merit_of: Callable[[Tensor, Tensor], Tensor],
    finished: Callable[[Tensor, Tensor, int], Tensor],
) -> Tensor:
    """The images of the highest `merit_of(rows, images)` found.

    Rows whose merit has just risen and is above 0 go to `finished(rows, images, query)`, which returns
    those that need no more search.
    """
    count, channels, height, width = clean.shape

    def uniform(*shape: int) -> Tensor:
        return torch.from_numpy(np.stack([each.random(shape, np.float32) for each in generators])).to(clean)

    stripes = (uniform(channels, 1, width) < 0.5) * 2.0 - 1
    change = budget.radius * budget.steepest(stripes.expand_as(clean))
    merit, live = clean.new_full((count,), -torch.inf), torch.arange(count, device=clean.device)
    for query in range(queries):
        if query % _DRAWN_AT_ONCE == 0:
            draws = uniform(_DRAWN_AT_ONCE, 3 + channels)
        # The squares' share of the image falls from 80% to 0.2%.
        share = 0.8 * 400 ** -((query / queries) ** 0.4)
        side = min(max(1, round((share * height * width) ** 0.5)), height, width)
        tried = _propose(budget, change[live], side, draws[live, query % _DRAWN_AT_ONCE]) if query else change
        images = budget.stored_within(clean[live], clean[live] + tried)
        reached = merit_of(live, images)
        better = reached > merit[live]
        change[live[better]], merit[live[better]] = tried[better], reached[better]
        if (ready := better & (reached > 0)).any():
            live = live[~torch.isin(live, finished(live[ready], images[ready], query))]
            if not len(live):
                break
    return (clean + change).clamp(0, 1)


def _propose(budget: Budget, change: Tensor, side: int, draws: Tensor) -> Tensor:
    """`draws` holds uniform numbers for the square's row, column, share and the sign of each channel."""
    height, width = change.shape[2:]
    top, left = ((draws[:, at] * (length - side + 1)).long() for at, length in enumerate((height, width)))
    inside = square_mask(top, left, side, height, width)
    signs = (draws[:, 3:, None, None] < 0.5) * 2.0 - 1
    if budget.norm == "linf":
        # A square that would stay as it is gets the opposite signs, so that no query is wasted.
        same = ((change * signs > 0) | ~inside).flatten(1).all(1)[:, None, None, None]
        return torch.where(inside, budget.radius * torch.where(same, -signs, signs), change)
    # In other norms the square takes a random share of the budget from the rest of the image.
    taken = draws[:, 2, None, None, None] / 2
    return budget.radius * budget.steepest(budget.steepest(change) + taken * budget.steepest(inside * signs))
