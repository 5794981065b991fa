import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from advsieve import InputError
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.images import to_uint8


@dataclass
class Scripted:
    change: object
    budget: Budget
    targeted: bool = False

    def __call__(self, target, images, labels, generators):
        return self.change(images)


@pytest.mark.parametrize(
    "budget", [Budget("linf", 0.3), Budget("linf", 0), Budget("l2", 2.0), Budget("l2", 0.02)]
)
@pytest.mark.parametrize("targeted", [False, True])
def test_contract(digit_net, digits, budget, targeted):
    images, labels = digits[0][:24], digits[1][:24]
    attack = Pgd(budget, 8, targeted=targeted)
    result = run_attack(attack, digit_net, images, labels, seed=0)
    assert result.images.dtype == torch.uint8
    assert (
        budget.length(result.images.double() / 255 - to_uint8(images).double() / 255).max()
        <= budget.eps + 1e-6
    )
    given = digit_net(result.images / 255).argmax(1)
    assert torch.equal(
        result.succeeded, result.eligible & (given == result.targets if targeted else given != labels)
    )
    assert (result.targets != labels).all()
    assert result.succeeded.float().mean() > 0.4 if budget.eps > 0.1 else not result.succeeded.any()
    assert all(parameter.grad is None for parameter in digit_net.parameters())


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_pgd_reaches_a_linear_models_optimum(norm):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    budget = Budget(norm, 8 / 255 if norm == "linf" else 0.5)
    images, direction = (
        torch.full((1, 1, 8, 8), 0.5),
        (model[1].weight[1] - model[1].weight[0]).detach().view(1, 1, 8, 8),
    )
    best = direction.sign() if norm == "linf" else direction / direction.norm()
    moved = Pgd(budget, 40, travel=10)(model, images, torch.tensor([0]), [np.random.default_rng(0)])
    assert torch.allclose(moved, images + budget.eps * best, atol=1e-3)


def test_agrees_with_art(digit_net, digits, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    images, labels, eps = digits[0][:100], digits[1][:100], 24 / 255
    model = PyTorchClassifier(
        copy.deepcopy(digit_net),
        nn.CrossEntropyLoss(),
        (1, 28, 28),
        10,
        clip_values=(0, 1),
        device_type="cpu",
    )
    theirs = FastGradientMethod(model, eps=eps).generate(images.numpy(), labels.numpy())
    ours = run_attack(Pgd(Budget("linf", eps), 1, 1, False), digit_net, images, labels, 0)
    assert (ours.images == to_uint8(torch.from_numpy(theirs))).float().mean() > 0.999

    theirs = ProjectedGradientDescent(model, eps=eps, eps_step=eps / 4, max_iter=10, verbose=False).generate(
        images.numpy(), labels.numpy()
    )
    ours = run_attack(Pgd(Budget("linf", eps), 10, 2.5, False), digit_net, images, labels, 0)
    fooled = (digit_net(torch.from_numpy(theirs)).argmax(1) != labels) & ours.eligible
    assert 10 < fooled.sum() <= ours.succeeded.sum() + 2


def test_very_confident_logits_do_not_stop_the_attack(digit_net, digits):
    sure = copy.deepcopy(digit_net)
    sure.head.register_forward_hook(lambda module, inputs, logits: logits * 1000)
    result = run_attack(Pgd(Budget("linf", 0.3), 10), sure, digits[0][:20], digits[1][:20], 0)
    assert torch.equal(result.succeeded, result.eligible)


def test_randomness_belongs_to_the_image(digit_net, digits):
    attack, (images, labels) = Pgd(Budget("linf", 0.1), 1, targeted=True), (column[:12] for column in digits)
    whole, part = (
        run_attack(attack, digit_net, images, labels, 0),
        run_attack(attack, digit_net, images[7:], labels[7:], 0),
    )
    assert torch.equal(whole.images[7:], part.images) and torch.equal(whole.targets[7:], part.targets)
    assert not torch.equal(whole.targets, run_attack(attack, digit_net, images, labels, 1).targets)


def test_class_zero_is_a_target(digit_net, digits):
    images, labels = (column[digits[1] != 0][:10] for column in digits)
    result = run_attack(
        Pgd(Budget("linf", 0.3), 20, targeted=True), digit_net, images, labels, 0, torch.zeros_like(labels)
    )
    assert (digit_net(result.images / 255).argmax(1) == 0).all()


def test_rounding_and_the_budget(digit_net, digits):
    images, labels = torch.full((2, 1, 28, 28), 100 / 255), digits[1][:2]

    def levels(change, budget):
        return (
            run_attack(Scripted(lambda x: x + change, budget), digit_net, images, labels, 0)
            .images.unique()
            .tolist()
        )

    assert levels(0.4 / 255, Budget("linf", 1)) == [100]
    assert levels(8 / 255, Budget("linf", float(np.float32(8 / 255)))) == [108]
    assert levels(0.9, Budget("linf", 0.03)) == [107]
    assert levels(2.6 / 255, Budget("l2", 28 * 2.6 / 255)) == [102]


def test_faulty_classifiers_are_named(digit_net, digits):
    attack, images, labels = Pgd(Budget("linf", 0.1), 1), digits[0][:4], digits[1][:4]
    with pytest.raises(InputError, match="softmax"):
        run_attack(attack, nn.Sequential(digit_net, nn.Softmax(1)), images, labels, 0)
    with pytest.raises(InputError, match="10 classes"):
        run_attack(attack, digit_net, images, labels + 10, 0)
