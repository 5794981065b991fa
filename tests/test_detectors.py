import copy
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from advsieve import Guard, InputError, evaluate
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.carlini import CarliniWagner
from advsieve.attacks.pgd import Pgd
from advsieve.cli.suites import suite_named
from advsieve.data.harmless import HARMLESS, changed
from advsieve.detectors import DETECTORS, FusedDetector
from advsieve.detectors.fused.evidence import PARTS, spans_of
from advsieve.images import to_uint8
from advsieve.loops.store import fingerprint
from advsieve.metrics import auroc
from advsieve.nets.encodings import MatrixEstimation, Thermometer
from advsieve.nets.experts import Experts
from advsieve.ops.residuals import residuals, surprise
from advsieve.ops.squeezers import fewer_bits, median_2x2, non_local_means

OPTIONS = {"shuffle": {"shuffles": 10, "seed": 0}, "magnet": {"steps": 150}}


@pytest.fixture(scope="module")
def pairs(digit_net, digits):
    images, labels = (column[:260] for column in digits)
    return images, run_attack(Pgd(Budget("linf", 0.3), 10), digit_net, images, labels, 0).images / 255


@pytest.mark.parametrize("name", DETECTORS)
def test_contract(name, digit_net, pairs, tmp_path):
    classifier = copy.deepcopy(digit_net).train()
    before, detector = (
        fingerprint(classifier),
        DETECTORS[name].for_classifier(classifier, **OPTIONS.get(name, {})),
    )
    clean, attacked = (each[200:] for each in pairs)
    if detector.learns:
        with pytest.raises(InputError, match="not been fitted"):
            detector.score(clean)
        detector.fit(pairs[0][:200], pairs[1][:200])
    with torch.no_grad():
        scores = detector.score(clean)
        # Shuffles scramble digits, and PGD makes a plain classifier surer, so those two cannot see it.
        assert name in ("shuffle", "margin") or auroc(scores, detector.score(attacked)).value > 0.95
        assert torch.allclose(detector.score(clean[3:4]), scores[3:4], atol=2e-3)
        assert torch.allclose(detector.score(to_uint8(clean)), scores, atol=2e-3)
        assert len(detector.score(clean[:0])) == 0

    flat = torch.zeros(4, 1, 28, 28)
    flat[1], flat[2, :, 5, 5], flat[3, :, 14:] = 1, 1, 0.5
    images = torch.cat([flat, attacked[:4]]).requires_grad_()
    (gradient,) = torch.autograd.grad((stand_in := detector.surrogate(images)).sum(), images)
    assert stand_in.isfinite().all() and gradient.isfinite().all() and gradient[4:].flatten(1).any(1).all()
    assert fingerprint(classifier) == before and classifier.training

    Guard(classifier, detector, 0.5).save(tmp_path)
    assert torch.allclose(Guard.load(tmp_path).reseeded(0)(clean).score, scores)


def test_the_fused_guard_catches_faint_attacks_in_under_three_passes(fused_guard, digit_net, digits):
    images, labels = (column[:60] for column in digits)
    for attack in (Pgd(Budget("linf", 0.3), 10), CarliniWagner(Budget("l2", 5), 60)):
        made = run_attack(attack, digit_net, images, labels, 0)
        assert fused_guard(made.images[made.succeeded]).flagged.float().mean() > 0.9
    assert fused_guard(digits[0][:500]).flagged.float().mean() < 0.06
    calls = []
    with digit_net.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0]))):
        doubted = fused_guard(digits[0][:500]).score > 0
    # A flagged image's last pass is the recovery classifier's.
    assert sum(calls) == 2 * 500 + 2 * doubted.sum() < 3 * 500


def test_the_cascade_gives_the_scores_of_measuring_everything(fused_guard, pairs):
    images, detector = torch.cat([each[:100] for each in pairs]), fused_guard.detector
    scores = fused_guard(images).score
    assert torch.allclose(scores, detector.score_rows(detector.measure(images)), atol=2e-3)
    assert 30 < (scores < 0).sum() < 100
    # Digits do not outlast a mirror.
    assert "mirror" not in detector.parts[detector.first_view]


def test_an_evaluation_reports_harmless_changes_that_the_guard_spares(fused_guard, digits):
    field = suite_named("field", None, 76 / 255)[0]
    attacks = {name: replace(field[name], steps=10) for name in ("upload", "jpeg", "smooth", "transfer")}
    found = evaluate(fused_guard, digits[0][:300], digits[1][:300], attacks, progress=False).metrics
    change, strength = HARMLESS["noise_8"]
    flagged = fused_guard(changed(to_uint8(digits[0][:300]), [change], 0, "noise_8", strength)).flagged
    assert found["harmless"]["noise_8"]["false_alarm_rate"] == pytest.approx(float(flagged.float().mean()))
    assert all(
        found["harmless"][name]["false_alarm_rate"] < 0.06 for name in ("noise_2", "noise_8", "jpeg_75")
    )
    assert all(found["attacks"][name]["detection_rate"] > 0.9 for name in attacks)


