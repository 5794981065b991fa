"""One program for each reference block, or for each λ candidate. All tensors are contiguous."""

import triton
import triton.language as tl

from advsieve.bm3d import profile
from advsieve.ops import ssim

_BLOCK = tl.constexpr(profile.BLOCK)
_AREA = tl.constexpr(profile.BLOCK**2)
_SLOT_BITS = tl.constexpr(profile.SLOT_BITS)
_SLOT_COUNT = tl.constexpr(1 << profile.SLOT_BITS)
_ROW_SHIFT = tl.constexpr(profile.ROW_SHIFT)
_COLUMN_MASK = tl.constexpr(profile.COLUMN_MASK)
_LAMBDA_PER_SIGMA = tl.constexpr(profile.LAMBDA_PER_SIGMA)
_MIN_VARIANCE = tl.constexpr(profile.MIN_VARIANCE)
_MEAN_STABILISER = tl.constexpr(ssim.MEAN_STABILISER)
_VARIANCE_STABILISER = tl.constexpr(ssim.VARIANCE_STABILISER)
_FAR = tl.constexpr(2**31 - 1)


@triton.jit
def _product(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    # Tensor cores at float32's accuracy: plain TF32 would move coefficients across the threshold.
    return tl.dot(first, second, input_precision="tf32x3")


@triton.jit
def match_blocks(
    guides: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    height: int,
    width: int,
    rows: int,
    columns: int,
    usual_limit: int,
    widest_limit: int,
    STEP: tl.constexpr,
    RADIUS: tl.constexpr,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """SLOTS is a power of two that holds the part of the window inside the image."""
    reference = tl.program_id(0)
    guide = guides + (reference // (rows * columns)).to(tl.int64) * height * width
    y = tl.minimum(reference // columns % rows * STEP, height - _BLOCK)
    x = tl.minimum(reference % columns * STEP, width - _BLOCK)
    top, left = tl.maximum(y - RADIUS, 0), tl.maximum(x - RADIUS, 0)
    down = tl.minimum(y + RADIUS, height - _BLOCK) - top + 1
    across = tl.minimum(x + RADIUS, width - _BLOCK) - left + 1

    slot = tl.arange(0, SLOTS)
    inside = slot < down * across
    corner = tl.where(inside, (top + slot // across) * width + left + slot % across, 0)
    distance = tl.zeros([SLOTS], tl.float32)
    for line in range(_BLOCK):
        for offset in tl.static_range(_BLOCK):
            pixel = guide + line * width + offset
            difference = tl.load(pixel + corner) - tl.load(pixel + y * width + x)
            distance += difference * difference
    distance = tl.where(corner == y * width + x, -1.0, distance)
    close = inside & (distance <= widest_limit)
    keys = tl.where(close, tl.where(close, distance, 0.0).to(tl.int32) * _SLOT_COUNT + slot, _FAR)

    member = tl.arange(0, GROUP)
    nearest = tl.zeros([GROUP], tl.int32)
    for rank in range(GROUP):
        smallest = tl.min(keys, 0)
        nearest = tl.where(member == rank, smallest, nearest)
        keys = tl.where(keys == smallest, _FAR, keys)
    chosen = nearest & (_SLOT_COUNT - 1)
    position = (top + chosen // across) << _ROW_SHIFT | (left + chosen % across)
    tl.store(members + reference.to(tl.int64) * GROUP + member, position)

    whole = tl.where((member & (member + 1)) == 0, member + 1, 0)
    tl.store(sizes + 2 * reference, tl.max(tl.where(nearest >> _SLOT_BITS <= usual_limit, whole, 0), 0))
    tl.store(sizes + 2 * reference + 1, tl.max(tl.where(nearest < _FAR, whole, 0), 0))


@triton.jit
def filter_blocks(
    noisy: tl.tensor,
    pilot: tl.tensor,
    jobs: tl.tensor,
    lam: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    analysis: tl.tensor,
    synthesis: tl.tensor,
    haars: tl.tensor,
    estimates: tl.tensor,
    weights: tl.tensor,
    height: int,
    width: int,
    references: int,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    WIENER: tl.constexpr,
) -> None:
    """Add one filtered group to `estimates`, and its weight to `weights` at each block's corner.

    `haars[size]` is the Haar matrix for that size of group, padded with zeros to ROWS×ROWS.
    """
    job, area = (tl.program_id(0) // references).to(tl.int64), height * width
    reference = tl.load(jobs + 4 * job + 2) * references + tl.program_id(0) % references
    size = tl.load(sizes + 2 * reference + tl.load(jobs + 4 * job + 3))
    member, pixel = tl.arange(0, ROWS), tl.arange(0, _AREA)
    used = member < size
    position = tl.load(members + reference * GROUP + member, used, 0)
    corner = (position >> _ROW_SHIFT) * width + (position & _COLUMN_MASK)
    places = corner[:, None] + (pixel // _BLOCK * width + pixel % _BLOCK)[None, :]
    square = pixel[:, None] * _AREA + pixel[None, :]

    haar = tl.load(haars + size * ROWS * ROWS + member[:, None] * ROWS + member[None, :])
    forward = tl.load(analysis + square)
    coefficients = _product(haar, _product(tl.load(noisy + tl.load(jobs + 4 * job) * area + places), forward))
    threshold = tl.load(lam + job)
    if WIENER:
        guess = _product(
            haar, _product(tl.load(pilot + tl.load(jobs + 4 * job + 1) * area + places), forward)
        )
        sigma = threshold / _LAMBDA_PER_SIGMA
        gain = guess * guess / (guess * guess + tl.maximum(sigma * sigma, _MIN_VARIANCE))
    else:
        gain = (tl.abs(coefficients) > threshold).to(tl.float32)
    weight = 1 / tl.maximum(tl.sum(gain * gain), 1.0)

    blocks = _product(_product(tl.trans(haar), gain * coefficients), tl.load(synthesis + square))
    tl.atomic_add(estimates + job * area + places, blocks * weight, used[:, None], sem="relaxed")
    tl.atomic_add(weights + job * area + corner, tl.zeros([ROWS], tl.float32) + weight, used, sem="relaxed")


@triton.jit
def _local_mean(band: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return _product(_product(band, tile), tl.trans(band))


@triton.jit
def candidate_ssim(
    clean: tl.tensor,
    attacked: tl.tensor,
    changes: tl.tensor,
    recipes: tl.tensor,
    to_colour: tl.tensor,
    band: tl.tensor,
    sums: tl.tensor,
    height: int,
    width: int,
    planes: int,
    candidates: int,
    tiles_across: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum the SSIM map of one candidate over one tile. Row i of `band` is the window that starts at i."""
    image, candidate = (tl.program_id(0) // candidates).to(tl.int64), tl.program_id(0) % candidates
    index, kept, area = tl.arange(0, TILE), TILE - TAPS + 1, height * width
    y, x = tl.program_id(1) // tiles_across * kept + index, tl.program_id(1) % tiles_across * kept + index
    places = tl.minimum(y, height - 1)[:, None] * width + tl.minimum(x, width - 1)[None, :]
    counted = ((index < kept) & (y + TAPS <= height))[:, None] & ((index < kept) & (x + TAPS <= width))[
        None, :
    ]
    windows = tl.load(band + index[:, None] * TILE + index[None, :])

    total = tl.zeros([TILE, TILE], tl.float32)
    for colour in range(CHANNELS):
        pixels = tl.load(attacked + (image * CHANNELS + colour) * area + places)
        for channel in tl.static_range(CHANNELS):
            plane = image * planes + tl.load(recipes + candidate * CHANNELS + channel)
            pixels += tl.load(changes + plane * area + places) * tl.load(
                to_colour + colour * CHANNELS + channel
            )
        # Centred, so that less precision is lost when the squared mean is taken from the mean square.
        first = tl.minimum(tl.maximum(pixels, 0.0), 1.0) - 0.5
        second = tl.load(clean + (image * CHANNELS + colour) * area + places) - 0.5
        one, other = _local_mean(windows, first), _local_mean(windows, second)
        covariance = _local_mean(windows, first * second) - one * other
        variances = _local_mean(windows, first * first + second * second) - one * one - other * other
        one, other = one + 0.5, other + 0.5
        brightness = (2 * one * other + _MEAN_STABILISER) / (one * one + other * other + _MEAN_STABILISER)
        structure = (2 * covariance + _VARIANCE_STABILISER) / (variances + _VARIANCE_STABILISER)
        total += tl.where(counted, brightness * structure, 0.0)
    tl.store(sums + tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.sum(total))
