import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from advsieve import Guard, InputError, ShuffleDetect
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.guard.manifest import FORMAT_VERSION
from advsieve.loops.store import Store, fingerprint


@pytest.fixture(scope="module")
def attacked(digit_net, digits):
    return (
        run_attack(Pgd(Budget("linf", 0.3), 10), digit_net, digits[0][:100], digits[1][:100], 5).images / 255
    )


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_a_fitted_guard_catches_and_repairs(digit_guard, digit_net, digits, attacked):
    clean, verdict = digit_guard(digits[0]), digit_guard(attacked)
    assert digit_guard.classifier is digit_net
    assert clean.flagged.float().mean() < 0.06 and verdict.flagged.all()
    assert (digit_net(attacked).argmax(1) == digits[1][:100]).float().mean() < 0.05
    assert (verdict.label == digits[1][:100]).float().mean() > 0.6
    assert torch.equal(digit_guard.flag(digits[0]), clean.flagged)


def test_only_flagged_images_meet_the_recovery_classifier(digit_guard, digits, attacked):
    guard, images = copy.deepcopy(digit_guard), torch.cat([digits[0][:20], attacked[:20]])
    guard.recovery.head.bias.data[7] = 1e6
    verdict = guard(images)
    assert torch.equal(verdict.label, torch.where(verdict.flagged, 7, guard.classifier(images).argmax(1)))
    assert 0 < verdict.flagged.sum() < 40


def test_fitting_leaves_the_classifier_and_random_state_alone(digit_net, digits):
    network = nn.Sequential(copy.deepcopy(digit_net)).train()
    before, state = fingerprint(network), torch.get_rng_state()
    Guard.fit(network, digits[0][:40], digits[1][:40], eps=0.3, false_alarm=0.1, progress=False)
    assert fingerprint(network) == before and all(part.training for part in network.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_too_few_different_images(digit_net, digits):
    with pytest.raises(InputError, match=r"at least 59 different images, and there are 30"):
        Guard.fit(digit_net, digits[0][:30].repeat(4, 1, 1, 1), digits[1][:30].repeat(4))


def test_image_ranges_and_sizes(digit_guard, digits):
    images = digits[0][:3]
    assert same(digit_guard(images), digit_guard((images * 255).round().byte()))
    assert torch.equal(digit_guard(images - 3e-8).label, digit_guard(images).label)
    assert [len(column) for column in digit_guard(images[:0])] == [0, 0, 0]
    for wrong, message in [
        (images * 255, "Divide"),
        (images * 4 - 2, "normalisation"),
        (images[..., :20], "calibrated for"),
    ]:
        with pytest.raises(InputError, match=message):
            digit_guard(wrong)


def test_saving_and_loading(digit_guard, digits, attacked, tmp_path):
    Guard(digit_guard.classifier, ShuffleDetect(digit_guard.classifier), 0.5).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    digit_guard.save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]
    images = torch.cat([digits[0][:30], attacked[:30]])
    assert same(Guard.load(tmp_path)(images), digit_guard(images))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_guard_of_each_format_still_opens(digits, version):
    guard = Guard.load(Path(__file__).parent / "guards" / f"format-{version}")
    wanted = json.loads((Path(__file__).parent / "guards" / f"format-{version}.json").read_text())
    verdict = guard(
        torch.cat([digits[0][:6], (digits[0][:6] + torch.arange(784).view(28, 28) % 3 * 0.15).clamp(0, 1)])
    )
    assert verdict.label.tolist() == wanted["label"] and verdict.flagged.tolist() == wanted["flagged"]
    assert verdict.score.tolist() == pytest.approx(wanted["score"], abs=1e-3)


def test_own_networks_are_passed_back_in(digits, tmp_path):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))

    original, blank = network(), network()
    detector = ShuffleDetect(original, 20, seed=123456789)
    Guard(original, detector, 0.5).save(tmp_path)
    before, loaded = fingerprint(blank), Guard.load(tmp_path, classifier=blank)
    assert fingerprint(loaded.classifier) == fingerprint(original) and fingerprint(blank) == before
    assert loaded.detector.classifier is loaded.classifier
    # Its permutations cannot be told from its files.
    assert not torch.equal(loaded(digits[0][:30]).score, detector.score(digits[0][:30]))
    with pytest.raises(InputError, match="classifier=network"):
        Guard.load(tmp_path)
    with pytest.raises(InputError, match="do not fit this classifier"):
        Guard.load(tmp_path, classifier=nn.Linear(3, 3))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"format_version": 99}, "Upgrade advsieve"),
        ({"detector": {"kind": "os.system", "config": {}}}, "damaged"),
        ({"classifier": {"kind": "timm", "config": {"name": "hf-hub:someone/resnet18"}}}, "no model"),
        ({"recovery": False}, "damaged"),
        ({"threshold": None}, "damaged"),
    ],
)
def test_edited_guards_are_refused(digit_guard, tmp_path, edit, message):
    digit_guard.save(tmp_path)
    (tmp_path / "guard.json").write_text(json.dumps(json.loads((tmp_path / "guard.json").read_text()) | edit))
    with pytest.raises(InputError, match=message):
        Guard.load(tmp_path)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_truncated_guards_are_refused(digit_guard, tmp_path, pattern):
    digit_guard.save(tmp_path)
    path = next(tmp_path.glob(pattern))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged"):
        Guard.load(tmp_path)


def test_the_store_ignores_damaged_entries(tmp_path):
    store, path = Store(tmp_path), tmp_path / "stage" / "key.safetensors"
    store.put("stage", "key", {"values": torch.arange(100)})
    assert store.get("stage", "key")["values"].tolist() == list(range(100))
    whole = path.read_bytes()
    for damaged in (whole[:-5], whole[:400] + b"\x7f" + whole[401:], b""):
        path.write_bytes(damaged)
        assert store.get("stage", "key") is None


def test_the_python_interface_loads_no_framework():
    code = "import sys, advsieve; [getattr(advsieve, name) for name in advsieve.__all__]; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torch" in loaded and not {
        "hydra",
        "pytorch_lightning",
        "wandb",
        "art",
        "numba",
        "sklearn",
        "timm",
    } & set(loaded)
