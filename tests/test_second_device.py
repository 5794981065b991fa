"""These run on a GPU if there is one. Elsewhere a stand-in shows what a CPU can."""

import copy
import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from second_device import CPU, DEVICE, REAL, Accelerator, SecondDevice, trainer_options
from torchvision import models

import advsieve
from advsieve import FusedDetector, Guard, Purifier
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.bm3d import backends
from advsieve.bm3d.search import search
from advsieve.detectors import MagNet, ShuffleDetect
from advsieve.detectors.margin import MarginDetector
from advsieve.loops.runtime import Runtime
from advsieve.ops.devices import device_of, gpu_batch_size
from advsieve.purifiers import AdaptiveBm3d
from advsieve.training.recipe import Recipe, RegressorPlan

DETECTORS = {
    "fused": lambda network: FusedDetector(network, lessons=20),
    "magnet": lambda network: MagNet(network, steps=2),
    "shuffle": lambda network: ShuffleDetect(network, 3),
}


@pytest.fixture
def second_device(monkeypatch):
    def beside(_, seed, progress):
        place = ("cuda", dict) if REAL else (Accelerator(), trainer_options)
        return Runtime(*place, precision="auto" if REAL else "32-true", progress=False, seed=seed)

    monkeypatch.setattr(Runtime, "beside", beside)
    with nullcontext() if REAL else SecondDevice():
        yield


def test_the_stand_in_refuses_what_a_gpu_would(second_device):
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    assert (there * 2)[torch.tensor([0])].device == DEVICE and (there.cpu() + here).device == CPU
    for fault in (lambda: here + there, there.numpy, lambda: here[there.long()]):
        with pytest.raises((RuntimeError, TypeError)):
            fault()


@pytest.mark.parametrize("name", ["fused", "nss", "shuffle", "squeezing", "lid", "magnet", "fourier"])
def test_fitting_and_auditing_happen_on_the_device(name, digit_net, digits, second_device):
    network, seen = copy.deepcopy(digit_net), []
    detector = DETECTORS.get(name, lambda _: name)(network)
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].device))
    images, labels = (column[:30] for column in digits)
    guard = Guard.fit(network, images, labels, 0.3, 0.7, detector=detector, repair=False)
    advsieve.audit(guard, images[:2], labels[:2], attacks=("joint", "features"), steps=2, study=0)
    assert set(seen) == {DEVICE} and {each.device for each in guard.state_dict().values()} == {CPU}


def test_a_guard_on_the_device_repairs_is_evaluated_and_comes_back_there(
    digit_net, digits, second_device, tmp_path
):
    network, (images, labels) = copy.deepcopy(digit_net).to(DEVICE), (column[:70] for column in digits)
    purifier = AdaptiveBm3d(8, plan=RegressorPlan((4,), False, 0.0, Recipe(1, 4, 0.01)), backend="torch")
    guard = Guard.fit(network, images[:64], labels[:64], 0.3, 0.1, detector="nss", purifier=purifier)
    guard.save(tmp_path)
    loaded = Guard.load(tmp_path, network)
    assert {each.device for each in (*guard.state_dict().values(), *loaded.state_dict().values())} == {DEVICE}
    assert json.loads((tmp_path / "guard.json").read_text())["purifier"]["config"]["backend"] == "auto"
    suite = {"pgd": Pgd(Budget("linf", 0.3), 5)}
    assert (
        advsieve.evaluate(loaded, images[64:], labels[64:], suite).metrics["attacks"]["pgd"]["detection_rate"]
        == 1
    )
    result = advsieve.audit(loaded, images[64:66], labels[64:66], steps=1, rivals=1, queries=2, study=1)
    assert result.images.device == CPU and loaded(images[:2].to(DEVICE)).label.device == DEVICE


@pytest.mark.skipif(not REAL, reason="needs a GPU")
def test_a_gpu_gives_the_verdicts_of_a_cpu(fused_guard, digits):
    images, labels = (column[:300] for column in digits)
    attacked = run_attack(Pgd(Budget("linf", 0.2), 5), fused_guard.classifier, images, labels, 0).images
    images = torch.cat([images, attacked / 255])
    wanted, found = fused_guard(images), copy.deepcopy(fused_guard).to(DEVICE)(images)
    assert 100 < wanted.flagged.sum() < 400 and torch.equal(found.flagged, wanted.flagged)
    assert torch.allclose(found.score, wanted.score, atol=0.01)
    assert (found.label != wanted.label).sum() <= 1  # BM3D's thresholds can round either way


@pytest.mark.skipif(not REAL, reason="needs a GPU")
def test_a_guard_on_a_gpu_is_calibrated_certified_and_attacked(fused_guard, digits):
    guard, (images, labels) = copy.deepcopy(fused_guard).to(DEVICE), (column[:200] for column in digits)
    guard.calibrate(images, 0.1)
    assert 0 < guard(images).flagged.float().mean() <= 0.1
    assert torch.equal(advsieve.certify(guard, images[:4], sigma=0.12, radius=0.1, seed=0).label, labels[:4])
    here, there = (
        advsieve.smallest_attack(each.classifier, images[:8], labels[:8]) for each in (fused_guard, guard)
    )
    assert torch.allclose(here.distance, there.distance, atol=3 / 255)


@pytest.mark.parametrize("home", [CPU, DEVICE])
def test_the_users_model_goes_home_after_ctrl_c(home, digit_net, digits, second_device):
    class Interrupted(Purifier):
        def fit(self, clean, attacked):
            raise KeyboardInterrupt

        def forward(self, images):
            return images

    network = copy.deepcopy(digit_net).to(home).train()
    with pytest.raises(KeyboardInterrupt):
        Guard.fit(
            network, digits[0][:30], digits[1][:30], 0.3, 0.1, detector="margin", purifier=Interrupted()
        )
    assert device_of(network, None) == home and network.training


def test_verdicts_are_in_true_float32(digit_net, digits):
    network, seen = copy.deepcopy(digit_net), set()
    network.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision))
    Guard(network, MarginDetector(network), 0.0)(digits[0][:2])
    assert seen == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_an_adaptive_batch_of_resnet_50_fits_8_gb(photo):
    detector, kept = FusedDetector(models.resnet50().eval()), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        rows = detector.measure(photo[..., :224, :224].clone().requires_grad_())
    batch = gpu_batch_size(8 * 10**9, 224**2, detector.passes)
    assert rows.requires_grad and 2e9 < batch * sum(kept.values()) < 5e9


def test_the_search_matches_no_more_pixels_at_once_than_denoising_does(monkeypatch):
    definition, sizes = backends._DEFINITION, []

    def match(guides, stage):
        sizes.append(guides.numel())
        return definition.match(guides, stage)

    monkeypatch.setattr(backends, "_DEFINITION", replace(definition, match=match, batch=4096))
    images, network = torch.rand(9, 3, 16, 16), torch.nn.Flatten()
    search(network, images, images, network(images).argmax(1), [0, 0.1, 0.2, 0.3], backend="torch")
    assert max(sizes) == 4096
