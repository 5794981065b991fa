"""SSIM of every λ candidate, built from its channels on the fly. Planes are treated as flat rows."""

from typing import Any

import numpy as np
from numba import prange

from advsieve.bm3d.cpu.lanes import (
    WIDTH,
    aligned,
    filled,
    inlined,
    kernel,
    load,
    maximum,
    minimum,
    store,
    total,
)
from advsieve.ops.ssim import MEAN_STABILISER, VARIANCE_STABILISER
from advsieve.ops.threads import threaded


@threaded
def candidate_ssim_threaded(bounds: np.ndarray, arguments: tuple) -> None:
    for thread in prange(len(bounds) - 1):
        candidate_ssim(bounds[thread], bounds[thread + 1], *arguments)


@kernel
def candidate_ssim(
    first_task: int,
    end_task: int,
    clean: np.ndarray,
    attacked: np.ndarray,
    changes: np.ndarray,
    recipes: np.ndarray,
    to_colour: np.ndarray,
    window: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `scores[image, colour, candidate]`. The inputs' memory must run on for WIDTH values."""
    _, channels, height, width = clean.shape
    area, taps = height * width, len(window)
    size = (area // WIDTH + 3) * WIDTH
    valid = (height - taps + 1) * width
    moments, columns = aligned(3 * size, np.float32), aligned(3 * size, np.float32)
    clean_moments, counted = aligned(2 * size, np.float32), aligned(size, np.float32)
    moments[:], columns[:], counted[:] = 0, 0, 0
    for y in range(height - taps + 1):
        counted[y * width : (y + 1) * width - taps + 1] = 1
    windows = (height - taps + 1) * (width - taps + 1)

    for task in range(first_task, end_task):
        image, colour = divmod(task, channels)
        plane = task * area
        for at in range(0, area, WIDTH):
            _store_moments(moments, size, at, load(clean, plane + at), load(clean, plane + at))
        _average_down(moments, size, valid, width, window, columns)
        for at in range(0, valid, WIDTH):
            mean, square, _ = _average(columns, size, at, 1, window)
            store(clean_moments, at, mean)
            store(clean_moments, size + at, square - mean * mean)

        for candidate in range(len(recipes)):
            for at in range(0, area, WIDTH):
                change = filled(load(clean, 0), 0)
                for channel in range(channels):
                    source = (image * changes.shape[1] + recipes[candidate, channel]) * area
                    change = change + load(changes, source + at) * to_colour[colour, channel]
                pixels = minimum(maximum(load(attacked, plane + at) + change, 0), 1)
                _store_moments(moments, size, at, pixels, load(clean, plane + at))
            _average_down(moments, size, valid, width, window, columns)

            summed = filled(load(clean, 0), 0)
            for at in range(0, valid, WIDTH):
                mean, square, product = _average(columns, size, at, 1, window)
                clean_mean = load(clean_moments, at)
                covariance = product - mean * clean_mean
                variances = square - mean * mean + load(clean_moments, size + at)
                mean, clean_mean = mean + 0.5, clean_mean + 0.5
                above = (mean * clean_mean * 2 + MEAN_STABILISER) * (covariance * 2 + VARIANCE_STABILISER)
                below = mean * mean + clean_mean * clean_mean + MEAN_STABILISER
                summed = summed + above / (below * (variances + VARIANCE_STABILISER)) * load(counted, at)
            scores[image, colour, candidate] = total(summed) / windows


@inlined
def _store_moments(moments: np.ndarray, size: int, at: int, pixels: Any, clean: Any) -> None:
    # Centred, so that less precision is lost when the squared mean is taken from the mean square.
    pixels, clean = pixels - 0.5, clean - 0.5
    store(moments, at, pixels)
    store(moments, size + at, pixels * pixels)
    store(moments, 2 * size + at, pixels * clean)


@inlined
def _average(
    moments: np.ndarray, size: int, at: int, stride: int, window: np.ndarray
) -> tuple[Any, Any, Any]:
    mean = square = product = filled(load(moments, 0), 0)
    for tap in range(len(window)):
        mean = mean + load(moments, at) * window[tap]
        square = square + load(moments, size + at) * window[tap]
        product = product + load(moments, 2 * size + at) * window[tap]
        at += stride
    return mean, square, product


@inlined
def _average_down(
    moments: np.ndarray, size: int, valid: int, width: int, window: np.ndarray, columns: np.ndarray
) -> None:
    for at in range(0, valid, WIDTH):
        mean, square, product = _average(moments, size, at, width, window)
        store(columns, at, mean)
        store(columns, size + at, square)
        store(columns, 2 * size + at, product)
