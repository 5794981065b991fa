"""Block transforms of a whole row of positions, sharing the work between overlapping blocks.

A spectrum is 8 rows of 8 values. `lines` is a ring of 8 pixel rows that are transformed along the row only,
8 values for each position. A `basis` analyses with its matrix, and synthesises with the transpose.
"""

import numpy as np

from advsieve.bm3d.cpu.lanes import (
    filled,
    kernel,
    lane,
    linear_maps,
    load,
    load_row,
    load_rows,
    shift_down,
    store,
    store_rows,
)
from advsieve.bm3d.profile import BLOCK
from advsieve.bm3d.transforms import KAISER, block_transform, butterflies

AREA = BLOCK * BLOCK
# Each transform's own basis, and the dual one that undoes it under the Kaiser window.
BASES = {"bior1.5": (0, 1), "dct": (2, 3)}

_MATRICES = [each for name in BASES for each in (block_transform(name)[0], block_transform(name)[1].T)]
_FACTORS = [
    [np.diag(window), *butterflies(matrix / window)]
    for matrix, window in zip(_MATRICES, [np.ones(BLOCK), KAISER] * len(BASES), strict=True)
]
_analysed = linear_maps(_FACTORS)
_synthesised = linear_maps([[each.T for each in reversed(factors)] for factors in _FACTORS])
_COLUMNS, _ROWS = (np.ravel(each).astype(np.float32) for each in (np.swapaxes(_MATRICES, 1, 2), _MATRICES))


@kernel
def analyse(
    pixels: np.ndarray, y: int, basis: int, lines: np.ndarray, spectra: np.ndarray, target: int
) -> None:
    """Take in pixel row y, and write the spectra of any blocks that end on it."""
    across = len(pixels) - BLOCK + 1
    columns, stride = load_rows(_COLUMNS, basis * AREA, BLOCK, 0), across * BLOCK
    for x in range(across):
        line = columns[0] * pixels[x]
        for offset in range(1, BLOCK):
            line = line + columns[offset] * pixels[np.uintp(x + offset)]
        store(lines, y % BLOCK * stride + x * BLOCK, line)
    for x in range(across if y >= BLOCK - 1 else 0):
        spectrum = _analysed(basis, load_rows(lines, x * BLOCK, stride, y + 1))
        store_rows(spectra, target + x * AREA, BLOCK, 0, spectrum, False)


@kernel
def synthesise(
    estimates: np.ndarray, source: int, y: int, basis: int, lines: np.ndarray, pixels: np.ndarray
) -> None:
    """Take in the blocks that start on row y, unless `source` is negative, and write that row's pixels.

    What is read is cleared.
    """
    across = len(pixels) - BLOCK + 1
    rows, stride = load_rows(_ROWS, basis * AREA, BLOCK, 0), across * BLOCK
    for x in range(across if source >= 0 else 0):
        at = source + x * AREA
        block = _synthesised(basis, load_rows(estimates, at, BLOCK, 0))
        store_rows(lines, x * BLOCK, stride, y, block, True)
        for part in range(4):
            store(estimates, at + part * 2 * BLOCK, filled(load(estimates, at), 0))
    # The overlapping runs are summed in a register: through memory each would wait for the last.
    pending = zero = filled(load_row(lines, 0), 0)
    for x in range(across):
        at = y % BLOCK * stride + x * BLOCK
        run = rows[0] * lines[np.uintp(at)]
        for index in range(1, BLOCK):
            run = run + rows[index] * lines[np.uintp(at + index)]
        store(lines, at, zero)
        pending = shift_down(pending, zero) + run
        pixels[x] = lane(pending, 0)
    for offset in range(1, BLOCK):
        pixels[across - 1 + offset] = lane(pending, offset)
