"""The worst image found so far for each input, as judged by the real guard on 8 bits."""

from itertools import count

import torch
from torch import Tensor

from advsieve.adaptive.standin import Route
from advsieve.adaptive.traits import Traits
from advsieve.attacks.budget import Budget
from advsieve.guard.core import Guard
from advsieve.images import to_uint8
from advsieve.ops.devices import batch_size_for

# An image's harm: 1 for a wrong label, and 2 more if it is not flagged. Luck counts for a share of each.
WRONG, UNDETECTED = 1.0, 3.0
_UNFLAGGED = ("slip", "companion")
_RANDOM_DRAWS = 6
_RISK_COST = 0.4


class Ledger:
    """`known_seed` fixes the detector's randomness, which is otherwise fresh at each judgement."""

    def __init__(
        self,
        guard: Guard,
        traits: Traits,
        clean: Tensor,
        labels: Tensor,
        budget: Budget,
        seed: int,
        known_seed: int | None = None,
    ) -> None:
        self.guard, self.traits, self.clean, self.labels, self.budget = guard, traits, clean, labels, budget
        self._seeds = count(seed << 32 | 1 << 31) if known_seed is None else count(known_seed, 0)
        self.images = to_uint8(clean)
        self.harm = self._judge(self.images, labels)
        self.attack = 0  # the number of the attack that is running; 0 stands for the clean image
        self.found_by = torch.zeros_like(labels)
        self.unconverged = torch.zeros_like(labels, dtype=torch.bool)
        self.attacked, self.blind = torch.zeros_like(self.unconverged), torch.zeros_like(self.unconverged)
        self.tried = torch.zeros_like(self.unconverged)  # by the attack that is running
        self.focus = torch.ones_like(self.unconverged)  # the rows that it may spend its effort on
        # For each of the likeliest wrong classes, the share of the label's lead over it that scouting left.
        self.gaps = torch.zeros(len(labels), 1, device=labels.device)

    def record_step(self, rows: Tensor, route: Route, point: Tensor, *gradients: Tensor) -> None:
        """A row is `attacked` once gradients have moved it by the unflagged route, and `blind` if one of
        them was not finite. The first is the label's.
        """
        self.blind[rows] |= ~torch.stack(gradients, dim=1).flatten(1, 2).sum((1, 2, 3)).isfinite()
        if route in _UNFLAGGED and not self.attacked[rows].all():
            moved = (to_uint8(point) != to_uint8(self.clean[rows])).flatten(1).any(1)
            self.attacked[rows] |= moved & gradients[0].flatten(1).any(1)

    def is_open(self, route: Route) -> Tensor:
        """Where an attack by this route could still do more harm."""
        return self.focus & (self.harm < (UNDETECTED if route in _UNFLAGGED else WRONG))

    def open_batches(self, route: Route) -> list[Tensor]:
        rows = torch.nonzero(self.is_open(route))[:, 0]
        self.tried[rows] = True
        return (
            list(rows.split(batch_size_for(self.clean, getattr(self.guard.detector, "passes", 1))))
            if len(rows)
            else []
        )

    def offer(self, rows: Tensor, images: Tensor) -> None:
        """Round the images into the budget, and keep those that do more harm than the rows' own."""
        if not len(rows):
            return
        images = self.budget.round_within(self.clean[rows], images)
        harm = self._judge(images, self.labels[rows])
        worse = harm > self.harm[rows]
        rows = rows[worse]
        self.images[rows], self.harm[rows], self.found_by[rows] = images[worse], harm[worse], self.attack

    def _judge(self, images: Tensor, labels: Tensor) -> Tensor:
        harms, images = [], self.budget.delivered(images)
        for _ in range(_RANDOM_DRAWS if self.traits.random_labels else 1):
            verdict = self.guard.reseeded(next(self._seeds))(images)
            risk = self._risk(verdict.score)
            passed = torch.where(risk > 0, 2 - _RISK_COST * risk, UNDETECTED)
            # Without a purifier or a companion the label is the same on either side of the threshold.
            caught = WRONG - _RISK_COST * risk * (
                self.guard.purifier is not None or self.guard.companion is not None
            )
            harms.append((verdict.label != labels) * torch.where(verdict.flagged, caught, passed))
        return torch.stack(harms).mean(0)

    def _risk(self, scores: Tensor) -> Tensor:
        """From 0 to 1: how near a random detector's score is to landing on the threshold's other side."""
        if not self.traits.score_noise:
            return torch.zeros_like(scores, dtype=torch.float32)
        return (
            (1 - (scores - self.guard.threshold).abs() / (2 * self.traits.score_noise)).clamp(min=0).float()
        )
