"""`evaluate.py`: guard, attacks, one verdict per image, metrics and reports."""

from pathlib import Path
from typing import Any

from advsieve import bundle
from advsieve.calibration import check_calibration_size
from advsieve.cli.detector_settings import DetectorSettings
from advsieve.cli.inputs import labels_of, named_classifier, open_data
from advsieve.cli.session import announce, latest_guard, tracked, typed_command
from advsieve.cli.settings import EvaluateSettings
from advsieve.cli.studies import run_leaderboard, run_shuffle_paper
from advsieve.data.source import UNLABELLED, ImageSet
from advsieve.data.splits import Splits
from advsieve.errors import InputError
from advsieve.guard import Guard
from advsieve.loops.runtime import is_main_process
from advsieve.report.evaluation import Evaluation
from advsieve.report.publish import publish_evaluation
from advsieve.stages.detector import calibrate, detector_name, false_alarm_for, fit_detector, make_detector
from advsieve.stages.given import own_classifier
from advsieve.stages.score import chunk_size, judge_guard


def run(values: dict[str, Any], folder: Path) -> None:
    settings = EvaluateSettings.parse(values)
    dataset = settings.dataset
    if {"clean", "worst_case"} & set(settings.suite.attacks):
        raise InputError("An attack cannot be called clean or worst_case. Give it another name.")
    attacks = settings.attacks(settings.suite)
    if settings.shuffle_paper:
        return run_shuffle_paper(settings, settings.shuffle_paper, folder)
    guard, to_fit, to_calibrate = _choose_guard(settings)
    if settings.leaderboard:
        return run_leaderboard(
            settings, settings.leaderboard, guard.classifier, _open_splits(settings, guard, True), folder
        )
    false_alarm = guard.about.get("false_alarm")
    splits = _open_splits(settings, guard, held_out=to_fit or (to_calibrate and false_alarm is not None))
    if to_calibrate and false_alarm is not None:
        check_calibration_size(len(splits.calibration), false_alarm)
    if not (names := splits.test.names[: settings.limit]):
        raise InputError("The guard was fitted on all of these pictures. Give data_dir a folder of others.")
    sample = splits.test.load(1)
    guard.check_shape(sample.images)
    announce(f"Judging {len(names):,} of {len(splits.test):,} test images of {dataset.name}.")

    with tracked("evaluate", settings, folder) as (runtime, tracker):
        guard.detector.reseed(settings.seed)
        if to_fit:
            defence = splits.defence.load()
            pairs = defence.images, labels_of(runtime, guard.classifier, defence)
            fit_detector(runtime, guard.detector, guard.classifier, settings.build(settings.attack), pairs)
        if to_calibrate:
            clean = sample.images[:0] if false_alarm is None else splits.calibration.load().images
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
        return Guard(classifier, detector, float("nan"), about=about), detector.learns, True

    source = settings.classifier.source
    own = own_classifier(source, settings.classifier.model_extra) if source and ":" in source else None
    if settings.classifier.weights or (own is None and source != dataset.pretrained):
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
    sizes = {"defence": dataset.defence, "calibration": dataset.calibration}
    if guard.about.get("dataset") == dataset.name:
        # Other sizes than the guard's own would reach into the images that trained its classifier.
        sizes = {name: guard.about["splits"][name] for name in sizes}
    # A guard that was fitted on ImageNet photos must not be tested on them.
    held_out |= dataset.name == guard.about.get("dataset") == "imagenet"
    wanted = [size * held_out for size in sizes.values()]
    return open_data(settings, guard.classifier, wanted, guard.image_shape, guard.about)[0]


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
