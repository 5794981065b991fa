"""Input stages of the defences that the NSS paper compares itself with. Both have BPDA gradients."""

import torch
from torch import Tensor, nn

from advsieve.ops.bpda import with_identity_gradient


class Thermometer(nn.Module):
    """Thermometer encoding (Buckman et al. 2018): a channel for each level, 1 where the pixel reaches it."""

    def __init__(self, levels: int = 16) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, images: Tensor) -> Tensor:
        levels = torch.arange(self.levels, device=images.device)[:, None, None]
        above = (images[:, :, None] * self.levels - levels).flatten(1, 2)
        # The ramp between two levels stands in for the step (Athalye et al. 2018).
        return with_identity_gradient((above >= 0.5).to(images), above.clamp(0, 1))


class MatrixEstimation(nn.Module):
    """ME-Net's input (Yang et al. 2019): keep a random share of the pixels, and fill in the rest from a
    low-rank fit to the channels side by side.
    """

    def __init__(self, kept: float = 0.7, rank: float = 0.3, rounds: int = 2) -> None:
        super().__init__()
        self.kept, self.rank, self.rounds = kept, rank, rounds

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            matrix = images.float().transpose(1, 2).flatten(2)
            seen = torch.rand_like(matrix) < self.kept
            estimate = (matrix * seen).sum(2, keepdim=True) / seen.sum(2, keepdim=True).clamp(min=1)
            for _ in range(self.rounds):
                filled = torch.where(seen, matrix, estimate)
                basis = torch.linalg.eigh((filled @ filled.mT).double())[1].float()
                basis = basis[..., -max(1, round(self.rank * matrix.shape[1])) :]
                estimate = basis @ (basis.mT @ filled)
            rebuilt = estimate.unflatten(2, (images.shape[1], -1)).transpose(1, 2).clamp(0, 1)
        return with_identity_gradient(rebuilt, images)
