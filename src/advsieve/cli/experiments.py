"""The jobs of the papers' experiments and the leaderboard: from their settings to their reports."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from torch import nn

from advsieve.attacks.base import Attack
from advsieve.cli import build, train
from advsieve.cli.evaluate import open_guard, open_guard_splits, unused_settings
from advsieve.cli.inputs import PHOTO_SETS
from advsieve.cli.overrides import refuse_unused
from advsieve.cli.session import tracked, typed_command
from advsieve.cli.settings import EvaluateSettings, Settings, TrainSettings, converted
from advsieve.data.splits import SQUASHED, Splits, open_splits
from advsieve.detectors import Detector
from advsieve.errors import InputError
from advsieve.experiments.leaderboard.run import LeaderboardPlan, rank
from advsieve.experiments.nss_paper.run import NssPlan, investigate
from advsieve.experiments.nss_paper.tables import nss_report
from advsieve.experiments.shuffle_paper.run import ShufflePlan, rerun
from advsieve.guard.calibration import DEFAULT_FALSE_ALARM
from advsieve.guard.core import Guard
from advsieve.loops.runtime import Runtime
from advsieve.nets.behaviour import signature_of
from advsieve.pictures.choice import choose_preprocessing
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.pipeline.fit import FitPlan
from advsieve.purifiers import Purifier
from advsieve.report.logs import Logs
from advsieve.report.page import Report


def shuffle_paper(settings: EvaluateSettings, folder: Path) -> None:
    plan, attacks = converted(ShufflePlan, settings.shuffle_paper, "shuffle_paper"), _unaware(settings)
    if (dataset := settings.dataset).name not in PHOTO_SETS:
        raise InputError("The ShuffleDetect paper's networks need dataset=photos or dataset=imagenet.")
    own = "the paper's experiment has its own networks, detector and rule"
    refuse_unused(
        dict.fromkeys(["guard", "classifier", "detector", "purifier", "false_alarm", "attack"], own)
    )
    # The paper squashes each photo, whatever the network.
    size, resize = dataset.size or SQUASHED.shape[1:], dataset.resize or "stretch"
    steps = choose_preprocessing(nn.Identity(), set(), size, resize, dataset.interpolation)
    steps = steps if dataset.resize or dataset.interpolation else Preprocessing.squashing(steps.shape)
    source = open_splits(dataset.name, settings.data_dir, 0, 0, steps).test
    with tracked(settings, folder) as (runtime, logs):
        _publish(rerun(runtime, plan, attacks, source, settings.limit), settings, folder, runtime, logs)


def leaderboard(settings: EvaluateSettings, folder: Path) -> None:
    plan = converted(LeaderboardPlan, settings.leaderboard, "leaderboard")
    _refuse_certification(settings)
    settings, guard, wanted = open_guard(settings)
    own = {key: f"the leaderboard has its own, under leaderboard.{key}s" for key in wanted}
    refuse_unused(own | unused_settings(settings, learning=True))
    splits, classifier = open_guard_splits(settings, guard, held_out=True), guard.classifier
    detectors = {
        name: partial(build.part, each, Detector, classifier) for name, each in plan.detectors.items()
    }
    purifiers = {name: build.part(each, Purifier, classifier) for name, each in plan.purifiers.items()}
    # All are built first, so that a mistake in the last one does not cost the others' time.
    first = {name: make() for name, make in detectors.items()}
    usual = FitPlan(
        next(iter(first.values())),
        settings.linf,
        settings.false_alarm or DEFAULT_FALSE_ALARM,
        None,
        None,
        build.chosen_attack(settings),
        may_flag_nothing=True,
    )
    with tracked(settings, folder, signature_of(classifier, splits.test.read([0]).shape[1:])) as (
        runtime,
        logs,
    ):
        sets = splits.defence.load(), splits.calibration.load(), splits.test.load(settings.limit)
        report = rank(
            runtime,
            plan,
            classifier,
            usual,
            detectors,
            purifiers,
            build.attacks(settings),
            settings.dataset.name,
            *sets,
        )
        _publish(report, settings, folder, runtime, logs)


def nss_paper(settings: TrainSettings, folder: Path) -> None:
    plan, attacks = converted(NssPlan, settings.nss_paper, "nss_paper"), _unaware(settings)
    if settings.classifier.source or not (recipe := settings.classifier.training):
        raise InputError(
            "The NSS paper's comparison defences are copies of the built-in network. Use that one."
        )

    def sequel(runtime: Runtime, logs: Logs, guard: Guard, splits: Splits) -> None:
        data = splits.train.load()[1:], splits.defence.load()[1:], splits.test.load(plan.limit)[1:]
        found = investigate(runtime, plan, guard, settings.linf, recipe, attacks, *data)
        _publish(nss_report(settings.dataset.name, found), settings, folder, runtime, logs)

    train.run(settings, folder, sequel)


def _refuse_certification(settings: Settings) -> None:
    if settings.suite.certification:
        raise InputError("An experiment certifies nothing. Leave it out, or choose another suite.")


def _unaware(settings: Settings) -> Mapping[str, Attack]:
    _refuse_certification(settings)
    attacks = build.attacks(settings)
    if adaptive := [name for name, each in attacks.items() if not isinstance(each, Attack)]:
        raise InputError(
            f"A paper's experiment does not run the audit. Drop it with '~suite.attacks.{adaptive[0]}', or "
            "evaluate a guard with suite=adaptive."
        )
    return attacks  # type: ignore[return-value]


def _publish(report: Report, settings: Settings, folder: Path, runtime: Runtime, logs: Logs) -> None:
    if runtime.leads:
        report.publish(folder, typed_command(), settings.plain(), logs)
