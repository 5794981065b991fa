"""`advsieve.Guard` and `advsieve.audit`: the guard, with the stages and the bundle that lie above it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from advsieve import bundle, guard
from advsieve.adaptive.checks import Check
from advsieve.adaptive.plan import Adaptive, Effort
from advsieve.adaptive.traits import unguarded
from advsieve.attacks.budget import Budget
from advsieve.detectors import Detector
from advsieve.errors import InputError
from advsieve.guard import Verdict
from advsieve.images import as_images, as_labels
from advsieve.metrics import Estimate, rate


class Guard(guard.Guard):
    __doc__ = guard.Guard.__doc__

    @classmethod
    def fit(
        cls,
        classifier: nn.Module,
        images: Tensor,
        labels: Tensor,
        eps: float = 8 / 255,
        false_alarm: float | None = None,
        *,
        detector: str | Detector = "fused",
        repair: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Guard a classifier against L∞ attacks of size `eps`, given a few hundred clean images.

        Half of the images set the threshold for `false_alarm` (0.02 by default; ShuffleDetect's default
        is its paper's rule). The rest teach the detector and, if `repair`, the purifier and recovery
        classifier. The classifier is left as it was.
        """
        from advsieve.stages.own import fit_own_guard  # Lightning is slow to import

        with torch.inference_mode(False), torch.enable_grad():
            fitted = fit_own_guard(
                classifier, images, labels, eps, false_alarm, detector, repair, seed, progress
            )
        return cls(**fitted.parts())

    @classmethod
    def load(cls, folder: str | Path, classifier: nn.Module | None = None) -> Self:
        """Read a saved guard. For a network of your own pass `classifier`; a copy gets the saved weights."""
        return cls(**bundle.load(folder, classifier).parts()).eval()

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
        return "\n".join([*lines, f"{passed} of {len(self.checks)} checks passed.", *failed])


def audit(
    guard: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float = 8 / 255,
    *,
    norm: Literal["linf", "l2"] = "linf",
    seed: int = 0,
    progress: bool = True,
    **effort: Any,
) -> AuditResult:
    """Attack a guard, or a bare classifier, with full knowledge of it, and check that the attack worked.

    The worst image is one that is labelled wrong and not flagged; failing that, one labelled wrong.
    `effort` takes `attacks`, `steps`, `rivals`, `queries` and `study`.
    """
    from advsieve.loops.runtime import Runtime  # Lightning is slow to import
    from advsieve.stages.score import judge_adaptive

    attack, target = Adaptive(Budget(norm, eps), Effort(**effort)), _as_guard(guard)
    with torch.inference_mode(False), torch.enable_grad():
        clean, labels = as_images(images).detach().cpu().clone(), as_labels(labels, len(images)).cpu().clone()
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
    )


def _as_guard(network: nn.Module) -> guard.Guard:
    return network if isinstance(network, guard.Guard) else unguarded(network)
