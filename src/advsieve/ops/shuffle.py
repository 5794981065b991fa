"""Permutations of an image's patches, which are numbered row by row."""

import math

import numpy as np
import torch
from torch import Tensor

from advsieve.errors import InputError

_SYMMETRIES = 8


def permutations_available(grid: int, turn: bool = False) -> int:
    return math.factorial(grid * grid) * (_SYMMETRIES ** (grid * grid) if turn else 1) - 1


def draw_permutations(generator: np.random.Generator, grid: int, count: int, turn: bool = False) -> Tensor:
    """`count` distinct permutations other than the identity. Entry k says which patch lands in place k.

    With `turn`, each entry also holds one of the square's 8 symmetries, as a multiple of grid².
    """
    identity = np.arange(grid * grid)
    drawn = {identity.tobytes(): identity}
    while len(drawn) <= count:
        orders = generator.permuted(np.tile(identity, (count, 1)), axis=1)
        if turn:
            orders += len(identity) * generator.integers(_SYMMETRIES, size=orders.shape)
        for order in orders:
            drawn.setdefault(order.tobytes(), order)
    return torch.from_numpy(np.stack(list(drawn.values())[1 : count + 1]))


def shuffle_patches(images: Tensor, permutations: Tensor) -> Tensor:
    """Apply one of N×grid² permutations to each of N×C×H×W images.

    Where the grid does not divide a side, the last few rows or columns stay in place.
    """
    count, channels, height, width = images.shape
    grid = math.isqrt(permutations.shape[1])
    if min(height, width) < grid:
        raise InputError(
            f"A {height}×{width} image cannot be cut into a {grid}×{grid} grid. Use a smaller grid."
        )
    down, across = height // grid, width // grid
    region = np.s_[..., : grid * down, : grid * across]
    patches = images[region].reshape(count, channels, grid, down, grid, across)
    image = torch.arange(count, device=images.device)[:, None]
    moved = patches[image, :, permutations // grid % grid, :, permutations % grid]
    if (symmetries := permutations // grid**2).any():
        moved = _turned(moved, symmetries[..., None, None, None])
    shuffled = images.clone()
    shuffled[region] = moved.unflatten(1, (grid, grid)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return shuffled


def _turned(patches: Tensor, symmetries: Tensor) -> Tensor:
    """A symmetry's three bits mirror, flip and transpose its patch. Only a square one can be transposed."""
    patches = torch.where(symmetries & 1 > 0, patches.flip(-1), patches)
    patches = torch.where(symmetries & 2 > 0, patches.flip(-2), patches)
    return (
        torch.where(symmetries & 4 > 0, patches.mT, patches)
        if patches.shape[-1] == patches.shape[-2]
        else patches
    )
