"""The three squeezers of Feature Squeezing."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def fewer_bits(images: Tensor, bits: int) -> Tensor:
    return (images * (2**bits - 1)).round() / (2**bits - 1)


def median_2x2(images: Tensor) -> Tensor:
    """The upper median of each pixel and its neighbours above and to the left, as in SciPy."""
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    return padded.unfold(2, 2, 1).unfold(3, 2, 1).flatten(4).kthvalue(3).values


def non_local_means(images: Tensor, window: int = 11, patch: int = 3, strength: float = 4) -> Tensor:
    """Pixels averaged with weights exp(−d² / strength²), for patches that differ by d grey levels."""
    height, width = images.shape[2:]
    padded = F.pad(images, [window // 2] * 4, mode="replicate")
    total, weights = torch.zeros_like(images), torch.zeros_like(images[:, :1])
    for down, across in product(range(window), repeat=2):
        other = padded[..., down : down + height, across : across + width]
        squares = (other - images).square_().mean(1, keepdim=True)
        distance = F.avg_pool2d(squares, patch, 1, patch // 2, count_include_pad=False)
        # Floored, since subnormal weights are very slow to multiply.
        weight = distance.mul_(-((255 / strength) ** 2)).clamp_(min=-30).exp_()
        total.addcmul_(other, weight)
        weights += weight
    return total / weights
