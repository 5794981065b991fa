"""Training the λ regressor, and measuring what it adds to a constant λ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.search import candidate_grid
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_shards
from advsieve.loops.store import Tensors
from advsieve.metrics import rate
from advsieve.nets.adapter import predict
from advsieve.purifiers.adaptive_bm3d.labels import LambdaLabels, label_lambdas
from advsieve.purifiers.adaptive_bm3d.purifier import AdaptiveBm3d
from advsieve.purifiers.adaptive_bm3d.regressor import LambdaRegressor
from advsieve.training.fit import seeded, train
from advsieve.training.modules import RegressorModule
from advsieve.training.recipe import Recipe, RegressorPlan

_VALIDATION_SHARE = 0.15
_SAMPLE = 300
_GAINS = (1, 1.5, 2, 3, 4)
# A recovery classifier learns to see through an attack, and loses by every detail that the filter removes.
_GAINS_BEFORE_RECOVERY = (0.33,)
# Constants race on more and more of the training pairs: (one pair in this many, constants that go on).
_HEATS = ((100, 81), (20, 9), (2, 1))


def fit_purifier(purifier: AdaptiveBm3d, data: FitData) -> None:
    runtime, (_, channels, height, width) = data.runtime, data.defence[0].shape
    plan, pairs = purifier.plan, purifier.pairs
    if plan is None:
        plan = RegressorPlan(
            (16, 32, 64), channels == 3 and min(height, width) > 8, 0.0, Recipe(64, 32, 0.01)
        )
        # The search costs about the same for each pixel, and needs fewer of the larger images.
        pairs = min(pairs, max(6 * len(purifier.eps_scales), 2**19 // (height * width)))
    # Up to 8 ε suits faint noise, and more than 0.5 only blurs.
    grid = purifier.grid or [round(min(8 * max(data.eps, 1 / 255), 0.5) * step / 3, 4) for step in range(4)]
    labels = label_lambdas(purifier, data, pairs, grid)
    held_out = labels.source <= _VALIDATION_SHARE * labels.source.max()
    taught, validation = labels.rows(~held_out), labels.rows(held_out)
    network = seeded(
        lambda: LambdaRegressor(channels, plan.widths, plan.batch_norm, plan.dropout), runtime.seed
    )
    learner = RegressorModule(network, plan.training, "regressor")
    train(runtime, learner, (taught.attacked, taught.lam), (validation.attacked, validation.lam))
    purifier.regressor, purifier.max_lambda = network.to(runtime.device), max(grid)

    gains = purifier.gains or (_GAINS_BEFORE_RECOVERY if data.recovers else _GAINS)
    gain = gains[0] if len(gains) == 1 else _best_gain(purifier, data, taught, gains)
    for weights in network.head.parameters():
        weights.data *= gain
    purifier.max_lambda *= gain
    sample = labels.rows(slice(_SAMPLE))
    if data.recovers:
        # Purified files go to the bare classifier, which needs the stronger filtering.
        purifier.file_gain = _best_gain(purifier, data, sample, [each / gains[0] for each in _GAINS])
    predicted = purifier.thresholds(sample.attacked).detach()
    data.findings |= {
        "lambda_choices": _compared(purifier, data, taught, validation, grid),
        "lambda_pairs": len(labels.lam),
        "lambda_pairs_repaired": int(labels.repaired.sum()),
        "lambda_sample": torch.stack([sample.lam, predicted], dim=2).flatten(0, 1).tolist(),
    }


def _compared(
    purifier: AdaptiveBm3d,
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
        comparison.append(
            {
                "choice": name,
                "lambda": lam.tolist() if lam.ndim == 1 else None,
                "rmse": float((each - validation.lam).square().mean().sqrt()),
                "accuracy": rate(correct[:, 0])._asdict(),
            }
        )
    return comparison


@torch.no_grad()
def _best_gain(purifier: AdaptiveBm3d, data: FitData, train: LambdaLabels, gains: Sequence[float]) -> float:
    """The most accurate factor for the predictions.

    A label is the mildest λ that just repairs its image, so a prediction near the labels' mean is too mild
    half of the time.
    """
    lam = purifier.thresholds(train.attacked)[:, None] * torch.tensor(gains)[:, None]
    return gains[int(_repairs(data, "Trying gains on λ", train, lam, purifier.profile).sum(0).argmax())]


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
