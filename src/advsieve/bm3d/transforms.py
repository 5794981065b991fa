"""The linear transforms of BM3D. Every analysis row has unit norm, so white noise keeps its σ."""

from functools import cache

import numpy as np

from advsieve.bm3d.profile import BLOCK

KAISER = np.kaiser(BLOCK, 2.0)

_BIOR15_LOW_PASS = np.array([3, -3, -22, 22, 128, 128, 22, -22, -3, 3]) / 128
_HAAR_LOW_PASS = np.array([1.0, 1.0])


def _wavelet(low_pass: np.ndarray, size: int) -> np.ndarray:
    """The full periodic decomposition. bior1.5 and Haar share their high-pass filter."""
    smooth, details = np.eye(size), []
    while len(smooth) > 1:
        details.append(smooth[0::2] - smooth[1::2])
        centre = len(low_pass) // 2 - 1
        smooth = np.sum([tap * np.roll(smooth, centre - i, 0)[::2] for i, tap in enumerate(low_pass)], 0)
    return np.concatenate([smooth, *reversed(details)])


def _unit_rows(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


@cache
def haar(size: int) -> np.ndarray:
    return _unit_rows(_wavelet(_HAAR_LOW_PASS, size))


def butterflies(matrix: np.ndarray) -> list[np.ndarray]:
    """Sparse matrices that, applied in turn, equal this one. Each but the last adds a sum or a difference
    of two inputs that several rows share, which finds the fast forms of the DCT and the wavelet.
    """
    matrix = np.where(abs(matrix) < 1e-12, 0, matrix)
    signs, inputs = np.array([1, -1]), np.eye(matrix.shape[1])
    first, second = matrix[:, :, None, None], matrix[:, None, :, None] * signs
    shared = np.isclose(first, second, rtol=1e-9, atol=0) & (first != 0) & (inputs == 0)[:, :, None]
    one, other, sign = np.unravel_index(shared.sum(0).argmax(), shared.shape[1:])
    if (rows := shared[:, one, other, sign]).sum() < 2:
        return [matrix]
    pair, weights = inputs[one] + signs[sign] * inputs[other], matrix[:, one] * rows
    return [np.vstack([inputs, pair]), *butterflies(np.c_[matrix - np.outer(weights, pair), weights])]


@cache
def block_transform(name: str) -> tuple[np.ndarray, np.ndarray]:
    """8×8 matrices for one side of a block: the analysis, and its inverse times the Kaiser window."""
    index = np.arange(BLOCK)
    cosines = np.cos(np.pi * np.outer(index, index + 0.5) / BLOCK)
    analysis = _unit_rows({"dct": cosines, "bior1.5": _wavelet(_BIOR15_LOW_PASS, BLOCK)}[name])
    return analysis, KAISER[:, None] * np.linalg.inv(analysis)
