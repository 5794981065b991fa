"""From a classifier and clean images to a guard."""

import secrets
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack, are_probabilities, check_labels
from advsieve.attacks.budget import Budget
from advsieve.data.harmless import HARMLESS, changed
from advsieve.data.source import UNLABELLED, ImageSet
from advsieve.detectors import Detector
from advsieve.errors import InputError
from advsieve.guard.calibration import (
    DEFAULT_FALSE_ALARM,
    Calibration,
    check_calibration_size,
    check_can_flag,
    check_judged,
)
from advsieve.guard.companion import Companion, least_lead
from advsieve.guard.core import Guard, reseeded
from advsieve.guard.provenance import Provenance
from advsieve.images import Pairs, is_small, mark_of
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_images
from advsieve.metrics import rate
from advsieve.nets.adapter import logits_in_batches
from advsieve.nets.behaviour import class_count
from advsieve.ops.devices import device_of, is_tunable, placed
from advsieve.part import Part
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.pipeline.certification import fit_noise_tuned
from advsieve.pipeline.recovery import fit_recovery, recovery_plan
from advsieve.pipeline.vetting import check_agreement, labels_of, predictions
from advsieve.purifiers import Purifier
from advsieve.training.recipe import RecoveryPlan, SmoothingPlan

USUAL_GIVE_UP = 0.07


@dataclass(frozen=True)
class FitPlan:
    """`eps` is the L∞ budget that the guard is for, and `attack` one that its parts should learn from.

    With a `label_mend`, labels that the classifier contradicts are refused with that advice. A
    `companion` may cost `give_up` of the clean accuracy.
    """

    detector: Detector
    eps: float
    false_alarm: float | None = None
    purifier: Purifier | None = None
    recovery: RecoveryPlan | Literal["auto"] | None = "auto"
    attack: Attack | None = None
    label_mend: str | None = None
    may_flag_nothing: bool = False
    smoothing: SmoothingPlan | None = None
    companion: nn.Module | None = None
    give_up: float | None = None

    def __post_init__(self) -> None:
        if self.give_up is not None and self.companion is None:
            raise InputError(
                "give_up is the price of a companion, and there is none. Give one, or leave it out."
            )
        if not 0 <= (self.give_up or 0) < 1:
            raise InputError(f"give_up is a share of the images, such as 0.07, not {self.give_up:g}.")
        if (self.detector.learns or self.purifier or self.label_mend) and not Budget(
            "linf", self.eps
        ).moves_pixels:
            raise InputError(
                f"eps={self.eps:g} is less than one grey level, so there is no attack. Use 1/255 or more."
            )

    @property
    def rate(self) -> float | None:
        """The rate to calibrate for, or None where the method's own rule stands."""
        unset = self.false_alarm is None and self.detector.published_threshold() is None
        return DEFAULT_FALSE_ALARM if unset else self.false_alarm


def fit(
    runtime: Runtime,
    classifier: nn.Module,
    preprocessing: Preprocessing | None,
    plan: FitPlan,
    defence: ImageSet,
    calibration: ImageSet,
    train: Pairs | None = None,
) -> Guard:
    """The parts learn from `defence`, copies of the classifier from `train` if there is that, and the
    threshold is set on `calibration`. Where images have no labels, the classifier's stand in.
    """
    taught, held_out = set(map(mark_of, defence.images)), [*map(mark_of, calibration.images)]
    # A repeated image must not both teach the detector and set its threshold.
    calibration = calibration.rows([at for at, mark in enumerate(held_out) if mark not in taught])
    if plan.rate is not None:
        check_calibration_size(len(calibration.names), plan.rate)
    provenance = Provenance(plan.eps, plan.rate, seed=runtime.seed, fitted_on=sorted({*taught, *held_out}))
    provenance.calibrated_on = sorted(set(held_out) - taught)
    detector, purifier, recovery = plan.detector, plan.purifier, None
    with placed(runtime.device, classifier, detector, purifier):
        pairs = defence.images, _vetted_labels(runtime, classifier, plan, defence, calibration, provenance)
        companion = _companion(runtime, classifier, plan, (defence, calibration), provenance)
        wanted = plan.recovery if purifier else None
        recovering = recovery_plan(classifier, pairs[0]) if isinstance(wanted, str) else wanted
        data = FitData(
            runtime,
            classifier,
            pairs,
            plan.eps,
            plan.attack,
            provenance.findings,
            preprocessing,
        )
        for part in filter(None, (purifier, detector)):
            fit_part(part, data)
        if purifier and recovering:
            recovery = fit_recovery(data, purifier, recovering, train or pairs)
        threshold, scores = calibrate(runtime, detector, calibration, plan.rate, plan.may_flag_nothing)
        smoothing = plan.smoothing if is_tunable(classifier) else None
        noise_tuned = fit_noise_tuned(data, smoothing, train or pairs) if smoothing else None
    guard = Guard(
        classifier,
        detector,
        threshold,
        purifier,
        recovery,
        provenance=provenance,
        preprocessing=preprocessing,
        noise_tuned=noise_tuned,
        companion=companion,
        calibration=scores,
    )
    return guard.to(device_of(classifier, torch.device("cpu")))


