"""Natural-scene statistics: the 18 single-scale features of BRISQUE."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.ops.devices import in_batches
from advsieve.ops.gaussian import local_mean
from advsieve.ops.nss_constants import FLAT, TINY, WINDOW, luma_weights


def nss_features(images: Tensor) -> Tensor:
    """N×18 differentiable features of the luminance.

    The GGD fit (shape, variance) of the MSCN coefficients comes first, then the AGGD fit (mean, shape,
    left variance, right variance) of their horizontal, vertical, diagonal and anti-diagonal products.
    """
    images = as_images(images)
    if min(images.shape[2:]) < 2:
        raise InputError("NSS features need neighbouring pixels. Give images of at least 2×2.")
    differentiable = images.requires_grad and torch.is_grad_enabled()
    if images.device.type != "cpu" or differentiable or torch.compiler.is_compiling():
        measured = in_batches(moments, images)
    else:
        from advsieve.ops import nss_kernel  # Numba is slow to import

        measured = nss_kernel.moments(images)
    return torch.cat([fit_ggd(measured[:, 0]), fit_aggd(measured[:, 1:]).flatten(1)], dim=1).float()


def mscn(images: Tensor) -> Tensor:
    """N×H×W coefficients (I − μ) / (σ + 1) of the 0–255 luminance, under a 7×7 Gaussian of σ = 7/6."""
    # float32 leaves noise in flat regions, and its sign would count towards the one-sided variances.
    weights = images.new_tensor(luma_weights(images.shape[1]), dtype=torch.float64)
    luminance = (images.double() * weights[:, None, None]).sum(1)
    padded = F.pad(luminance, [len(WINDOW) // 2] * 4, mode="replicate")
    mean = local_mean(padded, WINDOW)
    deviation = (local_mean(padded**2, WINDOW) - mean**2).clamp(min=TINY).sqrt()
    return (F.hardshrink(luminance - mean, FLAT) / (deviation + 1)).float()


def moments(images: Tensor) -> Tensor:
    """N×5×5: the `sample_moments` of the MSCN coefficients and of their four neighbour products."""
    field = mscn(images)
    samples = (
        field,
        field[:, :, :-1] * field[:, :, 1:],
        field[:, :-1] * field[:, 1:],
        field[:, :-1, :-1] * field[:, 1:, 1:],
        field[:, :-1, 1:] * field[:, 1:, :-1],
    )
    return torch.stack([sample_moments(each.flatten(1)) for each in samples], dim=1)


def sample_moments(samples: Tensor) -> Tensor:
    """For each row, the means of |x|, x² below 0, x² above 0, and the shares below and above 0."""
    terms = samples.abs(), samples.clamp(max=0) ** 2, samples.relu() ** 2, samples < 0, samples > 0
    return torch.stack([term.float().mean(1) for term in terms], dim=1).double()


def fit_ggd(moments: Tensor) -> Tensor:
    """(shape, variance) of a zero-mean generalised Gaussian, by matching `sample_moments`."""
    variance = moments[..., 1] + moments[..., 2]
    return torch.stack([_shape(moments[..., 0] ** 2 / (variance + TINY)), variance], dim=-1)


def fit_aggd(moments: Tensor) -> Tensor:
    """(mean, shape, left variance, right variance) of an asymmetric one."""
    size, below, above, share_below, share_above = moments.unbind(-1)
    left, right = below / share_below.clamp(min=TINY), above / share_above.clamp(min=TINY)
    left_scale, right_scale = (left + TINY).sqrt(), (right + TINY).sqrt()
    skew = left_scale / right_scale
    ratio = size**2 / (below + above + TINY) * (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    mean = (right_scale - left_scale) * ratio.clamp(*_RATIO_RANGE).sqrt()
    return torch.stack([mean, _shape(ratio), left, right], dim=-1)


def _moment_ratio(shape: Tensor) -> Tensor:
    """E|x|² / E[x²] = Γ(2/ν)² / (Γ(1/ν) Γ(3/ν)), which rises with the shape ν."""
    return (2 * (2 / shape).lgamma() - (1 / shape).lgamma() - (3 / shape).lgamma()).exp()


with torch.inference_mode(False):  # an inference tensor would break later gradients
    _SHAPES = torch.linspace(0.2, 10, 9801, dtype=torch.float64)
    _RATIOS = _moment_ratio(_SHAPES)
_RATIO_RANGE = float(_RATIOS[0]), float(_RATIOS[-1])


def _shape(ratio: Tensor) -> Tensor:
    """Invert `_moment_ratio` over shapes 0.2 to 10, by interpolation so that it has a gradient."""
    ratios, shapes = _RATIOS.to(ratio.device), _SHAPES.to(ratio.device)
    wanted = ratio.clamp(*_RATIO_RANGE).contiguous()
    # ONNX has no search.
    counted = torch.compiler.is_compiling()
    above = (ratios < wanted[..., None]).sum(-1) if counted else torch.searchsorted(ratios, wanted.detach())
    above = above.clamp(1, len(ratios) - 1)
    share = (wanted - ratios[above - 1]) / (ratios[above] - ratios[above - 1])
    return torch.lerp(shapes[above - 1], shapes[above], share)
