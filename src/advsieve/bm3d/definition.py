"""BM3D's steps in batched PyTorch: the definition that every kernel is tested against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.bm3d.profile import (
    BLOCK,
    COLUMN_MASK,
    LAMBDA_PER_SIGMA,
    MIN_VARIANCE,
    ROW_SHIFT,
    SLOT_BITS,
    Jobs,
    Matches,
    Stage,
)
from advsieve.bm3d.transforms import KAISER, block_transform, haar
from advsieve.ops.colour import from_opponent
from advsieve.ops.ssim import ssim

# Filtering holds about 6 kB for each pixel in flight.
_PIXELS_AT_ONCE = 2**16


def match(guides: Tensor, stage: Stage) -> Matches:
    """Group each reference block of G×H×W guides with the nearest blocks in its window."""
    radius, side = stage.radius, 2 * stage.radius + 1
    height, width = guides.shape[1:]
    rows, columns = (torch.as_tensor(stage.references(n), device=guides.device) for n in (height, width))
    block = torch.arange(BLOCK, device=guides.device)
    # Blocks that leave the image are infinitely far away.
    padded = F.pad(guides, [radius] * 4, value=torch.inf)

    distances = []
    for down in range(side):
        shifted = padded[:, down : down + height].unfold(2, side, 1)
        squares = (shifted - guides[..., None]) ** 2
        sums = squares[:, rows[:, None] + block].sum(2)[:, :, columns[:, None] + block].sum(3)
        distances.append(sums.clamp(max=stage.distance_limits[1] + 1).int())
    slots = torch.arange(1, side**2 + 1, device=guides.device, dtype=torch.int32)
    keys = torch.cat(distances, dim=3) << SLOT_BITS | slots
    keys[..., side**2 // 2] = 0

    keys, nearest = keys.topk(stage.group, largest=False)
    close = torch.stack([(keys >> SLOT_BITS <= limit).sum(3) for limit in stage.distance_limits], dim=3)
    sizes = 2 ** (close + 0.5).log2().int()
    member_rows = rows[:, None, None] + nearest // side - radius
    member_columns = columns[:, None] + nearest % side - radius
    return Matches((member_rows << ROW_SHIFT | member_columns).int(), sizes)


def filter_groups(noisy: Tensor, pilot: Tensor | None, matches: Matches, jobs: Jobs, stage: Stage) -> Tensor:
    """Run each job and return J×H×W planes: a Wiener filter given a pilot, else a hard threshold."""
    results = []
    for chunk in torch.arange(len(jobs.lam)).split(max(1, _PIXELS_AT_ONCE // noisy[0].numel())):
        own_pilot = None if pilot is None else pilot[jobs.pilot[chunk]]
        members = matches.members[jobs.matches[chunk]]
        sizes = matches.sizes[jobs.matches[chunk], :, :, jobs.limit[chunk]]
        results.append(_filter(noisy[jobs.noisy[chunk]], own_pilot, members, sizes, jobs.lam[chunk], stage))
    return torch.cat(results)


def _filter(
    noisy: Tensor, pilot: Tensor | None, all_members: Tensor, sizes: Tensor, lam: Tensor, stage: Stage
) -> Tensor:
    count, height, width = noisy.shape
    analysis, synthesis = (noisy.new_tensor(matrix) for matrix in block_transform(stage.transform))
    spectra = _block_spectra(noisy, analysis)
    pilot_spectra = None if pilot is None else _block_spectra(pilot, analysis)

    # The block transform is linear, so estimates are summed per position and inverted once.
    estimates, weights = torch.zeros_like(spectra), spectra.new_zeros(len(spectra))
    for size in stage.group_sizes:
        groups = torch.nonzero(sizes == size, as_tuple=True)
        plane, members = groups[0][:, None], all_members[groups][:, :size]
        row = plane * (height - BLOCK + 1) + (members >> ROW_SHIFT)
        positions = row * (width - BLOCK + 1) + (members & COLUMN_MASK)

        across = noisy.new_tensor(haar(size))
        coefficients, threshold = across @ spectra[positions], lam[plane, None]
        if pilot_spectra is None:
            gain = (coefficients.abs() > threshold).to(noisy.dtype)
        else:
            energy = (across @ pilot_spectra[positions]) ** 2
            gain = energy / (energy + ((threshold / LAMBDA_PER_SIGMA) ** 2).clamp(min=MIN_VARIANCE))
        # A group counts for less the more noise it lets through.
        weight = 1 / gain.square().sum((1, 2)).clamp(min=1)
        filtered = across.T @ (gain * coefficients) * weight[:, None, None]
        estimates.index_add_(0, positions.flatten(), filtered.flatten(0, 1))
        weights.index_add_(0, positions.flatten(), weight.repeat_interleave(size))

    def overlap(blocks: Tensor) -> Tensor:
        return F.fold(blocks.view(count, -1, BLOCK**2).mT, (height, width), BLOCK)[:, 0]

    kaiser = noisy.new_tensor(KAISER)
    total = overlap(estimates @ torch.kron(synthesis, synthesis).T)
    return total / overlap(weights[:, None] * torch.kron(kaiser, kaiser))


def _block_spectra(planes: Tensor, analysis: Tensor) -> Tensor:
    """The 2-D transform of the block at every position of every plane, one per row."""
    blocks = planes.unfold(1, BLOCK, 1).unfold(2, BLOCK, 1).reshape(-1, BLOCK**2)
    return blocks @ torch.kron(analysis, analysis).T


def candidate_images(attacked: Tensor, changes: Tensor) -> Tensor:
    """What purifying gives when it changes the luminance and chroma of N×C×H×W images by this much."""
    return (attacked + from_opponent(changes)).clamp(0, 1)


def score_candidates(clean: Tensor, attacked: Tensor, changes: Tensor, recipes: Tensor) -> Tensor:
    """N×M SSIMs to the clean images. Candidate m takes channel c's change from plane `recipes[m, c]`."""
    return torch.stack(
        [
            ssim(original, candidate_images(image, planes[recipes]))
            for original, image, planes in zip(clean, attacked, changes, strict=True)
        ]
    )
