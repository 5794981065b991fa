"""Attacks that use none of the guard's gradients, and so show up masked ones."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advsieve.adaptive.ledger import Ledger
from advsieve.adaptive.standin import Route, StandIn
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.square import square_search
from advsieve.ops.randomness import image_generators


def random_corners(budget: Budget, clean: Tensor, generator: torch.Generator) -> Tensor:
    """Noise as large as the budget allows."""
    noise = torch.randn(clean.shape, generator=generator).to(clean)
    return budget.moved(clean, clean, budget.radius * budget.steepest(noise))


def noise(ledger: Ledger, stand_in: StandIn) -> None:
    for rows in ledger.open_batches("slip"):
        ledger.offer(rows, random_corners(ledger.budget, ledger.clean[rows], stand_in.generator))


def grey(ledger: Ledger, stand_in: StandIn) -> None:
    """Move towards one flat image. At L∞ 128/255 all reach it, and so all get the same label."""
    for rows in ledger.open_batches("slip"):
        ledger.offer(rows, torch.full_like(ledger.clean[rows], 128 / 255))


@dataclass(frozen=True)
class Transfer:
    """PGD on another network, offered at several strengths."""

    substitute: nn.Module
    steps: int

    def __call__(self, ledger: Ledger, stand_in: StandIn) -> None:
        for rows in ledger.open_batches("slip"):
            clean, attack = ledger.clean[rows], Pgd(ledger.budget, self.steps, random_start=False)
            change = (
                attack(self.substitute, clean, ledger.labels[rows], image_generators(clean, 0, "transfer"))
                - clean
            )
            for scale in (1, 0.5, 0.25):
                still = ledger.is_open("slip")[rows]
                ledger.offer(rows[still], (clean + scale * change)[still])


@dataclass(frozen=True)
class Square:
    """The Square attack on the whole guard."""

    queries: int
    route: Route = "slip"

    def __call__(self, ledger: Ledger, stand_in: StandIn) -> None:
        for rows in ledger.open_batches(self.route):
            self._search(ledger, stand_in, rows)

    def _search(self, ledger: Ledger, stand_in: StandIn, rows: Tensor) -> None:
        clean, next_offer = ledger.clean[rows], torch.zeros_like(rows)

        def merit(live: Tensor, images: Tensor) -> Tensor:
            reached = stand_in.fooling(images, ledger.labels[rows[live]], self.route)
            if not stand_in.traits.gated:
                return reached
            passing = stand_in.gate_margin(stand_in.scores(images), self.route)
            return torch.where(passing < 0, reached.clamp(max=0) + passing, reached)

        def finished(live: Tensor, images: Tensor, query: int) -> Tensor:
            # The real guard can be slow, so each refusal makes the next offer wait longer.
            due = query >= next_offer[live]
            ledger.offer(rows[live[due]], images[due])
            next_offer[live[due]] = query + 2 + query // 8
            return live[~ledger.is_open(self.route)[rows[live]]]

        generators = image_generators(clean, stand_in.seed, f"square/{self.route}")
        best = square_search(ledger.budget, clean, generators, self.queries, merit, finished)
        still = ledger.is_open(self.route)[rows]
        ledger.offer(rows[still], best[still])
