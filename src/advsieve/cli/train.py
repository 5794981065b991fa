"""`train.py`: the classifier and the data that the settings name, one fit, and the saved guard."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from advsieve.cli import build
from advsieve.cli.inputs import LABEL_MEND, open_classifier_and_data, open_companion, own_arguments
from advsieve.cli.overrides import chosen, refuse_unused
from advsieve.cli.runs import save_run
from advsieve.cli.session import announce, remember_guard, tracked
from advsieve.cli.settings import TrainSettings
from advsieve.data.source import UNLABELLED, ImageSet
from advsieve.data.splits import Splits
from advsieve.detectors import Detector
from advsieve.errors import InputError
from advsieve.guard.calibration import check_calibration_size
from advsieve.guard.core import Guard
from advsieve.guard.saving import encoded, own_parts
from advsieve.images import Pairs, mark_of
from advsieve.loops.runtime import Runtime
from advsieve.metrics import Estimate
from advsieve.nets.behaviour import class_count, signature_of
from advsieve.nets.named import is_factory
from advsieve.ops.devices import trainable_copy
from advsieve.pipeline.fit import FitPlan, fit
from advsieve.pipeline.judge import held_out_detection
from advsieve.pipeline.vetting import labels_of, predictions
from advsieve.purifiers import Purifier
from advsieve.report.figures import scatter
from advsieve.report.logs import Logs
from advsieve.report.tables import cell, lambda_tables, print_tables, text_of
from advsieve.training.fit import train
from advsieve.training.modules import ClassifierModule

# An experiment's further work, given the guard and the splits.
Sequel = Callable[[Runtime, Logs, Guard, Splits], None]


def run(settings: TrainSettings, folder: Path, sequel: Sequel | None = None) -> None:
    wanted, dataset = settings.classifier, settings.dataset
    if dataset.name == "photos":
        raise InputError("photos are too few to fit a guard on. Run: python evaluate.py dataset=photos")
    if (wanted.hardening or chosen("experiment") == "hardened") and not (wanted.hardening and wanted.recipe):
        raise InputError(
            "Nothing would be hardened, as this classifier has no recipe. Leave classifier= out. For weights "
            "that are hardened already, use detector=margin purifier=none without experiment=hardened."
        )
    # All that could fail after hours is checked first.
    classifier, splits, preprocessing, class_names = open_classifier_and_data(settings)
    classes = class_count(classifier, preprocessing.shape) if settings.companion else 0
    companion = open_companion(settings, preprocessing.shape, classes) if settings.companion else None
    if settings.trains_companion and not len(splits.train):
        raise InputError(
            f"dataset={dataset.name} has no images to train a companion on. Give companion.name."
        )
    plan = _plan(settings, classifier, sequel is not None)
    if plan.rate is not None:
        check_calibration_size(len(splits.calibration), plan.rate)
    defence, sizes = splits.defence.load(), {name: len(split) for name, split in vars(splits).items()}
    tunings = settings.recovery if plan.purifier else None, plan.smoothing
    needed = (
        None
        if wanted.recipe or settings.trains_companion
        else max(each.images if each else 0 for each in tunings)
    )
    examples = splits.train.load(needed) if len(splits.train) and needed != 0 else None

    with tracked(
        settings, folder, signature_of(classifier, preprocessing.shape) if wanted.source else None
    ) as (runtime, logs):
        counts = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
        announce(runtime, f"{dataset.name}: {counts} images. Pictures are {preprocessing}.")
        data = None if examples is None else _labelled(runtime, classifier, examples)
        if wanted.recipe and data:
            _train(runtime, settings, "classifier", classifier, data, _labelled(runtime, classifier, defence))
        if settings.companion:
            companion = trainable_copy(classifier) if companion is None else companion
            if settings.trains_companion and data:
                _train(
                    runtime, settings, "companion", companion, data, _labelled(runtime, classifier, defence)
                )
            plan = replace(plan, companion=companion)
        if wanted.source:
            predictions(runtime, classifier, splits.test.load(dataset.limit or 1000))
        guard = fit(
            runtime, classifier, preprocessing, plan, defence, held_out := splits.calibration.load(), data
        )
        # These have no official split here, so their training pictures must be known too.
        trained_on = sorted(map(mark_of, data[0])) if data and dataset.name in ("folder", "imagenet") else []
        fitted_on = guard.provenance.fitted_on + trained_on
        guard.provenance = replace(
            guard.provenance,
            dataset=dataset.name,
            splits=sizes,
            class_names=[*class_names],
            fitted_on=fitted_on,
        )
        if runtime.leads:
            save_run(*encoded(guard), folder, settings)
            remember_guard(dataset.name, folder / "guard")
        detected = held_out_detection(runtime, guard, held_out)
        if runtime.leads:
            _report(guard, detected, logs)
            _say_what_next(settings, guard, folder / "guard")
        if sequel:
            sequel(runtime, logs, guard, splits)


def _labelled(runtime: Runtime, classifier: nn.Module, images: ImageSet) -> Pairs:
    unlabelled = (images.labels == UNLABELLED).any()
    return images.images, labels_of(runtime, classifier, images) if unlabelled else images.labels


def _train(
    runtime: Runtime, settings: TrainSettings, name: str, network: nn.Module, data: Pairs, validation: Pairs
) -> None:
    wanted = getattr(settings, name)
    learner = ClassifierModule(network, wanted.training, name, wanted.hardening, settings.linf)
    train(runtime, learner, data, validation, runtime.training_precision())


def _plan(settings: TrainSettings, classifier: nn.Module, has_sequel: bool) -> FitPlan:
    detector = build.part(settings.detector or {}, Detector, classifier)
    # An experiment's own purifier settings must not bring back one that was turned off.
    wanted = None if chosen("purifier") == "none" else settings.purifier
    purifier = build.part(wanted, Purifier, classifier) if wanted else None
    unused = {}
    if not any(each and each.learns_from_attacks for each in (detector, purifier)):
        unused["attack"] = "neither this detector nor the purifier learns from it"
    if settings.attack.norm != "l2" and not has_sequel:
        unused["eps_l2"] = "it is the budget of an L2 attack=, and the guard is otherwise fitted for eps"
    if purifier is None:
        unused |= dict.fromkeys(["purifier.", "regressor.", "recovery."], "this guard has no purifier")
    if not settings.classifier.recipe and not has_sequel:
        unused["classifier.training"] = "with classifier.weights it is not trained; see classifier=finetune"
    if settings.companion and not settings.trains_companion:
        why = "a companion with a name or weights is taken as it is; see companion.finetune"
        unused |= dict.fromkeys(["companion.training", "companion.hardening"], why)
    refuse_unused(unused)
    recovery: Any = settings.recovery if "recovery" in settings.model_fields_set else "auto"
    mend = LABEL_MEND if settings.classifier.source and not settings.classifier.recipe else None
    return FitPlan(
        detector,
        settings.linf,
        settings.false_alarm,
        purifier,
        recovery,
        build.chosen_attack(settings),
        mend,
        smoothing=None if chosen("smoothing") == "none" else settings.smoothing,
        # Until the companion is trained, the classifier holds its place.
        companion=classifier if settings.companion else None,
        give_up=settings.give_up,
    )


def _report(guard: Guard, detected: Estimate, logs: Logs) -> None:
    print_tables(tables := lambda_tables(guard.provenance.findings))
    for table in tables:
        logs.table(table.key, *table.numbers())
    if sample := guard.provenance.findings.get("lambda_sample"):
        logs.pictures("plots", {"lambda": scatter(sample, "searched λ", "predicted λ")})

    def shown(estimate: Estimate) -> str:
        return text_of(cell(estimate)).replace("\n", " (") + ")"

    if accuracy := guard.provenance.accuracy:
        print(f"Accuracy on held-out images: {shown(Estimate(**accuracy))}.")
        logs.metrics({"guard/accuracy": accuracy["value"]})
    else:
        print("The pictures have no labels, so the classifier's predictions stand in.")
    if mix := guard.provenance.findings.get("companion"):
        decides, together = (shown(Estimate(**mix[key])) for key in ("decides", "mixed_accuracy"))
        print(f"The companion decides {decides} of them, which leaves an accuracy of {together}.")
    wanted = guard.provenance.false_alarm
    rule = "the paper's rule" if wanted is None else f"for at most {100 * wanted:g}% false alarms"
    print(f"Threshold: {guard.threshold:.3f}, {rule}.")
    logs.metrics({"guard/threshold": guard.threshold})
    if detected.value is not None:
        print(f"Detected, of successful PGD on held-out images, unaware of it: {shown(detected)}.")
        logs.metrics({"guard/detection_rate": detected.value})


def _say_what_next(settings: TrainSettings, guard: Guard, saved: Path) -> None:
    arguments = [f"dataset={settings.dataset.name}", f"guard={saved}"]
    arguments += [] if settings.data_dir is None else [f"data_dir={settings.data_dir}"]
    arguments += [] if settings.dataset.labelled else ["dataset.labelled=false"]
    if is_factory(source := settings.classifier.source):
        arguments += [f"classifier.name={source}"]
        arguments += [
            f"+classifier.{key}={value}" for key, value in own_arguments(settings.classifier).items()
        ]
    if settings.companion and is_factory(robust := settings.companion.source):
        given = {"name": robust} | own_arguments(settings.companion, "companion")
        arguments += [f"+companion.{key}={value}" for key, value in given.items()]
    for key, name in own_parts(guard).items():
        arguments += [f"+{key}._target_={name}"]
    print(f"Guard: {saved}")
    print("Judge it on the test images with:", shlex.join(["advsieve", "evaluate", *arguments]))
