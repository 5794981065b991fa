import copy
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

from advsieve import InputError
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget


@pytest.fixture(scope="module")
def art():
    return import_module("advsieve.art")


def pgd(estimator, images, labels, **options):
    from art.attacks.evasion import ProjectedGradientDescent

    settings = {"eps": 0.3, "eps_step": 0.05, "max_iter": 40, "verbose": False} | options
    return torch.from_numpy(
        ProjectedGradientDescent(estimator, **settings).generate(images.numpy(), labels.numpy())
    )


def test_arts_pgd_gets_through_the_whole_guard(art, digit_guard, digits):
    (images, labels), estimator = (column[:16] for column in digits), art.as_classifier(digit_guard)
    attacked = pgd(estimator, images, labels)
    verdict = digit_guard(attacked)
    assert estimator.predict(attacked.numpy()).argmax(1).tolist() == verdict.label.tolist()
    assert verdict.flagged.all() and (verdict.label == labels).float().mean() < 0.3
    assert all(each.grad is None for each in digit_guard.classifier.parameters())
    assert all(each.requires_grad for each in digit_guard.classifier.parameters())


def test_the_reject_class_has_the_detectors_gradient(art, digit_guard, digits):
    estimator, noisy = (
        art.as_classifier(digit_guard, reject=True),
        (digits[0][:8] + torch.rand(8, 1, 28, 28) / 8).clamp(0, 1),
    )
    both = torch.cat([digits[0][:8], noisy])
    assert (estimator.predict(both.numpy()).argmax(1) == 10).tolist() == digit_guard(both).flagged.tolist()
    calmed = pgd(estimator, noisy, torch.full((8,), 10), eps_step=0.004, max_iter=40)
    assert digit_guard(noisy).flagged.all() and digit_guard(calmed).flagged.sum() <= 4


def test_the_detector_and_the_preprocessor(art, digit_guard, digits):
    from art.estimators.classification import PyTorchClassifier

    images, labels = (column[:16] for column in digits)
    network = nn.Sequential(digit_guard.classifier)
    purifying = PyTorchClassifier(
        copy.deepcopy(network),
        nn.CrossEntropyLoss(),
        (1, 28, 28),
        10,
        clip_values=(0, 1),
        device_type="cpu",
        preprocessing_defences=art.GuardPreprocessor(digit_guard),
    )
    attacked = pgd(purifying, images, labels)
    report, flagged = art.GuardDetector(digit_guard).detect(torch.cat([images, attacked]).numpy())
    assert (
        flagged[16:].all()
        and flagged[:16].sum() <= 2
        and np.array_equal(flagged, report["scores"] > report["threshold"])
    )
    given = purifying.predict(attacked.numpy()).argmax(1)
    wanted = network(digit_guard.purify(attacked)).argmax(1)
    assert given.tolist() == wanted.tolist() and (given == labels.numpy()).mean() < 0.3


def test_any_art_attack_by_name_repeats_and_ignores_the_batch(art, digit_net, digits):
    attack, state = (
        art.ArtAttack(Budget("linf", 0.3), "SquareAttack", {"max_iter": 20}),
        np.random.get_state()[1].copy(),
    )
    whole, part = (
        run_attack(attack, digit_net, digits[0][start:3], digits[1][start:3], 0).images for start in (0, 2)
    )
    assert torch.equal(whole[2:], part) and (part / 255 - digits[0][2]).abs().max() > 0.29
    assert np.array_equal(state, np.random.get_state()[1])
    for name, options, message in [
        ("Pgd", {}, "no attack 'Pgd'"),
        ("DeepFool", {"steps": 1}, "does not take steps"),
    ]:
        with pytest.raises(InputError, match=message):
            art.ArtAttack(Budget("linf", 0.3), name, options)