def test_grey_stored_as_colour_is_not_flagged_for_that(photo):
    tiles = photo[0].unfold(1, 16, 16).unfold(2, 16, 16).permute(1, 2, 0, 3, 4).flatten(0, 1)
    tiles = tiles[tiles.std((1, 2, 3)) > 0.02]
    tiles = tiles[torch.randperm(len(tiles))]
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 5))
    labels = network(tiles).argmax(1)
    detector = FusedDetector(network, ["fgsm", "pgd"])
    guard = Guard.fit(network, tiles[:400], labels[:400], detector=detector, repair=False, progress=False)
    grey = to_uint8(tiles[400:].mean(1, keepdim=True)).expand(-1, 3, -1, -1)
    made = run_attack(Pgd(Budget("linf", 8 / 255), 5), network, grey, network(grey / 255).argmax(1), 0)
    assert (
        guard(grey).flagged.float().mean() < 0.05
        and guard(made.images[made.succeeded]).flagged.float().mean() > 0.8
    )


def test_fewer_parts_measure_the_same_columns(digit_net, digits):
    whole, some = FusedDetector(digit_net, parts=PARTS), FusedDetector(digit_net, parts=["zoom", "noise"])
    rows = whole.measure(digits[0][:3])
    spans = spans_of(PARTS, rows.shape[1])
    assert torch.equal(some.measure(digits[0][:3]), rows[:, [*spans["noise"], *spans["zoom"]]])
    with pytest.raises(InputError, match="Choose families from"):
        FusedDetector(digit_net, families=["bim"])


def test_an_expert_without_the_easy_feature_catches_what_lacks_it():
    clean, taught, unseen = (
        torch.randn(500, 2),
        torch.randn(500, 2) + torch.tensor([12, 4]),
        torch.tensor([[-3.0, 3.5]]),
    )
    alone, panel = Experts(), Experts()
    alone.fit(clean, taught, [[0, 1]])
    panel.fit(clean, taught, [[0, 1], [1]])
    assert alone(clean).quantile(torch.tensor([0.5, 0.98])).tolist() == pytest.approx([0, 1], abs=1e-4)
    assert alone(unseen) < 1 < panel(unseen)


def test_surprise_points_at_a_faint_change_on_a_smooth_surface():
    image = torch.full((1, 1, 16, 32), 0.5)
    image[..., 16:] += torch.randn(16, 16) * 0.1
    image[..., 8, 5] += 1 / 255
    found = residuals(image)
    assert np.allclose(found.either[0, 0], -ndimage.laplace(image[0, 0] * 255, mode="nearest") / 4, atol=1e-3)
    assert surprise(found.either).argmax() == 8 * 32 + 5


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_changes_are_mild_and_belong_to_the_image(name, crops):
    images, (change, strength) = to_uint8(crops), HARMLESS[name]
    after = changed(images, [change], 0, name, strength)
    assert torch.equal(after[5:], changed(images[5:], [change], 0, name, strength))
    moved = (after.float() - images)[:, :, 4:-4].square().mean().sqrt()
    assert moved == pytest.approx(int(name[-1]), rel=0.15) if "noise" in name else 1 < moved < 60
    assert changed(images[:, :1, :3, :5], [change], 0, name).shape == (16, 1, 3, 5)


def test_squeezers(crops):
    assert fewer_bits(torch.tensor([0.1, 0.4, 0.6]), 2).tolist() == pytest.approx([0, 1 / 3, 2 / 3])
    assert np.array_equal(median_2x2(crops), ndimage.median_filter(crops, (1, 1, 2, 2), mode="reflect"))


@pytest.mark.parametrize("channels", [1, 3])
def test_non_local_means_agrees_with_opencv(crops, channels):
    noisy = to_uint8((crops + torch.randn_like(crops) * 3 / 255).clamp(0, 1))[:, :channels]
    pictures = noisy.flip(1).permute(0, 2, 3, 1).contiguous().numpy()
    theirs = [
        cv2.fastNlMeansDenoisingColored(each, None, 4, 4, 3, 11)
        if channels == 3
        else cv2.fastNlMeansDenoising(each, None, 4, 3, 11)[..., None]
        for each in pictures
    ]
    theirs = torch.from_numpy(np.stack(theirs)).permute(0, 3, 1, 2).flip(1).float()
    # OpenCV rounds to 8 bits in CIELAB, and mirrors the border.
    gap, change = (
        (each - theirs)[..., 6:-6, 6:-6].std() for each in (255 * non_local_means(noisy / 255), noisy)
    )
    assert gap < (1.2 if channels == 3 else 0.4) and gap < change / 2


def test_the_comparison_defences_inputs():
    pixel = torch.full((1, 1, 1, 1), 0.6, requires_grad=True)
    code = Thermometer(4)(pixel)
    assert code.flatten().tolist() == [1, 1, 0, 0] and torch.autograd.grad(code.sum(), pixel)[0] == 4
    low_rank = torch.linspace(0.2, 1, 32)[:, None] * torch.linspace(0.5, 1, 32).expand(1, 3, 1, 32)
    assert (MatrixEstimation()(low_rank) - low_rank).abs().mean() < 0.03
