"""`advsieve.certify`, which needs no training and loads no Lightning."""

import secrets

import torch
from torch import Tensor, nn

from advsieve.adaptive.traits import as_guard
from advsieve.guard.core import Images
from advsieve.ops.devices import device_of, placed
from advsieve.purifiers import Purifier
from advsieve.smoothing.certificates import Certificate, certificates
from advsieve.smoothing.classifier import Denoiser, Smoothed


def certify(
    guard_or_classifier: nn.Module,
    images: Images,
    sigma: float = 0.25,
    *,
    radius: float | None = None,
    alpha: float = 0.001,
    denoiser: Denoiser = "bm3d",
    draws: int | None = None,
    seed: int | None = None,
) -> Certificate:
    """Prove how far, in L2, each image's smoothed label holds.

    That label is the likeliest under Gaussian noise of `sigma` and the `denoiser`. It is that of a guard's
    noise-tuned copy if there is one, and never the guard's own verdict. With a `radius`, each image stops
    once that is settled. Without, it gets the largest that `draws` (1,000) can prove. A proof holds only
    for an image that was made without knowing the noise, so a `seed` is for experiments.
    """
    guard = as_guard(guard_or_classifier)
    inputs: Tensor = guard.preprocess(images).detach()
    guard.check_shape(inputs)
    if isinstance(denoiser, Purifier):
        denoiser = nn.Sequential(nn.Hardtanh(0, 1), denoiser)
    smoothed = Smoothed(guard.for_smoothing, sigma, denoiser)
    device = device_of(smoothed, inputs.device)
    with torch.no_grad(), placed(device, denoiser if isinstance(denoiser, nn.Module) else None):
        secret = secrets.randbits(128) if seed is None else seed
        found = certificates(smoothed, inputs.to(device), secret, alpha, radius, draws)
    return Certificate(*(column.to(inputs.device) for column in found))
