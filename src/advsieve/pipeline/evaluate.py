"""Attacking a guard, and collecting what happened."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import nn

from advsieve.adaptive.smallest import SmallestAttack
from advsieve.adaptive.traits import NoDetector
from advsieve.attacks.base import sent_through
from advsieve.data.source import UNLABELLED, Source
from advsieve.detectors import DETECTORS
from advsieve.errors import InputError
from advsieve.guard.core import Guard
from advsieve.loops.runtime import Runtime
from advsieve.loops.store import weights_hash
from advsieve.nets.pretrained import Normalised
from advsieve.pipeline.certification import certified_accuracy
from advsieve.pipeline.judge import AnyAttack, chunk_size, flags_after_changes, judge_guard
from advsieve.pipeline.twin import attackers_guard
from advsieve.pipeline.vetting import labels_of
from advsieve.report.evaluation import Evaluation
from advsieve.training.recipe import Certification
from advsieve.training.transfer import with_substitute

# The most images that are judged again after each harmless change.
_CHANGED = 1000
_ATTACKERS_IMAGES = 2000


def evaluate(
    runtime: Runtime,
    guard: Guard,
    attacks: Mapping[str, AnyAttack],
    test: Source,
    setup: Mapping[str, Any],
    notes: Sequence[str] = (),
    certification: Certification | None = None,
    train: Source | None = None,
) -> Evaluation:
    """`setup` says more about the run: the `dataset`, the `command` and its `settings`. An attacker may
    learn from the `train` images.
    """
    if {"clean", "worst_case", "harmless"} & set(attacks):
        raise InputError("An attack cannot be called clean, harmless or worst_case. Give it another name.")
    if not len(test):
        raise InputError(
            "There are no images to judge, but for any that the guard was fitted on. Give others."
        )
    guard.check_shape(sample := test.read([0]))
    attacks = {name: sent_through(each, guard.preprocessing) for name, each in attacks.items()}
    bare, size = isinstance(guard.detector, NoDetector), chunk_size(runtime, *sample.shape[2:])
    chunks = test.chunks(size)
    judged = judge_guard(
        runtime,
        guard,
        {name: with_substitute(each, runtime, guard.classifier, train) for name, each in attacks.items()},
        ((each.images, labels_of(runtime, guard.classifier, each)) for each in chunks),
        cache(lambda: attackers_guard(runtime, guard, (train or test).load(_ATTACKERS_IMAGES))),
    )
    certified = None
    if certification:
        some = test.load(certification.images)
        labels = labels_of(runtime, guard.classifier, some)
        certified = certified_accuracy(runtime, guard, certification, some.images, labels)
    kind = type(guard.detector)
    described = {
        "model": _name_of(guard.classifier),
        "weights_sha256": weights_hash(guard.classifier),
        "detector": None
        if bare
        else next((name for name, each in DETECTORS.items() if each is kind), kind.__name__),
        "detector_options": getattr(guard.detector, "config", {}),
        "threshold": guard.threshold,
        "preprocessing": str(guard.preprocessing),
        "purifier": guard.purifier is not None,
        "companion": guard.companion is not None,
        "guard": guard.provenance.about(lists=False),
    }
    return Evaluation(
        {**described, **setup},
        {name: _described(each) for name, each in attacks.items()},
        test.names,
        {} if bare else flags_after_changes(runtime, guard, test.load(min(_CHANGED, size)).images),
        {name: each.outcomes for name, each in judged.items()},
        {name: (each.examples, each.purified) for name, each in judged.items()},
        {name: each.review.plain() for name, each in judged.items() if each.review},
        [*notes, *_notes(guard, attacks, test)],
        certified,
        next((each.distance for each in judged.values() if each.distance is not None), None),
        guard.provenance.class_names or test.class_names,
    )


def _name_of(classifier: nn.Module) -> str:
    """A library's name for it, or else its class's."""
    if type(classifier) is Normalised:
        return _name_of(classifier.net)
    named = isinstance(classifier, Normalised) and getattr(classifier, "config", {}).get("name")
    return named or type(classifier).__name__


def _described(attack: AnyAttack) -> dict[str, Any]:
    own = dataclasses.asdict(attack) if dataclasses.is_dataclass(attack) else {}
    knows = "guard" if isinstance(attack, SmallestAttack) else getattr(attack, "knows", "classifier")
    return (
        own
        | dataclasses.asdict(attack.budget)
        | {
            "method": type(attack).__name__,
            "knows": knows,
            "rung": getattr(attack, "rung", knows),
            "targeted": getattr(attack, "targeted", False),
            "budget": str(attack.budget),
        }
    )


def _notes(guard: Guard, attacks: Mapping[str, AnyAttack], test: Source) -> list[str]:
    notes = []
    if (test.labels == UNLABELLED).all():
        notes.append(
            "These images are model-labelled, so the bare accuracy on clean ones is 100% by construction."
        )
    guarded = not isinstance(guard.detector, NoDetector)
    if guarded and guard.provenance.false_alarm is None:
        notes.append("The threshold is the paper's rule or was set by hand, and is not calibrated.")
    if guarded and guard.purifier is None and guard.companion is None:
        notes.append("This guard has no purifier, so flagged images keep the bare classifier's label.")
    if still := [name for name, each in attacks.items() if not each.budget.moves_pixels]:
        notes.append(f"No pixel could move under {', '.join(still)}: the budget is below one grey level.")
    return notes
