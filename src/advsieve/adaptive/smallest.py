"""The least change that makes each image an undetected error."""

from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from advsieve.adaptive.ledger import UNDETECTED
from advsieve.adaptive.plan import Effort, find_worst
from advsieve.adaptive.scout import rival_lead, rivals_of
from advsieve.adaptive.standin import StandIn
from advsieve.adaptive.traits import Traits, as_guard, probe
from advsieve.attacks.budget import TOLERANCE, Budget
from advsieve.errors import InputError
from advsieve.guard.core import Guard, Images
from advsieve.images import as_labels, to_uint8
from advsieve.nets.adapter import margin_against
from advsieve.ops.devices import batch_size_for, device_of, evaluating

_BISECTIONS, _SHRINKS = 18, 8
# A rival is given up once its boundary looks this many times as far as the best change found.
_HOPELESS = 1.5
# The ratio between the budgets at which a guard is attacked, and those attacks.
_GROWTH, _GUARD_ATTACKS = 1.5, ("joint", "pgd")


class Smallest(NamedTuple):
    """`distance` is 0 for an image that was wrong already, and infinite where no attack was found."""

    distance: Tensor
    images: Tensor


@dataclass(frozen=True)
class SmallestAttack:
    """`steps` along the boundary with each of the likeliest `rivals`. Where that does not fool a guard, its
    audit's quick attacks follow at growing budgets, up to `reach` times the `budget`, or with None to any.
    """

    budget: Budget
    steps: int = 20
    rivals: int = 9
    reach: float | None = 2.0

    def __post_init__(self) -> None:
        if self.budget != Budget(self.budget.norm, self.budget.eps) or self.budget.norm == "l1":
            raise InputError("The smallest attack is measured in plain linf or l2. Choose one of those.")
        if min(self.steps, self.rivals) < 1:
            raise InputError("The smallest attack needs steps and rivals of at least 1.")

    @torch.no_grad()
    def __call__(self, guard: Guard, traits: Traits, images: Tensor, labels: Tensor, seed: int) -> Smallest:
        """For float images, and a guard in eval mode."""
        size = batch_size_for(images, getattr(guard.detector, "passes", 1))
        batches = zip(images.split(size), labels.split(size), strict=True)
        found = [_Search(self, guard.reseeded(seed), traits, *each, seed).run() for each in batches]
        return Smallest(*map(torch.cat, zip(*found, strict=True)))


def smallest_attack(
    guard_or_classifier: nn.Module,
    images: Images,
    labels: Tensor,
    norm: Literal["linf", "l2"] = "linf",
    *,
    steps: int = 20,
    rivals: int = 9,
    seed: int = 0,
) -> Smallest:
    """Each image's least change that was found to give a wrong label without a flag, and those images.

    The share of distances above ε is the accuracy at ε, or rather a bound on it from above. 8-bit images
    stay 8-bit, so their L∞ distances are whole grey levels.
    """
    guard = as_guard(guard_or_classifier)
    attack, clean = SmallestAttack(Budget(norm, 1), steps, rivals, None), guard.preprocess(images).detach()
    truth, device = as_labels(labels, len(clean)), device_of(guard, clean.device)
    guard.check_shape(clean)
    if not len(clean):
        return Smallest(clean.new_zeros(0), clean)
    with torch.inference_mode(False), torch.no_grad(), evaluating(guard):
        moved, truth = clean.to(device, copy=True), truth.to(device, copy=True)
        found = attack(guard, probe(guard, moved, truth), moved, truth, seed)
    return Smallest(*(column.to(clean.device) for column in found))


