"""White-box attacks. Each must both change the label and get through the gate by its route."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from advsieve.adaptive.blackbox import random_corners
from advsieve.adaptive.ledger import Ledger
from advsieve.adaptive.standin import Route, StandIn, label_margin, unit
from advsieve.attacks.pgd import gradient_of, log_odds_against
from advsieve.ops.residuals import contrast

_MOMENTUM = 0.6
_REWEIGHT = 1.3
# With less of an image flat than this, leaving those regions alone would only repeat the plain attack.
_LEAST_FLAT = 0.1


@dataclass(frozen=True)
class Climb:
    """Steps shrink along a cosine from `first_step` budgets. The `rule` weighs label against gate:

    - `label` ignores the gate;
    - `joint` sums two hinges, and shifts weight to whichever goal is not met;
    - `selective` steps on the label until it is wrong, then on the gate, and `orthogonal` does the same
      with the other gradient projected out (Bryniarski et al. 2021);
    - `features` copies the logits and detector features of a clean image of another class.

    `rival` aims at the n-th likeliest wrong class. Unsigned steps leave less noise for a detector to see.
    `restart` starts from random noise and steers by the gradient's signs alone, which no squashing of the
    pixels can hide. `textured` leaves flat regions alone, where a detector sees the faintest change.
    """

    rule: Literal["label", "joint", "selective", "orthogonal", "features"]
    steps: int
    first_step: float
    signed: bool = True
    route: Route = "slip"
    rival: int | None = None
    restart: bool = False
    textured: bool = False

    def __call__(self, ledger: Ledger, stand_in: StandIn) -> None:
        for rows in ledger.open_batches(self.route):
            if self.textured:
                rows = rows[(contrast(ledger.clean[rows]) == 0).float().mean((1, 2, 3)) > _LEAST_FLAT]
            if len(rows):
                self._climb(ledger, stand_in, rows)

    def _climb(self, ledger: Ledger, stand_in: StandIn, rows: Tensor) -> None:
        budget, clean = ledger.budget, ledger.clean[rows]
        aims = self._aims(ledger, stand_in, rows)
        current, best, velocity = clean.clone(), clean.clone(), torch.zeros_like(clean)
        if self.restart:
            current = random_corners(budget, clean, stand_in.generator)
        free = contrast(clean) > 0 if self.textured else None
        merit, earlier_merit = clean.new_full((2, len(rows)), -torch.inf)
        weight, next_offer = torch.ones_like(merit), torch.zeros_like(rows)
        live = torch.arange(len(rows), device=rows.device)

        for step in range(self.steps + 1):
            # Measured on the 8-bit image, since rounding alone can sway a detector.
            point = budget.round_within(clean[live], current[live]) / 255
            fooling, to_fool, passing, to_pass = self._measure(
                stand_in, point, clean[live], ledger.labels[rows[live]], [aim[live] for aim in aims]
            )
            ledger.record_step(rows[live], self.route, point, to_fool, to_pass)
            to_fool, to_pass = unit(to_fool), unit(to_pass)
            reached = (
                torch.minimum(fooling, passing).clamp(min=0) + fooling.clamp(max=0) + passing.clamp(max=0)
            )
            better = reached >= merit[live]
            best[live[better]], merit[live[better]] = point[better], reached[better]
            if step == self.steps * 4 // 5:
                earlier_merit = merit.clone()

            # The real guard can be slow, so each refusal makes the next offer wait longer.
            ready = (fooling > 0) & (passing >= 0) & (step >= next_offer[live])
            ledger.offer(rows[live[ready]], point[ready])
            next_offer[live[ready]] = step + 2 + step // 2

            weight[live] *= _REWEIGHT ** ((fooling > 0).float() - (passing >= 0).float())
            if free is not None:
                to_fool, to_pass = unit(to_fool * free[live]), unit(to_pass * free[live])
            direction = self._direction(fooling, to_fool, passing, to_pass, weight[live])
            keep = 0 if self.rule in ("selective", "orthogonal") else _MOMENTUM
            velocity[live] = keep * velocity[live] + unit(
                budget.steepest(direction) if self.restart else direction
            )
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
            others = stand_in.logits(clean, self.route).scatter(1, labels[:, None], -torch.inf)
            return [others.topk(min(self.rival, others.shape[1] - 1)).indices[:, -1]]
        if self.rule == "features":
            distances = torch.cdist(clean.flatten(1), ledger.clean.flatten(1))
            guides = ledger.clean[
                distances.masked_fill(labels[:, None] == ledger.labels, torch.inf).argmin(1)
            ]
            return [stand_in.logits(guides, self.route), stand_in.features(guides)]
        return []

    def _measure(
        self, stand_in: StandIn, images: Tensor, clean: Tensor, labels: Tensor, aims: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """The label's margin and its gradient, then the same for the gate."""

        def loss(logits: Tensor) -> Tensor:
            if self.rule == "features":
                return -(logits - aims[0]).square().sum(1)
            if self.rival is not None:
                return logits.gather(1, torch.stack([labels, aims[0]], dim=1)).diff()[:, 0]
            return log_odds_against(logits, labels)

        logits, to_fool = stand_in.climb_logits(images, self.route, loss)
        fooling = label_margin(logits, labels)
        if self.rule == "label" or not stand_in.traits.gated:
            return fooling, to_fool, torch.full_like(fooling, torch.inf), torch.zeros_like(images)
        passing, to_pass = stand_in.climb_gate(images, clean, self.route)
        if self.rule == "features" and stand_in.traits.detector_gradient:
            closer = gradient_of(lambda x: -(stand_in.features(x) - aims[1]).square().sum(1), images)[1]
            to_pass = to_pass if closer is None else closer
        return fooling, to_fool, passing, to_pass

    def _direction(
        self, fooling: Tensor, to_fool: Tensor, passing: Tensor, to_pass: Tensor, weight: Tensor
    ) -> Tensor:
        fooling, passing, weight = (column[:, None, None, None] for column in (fooling, passing, weight))
        if self.rule in ("selective", "orthogonal"):
            on_gate = (fooling > 0) & (passing < 0)
            wanted, other = torch.where(on_gate, to_pass, to_fool), torch.where(on_gate, to_fool, to_pass)
            overlap = (wanted * other).mean((1, 2, 3), keepdim=True)
            return wanted - overlap * other if self.rule == "orthogonal" else wanted
        # Each hinge is flat once its goal is met with room to spare, unless both are.
        spare_label, spare_gate = fooling > 1, passing > 1
        return to_fool * (~spare_label | spare_gate) + weight.clamp(1e-3, 1e3) * to_pass * (
            ~spare_gate | spare_label
        )
