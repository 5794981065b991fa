import copy
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

from advsieve import InputError
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.carlini import CarliniWagner
from advsieve.attacks.deepfool import DeepFool
from advsieve.attacks.evolution import Evolution
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.square import Square
from advsieve.cli.build import METHODS
from advsieve.images import to_uint8


@dataclass
class Scripted:
    change: object
    budget: Budget
    targeted: bool = False

    def __call__(self, target, images, labels, generators):
        return self.change(images)


ATTACKS = {
    "pgd": lambda budget, targeted: Pgd(budget, 8, targeted=targeted),
    "cw": lambda budget, targeted: CarliniWagner(budget, 50, targeted=targeted),
    "deepfool": lambda budget, targeted: DeepFool(budget, rivals=2),
    "square": lambda budget, targeted: Square(budget, 400 if budget.eps > 0.1 else 5, targeted),
    "evolution": lambda budget, targeted: Evolution(budget, 20, 40, min(budget.eps, 0.05) or 1, 10, targeted),
    "art": lambda budget, targeted: import_module("advsieve.art").ArtAttack(
        budget,
        "ProjectedGradientDescent",
        {"eps_step": budget.eps / 3 or 1.0, "max_iter": 8, "num_random_init": 1},
        targeted=targeted,
    ),
}


def test_the_contract_covers_every_method():
    # These two are in test_threats.py, as one has a single norm and the other needs a second network.
    assert {*ATTACKS, "rays", "transfer"} == set(METHODS)


@pytest.mark.parametrize(
    "budget", [Budget("linf", 0.4), Budget("linf", 0), Budget("l2", 6.0), Budget("l2", 0.02)], ids=str
)
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("method", ATTACKS)
def test_contract(digit_net, digits, method, budget, targeted):
    images, labels = digits[0][:8], digits[1][:8]
    # DeepFool is nearest in L2, so it moves a few pixels far.
    budget = Budget("linf", 1.0) if method == "deepfool" and budget.eps == 0.4 else budget
    attack = ATTACKS[method](budget, targeted)
    result, targeted = run_attack(attack, digit_net, images, labels, seed=0), attack.targeted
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
    # Without gradients, reaching a given class takes far more queries than a test can spend.
    least = 0 if targeted and method in ("square", "evolution") else 0.4
    assert result.succeeded.float().mean() > least if budget.eps > 0.1 else not result.succeeded.any()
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


def test_agrees_with_art(digit_net, digits):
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


@pytest.mark.parametrize(
    "attack",
    [
        Pgd(Budget("linf", 0.1), 1, targeted=True),
        Square(Budget("linf", 0.1), 9, True),
        Evolution(Budget("linf", 0.1), 4, 2, targeted=True),
    ],
)
def test_randomness_belongs_to_the_image(digit_net, digits, attack):
    images, labels = (column[:12] for column in digits)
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


@pytest.mark.parametrize(
    ("make", "norm", "confidence"),
    [
        (DeepFool, "l2", 0),
        (CarliniWagner, "l2", 0),
        (CarliniWagner, "linf", 0),
        (lambda budget: CarliniWagner(budget, confidence=2), "l2", 2),
    ],
)
def test_minimal_attacks_find_a_linear_models_distance(make, norm, confidence):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), torch.full((1, 1, 8, 8), 128 / 255)
    normal = torch.randn(64)
    model[1].weight.data = torch.stack([normal, torch.zeros(64)])
    model[1].bias.data = torch.tensor([1 - normal @ images.flatten(), 0]) + 1
    budget = Budget(norm, 1.0, rounded=False)
    result = run_attack(make(budget), model, images, torch.tensor([0]), 0)
    exact = (1 + confidence) / normal.norm(2 if norm == "l2" else 1)
    assert result.succeeded and 1 <= budget.length(result.images - images) / exact < 1.12


def test_an_unbounded_attack_is_reported_as_out_of_budget(digit_net, digits):
    near, far = (
        run_attack(DeepFool(Budget("l2", eps)), digit_net, digits[0][:8], digits[1][:8], 0)
        for eps in (0.05, 20)
    )
    assert torch.equal(near.out_of_budget, near.eligible) and not near.succeeded.any()
    assert torch.equal(far.succeeded, far.eligible) and not far.out_of_budget.any()


def test_l1_pgd_spreads_over_many_pixels_and_can_stay_unrounded(digit_net, digits):
    budget = Budget("l1", 60, rounded=False)
    result = run_attack(
        Pgd(budget, 20, random_start=False, stride=8), digit_net, digits[0][:12], digits[1][:12], 0
    )
    change = result.images - digits[0][:12]
    assert budget.length(change).max() <= 60.001 and (change != 0).sum() > 12 * 100
    assert result.succeeded.sum() >= 6 and not torch.equal(result.images, to_uint8(result.images) / 255)
