"""The three squeezers of Feature Squeezing."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

# Each row is divided by its white point, D65.
_RGB_TO_XYZ = ((0.43395, 0.37622, 0.18983), (0.21267, 0.71516, 0.07217), (0.01776, 0.10948, 0.87276))
_ROOTS_TO_LAB = ((0, 1.16, 0), (500 / 255, -500 / 255, 0), (0, 200 / 255, -200 / 255))
_KNEE, _FOOT = 6 / 29, 4 / 29


def fewer_bits(images: Tensor, bits: int) -> Tensor:
    return (images * (2**bits - 1)).round() / (2**bits - 1)


def median_2x2(images: Tensor) -> Tensor:
    """The upper median of each pixel and its neighbours above and to the left, as in SciPy."""
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    return padded.unfold(2, 2, 1).unfold(3, 2, 1).flatten(4).kthvalue(3).values


def non_local_means(images: Tensor, window: int = 11, patch: int = 3, strength: float = 4) -> Tensor:
    """As in OpenCV, which the authors use: lightness and colour are filtered apart, in CIELAB."""
    if images.shape[1] == 1:
        return _averaged(images, window, patch, strength)
    parts = (_averaged(each, window, patch, strength) for each in _to_lab(images).split([1, 2], dim=1))
    return _from_lab(torch.cat(list(parts), dim=1)).clamp(0, 1)


def _to_lab(images: Tensor) -> Tensor:
    """OpenCV's form: RGB is taken as linear, L is scaled to [0, 1], and a and b are divided by 255."""
    xyz = _mixed(images.new_tensor(_RGB_TO_XYZ), images)
    roots = torch.where(xyz > _KNEE**3, xyz.clamp(min=0) ** (1 / 3), xyz / (3 * _KNEE**2) + _FOOT)
    return _mixed(images.new_tensor(_ROOTS_TO_LAB), roots - _FOOT)


def _from_lab(lab: Tensor) -> Tensor:
    roots = _mixed(lab.new_tensor(_ROOTS_TO_LAB).inverse(), lab) + _FOOT
    xyz = torch.where(roots > _KNEE, roots**3, (roots - _FOOT) * 3 * _KNEE**2)
    return _mixed(lab.new_tensor(_RGB_TO_XYZ).inverse(), xyz)


def _mixed(matrix: Tensor, images: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", matrix, images).contiguous()


def _averaged(images: Tensor, window: int, patch: int, strength: float) -> Tensor:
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
