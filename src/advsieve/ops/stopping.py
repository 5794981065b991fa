"""When a count of votes can stop: tables over (votes cast, votes for)."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


@lru_cache(maxsize=2)
def votes_to_cast(total: int, needed: int, error_rate: float) -> Tensor:
    """The fewest further votes that could settle whether `needed` of `total` are for; 0 once it is settled.

    It is settled when the chance that the remaining votes overturn it is at most `error_rate`, under a
    uniform prior on the share of votes for. At a rate of 0 they cannot.
    """
    reaches = (np.arange(total + 1) >= needed).astype(float)
    table = np.zeros((total + 1, total + 1), np.int16)
    for cast in range(total - 1, -1, -1):
        votes = np.arange(cast + 1)
        # Laplace's rule of succession gives the chance that the next vote is for.
        share = (votes + 1) / (cast + 2)
        reaches = share * reaches[1:] + (1 - share) * reaches[:-1]
        settled = (votes >= needed) | (votes + total - cast < needed)
        if error_rate and cast:
            # The share so far becomes the score, so it must lie on the verdict's side.
            leading = votes * total > (needed - 0.5) * cast
            settled |= np.where(leading, 1 - reaches, reaches) <= error_rate
        later = table[cast + 1]
        table[cast, : cast + 1] = np.where(settled, 0, 1 + np.minimum(later[: cast + 1], later[1 : cast + 2]))
    return torch.from_numpy(table)


def replay(votes: Tensor, needed: int, error_rate: float) -> tuple[Tensor, Tensor]:
    """How many of N×total recorded votes the rule would have cast, and how many of those are for."""
    counts = torch.nn.functional.pad(votes.long().cumsum(1), (1, 0))
    table = votes_to_cast(votes.shape[1], needed, error_rate)
    cast = (table[torch.arange(counts.shape[1]), counts] == 0).long().argmax(1)
    return cast, counts.gather(1, cast[:, None])[:, 0]
