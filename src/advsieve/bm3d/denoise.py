"""`advsieve.denoise`: checks the input and cuts it into pieces of bounded size."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from advsieve.bm3d.backends import check_backend, choose_backend
from advsieve.bm3d.package import package_changes
from advsieve.bm3d.pipeline import channel_changes
from advsieve.bm3d.profile import Profile, profile_named
from advsieve.bm3d.strength import Strength, thresholds
from advsieve.images import as_float
from advsieve.ops.colour import from_opponent


def denoise(
    images: Tensor,
    lam: Strength | None = None,
    *,
    sigma: Strength | str | None = None,
    profile: str = "standard",
    backend: str = "auto",
) -> Tensor:
    """Filter N×C×H×W images with BM3D. The result is float, and is not clipped to [0, 1].

    Give either the threshold `lam` or the noise level `sigma` = λ / 2.7, on the [0, 1] scale: a scalar,
    (C,) or (N, C), where colour channels are luminance and two chromas. 0 leaves a channel as it is,
    and `sigma="auto"` estimates the noise. Gradients reach the images and the strength, with the
    matches held fixed.
    """
    images, stages = as_float(images), profile_named(profile)
    check_backend(backend)
    strength = thresholds(images, lam, sigma)
    differentiable = torch.is_grad_enabled() and (images.requires_grad or strength.requires_grad)
    if backend == "package":
        return images + from_opponent(package_changes(images, strength, profile, differentiable))
    steps = choose_backend(backend, images, differentiable)

    def filtered(piece: Tensor, own_strength: Tensor) -> Tensor:
        with torch.autocast(piece.device.type, enabled=False):
            return piece + from_opponent(channel_changes(piece, own_strength[..., None], stages, steps))

    result = torch.empty_like(images, memory_format=torch.contiguous_format)
    count, _, height, width = images.shape
    # Each slice's gradient is as large as the batch, so there must be few.
    at_once = max(1, steps.batch // (height * width), count // 4 * (differentiable and steps.lean))
    for (rows, kept_rows), (columns, kept_columns) in _tiles(height, width, steps.tile, stages):
        for start in range(0, count, at_once):
            batch = slice(start, start + at_once)
            piece = images[batch, :, rows, columns]
            if differentiable and not steps.lean and piece.shape != images.shape:
                # The graph holds kilobytes for each pixel, so it is kept for one piece at a time.
                piece = checkpoint(filtered, piece, strength[batch], use_reentrant=False)
            else:
                piece = filtered(piece, strength[batch])
            result[batch, :, rows, columns][..., kept_rows, kept_columns] = piece[
                ..., kept_rows, kept_columns
            ]
    return result


def _tiles(height: int, width: int, pixels: int, profile: Profile) -> Iterator[Sequence[tuple[slice, slice]]]:
    """Overlapping tiles, as the span to filter and the part of it to keep, down and across.

    The overlap covers all that can affect a kept pixel, and tiles start on the grid of reference
    blocks, so the result is that of the whole image.
    """
    step = math.lcm(profile.hard.step, profile.wiener.step)
    margin = -(-(profile.hard.reach + profile.wiener.reach) // step) * step
    side = math.isqrt(pixels)

    def spans(length: int) -> list[tuple[slice, slice]]:
        if length <= side:
            return [(slice(0, length), slice(0, length))]
        pieces = -(-length // (side - 2 * margin))
        core = -(-length // (pieces * step)) * step
        return [
            (slice(max(0, at - margin), at + core + margin), slice(min(at, margin), min(at, margin) + core))
            for at in range(0, length, core)
        ]

    return product(spans(height), spans(width))
