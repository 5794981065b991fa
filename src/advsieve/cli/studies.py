"""From the settings of `experiment=shuffle_paper`, `leaderboard` and `nss_paper` to their reports."""

from pathlib import Path

from torch import nn

from advsieve.adaptive.plan import Adaptive
from advsieve.attacks.base import Attack
from advsieve.behaviour import signature_of
from advsieve.cli.inputs import PHOTO_SETS
from advsieve.cli.overrides import refuse_unused
from advsieve.cli.session import announce, tracked, typed_command
from advsieve.cli.settings import EvaluateSettings, Settings, SuiteSettings, TrainSettings
from advsieve.data.imagenet import SHAPE
from advsieve.data.splits import Splits, open_splits
from advsieve.errors import InputError
from advsieve.guard import Guard
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.nets.named import load_classifier
from advsieve.pictures.choice import choose_preprocessing
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.report.leaderboard import leaderboard_report
from advsieve.report.nss_paper import nss_report
from advsieve.report.page import Report
from advsieve.report.publish import publish
from advsieve.report.shuffle_paper import shuffle_report
from advsieve.report.tracker import Tracker
from advsieve.stages.detector import DEFAULT_FALSE_ALARM
from advsieve.stages.vetting import labels_of
from advsieve.studies.leaderboard import LeaderboardPlan, enter
from advsieve.studies.nss_paper import NssPlan, investigate
from advsieve.studies.shuffle_paper import NETWORKS, ShufflePlan, ancestors, poll


def run_shuffle_paper(settings: EvaluateSettings, plan: ShufflePlan, folder: Path) -> None:
    attacks = unaware_attacks(settings, settings.suite)
    if (dataset := settings.dataset).name not in PHOTO_SETS:
        raise InputError("The ShuffleDetect paper's networks need dataset=photos or dataset=imagenet.")
    own = "the paper's experiment has its own networks, detector and rule"
    refuse_unused(dict.fromkeys(["guard", "classifier", "detector", "false_alarm", "attack"], own))
    # The paper squashes each photo, whatever the network.
    steps = choose_preprocessing(
        nn.Identity(), set(), dataset.size or SHAPE[1:], dataset.resize or "stretch", dataset.interpolation
    )
    steps = steps if dataset.resize or dataset.interpolation else Preprocessing.squashing(steps.shape)
    source = open_splits(dataset.name, settings.data_dir, 0, 0, steps).test
    test = (ancestors(source) if plan.class_pairs else source).load(settings.limit)
    polls, notes = {}, []
    with tracked("evaluate", settings, folder) as (runtime, tracker):
        for name in plan.networks:
            try:
                network = load_classifier(NETWORKS.get(name, name))
            except InputError as error:
                if name not in NETWORKS:
                    raise
                notes.append(f"{name} was left out. {str(error).partition(' Check')[0]}")
                announce(notes[-1])
                continue
            polls[name] = poll(
                runtime, plan, network, attacks, test.images, labels_of(runtime, network, test)
            )
        if not polls:
            raise InputError("None of the networks' weights could be had. Check the network connection.")
        if runtime.leads:
            _publish(shuffle_report(polls, test.names, plan.patches, notes), settings, folder, tracker)


def run_leaderboard(
    settings: EvaluateSettings, plan: LeaderboardPlan, classifier: nn.Module, splits: Splits, folder: Path
) -> None:
    false_alarm, attacks = settings.false_alarm or DEFAULT_FALSE_ALARM, settings.attacks(settings.suite)
    signature = signature_of(classifier, splits.test.read([0]).shape[1:])
    with tracked("evaluate", settings, folder, signature) as (runtime, tracker):
        defence, test = (
            (each.images, labels_of(runtime, classifier, each))
            for each in (splits.defence.load(), splits.test.load(settings.limit))
        )
        lesson, calibration = settings.build(settings.attack), splits.calibration.load()
        entries = enter(
            runtime, plan, classifier, settings.eps, lesson, attacks, false_alarm, defence, calibration, test
        )
        if runtime.leads:
            _publish(
                leaderboard_report(settings.dataset.name, false_alarm, entries), settings, folder, tracker
            )


def run_nss_paper(
    settings: TrainSettings,
    plan: NssPlan,
    guard: Guard,
    attacks: dict[str, Attack],
    data: tuple[Pairs, Pairs, Pairs],
    runtime: Runtime,
    tracker: Tracker,
    folder: Path,
) -> None:
    """`data` holds the train, defence and test splits."""
    found = investigate(runtime, plan, guard, settings.classifier.training, attacks, *data)
    if runtime.leads:
        _publish(nss_report(settings.dataset.name, found), settings, folder, tracker)


def unaware_attacks(settings: Settings, suite: SuiteSettings) -> dict[str, Attack]:
    attacks = settings.attacks(suite)
    if adaptive := [name for name, each in attacks.items() if isinstance(each, Adaptive)]:
        raise InputError(
            f"A paper's experiment does not run the audit. Drop it with '~suite.attacks.{adaptive[0]}', or "
            "evaluate a guard with suite=adaptive."
        )
    return {name: each for name, each in attacks.items() if not isinstance(each, Adaptive)}


def _publish(report: Report, settings: Settings, folder: Path, tracker: Tracker) -> None:
    publish(report, typed_command(), settings.model_dump(mode="json"), folder, tracker)
