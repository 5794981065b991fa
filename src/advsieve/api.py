"""`advsieve.Guard` and `advsieve.audit`: the guard, with the stages and the bundle that lie above it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from advsieve import bundle, guard
from advsieve.adaptive.checks import Check, what_ran
from advsieve.adaptive.plan import Adaptive, Effort
from advsieve.adaptive.traits import unguarded
from advsieve.attacks.budget import Budget
from advsieve.classify import full_precision
from advsieve.data.source import ImageSet
from advsieve.detectors import Detector
from advsieve.errors import InputError
from advsieve.guard import Images, Verdict
from advsieve.images import as_labels
from advsieve.metrics import Estimate, rate
from advsieve.nets.named import load_classifier
from advsieve.nets.pretrained import Normalised
from advsieve.pictures.choice import Size
from advsieve.pictures.preprocessing import Resize

_USUAL_EPS = 8 / 255
_EFFORT = [each.name for each in fields(Effort)]


class Guard(guard.Guard):
    __doc__ = guard.Guard.__doc__

    @classmethod
    def fit(
        cls,
        classifier: nn.Module | str,
        images: Images,
        labels: Tensor | Sequence[int],
        eps: float = _USUAL_EPS,
        false_alarm: float | None = None,
        *,
        size: Size = None,
        resize: Resize = None,
        interpolation: str | None = None,
        detector: str | Detector = "fused",
        repair: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Guard a classifier against L∞ attacks of size `eps`, given a few hundred clean images.

        `classifier` is a network, or a name for `load_classifier`. Pictures reach it by its library's steps,
        or by a `resize` of the short side and a centre crop to `size`; `resize="stretch"` squashes them.

        Half of the images set the threshold for `false_alarm` (0.02 by default; ShuffleDetect's default
        is its paper's rule). The rest teach the detector and, if `repair`, the purifier and recovery
        classifier. The classifier is left as it was.
        """
        from advsieve.stages.own import fit_own_guard, model_inputs  # Lightning is slow to import

        with torch.inference_mode(False), torch.enable_grad(), full_precision():
            network = load_classifier(classifier) if isinstance(classifier, str) else classifier
            names, inputs, preprocessing = model_inputs(
                network, images, size=size, resize=resize, interpolation=interpolation
            )
            given = ImageSet(names, inputs, as_labels(labels, len(names)).cpu())
            fitted = fit_own_guard(
                network, preprocessing, given, eps, false_alarm, detector, repair, seed, progress
            )
        if isinstance(network, Normalised) and network.class_names:
            fitted.about["class_names"] = list(network.class_names)
        return cls._of(fitted)

    @classmethod
    def _of(cls, other: guard.Guard) -> Self:
        same = cls(**other.parts())
        same.preprocessing, same.training = other.preprocessing, other.training
        return same

    @classmethod
    def load(cls, folder: str | Path, classifier: nn.Module | None = None) -> Self:
        """Read a saved guard. For a network of your own pass `classifier`; a copy gets the saved weights."""
        return cls._of(bundle.load(folder, classifier))

    def save(self, folder: str | Path) -> None:
        bundle.save(self, folder)


@dataclass(frozen=True)
class AuditResult:
    """`images` are the worst found, and `verdict` is the guard's on them, with fresh randomness."""

    images: Tensor
    verdict: Verdict
    undetected_errors: Estimate
    defended: Estimate
    checks: list[Check]
    found_by: dict[str, int]
    curves: dict[str, list[dict[str, float]]]
    controls: dict[str, Estimate]
    budget: Budget
    ran: dict[str, int]  # how many images each attack was tried on

    @property
    def undetected_error_rate(self) -> float:
        return self.undetected_errors.value or 0.0

    @property
    def defended_accuracy(self) -> float:
        return self.defended.value or 0.0

    def __str__(self) -> str:
        rates = {"Undetected errors": self.undetected_errors, "Defended accuracy": self.defended}
        lines = [f"{name}: {e.value:.1%} ({e.low:.1%} to {e.high:.1%}, n={e.n})" for name, e in rates.items()]
        failed = [f"FAILED {c.name}: {c.detail} {c.next_step}" for c in self.checks if c.passed is False]
        passed = sum(bool(check.passed) for check in self.checks)
        ran = f"Ran at {self.budget}: {what_ran(self.ran)}."
        text = "\n".join([*lines, ran, f"{passed} of {len(self.checks)} checks passed.", *failed])
        # It must print wherever the output is not UTF-8.
        return text.replace("∞", "inf").replace("ε", "eps")


def audit(
    guard: nn.Module,
    images: Images,
    labels: Tensor | Sequence[int],
    eps: float | None = None,
    *,
    norm: Literal["linf", "l2"] = "linf",
    seed: int = 0,
    progress: bool = True,
    **effort: Any,
) -> AuditResult:
    """Attack a guard, or a bare classifier, with full knowledge of it, and check that the attack worked.

    The worst image is one that is labelled wrong and not flagged; failing that, one labelled wrong.
    An L∞ `eps` is by default the one that the guard was fitted for, or else 8/255.
    `effort` takes `attacks`, `steps`, `rivals`, `queries` and `study`.
    """
    from advsieve.loops.runtime import Runtime  # Lightning is slow to import
    from advsieve.stages.score import judge_adaptive

    target = _as_guard(guard)
    if eps is None and norm == "l2":
        raise InputError("An L2 audit has no default budget. Give it one, such as eps=0.5.")
    if unknown := set(effort) - set(_EFFORT):
        raise InputError(f"audit has no setting {min(unknown)!r}. Its effort takes: {', '.join(_EFFORT)}.")
    budget = Budget(norm, target.about.get("eps", _USUAL_EPS) if eps is None else eps)
    attack = Adaptive(budget, Effort(**effort))
    with torch.inference_mode(False), torch.enable_grad(), full_precision():
        images = target.preprocess(images)
        clean, labels = images.detach().cpu().clone(), as_labels(labels, len(images)).cpu().clone()
        if not len(clean):
            raise InputError("There are no images to audit. Give at least one.")
        target.check_shape(clean)
        judged, worst = judge_adaptive(
            Runtime.beside(target, seed, progress), "the audit", attack, target, clean, labels
        )
    outcomes, review = judged.outcomes, judged.review.plain() if judged.review else {}
    return AuditResult(
        worst.to(images.device) / 255,
        Verdict(*(column.to(images.device) for column in (outcomes.label, outcomes.score, outcomes.flagged))),
        rate(outcomes.undetected_errors()),
        rate(outcomes.correct(outcomes.label)),
        [Check(**check) for check in review.get("checks", [])],
        review.get("found_by", {}),
        review.get("curves", {}),
        {name: Estimate(**each) for name, each in review.get("controls", {}).items()},
        budget,
        review.get("ran", {}),
    )


def _as_guard(network: nn.Module) -> guard.Guard:
    return network if isinstance(network, guard.Guard) else unguarded(network)
