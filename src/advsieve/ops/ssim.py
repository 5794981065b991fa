"""Structural similarity of [0, 1] images."""

import torch
from torch import Tensor

from advsieve.ops.gaussian import gaussian_window, local_mean

MEAN_STABILISER = 0.01**2
VARIANCE_STABILISER = 0.03**2


def ssim_window(height: int, width: int) -> Tensor:
    """The Gaussian of 11 taps and σ = 1.5, cut to fit a smaller image."""
    return torch.tensor(gaussian_window(min(11, height, width), 1.5), dtype=torch.float64)


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """Mean SSIM over the channels and whole windows of …×C×H×W images, which broadcast."""
    window = ssim_window(*first.shape[-2:]).tolist()
    first_mean, second_mean = local_mean(first, window), local_mean(second, window)
    product, squares = first_mean * second_mean, first_mean**2 + second_mean**2
    covariance = local_mean(first * second, window) - product
    variances = local_mean(first**2 + second**2, window) - squares
    brightness = (2 * product + MEAN_STABILISER) / (squares + MEAN_STABILISER)
    structure = (2 * covariance + VARIANCE_STABILISER) / (variances + VARIANCE_STABILISER)
    return (brightness * structure).mean((-3, -2, -1))
