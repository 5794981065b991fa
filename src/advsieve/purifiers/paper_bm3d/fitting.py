"""Training the λ regressor, and measuring what it adds to a constant λ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.search import PAPER_GRID, candidate_grid
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_shards
from advsieve.loops.store import Tensors
from advsieve.nets.adapter import predict
from advsieve.purifiers.paper_bm3d.labels import LambdaLabels, label_lambdas
from advsieve.purifiers.paper_bm3d.purifier import PaperBm3d
from advsieve.purifiers.regressor import LambdaRegressor, chart_points, choice_row
from advsieve.training.fit import seeded, train
from advsieve.training.modules import RegressorModule
from advsieve.training.recipe import Recipe, RegressorPlan

_VALIDATION_SHARE = 0.15
# Constants race on more and more of the training pairs: (one pair in this many, constants that go on).
_HEATS = ((100, 81), (20, 9), (2, 1))


def fit_purifier(purifier: PaperBm3d, data: FitData) -> None:
    runtime, channels, grid = data.runtime, data.defence[0].shape[1], purifier.grid or PAPER_GRID
    plan = purifier.plan or RegressorPlan((16, 32, 64), channels == 3, 0.0, Recipe(64, 128, 0.01))
    labels = label_lambdas(purifier, data, grid)
    held_out = labels.source <= _VALIDATION_SHARE * labels.source.max()
    taught, validation = labels.rows(~held_out), labels.rows(held_out)
    network = seeded(
        lambda: LambdaRegressor(channels, plan.widths, plan.batch_norm, plan.dropout), runtime.seed
    )
    learner = RegressorModule(network, plan.training, "regressor")
    train(runtime, learner, (taught.attacked, taught.lam), (validation.attacked, validation.lam))
    purifier.regressor, purifier.max_lambda = network.to(runtime.device), max(grid)
    data.findings |= {
        "lambda_choices": _compared(purifier, data, taught, validation, grid),
        "lambda_pairs": len(labels.lam),
        "lambda_pairs_repaired": int(labels.repaired.sum()),
        "lambda_sample": chart_points(validation.lam, purifier.thresholds(validation.attacked).detach()),
    }


def _compared(
    purifier: PaperBm3d,
    data: FitData,
    train: LambdaLabels,
    validation: LambdaLabels,
    grid: Sequence[float],
) -> list[dict[str, Any]]:
    """How each way to choose λ does on held-out source images."""
    best, channels = _best_constant(data, train, grid, purifier.profile), train.lam.shape[1]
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
        correct = _repairs(data, f"Trying λ: {name}", validation, each[:, None], purifier.profile)
        comparison.append(choice_row(name, lam, validation.lam, correct[:, 0]))
    return comparison


def _best_constant(data: FitData, train: LambdaLabels, grid: Sequence[float], profile: str) -> Tensor:
    """The grid's most accurate constant. Trying all on every pair would cost seven times the search."""
    levels, choices = candidate_grid(grid, train.lam.shape[1])
    constants = levels[choices]
    order = torch.randperm(len(train.label), generator=torch.Generator().manual_seed(data.runtime.seed))
    for thinning, survivors in _HEATS:
        if len(constants) > survivors:
            pairs = train.rows(order[: max(32, len(order) // thinning)])
            lam = constants.expand(len(pairs.label), -1, -1)
            wins = _repairs(data, f"Racing {len(constants)} constant λ", pairs, lam, profile).sum(0)
            constants = constants[wins.argsort(descending=True, stable=True)[:survivors]]
    return constants[0]


def _repairs(data: FitData, title: str, pairs: LambdaLabels, lam: Tensor, profile: str) -> Tensor:
    """N×M: whether the bare classifier is right after filtering with each of N×M×C thresholds."""

    def work(images: Tensor, labels: Tensor, lam: Tensor) -> Tensors:
        purified = (denoise(images, each, profile=profile).clamp(0, 1) for each in lam.unbind(1))
        return {
            "correct": torch.stack([predict(data.classifier, each) == labels for each in purified], dim=1)
        }

    return map_shards(
        data.runtime, title, work, data.classifier, (pairs.attacked, pairs.label, lam), ("repairs", profile)
    )["correct"]
