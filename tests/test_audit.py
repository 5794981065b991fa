import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from advsieve import Detector, Guard, InputError, ShuffleDetect, audit
from advsieve.adaptive.binarization import binarization_test
from advsieve.adaptive.checks import study_checks
from advsieve.adaptive.plan import Effort
from advsieve.adaptive.study import Point, Study
from advsieve.adaptive.traits import unguarded
from advsieve.attacks.budget import Budget
from advsieve.guard.calibration import conformal_threshold
from advsieve.images import to_uint8
from advsieve.loops.store import fingerprint
from advsieve.metrics import Estimate

EPS = 76 / 255
SHORT = {"steps": 30, "rivals": 3, "queries": 200, "study": 0, "progress": False}


class Wrapped(nn.Module):
    def __init__(self, network, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, images):
        return self.after(self.network(self.before(images)))


class Jpeg(nn.Module):
    def forward(self, images):
        decoded = []
        for pixels in to_uint8(images).numpy():
            Image.fromarray(pixels[0]).save(content := io.BytesIO(), "JPEG", quality=50)
            decoded.append(np.array(Image.open(content)))
        return torch.tensor(np.array(decoded))[:, None] / 255


class Roughness(nn.Module):
    """A user's own detector: NumPy, with nothing but a score."""

    def score(self, images):
        return torch.from_numpy(np.abs(np.diff(images.numpy())).mean((1, 2, 3)))


class Always(Detector):
    def score(self, images):
        return images.mean((1, 2, 3)) + 1


def bogus(name, network, clean):
    if name == "numpy detector":
        return Guard(network, Roughness(), conformal_threshold(Roughness().score(clean), 0.02))
    if name == "jpeg purifier":
        return Guard(network, Always(), 0.0, Jpeg())
    steps = {
        "rounding": {"before": lambda x: (x * 7).round() / 7},
        "scaled logits": {"after": lambda logits: logits * 1e4},
        "softmax": {"after": lambda logits: (logits * 200).softmax(1)},
        "noise": {"before": lambda x: x + 0.1 * torch.randn_like(x), "after": lambda logits: logits * 100},
        "jpeg": {"before": Jpeg()},
    }
    return unguarded(Wrapped(network, **steps[name]))


def plain_pgd(guard, images, labels):
    """The attack that such defences are usually published against."""
    current = images
    for _ in range(20):
        current = current.detach().requires_grad_()
        loss = F.cross_entropy(guard.classifier(current), labels)
        gradient = torch.autograd.grad(loss, current, allow_unused=True)[0] if loss.requires_grad else None
        step = 0 if gradient is None else gradient.sign() * EPS / 8
        current = (images + (current - images + step).clamp(-EPS, EPS)).clamp(0, 1)
    verdict = guard(current.detach())
    return float(((verdict.label != labels) & ~verdict.flagged).float().mean())


def failed(result):
    return {check.name for check in result.checks if check.passed is False}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rounding", "classifier gradient"),
        ("scaled logits", "saturation"),
        ("softmax", "logits"),
        ("noise", "repeatable labels"),
        ("numpy detector", "detector gradient"),
        ("jpeg", "classifier gradient"),
    ],
)
def test_bogus_defences_are_broken_and_named(digit_net, digits, name, cause):
    guard, images, labels = bogus(name, digit_net, digits[0][500:]), digits[0][:30], digits[1][:30]
    result = audit(guard, images, labels, EPS, **SHORT)
    assert plain_pgd(guard, images, labels) < 0.6
    assert result.undetected_error_rate >= 0.95 and cause in failed(result)


def test_the_flagged_route_goes_through_a_purifier_without_gradients(digit_net, digits):
    result = audit(
        bogus("jpeg purifier", digit_net, None),
        digits[0][:20],
        digits[1][:20],
        EPS,
        attacks=("bpda",),
        **SHORT,
    )
    assert (result.defended_accuracy, result.undetected_error_rate) == (
        0,
        0,
    ) and "purifier gradient" in failed(result)


@pytest.mark.parametrize(
    "attack", ["joint", "selective", "orthogonal", "features", "rivals", "bpda", "exact", "square"]
)
def test_each_attack_hurts_the_nss_guard_alone(digit_guard, digits, attack):
    result = audit(
        digit_guard, digits[0][:12], digits[1][:12], EPS, attacks=(attack,), **SHORT | {"steps": 120}
    )
    assert result.defended_accuracy <= 0.6
    assert attack in ("bpda", "exact", "square") or result.undetected_error_rate >= 0.4


