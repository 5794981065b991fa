"""M X Mᵀ for every tile X of N×H×W×C images, and back, in Numba. Tiles are 36 × their count × C."""

import numpy as np
from numba import prange, uint64
from torch import Tensor

from advsieve.ops.threads import compiled, run_tasks, threaded

_kernel = compiled(fastmath={"contract"})


def tile(images: Tensor, matrix: np.ndarray, tiles: Tensor) -> None:
    """Fill the tiles, which are 6×6, stand 4 apart, and start one pixel outside the image."""
    arguments = images.numpy(), np.ascontiguousarray(matrix), tiles.numpy()
    run_tasks(_tile, _tile_threaded, len(images), *arguments)


def untile(tiles: Tensor, matrix: np.ndarray, images: Tensor) -> None:
    """Fill the images with tiles of 4×4."""
    arguments = images.numpy(), np.ascontiguousarray(matrix), tiles.numpy()
    run_tasks(_untile, _untile_threaded, len(images), *arguments)


@threaded
def _tile_threaded(bounds: np.ndarray, arguments: tuple) -> None:
    for thread in prange(len(bounds) - 1):
        _tile(bounds[thread], bounds[thread + 1], *arguments)


@threaded
def _untile_threaded(bounds: np.ndarray, arguments: tuple) -> None:
    for thread in prange(len(bounds) - 1):
        _untile(bounds[thread], bounds[thread + 1], *arguments)


@compiled(fastmath={"contract"}, inline="always")
def _mix(
    out: np.ndarray,
    to: int,
    source: np.ndarray,
    at: int,
    step: int,
    length: int,
    matrix: np.ndarray,
    row: int,
) -> None:
    """A row of the matrix times six runs of the source, `step` apart."""
    a, b, c = matrix[row, 0], matrix[row, 1], matrix[row, 2]
    d, e, f = matrix[row, 3], matrix[row, 4], matrix[row, 5]
    # Unsigned indices need no check for wrapping, so the loop vectorises.
    for index in range(length):
        near = a * source[uint64(at + index)] + b * source[uint64(at + step + index)]
        middle = c * source[uint64(at + 2 * step + index)] + d * source[uint64(at + 3 * step + index)]
        far = e * source[uint64(at + 4 * step + index)] + f * source[uint64(at + 5 * step + index)]
        out[uint64(to + index)] = near + middle + far


@_kernel
def _tile(first: int, end: int, images: np.ndarray, matrix: np.ndarray, tiles: np.ndarray) -> None:
    _, height, width, channels = images.shape
    down, across = -(-height // 4), -(-width // 4)
    line, plane, pixels, out = (4 * across + 2) * channels, tiles[0].size, images.ravel(), tiles.ravel()
    padded, bands = np.zeros((4 * down + 2) * line, np.float32), np.empty(down * line, np.float32)
    for image in range(first, end):
        for y in range(height):
            to, at = (y + 1) * line + channels, (image * height + y) * width * channels
            for index in range(width * channels):
                padded[uint64(to + index)] = pixels[uint64(at + index)]
        for row in range(6):
            for y in range(down):
                _mix(bands, y * line, padded, 4 * y * line, line, line, matrix, row)
            for column in range(6):
                to = (6 * row + column) * plane + image * down * across * channels
                for y in range(down):
                    for x in range(across):
                        _mix(out, to, bands, y * line + 4 * x * channels, channels, channels, matrix, column)
                        to += channels


@_kernel
def _untile(first: int, end: int, images: np.ndarray, matrix: np.ndarray, tiles: np.ndarray) -> None:
    _, height, width, channels = images.shape
    down, across = -(-height // 4), -(-width // 4)
    line, plane, out, values = across * channels, tiles[0].size, images.ravel(), tiles.ravel()
    band = np.empty(6 * line, np.float32)
    for image in range(first, end):
        for y in range(height):
            for column in range(6):
                at = column * plane + (image * down + y // 4) * line
                _mix(band, column * line, values, at, 6 * plane, line, matrix, y % 4)
            for x in range(width):
                to = ((image * height + y) * width + x) * channels
                _mix(out, to, band, x // 4 * channels, line, channels, matrix, x % 4)
