"""What counts as a batch of images."""

import hashlib
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from advsieve.errors import InputError

RANGE_TOLERANCE = 1e-5

# Images, and a row of something for each.
Pairs = tuple[Tensor, Tensor]


def as_float(images: Tensor) -> Tensor:
    """Check an N×C×H×W batch of any range; uint8 is scaled to [0, 1], and only float64 stays wide."""
    if not isinstance(images, Tensor):
        raise InputError(f"Images must be a tensor, not {type(images).__name__}. Use torch.as_tensor.")
    if images.ndim != 4 or images.shape[1] not in (1, 3) or 0 in images.shape[2:]:
        raise InputError(
            f"Images must be N×C×H×W with 1 or 3 channels, not {tuple(images.shape)}. "
            "Use images[None] for a single image, and images.permute(0, 3, 1, 2) for N×H×W×C."
        )
    if images.dtype == torch.uint8:
        return images / 255
    if not images.is_floating_point():
        raise InputError(f"Images must be float in [0, 1] or uint8, not {images.dtype}. Convert them.")
    if (
        not torch.compiler.is_compiling()
        and len(images)
        and not all(bound.isfinite() for bound in images.detach().aminmax())
    ):
        raise InputError("The images hold NaN or infinity. Replace those values (torch.nan_to_num).")
    return images if images.dtype == torch.float64 else images.float()


def as_images(images: Tensor) -> Tensor:
    """Check a batch and return it as float32 in [0, 1]."""
    images = as_float(images).float()
    if torch.compiler.is_compiling():
        return images.clamp(0, 1)
    low, high = images.detach().aminmax() if len(images) else (0.0, 1.0)
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        raise InputError(
            f"Images must lie in [0, 1], but these span {low:.3g} to {high:.3g}. "
            "Divide 0–255 values by 255, and move any normalisation inside the classifier."
        )
    return images.clamp(0, 1) if low < 0 or high > 1 else images


def in_range(images: Tensor) -> Tensor:
    """Which images `as_images` would take."""
    return ((as_float(images) - 0.5).abs() <= 0.5 + RANGE_TOLERANCE).flatten(1).all(1)


def as_labels(labels: Tensor | Sequence[int], count: int) -> Tensor:
    """Check that there is one class index per image."""
    labels = torch.as_tensor(labels)
    if labels.shape != (count,) or (count and (labels.is_floating_point() or labels.min() < 0)):
        raise InputError(
            f"Labels must be {count} class indices, one per image, not {labels.dtype} of shape "
            f"{tuple(labels.shape)}. For one-hot labels use labels.argmax(1)."
        )
    return labels.long()


def is_small(shape: Sequence[int]) -> bool:
    """Whether C×H×W images are thumbnails, for which other recipes serve than for photos."""
    return shape[1] * shape[2] <= 64**2


def to_uint8(images: Tensor) -> Tensor:
    """Round to the nearest grey level, as saving to a PNG would."""
    if images.dtype == torch.uint8:
        return images
    return (images.detach() * 255).round().clamp(0, 255).to(torch.uint8)


def to_pillow(image: Tensor) -> Image.Image:
    """A C×H×W image in 8 bits."""
    return Image.fromarray(to_uint8(image).cpu().permute(1, 2, 0).squeeze(2).numpy())


def encode_image(image: Tensor, kind: str, **options: Any) -> bytes:
    """A C×H×W image as the content of an 8-bit picture file, such as a "PNG"."""
    to_pillow(image).save(content := BytesIO(), kind, **options)
    return content.getvalue()


def mark_of(image: Tensor) -> str:
    """A short hash of a C×H×W image's 8-bit pixels, by which it is known in any file."""
    return hashlib.sha256(to_uint8(image).cpu().numpy().tobytes()).hexdigest()[:12]
