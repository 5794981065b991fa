import copy
from pathlib import Path

import pytest
import torch
from commands import QUIET, advsieve, convnet, evaluate, save
from torch import nn

from advsieve import Budget, Guard, InputError, audit, harden
from advsieve.art import as_classifier
from advsieve.attacks.base import run_attack
from advsieve.attacks.pgd import Pgd
from advsieve.cli.main import launch
from advsieve.guard.companion import least_lead
from advsieve.loops.runtime import Runtime
from advsieve.loops.store import fingerprint
from advsieve.nets.convnet import ConvNet
from advsieve.training.fit import train
from advsieve.training.hardening import OverfittingWatch
from advsieve.training.modules import ClassifierModule
from advsieve.training.muon import orthogonalised
from advsieve.training.recipe import Hardening, Recipe

EPS = 0.15


def test_hardening_resists_the_audit_and_rejecting_helps(digit_splits, digits):
    network = convnet((8, 16, 32), contrast=20)
    data = digit_splits.train.load()[1:], digit_splits.defence.load(32)[1:]
    runtime = Runtime("cpu", precision="32-true", progress=False)
    train(
        runtime,
        ClassifierModule(network, Recipe(5, 32, 0.2, one_cycle=True), hardening=Hardening(2, 3), eps=0.3),
        *data,
    )
    guard = Guard.fit(
        network, digits[0][400:], digits[1][400:], 0.3, 0.1, detector="margin", repair=False, progress=False
    )
    images, labels = (column[:100] for column in digits)
    effort = {"steps": 20, "rivals": 2, "study": 0, "progress": False}
    result = audit(guard, images, labels, 0.3, attacks=("joint", "pgd", "restarts"), **effort)
    assert result.undetected_error_rate < min(0.25, 0.7 * (1 - result.defended_accuracy))
    assert (
        result.defended_accuracy
        <= audit(guard, images, labels, 0.3, attacks=("joint",), **effort).defended_accuracy - 0.02
    )
    assert torch.equal(guard(images).score, -network(images).topk(2).values.diff()[:, 0].abs())


def left_right(network, images, labels):
    attacked = run_attack(Pgd(Budget("linf", EPS), 20), network, images, labels, 0).images / 255
    return (network(attacked).argmax(1) == labels).float().mean()


@pytest.fixture(scope="module")
def robust(digit_net, digit_splits):
    return harden(digit_net, *digit_splits.train.load()[1:], EPS, epochs=3, rate=0.1, progress=False)


def test_one_step_training_hardens_a_copy(robust, digit_net, digits):
    images, labels = (column[:200] for column in digits)
    assert left_right(digit_net, images, labels) < 0.3 and left_right(robust, images, labels) > 0.55


def test_orthogonalising_evens_out_the_singular_values():
    left, _, right = torch.linalg.svd(matrix := torch.randn(40, 12) * torch.linspace(1, 5, 12), False)
    values = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(values, values.diag().diag(), atol=1e-4) and (values.diag() - 1).abs().max() < 0.35


def test_muon_learns_faster_than_plain_sgd(digit_splits, digits):
    def accuracy(muon):
        network, data = convnet((8, 16, 32)), digit_splits.train.load(1024)[1:]
        learner = ClassifierModule(network, Recipe(2, 64, 0.2, one_cycle=True, muon=muon))
        train(Runtime("cpu", precision="32-true", progress=False), learner, data, data)
        return (network(digits[0]).argmax(1) == digits[1]).float().mean()

    assert accuracy(0.2) > accuracy(0) + 0.05


@pytest.mark.parametrize("overfit", [[2], [3], [1, 2, 3]])
def test_catastrophic_overfitting_is_noticed_and_never_shipped(digit_net, digit_splits, overfit, capsys):
    steps, weights = [], []

    class Collapsing(ClassifierModule):
        def _log(self, split, measures, count):
            if "pgd_accuracy" in measures:
                steps.append(self.attack_steps)
                weights.append(fingerprint(self.network.state_dict()))
                left = 0.0 if self.current_epoch + 1 in overfit else 0.9 - 0.1 * self.current_epoch
                measures = {"pgd_accuracy": left}
            super()._log(split, {"fgsm_accuracy": 0.9} if "fgsm_accuracy" in measures else measures, count)

    network, data = copy.deepcopy(digit_net), digit_splits.train.load(32)[1:]
    learner = Collapsing(network, Recipe(3, 32, 0.01), hardening=Hardening(average=0.5), eps=EPS)
    if len(overfit) == 3:
        with pytest.raises(InputError, match="not robust"):
            train(Runtime("cpu", progress=False), learner, data, data)
        return
    train(Runtime("cpu", precision="32-true", progress=False), learner, data, data)
    assert f"overfitting in epoch {overfit[0]}" in capsys.readouterr().out and len(set(weights)) == 3
    assert steps == ([1, 1, 3] if overfit == [2] else [1, 1, 1])
    assert fingerprint(network.state_dict()) == weights[2 if overfit == [2] else 0]
    assert any(isinstance(each, OverfittingWatch) for each in learner.trainer.callbacks)


