"""`train.py`: data, classifier, purifier, recovery classifier, detector, threshold, guard."""

import json
import shlex
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from advsieve import bundle
from advsieve.calibration import check_calibration_size
from advsieve.cli.inputs import labels_of, named_classifier, open_data
from advsieve.cli.session import announce, remember_guard, tracked
from advsieve.cli.settings import ClassifierSettings, GivenClassifier, GivenTrainSettings, TrainSettings
from advsieve.cli.studies import run_nss_paper
from advsieve.data.source import UNLABELLED, ImageSet
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.guard import Guard
from advsieve.loops.runtime import Runtime, is_main_process
from advsieve.metrics import Estimate, rate
from advsieve.report.figures import scatter
from advsieve.report.tables import cell, lambda_tables, print_tables
from advsieve.report.tracker import Tracker
from advsieve.stages.attack import classify_set
from advsieve.stages.classifier import build_classifier, train_classifier
from advsieve.stages.detector import false_alarm_for, make_detector
from advsieve.stages.fit import RepairPlan, fit_guard
from advsieve.stages.own import repair_plan


def run(values: dict[str, Any], folder: Path) -> None:
    if values["dataset"]["name"] == "photos":
        raise InputError("photos are too few to fit a guard on. Run: python evaluate.py dataset=photos")
    given = "widths" not in values.get("classifier", {})
    settings = (GivenTrainSettings if given else TrainSettings).parse(values)
    dataset, wanted = settings.dataset, settings.classifier
    named = named_classifier(wanted) if isinstance(wanted, GivenClassifier) else None
    splits, recorded = open_data(settings, named, (dataset.defence, dataset.calibration))
    train, defence, calibration = (
        split.load() for split in (splits.train, splits.defence, splits.calibration)
    )
    classifier = _untrained(settings, train.images) if named is None else named
    detector = make_detector(settings.detector.name, classifier, settings.detector.options)
    bundle.check_savable(detector)
    detector.reseed(settings.seed)
    false_alarm = false_alarm_for(detector, settings.false_alarm)
    if false_alarm is not None:
        check_calibration_size(len(splits.calibration), false_alarm)
    sizes = {name: len(split) for name, split in vars(splits).items()}
    announce(f"{dataset.name}: " + ", ".join(f"{size:,} {name}" for name, size in sizes.items()) + " images.")

    with tracked("train", settings, folder) as (runtime, tracker):
        if isinstance(wanted, ClassifierSettings) and wanted.weights is None:
            train_classifier(
                runtime, classifier, wanted.training, train[1:], defence[1:], wanted.hardening, settings.eps
            )
        accuracy = _accuracy(runtime, classifier, defence, given)
        pairs = defence.images, labels_of(runtime, classifier, defence)
        guard = fit_guard(
            runtime,
            classifier,
            detector,
            settings.build(settings.attack),
            false_alarm,
            _repair(settings, classifier, defence.images),
            pairs if given else train[1:],
            pairs,
            calibration.images,
        )
        guard.about |= {
            "dataset": dataset.name,
            "splits": sizes,
            "seed": settings.seed,
            "accuracy": accuracy._asdict(),
        }
        sample = guard.about.pop("lambda_sample", None)
        if is_main_process():
            write_atomically(folder / "training.json", json.dumps(guard.about, indent=2) + "\n")
            guard.about |= recorded
            bundle.save(guard, folder / "guard")
            remember_guard(dataset.name, folder / "guard")
            _report(guard, tracker, sample)
            _say_what_next(settings, folder / "guard")
        if isinstance(settings, TrainSettings) and settings.nss_paper:
            run_nss_paper(settings, settings.nss_paper, guard, splits, runtime, tracker, folder)


def _untrained(settings: TrainSettings | GivenTrainSettings, images: Tensor) -> nn.Module:
    wanted, classes = settings.classifier, settings.dataset.classes
    if not isinstance(wanted, ClassifierSettings) or classes is None or not len(images):
        raise InputError(f"dataset={settings.dataset.name} needs a classifier that is trained already.")
    return build_classifier(
        images.shape[1:], classes, wanted.widths, wanted.weights, settings.seed, wanted.contrast
    )


def _accuracy(runtime: Runtime, classifier: nn.Module, defence: ImageSet, given: bool) -> Estimate:
    if (defence.labels == UNLABELLED).all():
        announce("The pictures have no labels, so the classifier's predictions stand in.")
        return Estimate(None, 0)
    accuracy = rate(classify_set(runtime, classifier, defence.images) == defence.labels)
    announce("Accuracy on held-out images: " + cell(accuracy).replace("\n", " (") + ").")
    if given and (accuracy.low or 0) < 1.2 / len(defence.labels.unique()) and (accuracy.value or 0) < 0.6:
        raise InputError(
            "The classifier is no better than chance on these labels. Check its weights, its normalisation "
            "(classifier.mean, classifier.std) and the order of the classes (dataset.class_names)."
        )
    return accuracy


def _repair(
    settings: TrainSettings | GivenTrainSettings, classifier: nn.Module, images: Tensor
) -> RepairPlan | None:
    if settings.purifier is None:
        return None
    if isinstance(settings, GivenTrainSettings):
        return repair_plan(classifier, images, settings.purifier)
    return RepairPlan(settings.purifier, settings.regressor, settings.recovery)


def _report(guard: Guard, tracker: Tracker, sample: list[list[float]] | None) -> None:
    tracker.metrics(
        {"guard/accuracy": guard.about["accuracy"]["value"] or 0.0, "guard/threshold": guard.threshold}
    )
    tracker.tables(tables := lambda_tables(guard.about))
    print_tables(tables)
    if sample:
        tracker.pictures("plots", {"lambda": scatter(sample, "searched λ", "predicted λ")})


def _say_what_next(settings: TrainSettings | GivenTrainSettings, guard: Path) -> None:
    source = getattr(settings.classifier, "source", None) or ""
    arguments = [f"dataset={settings.dataset.name}", f"guard={guard}"]
    arguments += [] if settings.data_dir is None else [f"data_dir={settings.data_dir}"]
    arguments += [] if settings.eps == settings.dataset.eps else [f"eps={settings.eps:g}"]
    arguments += [] if settings.dataset.labelled else ["dataset.labelled=false"]
    if ":" in source:
        arguments += [f"classifier.name={source}"]
        arguments += [
            f"+classifier.{key}={value}" for key, value in (settings.classifier.model_extra or {}).items()
        ]
    print(f"Guard: {guard}")
    print("Judge it on the test images with:", shlex.join(["advsieve", "evaluate", *arguments]))
