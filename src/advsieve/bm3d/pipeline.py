"""BM3D's two stages, for one λ per channel or for a whole grid of them with the work shared."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.bm3d.backends import Backend
from advsieve.bm3d.profile import BLOCK, GUIDE_LEVELS, Jobs, Profile
from advsieve.ops.colour import to_opponent


def channel_changes(images: Tensor, lam: Tensor, profile: Profile, backend: Backend) -> Tensor:
    """How BM3D changes the luminance and chroma of N×C×H×W images, for N×C×G thresholds.

    The first matching does not depend on λ, and the second only on the luminance's. So the G**C
    combinations come down to the P planes of `_wiener_passes`; the result is N×P×H×W.
    """
    count, channels, height, width = images.shape
    levels = lam.shape[2]
    planes = to_opponent(images)
    if min(height, width) < BLOCK:
        planes = F.pad(planes, [0, max(0, BLOCK - width), 0, max(0, BLOCK - height)], mode="replicate")
    noisy, lam = planes.flatten(0, 1), lam.flatten()

    def guides(luminance: Tensor) -> Tensor:
        return (luminance.detach() * (GUIDE_LEVELS / channels**0.5)).round_().float()

    pilot = torch.arange(len(lam), device=lam.device)
    jobs = Jobs(pilot // levels, pilot, pilot // (levels * channels), lam)
    matches = backend.match(guides(planes[:, 0]), profile.hard)
    basic = backend.filter_groups(noisy, None, matches, jobs, profile.hard)

    luminance_level, own = (lam.new_tensor(x, dtype=torch.long) for x in _wiener_passes(channels, levels))
    image = torch.arange(count, device=lam.device)[:, None]
    pilot = (image * channels * levels + own).flatten()
    jobs = Jobs(pilot // levels, pilot, (image * levels + luminance_level).flatten(), lam[pilot])
    luminance = basic.unflatten(0, (count, channels, levels))[:, 0].flatten(0, 1)
    matches = backend.match(guides(luminance), profile.wiener)
    final = backend.filter_groups(noisy, basic, matches, jobs, profile.wiener)

    changes = final.sub_(noisy.index_select(0, jobs.noisy)).index_fill_(
        0, torch.nonzero(jobs.lam == 0)[:, 0], 0
    )
    return changes.unflatten(0, (count, -1))[..., :height, :width]


def _wiener_passes(channels: int, levels: int) -> tuple[list[int], list[int]]:
    """For each pass, the luminance level that it is matched on, and its own `channel * levels + level`."""
    passes = [(level, own) for level in range(levels) for own in (level, *range(levels, channels * levels))]
    return [level for level, _ in passes], [own for _, own in passes]


def candidate_planes(choices: Tensor, levels: int) -> Tensor:
    """Which planes of `channel_changes` make up each of M×C choices of level."""
    channels = choices.shape[1]
    first = choices[:, :1] * (1 + (channels - 1) * levels)
    chroma_starts = 1 + levels * torch.arange(channels - 1, device=choices.device)
    return torch.cat([first, first + chroma_starts + choices[:, 1:]], dim=1)
