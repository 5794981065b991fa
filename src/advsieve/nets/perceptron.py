"""A network of one hidden layer that tells attacked rows from clean ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.nets.fitted import Fitted

_HIDDEN, _BATCH, _RATE, _DECAY = 128, 128, 0.015, 0.05
_FEWEST_STEPS, _MOST_STEPS = 200, 2000
_PART_DROPOUT, _UNIT_DROPOUT = 0.15, 0.2
# Rows are blurred by noise of this over the root of their number, in standard deviations.
_BLUR = 15.0


class Perceptron(Fitted):
    """Log-odds of an attack.

    Whole parts of each row are hidden at random as it learns. Otherwise it would lean on whichever part
    separates the attacks that it was shown, and miss others.
    """

    inner: Tensor
    inner_bias: Tensor
    outer: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__("inner", "inner_bias", "outer", "bias")

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(self, negatives: Tensor, positives: Tensor, part_widths: Sequence[int]) -> None:
        rows, generator = (
            self.fit_scale(torch.cat([negatives, positives])).clone(),
            torch.Generator().manual_seed(0),
        )

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator)

        parts = torch.arange(len(part_widths)).repeat_interleave(torch.tensor(part_widths))
        shapes = (rows.shape[1], _HIDDEN), (_HIDDEN,), (_HIDDEN,), (1,)
        weights = [((2 * uniform(*each) - 1) / each[0] ** 0.5).double().requires_grad_() for each in shapes]
        steps = min(max(len(rows) // 10, _FEWEST_STEPS), _MOST_STEPS)
        optimiser = torch.optim.AdamW(weights, weight_decay=_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, steps)
        # Two clean rows to each attacked one, as thresholds lie far out in the clean tail.
        attacked = torch.arange(3 * _BATCH) >= 2 * _BATCH
        first, count = attacked * len(negatives), torch.where(attacked, len(positives), len(negatives))
        for _ in range(steps):
            batch = rows[first + (uniform(len(attacked)) * count).long().minimum(count - 1)]
            batch = batch + _BLUR / len(rows) ** 0.5 * torch.randn(batch.shape, generator=generator)
            batch = batch * (uniform(len(batch), len(part_widths)) > _PART_DROPOUT)[:, parts]
            kept = (uniform(len(batch), _HIDDEN) > _UNIT_DROPOUT) / (1 - _UNIT_DROPOUT)
            optimiser.zero_grad()
            F.binary_cross_entropy_with_logits(_log_odds(batch, weights, kept), attacked.double()).backward()
            optimiser.step()
            schedule.step()
        self.keep(
            **{
                name: each.detach()
                for name, each in zip(("inner", "inner_bias", "outer", "bias"), weights, strict=True)
            }
        )

    def forward(self, features: Tensor) -> Tensor:
        weights = self.inner, self.inner_bias, self.outer, self.bias
        return _log_odds(self.standardised(features), weights).to(features)

    def weightiest(self, features: Tensor, part_widths: Sequence[int]) -> Tensor:
        """For each row, the part without which the log-odds fall most."""
        weights = self.inner, self.inner_bias, self.outer, self.bias
        parts = range(len(part_widths))
        kept = [[at != part for at in parts for _ in range(part_widths[at])] for part in parts]
        rows = self.standardised(features)
        return _log_odds(rows[:, None] * rows.new_tensor(kept), weights).argmin(1)


def _log_odds(rows: Tensor, weights: Sequence[Tensor], kept: Tensor | float = 1) -> Tensor:
    inner, inner_bias, outer, bias = weights
    return (F.silu(rows @ inner + inner_bias) * kept) @ outer + bias