def fit_part(part: Part, data: FitData) -> None:
    if getattr(part, "learns", True):
        with placed(data.runtime.device, data.classifier, part):
            part.reseed(data.runtime.seed)
            part.fit_to(data)
            part.reseed(secrets.randbits(63))


def _companion(
    runtime: Runtime, classifier: nn.Module, plan: FitPlan, sets: tuple[ImageSet, ...], provenance: Provenance
) -> Companion | None:
    if (network := plan.companion) is None:
        return None
    images = torch.cat([each.images for each in sets if each.names])
    own, wanted = (class_count(each, images.shape[1:]) for each in (network, classifier))
    if own != wanted:
        raise InputError(
            f"The companion has {own} classes, and the classifier {wanted}. Give it the same ones."
        )
    labels = torch.cat([labels_of(runtime, classifier, each) for each in sets])
    right = torch.cat([predictions(runtime, classifier, each) for each in sets]) == labels
    work = torch.no_grad()(lambda shard: logits_in_batches(network, shard / 255))
    logits = map_images(runtime, "Asking the companion", work, network, images)
    check_judged(logits.isfinite().all(1), [name for each in sets for name in each.names], "companion gives")
    if are_probabilities(logits):
        raise InputError("The companion returns probabilities. Remove its final softmax.")
    give_up = USUAL_GIVE_UP if plan.give_up is None else plan.give_up
    companion = Companion(network, least_lead(logits, labels, right, give_up))
    sure, agrees = companion.is_sure(logits), logits.argmax(1) == labels
    provenance.findings["companion"] = {
        "give_up": give_up,
        "decides": rate(sure)._asdict(),
        "accuracy": rate(agrees)._asdict(),
        "mixed_accuracy": rate(torch.where(sure, agrees, right))._asdict(),
    }
    return companion


def _vetted_labels(
    runtime: Runtime,
    classifier: nn.Module,
    plan: FitPlan,
    defence: ImageSet,
    calibration: ImageSet,
    provenance: Provenance,
) -> Tensor:
    classes = class_count(classifier, defence.images.shape[1:])
    predicted = [predictions(runtime, classifier, each) for each in (defence, calibration)]
    if (defence.labels == UNLABELLED).all():
        return predicted[0]
    check_labels(classes, labels := torch.cat([defence.labels, calibration.labels]))
    if plan.label_mend:
        check_agreement(labels, torch.cat(predicted), plan.label_mend)
    provenance.accuracy = rate(predicted[0] == defence.labels)._asdict()
    return defence.labels


def calibrate(
    runtime: Runtime,
    detector: Detector,
    clean: ImageSet,
    false_alarm: float | None,
    may_flag_nothing: bool = False,
) -> tuple[float, Calibration | None]:
    """The threshold for this rate, with the clean scores behind it. Given no rate, any published one."""
    if false_alarm is None and (published := detector.published_threshold()) is not None:
        return published, None
    # The detector keeps its own randomness, which may be a secret.
    score, wanted = reseeded(detector, runtime.seed).score, false_alarm or DEFAULT_FALSE_ALARM
    scores = map_images(runtime, "Calibrating", score, detector, clean.images, ("scores", runtime.seed))
    check_judged(scores.isfinite(), clean.names, "detector's score is")
    if not may_flag_nothing:
        check_can_flag(detector, clean.images, scores, wanted)
    rows = [scores]
    # On photos this would add half to the cost of a fit, and their few scores would decide it by chance.
    if getattr(detector, "spares_harmless", False) and is_small(clean.images.shape[1:]):
        for name, (change, strength) in HARMLESS.items():
            images = changed(clean.images, [change], runtime.seed, name, strength)
            found = map_images(
                runtime, f"Calibrating: {name}", score, detector, images, ("scores", runtime.seed)
            )
            rows.append(torch.where(found.isfinite(), found, scores))
    return (calibration := Calibration(torch.stack(rows))).threshold(wanted), calibration
