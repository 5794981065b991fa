"""Collaborative filtering. A task sweeps down one tile of one plane, holding only the rows in reach."""

import numpy as np
from numba import prange

from advsieve.bm3d.cpu.groups import SCRATCH, differentiate_group, filter_group
from advsieve.bm3d.cpu.lanes import aligned, inlined, kernel
from advsieve.bm3d.cpu.spectra import AREA, analyse, synthesise
from advsieve.bm3d.profile import BLOCK, COLUMN_MASK, ROW_SHIFT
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
    planes: np.ndarray,
    bases: np.ndarray,
    wiener: bool,
    jobs: np.ndarray,
    lam: np.ndarray,
    members: np.ndarray,
    sizes: np.ndarray,
    rows: np.ndarray,
    tiles: np.ndarray,
    radius: int,
    by_weight: np.ndarray | None,
    sums: np.ndarray,
) -> None:
    """Write each tile's outputs and then its weights to `sums[job, tile]`, from its top left corner.

    A job is its matches, its limit and its input `planes`. `bases` are those of the inputs and then the
    outputs. A tile is the range of its reference rows and columns, then that of its pixel rows and columns.

    Given the gradient `by_weight` of each job and position, the outputs are gradients, and the weights' plane
    starts with that by log λ.
    """
    inputs, outputs = jobs.shape[1] - 2, sums.shape[2] - 1
    most_down, most_across = sums.shape[3] - BLOCK + 1, sums.shape[4] - BLOCK + 1
    ring_rows = min(2 * radius + 1, most_down)
    ring = ring_rows * most_across * AREA
    work = aligned(len(bases) * ring + SCRATCH, np.float32)
    lines = aligned(len(bases) * most_across * AREA, np.float32).reshape(len(bases), -1)
    # Synthesis clears what it reads, so these are zero again after every tile.
    work[inputs * ring :], lines[:] = 0, 0
    places, ring_start = np.empty(members.shape[3], np.intp), np.empty(most_down + BLOCK, np.intp)
    weights = np.empty((most_down, most_across), np.float32)

    for task in range(first_task, end_task):
        job, tile = divmod(task, len(tiles))
        guide, limit = jobs[job, 0], jobs[job, 1]
        first_row, end_row, first_column, end_column, top, bottom, left, right = tiles[tile]
        down, across = bottom - top - BLOCK + 1, right - left - BLOCK + 1
        for y in range(down):
            ring_start[y] = y % ring_rows * across * AREA
        weights[:] = 0
        read, finished, slope = 0, 0, 0.0

        for row in range(first_row, end_row):
            while read < min(rows[row] + radius + BLOCK, bottom) - top:
                for at in range(inputs):
                    pixels, start = (
                        planes[jobs[job, 2 + at], top + read],
                        ring_start[max(0, read - BLOCK + 1)],
                    )
                    analyse(pixels[left:right], read, bases[at], lines[at], work, at * ring + start)
                read += 1

            for column in range(first_column, end_column):
                size, pull = np.intp(sizes[guide, row, column, limit]), np.float32(0)
                for member in range(size):
                    down_by, across_by = _place(members[guide, row, column, member], top, left)
                    places[member] = ring_start[down_by] + across_by * AREA
                    if by_weight is not None:
                        pull += by_weight[job, top + down_by, left + across_by]
                if by_weight is not None:
                    slope += differentiate_group(work, ring, wiener, places, size, lam[job], pull)
                    continue
                weight = filter_group(work, ring, wiener, places, size, lam[job])
                for member in range(size):
                    down_by, across_by = _place(members[guide, row, column, member], top, left)
                    weights[down_by, across_by] += weight

            while finished < (rows[row + 1] - radius if row + 1 < end_row else bottom) - top:
                for at in range(inputs, inputs + outputs):
                    start = at * ring + ring_start[finished] if finished < down else -1
                    pixels = sums[job, tile, at - inputs, finished]
                    synthesise(work, start, finished, bases[at], lines[at], pixels[: right - left])
                finished += 1
        if by_weight is None:
            _spread_weights(weights, sums[job, tile, outputs])
        else:
            sums[job, tile, outputs] = 0
            sums[job, tile, outputs, 0, 0] = slope


@inlined
def _place(member: int, top: int, left: int) -> tuple[np.uint32, np.uint32]:
    # Unsigned, so that indexing skips the check for negative indices.
    return np.uint32((member >> ROW_SHIFT) - top), np.uint32((member & COLUMN_MASK) - left)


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
