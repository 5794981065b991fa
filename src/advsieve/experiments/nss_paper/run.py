"""The NSS paper's experiments: its guard and its comparison defences, against three kinds of attacker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack, Attacked
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.experiments.nss_paper.tables import Findings
from advsieve.guard.core import Guard
from advsieve.images import Pairs, as_images, to_uint8
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import attack_set
from advsieve.loops.shards import map_images
from advsieve.metrics import Estimate, rate
from advsieve.nets.convnet import ConvNet
from advsieve.nets.encodings import MatrixEstimation, Thermometer
from advsieve.ops.bpda import with_identity_gradient
from advsieve.pipeline.judge import judge_guard
from advsieve.training import fit
from advsieve.training.fit import seeded
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Hardening, Recipe

_THERMOMETER_LEVELS = 16
_EXAMPLES = 8
# A longer attack gets only the images that one of this many steps fails on.
_LONG_ATTACK = 100


@dataclass(frozen=True)
class NssPlan:
    """`epochs` trains the substitute and the comparison defences; with None they get the classifier's."""

    limit: int
    hardening: Hardening
    epochs: int | None = None
    white_steps: Sequence[int] = (7, 20, 40, 100, 1000)
    sweep_scales: Sequence[float] = (0.25, 0.5, 1, 1.68)
    sweep_steps: Sequence[int] = (7, 40, 100)


class _Purifying(nn.Module):
    """The paper's white-box target: the filter, with the identity's gradient, and the classifier."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.guard = guard

    def forward(self, images: Tensor) -> Tensor:
        return self.guard.classifier(with_identity_gradient(self.guard.purify(images.detach()), images))


def investigate(
    runtime: Runtime,
    plan: NssPlan,
    guard: Guard,
    eps: float,
    recipe: Recipe,
    attacks: Mapping[str, Attack],
    train: Pairs,
    validation: Pairs,
    test: Pairs,
) -> Findings:
    images, labels = test
    recipe = replace(recipe, epochs=plan.epochs or recipe.epochs)
    substitute, others = _train_rivals(
        runtime, guard.classifier, recipe, plan.hardening, eps, train, validation
    )
    defences = {"none": guard.classifier, "nss + bm3d": guard, **others}

    def made(attack: Attack, target: nn.Module, rows: Tensor | slice = slice(None)) -> Attacked:
        return attack_set(
            runtime, f"Attacking at {attack.budget}", attack, target, images[rows], labels[rows]
        )

    def attacked(attack: Attack, target: nn.Module) -> Tensor:
        return made(attack, target).images

    def accuracy(name: str, images: Tensor) -> Estimate:
        return rate(_labels(runtime, defences[name], images) == labels)

    def white_box(name: str, steps: int, size: float = eps) -> Tensor:
        target = _Purifying(guard) if defences[name] is guard else defences[name]
        attack = Pgd(Budget("linf", size), steps)
        short = made(replace(attack, steps=min(steps, _LONG_ATTACK)), target)
        if steps > _LONG_ATTACK and (left := short.eligible & ~short.succeeded).any():
            short.images[left] = made(attack, target, left).images
        return short.images

    transferred = {key: attacked(attack, substitute) for key, attack in attacks.items()}
    # A grey-box attacker has the network, but not what is put in front of it.
    behind = {
        "none": guard.classifier,
        "nss + bm3d": guard.classifier,
        "ME-Net": others["ME-Net"].get_submodule("1"),
    }
    sizes = [min(1.0, eps * scale) for scale in plan.sweep_scales]
    strongest = to_uint8(white_box("nss + bm3d", max(plan.white_steps))[:_EXAMPLES])
    return Findings(
        {name: accuracy(name, images) for name in defences},
        {name: {key: accuracy(name, each) for key, each in transferred.items()} for name in defences},
        {
            name: {key: accuracy(name, attacked(each, network)) for key, each in attacks.items()}
            for name, network in behind.items()
        },
        {
            name: {f"{steps} steps": accuracy(name, white_box(name, steps)) for steps in plan.white_steps}
            for name in defences
        },
        {
            f"{name}, {steps} steps": {size: accuracy(name, white_box(name, steps, size)) for size in sizes}
            for name in ("none", "nss + bm3d")
            for steps in plan.sweep_steps
        },
        {name: each.outcomes for name, each in judge_guard(runtime, guard, attacks, [test]).items()},
        {"clean": images[:_EXAMPLES]}
        | {key: to_uint8(attacked(each, guard.classifier)[:_EXAMPLES]) for key, each in attacks.items()},
        (
            strongest,
            map_images(runtime, "Purifying", lambda each: to_uint8(guard.purify(each)), guard, strongest),
        ),
    )


def _train_rivals(
    runtime: Runtime,
    classifier: nn.Module,
    recipe: Recipe,
    hardening: Hardening,
    eps: float,
    train: Pairs,
    validation: Pairs,
) -> tuple[nn.Module, dict[str, nn.Module]]:
    """The black-box attacker's substitute, and the comparison defences."""
    config: dict = getattr(classifier, "config", {})
    channels, classes, widths = (config[key] for key in ("channels", "classes", "widths"))

    def trained(front: nn.Module | None, inputs: int, hardened: bool = False, seed: int = 0) -> nn.Module:
        network: nn.Module = seeded(lambda: ConvNet(inputs, classes, widths), runtime.seed + seed)
        network = network if front is None else nn.Sequential(front, network)
        learner = ClassifierModule(network, recipe, "comparison", hardening if hardened else None, eps)
        fit.train(runtime, learner, train, validation, runtime.training_precision())
        return network

    return trained(None, channels, seed=1), {
        "Madry": trained(None, channels, hardened=True),
        "thermometer": trained(Thermometer(_THERMOMETER_LEVELS), channels * _THERMOMETER_LEVELS),
        "ME-Net": trained(MatrixEstimation(), channels),
        # Its authors' white-box figures are for this form.
        "ME-Net, hardened": trained(MatrixEstimation(), channels, hardened=True),
    }


def _labels(runtime: Runtime, defence: nn.Module, images: Tensor) -> Tensor:
    @torch.no_grad()
    def work(images: Tensor) -> Tensor:
        given = defence(as_images(images))
        return given.label if isinstance(defence, Guard) else given.argmax(1)

    return map_images(runtime, "Judging", work, defence, images)
