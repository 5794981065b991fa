"""Ordinary models and weights, through the one adapter."""

import argparse
import copy
import subprocess
from collections import defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings, strategies as st
from lightning_fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf
from torch import nn
from torchvision import models, transforms

from advsieve import FusedDetector, Guard, InputError, audit, load_classifier
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.detectors.margin import MarginDetector
from advsieve.loops.store import fingerprint
from advsieve.nets.adapter import logits_of
from advsieve.nets.checkpoints import load_weights
from advsieve.pipeline.recovery import recovery_plan

QUICK = {"steps": 10, "queries": 5, "study": 0, "progress": False, "attacks": ("pgd", "rivals", "restarts")}
Outputs = namedtuple("Outputs", ["logits", "aux_logits"])


class Around(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, images):
        return self.call(self.network, images)


def autocast(network, images):
    with torch.autocast("cpu", torch.bfloat16):
        return network(images)


def masked(value):
    return lambda network, images: nn.functional.pad(network(images), (0, 1), value=value)


def exported(network, images):
    return torch.export.export(network, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()


def frozen(network, _):
    """With no weights to tune."""
    for part in network.modules():
        for name, weights in list(part.named_parameters(recurse=False)):
            delattr(part, name)
            part.register_buffer(name, weights.detach())
    return network


WRAPPERS = {
    "plain": lambda network, _: network,
    ".logits": lambda network, _: Around(network, lambda net, x: SimpleNamespace(logits=net(x))),
    "dict": lambda network, _: Around(network, lambda net, x: {"loss": None, "logits": net(x)}),
    "named tuple": lambda network, _: Around(network, lambda net, x: Outputs(net(x), -net(x))),
    "tuple": lambda network, _: Around(network, lambda net, x: (net(x), x)),
    "squeezed": lambda network, _: Around(network, lambda net, x: net(x).squeeze()),
    "1×1 maps": lambda network, _: Around(network, lambda net, x: net(x)[..., None, None]),
    "half": lambda network, _: network.half(),
    "bfloat16": lambda network, _: network.bfloat16(),
    "double": lambda network, _: network.double(),
    "autocast": lambda network, _: Around(network, autocast),
    "exported": exported,
    "frozen": frozen,
    "in place": lambda network, _: Around(network, lambda net, x: net(x.mul_(2).sub_(1) / 2 + 0.5)),
    "masked": lambda network, _: Around(network, masked(-torch.inf)),
    "masked by the least float": lambda network, _: Around(network, masked(torch.finfo().min)),
    "train mode": lambda network, _: nn.Sequential(nn.Dropout(0.5), network).train(),
}
# Each is monotone, so a linear model behind it still has its worst case in a corner.
CURVES = {
    "root": torch.sqrt,
    "safe root": lambda x: x.clamp(min=1e-6).sqrt(),
    "square": torch.square,
    "root of the negative": lambda x: 1 - (1 - x).sqrt(),
}


def linear_case(seed, outputs):
    generator = torch.Generator().manual_seed(seed)
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, outputs))
    network[1].weight.data = torch.randint(-8, 9, (outputs, 36), generator=generator) / 8
    images = (torch.randint(-150, 405, (40, 1, 6, 6), generator=generator) / 255).clamp(0, 1)
    network[1].bias.data = -(network[1].weight.data.sum(1) * 4).round() / 8
    return network, images


def worst_margins(network, images, eps, curve=lambda x: x):
    """The labels, and the least lead that each keeps within the budget, in closed form."""
    weight, bias = (each.detach().double() for each in network[1].parameters())
    if len(weight) == 1:
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    pixels = images.flatten(1).double()
    labels = (curve(pixels) @ weight.T + bias).argmax(1)
    lead = weight[labels, None] - weight
    corner = (pixels[:, None] - eps * lead.sign()).clamp(0, 1)
    margins = (lead * curve(corner)).sum(2) + bias[labels, None] - bias
    return labels, margins.scatter(1, labels[:, None], torch.inf).amin(1)


@pytest.mark.parametrize("wrapper", [*WRAPPERS, *CURVES])
@settings(max_examples=4)
@given(seed=st.integers(0, 2**16), outputs=st.sampled_from([1, 5, 2, 3]), levels=st.integers(2, 16))
def test_wrapped_linear_models_give_the_exact_robust_count(wrapper, seed, outputs, levels):
    outputs += outputs == 1 and "masked" in wrapper
    (network, images), curve = linear_case(seed, outputs), CURVES.get(wrapper, lambda x: x)
    labels, margins = worst_margins(network, images, levels / 255, curve)
    # A call closer than the model's own rounding has no exact answer.
    clear = margins.abs() > (0.06 if wrapper in ("half", "bfloat16", "autocast") else 1e-4)
    wrapped = WRAPPERS.get(wrapper, lambda net, _: Around(net, lambda net, x: net(curve(x))))(network, images)
    before = images.clone()
    result = audit(wrapped, images[clear], labels[clear], levels / 255, **QUICK)
    assert torch.equal(result.verdict.label == labels[clear], margins[clear] > 0)
    assert torch.equal(images, before) and not result.verdict.flagged.any()
    assert all(check.passed for check in result.checks if check.name in ("attacks ran", "finite gradients"))


