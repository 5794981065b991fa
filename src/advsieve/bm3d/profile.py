"""BM3D's parameters, and the tables that its back ends exchange."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from advsieve.errors import InputError

BLOCK = 8
LAMBDA_PER_SIGMA = 2.7
# Keeps the Wiener gain of a zero coefficient at 0/tiny rather than 0/0.
MIN_VARIANCE = 1e-30
# Above this σ, noise alone takes most blocks past the usual match limits, so wider ones apply.
HEAVY_SIGMA = 40 / 255

# Blocks are matched on whole grey levels. Distances are then exact in float32, so every back end
# finds the same groups, ties included. A candidate's sort key is `distance << SLOT_BITS | slot`, where
# slots count the search window row by row from 1, and the reference block itself has key 0.
GUIDE_LEVELS = 255
SLOT_BITS = 11
# A block's position is stored as `row << ROW_SHIFT | column`.
ROW_SHIFT = 16
COLUMN_MASK = (1 << ROW_SHIFT) - 1


@dataclass(frozen=True)
class Stage:
    """One pass of matching and collaborative filtering."""

    transform: str
    step: int
    radius: int
    group: int
    match_limits: tuple[int, int]  # mean squared difference on the 0–255 scale: usual, and for heavy noise

    @property
    def distance_limits(self) -> tuple[int, int]:
        """The match limits as sums of squares over a block."""
        return self.match_limits[0] * BLOCK**2, self.match_limits[1] * BLOCK**2

    @property
    def group_sizes(self) -> list[int]:
        return [2**level for level in range(self.group.bit_length())]

    @property
    def reach(self) -> int:
        """How far from an output pixel the input can affect it."""
        return 2 * self.radius + BLOCK - 1

    def references(self, length: int) -> np.ndarray:
        """Where reference blocks start along a side: at every step, and flush with the end."""
        last = length - BLOCK
        return np.minimum(np.arange(0, last + self.step, self.step), last)


@dataclass(frozen=True)
class Profile:
    hard: Stage
    wiener: Stage


PROFILES = {
    "standard": Profile(Stage("bior1.5", 3, 19, 16, (3000, 8000)), Stage("dct", 3, 19, 32, (400, 3500))),
    "fast": Profile(Stage("bior1.5", 5, 15, 16, (3000, 8000)), Stage("dct", 4, 7, 16, (3000, 3500))),
}


def profile_named(name: str) -> Profile:
    if name not in PROFILES:
        raise InputError(f"There is no BM3D profile {name!r}. Choose from: {', '.join(PROFILES)}.")
    return PROFILES[name]


class Matches(NamedTuple):
    """The group of every reference block of G guides, nearest block first."""

    members: Tensor  # G×rows×columns×group, int32 positions; those past a group's size mean nothing
    sizes: Tensor  # G×rows×columns×2, int32 powers of two, under each of the match limits


class Jobs(NamedTuple):
    """J filter passes: for each, a row of the noisy planes, pilot planes and matches, and its λ."""

    noisy: Tensor
    pilot: Tensor
    matches: Tensor
    lam: Tensor

    @property
    def limit(self) -> Tensor:
        """Which of the match limits each job's groups are cut to."""
        return (self.lam > HEAVY_SIGMA * LAMBDA_PER_SIGMA).long()
