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
from advsieve.cli.settings import GivenTrainSettings, TrainSettings
from advsieve.cli.studies import run_nss_paper
from advsieve.data.source import UNLABELLED
from advsieve.data.splits import Splits
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.guard import Guard
from advsieve.loops.datamodule import Pairs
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
    # Any other key could also be an argument for the user's own network.
    if {"name", "_target_"} <= values.get("classifier", {}).keys():
        _guard_given(GivenTrainSettings.parse(values), folder)
    else:
        _train_and_guard(TrainSettings.parse(values), folder)


def _train_and_guard(settings: TrainSettings, folder: Path) -> None:
    dataset, wanted = settings.dataset, settings.classifier
    splits, recorded = open_data(settings, None, (dataset.defence, dataset.calibration))
    _, images, labels = splits.train.load()
    if dataset.classes is None or not len(images):
        raise InputError(f"dataset={dataset.name} needs a classifier that is trained already.")
    classifier = build_classifier(
        images.shape[1:], dataset.classes, wanted.widths, wanted.weights, settings.seed, wanted.contrast
    )
    job = _Job(settings, classifier, splits, recorded, folder)
    repair = (
        RepairPlan(settings.purifier, settings.regressor, settings.recovery) if settings.purifier else None
    )
    train, defence = (images, labels), job.defence[1:]
    with tracked("train", settings, folder) as (runtime, tracker):
        if wanted.weights is None:
            train_classifier(
                runtime, classifier, wanted.training, train, defence, wanted.hardening, settings.eps
            )
        guard = job.finish(runtime, tracker, job.accuracy(runtime), repair, train)
        if plan := settings.nss_paper:
            data = train, defence, splits.test.load(plan.limit)[1:]
            run_nss_paper(settings, plan, guard, data, runtime, tracker, folder)


def _guard_given(settings: GivenTrainSettings, folder: Path) -> None:
    classifier = named_classifier(settings.classifier)
    splits, recorded = open_data(
        settings, classifier, (settings.dataset.defence, settings.dataset.calibration)
    )
    job = _Job(settings, classifier, splits, recorded, folder)
    with tracked("train", settings, folder) as (runtime, tracker):
        accuracy, chance = job.accuracy(runtime), 1 / len(job.defence.labels.unique())
        if accuracy.n and (accuracy.low or 0) < 1.2 * chance and (accuracy.value or 0) < 0.6:
            raise InputError(
                "The classifier is no better than chance on these labels. Check its weights, its "
                "normalisation (classifier.mean, classifier.std) and the order of the classes "
                "(dataset.class_names)."
            )
        repair = repair_plan(classifier, job.defence.images, settings.purifier) if settings.purifier else None
        job.finish(runtime, tracker, accuracy, repair)


class _Job:
    """The guard around a classifier. Making the job checks all that could otherwise fail after hours."""

    def __init__(
        self,
        settings: TrainSettings | GivenTrainSettings,
        classifier: nn.Module,
        splits: Splits,
        recorded: dict[str, Any],
        folder: Path,
    ) -> None:
        self.settings, self.classifier, self.recorded, self.folder = settings, classifier, recorded, folder
        self.defence, self.calibration = splits.defence.load(), splits.calibration.load().images
        self.detector = make_detector(settings.detector.name, classifier, settings.detector.options)
        bundle.check_savable(self.detector)
        self.detector.reseed(settings.seed)
        self.false_alarm = false_alarm_for(self.detector, settings.false_alarm)
        if self.false_alarm is not None:
            check_calibration_size(len(splits.calibration), self.false_alarm)
        self.sizes = {name: len(split) for name, split in vars(splits).items()}
        counts = ", ".join(f"{size:,} {name}" for name, size in self.sizes.items())
        announce(f"{settings.dataset.name}: {counts} images.")

    def accuracy(self, runtime: Runtime) -> Estimate:
        if (self.defence.labels == UNLABELLED).all():
            announce("The pictures have no labels, so the classifier's predictions stand in.")
            return Estimate(None, 0)
        accuracy = rate(classify_set(runtime, self.classifier, self.defence.images) == self.defence.labels)
        announce("Accuracy on held-out images: " + cell(accuracy).replace("\n", " (") + ").")
        return accuracy

    def finish(
        self,
        runtime: Runtime,
        tracker: Tracker,
        accuracy: Estimate,
        repair: RepairPlan | None,
        train: Pairs | None = None,
    ) -> Guard:
        """Fit, save and report. Without `train`, the recovery classifier learns from the defence split."""
        settings, saved = self.settings, self.folder / "guard"
        defence = self.defence.images, labels_of(runtime, self.classifier, self.defence)
        guard, sample = fit_guard(
            runtime,
            self.classifier,
            self.detector,
            settings.build(settings.attack),
            self.false_alarm,
            repair,
            train or defence,
            defence,
            self.calibration,
        )
        guard.about |= {
            "dataset": settings.dataset.name,
            "splits": self.sizes,
            "seed": settings.seed,
            "accuracy": accuracy._asdict(),
        }
        if is_main_process():
            write_atomically(self.folder / "training.json", json.dumps(guard.about, indent=2) + "\n")
            guard.about |= self.recorded
            bundle.save(guard, saved)
            remember_guard(settings.dataset.name, saved)
            _report(guard, tracker, sample)
            _say_what_next(settings, saved)
        return guard


def _report(guard: Guard, tracker: Tracker, sample: Tensor | None) -> None:
    tracker.metrics(
        {"guard/accuracy": guard.about["accuracy"]["value"] or 0.0, "guard/threshold": guard.threshold}
    )
    tracker.tables(tables := lambda_tables(guard.about))
    print_tables(tables)
    if sample is not None:
        tracker.pictures("plots", {"lambda": scatter(sample.tolist(), "searched λ", "predicted λ")})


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
