"""The Triton kernels behind the definition's signatures."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from advsieve.bm3d.gpu import kernels
from advsieve.bm3d.profile import BLOCK, Jobs, Matches, Stage
from advsieve.bm3d.transforms import KAISER, block_transform, haar
from advsieve.ops.colour import opponent_matrix
from advsieve.ops.gaussian import local_mean
from advsieve.ops.ssim import ssim_window

# tl.dot needs matrices of at least this many rows.
_SMALLEST_PRODUCT = 16
_SSIM_TILE = 32


def match(guides: Tensor, stage: Stage) -> Matches:
    count, height, width = guides.shape
    rows, columns = len(stage.references(height)), len(stage.references(width))
    members = guides.new_empty(count, rows, columns, stage.group, dtype=torch.int32)
    sizes = guides.new_empty(count, rows, columns, 2, dtype=torch.int32)
    down, across = (min(2 * stage.radius + 1, length - BLOCK + 1) for length in (height, width))
    with torch.cuda.device_of(guides):
        kernels.match_blocks[(count * rows * columns,)](
            *(guides.contiguous(), members, sizes, height, width, rows, columns, *stage.distance_limits),
            *(stage.step, stage.radius, stage.group, max(32, triton.next_power_of_2(down * across))),
        )
    return Matches(members, sizes)


def filter_groups(noisy: Tensor, pilot: Tensor | None, matches: Matches, jobs: Jobs, stage: Stage) -> Tensor:
    height, width = noisy.shape[1:]
    references = matches.sizes.shape[1] * matches.sizes.shape[2]
    estimates, weights = noisy.new_zeros(2, len(jobs.lam), height, width)
    table = torch.stack([jobs.noisy, jobs.pilot, jobs.matches, jobs.limit], dim=1)
    planes = noisy.contiguous(), (noisy if pilot is None else pilot).contiguous()
    with torch.cuda.device_of(noisy):
        kernels.filter_blocks[(len(jobs.lam) * references,)](
            *(*planes, table, jobs.lam.contiguous(), *matches, *_transforms(stage, noisy.device)),
            *(estimates, weights, height, width, references),
            *(stage.group, max(stage.group, _SMALLEST_PRODUCT), pilot is not None),
        )
    return estimates / local_mean(F.pad(weights, [BLOCK - 1, 0] * 2), KAISER.tolist())


def score_candidates(clean: Tensor, attacked: Tensor, changes: Tensor, recipes: Tensor) -> Tensor:
    count, channels, height, width = clean.shape
    window = ssim_window(height, width)
    taps, kept = len(window), _SSIM_TILE - len(window) + 1
    band = torch.stack([F.pad(window, [0, kept - 1]).roll(start) for start in range(_SSIM_TILE)])
    down, across = height - taps + 1, width - taps + 1
    sums = clean.new_empty(count, len(recipes), triton.cdiv(down, kept) * triton.cdiv(across, kept))
    tensors = (
        clean,
        attacked,
        changes,
        recipes,
        clean.new_tensor(opponent_matrix(channels).T),
        band.to(clean),
        sums,
    )
    with torch.cuda.device_of(clean):
        kernels.candidate_ssim[(count * len(recipes), sums.shape[2])](
            *(tensor.contiguous() for tensor in tensors),
            *(
                height,
                width,
                changes.shape[1],
                len(recipes),
                triton.cdiv(across, kept),
                channels,
                taps,
                _SSIM_TILE,
            ),
        )
    return sums.sum(2) / (channels * down * across)


@cache
def _transforms(stage: Stage, device: torch.device) -> list[Tensor]:
    rows = max(stage.group, _SMALLEST_PRODUCT)
    haars = np.zeros((stage.group + 1, rows, rows))
    for size in stage.group_sizes:
        haars[size, :size, :size] = haar(size)
    matrices = [*(np.kron(side, side).T for side in block_transform(stage.transform)), haars]
    return [torch.tensor(matrix, dtype=torch.float32, device=device).contiguous() for matrix in matrices]
