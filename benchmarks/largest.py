"""Denoise 50 megapixels, and print the time and the memory used beyond the input and output."""

import json
from pathlib import Path

import torch

from advsieve import denoise
from benchmarks.measure import photo_crops, psnr, timed


def peak_gib() -> float:
    # From Linux's own record, since getrusage would include the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


photo = photo_crops(1, 224)
denoise(photo, 0.1)
before = peak_gib()
noisy = photo.repeat(1, 1, 28, 36)
for plane in noisy[0].split(224, dim=1):
    plane += torch.randn(plane.shape) * 25 / 255
seconds, result = timed(lambda: denoise(noisy, sigma=25 / 255))
beyond = peak_gib() - before - 2 * noisy.nbytes / 2**30
quality = psnr(result, photo.repeat(1, 1, 28, 36))
print(
    json.dumps({"megapixels": noisy[0, 0].numel() / 1e6, "s": seconds, "GiB beyond": beyond, "PSNR": quality})
)
