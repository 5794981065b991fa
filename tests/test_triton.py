"""On a GPU these run the real kernels. Elsewhere they run under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from advsieve import denoise
from advsieve.bm3d import definition
from advsieve.bm3d.profile import PROFILES, Jobs, Matches

steps = pytest.importorskip("advsieve.bm3d.gpu.steps", reason="needs Triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STAGES = [stage for profile in PROFILES.values() for stage in (profile.hard, profile.wiener)]


def moved(*tensors):
    return [None if tensor is None else tensor.to(DEVICE) for tensor in tensors]


@pytest.mark.parametrize("stage", STAGES)
def test_kernels_equal_the_definition(photo, stage):
    height, width = (70, 101) if DEVICE == "cuda" else (10, 30)
    planes = photo[0, :2, 100 : 100 + height, 150 : 150 + width] + torch.randn(2, height, width) * 0.1
    planes[1, :, :14] = 0  # full of tied distances
    wanted, found = (
        definition.match((planes * 255).round(), stage),
        steps.match((planes * 255).round().to(DEVICE), stage),
    )
    used = torch.arange(stage.group) < wanted.sizes[..., 1:]
    assert torch.equal(found.sizes.cpu(), wanted.sizes)
    assert torch.equal(found.members.cpu()[used], wanted.members[used])

    jobs = Jobs(
        torch.tensor([0, 1]), torch.tensor([1, 0]), torch.tensor([1, 0]), torch.tensor([0.2707, 0.8011])
    )
    for pilot in (None, planes.flip(2)):
        result = steps.filter_groups(
            *moved(planes, pilot), Matches(*moved(*wanted)), Jobs(*moved(*jobs)), stage
        )
        assert (
            result.cpu() - definition.filter_groups(planes, pilot, wanted, jobs, stage)
        ).abs().mean() < 2e-6


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 35, 58), (3, 7, 9)])
def test_candidate_scores_equal_the_definition(photo, shape):
    clean = photo[:, : shape[0], 99 : 99 + shape[1], 180 : 180 + shape[2]]
    clean = torch.cat([clean, clean.flip(3)])
    inputs = (
        clean,
        (clean + torch.randn_like(clean) * 0.05).clamp(0, 1),
        torch.randn(2, 5, *shape[1:]) * 0.1,
        torch.randint(5, (3, shape[0])),
    )
    assert torch.allclose(
        steps.score_candidates(*moved(*inputs)).cpu(), definition.score_candidates(*inputs), atol=1e-4
    )


def test_denoise_through_the_kernels(crops):
    images = crops[5:6, :, :11, :12] + torch.randn(1, 3, 11, 12) * 0.1
    result = denoise(images.to(DEVICE), [0.27, 0.5, 0], backend="triton")
    assert torch.allclose(result.cpu(), denoise(images, [0.27, 0.5, 0], backend="torch"), atol=1e-4)


def test_kernels_compile_for_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sizes = [int(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(sizes) == 7 and min(sizes) > 1000
