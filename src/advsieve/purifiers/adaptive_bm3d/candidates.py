"""The filters that the purifier chooses among."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.profile import LAMBDA_PER_SIGMA

_LEVELS = (0, 0.03, 0.07, 0.11, 0.16, 0.21, 0.27, 0.34, 0.45, 0.6, 0.85, 1.2, 1.7)
# Each costs a pass of a large network, and few photos cannot tell more apart.
_PHOTO_LEVELS, _PHOTO_NOISE = (0, 0.03), (0.05, 0.1, 0.16)
# Pictures have little fine detail in colour, and attacks have much.
_CHROMA = 1.7
_SIGMA_PER_NOISE, _PERIOD = 0.85, 256
# The share of each side that `moved` cuts off at either end.
_CROPPED = 1 / 32


class Candidate(NamedTuple):
    """BM3D with the threshold `lam` on the luminance, after Gaussian `noise` that drowns the attack."""

    lam: float
    noise: float = 0.0

    def __call__(self, images: Tensor, profile: str, backend: str) -> Tensor:
        if not self.lam:
            return images
        lam = [self.lam, *[_CHROMA * self.lam] * (images.shape[1] - 1)]
        noisy = images + self.noise * _noise(images) if self.noise else images
        return denoise(noisy, lam, profile=profile, backend=backend).clamp(0, 1)


def moved(images: Tensor) -> Tensor:
    """Mirrored and a little closer. What a filter leaves of an attack then misses the classifier's grid."""
    height, width = images.shape[2:]
    top, left = round(_CROPPED * height), round(_CROPPED * width)
    inner = images[..., top : height - top, left : width - left]
    return F.interpolate(inner, (height, width), mode="bicubic").flip(3).clamp(0, 1)


def candidates_for(
    eps: float, small: bool, grid: Sequence[float] | None, noise: Sequence[float] | None
) -> list[Candidate]:
    """The mildest first. Added noise does not help on small images."""
    if grid is None:
        grid = [each for each in _LEVELS if each <= max(0.3, 20 * eps)] if small else _PHOTO_LEVELS
    if noise is None:
        noise = () if small else _PHOTO_NOISE
    drowning = (
        Candidate(round(LAMBDA_PER_SIGMA * _SIGMA_PER_NOISE * each, 4), each) for each in sorted(noise)
    )
    return [*map(Candidate, sorted(set(grid))), *drowning]


def _noise(images: Tensor) -> Tensor:
    """The same for every image, so that a verdict repeats. Its period is far beyond BM3D's reach."""
    channels, height, width = images.shape[1:]
    tiles = _pattern()[:channels].to(images).repeat(1, -(-height // _PERIOD), -(-width // _PERIOD))
    return tiles[:, :height, :width]


@cache
def _pattern() -> Tensor:
    """Saved guards rely on this never changing, which NumPy promises of its legacy generator."""
    with torch.inference_mode(False):
        return torch.from_numpy(np.random.RandomState(0).randn(3, _PERIOD, _PERIOD)).float()
