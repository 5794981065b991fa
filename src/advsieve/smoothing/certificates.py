"""Votes under noise, turned into certified radii."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from advsieve.errors import InputError
from advsieve.ops.randomness import image_generators
from advsieve.smoothing.bounds import exceeds, hopeless, lower_bound
from advsieve.smoothing.classifier import Smoothed

ABSTAIN = -1
# Few images come near the budget for settling a radius, so it can be the larger.
USUAL_DRAWS, _SETTLING_DRAWS, _MOST_DRAWS = 1000, 3000, 10**6
# These choose the label, and are no part of its proof.
_FIRST_DRAWS = 8
_VOTES_AT_ONCE = 2**18

Generators = Sequence[np.random.Generator]


class Certificate(NamedTuple):
    """No change shorter than `radius` in L2 alters the smoothed `label`, but for a chance of α an image.

    An abstention has the label −1 and the radius 0. `draws` counts each image's passes.
    """

    label: Tensor
    radius: Tensor
    draws: Tensor


def certificates(
    smoothed: Smoothed, images: Tensor, seed: int, alpha: float, radius: float | None, draws: int | None
) -> Certificate:
    """The given `radius` in as few draws as settle it, or else the largest that all the `draws` prove."""
    if not 0 < alpha < 0.5:
        raise InputError(f"alpha is the chance of a false certificate, such as 0.001, not {alpha:g}.")
    if draws is not None and not _FIRST_DRAWS < draws <= _MOST_DRAWS:
        raise InputError(f"draws must be from {_FIRST_DRAWS + 1} to {_MOST_DRAWS:,}, not {draws}.")
    test = None if radius is None else _SequentialTest(radius, smoothed.sigma, alpha, draws)
    found = [(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))]
    at_once = max(1, _VOTES_AT_ONCE // (test.budget if test else draws or USUAL_DRAWS))
    for start in range(0, len(images), at_once):
        batch = images[start : start + at_once]
        # By the place too, so that a repeated image gets noise of its own.
        noise = [image_generators(each[None], seed, f"noise/{at}")[0] for at, each in enumerate(batch, start)]
        found.append(
            test(smoothed, batch, noise)
            if test
            else _largest(smoothed, batch, noise, alpha, draws or USUAL_DRAWS)
        )
    label, radii, spent = (torch.from_numpy(np.concatenate(each)) for each in zip(*found, strict=True))
    return Certificate(label, radii.float() * (label != ABSTAIN), spent)


def majority(votes: np.ndarray) -> np.ndarray:
    return stats.mode(votes, axis=1).mode


def _largest(
    smoothed: Smoothed, images: Tensor, noise: Generators, alpha: float, draws: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first, rest = np.hsplit(smoothed.votes(images, noise, draws), [max(_FIRST_DRAWS, math.isqrt(draws))])
    label = majority(first)
    chance = lower_bound((rest == label[:, None]).sum(1), rest.shape[1], alpha).clip(min=0.5)
    radii = smoothed.sigma * special.ndtri(chance)
    return np.where(radii > 0, label, ABSTAIN), radii, np.full(len(images), draws)


class _SequentialTest:
    """A label holds to the `radius` if it wins with a chance above Φ(radius / σ)."""

    def __init__(self, radius: float, sigma: float, alpha: float, draws: int | None) -> None:
        if not radius >= 0:
            raise InputError(f"radius is an L2 length on the [0, 1] scale, such as 0.25, not {radius:g}.")
        self.radius, self.alpha = radius, alpha
        self.chance = min(float(special.ndtr(radius / sigma)), 1 - 1e-12)
        most = (draws or _MOST_DRAWS // 4) - _FIRST_DRAWS
        self.unanimous = bisect_left(range(most + 1), True, key=lambda count: self._proved(count, count))
        if self.unanimous > most:
            raise InputError(
                f"{most + _FIRST_DRAWS:,} draws could not prove a radius of {radius:g} at sigma={sigma:g}. "
                "Raise sigma or draws, or lower the radius."
            )
        self.budget = budget = (draws or max(_SETTLING_DRAWS, 4 * self.unanimous)) - _FIRST_DRAWS
        needed = bisect_left(range(budget), True, key=lambda wins: self._proved(wins, budget))
        self.needed_share = needed / (budget + 1)

    def __call__(
        self, smoothed: Smoothed, images: Tensor, noise: Generators
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        label = majority(smoothed.votes(images, noise, _FIRST_DRAWS))
        live, cast = np.arange(len(images)), 0
        wins, spent, proved = np.zeros_like(label), np.zeros_like(label), np.zeros(len(label), bool)
        while len(live) and cast < self.budget:
            stop = self.unanimous if cast < self.unanimous else self.budget
            more = min(max(8, cast // 8), stop - cast)
            votes = smoothed.votes(images[torch.from_numpy(live)], [noise[at] for at in live.tolist()], more)
            wins[live] += (votes == label[live, None]).sum(1)
            spent[live] = cast = cast + more
            proved[live] = exceeds(wins[live], cast, self.chance, self.alpha)
            live = live[~proved[live] & ~hopeless(wins[live], cast, self.needed_share)]
        return np.where(proved, label, ABSTAIN), np.full(len(images), self.radius), spent + _FIRST_DRAWS

    def _proved(self, wins: int, draws: int) -> bool:
        return bool(exceeds(wins, draws, self.chance, self.alpha))
