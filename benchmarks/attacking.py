"""Our PGD against ART's, and the convolutions under it against torch's."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torchvision.models import resnet18

from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.data.splits import open_splits
from advsieve.loops.runtime import Runtime
from advsieve.nets.adapter import predict
from advsieve.nets.convnet import ConvNet
from advsieve.ops.winograd import QuickConvolutions
from advsieve.training import fit
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Recipe
from benchmarks.measure import Row, photo_crops, race, timed


def against_art() -> Iterator[Row]:
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    splits, network = (
        open_splits("mnist5k", None, 100, 0),
        fit.seeded(lambda: ConvNet(1, 10, (16, 32, 64)), 0),
    )
    train, validation = splits.train.load()[1:], splits.defence.load()[1:]
    fit.train(
        Runtime("cpu", progress=False),
        ClassifierModule(network, Recipe(4, 64, 0.15, one_cycle=True)),
        train,
        validation,
    )
    _, images, labels = splits.test.load(500)
    images = images / 255
    correct = predict(network, images) == labels
    wrapped = PyTorchClassifier(
        copy.deepcopy(network), nn.CrossEntropyLoss(), (1, 28, 28), 10, clip_values=(0, 1), device_type="cpu"
    )
    for budget in (Budget("linf", 16 / 255), Budget("l2", 1.0)):
        settings = {
            "norm": "inf" if budget.norm == "linf" else 2,
            "eps": budget.eps,
            "eps_step": budget.eps / 8,
        }
        peer = ProjectedGradientDescent(
            wrapped, **settings, max_iter=20, num_random_init=1, batch_size=128, verbose=False
        )
        runners = {
            "advsieve": partial(run_attack, Pgd(budget, 20), network, images, labels, 0),
            "ART": partial(peer.generate, images.numpy(), labels.numpy()),
        }
        results = race({who: partial(timed, run) for who, run in runners.items()}, 3)
        unrounded = torch.from_numpy(results["ART"][1])
        attacked = {
            "ours": results["advsieve"][1].images / 255,
            "ART's": budget.round_within(images, unrounded) / 255,
            "ART's, unrounded": unrounded,
        }
        success = {
            f"success, {who}": float((predict(network, each) != labels)[correct].float().mean())
            for who, each in attacked.items()
        }
        own, theirs = results["advsieve"][0], results["ART"][0]
        yield {
            "budget": str(budget),
            "n": int(correct.sum()),
            **success,
            "our s": own,
            "its s": theirs,
            "times faster": theirs / own,
        }


def convolutions() -> Iterator[Row]:
    """A training step's forward and backward pass, with torch's convolutions and with Winograd's."""
    networks = {
        "cifar10": (ConvNet(3, 10, (40, 144, 192), activation="silu"), 256, 32),
        "cifar10_hardened": (ConvNet(3, 10, (32, 112, 192), activation="silu"), 256, 32),
        "ResNet-18": (resnet18(), 8, 224),
    }

    def step(network: nn.Module, images: torch.Tensor, quick: bool) -> None:
        with QuickConvolutions() if quick else nullcontext():
            logits = network(images)
        logits.sum().backward()

    for name, (network, count, size) in networks.items():
        images = photo_crops(count, size)
        runs = {str(quick): partial(timed, partial(step, network, images, quick)) for quick in (False, True)}
        (theirs, _), (ours, _) = race(runs, 3).values()
        yield {
            "network": name,
            "torch's ms": 1e3 * theirs,
            "our ms": 1e3 * ours,
            "times faster": theirs / ours,
        }
