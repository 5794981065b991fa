"""The ShuffleDetect paper's measures, all from one table of votes."""

from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.detectors.shuffle import votes_needed

RATIOS = (0.51, 0.54, 0.87, 0.91)
# An attack counts only if it succeeds on this share of the images.
LEAST_SUCCESS = 0.35


class Confusion(NamedTuple):
    """Of successful attacks, and of the clean images that they were made from."""

    tp: int
    fp: int
    fn: int

    @property
    def recall(self) -> float:
        return self.tp / max(1, self.tp + self.fn)

    @property
    def precision(self) -> float:
        return self.tp / max(1, self.tp + self.fp)

    @property
    def f1(self) -> float:
        return 2 * self.tp / max(1, 2 * self.tp + self.fp + self.fn)


def flagged(votes: Tensor, ratio: float) -> Tensor:
    """The paper's verdict from N×t votes."""
    return votes.sum(1) >= votes_needed(votes.shape[1], ratio)


def confusion(clean: Tensor, attacked: Tensor, ratio: float) -> Confusion:
    caught = flagged(attacked, ratio)
    return Confusion(int(caught.sum()), int(flagged(clean, ratio).sum()), int((~caught).sum()))


def psi(votes: Tensor) -> Tensor:
    """Entry [t − 1, s − 1] is Ψ(t, s): the share of images with at least s of the first t votes."""
    levels = torch.arange(1, votes.shape[1] + 1)
    return (votes.cumsum(1)[:, :, None] >= levels).float().mean(0)


def s_min(votes: Tensor) -> int:
    """The largest s that still catches every image that has any vote; 0 if none has."""
    counts = votes.sum(1)
    return int(counts[counts > 0].min()) if counts.any() else 0


def t_optimal(clean: Tensor, attacked: Tensor, ratio: float) -> int:
    """The fewest first permutations whose precision, recall and F1 reach those of all, to one decimal."""
    total = attacked.shape[1]

    def measures(t: int) -> Tensor:
        found = confusion(clean[:, :t], attacked[:, :t], ratio)
        return torch.tensor([found.precision, found.recall, found.f1]).round(decimals=1)

    # The paper starts where the ratio first differs from a unanimous vote.
    first = min(total, 3 if ratio < 0.6 else 12)
    return next(t for t in range(first, total + 1) if (measures(t) >= measures(total)).all())
