"""BM3D against its peers, with PSNR beside every time."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from advsieve import denoise
from advsieve.bm3d.profile import PROFILES, Profile, Stage
from benchmarks import peers
from benchmarks.measure import Row, photo_crops, picture_sets, psnr, race, timed, with_noise

SIGMA = 25 / 255


def ours(noisy: Tensor, profile: str, backend: str = "auto") -> tuple[float, Tensor]:
    return timed(partial(denoise, noisy, sigma=SIGMA, profile=profile, backend=backend))


def _rows(name: str, clean: Tensor, results: dict[str, tuple[float, Tensor]]) -> Iterator[Row]:
    for who, (seconds, images) in results.items():
        yield {
            "images": name,
            "n": len(clean),
            "who": who,
            "ms an image": 1e3 * seconds / len(clean),
            "PSNR": psnr(images, clean),
        }


def against_package() -> Iterator[Row]:
    """The package takes one image at a time, so it is timed on the few whose PSNR is compared."""
    for name, whole in picture_sets().items():
        clean = whole[: {28: 16, 32: 7, 64: 7, 224: 2, 512: 1}[whole.shape[2]]]
        batch = with_noise(whole, SIGMA)
        own = race({"standard": partial(ours, batch, "standard")})["standard"][0] / len(whole)
        for level in (15, 25, 50):
            noisy = with_noise(clean, level / 255)
            seconds, theirs = peers.package(noisy, level / 255)
            mine, reference = psnr(denoise(noisy, sigma=level / 255), clean), psnr(theirs, clean)
            row = {
                "images": name,
                "n": len(clean),
                "σ": level,
                "our PSNR": mine,
                "its PSNR": reference,
                "dB": mine - reference,
            }
            if level == 25:
                row |= {
                    "our ms": 1e3 * own,
                    "its ms": 1e3 * seconds / len(clean),
                    "times faster": seconds / len(clean) / own,
                }
            yield row


def against_vapoursynth() -> Iterator[Row]:
    """It runs one thread for each frame, so it is always given several."""
    for name, clean in picture_sets().items():
        noisy = with_noise(clean, SIGMA)
        runners = {
            "vapoursynth": partial(peers.vapoursynth, noisy, peers.best_vapoursynth_sigma(noisy, clean))
        }
        rows = list(
            _rows(
                name, clean, race(runners | {profile: partial(ours, noisy, profile) for profile in PROFILES})
            )
        )
        yield from (row | {"times faster": rows[0]["ms an image"] / row["ms an image"]} for row in rows)


def trade_off(picture: Path) -> Iterator[Row]:
    """Time against PSNR over both tools' steps and search ranges."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (count, side) in zip(figure.subplots(1, 2), [(256, 32), (4, 224)], strict=True):
        clean = photo_crops(count, side)
        noisy = with_noise(clean, SIGMA)
        sigma, name = peers.best_vapoursynth_sigma(noisy, clean), f"{side}×{side} colour"
        settings = [(step, radius) for step in (2, 3, 4, 6, 8) for radius in (7, 19)]
        profiles = {
            f"advsieve {step} {radius}": Profile(
                Stage("bior1.5", step, radius, 16, (3000, 8000)), Stage("dct", step, radius, 16, (3000, 3500))
            )
            for step, radius in settings
        }
        runners = {
            f"vapoursynth {step} {radius}": partial(peers.vapoursynth, noisy, sigma, step, radius)
            for step, radius in settings
        }
        with patch.dict(PROFILES, profiles):
            rows = list(
                _rows(name, clean, race(runners | {each: partial(ours, noisy, each) for each in PROFILES}, 3))
            )
        for who, marker in (("vapoursynth", "s"), ("advsieve", "o"), ("standard", "*"), ("fast", "*")):
            points = [(row["ms an image"], row["PSNR"]) for row in rows if row["who"].startswith(who)]
            axes.scatter(*zip(*points, strict=True), marker=marker, s=160 if marker == "*" else 24, label=who)
        axes.set(title=name, xlabel="ms an image", ylabel="PSNR (dB)", xlim=(0, None))
        axes.legend(frameon=False)
        yield from rows
    figure.savefig(picture, dpi=110)


def on_gpu() -> Iterator[Row]:
    for name, clean in {
        "32×32 colour": photo_crops(512, 32),
        "512×512 grey": picture_sets()["512×512 grey"][:1],
    }.items():
        noisy = with_noise(clean := clean.cuda(), SIGMA)
        runners = {
            f"{backend}, {profile}": partial(ours, noisy, profile, backend)
            for backend in ("triton", "torch")
            for profile in PROFILES
        }
        if importlib.util.find_spec("bm3d_triton"):
            import bm3d_triton

            runners["bm3d-triton"] = partial(
                timed, partial(bm3d_triton.denoise, noisy, sigma=SIGMA, two_step=True)
            )
        with torch.no_grad():
            yield from _rows(name, clean, race(runners))


def floor() -> Iterator[Row]:
    """The least time for a 32×32 colour image, from this machine's speeds at multiplying and copying."""
    profile, positions = PROFILES["standard"], 25
    starts = profile.hard.references(32)
    windows = (np.minimum(starts, 19) + np.minimum(positions - 1 - starts, 19) + 1).sum() ** 2
    # Matching adds 3 new rows of 8 for each candidate. A channel takes 5 separable block transforms,
    # and each coefficient of a full group 3 products in the hard stage and 5 in the Wiener stage.
    matching, transform = 2 * windows * 3 * 8, 32 * positions * 64 + positions**2 * 512
    groups = len(starts) ** 2 * 64 * (3 * profile.hard.group + 5 * profile.wiener.group)
    products = int(matching + 3 * (5 * transform + groups))

    # A wide convolution comes nearer to the processor's peak than a matrix product does.
    maps, filters = (
        torch.rand(n, 256, side, side).to(memory_format=torch.channels_last)
        for n, side in ((32, 34), (256, 3))
    )
    block, noisy = torch.rand(2**26), with_noise(photo_crops(512, 32), SIGMA)
    work = {"multiply": partial(torch.conv2d, maps, filters), "copy": partial(block.clone().copy_, block)}
    runners = {name: partial(timed, run) for name, run in work.items()}
    times = race(runners | {"ours": partial(ours, noisy, "standard")})
    arithmetic, own = (
        products / (32**3 * filters.numel()) * times["multiply"][0],
        times["ours"][0] / len(noisy),
    )
    yield {
        "multiply-adds": products,
        "arithmetic floor, µs": 1e6 * arithmetic,
        "memory floor, µs": 1e6 * noisy[0].numel() / len(block) * times["copy"][0],
        "ours, µs": 1e6 * own,
        "times the floor": own / arithmetic,
    }


def gradient() -> Iterator[Row]:
    def both_ways(noisy: Tensor, profile: str) -> None:
        leaf = noisy.clone().requires_grad_()
        denoise(leaf, sigma=SIGMA, profile=profile).square().sum().backward()

    for name, clean in picture_sets().items():
        noisy, row = with_noise(clean, SIGMA), {"images": name}
        for profile in PROFILES:
            both = partial(timed, partial(both_ways, noisy, profile))
            times = race({"alone": partial(ours, noisy, profile), "both": both}, 3)
            row[profile] = times["both"][0] / times["alone"][0]
        yield row


def largest() -> Iterator[Row]:
    """Time and memory for 50 megapixels of colour, in a process of its own."""
    done = subprocess.run([sys.executable, "-m", "benchmarks.largest"], capture_output=True, check=True)
    yield json.loads(done.stdout)