def test_the_least_lead_gives_up_no_more_than_is_allowed():
    # The companion is wrong at the leads 3 and 1.
    logits = torch.tensor([[4.0, 0], [0, 3], [2, 0], [0, 1], [0.5, 0]])
    labels, right = torch.zeros(5).long(), torch.ones(5).bool()
    assert [least_lead(logits, labels, right, share) for share in (0, 0.2, 0.4)] == [3, 1, 0]


@pytest.fixture(scope="module")
def mixed_guard(digit_net, robust, digit_splits):
    _, images, labels = digit_splits.calibration.load()
    options = {"detector": "nss", "repair": False, "progress": False}
    guard = Guard.fit(digit_net, images, labels, EPS, companion=robust, give_up=0.005, **options)
    # On digits it is as accurate as the classifier, and would decide everywhere.
    guard.companion.lead = 1.0
    return guard


def test_a_companion_decides_where_it_is_sure(mixed_guard, robust, digit_net, digits, tmp_path):
    images, labels = digits
    assert mixed_guard.about["companion"]["mixed_accuracy"]["value"] > 0.95
    verdict, top = mixed_guard(images), robust(images).topk(2)
    decides = (-top.values.diff()[:, 0] > mixed_guard.companion.lead) | verdict.flagged
    assert torch.equal(verdict.label, torch.where(decides, top.indices[:, 0], digit_net(images).argmax(1)))
    assert 0.5 < decides.float().mean() < 1
    assert (verdict.label == labels).float().mean() > (
        verdict.classifier_label == labels
    ).float().mean() - 0.02
    assert as_classifier(mixed_guard).predict(images.numpy()).argmax(1).tolist() == verdict.label.tolist()
    mixed_guard.save(tmp_path)
    assert torch.equal(Guard.load(tmp_path)(images).label, verdict.label)


def test_the_audit_finds_a_mix_no_more_robust_than_its_companion(mixed_guard, robust, digits):
    images, labels = (column[:40] for column in digits)
    effort = {"steps": 20, "rivals": 2, "queries": 20, "study": 0, "progress": False}
    mix, alone = (audit(each, images, labels, EPS, **effort) for each in (mixed_guard, robust))
    assert 0.3 < mix.defended_accuracy <= alone.defended_accuracy and mix.undetected_error_rate > 0.1
    weak = audit(mixed_guard, images, labels, EPS, attacks=("noise",), **effort)
    verdicts = [{check.name: check.passed for check in each.checks} for each in (mix, weak)]
    assert [each["no more robust than its companion"] for each in verdicts] == [True, False]


def test_a_companion_that_cannot_judge_flags_and_a_wrong_one_is_refused(mixed_guard, digit_net, digits):
    broken = copy.deepcopy(mixed_guard)
    nn.init.constant_(broken.companion.network.head.bias, torch.nan)
    assert broken(digits[0][:4]).flagged.all() and broken.flag(digits[0][:4]).all()
    for options, message in [
        ({"companion": ConvNet(1, 3, [4])}, "3 classes"),
        ({"give_up": 0.1}, "there is none"),
    ]:
        with pytest.raises(InputError, match=message):
            Guard.fit(digit_net, digits[0][:80], digits[1][:80], progress=False, **options)


_OWN = """
from torch import nn
from advsieve.nets.convnet import ConvNet

class Net(ConvNet):
    def __init__(self):
        super().__init__(1, 10, (8, 16, 32))

class Other(Net):
    pass
"""


@pytest.mark.parametrize("kind", ["hardened", "mixed", "brought"])
def test_the_experiments_take_a_users_folder_and_network(kind, digit_net, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at in range(200):
        save(f"in/{int(digits[1][at])}/{at}.png", digits[0][at])
    Path("own_digits.py").write_text(_OWN)
    weights = Path(__file__).with_name("digit_net.safetensors")
    own = {
        "hardened": ["experiment=hardened", "classifier.training.epochs=1"],
        "mixed": ["experiment=mixed", "detector=nss", "companion.training.epochs=1"],
        "brought": [
            "experiment=mixed",
            "detector=nss",
            "companion.name=own_digits:Other",
            f"companion.weights={weights}",
        ],
    }[kind]
    given = ["data_dir=in", "classifier.name=own_digits:Net"]
    launch(
        "train",
        [
            *QUIET,
            *given,
            *own,
            "dataset=folder",
            f"classifier.weights={weights}",
            "false_alarm=0.1",
            "output_dir=out",
        ],
    )
    from own_digits import Net, Other

    if kind == "brought":
        with pytest.raises(InputError, match="companion of your own"):
            Guard.load("out/guard", Net())
    guard = Guard.load("out/guard", Net(), companion=Other() if kind == "brought" else None)
    networks = guard.classifier, guard.companion and guard.companion.network
    same = [each and torch.equal(each.head.weight, digit_net.head.weight) for each in networks]
    assert same == {"hardened": [False, None], "mixed": [True, False], "brought": [True, True]}[kind]
    assert guard.provenance.accuracy["value"] > 0.8
    if kind == "brought":
        options = "--classifier", "own_digits:Net", "--companion", "own_digits:Other"
        assert advsieve("scan", "in/0", "--guard", "out/guard", *options) in (0, 1)
        metrics, _ = evaluate(
            tmp_path / "judged", "guard=out/guard", *given, "+companion.name=own_digits:Other", "limit=4"
        )
        assert metrics["setup"]["companion"]
