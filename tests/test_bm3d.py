import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import pywt
import scipy.fft
import torch
from llvmlite.binding import get_host_cpu_features

from advsieve import InputError, denoise
from advsieve.bm3d import backends, definition
from advsieve.bm3d.cpu import steps
from advsieve.bm3d.profile import PROFILES, Jobs
from advsieve.bm3d.strength import estimate_sigma
from advsieve.bm3d.transforms import block_transform, haar
from advsieve.ops.colour import opponent_matrix, to_opponent

STAGES = [stage for profile in PROFILES.values() for stage in (profile.hard, profile.wiener)]


def noisy(images, sigma):
    return images + torch.randn(images.shape) * sigma


def psnr(images, clean):
    return float(-10 * (images.clamp(0, 1) - clean).square().mean((1, 2, 3)).log10().mean())


def test_transforms_match_the_libraries():
    with warnings.catch_warnings(action="ignore"):
        bior = np.stack(
            [np.concatenate(pywt.wavedec(e, "bior1.5", "periodization", 3)) for e in np.eye(8)], 1
        )
    assert np.allclose(block_transform("bior1.5")[0], bior / np.linalg.norm(bior, axis=1, keepdims=True))
    assert np.allclose(block_transform("dct")[0], scipy.fft.dct(np.eye(8), norm="ortho", axis=0))
    assert np.allclose(haar(16), np.stack([np.concatenate(pywt.wavedec(e, "haar")) for e in np.eye(16)], 1))
    assert np.allclose(opponent_matrix(3) @ opponent_matrix(3).T, np.eye(3))


def test_matching_equals_a_plain_search(photo):
    stage, guide = STAGES[0], (noisy(photo[:, 1, 60:100, 180:231], 0.1) * 255).round()
    found, plane = definition.match(guide, stage), guide[0].numpy()
    for row, column in [(0, 0), (4, 7), (11, 15)]:
        y, x = stage.references(40)[row], stage.references(51)[column]
        near = [(v, u) for v in range(33) for u in range(44) if max(abs(v - y), abs(u - x)) <= 19]
        ranked = sorted(
            (np.mean((plane[v : v + 8, u : u + 8] - plane[y : y + 8, x : x + 8]) ** 2), v, u) for v, u in near
        )
        close = [(v, u) for distance, v, u in ranked[:16] if distance <= 3000]
        size = 2 ** int(np.log2(len(close)))
        assert found.sizes[0, row, column, 0] == size
        assert [divmod(member, 2**16) for member in found.members[0, row, column, :size].tolist()] == close[
            :size
        ]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [(8, 8), (9, 30), (33, 47), (300, 20), (24, 170)])
