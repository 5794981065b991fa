"""Harmless changes that clean pictures meet, so that a detector does not learn one camera or codec."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.images import encode_image, to_uint8
from advsieve.ops.colour import to_grey
from advsieve.ops.randomness import image_generators
from advsieve.pictures.decode import read_image


def grey(image: Tensor, generator: np.random.Generator) -> Tensor:
    return to_grey(image).expand_as(image)


def jpeg(image: Tensor, generator: np.random.Generator) -> Tensor:
    quality, subsampling = int(generator.integers(70, 99)), int(generator.choice([0, 2]))
    return read_image(encode_image(image, "JPEG", quality=quality, subsampling=subsampling))


def enlarged(image: Tensor, generator: np.random.Generator) -> Tensor:
    """As from a smaller original: softer."""
    share = generator.uniform(0.55, 0.9)
    height, width = (max(1, round(side * share)) for side in image.shape[1:])
    top, left = generator.integers([image.shape[1] - height + 1, image.shape[2] - width + 1])
    crop = image[None, :, top : top + height, left : left + width]
    return F.interpolate(crop, image.shape[1:], mode="bicubic")[0]


def shrunk(image: Tensor, generator: np.random.Generator) -> Tensor:
    """As from a larger original: sharper, in colour above all."""
    share = generator.uniform(0.15, 0.49)
    down, across = (int(side * share) for side in image.shape[1:])
    wider = F.pad(image[None], (across, across, down, down), mode="reflect")
    return F.interpolate(wider, image.shape[1:], mode="bicubic", antialias=True)[0]


def grainy(image: Tensor, generator: np.random.Generator) -> Tensor:
    """A sensor's noise, which lies mostly in the luminance."""
    shared, own = (
        torch.from_numpy(generator.standard_normal(shape, np.float32))
        for shape in (image.shape[1:], image.shape)
    )
    return image + (shared * generator.uniform(0, 3) + own * generator.uniform(0, 0.7)) / 255


def vivid(image: Tensor, generator: np.random.Generator) -> Tensor:
    image = shrunk(image, generator)
    return image + generator.uniform(0, 1.2) * (image - image.mean(0))


def close_up(image: Tensor, generator: np.random.Generator) -> Tensor:
    return enlarged(enlarged(image, generator), generator)


Change = Callable[[Tensor, np.random.Generator], Tensor]


def varied(images: Tensor, seed: int, turn: int) -> Tensor:
    """uint8 images, each after one harmless change that the seed, the turn and the image choose."""
    return _changed(images, (grey, jpeg, enlarged, shrunk, shrunk, grainy), seed, f"variant/{turn}")


def unfamiliar(images: Tensor, seed: int) -> Tensor:
    """Clean images of which a classifier is unsure, as it is of other people's: upside down, and changed."""
    return _changed(images.flip(2), (jpeg, close_up, shrunk, vivid, vivid), seed, "unfamiliar")


def _changed(images: Tensor, changes: Sequence[Change], seed: int, purpose: str) -> Tensor:
    pairs = zip(images, image_generators(images, seed, purpose), strict=True)
    return torch.stack(
        [to_uint8(changes[int(each.integers(len(changes)))](image / 255, each)) for image, each in pairs]
    )
