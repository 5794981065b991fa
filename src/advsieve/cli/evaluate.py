"""`evaluate.py`: the guard, data and attacks that the settings name, one evaluation, and its report."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from advsieve.cli import build
from advsieve.cli.inputs import LABEL_MEND, named_classifier, open_data
from advsieve.cli.overrides import chosen, refuse_unused, typed
from advsieve.cli.session import announce, latest_guard, tracked, typed_command
from advsieve.cli.settings import EvaluateSettings
from advsieve.data.splits import Splits
from advsieve.detectors import Detector, ShuffleDetect
from advsieve.errors import InputError
from advsieve.guard import saving
from advsieve.guard.core import Guard
from advsieve.images import mark_of
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import FitData
from advsieve.nets.behaviour import signature_of
from advsieve.nets.named import is_factory, own_classifier
from advsieve.pipeline.evaluate import evaluate
from advsieve.pipeline.fit import FitPlan, calibrate, fit, fit_part
from advsieve.pipeline.vetting import check_test_labels, labels_of
from advsieve.purifiers import Purifier


def run(settings: EvaluateSettings, folder: Path) -> None:
    build.attacks(settings)
    settings, guard, wanted = open_guard(settings)
    dataset, attacks = settings.dataset, build.attacks(settings)
    refuse_unused(
        unused_settings(settings, any(each and each.learns_from_attacks for each in wanted.values()))
    )
    detector = wanted.get("detector")
    fits = wanted.get("purifier") or (
        detector and (detector.learns or detector.published_threshold() is None)
    )
    splits = open_guard_splits(settings, guard, bool(fits or settings.false_alarm))
    test = splits.test.select(range(len(splits.test))[: settings.limit])

    with tracked(settings, folder, signature_of(guard.classifier, test.read([0]).shape[1:])) as (
        runtime,
        logs,
    ):
        if "folder" in guard.provenance.findings:
            announce(runtime, f"Guard: {guard.provenance.findings['folder']}")
        announce(runtime, f"Judging {len(test):,} of {len(splits.test):,} test images of {dataset.name}.")
        if dataset.name == "folder":
            check_test_labels(guard, splits.test, LABEL_MEND)
        _refit(runtime, settings, guard, wanted, splits)
        notes = []
        if dataset.name == "photos" and len(splits.calibration):
            notes.append(
                "The threshold was set on crops of six other photos, so its rate may not carry over."
            )
        setup = {"dataset": dataset.name, "command": typed_command(), "settings": settings.plain()}
        evaluation = evaluate(
            runtime, guard, attacks, test, setup, notes, settings.suite.certification, splits.train
        )
        if runtime.leads:
            evaluation.publish(folder, logs)


def open_guard(settings: EvaluateSettings) -> tuple[EvaluateSettings, Guard, dict[str, Any]]:
    """The settings with the guard's own ε, the guard, and the parts that are to replace its own."""
    dataset, network = settings.dataset, settings.classifier
    configs = {"detector": (settings.detector, Detector), "purifier": (settings.purifier, Purifier)}
    made = {key: build.part_factory(config, base) for key, (config, base) in configs.items() if config}
    if settings.guard is None and dataset.pretrained:
        classifier = named_classifier(network)
        guard = Guard(classifier, ShuffleDetect(classifier), -math.inf)
        guard.preprocessing = None  # it follows from the settings
        guard.provenance.findings["classifier"] = getattr(classifier, "config", {}).get(
            "name", network.source
        )
        wanted: dict[str, Any] = {"detector": guard.detector}
    else:
        guard, wanted = _saved_guard(settings, {key: each.func for key, each in made.items()}), {}
    for key, each in made.items():
        kept = getattr(guard, key)
        # The class alone names the guard's own part.
        if (
            key not in wanted
            and type(kept) is each.func
            and key in saving.own_parts(guard)
            and not each.keywords
        ):
            continue
        other = build.part(*configs[key], guard.classifier)  # type: ignore[arg-type]
        if key in wanted or type(kept) is not each.func or other.config != kept.config:
            wanted[key] = other
    if chosen("purifier") == "none":
        wanted["purifier"] = None
    if settings.eps is None and not typed("dataset.eps"):
        settings = settings.model_copy(update={"eps": guard.provenance.eps})
    return settings, guard, wanted


