"""`evaluate.py`: guard, attacks, one verdict per image, metrics and reports."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from advsieve import bundle
from advsieve.behaviour import signature_of
from advsieve.calibration import check_calibration_size
from advsieve.cli.detector_settings import DetectorSettings
from advsieve.cli.inputs import LABEL_MEND, named_classifier, open_data
from advsieve.cli.overrides import refuse_unused, typed
from advsieve.cli.session import announce, latest_guard, tracked, typed_command
from advsieve.cli.settings import EvaluateSettings
from advsieve.cli.studies import run_leaderboard, run_shuffle_paper
from advsieve.data.source import UNLABELLED, ImageSet, Source
from advsieve.data.splits import Splits
from advsieve.errors import InputError
from advsieve.guard import Guard
from advsieve.images import mark_of
from advsieve.loops.runtime import Runtime, is_main_process
from advsieve.nets.named import is_factory, own_classifier
from advsieve.report.evaluation import Evaluation
from advsieve.report.publish import publish_evaluation
from advsieve.stages.detector import calibrate, detector_name, false_alarm_for, fit_detector, make_detector
from advsieve.stages.score import chunk_size, judge_guard
from advsieve.stages.vetting import check_agreement, labels_of, predictions

_STRONG, _LOOKED_AT = 0.6, 64


def run(values: dict[str, Any], folder: Path) -> None:
    settings = EvaluateSettings.parse(values)
    dataset = settings.dataset
    if {"clean", "worst_case"} & set(settings.suite.attacks):
        raise InputError("An attack cannot be called clean or worst_case. Give it another name.")
    attacks = settings.attacks(settings.suite)
    if settings.shuffle_paper:
        return run_shuffle_paper(settings, settings.shuffle_paper, folder)
    guard, to_fit, to_calibrate = _choose_guard(settings)
    if values["eps"] is None and not typed("dataset.eps") and "eps" in guard.about:
        settings = settings.model_copy(update={"eps": guard.about["eps"]})
        attacks = settings.attacks(settings.suite)
    refuse_unused(_unused(settings, guard, to_fit))
    if settings.leaderboard:
        return run_leaderboard(
            settings, settings.leaderboard, guard.classifier, _open_splits(settings, guard, True), folder
        )
    false_alarm = guard.about.get("false_alarm")
    splits = _open_splits(settings, guard, held_out=to_fit or (to_calibrate and false_alarm is not None))
    if to_calibrate and false_alarm is not None:
        check_calibration_size(len(splits.calibration), false_alarm)
    names, sample = splits.test.names[: settings.limit], splits.test.load(1)
    guard.check_shape(sample.images)
    announce(f"Judging {len(names):,} of {len(splits.test):,} test images of {dataset.name}.")

    signature = signature_of(guard.classifier, sample.images.shape[1:])
    with tracked("evaluate", settings, folder, signature) as (runtime, tracker):
        guard.detector.reseed(settings.seed)
        _check_folder_labels(runtime, settings, guard, splits.test)
        if to_fit:
            defence = splits.defence.load()
            pairs = defence.images, labels_of(runtime, guard.classifier, defence)
            lesson = settings.build(settings.attack)
            fit_detector(runtime, guard.detector, guard.classifier, settings.eps, lesson, pairs)
        if to_calibrate:
            clean = sample.rows([]) if false_alarm is None else splits.calibration.load()
            guard.threshold = calibrate(runtime, guard.detector, clean, false_alarm)
        chunks = splits.test.chunks(chunk_size(runtime, *sample.images.shape[2:]), settings.limit)
        labelled = ((each.images, labels_of(runtime, guard.classifier, each)) for each in chunks)
        judged = judge_guard(runtime, guard, attacks, labelled)
        if not is_main_process():
            return

        setup = {
            "dataset": dataset.name,
            "detector": detector_name(guard.detector),
            "detector_options": guard.detector.config,
            "threshold": guard.threshold,
            "preprocessing": str(guard.preprocessing),
            "purifier": guard.purifier is not None,
            "guard": {
                key: value for key, value in guard.about.items() if key not in ("fitted_on", "class_names")
            },
            "settings": settings.model_dump(mode="json"),
        }
        described = {
            name: each.model_dump(mode="json")
            | {
                "targeted": getattr(attacks[name], "targeted", False),
                "eps": attacks[name].budget.eps,
                "budget": str(attacks[name].budget),
            }
            for name, each in settings.suite.attacks.items()
        }
        outcomes = {name: each.outcomes for name, each in judged.items()}
        examples = {name: (each.examples, each.purified) for name, each in judged.items()}
        notes = _notes(settings, guard, sample, to_calibrate)
        if still := [name for name, each in attacks.items() if not each.budget.moves_pixels]:
            notes.append(f"No pixel could move under {', '.join(still)}: the budget is below one grey level.")
        reviews = {name: each.review.plain() for name, each in judged.items() if each.review}
        evaluation = Evaluation(setup, described, names, outcomes, examples, reviews, notes)
        publish_evaluation(evaluation, typed_command(), folder, tracker)


def _choose_guard(settings: EvaluateSettings) -> tuple[Guard, bool, bool]:
    """The guard, whether its detector is still to be fitted, and whether its threshold is still to be set."""
    dataset, wanted = settings.dataset, settings.detector
    if settings.guard is None and dataset.pretrained:
        classifier = named_classifier(settings.classifier)
        wanted = wanted or DetectorSettings(name="shuffle")
        detector = make_detector(wanted.name, classifier, wanted.options)
        about = {
            "classifier": getattr(classifier, "config", {}).get("name", settings.classifier.source),
            "false_alarm": false_alarm_for(detector, settings.false_alarm),
        }
        guard = Guard(classifier, detector, -math.inf, about=about)
        guard.preprocessing = None  # it follows from the settings
        return guard, detector.learns, True

    source = settings.classifier.source
    own = own_classifier(source, settings.classifier.model_extra) if source and is_factory(source) else None
    brought = "a trained guard brings its own classifier, and takes only the code of a network of your own"
    extra = [] if own is not None else [f"classifier.{key}" for key in settings.classifier.model_extra or ()]
    refuse_unused(dict.fromkeys(["classifier.mean", "classifier.std", *extra], brought))
    if settings.classifier.weights or (
        own is None and (source != dataset.pretrained or typed("classifier.name"))
    ):
        raise InputError(
            "A trained guard brings its own classifier. Pass classifier.weights to train.py instead."
        )
    folder = settings.guard or latest_guard(dataset.name, settings.data_dir)
    guard = bundle.load(folder, own)
    announce(f"Guard: {folder}")
    guard.about["folder"] = str(folder)
    if dataset.part_of and guard.about.get("dataset") == dataset.part_of:
        raise InputError(
            f"This guard was trained on {dataset.part_of}, which includes the test images of {dataset.name}. "
            f"Use dataset={dataset.part_of}."
        )
    detector = (
        guard.detector if wanted is None else make_detector(wanted.name, guard.classifier, wanted.options)
    )
    if type(detector) is type(guard.detector) and detector.config == guard.detector.config:
        if settings.false_alarm is not None:
            guard.about["false_alarm"] = settings.false_alarm
        return guard, False, settings.false_alarm is not None
    guard.detector, guard.about["false_alarm"] = detector, false_alarm_for(detector, settings.false_alarm)
    return guard, detector.learns, True


def _open_splits(settings: EvaluateSettings, guard: Guard, held_out: bool) -> Splits:
    dataset = settings.dataset
    asked = sizes = {"defence": dataset.defence, "calibration": dataset.calibration}
    if guard.about.get("dataset") == dataset.name:
        # Other sizes than the guard's own would reach into the images that trained its classifier.
        sizes = {name: guard.about["splits"][name] for name in asked}
        why = "a guard's own splits can be cut down, but not enlarged"
        refuse_unused({f"dataset.{name}": why for name in asked if asked[name] > sizes[name]})
    # A guard that was fitted on ImageNet photos must not be tested on them.
    held_out |= dataset.name == guard.about.get("dataset") == "imagenet"
    wanted = [size * held_out for size in sizes.values()]
    splits, guard.preprocessing, _ = open_data(settings, guard.classifier, wanted, guard)
    seen, test = set(guard.about.get("fitted_on", ())), splits.test
    if dataset.name == "imagenet":
        # Its files can repeat a picture under another name.
        seen |= {
            mark_of(image) for each in (splits.defence, splits.calibration) for image in each.load().images
        }
    if (
        seen
        and dataset.name != "folder"
        and (dataset.name == "imagenet" or dataset.name != guard.about.get("dataset"))
    ):
        test = test.unseen(seen, settings.limit)
    if not len(test):
        raise InputError("The guard was fitted on all of these pictures. Give data_dir a folder of others.")
    fewer = {
        name: (split := getattr(splits, name)).select(range(len(split))[: asked[name]])
        for name in asked
        if typed(f"dataset.{name}")
    }
    return replace(splits, test=test, **fewer)


def _unused(settings: EvaluateSettings, guard: Guard, to_fit: bool) -> dict[str, str]:
    unused, attacks = {}, list(settings.suite.attacks.values())
    if settings.leaderboard:
        unused["detector"] = "the leaderboard has its own, under leaderboard.detectors"
    if settings.leaderboard or (to_fit and guard.detector.learns_from_attacks):
        attacks.append(settings.attack)
    else:
        unused["attack"] = (
            "it is what a detector learns from, and none does here; suite= chooses what to test"
        )
    if not any(each.norm == "l2" and getattr(each, "eps", None) is None for each in attacks):
        unused["eps_l2"] = "no attack of this suite takes its L2 budget from there"
    return unused


def _check_folder_labels(runtime: Runtime, settings: EvaluateSettings, guard: Guard, test: Source) -> None:
    """A classifier that was weak from the start may be weak on a folder too."""
    strong = (guard.about.get("accuracy", {}).get("value") or 1) > _STRONG
    if settings.dataset.name == "folder" and strong and (test.labels != UNLABELLED).all():
        some = test.load(_LOOKED_AT)
        check_agreement(
            some.labels, predictions(runtime, guard.classifier, some), LABEL_MEND, only_if_sure=True
        )


def _notes(settings: EvaluateSettings, guard: Guard, test: ImageSet, calibrated_here: bool) -> list[str]:
    notes = []
    if (test.labels == UNLABELLED).all():
        notes.append(
            "These images are model-labelled, so the bare accuracy on clean ones is 100% by construction."
        )
    if guard.about.get("false_alarm") is None:
        notes.append("The threshold is the paper's rule, and is not calibrated.")
    elif calibrated_here and settings.dataset.name == "photos":
        notes.append(
            "The threshold was set on crops of six other photos, so its false-alarm rate may not carry over."
        )
    if guard.purifier is None:
        notes.append("This guard has no purifier, so flagged images keep the bare classifier's label.")
    return notes
