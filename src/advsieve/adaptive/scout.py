"""A few large steps at each rival class, which break most images and tell how near the rest are."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from advsieve.adaptive.ledger import UNDETECTED, WRONG, Ledger
from advsieve.adaptive.standin import StandIn, unit
from advsieve.nets.adapter import margin_against

# Each step's length in budgets, and the widest gap that is worth it.
_STEPS = (1.0, 1.0), (1.0, 1.0), (0.7, 0.8), (0.5, 0.6), (0.35, 0.45), (0.25, 0.35), (0.15, 0.25), (0.1, 0.2)
# A wave holds at least this many images, and all within this gap.
_FEWEST, _NEAR = 4, 0.15


def rival_lead(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    return logits.gather(1, torch.stack([labels, rivals], dim=1)).diff()[:, 0]


def rivals_of(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """N×count: the likeliest wrong classes, or all of them."""
    return logits.scatter(1, labels[:, None], -torch.inf).topk(min(count, logits.shape[1] - 1)).indices


@dataclass(frozen=True)
class Scout:
    """It ignores the gate: a label that cannot be changed that way cannot be changed unflagged either."""

    steps: int
    rivals: int

    def __call__(self, ledger: Ledger, stand_in: StandIn) -> None:
        ledger.gaps = ledger.gaps.repeat(1, min(self.rivals, stand_in.traits.classes - 1))
        for rows in ledger.open_batches("slip"):
            logits = stand_in.logits(ledger.clean[rows], stand_in.hardest)
            holding = margin_against(logits, ledger.labels[rows]) + stand_in.lead < 0
            for rank, rivals in enumerate(rivals_of(logits, ledger.labels[rows], self.rivals).T):
                if holding.any():
                    gaps = self._gaps(ledger, stand_in, rows[holding], rivals[holding])
                    ledger.gaps[rows[holding], rank] = gaps
                    holding[holding.clone()] = gaps > 0
        ledger.gaps[ledger.blind | ~ledger.attacked] = 0

    def _gaps(self, ledger: Ledger, stand_in: StandIn, rows: Tensor, rivals: Tensor) -> Tensor:
        budget, clean, labels = ledger.budget, ledger.clean[rows], ledger.labels[rows]
        current, velocity = clean.clone(), torch.zeros_like(clean)
        gaps, live = clean.new_ones(len(rows)), torch.arange(len(rows), device=rows.device)
        for step, (length, widest) in enumerate([*_STEPS[: self.steps], (0, 0)]):
            point = budget.round_within(clean[live], current[live]) / 255
            loss = partial(rival_lead, labels=labels[live], rivals=rivals[live])
            logits, gradient = stand_in.climb_logits(point, stand_in.hardest, loss)
            ledger.record_step(rows[live], "slip", point, gradient)
            left = -loss(logits) - stand_in.lead
            if not step:
                whole = left.clamp(min=1e-30)
            fallen = margin_against(logits, labels[live]) + stand_in.lead > 0
            gaps[live] = torch.minimum(gaps[live], (left / whole[live]).nan_to_num(0).clamp(min=0)) * ~fallen
            ledger.offer(rows[live[fallen]], point[fallen])
            velocity[live] = velocity[live] / 2 + unit(gradient)
            heading = budget.radius * length * budget.steepest(velocity[live])
            current[live] = budget.moved(clean[live], current[live], heading)
            if not len(live := live[(gaps[live] > 0) & (gaps[live] <= widest)]):
                break
        return gaps


def waves(ledger: Ledger) -> Iterator[Tensor]:
    """The images to attack in full, nearest to falling first.

    Where one falls, scouting had made it look too safe, so the next wave reaches twice as far as its gap.
    If it is flagged, its label only just fell, and a little farther is enough.
    """
    gaps, waiting, reach = ledger.gaps.amin(1), ledger.harm < UNDETECTED, _NEAR
    while waiting.any():
        holding = gaps[waiting & (gaps > 0)].sort().values[:_FEWEST].tolist()
        yield (wave := waiting & (gaps <= max([reach, *holding])))
        waiting = waiting & ~wave
        if not (fallen := wave & (gaps > 0) & (ledger.harm > WRONG / 2)).any():
            return
        farther = torch.where(ledger.harm > UNDETECTED / 2, 2 * gaps, gaps + _NEAR)
        reach = max(reach, float(farther[fallen].max()))
