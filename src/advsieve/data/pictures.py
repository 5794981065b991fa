"""Picture files as rows of one uint8 batch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from advsieve.errors import InputError
from advsieve.pictures.decode import Picture, main_frame, shape_of
from advsieve.pictures.preprocessing import Preprocessing

Shape = tuple[int, int, int]
Files = Iterable[tuple[int, str, Picture]]


def preprocessed(files: Files, count: int, preprocessing: Preprocessing) -> Tensor:
    """Decode (row, name, content) triples."""
    batch = torch.empty(count, *preprocessing.shape, dtype=torch.uint8)
    for row, name, content in files:
        batch[row] = preprocessing(content, name)
    return batch


def decode(files: Files, count: int, shape: Shape) -> Tensor:
    """For a data set whose images have one shape. Grey ones are repeated over the channels."""
    batch, plain = torch.empty(count, *shape, dtype=torch.uint8), Preprocessing(shape)
    for row, name, content in files:
        found = shape_of(frame := main_frame(content, name))
        if found[1:] != shape[1:] or found[0] > shape[0]:
            raise InputError(
                f"{name} is {found}, but this data set's images are {shape}. Check dataset= and data_dir=."
            )
        batch[row] = plain.of_frame(frame, name)
    return batch
