"""What an image's neighbouring pixels fail to predict, which is where a faint attack shows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.ops.colour import to_opponent

# In squared grey levels. Both are about the size of 8-bit rounding, below which nothing can be told.
_ENERGY_FLOOR, _VARIANCE_FLOOR = 0.02, 0.1
_BLOCK, _WINDOW = 4, 5


class Residuals(NamedTuple):
    """Second differences of the luminance and chroma planes, in grey levels."""

    across: Tensor
    down: Tensor
    either: Tensor  # their mean: the Laplacian
    both: Tensor  # one of the other, which edges along an axis leave at 0


def residuals(images: Tensor) -> Residuals:
    planes = F.pad(to_opponent(images) * 255, [1] * 4, mode="replicate")
    across = planes[..., 1:-1] - (planes[..., :-2] + planes[..., 2:]) / 2
    down, both = (
        each[..., 1:-1, :] - (each[..., :-2, :] + each[..., 2:, :]) / 2 for each in (planes, across)
    )
    across, down = across[..., 1:-1, :], down[..., 1:-1]
    return Residuals(across, down, (across + down) / 2, both)


def noise_levels(found: Residuals) -> Tensor:
    """N×12C: each residual's typical log energy, that of its quietest blocks, and the blocks' spread."""
    energy = torch.stack(found, dim=1).square().flatten(1, 2)
    blocks = (F.avg_pool2d(energy, _BLOCK, ceil_mode=True) + _ENERGY_FLOOR).log().flatten(2)
    quietest = -(-2 * blocks).logsumexp(2) / 2
    spread = (blocks.var(2, correction=0) + 1e-6).sqrt()
    levels = torch.stack([(energy + _ENERGY_FLOOR).log().mean((2, 3)), quietest, spread], dim=2)
    across, down, *rest = levels.unflatten(1, (len(found), -1)).unbind(1)
    # Larger and smaller rather than across and down, so that stripes count whichever way they run.
    return torch.stack([torch.maximum(across, down), torch.minimum(across, down), *rest], dim=1).flatten(1)


def surprise(residual: Tensor) -> Tensor:
    """The residual over its local variance, at a root mean square of 1.

    It is the direction in which a local Gaussian model's likelihood falls, so it is large where a faint
    change meets a smooth surface, and small in texture.
    """
    variance = F.avg_pool2d(residual.square(), _WINDOW, 1, _WINDOW // 2, count_include_pad=False)
    weighted = residual / (variance + _VARIANCE_FLOOR)
    return weighted / (weighted.square().mean((1, 2, 3), keepdim=True) + 1e-4).sqrt()


def contrast(images: Tensor) -> Tensor:
    """The range of each pixel's 3×3 neighbourhood."""
    return F.max_pool2d(images, 3, 1, 1) + F.max_pool2d(-images, 3, 1, 1)
