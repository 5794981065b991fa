"""Natural-scene statistics: the 18 single-scale features of BRISQUE."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.classify import in_batches
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.ops.gaussian import gaussian_window, local_mean

FEATURES = 18
_LUMA = (0.299, 0.587, 0.114)
# Keeps ratios, roots and their gradients finite on flat images.
_TINY = 1e-12
# In grey levels: far below what 8 bits can hold, and above float64's rounding.
_FLAT = 1e-9


def nss_features(images: Tensor) -> Tensor:
    """N×18 differentiable features of the luminance.

    The GGD fit (shape, variance) of the MSCN coefficients comes first, then the AGGD fit (mean, shape,
    left variance, right variance) of their horizontal, vertical, diagonal and anti-diagonal products.
    """
    images = as_images(images)
    if min(images.shape[2:]) < 2:
        raise InputError("NSS features need neighbouring pixels. Give images of at least 2×2.")
    return in_batches(_features, images)


def mscn(images: Tensor) -> Tensor:
    """N×H×W coefficients (I − μ) / (σ + 1) of the 0–255 luminance, under a 7×7 Gaussian of σ = 7/6."""
    # float32 leaves noise in flat regions, and its sign would count towards the one-sided variances.
    weights = _LUMA if images.shape[1] == 3 else (1.0,)
    luminance = (images.double() * images.new_tensor(weights, dtype=torch.float64)[:, None, None]).sum(
        1
    ) * 255
    padded, window = F.pad(luminance, [3] * 4, mode="replicate"), gaussian_window(7, 7 / 6)
    mean = local_mean(padded, window)
    deviation = (local_mean(padded**2, window) - mean**2).clamp(min=_TINY).sqrt()
    return (F.hardshrink(luminance - mean, _FLAT) / (deviation + 1)).float()


def _features(images: Tensor) -> Tensor:
    field = mscn(images)
    products = (
        field[:, :, :-1] * field[:, :, 1:],
        field[:, :-1] * field[:, 1:],
        field[:, :-1, :-1] * field[:, 1:, 1:],
        field[:, :-1, 1:] * field[:, 1:, :-1],
    )
    return torch.cat([fit_ggd(field.flatten(1)), *(fit_aggd(each.flatten(1)) for each in products)], dim=1)


def fit_ggd(samples: Tensor) -> Tensor:
    """(shape, variance) of a zero-mean generalised Gaussian for each row, by moment matching."""
    variance = samples.square().mean(1)
    return torch.stack([_shape(samples.abs().mean(1) ** 2 / (variance + _TINY)), variance], dim=1)


def fit_aggd(samples: Tensor) -> Tensor:
    """(mean, shape, left variance, right variance) of an asymmetric one."""
    squares = samples.square()
    left, right = ((squares * side).sum(1) / side.sum(1).clamp(min=1) for side in (samples < 0, samples > 0))
    left_scale, right_scale = (left + _TINY).sqrt(), (right + _TINY).sqrt()
    skew = (left_scale / right_scale).double()
    correction = ((skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2).to(samples.dtype)
    shape = _shape(samples.abs().mean(1) ** 2 / (squares.mean(1) + _TINY) * correction)
    return torch.stack([(right_scale - left_scale) * _moment_ratio(shape).sqrt(), shape, left, right], dim=1)


def _moment_ratio(shape: Tensor) -> Tensor:
    """E|x|² / E[x²] = Γ(2/ν)² / (Γ(1/ν) Γ(3/ν)), which rises with the shape ν."""
    return (2 * (2 / shape).lgamma() - (1 / shape).lgamma() - (3 / shape).lgamma()).exp()


@cache
def _shape_table() -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # a cached inference tensor would break later gradients
        shapes = torch.linspace(0.2, 10, 9801, dtype=torch.float64)
        return _moment_ratio(shapes), shapes


def _shape(ratio: Tensor) -> Tensor:
    """Invert `_moment_ratio` over shapes 0.2 to 10, by interpolation so that it has a gradient."""
    ratios, shapes = (column.to(ratio.device) for column in _shape_table())
    wanted = ratio.double().clamp(ratios[0], ratios[-1])
    above = torch.searchsorted(ratios, wanted.detach()).clamp(1, len(ratios) - 1)
    share = (wanted - ratios[above - 1]) / (ratios[above] - ratios[above - 1])
    return torch.lerp(shapes[above - 1], shapes[above], share).to(ratio.dtype)
