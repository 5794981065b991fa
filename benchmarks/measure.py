"""Inputs, clocks and scores that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from skimage import data
from torch import Tensor

from advsieve.data import mnist, photos
from advsieve.pictures.preprocessing import Preprocessing

Row = dict[str, Any]


def photo_crops(count: int, side: int) -> Tensor:
    """Crops of the embedded colour photos. No BM3D setting was chosen on them."""
    squashed = Preprocessing.squashing((3, 224, 224))
    crops = photos.read_photos(photos.SCENES[:-1], count, squashed).load().images / 255
    return crops if side == 224 else F.interpolate(crops, side, mode="bilinear", antialias=True)


def picture_sets() -> dict[str, Tensor]:
    # The embedded digits are sorted by class, and the first few must be a mixed sample too.
    digits = [index % 10 * 500 + index // 10 * 5 for index in range(1000)]
    grey = np.stack([data.camera(), data.brick(), data.grass(), data.moon()])[:, None]
    colour = np.stack([data.astronaut(), data.immunohistochemistry()]).transpose(0, 3, 1, 2).copy()
    return {
        "28×28 grey": mnist.read_embedded().select(digits).load().images / 255,
        "32×32 colour": photo_crops(512, 32),
        "64×64 colour": photo_crops(128, 64),
        "224×224 colour": photo_crops(8, 224),
        "512×512 grey": torch.from_numpy(grey) / 255,
        "512×512 colour": torch.from_numpy(colour) / 255,
    }


def with_noise(clean: Tensor, sigma: float) -> Tensor:
    return clean + torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(clean) * sigma


def psnr(images: Tensor, clean: Tensor) -> float:
    return float(-10 * (images.clamp(0, 1) - clean).square().mean((1, 2, 3)).log10().mean())


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = clock()
    result = work()
    return clock() - start, result


def race(
    runners: Mapping[str, Callable[[], tuple[float, Any]]], rounds: int = 5
) -> dict[str, tuple[float, Any]]:
    """Each runner's median seconds and result. They take turns, so that the machine's moods hit all alike."""
    results = {name: run()[1] for name, run in runners.items()}
    turns = [{name: run()[0] for name, run in runners.items()} for _ in range(rounds)]
    return {name: (statistics.median(turn[name] for turn in turns), results[name]) for name in runners}
