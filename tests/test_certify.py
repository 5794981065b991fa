import json

import numpy as np
import pytest
import torch
from commands import QUIET, advsieve
from scipy import stats
from torch import nn

from advsieve import Guard, InputError, certify, evaluate
from advsieve.nets.adapter import predict
from advsieve.smoothing.bounds import exceeds, lower_bound
from advsieve.smoothing.classifier import Smoothed


def halves(distances):
    """A linear model, and images on the side of class 1 at these L2 distances from its boundary."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 1))
    network[1].weight.data.fill_(0.25)
    network[1].bias.data.fill_(-2)
    return network, (0.5 + torch.as_tensor(distances)[:, None, None, None] / 4).expand(-1, 1, 4, 4)


def test_radii_lie_just_under_a_linear_models_distances():
    distances = torch.linspace(-0.45, 0.45, 90)
    found = certify(*halves(distances), denoiser=None, draws=4000, seed=0)
    sure = distances.abs() > 0.05
    assert torch.equal(found.label[sure], (distances[sure] > 0).long())
    assert (found.radius <= distances.abs()).all() and (found.radius > distances.abs() - 0.07).all()
    assert found.label[44] == found.label[45] == -1 and found.radius[44] == 0


@pytest.mark.parametrize("radius", [None, 0.25])
def test_false_certificates_are_no_commoner_than_alpha(radius):
    found = certify(*halves([0.2499] * 1500), radius=radius, alpha=0.1, denoiser=None, draws=150, seed=0)
    assert 0 < (found.radius > 0.2499).float().mean() < 0.11


@pytest.mark.parametrize("chance", [0.5, 0.8413, 0.977])
def test_stopping_after_any_draw_errs_at_most_alpha(chance):
    alive, erred = np.ones(1), 0.0
    for draws in range(1, 1001):
        alive = np.convolve(alive, [1 - chance, chance])
        stops = exceeds(np.arange(draws + 1), draws, chance, 0.001)
        erred, alive = erred + alive[stops].sum(), alive * ~stops
    assert 0.0002 < erred <= 0.001


def test_the_bound_is_clopper_and_pearsons():
    wanted = [
        stats.binomtest(wins, 50, alternative="greater").proportion_ci(0.99).low for wins in (0, 31, 50)
    ]
    assert lower_bound(np.array([0, 31, 50]), 50, 0.01) == pytest.approx(wanted)


def test_a_radius_is_settled_in_few_draws_which_are_all_counted():
    network, images = halves([1.5, -1.5, 0.45, 0.1, 0.0])
    passes = []
    network.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    found = certify(network, images, radius=0.25, denoiser=None, seed=0)
    assert found.label.tolist() == [1, 0, 1, -1, -1] and found.radius.tolist() == [0.25] * 3 + [0] * 2
    assert found.draws.sum() == sum(passes) and found.draws[[0, 1, 4]].max() < 60 and found.draws.max() < 250
    assert certify(network, images[:1], radius=0.8, denoiser=None).radius >= 0.8


def test_radii_agree_with_arts_smoothing(digit_net, digits):
    pytest.importorskip("statsmodels")
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    images = digits[0][:12]
    peer = PyTorchRandomizedSmoothing(
        digit_net, nn.CrossEntropyLoss(), (1, 28, 28), 10, sample_size=31, scale=0.25, device_type="cpu"
    )
    np.random.seed(0)
    labels, radii = peer.certify(images.numpy(), 969, batch_size=256)
    found, sure = certify(digit_net, images, denoiser=None, seed=0), radii > 0.05
    assert sure.sum() > 6 and np.array_equal(found.label[sure], labels[sure])
    assert np.abs(found.radius.numpy() - radii).mean() < 0.03


def test_noise_is_fresh_unless_it_is_seeded():
    case = halves([0.2] * 8)

    def radii(**options):
        torch.manual_seed(0)
        return certify(*case, denoiser=None, draws=200, **options).radius.tolist()

    assert radii() != radii() and radii(seed=1) == radii(seed=1) != radii(seed=2) and len(set(radii())) > 1


def test_a_denoiser_comes_before_the_classifier(digit_net, digits):
    network, images = halves([0.3])
    assert certify(network, images, denoiser=lambda each: 1 - each, draws=200).label == 0
    assert certify(network, images, denoiser=nn.Dropout(1.0), draws=200).label == 1
    images, labels = (column[:200] for column in digits)
    bare, behind = (
        (Smoothed(digit_net, 0.5, each)(images).argmax(1) == labels).float().mean() for each in (None, "bm3d")
    )
    assert behind > bare + 0.1


def test_logits_that_are_not_numbers_prove_nothing():
    network, images = halves([1.0])
    network[1].bias.data.fill_(torch.nan)
    for radius in (None, 0.1):
        assert [each.item() for each in certify(network, images, radius=radius, draws=50)[:2]] == [-1, 0]
    assert len(certify(network, images[:0]).label) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0}, "such as 0.25"),
        ({"sigma": 64}, "such as 0.25"),
        ({"alpha": 0.999}, "such as 0.001"),
        ({"radius": float("nan")}, "L2 length"),
        ({"radius": 3}, "Raise sigma"),
        ({"radius": 0.25, "draws": 30}, "30 draws could not"),
        ({"draws": 0}, "draws must"),
        ({"denoiser": "nlm"}, "'bm3d', None"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        certify(*halves([0.3]), **options)


def test_a_trained_guard_certifies_with_its_noise_tuned_copy(project, digits):
    guard, images = Guard.load("trained/guard"), digits[0][:6]
    whole, copy, bare = (
        certify(each, images, draws=60, seed=0) for each in (guard, guard.noise_tuned, guard.classifier)
    )
    assert all(map(torch.equal, whole, copy, strict=True)) and whole.radius.max() > 0.2
    assert not torch.equal(guard.noise_tuned(images), guard.classifier(images))
    guard.noise_tuned = None
    assert all(map(torch.equal, certify(guard, images, draws=60, seed=0), bare, strict=True))


def test_the_suite_draws_what_certify_proves_and_no_attack_breaks_it(project, tmp_path):
    small = [f"suite.certification.{each}" for each in ("draws=100", "steps=4", "attack_draws=2", "votes=40")]
    assert not advsieve(
        "evaluate",
        *QUIET,
        "guard=trained/guard",
        "suite=certified",
        "limit=16",
        *small,
        f"output_dir={tmp_path}",
    )
    section = json.loads((tmp_path / "metrics.json").read_text())["certified"]
    shares = [each["certified"]["value"] for each in section["curve"]]
    attacked = [each for each in section["curve"] if "attacked" in each]
    # 90 unanimous votes prove 1.45 σ.
    assert shares == sorted(shares, reverse=True) and shares[4] > 0.3 and shares[6] == 0
    assert all(
        each["attacked"]["value"] >= each["certified"]["value"] and not each["broken"] for each in attacked
    )
    assert "noise-tuned" in (tmp_path / "report.html").read_text()
    assert attacked[0]["linf"] == pytest.approx(0.25 / 28)


def test_the_suites_attack_finds_what_lies_within_its_radius():
    network, images = halves([0.12, 0.37, 0.7, 0.7])
    images = (images * 255).round() / 255
    found = evaluate(network, images, predict(network, images), "certified", progress=False).metrics
    attacked = [each for each in found["certified"]["curve"] if "attacked" in each]
    assert [each["attacked"]["value"] for each in attacked] == [0.75, 0.5]
    assert attacked[0]["certified"]["value"] == 0.75
