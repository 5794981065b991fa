"""How networks are trained and certified. Plain data, so that settings are checked before torch is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from advsieve.errors import InputError

# Even inside the classifier's settings, which take any key.
_NO_OTHER_KEYS = {"extra": "forbid"}


@dataclass(frozen=True)
class Recipe:
    """SGD with momentum 0.9. `one_cycle` warms the rate up and anneals it; otherwise it is constant.

    `smoothing` is a classifier's label smoothing. With a `muon` rate, the built-in network's filters learn
    by Muon; other networks are not affected. An `optimizer` is called with the weights, and a `scheduler`,
    which steps after each batch, with the optimiser.
    """

    __pydantic_config__ = _NO_OTHER_KEYS

    epochs: int
    batch_size: int
    rate: float
    one_cycle: bool = False
    weight_decay: float = 0.0
    shift: int = 0
    flip: bool = False
    smoothing: float = 0.1
    optimizer: Callable[..., Any] | None = None
    scheduler: Callable[..., Any] | None = None
    muon: float = 0.0

    def __post_init__(self) -> None:
        counts, sizes = (
            (self.epochs, self.batch_size),
            (self.weight_decay, self.shift, self.smoothing, self.muon),
        )
        if min(counts) < 1 or not self.rate > 0 or min(sizes) < 0 or self.smoothing >= 1:
            raise InputError(
                "Training needs epochs and batch_size of at least 1, a positive rate, smoothing below 1, "
                "and nothing negative."
            )


@dataclass(frozen=True)
class Hardening:
    """An attack at `eps_scale` times ε: one step from a noisy start, or PGD whose `steps` add up to
    `travel` budgets. The weights are averaged over about the last `average` of the run.
    """

    __pydantic_config__ = _NO_OTHER_KEYS

    steps: int = 1
    travel: float = 2.5
    eps_scale: float = 1.0
    average: float = 0.0

    def __post_init__(self) -> None:
        if self.steps < 1 or min(self.travel, self.eps_scale) <= 0 or not 0 <= self.average <= 1:
            raise InputError(
                "Hardening needs steps of at least 1, a positive travel and eps_scale, and an average "
                "from 0 to 1."
            )


@dataclass(frozen=True)
class RegressorPlan:
    widths: Sequence[int]
    batch_norm: bool
    dropout: float
    training: Recipe

    def __post_init__(self) -> None:
        if not self.widths or min(self.widths) < 1 or not 0 <= self.dropout < 1:
            raise InputError("The regressor needs positive widths, such as [16,32], and a dropout below 1.")


@dataclass(frozen=True)
class RecoveryPlan:
    """Attack up to this many training images, each also in one step or towards a random class."""

    images: int
    training: Recipe
    attack_steps: int = 10

    def __post_init__(self) -> None:
        if self.images < 1:
            raise InputError(
                "recovery.images must be at least 1. For no recovery classifier use recovery=none."
            )


@dataclass(frozen=True)
class SmoothingPlan:
    """Tune a copy of the classifier on up to this many training images, under noise of `sigma` and BM3D."""

    images: int
    training: Recipe
    sigma: float = 0.25
    consistency: float = 10.0

    def __post_init__(self) -> None:
        if self.images < 1 or not self.sigma > 0 or self.consistency < 0:
            raise InputError(
                "Smoothing needs images of at least 1, a positive sigma, and no negative consistency. "
                "For no noise-tuned copy use smoothing=none."
            )


@dataclass(frozen=True)
class Certification:
    """Certify up to this many test images. L2 PGD then takes `steps` on the mean of `attack_draws`, and the
    majority of fresh `votes` judges it.
    """

    images: int
    sigma: float
    alpha: float
    draws: int
    denoiser: Literal["bm3d"] | None
    steps: int
    attack_draws: int
    votes: int

    def __post_init__(self) -> None:
        if min(self.images, self.steps, self.attack_draws, self.votes) < 1:
            raise InputError("Certification needs images, steps, attack_draws and votes of at least 1.")
