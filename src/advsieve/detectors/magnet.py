"""MagNet's detectors (Meng and Chen 2017)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.detectors.base import ClassifierDetector
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.nets.fitted import check_fitted, resize_buffers
from advsieve.ops.devices import device_of, in_batches

_WIDTH, _BATCH, _CROP = 16, 16, 28


class MagNet(ClassifierDetector):
    """The score is the largest of a denoising autoencoder's L1 and L2 errors, and the Jensen–Shannon
    divergences at `temperatures` between the predictions for an image and its reconstruction. Each is
    scaled to put clean images' median at 0 and their 98th percentile at 1. It learns from clean images alone.
    """

    learns = True
    passes = 2
    quantiles: Tensor

    def __init__(
        self, classifier: nn.Module, steps: int = 1000, temperatures: Sequence[float] = (10, 40)
    ) -> None:
        super().__init__(classifier)
        if steps < 1 or min(temperatures, default=1) <= 0:
            raise InputError("MagNet needs at least 1 training step, and temperatures above 0.")
        self.steps, self.config = steps, {"steps": steps, "temperatures": list(temperatures)}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.autoencoder = nn.Sequential(
                nn.Conv2d(3, _WIDTH, 3, padding=1),
                nn.SiLU(),
                nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
                nn.SiLU(),
                nn.Conv2d(_WIDTH, 3, 3, padding=1),
            )
        self.register_buffer("quantiles", torch.zeros(0))
        self.register_load_state_dict_pre_hook(resize_buffers)

    @property
    def learns_from_attacks(self) -> bool:
        return False

    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        self.to(device := device_of(self.classifier, clean.device))
        generator, noise = torch.Generator().manual_seed(0), 0.1 if clean.shape[1] == 1 else 0.025
        optimiser = torch.optim.Adam(self.autoencoder.parameters())
        for step in range(self.steps):
            optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / self.steps)
            top, left = (
                int(torch.randint(max(1, side - _CROP + 1), (), generator=generator))
                for side in clean.shape[2:]
            )
            rows = torch.randint(len(clean), (_BATCH,), generator=generator)
            batch = as_images(clean[rows, :, top : top + _CROP, left : left + _CROP]).to(device)
            noisy = (batch + noise * torch.randn(batch.shape, generator=generator).to(device)).clamp(0, 1)
            with torch.enable_grad():
                F.mse_loss(self._reconstructed(noisy), batch).backward()
            optimiser.step()
            optimiser.zero_grad()
        with torch.no_grad():
            measured = self.measure(clean).to(device)
        self.quantiles = measured.quantile(measured.new_tensor([0.5, 0.98]), dim=0)

    def measure(self, images: Tensor) -> Tensor:
        device = device_of(self, images.device)
        return in_batches(lambda batch: self._errors(batch.to(device)), as_images(images)).to(images.device)

    def score(self, images: Tensor) -> Tensor:
        check_fitted(self.quantiles)
        median, tail = self.quantiles.to(images.device)
        return ((self.measure(images) - median) / (tail - median).clamp(min=1e-6)).amax(1)

    def _reconstructed(self, images: Tensor) -> Tensor:
        colour = self.autoencoder(images.expand(-1, 3, -1, -1) * 2 - 1) / 2 + 0.5
        return colour if images.shape[1] == 3 else colour.mean(1, keepdim=True)

    def _errors(self, images: Tensor) -> Tensor:
        rebuilt = self._reconstructed(images).clamp(0, 1)
        columns = [(rebuilt - images).abs().mean((1, 2, 3)), (rebuilt - images).square().mean((1, 2, 3))]
        logits = torch.stack([self.logits(images), self.logits(rebuilt)]).double()
        for temperature in self.config["temperatures"]:
            each = (logits / temperature).softmax(2).clamp(min=1e-300)
            columns.append((each * (each / each.mean(0)).log()).sum(2).mean(0).float())
        return (torch.stack(columns, dim=1).clamp(min=0) + 1e-12).log()