def test_one_logit_with_only_class_0_images_and_its_sigmoid():
    network, images = linear_case(0, 1)
    images = images[network(images)[:, 0] < 0]
    zeros = torch.zeros(len(images)).long()
    assert audit(network, images, zeros, 0.5, **QUICK).defended_accuracy == 0
    with pytest.raises(InputError, match="final sigmoid"):
        audit(nn.Sequential(network, nn.Sigmoid()), images, zeros + 1, 0.5, **QUICK)


def test_an_ambiguous_output_is_refused(crops):
    with pytest.raises(InputError, match="one row of logits"):
        logits_of(Around(nn.Flatten(), lambda net, x: (net(x), net(x)[:, :5])), crops)


def test_pgd_moves_black_pixels_behind_a_root():
    network, images = linear_case(1, 2)
    labels, margins = worst_margins(network, images, 4 / 255, torch.sqrt)
    rooted = Around(network, lambda net, x: net(x.sqrt()))
    attack = Pgd(Budget("linf", 4 / 255), 5, random_start=False)
    assert torch.equal(run_attack(attack, rooted, images, labels, 0).succeeded, margins < 0)
    hidden = Around(network, lambda net, x: net(torch.where(x > 0.5, (x - 0.5).sqrt(), x)))
    with pytest.raises(InputError, match="gradient is NaN"):
        run_attack(attack, hidden, images, labels, 0)
    result = audit(hidden, images, hidden(images).argmax(1), 1 / 255, **QUICK)
    assert "FAILED finite gradients" in str(result)


@pytest.mark.parametrize(
    "wrapper", [".logits", "half", "autocast", "exported", "frozen", "in place", "masked"]
)
def test_such_models_can_be_guarded_saved_and_audited(wrapper, digits, tmp_path):
    images, labels = digits
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 10, bias=False))
    means = torch.stack([images[labels == digit].mean(0).flatten() for digit in range(10)])
    network[1].weight.data = nn.functional.normalize(means) * 4
    wrapped = WRAPPERS[wrapper](network, images[:2])
    detector = FusedDetector(wrapped, families=["fgsm", "pgd", "deepfool", "upload", "transfer"])
    guard = Guard.fit(wrapped, images[:80], labels[:80], 0.2, 0.1, detector=detector, progress=False)
    guard.save(tmp_path)
    made = run_attack(Pgd(Budget("linf", 0.2), 5), wrapped, images[100:250], labels[100:250], 0)
    verdict, again = guard(made.images), Guard.load(tmp_path, wrapped)(made.images)
    assert verdict.flagged[made.succeeded].float().mean() > 0.8 and guard(images[100:140]).flagged.sum() < 9
    assert all(torch.equal(*each) for each in zip(verdict, again, strict=True))
    result = audit(guard, images[:4], labels[:4], steps=3, rivals=1, queries=3, study=1, progress=False)
    assert result.budget.eps == 0.2 and result.defended_accuracy < 1


@pytest.mark.parametrize("wrapper", ["plain", "exported", "frozen"])
def test_only_a_model_that_can_be_trained_gets_a_recovery_classifier(wrapper, digit_net, digits):
    network = WRAPPERS[wrapper](copy.deepcopy(digit_net), digits[0][:2])
    assert (recovery_plan(network, digits[0]) is not None) == (wrapper == "plain")


def test_threads_leave_a_model_in_train_mode_untouched(digit_net, digits):
    network = copy.deepcopy(digit_net).train()
    guard, before = Guard(network, MarginDetector(network), -1.0), fingerprint(network)
    wanted = guard(digits[0][:8]).score
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda _: guard(digits[0][:8]).score, range(200)))
    assert all(torch.equal(each, wanted) for each in scores)
    assert fingerprint(network) == before and all(part.training for part in network.modules())


def test_the_callers_autocast_changes_nothing(fused_guard, digit_net, digits):
    def results():
        images, labels = (column[:70] for column in digits)
        fitted = Guard.fit(digit_net, images, labels, detector="margin", repair=False, progress=False)
        made = *fused_guard(images), fused_guard.purify(images), fused_guard.detector.score(images)
        return fingerprint(made, fitted.threshold)

    with torch.autocast("cpu", torch.bfloat16):
        inside = results()
    assert inside == results()


def small():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Sequential(nn.Flatten(), nn.Linear(4, 2)))


