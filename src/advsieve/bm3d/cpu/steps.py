"""The Numba kernels behind the definition's signatures, spread over torch's number of threads."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from advsieve.bm3d.cpu.filtering import filter_tiles, filter_tiles_threaded
from advsieve.bm3d.cpu.lanes import WIDTH
from advsieve.bm3d.cpu.matching import match_columns, match_columns_threaded
from advsieve.bm3d.cpu.similarity import candidate_ssim, candidate_ssim_threaded
from advsieve.bm3d.cpu.spectra import BASES
from advsieve.bm3d.profile import BLOCK, Jobs, Matches, Stage
from advsieve.bm3d.transforms import KAISER
from advsieve.images import Pairs
from advsieve.ops.colour import opponent_matrix
from advsieve.ops.ssim import ssim_window
from advsieve.ops.threads import run_tasks

# In pixels. Tiles are narrow so that the rows in reach stay in cache. They depend on the image's size
# alone, so sums are formed in the same order whatever the number of threads.
_TILE_HEIGHT, _TILE_WIDTH = 288, 144


def match(guides: Tensor, stage: Stage) -> Matches:
    rows, columns = (stage.references(length) for length in guides.shape[1:])
    sizes = np.empty((len(guides), len(rows), len(columns), 2), np.int32)
    members = np.empty((*sizes.shape[:3], stage.group), np.int32)
    arguments = (_with_slack(guides), rows, columns, stage.radius, *stage.distance_limits, members, sizes)
    run_tasks(match_columns, match_columns_threaded, len(guides) * len(columns), *arguments)
    return Matches(torch.from_numpy(members), torch.from_numpy(sizes))


def filter_groups(noisy: Tensor, pilot: Tensor | None, matches: Matches, jobs: Jobs, stage: Stage) -> Tensor:
    return _Filter.apply(noisy, pilot, jobs.lam, matches, jobs, stage)


class _Filter(torch.autograd.Function):
    """Its gradient takes one more sweep, so it keeps only planes and matches."""

    @staticmethod
    def forward(
        saved: Any,
        noisy: Tensor,
        pilot: Tensor | None,
        lam: Tensor,
        matches: Matches,
        jobs: Jobs,
        stage: Stage,
    ) -> Tensor:
        inputs, (own, dual) = _inputs(noisy, pilot, jobs), BASES[stage.transform]
        estimates, weights = _sweep(inputs, [*[own] * len(inputs), dual], matches, jobs, stage).unbind(1)
        saved.save_for_backward(noisy, pilot, estimates, weights)
        saved.plan = matches, jobs._replace(lam=lam.detach()), stage
        return (estimates / weights).to(noisy.dtype)

    @staticmethod
    @once_differentiable
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from scipy.ndimage import correlate1d  # slow to import

        (noisy, pilot, estimates, weights), (matches, jobs, stage) = saved.saved_tensors, saved.plan
        inputs, (own, dual) = _inputs(noisy, pilot, jobs), BASES[stage.transform]
        by_estimate = gradient / weights
        by_weight = _array(-by_estimate * estimates / weights)
        for axis in (1, 2):
            by_weight = correlate1d(by_weight, KAISER, axis, origin=-BLOCK // 2)
        bases = [*[own] * len(inputs), dual, *[own] * len(inputs)]
        found = _sweep(
            [*inputs, (by_estimate, torch.arange(len(gradient)))], bases, matches, jobs, stage, by_weight
        )
        by_plane = [
            torch.zeros_like(planes).index_add_(0, rows, found[:, at])
            for at, (planes, rows) in enumerate(inputs)
        ]
        by_lam = torch.where(jobs.lam > 0, found[:, -1].sum((1, 2)) / jobs.lam, 0)
        return by_plane[0], None if pilot is None else by_plane[1], by_lam, None, None, None


def _inputs(noisy: Tensor, pilot: Tensor | None, jobs: Jobs) -> list[Pairs]:
    """Stacks of planes, each with every job's row of it."""
    return [(noisy, jobs.noisy)] + ([] if pilot is None else [(pilot, jobs.pilot)])


def _sweep(
    inputs: list[Pairs],
    bases: list[int],
    matches: Matches,
    jobs: Jobs,
    stage: Stage,
    by_weight: np.ndarray | None = None,
) -> Tensor:
    """J×(outputs + 1)×H×W: what `filter_tiles` writes, with the tiles added up."""
    count, (height, width), outputs = len(jobs.lam), inputs[0][0].shape[1:], len(bases) - len(inputs)
    tiles = _tiles(height, width, stage)
    tile_shape = ((tiles[:, 5] - tiles[:, 4]).max(), (tiles[:, 7] - tiles[:, 6]).max())
    sums = np.empty((count, len(tiles), outputs + 1, *tile_shape), np.float32)
    starts = accumulate((len(planes) for planes, _ in inputs), initial=0)
    rows = (own + start for (_, own), start in zip(inputs, starts, strict=False))
    run_tasks(
        filter_tiles,
        filter_tiles_threaded,
        count * len(tiles),
        _array(torch.cat([planes for planes, _ in inputs])),
        np.array(bases),
        len(inputs) - (by_weight is not None) == 2,
        np.stack([jobs.matches, jobs.limit, *rows], axis=1),
        _array(jobs.lam),
        matches.members.numpy(),
        matches.sizes.numpy(),
        stage.references(height),
        tiles,
        stage.radius,
        by_weight,
        sums,
    )
    whole = sums[:, 0]
    if len(tiles) > 1:
        whole = np.zeros((count, outputs + 1, height, width), np.float32)
        for tile, (top, bottom, left, right) in enumerate(tiles[:, 4:]):
            whole[..., top:bottom, left:right] += sums[:, tile, :, : bottom - top, : right - left]
    return torch.from_numpy(whole)


def score_candidates(clean: Tensor, attacked: Tensor, changes: Tensor, recipes: Tensor) -> Tensor:
    count, channels, height, width = clean.shape
    scores = np.empty((count, channels, len(recipes)), np.float32)
    run_tasks(
        candidate_ssim,
        candidate_ssim_threaded,
        count * channels,
        *(_with_slack(planes) for planes in (clean, attacked, changes)),
        recipes.numpy(),
        np.ascontiguousarray(opponent_matrix(channels).T, np.float32),
        _array(ssim_window(height, width)),
        scores,
    )
    return torch.from_numpy(scores.mean(1))


@lru_cache(maxsize=64)
def _tiles(height: int, width: int, stage: Stage) -> np.ndarray:
    def spans(length: int, longest: int) -> list[tuple[int, int, int, int]]:
        starts = stage.references(length)
        cuts = np.linspace(0, len(starts), -(-length // longest) + 1).astype(int)
        return [
            (
                first,
                end,
                max(0, starts[first] - stage.radius),
                min(length, starts[end - 1] + stage.radius + BLOCK),
            )
            for first, end in pairwise(cuts)
        ]

    downs, acrosses = spans(height, _TILE_HEIGHT), spans(width, _TILE_WIDTH)
    return np.array(
        [(*down[:2], *across[:2], *down[2:], *across[2:]) for down in downs for across in acrosses]
    )


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)


def _with_slack(tensor: Tensor) -> np.ndarray:
    """A copy whose memory runs on far enough for a vector load that starts at its last value."""
    flat = np.empty(tensor.numel() + WIDTH, np.float32)
    flat[-WIDTH:] = 0
    array = flat[:-WIDTH].reshape(tensor.shape)
    array[...] = tensor.detach().numpy()
    return array
