"""Training the λ regressor, and measuring what it adds to a constant λ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.search import candidate_grid
from advsieve.classify import predict
from advsieve.errors import InputError
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards
from advsieve.loops.training import Recipe, RegressorModule, fit
from advsieve.metrics import rate
from advsieve.nets.regressor import LambdaRegressor
from advsieve.purifiers.adaptive_bm3d import AdaptiveBm3d
from advsieve.stages.classifier import seeded
from advsieve.stages.labels import LambdaLabels, PurifierPlan
from advsieve.store import Tensors

_VALIDATION_SHARE = 0.15
# Constants race on more and more of the training pairs: (one pair in this many, constants that go on).
_HEATS = ((100, 81), (20, 9), (2, 1))


@dataclass(frozen=True)
class RegressorPlan:
    widths: Sequence[int]
    batch_norm: bool
    dropout: float
    training: Recipe

    def __post_init__(self) -> None:
        if not self.widths or min(self.widths) < 1 or not 0 <= self.dropout < 1:
            raise InputError("The regressor needs positive widths, such as [16,32], and a dropout below 1.")


def fit_purifier(
    runtime: Runtime,
    classifier: nn.Module,
    labels: LambdaLabels,
    plan: PurifierPlan,
    regressor: RegressorPlan,
    grid: Sequence[float],
    gains: Sequence[float],
) -> tuple[AdaptiveBm3d, list[dict[str, Any]]]:
    """The purifier, and how each way to choose λ does on held-out source images."""
    held_out = labels.source <= _VALIDATION_SHARE * labels.source.max()
    train, validation = labels.rows(~held_out), labels.rows(held_out)
    channels = labels.lam.shape[1]
    network = seeded(
        lambda: LambdaRegressor(channels, regressor.widths, regressor.batch_norm, regressor.dropout),
        runtime.seed,
    )
    learner = RegressorModule("regressor", network, regressor.training, runtime.log)
    fit(runtime, learner, (train.attacked, train.lam), (validation.attacked, validation.lam))
    purifier = AdaptiveBm3d(network, max(grid), plan.profile, plan.backend).eval()
    purifier.amplify(gains[0] if len(gains) == 1 else best_gain(runtime, classifier, purifier, train, gains))

    best = _best_constant(runtime, classifier, train, grid, plan.profile)
    choices = {
        "no filter": torch.zeros(channels),
        "mean constant": train.lam.mean(0),
        "best constant": best,
        "regressor": purifier.thresholds(validation.attacked).detach(),
        "best per image": validation.lam,
    }
    comparison = []
    for name, lam in choices.items():
        each = lam.expand_as(validation.lam)
        correct = _repairs(runtime, f"Trying λ: {name}", classifier, validation, each[:, None], plan.profile)
        comparison.append(
            {
                "choice": name,
                "lambda": lam.tolist() if lam.ndim == 1 else None,
                "rmse": float((each - validation.lam).square().mean().sqrt()),
                "accuracy": rate(correct[:, 0])._asdict(),
            }
        )
    return purifier, comparison


@torch.no_grad()
def best_gain(
    runtime: Runtime,
    classifier: nn.Module,
    purifier: AdaptiveBm3d,
    train: LambdaLabels,
    gains: Sequence[float],
) -> float:
    """The most accurate factor for the predictions.

    A label is the mildest λ that just repairs its image, so a prediction near the labels' mean is too mild
    half of the time.
    """
    lam = purifier.thresholds(train.attacked)[:, None] * torch.tensor(gains)[:, None]
    return gains[
        int(_repairs(runtime, "Trying gains on λ", classifier, train, lam, purifier.profile).sum(0).argmax())
    ]


def _best_constant(
    runtime: Runtime, classifier: nn.Module, train: LambdaLabels, grid: Sequence[float], profile: str
) -> Tensor:
    """The grid's most accurate constant. Trying all on every pair would cost seven times the search."""
    levels, choices = candidate_grid(grid, train.lam.shape[1])
    constants = levels[choices]
    order = torch.randperm(len(train.label), generator=torch.Generator().manual_seed(runtime.seed))
    for thinning, survivors in _HEATS:
        if len(constants) > survivors:
            pairs = train.rows(order[: max(32, len(order) // thinning)])
            lam = constants.expand(len(pairs.label), -1, -1)
            wins = _repairs(
                runtime, f"Racing {len(constants)} constant λ", classifier, pairs, lam, profile
            ).sum(0)
            constants = constants[wins.argsort(descending=True, stable=True)[:survivors]]
    return constants[0]


def _repairs(
    runtime: Runtime, title: str, classifier: nn.Module, pairs: LambdaLabels, lam: Tensor, profile: str
) -> Tensor:
    """N×M: whether the bare classifier is right after filtering with each of N×M×C thresholds."""

    def work(images: Tensor, labels: Tensor, lam: Tensor) -> Tensors:
        purified = (denoise(images, each, profile=profile).clamp(0, 1) for each in lam.unbind(1))
        return {"correct": torch.stack([predict(classifier, each) == labels for each in purified], dim=1)}

    return map_shards(
        runtime, title, work, classifier, (pairs.attacked, pairs.label, lam), ("repairs", profile)
    )["correct"]
