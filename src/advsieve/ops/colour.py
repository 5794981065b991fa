"""Grey, and an orthonormal colour space of luminance and two chromas."""

import numpy as np
from torch import Tensor

LUMA = (0.299, 0.587, 0.114)
# Whole numbers, scaled afterwards, so that R = G = B has a chroma of exactly zero.
_OPPONENT = {1: [[1.0]], 3: [[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]]}


def opponent_matrix(channels: int) -> np.ndarray:
    """The orthonormal matrix from colours to luminance and chroma."""
    matrix = np.array(_OPPONENT[channels])
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


_ORTHONORMAL = {channels: opponent_matrix(channels).tolist() for channels in _OPPONENT}


def to_opponent(images: Tensor) -> Tensor:
    """N×C×H×W colours to orthonormal luminance and chroma."""
    matrix = images.new_tensor(_OPPONENT[images.shape[1]])
    return (matrix @ images.flatten(2)).div_(matrix.norm(dim=1)[:, None]).view(images.shape)


def from_opponent(planes: Tensor) -> Tensor:
    matrix = planes.new_tensor(_ORTHONORMAL[planes.shape[1]]).T
    return (matrix @ planes.flatten(2)).view(planes.shape)


def to_grey(image: Tensor) -> Tensor:
    """C×H×W to 1×H×W."""
    return image if len(image) == 1 else (image * image.new_tensor(LUMA)[:, None, None]).sum(0, keepdim=True)
