"""The one place that talks to ART: its attacks for us, and our guard for it."""

import inspect
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack, evasion
from art.defences.detector.evasion import EvasionDetector
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.errors import InputError
from advsieve.guard.core import Guard
from advsieve.nets.adapter import logits_of
from advsieve.ops.bpda import with_identity_gradient
from advsieve.ops.devices import device_of, evaluating

_NORMS = {"linf": np.inf, "l2": 2, "l1": 1}


class _Borrowed(nn.Module):
    """Hides a network from ART, which would move it, change its mode and fill its gradients."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.held = (network,)

    def logits(self, images: Tensor) -> Tensor:
        return logits_of(self.held[0], images)

    def forward(self, images: Tensor) -> Tensor:
        (network,) = self.held
        learning = [each for each in network.parameters() if each.requires_grad]
        try:
            with evaluating(network.requires_grad_(False)):
                # Some attacks pass float64, or stray a little outside the range.
                inside = images.float().to(device_of(network, images.device))
                return self.logits(with_identity_gradient(inside.clamp(0, 1), inside)).to(images.device)
        finally:
            for each in learning:
                each.requires_grad_()


def _estimator(network: _Borrowed, shape: Sequence[int]) -> PyTorchClassifier:
    device = device_of(network.held[0], torch.device("cpu"))
    with torch.no_grad():
        classes = network(torch.zeros(1, *shape)).shape[1]
    return PyTorchClassifier(
        network,
        nn.CrossEntropyLoss(),
        tuple(shape),
        classes,
        clip_values=(0.0, 1.0),
        device_type="gpu" if device.type == "cuda" else "cpu",
    )


@dataclass(frozen=True)
class ArtAttack(Attack):
    """The attack `name` of `art.attacks.evasion`, given `options` and whatever it takes of the budget.

    It gets one image at a time, seeded by that image, since some attacks depend on the batch or on global
    generators. `batched` is for those that do neither.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    batched: bool = False
    targeted: bool = False

    def __post_init__(self) -> None:
        kind = getattr(evasion, self.name, None)
        if not (isinstance(kind, type) and issubclass(kind, EvasionAttack)):
            raise InputError(f"ART has no attack {self.name!r}. Use a class name from art.attacks.evasion.")
        accepted = inspect.signature(kind).parameters
        if unknown := {*self.options, *["targeted"][: self.targeted]} - set(accepted):
            raise InputError(f"ART's {self.name} does not take {', '.join(sorted(unknown))}. Remove it.")

    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        if self.budget.radius == 0:
            return images
        kind, size = getattr(evasion, self.name), len(images) if self.batched else 1
        ours = {
            "eps": self.budget.radius,
            "norm": _NORMS[self.budget.norm],
            "targeted": self.targeted,
            "batch_size": size,
            "verbose": False,
        }
        options = {key: value for key, value in ours.items() if key in inspect.signature(kind).parameters}
        attack = kind(_estimator(_Borrowed(target), images.shape[1:]), **options | self.options)
        made = []
        for start in range(0, len(images), size):
            with (
                _seeded(int(generators[start].integers(2**32))),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                made.append(
                    attack.generate(*(each[start : start + size].cpu().numpy() for each in (images, labels)))
                )
        return torch.from_numpy(np.concatenate(made)).to(images)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng():
            for reseed in (np.random.seed, random.seed, torch.manual_seed):
                reseed(seed)
            yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


class _Gated(_Borrowed):
    def __init__(self, guard: Guard, reject: bool) -> None:
        super().__init__(guard)
        self.reject = reject

    def logits(self, images: Tensor) -> Tensor:
        guard: Any = self.held[0]
        guard.check_shape(images)
        logits = logits_of(guard.classifier, images)
        with torch.no_grad():
            excess = guard.detector.score(images) - guard.threshold
            # What the guard cannot judge, it flags.
            excess = torch.where(excess.isfinite() & logits.isfinite().all(1), excess, 1)
        logits = logits.nan_to_num(0, 0, 0)
        if guard.companion is None:
            return self._gated(images, logits, excess)
        own = logits_of(guard.companion.network, images)
        excess, own = torch.where(own.isfinite().all(1), excess, 1), own.nan_to_num(0, 0, 0)
        decides = (guard.companion.is_sure(own) | ((excess > 0) & (guard.purifier is None)))[:, None]
        if self.reject:
            return self._gated(images, torch.where(decides, own, logits), excess)
        return torch.where(decides, own, self._gated(images, logits, excess))

    def _gated(self, images: Tensor, logits: Tensor, excess: Tensor) -> Tensor:
        guard: Any = self.held[0]
        if self.reject:
            if images.requires_grad and torch.is_grad_enabled():
                surrogate = guard.detector.surrogate(images)
                excess = excess + surrogate - surrogate.detach()
            return torch.cat([logits, (logits.amax(1) + excess)[:, None]], dim=1)
        if guard.repair is None or not (flagged := excess > 0).any():
            return logits
        with torch.no_grad():
            repaired = guard.repair(images[flagged])
        purified = with_identity_gradient(repaired, images[flagged])
        return logits.index_put((flagged,), logits_of(guard.labeller, purified))


def as_classifier(
    guard: Guard, reject: bool = False, shape: Sequence[int] | None = None
) -> PyTorchClassifier:
    """The whole guard. Its prediction is the guard's label, and the purifier's gradient is the identity's.

    With `reject` it has one more class, which wins exactly when the image is flagged and has the detector's
    gradient. A targeted attack then has to slip past the detector.
    """
    if (shape := shape or guard.image_shape) is None:
        raise InputError("This guard does not know its image size. Pass shape=(C, H, W).")
    return _estimator(_Gated(guard, reject), shape)


class GuardDetector(EvasionDetector):
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.guard = guard

    def fit(
        self, x: np.ndarray, y: np.ndarray, batch_size: int = 128, nb_epochs: int = 20, **kwargs: Any
    ) -> None:
        raise InputError("This detector is fitted and calibrated already. For a new one use Guard.fit.")

    def detect(
        self, x: np.ndarray, batch_size: int = 128, **kwargs: Any
    ) -> tuple[dict[str, Any], np.ndarray]:
        verdict = self.guard(torch.tensor(x))
        report = {
            "scores": verdict.score.numpy(),
            "labels": verdict.label.numpy(),
            "threshold": self.guard.threshold,
        }
        return report, verdict.flagged.numpy()


class GuardPreprocessor(PreprocessorPyTorch):
    """Purifies the flagged images, or with `always` all of them. Its gradient is the identity's (BPDA)."""

    def __init__(self, guard: Guard, always: bool = False) -> None:
        super().__init__(device_type="cpu", is_fitted=True, apply_fit=False, apply_predict=True)
        if guard.purifier is None:
            raise InputError("This guard has no purifier. Fit one with repair=True.")
        self.guard, self.always = guard, always

    def forward(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        purified = x.detach().float().clamp(0, 1)
        chosen = slice(None) if self.always else self.guard.flag(purified)
        purified[chosen] = self.guard.purify(purified[chosen])
        # ART differentiates `forward` itself, and never calls `estimate_gradient`.
        return with_identity_gradient(purified, x.float()), y