def test_kernels_equal_the_definition(photo, stage, size):
    planes = photo[0, :, 100 : 100 + size[0], 150 : 150 + size[1]].clone()
    planes[1], planes[2, ::2] = noisy(planes[1], 0.15), 0
    planes[2, :, : size[1] // 2] = 0  # full of tied distances
    wanted, found = (step.match((planes * 255).round(), stage) for step in (definition, steps))
    used = torch.arange(stage.group) < wanted.sizes[..., 1:]
    assert torch.equal(found.sizes, wanted.sizes)
    assert torch.equal(found.members[used], wanted.members[used])

    order = torch.tensor([2, 0, 1])
    jobs = Jobs(torch.arange(3), order, order.flip(0), torch.tensor([0.1013, 0.2707, 0.8011]))
    for pilot in (None, planes.flip(2)):
        results = (step.filter_groups(planes, pilot, wanted, jobs, stage) for step in (definition, steps))
        error = torch.sub(*results).abs()
        # A coefficient within rounding of the hard threshold may fall either way.
        assert error.max() < 2e-5 or (pilot is None and error.mean() < 2e-6)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("sigma", [15 / 255, 25 / 255, 50 / 255])
def test_quality_is_near_the_authors_package(photo, channels, sigma):
    bm3d = pytest.importorskip("bm3d")
    clean = photo[:, :channels, 40:168, 160:288]
    image = noisy(clean, sigma)
    pixels = image[0].permute(1, 2, 0).double().numpy()
    theirs = bm3d.bm3d_rgb(pixels, sigma) if channels == 3 else bm3d.bm3d(pixels[..., 0], sigma)[..., None]
    reference = psnr(torch.from_numpy(theirs).permute(2, 0, 1)[None], clean)
    assert psnr(denoise(image, sigma=sigma), clean) > reference - 0.3
    assert psnr(denoise(image, sigma=sigma, profile="fast"), clean) > reference - 0.6


def test_package_back_end(crops):
    pytest.importorskip("bm3d")
    image = noisy(crops[5:6], 0.1)
    theirs, ours = (denoise(image, [0.27, 0, 0.27], backend=name) for name in ("package", "numba"))
    assert 0 < (theirs - ours).abs().mean() < 0.15 * (ours - image).abs().mean()
    assert torch.allclose(to_opponent(theirs)[:, 1], to_opponent(image)[:, 1], atol=1e-6)
    # Both of these crash the package when it is called directly.
    assert torch.equal(denoise(torch.zeros(1, 3, 8, 8), 0.2, backend="package"), torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_zero_leaves_a_channel_as_it_is(crops, backend):
    images = noisy(crops[:2], 0.1)
    assert torch.equal(denoise(images, 0, backend=backend), images)
    change = to_opponent(denoise(images, [0, 0.3, 0], backend=backend) - images).abs().amax((0, 2, 3))
    assert change[0] < 1e-6 and change[2] < 1e-6 and change[1] > 0.1


def test_each_image_has_its_own_strength_and_ignores_the_batch(crops):
    images, lam = noisy(crops[:4], 0.1), torch.rand(4, 3)
    alone = torch.cat([denoise(image[None], each) for image, each in zip(images, lam, strict=True)])
    assert torch.allclose(denoise(images, lam), alone, atol=1e-6)
    assert torch.allclose(denoise(images, sigma=0.1), denoise(images, 0.27), atol=1e-5)
    assert (denoise(images, sigma=5 / 255) - denoise(images, sigma=50 / 255)).abs().mean() > 0.03


@pytest.mark.parametrize("size", [(1, 1), (5, 5), (1, 40), (8, 8), (33, 47)])
@pytest.mark.parametrize("level", [0.0, 0.6, 1.0])
def test_flat_images_of_any_size_stay_flat(size, level):
    images = torch.full((2, 3, *size), level)
    assert torch.allclose(denoise(images, 0.2), images, atol=2e-4)
    assert torch.allclose(denoise(images, sigma="auto"), images, atol=2e-4)


def test_grey_stored_as_colour_stays_grey(crops):
    result = denoise(noisy(crops[:2, :1], 0.1).expand(-1, 3, -1, -1), 0.3)
    assert torch.equal(result[:, 0], result[:, 1]) and torch.equal(result[:, 0], result[:, 2])


def test_other_types_and_layouts_agree(crops):
    whole = (crops[:2] * 255).round().byte()
    wanted = denoise(whole / 255, 0.2003)
    assert torch.equal(denoise(whole, 0.2003), wanted)
    assert torch.allclose(
        denoise((whole / 255).contiguous(memory_format=torch.channels_last), 0.2003), wanted, atol=1e-6
    )
    assert (denoise(whole.double() / 255, 0.2003) - wanted).abs().mean() < 1e-4
    with torch.autocast("cpu"):
        assert torch.equal(denoise(whole, 0.2003), wanted)
    assert denoise(whole[:0], 0.2).shape == (0, 3, 32, 32)


@pytest.mark.parametrize("profile", PROFILES)
def test_tiles_leave_no_seams(photo, profile, monkeypatch):
    image = noisy(photo[:, :1, :331, :410], 0.1)
    whole = denoise(image, 0.27, profile=profile)
    small = replace(backends.choose_backend("numba", image), tile=290**2)
    monkeypatch.setattr("advsieve.bm3d.denoise.choose_backend", lambda *_: small)
    error = (denoise(image, 0.27, profile=profile) - whole).abs()
    # Sums are formed in another order, which now and then tips one match.
    assert error.mean() < 1e-6 and (error > 1e-5).float().mean() < 0.01


def test_threads_do_not_change_the_result(photo):
    image, before = noisy(photo[..., :300, :300], 0.1), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(denoise(image, 0.27))
            assert torch.get_num_threads() == threads
        with ThreadPoolExecutor(3) as pool:
            results += pool.map(denoise, [image] * 3, [0.27] * 3)
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


def test_works_in_loader_workers_after_use_in_the_parent(crops):
    wanted = denoise(crops, 0.2)
    loader = torch.utils.data.DataLoader(
        crops,
        16,
        num_workers=1,
        collate_fn=lambda rows: denoise(torch.stack(rows), 0.2),
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), wanted)


@pytest.mark.parametrize("processor", ["generic", "haswell"])
def test_kernels_built_for_narrower_vectors_agree(crops, tmp_path, monkeypatch, processor):
    if processor == "haswell" and not get_host_cpu_features().get("avx2"):
        pytest.skip("needs AVX2")
    torch.save(images := noisy(crops[:2], 0.1), tmp_path / "images.pt")
    monkeypatch.setenv("NUMBA_CPU_NAME", processor)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    code = (
        "import sys, torch, advsieve as a; torch.save(a.denoise(torch.load(sys.argv[1]), 0.27), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "images.pt"], check=True)
    assert (torch.load(tmp_path / "images.pt") - denoise(images, 0.27)).abs().mean() < 1e-5


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_gradients_match_finite_differences(crops, backend):
    images = noisy(crops[5:7, :, :14, :13], 0.1).double().requires_grad_()
    lam = torch.tensor([[0.21, 0.3, 0.5], [0.33, 0.1, 0.25]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda *inputs: denoise(*inputs, backend=backend), (images, lam), eps=1e-8, fast_mode=True
    )


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("size", [(5, 9), (32, 32), (20, 170)])
def test_the_kernels_gradient_is_the_definitions(photo, profile, size):
    images = noisy(photo[..., 200 : 200 + size[0], : size[1]].repeat(2, 1, 1, 1), 0.1).requires_grad_()
    lam = torch.tensor([[0.27, 0.6, 0.0], [0.05, 0.3, 3.0]], requires_grad=True)
    weights = torch.randn(images.shape)
    ours, wanted = (
        torch.autograd.grad(denoise(images, lam, profile=profile, backend=name), (images, lam), weights)
        for name in ("numba", "torch")
    )
    for own, theirs in zip(ours, wanted, strict=True):
        assert (own - theirs).abs().mean() < 2e-3 * theirs.abs().mean()


def test_gradients_are_the_same_when_the_batch_is_cut_up(crops, monkeypatch):
    images = noisy(crops[:3], 0.1).requires_grad_()

    def gradient():
        return torch.autograd.grad(denoise(images, 0.27, backend="torch").square().sum(), images)[0]

    whole = gradient()
    monkeypatch.setattr(backends, "_DEFINITION", replace(backends._DEFINITION, batch=1))
    assert whole.abs().mean() > 0.1 and torch.allclose(gradient(), whole, atol=1e-4)


def test_noise_is_estimated(photo):
    images = torch.cat([noisy(photo, 0.05), noisy(photo, 0.15)])
    assert torch.allclose(estimate_sigma(images), torch.tensor([[0.05], [0.15]]).expand(2, 3), rtol=0.15)
    assert psnr(denoise(images[1:], sigma="auto"), photo) > psnr(denoise(images[1:], sigma=0.15), photo) - 0.2


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (torch.full((1, 1, 9, 9), torch.nan), {"lam": 0.1}, "NaN"),
        (torch.zeros(1, 9, 9, 3), {"lam": 0.1}, "permute"),
        (torch.zeros(3, 9, 9), {"lam": 0.1}, "single image"),
        (torch.zeros(1, 1, 9, 9), {"lam": -0.1}, "negative"),
        (torch.zeros(1, 1, 9, 9), {"sigma": float("nan")}, "finite"),
        (torch.rand(1, 1, 9, 9), {"sigma": 25}, "25/255"),
        (torch.zeros(2, 3, 9, 9), {"lam": [0.1, 0.2]}, "one value per image"),
        (torch.zeros(1, 1, 9, 9), {}, "one strength"),
        (torch.zeros(1, 1, 9, 9), {"lam": 0.1, "sigma": 0.1}, "one strength"),
        (torch.zeros(1, 1, 9, 9), {"lam": "auto"}, "not a number"),
        (torch.zeros(1, 1, 9, 9), {"lam": 0.1, "profile": "quick"}, "standard, fast"),
        (torch.zeros(1, 1, 9, 9), {"lam": 0.1, "backend": "cuda"}, "numba"),
    ],
)
def test_bad_input_is_named(images, options, message):
    with pytest.raises(InputError, match=message):
        denoise(images, **options)
