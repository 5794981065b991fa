"""Other BM3D implementations, each as a call that returns its seconds and its images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from advsieve.ops.colour import from_opponent, to_opponent
from benchmarks.measure import psnr, timed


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


def vapoursynth(noisy: Tensor, sigma: float, step: int = 3, radius: int = 19) -> tuple[float, Tensor]:
    """Two stages of vapoursynth-bm3dcpu, on the same opponent colours and number of threads as ours.

    Filling and reading the frames, and the colour transform, are left out of the time.
    """
    import vapoursynth as vs

    planes, core = to_opponent(noisy).numpy(), vs.core
    count, channels, height, width = planes.shape
    core.num_threads = torch.get_num_threads()

    def fill(n: int, f: Any) -> Any:
        frame = f.copy()
        for channel in range(channels):
            np.asarray(frame[channel])[:] = planes[n, channel]
        return frame

    blank = core.std.BlankClip(
        width=width, height=height, length=count, format=vs.YUV444PS if channels == 3 else vs.GRAYS
    )
    clip = core.std.ModifyFrame(blank, blank, fill)
    core.std.SetVideoCache(clip, mode=1, fixedsize=1, maxsize=count)
    for index in range(count):
        clip.get_frame(index)

    settings = {"sigma": sigma, "block_step": step, "bm_range": radius, "chroma": channels == 3}
    final = core.bm3dcpu.BM3D(clip, ref=core.bm3dcpu.BM3D(clip, **settings), **settings)
    seconds, frames = timed(lambda: [each.result() for each in [*map(final.get_frame_async, range(count))]])
    results = np.array([[np.asarray(frame[channel]) for channel in range(channels)] for frame in frames])
    return seconds, from_opponent(torch.from_numpy(results))


def best_vapoursynth_sigma(noisy: Tensor, clean: Tensor) -> int:
    """Its σ is on a scale of its own, so it gets whichever is best on these very images."""
    return max((28, 32, 36, 40), key=lambda sigma: psnr(vapoursynth(noisy, sigma)[1], clean))
