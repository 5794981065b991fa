"""Threat models that confine an L∞ ball further: to a patch, a few pixels, or a subspace."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.attacks.budget import Budget
from advsieve.errors import InputError

# Columns are the changes of colour that are allowed. No row's sizes add up to more than 1.
_AXES = {"brightness": [[1.0], [1.0], [1.0]], "colour": [[0.5, 0.5], [0.0, -1.0], [-0.5, 0.5]]}


@dataclass(frozen=True)
class _Confined(Budget):
    """`share` is of the pixels, or for a subspace of each side."""

    share: float = 1.0
    # The share of a change's energy that may lie outside, before the attack is said to have overstepped.
    slack: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm != "linf" or not 0 < self.share <= 1:
            raise InputError(f"{type(self).__name__} needs the norm linf, and a share above 0 and at most 1.")

    def overstepped(self, clean: Tensor, attacked: Tensor) -> Tensor:
        change = attacked - clean
        outside, whole = (each.square().sum((1, 2, 3)) for each in (change - self.project(change), change))
        return super().overstepped(clean, attacked) | (outside > self.slack * whole + 1e-6)

    def round_within(self, clean: Tensor, attacked: Tensor) -> Tensor:
        return super().round_within(clean, clean + self.project(attacked - clean))


@dataclass(frozen=True)
class Patch(_Confined):
    """One square, anywhere. A change is cut down to the square that holds most of it."""

    share: float = 0.025

    def limit(self) -> str:
        return f"{super().limit()} on a patch of {self.share:.1%}"

    def project(self, change: Tensor) -> Tensor:
        change, (height, width) = super().project(change), change.shape[2:]
        side = min(max(1, round((self.share * height * width) ** 0.5)), height, width)
        energy = F.avg_pool2d(F.avg_pool2d(change.square().sum(1), (side, 1), 1), (1, side), 1)
        top, left = torch.unravel_index(energy.flatten(1).argmax(1), energy.shape[1:])
        return change * square_mask(top, left, side, height, width)


@dataclass(frozen=True)
class Sparse(_Confined):
    """Any few pixels, as in PGD₀ (Croce and Hein 2019)."""

    share: float = 0.01

    def limit(self) -> str:
        return f"{super().limit()} on {self.share:.1%} of the pixels"

    def project(self, change: Tensor) -> Tensor:
        energy = (change := super().project(change)).square().sum(1).flatten(1)
        kept = torch.zeros_like(energy).scatter(1, energy.topk(self._count(change)).indices, 1)
        return change * kept.view(len(change), 1, *change.shape[2:])

    def steepest(self, gradient: Tensor) -> Tensor:
        """Signs would not say which pixels matter, so only the steepest few take a whole step."""
        least = gradient.abs().amax(1).flatten(1).topk(self._count(gradient)).values[:, -1, None, None, None]
        return (gradient / least.clamp(min=torch.finfo(gradient.dtype).tiny)).clamp(-1, 1)

    def _count(self, images: Tensor) -> int:
        return max(1, round(self.share * images.shape[2] * images.shape[3]))


@dataclass(frozen=True)
class Subspace(_Confined):
    """Changes on a grid of `share` of each side, enlarged bilinearly, and of `brightness` or `colour` alone.

    Grey images have no such axes, and take any change on the grid.
    """

    only: Literal["brightness", "colour"] | None = None
    # Clipping at black and white leaves the subspace.
    slack: ClassVar[float] = 0.5

    def limit(self) -> str:
        grid = f" on a grid of {self.share:.0%}" * (self.share < 1)
        return super().limit() + (f" of {self.only}" if self.only else "") + grid

    def project(self, change: Tensor) -> Tensor:
        bases = self._bases(change)
        weights = _along_axes(change, [torch.linalg.solve(each.T @ each, each.T) for each in bases])
        return _along_axes(super().project(weights), bases)

    def steepest(self, gradient: Tensor) -> Tensor:
        bases = self._bases(gradient)
        return _along_axes(_along_axes(gradient, [each.T for each in bases]).sign(), bases)

    def _bases(self, images: Tensor) -> list[Tensor]:
        """For the channels, rows and columns: the matrix from weights to values."""
        colours = (
            torch.tensor(_AXES[self.only])
            if self.only and images.shape[1] == 3
            else torch.eye(images.shape[1])
        )
        grids = (
            F.interpolate(torch.eye(max(1, round(self.share * side)))[None], side, mode="linear")[0].T
            for side in images.shape[2:]
        )
        return [each.to(images) for each in (colours, *grids)]


def square_mask(top: Tensor, left: Tensor, side: int, height: int, width: int) -> Tensor:
    """N×1×H×W: which pixels lie in the square that starts at each row and column."""
    down, across = (
        torch.arange(length, device=start.device) - start[:, None]
        for length, start in ((height, top), (width, left))
    )
    return ((down >= 0) & (down < side))[:, None, :, None] & ((across >= 0) & (across < side))[
        :, None, None, :
    ]


def _along_axes(values: Tensor, matrices: list[Tensor]) -> Tensor:
    colours, down, across = matrices
    return torch.einsum("oc,nchw->nohw", colours, down @ values @ across.T).contiguous()
