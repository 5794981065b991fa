import torch
from commands import convnet

from advsieve import Guard, audit
from advsieve.loops.runtime import Runtime
from advsieve.training.fit import train
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Hardening, Recipe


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
