"""Harmless changes that clean pictures meet. Each takes a float C×H×W image and a strength up to about 1."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from advsieve.images import encode_image, to_uint8
from advsieve.ops.colour import to_grey
from advsieve.ops.gaussian import blurred
from advsieve.ops.randomness import image_generators
from advsieve.pictures.decode import read_image

Change = Callable[[Tensor, float, Generator], Tensor]


def noise(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """Up to 8 grey levels, in each channel by itself."""
    return image + 8 / 255 * strength * _normal(generator, image.shape)


def grain(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """A sensor's noise: greater in the light, mostly in the luminance, and smeared by demosaicing."""
    drawn = _normal(generator, image.shape[1:]) + generator.uniform(0, 1) * _normal(generator, image.shape)
    drawn = blurred(drawn, generator.uniform(0.1, 0.7))
    return (
        image + 8 / 255 * strength * (image.clamp(min=0) + 0.05).sqrt() * drawn / drawn.square().mean().sqrt()
    )


def jpeg(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """Down to quality 50."""
    options = {"quality": round(100 - 50 * strength), "subsampling": int(generator.choice([0, 2, 2]))}
    return read_image(encode_image(image, "JPEG", **options))


def webp(image: Tensor, strength: float, generator: Generator) -> Tensor:
    read = read_image(encode_image(image, "WEBP", quality=round(100 - 40 * strength), method=0))
    return read[: len(image)]


def blur(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """Up to a Gaussian of 0.7 pixels on 32, and 1.85 on 224."""
    return blurred(image, (0.4 + 0.6 * strength) * 0.7 * (min(image.shape[1:]) / 32) ** 0.5)


def sharpening(image: Tensor, strength: float, generator: Generator) -> Tensor:
    return image + strength * (image - blurred(image, generator.uniform(0.6, 1.2)))


def exposure(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """Up to 1.6 times as dark, or as bright."""
    return image * 1.6 ** (strength * int(generator.choice([-1, 1])))


def tone(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """Another white balance, gamma, contrast and saturation."""
    gamma, contrast, saturation = 1.4 ** (strength * generator.uniform(-1, 1, 3))
    balance = image.new_tensor(1.12 ** (strength * generator.uniform(-1, 1, (len(image), 1, 1))))
    image = (image * balance).clamp(0, 1) ** gamma
    image = to_grey(image).lerp(image, saturation**2)
    return image.mean().lerp(image, contrast)


def grey(image: Tensor, strength: float, generator: Generator) -> Tensor:
    return to_grey(image).expand_as(image)


def crop(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """Down to three quarters of each side, enlarged again."""
    height, width = (max(1, round(side * 0.75**strength)) for side in image.shape[1:])
    top, left = generator.integers([image.shape[1] - height + 1, image.shape[2] - width + 1])
    part = image[None, :, top : top + height, left : left + width]
    return F.interpolate(part, image.shape[1:], mode="bicubic")[0]


def shrinking(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """As from a larger original: sharper, in colour above all."""
    down, across = (int(side * min(0.1 + 0.35 * strength, 0.49)) for side in image.shape[1:])
    wider = F.pad(image[None], (across, across, down, down), mode="reflect")
    return F.interpolate(wider, image.shape[1:], mode="bicubic", antialias=True)[0]


def camera(image: Tensor, strength: float, generator: Generator) -> Tensor:
    """Another camera's lens, sensor and processing."""
    for change in (blur, grain, tone, sharpening, jpeg):
        image = change(image, strength * generator.uniform(0, 1 if change is tone else 0.6), generator).clamp(
            0, 1
        )
    return image


# What every evaluation reports false alarms on.
HARMLESS: dict[str, tuple[Change, float]] = {
    "noise_2": (noise, 0.25),
    "noise_8": (noise, 1),
    "jpeg_75": (jpeg, 0.5),
    "blur": (blur, 1),
    "exposure": (exposure, 1),
    "crop": (crop, 1),
    "camera": (camera, 1),
}


def changed(
    images: Tensor, changes: Sequence[Change], seed: int, purpose: str, strength: float | None = None
) -> Tensor:
    """uint8 images, each after one of the changes. The seed, the purpose and the image choose it, and its
    strength unless that is given.
    """

    def one(image: Tensor, generator: Generator) -> Tensor:
        change = changes[int(generator.integers(len(changes)))]
        return to_uint8(change(image / 255, strength or generator.uniform(0.05, 1.2), generator))

    return (
        torch.stack([*map(one, images, image_generators(images, seed, purpose), strict=True)])
        if len(images)
        else images
    )


def _normal(generator: Generator, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(generator.standard_normal(shape, np.float32))