SETTINGS = {
    "args": argparse.Namespace(model="small", output=Path("runs")),
    "hyper_parameters": AttributeDict(
        rate=np.float64(0.1), counts=np.arange(3), config=OmegaConf.create({"a": [1, {"b": 2}]})
    ),
    "callbacks": defaultdict(list, best=[np.int64(3), Path("best.ckpt")]),
}
CHECKPOINTS = {
    "timm": lambda net: {
        "epoch": 3,
        "state_dict": small().state_dict(),
        "state_dict_ema": net.state_dict(),
        **SETTINGS,
    },
    "lightning": lambda net: {
        "state_dict": net.state_dict(prefix="backbone.") | {"loss.weight": torch.ones(2)},
        **SETTINGS,
    },
    "ddp and compile": lambda net: net.state_dict(prefix="module._orig_mod."),
    "two prefixes": lambda net: {"state_dict": net.state_dict(prefix="model.encoder.")},
    "a compiled part": lambda net: {
        key.replace("2.", "2._orig_mod.", 1): t for key, t in net.state_dict().items()
    },
    "any key": lambda net: {
        "best": {"weights": net.state_dict()},
        "optimiser": {"state": {0: {"step": torch.ones(1)}}},
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints_of_training_tools(kind, tmp_path):
    source, target = small(), small()
    torch.save(CHECKPOINTS[kind](source), tmp_path / "model_best.pth.tar")
    load_weights(target, tmp_path / "model_best.pth.tar")
    assert fingerprint(target) == fingerprint(source)


def test_a_checkpoint_runs_no_code_and_unclear_ones_are_refused(tmp_path):
    class Runs:
        def __reduce__(self):
            return subprocess.run, (["touch", str(tmp_path / "ran")],)

    source, target, path = small(), small(), tmp_path / "weights.pt"
    torch.save({"state_dict": source.state_dict(), "extra": Runs()}, path)
    load_weights(target, path)
    assert fingerprint(target) == fingerprint(source) and not (tmp_path / "ran").exists()
    for content, message in [
        (
            small().state_dict(prefix="student.") | small().state_dict(prefix="teacher."),
            "student. and teacher.",
        ),
        (source.state_dict() | {"3.weight": torch.ones(1)}, "do not fit"),
        (source, "state_dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            load_weights(target, path)
    with path.open("wb") as file:
        torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(1),)), file)
    with pytest.raises(InputError, match="module:factory"):
        load_weights(target, path)


def test_grey_timm_weights(tmp_path):
    network, images = (
        timm.create_model("resnet10t", in_chans=1, num_classes=4).eval(),
        torch.rand(2, 1, 64, 64),
    )
    torch.save(network.state_dict(), tmp_path / "grey.pt")
    named = load_classifier("resnet10t", tmp_path / "grey.pt")
    Guard(named, MarginDetector(named), 0.0).save(tmp_path)
    guard = Guard.load(tmp_path)
    assert guard.preprocessing.shape[0] == 1
    assert torch.allclose(guard.classifier(images), network((images - 0.449) / 0.226), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "heads"), [("googlenet", False), ("googlenet", True), ("inception_v3", True)]
)
def test_torchvision_models_with_auxiliary_heads(name, heads, photo, tmp_path):
    network = models.get_model(
        name, num_classes=3, aux_logits=heads, transform_input=True, init_weights=False
    )
    torch.save(network.eval().state_dict(), tmp_path / "tuned.pt")
    named = load_classifier(f"torchvision/{name}", tmp_path / "tuned.pt")
    Guard(named, MarginDetector(named), 0.0).save(tmp_path)
    theirs = models.get_model_weights(name).IMAGENET1K_V1.transforms()(photo)
    guard = Guard.load(tmp_path)
    assert torch.allclose(guard.classifier(guard.preprocess([photo[0]])), network(theirs), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torchvision/vit_h_14", "vit_h_14 has no IMAGENET1K_V1"),
        ("vit_small_patch14_dinov2.lvd142m", "dinov2.lvd142m has no classification head"),
        ("hf-hub:timm/vit_base_patch32_clip_224.openai", "openai has no classification head"),
    ],
)
def test_models_that_are_refused_by_name(name, message):
    with pytest.raises(InputError, match=message):
        load_classifier(name)


def test_a_guard_is_only_loaded_or_saved_with_the_model_that_it_was_fitted_on(digit_net, digits, tmp_path):
    def normalising(mean):
        return nn.Sequential(transforms.Normalize([mean], [1.0]), copy.deepcopy(digit_net))

    fitted, other = normalising(0.0), normalising(0.02)
    guard = Guard(fitted, MarginDetector(fitted), -1.0)
    guard.save(tmp_path)
    assert torch.equal(
        Guard.load(tmp_path, normalising(0.0))(digits[0][:9]).score, guard(digits[0][:9]).score
    )
    with pytest.raises(InputError, match="other logits"):
        Guard.load(tmp_path, other)
    edited = copy.deepcopy(digit_net)
    edited.contrast = 20
    for unsavable in (
        Guard(fitted, MarginDetector(other), -1.0),
        Guard(fitted, MarginDetector(fitted), -1.0, recovery=other),
        Guard(fitted, MarginDetector(fitted), -1.0, recovery=digit_net),
        Guard(edited, MarginDetector(edited), -1.0),
    ):
        with pytest.raises(InputError, match="other verdicts once it is loaded"):
            unsavable.save(tmp_path)
