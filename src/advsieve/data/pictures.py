"""Picture files as rows of one uint8 batch."""

from collections.abc import Iterable, Sequence
from io import BytesIO

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.errors import InputError
from advsieve.images import read_image, to_uint8
from advsieve.ops.colour import to_grey

Shape = tuple[int, int, int]


def conformed(image: Tensor, shape: Sequence[int]) -> Tensor:
    """The whole picture at this C×H×W, bilinear as for ShuffleDetect. One that fits stays as it is."""
    if image.shape[1:] != tuple(shape[1:]):
        image = F.interpolate(image[None], tuple(shape[1:]), mode="bilinear", antialias=True)[0]
    return to_grey(image) if len(image) > shape[0] else image.expand(*shape)


def decode(files: Iterable[tuple[int, str, bytes]], count: int, shape: Shape, resize: bool = False) -> Tensor:
    """Decode (row, name, content) triples. Grey pictures are repeated over the channels."""
    batch = torch.empty(count, *shape, dtype=torch.uint8)
    for row, name, content in files:
        image = read_image(BytesIO(content), name)
        image = conformed(image, shape) if resize else image
        if image.shape[1:] != shape[1:] or len(image) > shape[0]:
            raise InputError(
                f"{name} is {tuple(image.shape)}, but this data set's images are {shape}. "
                "Check dataset= and data_dir=."
            )
        batch[row] = to_uint8(image)
    return batch
