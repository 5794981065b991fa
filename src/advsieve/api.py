"""`Guard.fit`, `harden`, `evaluate` and `audit`: the pipeline on what a caller holds in Python."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from advsieve.adaptive.checks import Check, what_ran
from advsieve.adaptive.plan import Adaptive, Effort
from advsieve.adaptive.traits import as_guard
from advsieve.attacks.base import Attack, check_labels, sent_through
from advsieve.attacks.budget import Budget
from advsieve.data.source import ImageSet, Source
from advsieve.detectors import DETECTORS, Detector
from advsieve.errors import InputError, check_eps
from advsieve.guard.core import USUAL_EPS, Guard, Images
from advsieve.guard.verdict import Flags
from advsieve.images import as_labels, to_uint8
from advsieve.metrics import Estimate, rate
from advsieve.nets.behaviour import class_count, suits_bfloat16
from advsieve.nets.named import imported, load_classifier
from advsieve.nets.pretrained import Normalised
from advsieve.ops.devices import is_tunable, trainable_copy, without_autocast
from advsieve.pictures.choice import Size
from advsieve.pictures.preprocessing import Resize
from advsieve.purifiers import Purifier
from advsieve.training.recipe import Hardening, Recipe

if TYPE_CHECKING:
    from advsieve.loops.runtime import Runtime
    from advsieve.report.evaluation import Evaluation

_FEWEST_TO_HARDEN = 40
_EFFORT = [each.name for each in fields(Effort)]
_LABEL_MEND = (
    "that it normalises [0, 1] images itself, and the order of the labels. If it really is that weak, give "
    "its own predictions as the labels."
)


@contextmanager
def _beside(network: nn.Module, seed: int, progress: bool) -> Iterator[Runtime]:
    """With gradients and without autocast, whatever the caller has set."""
    from advsieve.loops.runtime import Runtime  # Lightning is slow to import

    with torch.inference_mode(False), torch.enable_grad(), without_autocast():
        yield Runtime.beside(network, seed, progress)


def fit_guard(
    classifier: nn.Module | str,
    images: Images,
    labels: Tensor | Sequence[int],
    eps: float,
    false_alarm: float | None,
    detector: str | Detector,
    purifier: Purifier | None,
    companion: nn.Module | str | None,
    give_up: float | None,
    steps: dict[str, Any],
    seed: int,
    progress: bool,
) -> Guard:
    from advsieve.pipeline.fit import FitPlan, fit
    from advsieve.pipeline.inputs import halved, model_inputs

    network = load_classifier(classifier) if isinstance(classifier, str) else classifier
    if isinstance(detector, str):
        kind: Any = imported(detector) if ":" in detector else DETECTORS.get(detector)
        if kind is None:
            raise InputError(f"There is no detector {detector!r}. Choose from: {', '.join(DETECTORS)}.")
        detector = kind.for_classifier(network)
    robust = load_classifier(companion) if isinstance(companion, str) else companion
    plan = FitPlan(
        detector, eps, false_alarm, purifier, label_mend=_LABEL_MEND, companion=robust, give_up=give_up
    )
    with _beside(network, seed, progress) as runtime:
        names, inputs, preprocessing = model_inputs(network, images, **steps)
        given = ImageSet(names, inputs, as_labels(labels, len(names)).cpu())
        guard = fit(runtime, network, preprocessing, plan, *halved(given, plan.rate, seed))
    guard.provenance.class_names = list(network.class_names) if isinstance(network, Normalised) else []
    return guard


def harden(
    classifier: nn.Module | str,
    images: Images,
    labels: Tensor | Sequence[int],
    eps: float = USUAL_EPS,
    *,
    epochs: int = 10,
    rate: float = 0.02,
    steps: int = 1,
    size: Size = None,
    resize: Resize = None,
    seed: int = 0,
    progress: bool = True,
) -> nn.Module:
    """A copy of the classifier, trained further on L∞ attacks of size `eps`, with its weights averaged.

    A tenth of the images, and at most 256, are held out to notice catastrophic overfitting. `size` and
    `resize` are as for `Guard.fit`, which can take the result as its classifier or its `companion`.
    """
    from advsieve.pipeline.inputs import model_inputs
    from advsieve.training.fit import train
    from advsieve.training.modules import ClassifierModule

    check_eps(eps)
    given = load_classifier(classifier) if isinstance(classifier, str) else classifier
    if not is_tunable(given):
        raise InputError("This classifier cannot be trained. Give it before export or quantisation.")
    recipe = Recipe(epochs, 32, rate, one_cycle=True, weight_decay=1e-4, shift=2)
    hardening = Hardening(steps, average=0.05)
    with _beside(given, seed, progress) as runtime:
        _, inputs, _ = model_inputs(given, images, size=size, resize=resize, interpolation=None)
        if len(inputs) < _FEWEST_TO_HARDEN:
            raise InputError(f"Hardening needs at least {_FEWEST_TO_HARDEN} images. Give more.")
        check_labels(class_count(given, inputs.shape[1:]), truth := as_labels(labels, len(inputs)).cpu())
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(seed))
        held_out, taught = (
            (inputs[rows], truth[rows]) for rows in order.tensor_split([min(256, len(order) // 10)])
        )
        learner = ClassifierModule(network := trainable_copy(given), recipe, hardening=hardening, eps=eps)
        half = runtime.half and suits_bfloat16(network, inputs[:4] / 255)
        train(runtime, learner, taught, held_out, "bf16-mixed" if half else "32-true")
    return network


def evaluate(
    guard: nn.Module,
    images: Images,
    labels: Tensor | Sequence[int],
    suite: str | Mapping[str, Attack] = "quick",
    *,
    eps: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> "Evaluation":  # noqa: UP037, as inspect.signature would look the name up
    """Attack a guard with a suite, or with attacks by their names, as `evaluate.py` does.

    The result's `metrics` are those of `metrics.json`, and `save(folder)` writes the report. `eps` is by
    default the guard's own. Images that it was fitted on are left out.
    """
    from advsieve.cli.suites import suite_named
    from advsieve.pipeline import evaluate as pipeline

    target = as_guard(guard)
    if eps is not None and not isinstance(suite, str):
        raise InputError("Attacks that are given have their own budgets. Leave eps out.")
    made = target.provenance
    attacks, certification = (
        suite_named(suite, made.dataset, made.eps if eps is None else eps)
        if isinstance(suite, str)
        else (suite, None)
    )
    with _beside(target, seed, progress) as runtime:
        inputs = to_uint8(target.preprocess(images)).cpu()
        given = Source.numbered("images", as_labels(labels, len(inputs)).tolist(), inputs.__getitem__)
        test = given.unseen(set(made.fitted_on), None)
        notes = [f"{len(given) - len(test):,} images that the guard was fitted on were left out."] * (
            len(test) < len(given)
        )
        setup = {
            "dataset": "the given images",
            "command": f"advsieve.evaluate(guard, images, labels, {suite!r})",
            "settings": {"seed": seed},
        }
        return pipeline.evaluate(runtime, target, attacks, test, setup, notes, certification)


@dataclass(frozen=True)
class AuditResult:
    """`images` are the worst found, and `verdict` is the guard's on them, with fresh randomness."""

    images: Tensor
    verdict: Flags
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
        failed = [str(check) for check in self.checks if check.passed is False]
        passed = sum(bool(check.passed) for check in self.checks)
        ran = f"Ran at {self.budget}: {what_ran(self.ran)}."
        text = "\n".join([*lines, ran, f"{passed} of {len(self.checks)} checks passed.", *failed])
        # It must print wherever the output is not UTF-8.
        return text.replace("∞", "inf").replace("ε", "eps")


