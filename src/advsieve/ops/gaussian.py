"""Separable Gaussian averaging."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_window(size: int, sigma: float) -> tuple[float, ...]:
    """Weights that sum to 1."""
    offsets = torch.arange(size, dtype=torch.float64) - (size - 1) / 2
    return tuple(torch.softmax(-(offsets**2) / (2 * sigma**2), dim=0).tolist())


def local_mean(planes: Tensor, window: Sequence[float]) -> Tensor:
    """Weighted means of …×H×W planes, wherever the whole window fits."""
    # As tensors, since an ONNX export would round plain numbers to float32.
    first, *rest = planes.new_tensor(window).unbind()
    for axis in (-2, -1):
        length = planes.shape[axis] - len(rest)
        total = planes.narrow(axis, 0, length) * first
        for offset, weight in enumerate(rest, start=1):
            total.addcmul_(planes.narrow(axis, offset, length), weight)
        planes = total
    return planes


def blurred(images: Tensor, sigma: float) -> Tensor:
    """…×C×H×W images under a Gaussian of `sigma` pixels, at the same size."""
    reach = math.ceil(2.5 * sigma)
    return local_mean(F.pad(images, [reach] * 4, mode="replicate"), gaussian_window(2 * reach + 1, sigma))
