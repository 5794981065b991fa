"""The ways to say how hard BM3D should filter, as one N×C table of thresholds."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from advsieve.bm3d.profile import LAMBDA_PER_SIGMA
from advsieve.errors import InputError
from advsieve.ops.colour import to_opponent
from advsieve.ops.crop import middle

Strength = float | Sequence[float] | Sequence[Sequence[float]] | np.ndarray | Tensor

# Noise is estimated on at most this much of the middle of a picture, each way.
_ESTIMATE_SIDE = 2048


def thresholds(images: Tensor, lam: Strength | None, sigma: Strength | str | None) -> Tensor:
    if (lam is None) == (sigma is None):
        raise InputError("Give one strength: lam=, or sigma= (a number such as 25/255, or 'auto').")
    if isinstance(sigma, str) and sigma == "auto":
        return estimate_sigma(images) * LAMBDA_PER_SIGMA
    name, given = ("lam", lam) if sigma is None else ("sigma", sigma)
    count, channels = images.shape[:2]
    try:
        values = torch.as_tensor(given, dtype=images.dtype, device=images.device)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}={given!r} is not a number. Only sigma may be 'auto'.") from error
    if values.shape not in ((), (1,), (channels,), (1, channels), (count, 1), (count, channels)):
        raise InputError(
            f"{name} must be a scalar or have shape ({channels},) or ({count}, {channels}), "
            f"not {tuple(values.shape)}. For one value per image use {name}[:, None]."
        )
    if not (values.isfinite() & (values >= 0)).all():
        raise InputError(f"{name} must be finite and not negative. Use 0 to leave a channel as it is.")
    if sigma is not None and (values > 1).any():
        most = float(values.detach().max())
        raise InputError(f"sigma and the images are on the [0, 1] scale. Use {most:g}/255, not {most:g}.")
    return values.expand(count, channels) * (1 if sigma is None else LAMBDA_PER_SIGMA)


def estimate_sigma(images: Tensor) -> Tensor:
    """N×C noise levels of luminance and chroma, from scikit-image's wavelet estimator."""
    from skimage import restoration  # slow to import

    middles = middle(images.detach(), _ESTIMATE_SIDE)
    with warnings.catch_warnings():
        # It warns of narrow planes, and of flat ones, for which it gives NaN.
        warnings.simplefilter("ignore")
        levels = [
            restoration.estimate_sigma(to_opponent(image[None])[0].cpu().numpy(), channel_axis=0)
            for image in middles
        ]
    return images.new_tensor(np.nan_to_num(levels)).view(images.shape[:2])
