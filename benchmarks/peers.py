"""Other BM3D implementations, each as a call that returns its seconds and its images."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advsieve.ops.colour import from_opponent, to_opponent
from benchmarks.measure import psnr, timed

PEER_PYTHON = Path(".venv-peers/bin/python")


def package(noisy: Tensor, sigma: float) -> tuple[float, Tensor]:
    """The authors' `bm3d` package with its own defaults."""
    import bm3d

    def one(pixels: np.ndarray) -> np.ndarray:
        return (
            bm3d.bm3d_rgb(pixels, sigma)
            if pixels.shape[2] == 3
            else bm3d.bm3d(pixels[..., 0], sigma)[..., None]
        )

    seconds, results = timed(lambda: [one(pixels) for pixels in noisy.permute(0, 2, 3, 1).double().numpy()])
    return seconds, torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2).float()


class VapourSynth:
    """Two stages of vapoursynth-bm3dcpu, on the same opponent colours and number of threads as ours."""

    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory()
        command = [PEER_PYTHON, Path(__file__).with_name("vapoursynth_peer.py")]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, noisy: Tensor, sigma: float, step: int = 3, radius: int = 19) -> tuple[float, Tensor]:
        source, target = (f"{self.folder.name}/{name}.npy" for name in ("source", "target"))
        np.save(source, to_opponent(noisy).numpy())
        job = {"source": source, "target": target, "sigma": sigma, "step": step, "radius": radius}
        print(json.dumps(job | {"threads": torch.get_num_threads()}), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline()), from_opponent(torch.from_numpy(np.load(target)))

    def best_sigma(self, noisy: Tensor, clean: Tensor) -> int:
        """Its σ is on a scale of its own, so it gets whichever is best on these very images."""
        return max((28, 32, 36, 40), key=lambda sigma: psnr(self(noisy, sigma)[1], clean))
