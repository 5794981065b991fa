"""Logistic regressions on overlapping sets of features, of which the most alarmed one decides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advsieve.nets.fitted import Fitted

# Against the weights' penalty. It is the same as scikit-learn's C, which is being renamed.
_DATA_WEIGHT = 0.3
_TAIL, _SOFTER = 0.98, 0.75


class Experts(Fitted):
    """max over experts of weights · features + bias, each scaled to put clean rows' median at 0 and their
    98th percentile at 1, or at 0.75 for all but the first.

    One regression on everything leans on whichever features separate the attacks it was shown. An expert
    that is denied those features keeps the others sharp for attacks that it was not shown. It is
    also more easily startled by strange clean images, so it speaks more softly.
    """

    weights: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__("weights", "bias")

    def fit(self, negatives: Tensor, positives: Tensor, columns: Sequence[Sequence[int]]) -> None:
        from sklearn.linear_model import LogisticRegression  # slow to import

        rows = self.fit_scale(torch.cat([negatives, positives]))
        attacked = torch.arange(len(rows)) >= len(negatives)
        weights = rows.new_zeros(len(columns), rows.shape[1])
        for expert, chosen in zip(weights, map(list, columns), strict=True):
            model = LogisticRegression(class_weight="balanced", max_iter=2000)
            model.fit(rows[:, chosen].numpy(), attacked.numpy(), sample_weight=_DATA_WEIGHT)
            expert[chosen] = rows.new_tensor(model.coef_[0])
        median, tail = (rows[~attacked] @ weights.T).quantile(rows.new_tensor([0.5, _TAIL]), dim=0)
        width = (tail - median).clamp(min=1e-3)
        width[1:] /= _SOFTER
        self.keep(weights=weights / width[:, None], bias=-median / width)

    def forward(self, features: Tensor) -> Tensor:
        return (self.standardised(features) @ self.weights.T + self.bias).amax(1).to(features)
