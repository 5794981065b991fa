"""`train.py`: data, classifier, purifier, recovery classifier, detector, threshold, guard."""

import json
import shlex
from pathlib import Path
from typing import Any

from advsieve import bundle
from advsieve.calibration import check_calibration_size
from advsieve.cli.session import announce, remember_guard, tracked
from advsieve.cli.settings import TrainSettings
from advsieve.data.splits import open_splits
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.loops.runtime import is_main_process
from advsieve.metrics import rate
from advsieve.report.tables import cell, lambda_tables, print_tables
from advsieve.stages.attack import classify_set
from advsieve.stages.classifier import build_classifier, train_classifier
from advsieve.stages.detector import false_alarm_for, make_detector
from advsieve.stages.fit import RepairPlan, fit_guard


def run(values: dict[str, Any], folder: Path) -> None:
    if values["dataset"].get("pretrained"):
        name = values["dataset"]["name"]
        raise InputError(
            f"{name} uses a pretrained classifier and needs no training. Run: "
            f"python evaluate.py dataset={name}"
        )
    settings = TrainSettings.parse(values)
    dataset, wanted = settings.dataset, settings.classifier
    splits = open_splits(dataset.name, settings.data_dir, dataset.defence, dataset.calibration)
    train, defence, calibration = (
        split.load()[1:] for split in (splits.train, splits.defence, splits.calibration)
    )
    classifier = build_classifier(
        train[0].shape[1:], dataset.classes, wanted.widths, wanted.weights, settings.seed
    )
    detector = make_detector(settings.detector.name, classifier, settings.detector.options)
    detector.reseed(settings.seed)
    false_alarm = false_alarm_for(detector, settings.false_alarm)
    if false_alarm is not None:
        check_calibration_size(len(splits.calibration), false_alarm)
    sizes = {name: len(split) for name, split in vars(splits).items()}
    announce(f"{dataset.name}: " + ", ".join(f"{size:,} {name}" for name, size in sizes.items()) + " images.")

    with tracked("train", settings, folder) as (runtime, tracker):
        if wanted.weights is None:
            train_classifier(runtime, classifier, wanted.training, train, defence)
        accuracy = rate(classify_set(runtime, classifier, defence[0]) == defence[1])
        announce("Accuracy on held-out images: " + cell(accuracy).replace("\n", " (") + ").")
        repair = RepairPlan(settings.purifier, settings.regressor, settings.recovery)
        attack = settings.pgd(settings.attack)
        guard = fit_guard(
            runtime, classifier, detector, attack, false_alarm, repair, train, defence, calibration[0]
        )
        guard.about |= {
            "dataset": dataset.name,
            "splits": sizes,
            "seed": settings.seed,
            "accuracy": accuracy._asdict(),
        }
        if not is_main_process():
            return

        bundle.save(guard, folder / "guard")
        remember_guard(dataset.name, folder / "guard")
        write_atomically(folder / "training.json", json.dumps(guard.about, indent=2) + "\n")
        tracker.metrics({"guard/accuracy": accuracy.value or 0.0, "guard/threshold": guard.threshold})
        tracker.tables(tables := lambda_tables(guard.about))
        print_tables(tables)
    where = [] if settings.data_dir is None else [f"data_dir={settings.data_dir}"]
    print(f"Guard: {folder / 'guard'}")
    print(
        "Judge it on the test images with:",
        shlex.join(["python", "evaluate.py", f"dataset={dataset.name}", *where]),
    )
