"""Block transforms of a whole row of positions, sharing the work between overlapping blocks.

A spectrum is 64 values, or four vectors of two frequency rows each. `lines` is a ring of 8 pixel
rows that are transformed along the row only, one vector per position.
"""

from functools import cache

import numpy as np

from advsieve.bm3d.cpu.lanes import (
    WIDTH,
    add_products,
    filled,
    inlined,
    kernel,
    lane,
    load,
    load_block,
    repeated,
    shift_down,
    store,
)
from advsieve.bm3d.profile import BLOCK
from advsieve.bm3d.transforms import block_transform

AREA = BLOCK * BLOCK
# Where each table starts in `transform_tables`.
_ALONG, _DOWN = 0, BLOCK * WIDTH
_UP = _DOWN + BLOCK * AREA
_BACK = _UP + BLOCK * AREA


@cache
def transform_tables(name: str) -> np.ndarray:
    """The block transform's matrices, laid out as the vectors that multiply each input."""
    analysis, synthesis = block_transform(name)
    along = np.tile(analysis.T, 2)
    down, up = np.repeat(analysis.T, BLOCK, axis=1), np.repeat(synthesis, BLOCK, axis=1)
    back = np.pad(synthesis.T, [(0, 0), (0, WIDTH - BLOCK)])
    return np.concatenate([table.ravel() for table in (along, down, up, back)]).astype(np.float32)


@kernel
def analyse_line(pixels: np.ndarray, y: int, tables: np.ndarray, lines: np.ndarray) -> None:
    """Transform each run of 8 pixels of row y into the ring."""
    across = len(pixels) - BLOCK + 1
    target = y % BLOCK * across * WIDTH
    for x in range(across):
        line = load(tables, _ALONG) * pixels[x]
        for offset in range(1, BLOCK):
            line = line + load(tables, _ALONG + offset * WIDTH) * pixels[np.uintp(x + offset)]
        store(lines, target + x * WIDTH, line)


@inlined
def _half(tables: np.ndarray, table: int, y: int, half: int, across: int) -> tuple[tuple, tuple]:
    """Four of a block's rows: where they are in the ring, and their table entries, which fit in registers."""
    y, at, size = y + 4 * half, table + 4 * half * AREA, across * WIDTH
    return (
        (y % BLOCK * size, (y + 1) % BLOCK * size, (y + 2) % BLOCK * size, (y + 3) % BLOCK * size),
        (
            load_block(tables, at),
            load_block(tables, at + AREA),
            load_block(tables, at + 2 * AREA),
            load_block(tables, at + 3 * AREA),
        ),
    )


@kernel
def analyse_blocks(
    lines: np.ndarray, y: int, across: int, tables: np.ndarray, spectra: np.ndarray, target: int
) -> None:
    """Finish the spectra of the blocks whose top row is y."""
    for half in range(2):
        starts, bases = _half(tables, _DOWN, y, half, across)
        for x in range(across):
            spectrum = load_block(spectra, target + x * AREA) if half else filled(bases[0], 0)
            for row in range(4):
                spectrum = spectrum + bases[row] * repeated(load(lines, starts[row] + x * WIDTH))
            store(spectra, target + x * AREA, spectrum)


@kernel
def synthesise_blocks(
    estimates: np.ndarray, source: int, y: int, across: int, tables: np.ndarray, lines: np.ndarray
) -> None:
    """Add the blocks whose top row is y to the ring, and clear their estimates."""
    for half in range(2):
        starts, bases = _half(tables, _UP, y, half, across)
        for x in range(across):
            estimate = load_block(estimates, source + x * AREA)
            for row in range(4):
                at = starts[row] + x * WIDTH
                store(lines, at, add_products(load(lines, at), bases[row], estimate))
            if half:
                store(estimates, source + x * AREA, filled(estimate, 0))


@kernel
def synthesise_line(lines: np.ndarray, y: int, across: int, tables: np.ndarray, pixels: np.ndarray) -> None:
    """Turn the ring's finished row y into pixels, and clear it."""
    source = y % BLOCK * across * WIDTH
    # The overlapping runs are summed in a register: through memory each would wait for the last.
    pending = zero = filled(load(tables, 0), 0)
    for x in range(across):
        at = source + x * WIDTH
        upper = lower = zero
        for index in range(BLOCK):
            basis = load(tables, _BACK + index * WIDTH)
            upper = upper + basis * lines[np.uintp(at + index)]
            lower = lower + basis * lines[np.uintp(at + BLOCK + index)]
        store(lines, at, zero)
        pending = shift_down(pending, zero) + (upper + lower)
        pixels[x] = lane(pending, 0)
    for offset in range(1, BLOCK):
        pixels[across - 1 + offset] = lane(pending, offset)
