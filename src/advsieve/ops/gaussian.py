"""Separable Gaussian averaging."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_window(size: int, sigma: float) -> Tensor:
    """Weights of shape (size,) that sum to 1, in float64."""
    offsets = torch.arange(size, dtype=torch.float64) - (size - 1) / 2
    return torch.softmax(-(offsets**2) / (2 * sigma**2), dim=0)


def local_mean(planes: Tensor, window: Tensor) -> Tensor:
    """Weighted means of …×H×W planes, wherever the whole window fits."""
    first, *rest = window.tolist()
    for axis in (-2, -1):
        length = planes.shape[axis] - len(rest)
        total = planes.narrow(axis, 0, length) * first
        for offset, weight in enumerate(rest, start=1):
            total.add_(planes.narrow(axis, offset, length), alpha=weight)
        planes = total
    return planes


def blurred(images: Tensor, sigma: float) -> Tensor:
    """…×C×H×W images under a Gaussian of `sigma` pixels, at the same size."""
    reach = math.ceil(2.5 * sigma)
    return local_mean(F.pad(images, [reach] * 4, mode="replicate"), gaussian_window(2 * reach + 1, sigma))
