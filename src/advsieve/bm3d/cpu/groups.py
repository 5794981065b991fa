"""Filtering one group of spectra, and the gradient of that.

All values lie in one array, `work`. Its first planes are rings of `ring` values: the inputs' spectra and then
the outputs' estimates, with the group's members at the same `places` in each. Scratch space follows them.

The Haar transform is unrolled for each size, so that its sums stay in registers. Coefficients are sums and
differences of n blocks, stored over n: the whole sum first, and each difference where its second half starts.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from advsieve.bm3d.cpu.lanes import WIDTH, exceeds, filled, inlined, load, magnitude, store, total
from advsieve.bm3d.cpu.spectra import AREA
from advsieve.bm3d.profile import LAMBDA_PER_SIGMA, MIN_VARIANCE

LARGEST = 32
SCRATCH = 3 * LARGEST * AREA


@inlined
def _variance(lam: float, blocks: int) -> np.floating:
    return np.float32(max((lam / LAMBDA_PER_SIGMA) ** 2, MIN_VARIANCE)) * np.float32(blocks)


@inlined
def _wiener_gain(pilot: Any, lam: float, blocks: int) -> Any:
    energy = pilot * pilot
    return energy / (energy + _variance(lam, blocks))


@inlined
def _hard_gain(pilot: Any, lam: float, blocks: int) -> Any:
    return exceeds(magnitude(pilot), lam * np.sqrt(blocks))


@inlined
def _unit_gain(pilot: Any, lam: float, blocks: int) -> Any:
    return filled(pilot, 1)


@cache
def _splitter(gain_of: Callable[..., Any], size: int) -> Any:
    """Stores the shrunk differences. Returns the blocks' sum, the pilot's, and that of the squared gains."""
    half = _splitter(gain_of, size // 2) if size > 2 else _member

    @inlined
    def split(
        work: np.ndarray, places: np.ndarray, first: int, source: int, pilot: int, target: int, lam: float
    ) -> tuple[Any, Any, Any]:
        second = first + size // 2
        one, one_pilot, passed = half(work, places, first, source, pilot, target, lam)
        other, other_pilot, more = half(work, places, second, source, pilot, target, lam)
        gain = gain_of(one_pilot - other_pilot, lam, size)
        store(work, target + second * AREA, (one - other) * gain * (1 / size))
        return one + other, one_pilot + other_pilot, passed + more + gain * gain

    return split if size > 1 else _member


@inlined
def _member(
    work: np.ndarray, places: np.ndarray, first: int, source: int, pilot: int, target: int, lam: float
) -> tuple[Any, Any, Any]:
    values = load(work, source + places[np.uintp(first)])
    return values, load(work, source + pilot + places[np.uintp(first)]), filled(values, -0.0)


@cache
def _merger(size: int) -> Any:
    """Adds the blocks with this mean, and the stored differences, to their estimates."""
    half = _merger(size // 2) if size > 2 else _add_member

    @inlined
    def merge(
        work: np.ndarray, places: np.ndarray, first: int, source: int, target: int, mean: Any, weight: float
    ) -> None:
        difference = load(work, source + (first + size // 2) * AREA) * weight
        half(work, places, first, source, target, mean + difference, weight)
        half(work, places, first + size // 2, source, target, mean - difference, weight)

    return merge if size > 1 else _add_member


@inlined
def _add_member(
    work: np.ndarray, places: np.ndarray, first: int, source: int, target: int, mean: Any, weight: float
) -> None:
    at = target + places[np.uintp(first)]
    store(work, at, load(work, at) + mean)


def _by_size(make: Callable[[int], Any]) -> Any:
    """Calls the unrolled function for a group's size."""
    of_1, of_2, of_4, of_8, of_16, of_32 = (make(2**level) for level in range(6))

    @inlined
    def call(size: int, *arguments: Any) -> Any:
        if size >= 16:
            return of_16(*arguments) if size == 16 else of_32(*arguments)
        if size >= 4:
            return of_8(*arguments) if size == 8 else of_4(*arguments)
        return of_2(*arguments) if size == 2 else of_1(*arguments)

    return call


