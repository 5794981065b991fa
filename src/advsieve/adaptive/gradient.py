"""White-box attacks. Each must both change the label and get through the gate by its route."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from advsieve.adaptive.blackbox import random_corners
from advsieve.adaptive.ledger import Ledger
from advsieve.adaptive.scout import rival_lead, rivals_of
from advsieve.adaptive.standin import Route, StandIn, label_margin, unit
from advsieve.attacks.pgd import gradient_of, log_odds_against
from advsieve.ops.residuals import contrast

_MOMENTUM = 0.6
_REWEIGHT, _GOALS = 1.3, 3
# With less of an image flat than this, leaving those regions alone would only repeat the plain attack.
_LEAST_FLAT = 0.1
# A rival is left alone if scouting found it this much farther than the nearest.
_FARTHER = 0.3


@dataclass(frozen=True)
class Climb:
    """Steps shrink along a cosine from `first_step` budgets. The `rule` weighs label against gate:

    - `label` ignores the gate;
    - `joint` sums a hinge for each goal, and shifts weight to those that are not met;
    - `selective` steps on the label until it is wrong, then on the gate, and `orthogonal` does the same
      with the other gradient projected out (Bryniarski et al. 2021);
    - `features` copies the logits and detector features of a clean image of another class.

    `rival` aims at the n-th likeliest wrong class. Unsigned steps leave less noise for a detector to see.
    `plain` has no momentum. Only the gradient's signs then count, which no squashing of the pixels can
    hide. `textured` leaves flat regions alone, where a detector sees the faintest change.
    A companion must be made unsure too, which is a third goal, unless one network is attacked `alone`.
    """

    rule: Literal["label", "joint", "selective", "orthogonal", "features"]
    steps: int
    first_step: float
    signed: bool = True
    route: Route = "slip"
    rival: int | None = None
    random_start: bool = False
    plain: bool = False
    textured: bool = False
    alone: bool = False

    def __call__(self, ledger: Ledger, stand_in: StandIn) -> None:
        for rows in ledger.open_batches(self.route):
            if self.textured:
                rows = rows[(contrast(ledger.clean[rows]) == 0).float().mean((1, 2, 3)) > _LEAST_FLAT]
            if self.rival is not None and self.rival <= (gaps := ledger.gaps[rows]).shape[1]:
                rows = rows[gaps[:, self.rival - 1] <= gaps.amin(1) + _FARTHER]
            if len(rows):
                self._climb(ledger, stand_in, rows)

    def _climb(self, ledger: Ledger, stand_in: StandIn, rows: Tensor) -> None:
        budget, clean = ledger.budget, ledger.clean[rows]
        aims = self._aims(ledger, stand_in, rows)
        current, best, velocity = clean.clone(), clean.clone(), torch.zeros_like(clean)
        if self.random_start:
            current = random_corners(budget, clean, stand_in.generator)
        free = contrast(clean) > 0 if self.textured else None
        merit, earlier_merit = clean.new_full((2, len(rows)), -torch.inf)
        weights, next_offer = clean.new_ones(_GOALS, len(rows)), torch.zeros_like(rows)
        live = torch.arange(len(rows), device=rows.device)

        for step in range(self.steps + 1):
            # Measured on the 8-bit image, since rounding alone can sway a detector.
            point = budget.round_within(clean[live], current[live]) / 255
            margins, gradients = self._measure(
                stand_in, point, clean[live], ledger.labels[rows[live]], [aim[live] for aim in aims]
            )
            ledger.record_step(rows[live], self.route, point, *gradients)
            reached = margins.amin(0).clamp(min=0) + margins.clamp(max=0).sum(0)
            better = reached >= merit[live]
            best[live[better]], merit[live[better]] = point[better], reached[better]
            if step == self.steps * 4 // 5:
                earlier_merit = merit.clone()

            # The real guard can be slow, so each refusal makes the next offer wait longer.
            met = torch.cat([margins[:1] > 0, margins[1:] >= 0])
            ready = met.all(0) & (step >= next_offer[live])
            ledger.offer(rows[live[ready]], point[ready])
            next_offer[live[ready]] = step + 2 + step // 2

            grown = weights[: len(met), live] * _REWEIGHT ** (~met).float()
            weights[: len(met), live] = grown = (grown / grown.amax(0)).clamp(min=1e-3)
            headings = torch.stack([unit(each if free is None else each * free[live]) for each in gradients])
            direction = self._direction(margins, met, headings, grown)
            keep = 0 if self.plain or self.rule in ("selective", "orthogonal") else _MOMENTUM
            velocity[live] = keep * velocity[live] + unit(direction)
            heading = (
                unit(velocity[live])
                if budget.norm == "linf" and not self.signed
                else budget.steepest(velocity[live])
            )
            length = budget.radius * self.first_step * (0.51 + 0.49 * math.cos(math.pi * step / self.steps))
            current[live] = budget.moved(clean[live], current[live], length * heading)
            live = live[ledger.is_open(self.route)[rows[live]]]
            if not len(live):
                return
        ledger.offer(rows[live], best[live])
        # At the pace of its last fifth, one more fifth would have got there.
        ledger.unconverged[rows[live]] |= ((merit < 0) & (2 * merit - earlier_merit > 0))[live]

    def _aims(self, ledger: Ledger, stand_in: StandIn, rows: Tensor) -> list[Tensor]:
        """The rival class, or the logits and features to copy, for each row."""
        clean, labels = ledger.clean[rows], ledger.labels[rows]
        if self.rival is not None:
            route = stand_in.hardest if self.route == "slip" and not self.alone else self.route
            return [rivals_of(stand_in.logits(clean, route), labels, self.rival)[:, -1]]
        if self.rule == "features":
            distances = torch.cdist(clean.flatten(1), ledger.clean.flatten(1))
            guides = ledger.clean[
                distances.masked_fill(labels[:, None] == ledger.labels, torch.inf).argmin(1)
            ]
            return [stand_in.logits(guides, self.route), stand_in.features(guides)]
        return []

    def _measure(
        self, stand_in: StandIn, images: Tensor, clean: Tensor, labels: Tensor, aims: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Each goal's margins and their gradients: the label's, then any companion's and any gate's."""

        def loss(logits: Tensor) -> Tensor:
            if self.rule == "features":
                return -(logits - aims[0]).square().sum(1)
            if self.rival is not None:
                return rival_lead(logits, labels, aims[0])
            return log_odds_against(logits, labels)

        logits, to_fool = stand_in.climb_logits(images, self.route, loss)
        goals = [(label_margin(logits, labels), to_fool)]
        if stand_in.traits.companion and not self.alone:
            aim = partial(log_odds_against, labels=labels) if self.rule == "features" else loss
            logits, to_unsettle = stand_in.climb_logits(images, "companion", aim)
            goals.append((label_margin(logits, labels, stand_in.lead), to_unsettle))
        if self.rule != "label" and stand_in.traits.gated:
            passing, to_pass = stand_in.climb_gate(images, clean, self.route)
            if self.rule == "features" and stand_in.traits.detector_gradient:
                closer = gradient_of(lambda x: -(stand_in.features(x) - aims[1]).square().sum(1), images)[1]
                to_pass = to_pass if closer is None else closer
            goals.append((passing, to_pass))
        return torch.stack([margin for margin, _ in goals]), [gradient for _, gradient in goals]

    def _direction(self, margins: Tensor, met: Tensor, headings: Tensor, weights: Tensor) -> Tensor:
        """From a row for each goal."""
        if self.rule in ("selective", "orthogonal"):
            first_unmet, images = met.int().argmin(0), torch.arange(met.shape[1], device=met.device)
            wanted = headings[first_unmet, images]
            other = unit(headings.sum(0) - wanted)
            overlap = (wanted * other).mean((1, 2, 3), keepdim=True)
            return wanted - overlap * other if self.rule == "orthogonal" else wanted
        # Each hinge is flat once its goal is met with room to spare, unless all are.
        spare = margins > 1
        return ((weights * (~spare | spare.all(0)))[..., None, None, None] * headings).sum(0)
