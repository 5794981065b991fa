"""Small changes to an image, which a true label outlasts and an attacked one seldom does."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from advsieve.ops.colour import from_opponent
from advsieve.ops.residuals import Residuals, surprise

_WIDER, _ASKEW = 1.15, math.radians(-5)


def _shifted(images: Tensor) -> Tensor:
    return F.pad(images, (1, 0, 1, 0), mode="replicate")[..., :-1, :-1]


def _zoomed(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    top, left = (min(-(-side // 28), (side - 1) // 2) for side in (height, width))
    return F.interpolate(
        images[..., top : height - top, left : width - left], (height, width), mode="bilinear"
    )


def _widened(images: Tensor) -> Tensor:
    """From farther away and a little askew, with the border mirrored."""
    cos, sin = _WIDER * math.cos(_ASKEW), _WIDER * math.sin(_ASKEW)
    grid = F.affine_grid(images.new_tensor([[[cos, -sin, 0], [sin, cos, 0]]]), [1, *images.shape[1:]], False)
    return F.grid_sample(images, grid.expand(images.shape[0], -1, -1, -1), "bilinear", "reflection", False)


def _nudged(images: Tensor, residual: Tensor, levels: float) -> Tensor:
    return (images + from_opponent(levels * surprise(residual)) / 255).clamp(0, 1)


def _chroma(residual: Tensor) -> Tensor:
    return residual * residual.new_tensor([0, 1, 1] if residual.shape[1] == 3 else [1])[:, None, None]


VIEWS: dict[str, Callable[[Tensor, Residuals], Tensor]] = {
    "mirror": lambda images, _: images.flip(3),
    "shift": lambda images, _: _shifted(images),
    "zoom": lambda images, _: _zoomed(images),
    "calmer": lambda images, found: _nudged(images, found.either, -2),
    "calmer_colour": lambda images, found: _nudged(images, _chroma(found.both), -3),
    "rougher": lambda images, found: _nudged(images, found.both, 2),
    "calmer_mirror": lambda images, found: _shifted(_nudged(images, found.either, -2).flip(3)),
    "wider": lambda images, _: _widened(images),
}