def _shrinker(gain_of: Callable[..., Any]) -> Any:
    """Stores a group's shrunk coefficients at `target`, and returns the sum of the squared gains."""
    split = _by_size(partial(_splitter, gain_of))

    @inlined
    def shrink(
        work: np.ndarray, places: np.ndarray, size: int, source: int, pilot: int, target: int, lam: float
    ) -> np.floating:
        passed = filled(load(work, 0), 0)
        for at in range(0, AREA, WIDTH):
            whole, guide, more = split(size, work, places, np.intp(0), source + at, pilot, target + at, lam)
            gain = gain_of(guide, lam, size)
            store(work, target + at, whole * gain * (1 / size))
            passed = passed + more + gain * gain
        return total(passed)

    return shrink


_wiener, _threshold, _transform = map(_shrinker, (_wiener_gain, _hard_gain, _unit_gain))
_merge = _by_size(_merger)


@inlined
def _add(work: np.ndarray, places: np.ndarray, size: int, source: int, target: int, weight: float) -> None:
    """Add the blocks that have the coefficients at `source`, times a weight, to the ring at `target`."""
    for at in range(0, AREA, WIDTH):
        mean = load(work, source + at) * weight
        _merge(size, work, places, np.intp(0), source + at, target + at, mean, weight)


@inlined
def _weight(passed: Any) -> np.floating:
    return np.float32(1) / max(passed, np.float32(1))


@inlined
def filter_group(
    work: np.ndarray, ring: int, wiener: bool, places: np.ndarray, size: int, lam: float
) -> np.floating:
    """The rings are the noisy plane, any pilot, and the estimates. Returns the group's weight."""
    zero, estimates = np.intp(0), (1 + wiener) * ring
    if wiener:
        weight = _weight(_wiener(work, places, size, zero, ring, estimates + ring, lam))
    else:
        weight = _weight(_threshold(work, places, size, zero, zero, estimates + ring, lam))
    _add(work, places, size, estimates + ring, estimates, weight)
    return weight


@inlined
def differentiate_group(
    work: np.ndarray, ring: int, wiener: bool, places: np.ndarray, size: int, lam: float, by_weight: float
) -> np.floating:
    """The rings are the noisy plane, any pilot, the gradient by the estimates, and then the gradients by the
    first one or two. `by_weight` is that by the weight in the denominator. Returns the gradient by log λ.
    """
    planes, zero, apart = 1 + wiener, np.intp(0), LARGEST * AREA
    noisy = (2 * planes + 1) * ring
    pilot, incoming = noisy + wiener * apart, noisy + planes * apart
    for plane in range(planes + 1):
        _transform(work, places, size, plane * ring, zero, noisy + plane * apart, lam)

    passed = through = slope = filled(load(work, 0), 0)
    for at in range(0, size * AREA, WIDTH):
        blocks = _blocks(at // AREA, size)
        guide = load(work, pilot + at) * blocks
        gain = _wiener_gain(guide, lam, blocks) if wiener else _hard_gain(guide, lam, blocks)
        passed = passed + gain * gain
        through = through + gain * load(work, noisy + at) * load(work, incoming + at) * blocks
    weight = _weight(total(passed))
    # A gain also lowers its group's weight, unless that is at its cap.
    by_squares = -(total(through) + by_weight) * weight * weight * (weight < 1)

    for at in range(0, size * AREA, WIDTH):
        blocks = _blocks(at // AREA, size)
        guide, given = load(work, pilot + at) * blocks, load(work, incoming + at)
        gain = _wiener_gain(guide, lam, blocks) if wiener else _hard_gain(guide, lam, blocks)
        if wiener:
            by_gain = load(work, noisy + at) * given * (weight * blocks) + gain * (2 * by_squares)
            common = by_gain * (filled(gain, 1) - gain) * 2
            store(work, pilot + at, common * (guide / (guide * guide + _variance(lam, blocks))))
            slope = slope - common * gain
        store(work, noisy + at, gain * given * weight)
    for plane in range(planes):
        _add(work, places, size, noisy + plane * apart, (planes + 1 + plane) * ring, np.float32(1))
    return total(slope)


@inlined
def _blocks(coefficient: int, size: int) -> int:
    return 2 * (coefficient & -coefficient) if coefficient else size
