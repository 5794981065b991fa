"""Collaborative filtering. A task sweeps down one tile of one plane, holding only the rows in reach."""

from typing import Any

import numpy as np
from numba import prange

from advsieve.bm3d.cpu.lanes import (
    WIDTH,
    aligned,
    exceeds,
    filled,
    inlined,
    kernel,
    load_block,
    magnitude,
    store,
    total,
)
from advsieve.bm3d.cpu.spectra import AREA, analyse_blocks, analyse_line, synthesise_blocks, synthesise_line
from advsieve.bm3d.profile import BLOCK, COLUMN_MASK, LAMBDA_PER_SIGMA, MIN_VARIANCE, ROW_SHIFT
from advsieve.bm3d.transforms import KAISER
from advsieve.ops.threads import threaded

_KAISER = KAISER.astype(np.float32)


@threaded
def filter_tiles_threaded(bounds: np.ndarray, arguments: tuple) -> None:
    for thread in prange(len(bounds) - 1):
        filter_tiles(bounds[thread], bounds[thread + 1], *arguments)


@kernel
def filter_tiles(
    first_task: int,
    end_task: int,
    noisy: np.ndarray,
    pilot: np.ndarray,
    jobs: np.ndarray,
    lam: np.ndarray,
    members: np.ndarray,
    sizes: np.ndarray,
    rows: np.ndarray,
    tiles: np.ndarray,
    radius: int,
    shared_tables: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write each tile's weighted estimates and weights to `sums[job, tile]`, from its top left corner.

    A tile is the range of its reference rows and columns, then that of its pixel rows and columns.
    An empty `pilot` selects the hard threshold.
    """
    wiener, group = len(pilot) > 0, members.shape[3]
    most_down, most_across = sums.shape[3] - BLOCK + 1, sums.shape[4] - BLOCK + 1
    ring_rows = min(2 * radius + 1, most_down)
    ring, line_ring = ring_rows * most_across * AREA, BLOCK * most_across * WIDTH
    spectra, pilot_spectra = aligned(ring, np.float32), aligned(ring if wiener else 0, np.float32)
    lines, pilot_lines = aligned(line_ring, np.float32), aligned(line_ring, np.float32)
    # Synthesis clears what it reads, so these two are zero again after every tile.
    estimates, estimate_lines = aligned(ring, np.float32), aligned(line_ring, np.float32)
    estimates[:], estimate_lines[:] = 0, 0
    tables = aligned(len(shared_tables), np.float32)
    tables[:] = shared_tables
    scratch, places = aligned(2 * group * AREA, np.float32), np.empty(group, np.intp)
    weights, ring_start = np.empty((most_down, most_across), np.float32), np.empty(most_down, np.intp)

    for task in range(first_task, end_task):
        job, tile = divmod(task, len(tiles))
        plane, pilot_plane, guide, limit = jobs[job]
        first_row, end_row, first_column, end_column, top, bottom, left, right = tiles[tile]
        down, across = bottom - top - BLOCK + 1, right - left - BLOCK + 1
        for y in range(down):
            ring_start[y] = y % ring_rows * across * AREA
        weights[:] = 0
        read = finished = 0

        for row in range(first_row, end_row):
            while read < min(rows[row] + radius + BLOCK, bottom) - top:
                y = read - BLOCK + 1
                analyse_line(noisy[plane, top + read, left:right], read, tables, lines)
                if y >= 0:
                    analyse_blocks(lines, y, across, tables, spectra, ring_start[y])
                if wiener:
                    analyse_line(pilot[pilot_plane, top + read, left:right], read, tables, pilot_lines)
                    if y >= 0:
                        analyse_blocks(pilot_lines, y, across, tables, pilot_spectra, ring_start[y])
                read += 1

            for column in range(first_column, end_column):
                size = sizes[guide, row, column, limit]
                for member in range(size):
                    down_by, across_by = _place(members[guide, row, column, member], top, left)
                    places[member] = ring_start[down_by] + across_by * AREA
                if wiener:
                    weight = _filter_group(
                        spectra, pilot_spectra, True, places, size, lam[job], scratch, estimates
                    )
                else:
                    weight = _filter_group(
                        spectra, spectra, False, places, size, lam[job], scratch, estimates
                    )
                for member in range(size):
                    down_by, across_by = _place(members[guide, row, column, member], top, left)
                    weights[down_by, across_by] += weight

            while finished < (rows[row + 1] - radius if row + 1 < end_row else bottom) - top:
                if finished < down:
                    synthesise_blocks(
                        estimates, ring_start[finished], finished, across, tables, estimate_lines
                    )
                synthesise_line(estimate_lines, finished, across, tables, sums[job, tile, 0, finished])
                finished += 1
        _spread_weights(weights, sums[job, tile, 1])


@inlined
def _place(member: int, top: int, left: int) -> tuple[np.uint32, np.uint32]:
    # Unsigned, so that indexing skips the check for negative indices.
    return np.uint32((member >> ROW_SHIFT) - top), np.uint32((member & COLUMN_MASK) - left)


@inlined
def _gain(pilot: Any, wiener: bool, lam: float, blocks: int) -> Any:
    """The share kept of a coefficient that adds up this many blocks without normalising."""
    if wiener:
        energy = pilot * pilot
        return energy / (energy + max((lam / LAMBDA_PER_SIGMA) ** 2, MIN_VARIANCE) * blocks)
    return exceeds(magnitude(pilot), lam * np.sqrt(blocks))


@inlined
def _filter_group(
    spectra: np.ndarray,
    pilots: np.ndarray,
    wiener: bool,
    places: np.ndarray,
    size: int,
    lam: float,
    scratch: np.ndarray,
    estimates: np.ndarray,
) -> np.floating:
    """Shrink a group's Haar coefficients, add the weighted result to `estimates`, return the weight.

    The transform is in place: a pair's sum replaces its first block and its shrunk difference the
    second. The pilot's sums follow the group's in `scratch`.
    """
    passed, pilot_start = filled(load_block(spectra, places[0]), 0), size * AREA
    for pair in range(0, size - 1, 2):
        one, other = places[pair], places[pair + 1]
        first, second = load_block(spectra, one), load_block(spectra, other)
        pilot_first, pilot_second = load_block(pilots, one), load_block(pilots, other)
        gain = _gain(pilot_first - pilot_second, wiener, lam, 2)
        passed = passed + gain * gain
        store(scratch, pair * AREA, first + second)
        store(scratch, (pair + 1) * AREA, (first - second) * gain * 0.5)
        if wiener:
            store(scratch, pilot_start + pair * AREA, pilot_first + pilot_second)
    if size == 1:
        store(scratch, 0, load_block(spectra, places[0]))
        store(scratch, pilot_start, load_block(pilots, places[0]))
    if not wiener:
        pilot_start = 0

    span = 2
    while span < size:
        at, apart = 0, span * AREA
        while at < size * AREA:
            first, second = load_block(scratch, at), load_block(scratch, at + apart)
            pilot_first = load_block(scratch, pilot_start + at)
            pilot_second = load_block(scratch, pilot_start + at + apart)
            gain = _gain(pilot_first - pilot_second, wiener, lam, 2 * span)
            passed = passed + gain * gain
            store(scratch, at, first + second)
            store(scratch, at + apart, (first - second) * gain * (0.5 / span))
            if wiener:
                store(scratch, pilot_start + at, pilot_first + pilot_second)
            at += 2 * apart
        span *= 2
    gain = _gain(load_block(scratch, pilot_start), wiener, lam, size)
    weight = np.float32(1) / max(total(passed + gain * gain), np.float32(1))
    store(scratch, 0, load_block(scratch, 0) * gain * (1 / size))

    while span > 2:
        span //= 2
        at, apart = 0, span * AREA
        while at < size * AREA:
            mean, detail = load_block(scratch, at), load_block(scratch, at + apart)
            store(scratch, at, mean + detail)
            store(scratch, at + apart, mean - detail)
            at += 2 * apart
    for pair in range(0, size - 1, 2):
        one, other = places[pair], places[pair + 1]
        mean, detail = load_block(scratch, pair * AREA), load_block(scratch, (pair + 1) * AREA)
        store(estimates, one, load_block(estimates, one) + (mean + detail) * weight)
        store(estimates, other, load_block(estimates, other) + (mean - detail) * weight)
    if size == 1:
        store(estimates, places[0], load_block(estimates, places[0]) + load_block(scratch, 0) * weight)
    return weight


@kernel
def _spread_weights(weights: np.ndarray, pixels: np.ndarray) -> None:
    """Spread each block's weight over its pixels by the Kaiser window."""
    down, across = weights.shape
    column_sums = np.zeros(across + 2 * (BLOCK - 1), np.float32)
    inner = column_sums[BLOCK - 1 :]
    for y in range(down + BLOCK - 1):
        inner[:] = 0
        for source in range(max(0, y - BLOCK + 1), min(y + 1, down)):
            tap = _KAISER[y - source]
            for x in range(across):
                inner[x] += tap * weights[np.uintp(source), x]
        for x in range(across + BLOCK - 1):
            spread = np.float32(0)
            for offset in range(BLOCK):
                spread += _KAISER[offset] * column_sums[np.uintp(x + offset)]
            pixels[y, x] = spread
