"""`nss.moments` in one Numba pass over each image."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from advsieve.ops.nss_constants import FLAT, TINY, WINDOW, luma_weights
from advsieve.ops.threads import compiled, run_tasks, threaded

_TAPS = np.array(WINDOW)
_RADIUS = len(_TAPS) // 2
# Rows in a task. It is fixed, so that sums do not depend on the number of threads.
_BAND = 128

_kernel = compiled(error_model="numpy", fastmath={"contract", "reassoc", "nsz"})


def moments(images: Tensor) -> Tensor:
    count, channels, height, width = images.shape
    sums = np.zeros((count, -(-height // _BAND), 5, 5))
    arguments = images.detach().contiguous().numpy(), np.array(luma_weights(channels)), sums
    run_tasks(_sum_bands, _sum_bands_threaded, count * sums.shape[1], *arguments)
    inner = (height - 1) * (width - 1)
    sizes = np.array([height * width, height * (width - 1), (height - 1) * width, inner, inner])
    return torch.from_numpy(sums.sum(1) / sizes[:, None])


@threaded
def _sum_bands_threaded(bounds: np.ndarray, arguments: tuple) -> None:
    for thread in prange(len(bounds) - 1):
        _sum_bands(bounds[thread], bounds[thread + 1], *arguments)


@_kernel
def _sum_bands(
    first_task: int, end_task: int, images: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    _, channels, height, width = images.shape
    padded = width + 2 * _RADIUS
    luminance = np.empty((min(_BAND + 1, height) + 2 * _RADIUS, padded))
    means, squares = np.empty(padded), np.empty(padded)
    field, ones = np.empty((2, width), np.float32), np.ones(width, np.float32)

    for task in range(first_task, end_task):
        image, band = divmod(task, sums.shape[1])
        # The row above the band is needed for the products that reach into it.
        top, bottom = max(0, band * _BAND - 1), min(height, (band + 1) * _BAND)
        for row in range(bottom - top + 2 * _RADIUS):
            y, line = min(max(top + row - _RADIUS, 0), height - 1), luminance[row, _RADIUS:]
            line[:] = 0
            for channel in range(channels):
                pixels, weight = images[image, channel, y], weights[channel]
                for x in range(width):
                    line[x] += pixels[x] * weight
            luminance[row, :_RADIUS], line[width:] = line[0], line[width - 1]

        for y in range(top, bottom):
            current, above, total = field[y % 2], field[1 - y % 2], sums[image, band]
            _mscn_row(luminance[y - top :], means, squares, current)
            if y < band * _BAND:
                continue
            _add_products(current, ones, total[0])
            _add_products(current[1:], current, total[1])
            if y > 0:
                _add_products(current, above, total[2])
                _add_products(current[1:], above, total[3])
                _add_products(above[1:], current, total[4])


@_kernel
def _mscn_row(luminance: np.ndarray, means: np.ndarray, squares: np.ndarray, field: np.ndarray) -> None:
    for x in range(len(means)):
        mean = square = 0.0
        for tap in range(2 * _RADIUS + 1):
            mean += _TAPS[tap] * luminance[tap, x]
            square += _TAPS[tap] * luminance[tap, x] * luminance[tap, x]
        means[x], squares[x] = mean, square
    centre = luminance[_RADIUS, _RADIUS:]
    for x in range(len(field)):
        mean = square = 0.0
        for tap in range(2 * _RADIUS + 1):
            mean += _TAPS[tap] * means[np.uintp(x + tap)]
            square += _TAPS[tap] * squares[np.uintp(x + tap)]
        difference = centre[x] - mean
        deviation = np.sqrt(np.float32(max(square - mean * mean, TINY)))
        field[x] = np.float32(difference if abs(difference) > FLAT else 0.0) / (deviation + np.float32(1))


@_kernel
def _add_products(first: np.ndarray, second: np.ndarray, total: np.ndarray) -> None:
    zero, one = np.float32(0), np.float32(1)
    size = left = right = negatives = positives = zero
    for x in range(len(first)):
        product = first[x] * second[x]
        size += abs(product)
        left += product * product if product < 0 else zero
        right += product * product if product > 0 else zero
        negatives += one if product < 0 else zero
        positives += one if product > 0 else zero
    for index, value in enumerate((size, left, right, negatives, positives)):
        total[index] += value