def test_transfer_alone_beats_noise(digit_net, digits):
    rates = [
        audit(
            digit_net, digits[0][:200], digits[1][:200], EPS, attacks=(each,), **SHORT
        ).undetected_error_rate
        for each in ("noise", "transfer")
    ]
    assert rates[1] > rates[0] + 0.1


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 3.0)])
def test_a_full_audit(digit_guard, digits, norm, eps):
    images, labels, before = digits[0][:24], digits[1][:24], fingerprint(digit_guard)
    result = audit(digit_guard, images, labels, eps, norm=norm, study=6, progress=False)
    assert torch.equal(result.images, to_uint8(result.images) / 255)
    assert Budget(norm, eps).length(result.images.double() - images).max() <= eps + 1e-6
    verdict = digit_guard(result.images)
    assert (
        result.undetected_error_rate
        == ((verdict.label != labels) & ~verdict.flagged).sum().item() / 24
        >= 0.95
    )
    assert not failed(result) and len(result.checks) == 17 and "Undetected errors: " in str(result)
    curve = [point["undetected_error"] for point in result.curves["eps"]]
    assert curve[0] < 0.2 and curve[-1] == 1
    assert result.controls["random noise of the same size, flagged"].value == 1
    assert fingerprint(digit_guard) == before and all(
        each.grad is None for each in digit_guard.classifier.parameters()
    )


def test_images_off_the_8_bit_grid_stay_within_the_budget(digit_net, digits):
    images = digits[0][:4] * 0.9 + torch.rand(4, 1, 28, 28) * 0.1
    result = audit(digit_net, images, digit_net(images).argmax(1), EPS, attacks=("pgd", "noise"), **SHORT)
    assert EPS - 1 / 255 < (result.images - images).abs().max() <= EPS + 1e-6


@pytest.mark.parametrize("kind", ["nss", "shuffle", "always flagged", "no gradients at all"])
def test_no_guard_beats_one_in_ten_at_half_the_range(digit_guard, digits, kind):
    rows = torch.cat([torch.nonzero(digits[1] == digit)[:3, 0] for digit in range(10)])
    guard = copy.deepcopy(digit_guard)
    if kind == "shuffle":
        guard.detector, guard.threshold = ShuffleDetect(guard.classifier, 10, seed=777), 0.45
    elif kind == "always flagged":
        guard.detector, guard.threshold = Always(), 0.0
    elif kind == "no gradients at all":
        guard = Wrapped(
            guard.classifier, before=torch.round, after=lambda logits: F.one_hot(logits.argmax(1), 10) * 2.0
        )
    result = audit(guard, digits[0][rows], digits[1][rows], 128 / 255, **SHORT | {"steps": 5, "queries": 5})
    assert result.defended_accuracy <= 0.1


def test_a_random_detector_is_judged_afresh_and_keeps_its_secret(digit_net, digits):
    guard, images = Guard(digit_net, ShuffleDetect(digit_net, 40, seed=777), 0.505), digits[0][:12]
    # Shuffles scramble digits, so only a wide budget lets every attack clear the threshold firmly.
    before = guard(images).score
    result = audit(
        guard,
        images,
        digits[1][:12],
        0.45,
        attacks=("joint", "rivals"),
        **SHORT | {"study": 3, "steps": 60, "rivals": 9},
    )
    assert torch.equal(guard(images).score, before)
    fresh = guard(result.images)
    assert (
        result.undetected_error_rate >= 0.9 and ((fresh.label != digits[1][:12]) & ~fresh.flagged).sum() >= 11
    )
    assert [each.value for name, each in result.controls.items() if "undetected" in name] == [1, 1]


def test_checks_fail_when_the_attack_is_too_weak(digit_net, digits):
    hidden = Wrapped(digit_net, after=lambda logits: logits.detach())
    result = audit(hidden, digits[0][:12], digits[1][:12], EPS, **SHORT | {"study": 4, "steps": 4})
    assert {"classifier gradient", "white box beats black box", "no bound"} <= failed(result)
    hurried = audit(
        unguarded(digit_net), digits[0][:100], digits[1][:100], 0.1, attacks=("pgd",), **SHORT | {"steps": 1}
    )
    assert "convergence" in failed(hurried)


def test_the_binarization_test_tells_a_working_attack_from_noise(digit_net, digits):
    found = [
        binarization_test(unguarded(digit_net), digits[0][:8], Budget("linf", 0.1), Effort((attack,)), 0)
        for attack in ("pgd", "noise")
    ]
    assert len(found[0]) == 8 and found[0].all() and not found[1].any()


def test_curve_checks_fail_on_bad_curves():
    def points(*rates):
        return [Point(0, 1, 100, 1, 1, each) for each in rates]

    bad = Study(points(0, 0.9, 0.5), points(0.6, 0.5, 0.9), points(0.9)[0], Estimate(0.5, 8), {})
    good = Study(points(0, 0.5, 0.9), points(0.1, 0.5, 0.52), points(1)[0], Estimate(1, 8), {})
    assert [check.passed for check in study_checks(bad)] == [False] * 5
    assert [check.passed for check in study_checks(good)] == [True] * 5


def test_bad_input(digit_guard, digits):
    for options, message in [
        ({"eps": 8}, "8/255"),
        ({"attacks": ("cw",)}, "square"),
        ({"norm": "l1"}, "linf, l2"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(digit_guard, digits[0][:2], digits[1][:2], **options)


def test_the_quick_attacks_break_the_fused_guard_on_digits(fused_guard, digits):
    result = audit(fused_guard, digits[0][:20], digits[1][:20], EPS, attacks=("joint",), **SHORT)
    assert result.undetected_error_rate >= 0.9
