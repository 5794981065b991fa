"""A classifier behind Gaussian noise and a denoiser."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.profile import LAMBDA_PER_SIGMA
from advsieve.errors import InputError
from advsieve.nets.adapter import labels_in, logits_of
from advsieve.ops.devices import batch_size_for, evaluating

Denoiser = Literal["bm3d"] | Callable[[Tensor], Tensor] | None

# BM3D's σ for the luminance and each chroma, in multiples of the noise's. Noise-tuned copies rely on it.
_STRENGTHS = 0.92, 1.2, 1.2


class Smoothed(nn.Module):
    """The smoothed label of x is the likeliest of classifier(denoiser(x + noise)). Noise is not clipped."""

    def __init__(self, classifier: nn.Module, sigma: float, denoiser: Denoiser = "bm3d") -> None:
        super().__init__()
        if not 0 < sigma <= 4:
            raise InputError(f"sigma is the noise's level on the [0, 1] scale, such as 0.25, not {sigma:g}.")
        if not (denoiser is None or callable(denoiser) or denoiser == "bm3d"):
            raise InputError(f"There is no denoiser {denoiser!r}. Give 'bm3d', None or a module.")
        self.classifier, self.sigma, self.denoiser = classifier, sigma, denoiser

    def forward(self, images: Tensor, draws: int = 1) -> Tensor:
        """The logarithms of each class's mean probability over fresh draws, with gradients."""
        return self.sampled(images, draws).log_softmax(2).logsumexp(0) - math.log(draws)

    def sampled(self, images: Tensor, draws: int) -> Tensor:
        """draws×N×K logits, under noise from torch's generator."""
        repeated = images.repeat(draws, 1, 1, 1)
        return self._logits(repeated, torch.randn_like(repeated)).unflatten(0, (draws, -1))

    @torch.no_grad()
    def votes(self, images: Tensor, generators: Sequence[np.random.Generator], draws: int) -> np.ndarray:
        """N×draws labels, under noise from each image's own generator."""
        labels = []
        with evaluating(self):
            for rows in torch.arange(len(images)).repeat_interleave(draws).split(batch_size_for(images)):
                noise = [generators[at].standard_normal(images.shape[1:], np.float32) for at in rows.tolist()]
                logits = self._logits(images[rows], torch.from_numpy(np.stack(noise)).to(images))
                labels.append(labels_in(logits))
        return torch.cat(labels).view(len(images), draws).cpu().numpy()

    def _logits(self, images: Tensor, noise: Tensor) -> Tensor:
        images = images + self.sigma * noise
        if callable(self.denoiser):
            images = self.denoiser(images)
        elif self.denoiser:
            lam = [LAMBDA_PER_SIGMA * self.sigma * each for each in _STRENGTHS[: images.shape[1]]]
            images = denoise(images, lam, profile="fast").clamp(0, 1)
        return logits_of(self.classifier, images)