def audit(
    guard: nn.Module,
    images: Images,
    labels: Tensor | Sequence[int],
    eps: float | Budget | None = None,
    *,
    norm: Literal["linf", "l2"] = "linf",
    seed: int = 0,
    progress: bool = True,
    **effort: Any,
) -> AuditResult:
    """Attack a guard, or a bare classifier, with full knowledge of it, and check that the attack worked.

    The worst image is one that is labelled wrong and not flagged; failing that, one labelled wrong.
    An L∞ `eps` is by default the one that the guard was fitted for, or else 8/255. It may be a whole threat
    model, such as a `Patch`.
    `effort` takes `attacks`, `steps`, `rivals`, `queries` and `study`.
    """
    from advsieve.pipeline.judge import judge_adaptive

    target = as_guard(guard)
    if eps is None and norm == "l2":
        raise InputError("An L2 audit has no default budget. Give it one, such as eps=0.5.")
    if unknown := set(effort) - set(_EFFORT):
        raise InputError(f"audit has no setting {min(unknown)!r}. Its effort takes: {', '.join(_EFFORT)}.")
    eps = (target.provenance.eps or USUAL_EPS) if eps is None else eps
    budget = eps if isinstance(eps, Budget) else Budget(norm, eps)
    attack = sent_through(Adaptive(budget, Effort(**effort)), target.preprocessing)
    with _beside(target, seed, progress) as runtime:
        images = target.preprocess(images)
        clean, labels = images.detach().cpu().clone(), as_labels(labels, len(images)).cpu().clone()
        if not len(clean):
            raise InputError("There are no images to audit. Give at least one.")
        target.check_shape(clean)
        judged, worst = judge_adaptive(runtime, "the audit", attack, target, clean, labels)
    outcomes, review = judged.outcomes, judged.review.plain() if judged.review else {}
    return AuditResult(
        worst.to(images.device) / 255,
        Flags(*(column.to(images.device) for column in (outcomes.label, outcomes.score, outcomes.flagged))),
        rate(outcomes.undetected_errors()),
        rate(outcomes.correct(outcomes.label)),
        [Check(**check) for check in review.get("checks", [])],
        review.get("found_by", {}),
        review.get("curves", {}),
        {name: Estimate(**each) for name, each in review.get("controls", {}).items()},
        budget,
        review.get("ran", {}),
    )
