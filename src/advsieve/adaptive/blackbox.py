"""Attacks that use none of the guard's gradients, and so show up masked ones."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advsieve.adaptive.ledger import Ledger
from advsieve.adaptive.standin import Route, StandIn, label_margin
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.randomness import image_generators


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
    """Random search on the whole guard, one square at a time (after Andriushchenko et al. 2020)."""

    queries: int
    route: Route = "slip"

    def __call__(self, ledger: Ledger, stand_in: StandIn) -> None:
        for rows in ledger.open_batches(self.route):
            self._search(ledger, stand_in, rows)

    def _search(self, ledger: Ledger, stand_in: StandIn, rows: Tensor) -> None:
        budget, clean, labels = ledger.budget, ledger.clean[rows], ledger.labels[rows]
        _, channels, height, width = clean.shape
        stripes = torch.randn(len(rows), channels, 1, width, generator=stand_in.generator).sign().to(clean)
        change = budget.radius * budget.steepest(stripes.expand_as(clean))
        merit, next_offer = torch.full_like(labels, -torch.inf, dtype=clean.dtype), torch.zeros_like(rows)

        for query in range(self.queries):
            # The squares' share of the image falls from 80% to 0.2%.
            share = 0.8 * 400 ** -((query / self.queries) ** 0.4)
            side = min(max(1, round((share * height * width) ** 0.5)), height, width)
            tried = self._propose(budget, change, side, stand_in.generator) if query else change
            images = budget.round_within(clean, clean + tried) / 255
            reached = label_margin(stand_in.logits(images, self.route), labels)
            if stand_in.traits.detector_gradient is not None:
                passing = stand_in.gate_margin(stand_in.scores(images), self.route)
                reached = torch.where(passing < 0, reached.clamp(max=0) + passing, reached)
            better = reached > merit
            change[better], merit[better] = tried[better], reached[better]

            ready = better & (reached > 0) & (query >= next_offer)
            if ready.any():
                ledger.offer(rows[ready], images[ready])
                next_offer[ready] = query + 2 + query // 8
                live = ledger.is_open(self.route)[rows]
                rows, clean, labels, change, merit, next_offer = (
                    each[live] for each in (rows, clean, labels, change, merit, next_offer)
                )
                if not len(rows):
                    return
        ledger.offer(rows, clean + change)

    @staticmethod
    def _propose(budget: Budget, change: Tensor, side: int, generator: torch.Generator) -> Tensor:
        count, channels, height, width = change.shape

        def span(length: int) -> Tensor:
            offsets = torch.arange(length) - torch.randint(length - side + 1, (count, 1), generator=generator)
            return ((offsets >= 0) & (offsets < side)).to(change.device)

        inside = span(height)[:, None, :, None] & span(width)[:, None, None, :]
        signs = (torch.randint(2, (count, channels, 1, 1), generator=generator) * 2 - 1).to(change)
        if budget.norm == "linf":
            # A square that would stay as it is gets the opposite signs, so that no query is wasted.
            same = ((change * signs > 0) | ~inside).flatten(1).all(1)[:, None, None, None]
            return torch.where(inside, budget.radius * torch.where(same, -signs, signs), change)
        # In L2 the square takes a random share of the budget from the rest of the image.
        taken = (torch.rand(count, 1, 1, 1, generator=generator) * 0.5).to(change)
        return budget.radius * budget.steepest(
            budget.steepest(change) + taken * budget.steepest(inside * signs)
        )
