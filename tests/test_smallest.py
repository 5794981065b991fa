"""The smallest attack, and the audit where the truth is known."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import advsieve as command, save, tables
from safetensors.torch import load_file
from torch import nn

from advsieve import InputError, audit, smallest_attack
from advsieve.adaptive.ledger import UNDETECTED, WRONG
from advsieve.adaptive.scout import waves
from advsieve.images import to_uint8
from benchmarks.autoattack import counting, verified_network


def linear_case(norm):
    """A model, images that stay clear of black and white, labels, and the exact distances."""
    network, images = nn.Sequential(nn.Flatten(), nn.Linear(192, 7)), 0.3 + 0.4 * torch.rand(40, 3, 8, 8)
    images = to_uint8(images) / 255
    logits, weights = network(images).detach(), network[1].weight.detach()
    labels = logits.argmax(1)
    slopes = (weights[labels, None] - weights).norm(1 if norm == "linf" else 2, dim=2)
    return network, images, labels, ((logits.amax(1, True) - logits) / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_linear_models_distances_are_found(norm):
    network, images, labels, exact = linear_case(norm)
    off_grid = smallest_attack(network, images + 1e-5, labels, norm)
    assert torch.allclose(off_grid.distance, exact, rtol=0.01, atol=1e-4)
    found = smallest_attack(network, images, labels, norm)
    assert torch.equal(found.images, to_uint8(found.images) / 255)
    assert (network(found.images).argmax(1) != labels).all()
    lengths = (found.images - images).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1)
    assert torch.allclose(lengths, found.distance, atol=1e-6)
    if norm == "linf":
        assert torch.equal((255 * found.distance).round(), (255 * exact).ceil())
    else:
        assert ((exact <= found.distance) & (found.distance < exact + 0.015)).all()


def test_errors_need_no_change_and_a_constant_model_has_none():
    network, images, labels, _ = linear_case("linf")
    found = smallest_attack(network, images, (labels + 1) % 7)
    assert not found.distance.any() and torch.equal(found.images, images)
    nn.init.zeros_(network[1].weight)
    assert smallest_attack(network, images[:2], network(images[:2]).argmax(1), steps=2).distance.isinf().all()
    with pytest.raises(InputError, match="linf or l2"):
        smallest_attack(network, images, labels, "l1")


def test_a_guard_takes_more_to_fool_than_its_classifier(fused_guard, digits):
    images, labels = (column[:6] for column in digits)
    guarded, bare = (
        smallest_attack(each, images, labels, steps=10) for each in (fused_guard, fused_guard.classifier)
    )
    assert fused_guard(guarded.images).undetected_errors(labels).all()
    assert (guarded.distance >= bare.distance).all() and guarded.distance.mean() > bare.distance.mean()


@pytest.mark.parametrize(("name", "proved", "best"), [("adv", 0.485, 0.5), ("mix4", 0.565, 0.575)])
def test_the_audit_lands_in_the_proved_bracket_with_few_passes(real_data, name, proved, best):
    network = verified_network(real_data / f"verified/cifar_cnn_a_{name}.safetensors")
    data = load_file(real_data / "verified/cifar_images.safetensors")
    with counting(network) as passes:
        result = audit(network, data["images"], data["labels"], 2 / 255, progress=False)
    assert proved <= result.defended_accuracy <= best and sum(passes) < 300 * 200
    assert all(check.passed for check in result.checks)
    distance = smallest_attack(network, data["images"], data["labels"]).distance
    assert proved <= int((distance > 2.5 / 255).sum()) / 200 <= best


_MODELS = """
import torch
from advsieve.nets.convnet import ConvNet

def plain():
    return ConvNet(1, 10, (8, 16, 32))

class Masked(ConvNet):
    def __init__(self):
        super().__init__(1, 10, (8, 16, 32))

    def forward(self, images):
        return super().forward(images).detach()
"""


@pytest.fixture
def pictures(saved_guard, digits):
    """Twelve digits in class folders, the last of them in the wrong one, and the options for a bare model."""
    for at, label in enumerate([*digits[1][:11].tolist(), (int(digits[1][11]) + 1) % 10]):
        save(f"in/{label}/{at}.png", digits[0][at])
    Path("audited.py").write_text(_MODELS)
    return "--weights", Path(__file__).with_name("digit_net.safetensors"), "--queries", 10, "--output", "out"


def test_the_command_audits_a_bare_model_and_gates_on_it(pictures, capsys):
    bare = "audit", "in", "--classifier", "audited:plain", *pictures
    assert command(*bare, "--eps", "76/255", "--fail-above", "0.5") == 1
    ladder, metrics = tables(Path("out"))["ladder"], json.loads(Path("out/metrics.json").read_text())
    rates = [row["wrong"] for row in ladder.values()]
    assert rates[0] == 1 / 12 and rates[1] <= rates[2] < rates[3] == 1 and len(rates) == 4
    assert metrics["smallest"]["curve"][0] == {"eps": 0, "accuracy": 11 / 12}
    assert (
        metrics["smallest"]["curve"][-1]["accuracy"] == 0 and "First answer: Of 11" in capsys.readouterr().err
    )
    page = Path("out/report.html").read_text()
    assert (
        page.index("attacker knows more") < page.index(metrics["setup"]["weights_sha256"])
        and "audited:plain" in page
    )
    assert command(*bare, "--eps", "1/255", "--fail-above", "0.5") == 0


def test_a_failed_check_never_passes_the_gate(pictures, capsys):
    files = sorted(Path("in").rglob("*.png"))[:3]
    masked = "audit", *files, "--classifier", "audited:Masked", *pictures, "--eps", "1/255"
    assert command(*masked, "--fail-above", "0.9") == 1 and "could hide more" in capsys.readouterr().out
    assert command(*masked) == 0


def test_the_command_climbs_the_whole_ladder_on_a_guard(pictures):
    assert command("audit", "in", "--guard", "guard", *pictures[2:], "--limit", 2) == 0
    rates = [row["wrong and not flagged"] for row in tables(Path("out"))["ladder"].values()][1:]
    assert len(rates) == 5 and rates == sorted(rates) and rates[2] == 0 and rates[-1] == 1
    attacks = json.loads(Path("out/metrics.json").read_text())["attacks"]
    assert attacks["adaptive"]["auroc"] is None and attacks["pgd"]["auroc"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in", "Say what to audit"),
        ("in --guard guard --size 28", "no effect"),
        ("in --guard guard --eps 8", "8/255"),
        ("in --guard guard --fail-above 5", "0.1 or 10%"),
        ("absent --guard guard", "does not exist"),
        ("in --classifier audited:plain", "--unlabelled"),
    ],
)
def test_mistakes_in_the_command(pictures, capsys, arguments, message):
    assert command("audit", *arguments.split()) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(("harm", "size"), [(0, 0), (WRONG, 6), (UNDETECTED, 8)])
def test_a_fall_widens_the_next_wave_even_if_it_is_flagged(harm, size):
    gaps = torch.tensor([0.1, 0.2, 0.25, 0.3, 0.31, 0.32, 0.33, 0.34, 0.4, 0.44, 0.5, 0.59, 0.9])
    found = waves(ledger := SimpleNamespace(gaps=gaps[:, None], harm=torch.zeros(13)))
    assert next(found).sum() == 4
    ledger.harm[3] = harm
    assert sum(each.sum() for each in found) == size