class _Search:
    def __init__(
        self, attack: SmallestAttack, guard: Guard, traits: Traits, clean: Tensor, labels: Tensor, seed: int
    ) -> None:
        self.attack, self.guard, self.traits, self.seed = attack, guard, traits, seed
        self.clean, self.labels, self.stand_in = clean, labels, StandIn(guard, traits, seed)
        rounded = bool(((to_uint8(clean) / 255 - clean).abs() < TOLERANCE).all())
        self.ball, self.levels = (
            Budget(attack.budget.norm, 1, rounded),
            rounded and attack.budget.norm == "linf",
        )
        self.images, self.distance = clean.clone(), torch.where(guard(clean).label != labels, 0, torch.inf)
        # The least change that moves the hardest network's label, flagged or not.
        self.moved, self.moving = clean.clone(), self.distance.clone()

    def run(self) -> Smallest:
        logits = self.stand_in.logits(self.clean, self.stand_in.hardest)
        for rivals in rivals_of(logits, self.labels, self.attack.rivals).T:
            self._walk(rivals)
        self._offer(torch.nonzero(self.moving.isfinite() & (self.moving > 0))[:, 0], self.moved)
        if (rest := self.distance.isinf()).any():
            self._grow()
            self._shrink(torch.nonzero(rest & self.distance.isfinite())[:, 0])
        return Smallest(self.distance, self.images)

    def _walk(self, rivals: Tensor) -> None:
        """Step to the nearest point past the boundary, as the mean of the recent gradients draws it."""
        stand_in, floor = self.stand_in, 1.5 / 255 if self.levels else 0
        live, points = torch.nonzero(self.moving > floor)[:, 0], self.clean.clone()
        slopes, overshoot = torch.zeros_like(points), torch.zeros_like(self.distance)
        for step in range(self.attack.steps + 1):
            if not len(live):
                return
            clean, point = self.clean[live], points[live]
            loss = partial(rival_lead, labels=self.labels[live], rivals=rivals[live])
            logits, gradient = stand_in.climb_logits(point, stand_in.hardest, loss)
            fallen, length = (
                margin_against(logits, self.labels[live]) + stand_in.lead > 0,
                self._length(live, point),
            )
            better = fallen & (length < self.moving[live])
            self.moved[live[better]], self.moving[live[better]] = point[better], length[better]

            # A boundary curves away, so each miss aims farther past it. A hit starts again from just past.
            short, least = -loss(logits) - stand_in.lead, 1e-4 * logits.std(1)
            grown = 1.5 * overshoot[live] + short.clamp(min=0) * (0.3 * step if step > 1 else 0) / (step + 1)
            overshoot[live] = torch.where(fallen, least, grown + least)
            slopes[live] = slope = slopes[live].lerp(gradient.nan_to_num(0, 0, 0), max(0.25, 1 / (step + 1)))
            gain = short + overshoot[live] + (slope * (point - clean)).flatten(1).sum(1)
            aimed = self._least_change(clean, slope, gain)
            far = self._length(live, aimed)
            # Once something is found, only less is worth trying.
            cap = self.moving[live] - 1 / 255 if self.levels else self.moving[live] * (1 - 0.05 / (step + 1))
            if self.ball.norm == "linf":
                change = (aimed - clean).clamp(-cap[:, None, None, None], cap[:, None, None, None])
            else:
                change = (aimed - clean) * (cap / far.clamp(min=1e-12)).clamp(max=1)[:, None, None, None]
            points[live] = self.ball.as_stored(clean + change)
            patience = _HOPELESS * (2 if step < 2 else 1) * self.moving[live]
            live = live[(self.moving[live] > floor) & (far <= patience) & (far > 0)]

    def _least_change(self, clean: Tensor, slope: Tensor, gain: Tensor) -> Tensor:
        """The nearest storable image at which a linear function of that `slope` has risen by `gain`."""
        heading = self.ball.steepest(slope)
        # In the logarithm of the length.
        low, high = torch.full_like(gain, -16), torch.full_like(gain, 0 if self.ball.norm == "linf" else 8)

        def reached(logarithm: Tensor) -> Tensor:
            return self.ball.as_stored(torch.addcmul(clean, logarithm.exp()[:, None, None, None], heading))

        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            enough = ((reached(middle) - clean) * slope).flatten(1).sum(1) >= gain
            low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
        return reached(high)

    def _grow(self) -> None:
        attack, effort = self.attack, Effort(_GUARD_ATTACKS, 2 * self.attack.steps)
        unit = 1 if self.ball.norm == "linf" else self.clean[0].numel() ** 0.5
        most = unit if attack.reach is None else min(unit, attack.reach * attack.budget.eps)
        start = 1 / 255 if self.ball.norm == "linf" else unit / 255 / 8
        sizes = [*takewhile(lambda eps: eps < most, (start * _GROWTH**turn for turn in count())), most]
        for eps in sorted({Budget(self.ball.norm, each).radius for each in sizes}):
            hopeful = self.moving.isinf() | (self.moving <= eps + TOLERANCE)
            if len(rows := torch.nonzero(self.distance.isinf() & hopeful)[:, 0]):
                budget, tried = Budget(self.ball.norm, eps), self.clean.clone()
                found = find_worst(
                    self.guard, self.traits, tried[rows], self.labels[rows], budget, effort, self.seed
                )
                tried[rows] = found.images / 255
                self._offer(rows[found.harm > UNDETECTED / 2], tried)

    def _shrink(self, rows: Tensor) -> None:
        """Part of the change may be enough."""
        change, cut = self.images - self.clean, torch.full_like(self.distance, 0.5)
        kept = torch.ones_like(cut)
        for _ in range(_SHRINKS):
            before = self.distance.clone()
            self._offer(rows, self.ball.as_stored(self.clean + (kept - cut)[:, None, None, None] * change))
            kept, cut = torch.where(self.distance < before, kept - cut, kept), cut / 2

    def _offer(self, rows: Tensor, images: Tensor) -> None:
        """Keep those of these rows that are nearer, and that the real guard gets wrong without a flag."""
        rows = rows[self._length(rows, images[rows]) < self.distance[rows]]
        rows = rows[self.guard(images[rows]).undetected_errors(self.labels[rows]).to(rows.device)]
        self.images[rows], self.distance[rows] = images[rows], self._length(rows, images[rows])

    def _length(self, rows: Tensor, images: Tensor) -> Tensor:
        length = self.ball.length(images - self.clean[rows]).flatten()
        return (length * 255).round() / 255 if self.levels else length
