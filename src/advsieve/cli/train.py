"""`train.py`: data, classifier, purifier, recovery classifier, detector, threshold, guard."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advsieve import bundle
from advsieve.behaviour import signature_of
from advsieve.calibration import check_calibration_size
from advsieve.cli.inputs import LABEL_MEND, named_classifier, open_data
from advsieve.cli.overrides import chosen, refuse_unused
from advsieve.cli.runs import save_run
from advsieve.cli.session import announce, remember_guard, tracked
from advsieve.cli.settings import GivenTrainSettings, TrainSettings
from advsieve.cli.studies import run_nss_paper, unaware_attacks
from advsieve.data.source import UNLABELLED
from advsieve.data.splits import Splits
from advsieve.errors import InputError
from advsieve.guard import Guard
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime, is_main_process
from advsieve.metrics import Estimate, rate
from advsieve.nets.named import is_factory
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.report.figures import scatter
from advsieve.report.tables import cell, lambda_tables, print_tables
from advsieve.report.tracker import Tracker
from advsieve.stages.classifier import build_classifier, train_classifier
from advsieve.stages.detector import default_attack, false_alarm_for, make_detector
from advsieve.stages.fit import RepairPlan, fit_guard
from advsieve.stages.own import repair_plan
from advsieve.stages.vetting import check_agreement, predictions


def run(values: dict[str, Any], folder: Path) -> None:
    if values["dataset"]["name"] == "photos":
        raise InputError("photos are too few to fit a guard on. Run: python evaluate.py dataset=photos")
    wanted = values.get("classifier", {})
    if (chosen("experiment") == "hardened" and not wanted.get("hardening")) or (
        wanted.get("hardening") and wanted.get("weights")
    ):
        raise InputError(
            "Nothing would be hardened, as this classifier is taken as it is or trained plainly. Leave "
            "classifier= and classifier.weights out. For weights that are hardened already, use "
            "classifier.hardening=null detector=margin purifier=none without experiment=hardened."
        )
    honoured = values
    if chosen("purifier") == "none":
        # An experiment's own purifier settings would otherwise bring it back.
        refuse_unused({"purifier.": "this guard has no purifier"})
        honoured = values | {"purifier": None}
    # Any other key could also be an argument for the user's own network.
    if {"name", "_target_"} <= wanted.keys():
        _guard_given(GivenTrainSettings.parse(honoured), values, folder)
    else:
        _train_and_guard(TrainSettings.parse(honoured), values, folder)


def _train_and_guard(settings: TrainSettings, values: dict[str, Any], folder: Path) -> None:
    dataset, wanted = settings.dataset, settings.classifier
    if wanted.weights and not settings.nss_paper:
        refuse_unused({"classifier.training": "with classifier.weights it is not trained"})
    attacks = unaware_attacks(settings, settings.suite)
    splits, preprocessing, class_names = open_data(settings, None, (dataset.defence, dataset.calibration))
    _, images, labels = splits.train.load()
    if dataset.classes is None or not len(images):
        raise InputError(f"dataset={dataset.name} needs a classifier that is trained already.")
    classifier = build_classifier(
        images.shape[1:], dataset.classes, wanted.widths, wanted.weights, settings.seed, wanted.contrast
    )
    job = _Job(settings, values, classifier, splits, preprocessing, class_names, folder)
    repair = (
        RepairPlan(settings.purifier, settings.regressor, settings.recovery) if settings.purifier else None
    )
    train, defence = (images, labels), job.defence[1:]
    with tracked("train", settings, folder) as (runtime, tracker):
        if wanted.weights is None:
            train_classifier(
                runtime, classifier, wanted.training, train, defence, wanted.hardening, settings.eps
            )
        guard = job.finish(runtime, tracker, predictions(runtime, classifier, job.defence), repair, train)
        if plan := settings.nss_paper:
            data = train, defence, splits.test.load(plan.limit)[1:]
            run_nss_paper(settings, plan, guard, attacks, data, runtime, tracker, folder)


def _guard_given(settings: GivenTrainSettings, values: dict[str, Any], folder: Path) -> None:
    classifier, dataset = named_classifier(settings.classifier), settings.dataset
    splits, preprocessing, class_names = open_data(
        settings, classifier, (dataset.defence, dataset.calibration)
    )
    job = _Job(settings, values, classifier, splits, preprocessing, class_names, folder)
    announce(f"Pictures are {preprocessing}.")
    with tracked("train", settings, folder, signature_of(classifier, preprocessing.shape)) as (
        runtime,
        tracker,
    ):
        sets = job.defence, job.calibration, splits.test.load(dataset.limit)
        predicted = [predictions(runtime, classifier, each) for each in sets]
        if (job.defence.labels != UNLABELLED).all():
            check_agreement(
                torch.cat([each.labels for each in sets[:2]]), torch.cat(predicted[:2]), LABEL_MEND
            )
        repair = repair_plan(classifier, job.defence.images, settings.purifier) if settings.purifier else None
        job.finish(runtime, tracker, predicted[0], repair)


class _Job:
    """The guard around a classifier. Making the job checks all that could otherwise fail after hours."""

    def __init__(
        self,
        settings: TrainSettings | GivenTrainSettings,
        values: dict[str, Any],
        classifier: nn.Module,
        splits: Splits,
        preprocessing: Preprocessing,
        class_names: Sequence[str],
        folder: Path,
    ) -> None:
        self.settings, self.values, self.classifier, self.folder = settings, values, classifier, folder
        self.preprocessing, self.class_names = preprocessing, list(class_names)
        self.detector = make_detector(settings.detector.name, classifier, settings.detector.options)
        bundle.check_savable(self.detector)
        default_attack(settings.eps)
        refuse_unused(self._unused())
        self.detector.reseed(settings.seed)
        self.false_alarm = false_alarm_for(self.detector, settings.false_alarm)
        if self.false_alarm is not None:
            check_calibration_size(len(splits.calibration), self.false_alarm)
        self.defence, self.calibration = splits.defence.load(), splits.calibration.load()
        self.sizes = {name: len(split) for name, split in vars(splits).items()}
        counts = ", ".join(f"{size:,} {name}" for name, size in self.sizes.items())
        announce(f"{settings.dataset.name}: {counts} images.")

    def _unused(self) -> dict[str, str]:
        settings, unused = self.settings, {}
        if not self.detector.learns_from_attacks:
            unused["attack"] = f"detector={settings.detector.name} learns from no attack"
        if settings.attack.norm != "l2" and not getattr(settings, "nss_paper", None):
            unused["eps_l2"] = "it is the budget of an L2 attack=, and the guard is otherwise fitted for eps"
        if settings.purifier is None:
            unused |= dict.fromkeys(["regressor.", "recovery."], "this guard has no purifier")
        return unused

    def finish(
        self,
        runtime: Runtime,
        tracker: Tracker,
        predicted: Tensor,
        repair: RepairPlan | None,
        train: Pairs | None = None,
    ) -> Guard:
        """Fit, save and report. Without `train`, the recovery classifier learns from the defence split."""
        settings, saved = self.settings, self.folder / "guard"
        if (self.defence.labels == UNLABELLED).all():
            announce("The pictures have no labels, so the classifier's predictions stand in.")
            accuracy, defence = Estimate(None, 0), (self.defence.images, predicted)
        else:
            accuracy, defence = rate(predicted == self.defence.labels), self.defence[1:]
            announce("Accuracy on held-out images: " + cell(accuracy).replace("\n", " (") + ").")
        guard, sample = fit_guard(
            runtime,
            self.classifier,
            self.preprocessing,
            self.detector,
            settings.eps,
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
            "class_names": self.class_names,
        }
        if is_main_process():
            save_run(guard, self.folder, self.values)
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
    arguments += [] if settings.dataset.labelled else ["dataset.labelled=false"]
    if is_factory(source):
        arguments += [f"classifier.name={source}"]
        arguments += [
            f"+classifier.{key}={value}" for key, value in (settings.classifier.model_extra or {}).items()
        ]
    print(f"Guard: {guard}")
    print("Judge it on the test images with:", shlex.join(["advsieve", "evaluate", *arguments]))
