"""The authors' `bm3d` package as a back end. It is an extra, licensed for non-commercial use only."""

import numpy as np
import torch
from torch import Tensor

from advsieve.bm3d.profile import BLOCK, LAMBDA_PER_SIGMA
from advsieve.errors import InputError
from advsieve.ops.colour import to_opponent


def package_changes(images: Tensor, lam: Tensor, profile: str, differentiable: bool) -> Tensor:
    """How the package changes the luminance and chroma of N×C×H×W images, for N×C thresholds."""
    if differentiable or profile != "standard":
        raise InputError("The package back end has no gradients and only the standard profile. Use 'auto'.")
    planes = to_opponent(images.detach()).cpu().numpy()
    changes = [_changes(*pair) for pair in zip(planes, lam.tolist(), strict=True)]
    return torch.as_tensor(np.array(changes)).view(images.shape).to(images)


def _changes(planes: np.ndarray, thresholds: list[float]) -> np.ndarray:
    try:
        import bm3d
    except ImportError as error:
        raise InputError(
            'The package back end needs the extra: pip install ".[bm3d]" (non-commercial use only).'
        ) from error
    settings = bm3d.BM3DProfile()
    # The package's λ multiplies σ, so this makes its threshold ours.
    settings.lambda_thr3d = LAMBDA_PER_SIGMA

    _, height, width = planes.shape
    # It crashes the interpreter on an image of exactly one block.
    padded = np.pad(planes, [(0, 0), (0, max(0, BLOCK + 1 - height)), (0, max(0, BLOCK + 1 - width))], "edge")
    # It cannot return the matches of an all-zero plane.
    share = len(planes) > 1 and bool(padded[0].any())
    matches, changes = (share, share), np.zeros_like(planes)
    for channel, threshold in enumerate(thresholds):
        result = bm3d.bm3d(padded[channel], threshold / LAMBDA_PER_SIGMA, settings, blockmatches=matches)
        if share and channel == 0:
            result, matches = result
        if threshold > 0:
            changes[channel] = result[:height, :width] - planes[channel]
    return changes
