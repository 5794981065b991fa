"""An evolutionary attack that sees only the classifier's outputs, at the ShuffleDetect paper's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.pgd import log_odds_against
from advsieve.errors import InputError
from advsieve.nets.adapter import logits_of, margin_against
from advsieve.ops.devices import in_batches

_TILES = (16, 32, 48)
_INHERITED = 0.8
_LEAST_GAIN = 0.02
# At full pace the noise in the steps soon undoes their gain, which a targeted attack cannot afford.
_STALL, _LEAST_PACE = 6, 1 / 8


@dataclass(frozen=True)
class Evolution(Attack):
    """Each generation mutates the parent into `population` children, in opposite pairs, by ±`mutation` on
    square tiles. The next parent moves each pixel the way that the fitter children did, in this and recent
    generations: by `mutation` at first, and by half as much after each stall. An image stops at its first
    success, or after `patience` generations with no gain.
    """

    rung = "queries"
    population: int = 40
    generations: int = 10_000
    mutation: float = 1 / 255
    patience: int = 30
    targeted: bool = False

    def __post_init__(self) -> None:
        if min(self.population // 2, self.generations, self.patience) < 1 or self.mutation <= 0:
            raise InputError("Evolution needs a population of 2 or more, and its other settings above 0.")

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        parents, heritage, best = images.clone(), torch.zeros_like(images), images.clone()
        fittest, stale = images.new_full((len(images),), -torch.inf), torch.zeros_like(labels)
        pace = torch.full_like(fittest, self.mutation)
        live, sign = torch.arange(len(images), device=images.device), -1 if self.targeted else 1
        for generation in range(self.generations):
            mutations = self._mutations([generators[row] for row in live.tolist()], images, generation)
            children = parents[live, None] + self.mutation * torch.cat([mutations, -mutations], dim=1)
            size = children.shape[1]
            children = self.budget.stored_within(
                images[live].repeat_interleave(size, 0), children.flatten(0, 1)
            )
            logits, aims = (
                in_batches(lambda batch: logits_of(target, batch), children),
                labels[live].repeat_interleave(size),
            )
            fitness = sign * log_odds_against(logits, aims).view(-1, size)
            won = sign * margin_against(logits, aims).view(-1, size) > 0

            top, child = fitness.masked_fill(won, torch.inf).max(1)
            stale[live] = torch.where(top > fittest[live] + _LEAST_GAIN, 0, stale[live] + 1)
            stalled = stale[live] % _STALL == _STALL - 1
            pace[live] = (pace[live] / (1 + stalled)).clamp(min=self.mutation * _LEAST_PACE)
            better = top > fittest[live]
            best[live[better]] = children.unflatten(0, (-1, size))[better, child[better]]
            fittest[live[better]] = top[better]

            advantage = F.normalize(fitness[:, : size // 2] - fitness[:, size // 2 :], dim=1)
            heritage[live] = _INHERITED * heritage[live] + torch.einsum(
                "np,npchw->nchw", advantage, mutations
            )
            parents[live] = self.budget.moved(
                images[live], parents[live], pace[live, None, None, None] * heritage[live].sign()
            )
            live = live[~won.any(1) & (stale[live] < self.patience)]
            if not len(live):
                break
        return best

    def _mutations(
        self, generators: Sequence[np.random.Generator], images: Tensor, generation: int
    ) -> Tensor:
        """N×pairs×C×H×W signs. The tiles change size from one generation to the next."""
        channels, height, width = images.shape[1:]
        tiles = _TILES[generation % len(_TILES)]
        shape = self.population // 2, channels, min(tiles, height), min(tiles, width)
        signs = torch.from_numpy(
            np.concatenate([each.integers(2, size=shape, dtype=np.int8) for each in generators])
        )
        return F.interpolate(signs.to(images) * 2 - 1, (height, width)).unflatten(0, (len(generators), -1))
