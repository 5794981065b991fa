"""Block matching. Lanes hold neighbouring candidates, and a task is one column of reference blocks."""

import numpy as np
from numba import prange

from advsieve.bm3d.cpu.lanes import (
    ROW,
    WIDTH,
    aligned,
    append_below,
    exceeds,
    filled,
    inlined,
    kernel,
    lane,
    load,
    load_row,
    maximum,
    minimum,
    store,
    to_integers,
)
from advsieve.bm3d.profile import BLOCK, ROW_SHIFT, SLOT_BITS
from advsieve.ops.threads import threaded

_SLOTS = 1 << SLOT_BITS
_FAR = np.iinfo(np.int32).max


@threaded
def match_columns_threaded(bounds: np.ndarray, arguments: tuple) -> None:
    for thread in prange(len(bounds) - 1):
        match_columns(bounds[thread], bounds[thread + 1], *arguments)


@kernel
def match_columns(
    first_task: int,
    end_task: int,
    guides: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    radius: int,
    usual_limit: int,
    widest_limit: int,
    members: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Fill `members` and `sizes`. The guides' memory must run on for WIDTH values past their end."""
    _, height, width = guides.shape
    side, group = 2 * radius + 1, members.shape[3]
    # Row distances are kept for the last 8 rows, which consecutive reference blocks share.
    ring_row = side * -(-side // WIDTH) * WIDTH
    ring = aligned(BLOCK * ring_row, np.float32)
    distances = aligned(_SLOTS + 2 * WIDTH, np.float32)
    keys, shortlist = aligned(_SLOTS + WIDTH, np.int32), aligned(_SLOTS + 2 * WIDTH, np.int32)
    ranks, ordered = aligned(_SLOTS + WIDTH, np.int32), aligned(_SLOTS + WIDTH, np.int32)
    slots = np.arange(1, WIDTH + 1).astype(np.int32)

    for task in range(first_task, end_task):
        guide, column = divmod(task, len(columns))
        x = columns[column]
        left = max(0, x - radius)
        across = min(width - BLOCK, x + radius) - left + 1
        vectors = -(-across // WIDTH)
        row = 0
        for y in range(height):
            up, down = min(y, radius), min(height - 1 - y, radius)
            line = (guide * height + y) * width
            target = y % BLOCK * ring_row + (radius - up) * vectors * WIDTH
            _row_distances(guides, line + x, line - up * width + left, up + down + 1, vectors, ring, target)
            if y < rows[row] + BLOCK - 1:
                continue

            up = min(rows[row], radius)
            source = (radius - up) * vectors * WIDTH
            for candidate_row in range(up + down + 1):
                for vector in range(vectors):
                    distance = load(ring, source)
                    for age in range(1, BLOCK):
                        distance = distance + load(ring, age * ring_row + source)
                    # Lanes past the window's edge are overwritten by the next row.
                    store(distances, candidate_row * across + vector * WIDTH, distance)
                    source += WIDTH
            count = (up + down + 1) * across
            store(distances, count, filled(load(ring, 0), np.inf))
            itself = up * across + x - left
            distances[itself] = -1

            close = _nearest(distances, count, widest_limit, group, slots, keys, shortlist, ranks, ordered)
            size = group
            while size > close:
                size //= 2
            sizes[guide, row, column, 1] = usual = size
            while ordered[usual - 1] >> SLOT_BITS > usual_limit:
                usual //= 2
            sizes[guide, row, column, 0] = usual
            reciprocal = (1 << 24) // across + 1
            for member in range(size):
                slot = (ordered[member] & (_SLOTS - 1)) - 1
                below = slot * reciprocal >> 24
                position = (rows[row] - up + below) << ROW_SHIFT | (left + slot - below * across)
                members[guide, row, column, member] = position
            row += 1


@inlined
def _row_distances(
    guides: np.ndarray,
    reference: int,
    candidate: int,
    lines: int,
    vectors: int,
    ring: np.ndarray,
    target: int,
) -> None:
    """Squared distances from 8 pixels in a row to each run of 8 in the window."""
    run, width = load(guides, reference), guides.shape[2]
    for _ in range(lines):
        for vector in range(vectors):
            distance = filled(run, 0)
            for offset in range(BLOCK):
                difference = load(guides, candidate + vector * WIDTH + offset) - lane(run, offset)
                distance = distance + difference * difference
            store(ring, target, distance)
            target += WIDTH
        candidate += width


@inlined
def _nearest(
    distances: np.ndarray,
    count: int,
    limit: int,
    group: int,
    slots: np.ndarray,
    keys: np.ndarray,
    shortlist: np.ndarray,
    ranks: np.ndarray,
    ordered: np.ndarray,
) -> int:
    """Put the smallest keys within the limit first in `ordered`, and return how many it holds."""
    # Each lane's four smallest keys give a bound that lets few more than `group` through to the sort.
    slot = load(slots, 0)
    first = second = third = fourth = filled(slot, _FAR)
    for at in range(0, count, WIDTH):
        key = to_integers(minimum(load(distances, at), limit + 1)) * _SLOTS + slot
        store(keys, at, key)
        slot = slot + WIDTH
        first, key = minimum(first, key), maximum(first, key)
        second, key = minimum(second, key), maximum(second, key)
        third, key = minimum(third, key), maximum(third, key)
        fourth = minimum(fourth, key)
    store(shortlist, 0, first)
    store(shortlist, WIDTH, second)
    store(shortlist, 2 * WIDTH, third)
    store(shortlist, 3 * WIDTH, fourth)
    bound = (limit + 1) * _SLOTS
    if count >= 2 * group:
        _sort(shortlist, 2 * group, ranks, ordered)
        bound = min(bound, ordered[group - 1] + 1)

    length = 0
    for at in range(0, count, ROW):
        length = append_below(shortlist, length, load_row(keys, at), bound)
    _sort(shortlist, length, ranks, ordered)
    return length


@inlined
def _sort(keys: np.ndarray, length: int, ranks: np.ndarray, ordered: np.ndarray) -> None:
    """Sort a few distinct keys without branching, by counting those below each."""
    for at in range(0, length, WIDTH):
        vector = load(keys, at)
        rank = filled(vector, 0)
        for other in range(length):
            rank = rank + exceeds(vector, keys[other])
        store(ranks, at, rank)
    for at in range(length):
        ordered[np.uint32(ranks[at])] = keys[at]