def _saved_guard(settings: EvaluateSettings, classes: dict[str, Any]) -> Guard:
    dataset, network, own = settings.dataset, settings.classifier, None
    unused = ["classifier.mean", "classifier.std", "classifier.weights", "classifier.training"]
    if network.source and is_factory(network.source):
        own = own_classifier(network.source, network.model_extra)
    else:
        unused.append("classifier.")
    refuse_unused(
        dict.fromkeys(unused, "a trained guard brings its own classifier, and takes only the code of yours")
    )
    folder = settings.guard or latest_guard(dataset.name, settings.data_dir)
    robust = own_classifier(given.name, given.model_extra) if (given := settings.companion) else None
    guard = saving.load(folder, own, companion=robust, **classes)
    guard.provenance.findings["folder"] = str(folder)
    if dataset.part_of and guard.provenance.dataset == dataset.part_of:
        raise InputError(
            f"This guard was trained on {dataset.part_of}, which includes the test images of {dataset.name}. "
            f"Use dataset={dataset.part_of}."
        )
    return guard


def _refit(
    runtime: Runtime, settings: EvaluateSettings, guard: Guard, wanted: dict[str, Any], splits: Splits
) -> None:
    """Put the wanted parts and rate into the guard. Its files stay as they are."""
    attack, rate = build.chosen_attack(settings), settings.false_alarm
    if detector := wanted.get("detector"):
        plan = FitPlan(detector, settings.linf, rate, attack=attack)
        fitted = fit(runtime, guard.classifier, None, plan, splits.defence.load(), splits.calibration.load())
        guard.detector, guard.threshold, guard.provenance.false_alarm = detector, fitted.threshold, plan.rate
        guard.calibration = fitted.calibration
    elif rate:
        guard.threshold, guard.calibration = calibrate(
            runtime, guard.detector, splits.calibration.load(), rate
        )
        guard.provenance.false_alarm = rate
    if "purifier" in wanted:
        # The recovery classifier was tuned to another purifier's images.
        guard.purifier, guard.recovery = wanted["purifier"], None
        guard.provenance.findings.pop("lambda_choices", None)
    if purifier := wanted.get("purifier"):
        pairs = (defence := splits.defence.load()).images, labels_of(runtime, guard.classifier, defence)
        fit_part(purifier, FitData(runtime, guard.classifier, pairs, settings.linf, attack))


def open_guard_splits(settings: EvaluateSettings, guard: Guard, held_out: bool) -> Splits:
    """Without `held_out`, the defence and calibration splits may be empty."""
    dataset, made = settings.dataset, guard.provenance
    asked = sizes = {"defence": dataset.defence, "calibration": dataset.calibration}
    if at_home := made.dataset == dataset.name:
        sizes = {name: (made.splits or asked)[name] for name in asked}
        why = "a guard's own splits can be cut down, but not enlarged"
        refuse_unused({f"dataset.{name}": why for name in asked if asked[name] > sizes[name]})
    # A guard that was fitted on ImageNet photos must not be tested on them.
    held_out |= at_home and dataset.name == "imagenet"
    splits, guard.preprocessing, _ = open_data(
        settings, guard.classifier, [size * held_out for size in sizes.values()], guard
    )
    seen, test = set() if at_home else set(made.fitted_on), splits.test
    if dataset.name == "imagenet":
        # Its files can repeat a picture under another name.
        seen |= {
            *made.fitted_on,
            *(
                mark_of(image)
                for each in (splits.defence, splits.calibration)
                for image in each.load().images
            ),
        }
    if seen and dataset.name != "folder":
        test = test.unseen(seen, settings.limit)
    if not len(test):
        raise InputError("The guard was fitted on all of these pictures. Give data_dir a folder of others.")
    fewer = {
        name: (split := getattr(splits, name)).select(range(len(split))[: asked[name]])
        for name in asked
        if typed(f"dataset.{name}")
    }
    return replace(splits, test=test, **fewer)


def unused_settings(settings: EvaluateSettings, learning: bool) -> dict[str, str]:
    unused, attacks = {}, [*settings.suite.attacks.values(), *[settings.attack] * learning]
    if not learning:
        unused["attack"] = "it is what a part learns from, and none does here; suite= chooses what to test"
    if not attacks and settings.suite.certification:
        unused["eps"] = "the radii of this suite follow suite.certification.sigma"
    if not any(each.norm == "l2" and each.eps is None for each in attacks):
        unused["eps_l2"] = "no attack of this suite takes its L2 budget from there"
    return unused
