"""`advsieve audit`: pictures and a model or guard in, an answer and a report out."""

import shlex
import sys
from argparse import Namespace
from dataclasses import replace
from datetime import datetime
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from advsieve.adaptive.traits import unguarded
from advsieve.attacks.budget import Budget
from advsieve.cli.labelled import GivenPictures
from advsieve.cli.numbers import number
from advsieve.cli.pictures import open_guard, printable
from advsieve.cli.suites import suite_named
from advsieve.data.imagenet import imagenet_names
from advsieve.data.source import Source
from advsieve.errors import InputError
from advsieve.files import cache_folder
from advsieve.guard.core import USUAL_EPS, Guard
from advsieve.images import is_small
from advsieve.loops.runtime import Runtime
from advsieve.loops.store import Store
from advsieve.nets.behaviour import class_count, signature_of
from advsieve.nets.named import load_classifier
from advsieve.nets.pretrained import normalised
from advsieve.pictures.choice import choose_preprocessing, own_preprocessing
from advsieve.pipeline.evaluate import evaluate
from advsieve.pipeline.vetting import check_test_labels
from advsieve.report.evaluation import Evaluation
from advsieve.report.ladder import ladder_table
from advsieve.report.tables import print_tables

# For small images, and for photos.
_LIMITS, _QUERIES = {True: 1000, False: 100}, {True: 1000, False: 50}
# Messages name the settings of `train`. Here they are options.
_OPTIONS = {
    "dataset.labelled=false": "--unlabelled",
    "dataset.class_names=[a,b,…]": "--class-names A B …",
    **{f"dataset.{key}=": f"--{key} " for key in ("size", "resize")},
    "classifier.weights=": "--weights ",
}
_LABEL_MEND = (
    "--mean and --std, --size and --resize, and the folders' order. If it really is that weak, --unlabelled "
    "lets its predictions stand in."
)


def run(options: Namespace) -> int:
    try:
        return _audit(options)
    except InputError as error:
        raise InputError(
            reduce(lambda text, pair: text.replace(*pair), _OPTIONS.items(), str(error))
        ) from error


def _audit(options: Namespace) -> int:
    limit = None if options.fail_above is None else number(options.fail_above, "--fail-above")
    _check_options(options, limit)
    given = GivenPictures(options.paths)
    guard = open_guard(options) if options.guard else _bare(options, given)
    eps = number(options.eps, "--eps") if options.eps else guard.provenance.eps or USUAL_EPS
    if not (budget := Budget(options.norm, eps)).moves_pixels:
        raise InputError(
            f"--eps {eps:g} is less than one grey level, so there is no attack. Use 1/255 or more."
        )
    test, notes = _pictures(options, guard, given)
    shape = test.read([0]).shape[1:]
    output = options.output or Path("outputs", "audit", datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f"))
    output.mkdir(parents=True, exist_ok=True)

    runtime = Runtime(store=Store(cache_folder() / "stages", signature_of(guard.classifier, shape)))
    setup = {
        "dataset": ", ".join(map(str, options.paths)),
        "command": shlex.join(["advsieve", *sys.argv[1:]]),
    }
    setup |= {"model": options.classifier} if options.classifier else {}
    attacks = _attacks(options, budget, options.queries or _QUERIES[is_small(shape)])
    evaluation = evaluate(runtime, guard, attacks, test, setup, notes)
    evaluation.save(output)
    print_tables([ladder_table(evaluation.metrics["ladder"], evaluation.attacks, evaluation.guarded)])
    print(evaluation.verdict, *evaluation.notes, *evaluation.failures, sep="\n")
    print(f"Report: {printable(output / 'report.html')}")
    return 0 if limit is None else _status(evaluation, limit)


def _check_options(options: Namespace, limit: float | None) -> None:
    if not (options.guard or options.classifier):
        raise InputError("Say what to audit: --classifier NAME, or --guard DIR.")
    of_bare, of_guard = ("weights", "size", "resize", "mean", "std"), ("detector", "purifier", "companion")
    for key in of_bare if options.guard else of_guard:
        if getattr(options, key):
            why = "a guard brings its own" if options.guard else "there is no --guard"
            raise InputError(f"--{key} would have no effect, as {why}. Leave it out.")
    if not 0 <= (limit or 0) <= 1:
        raise InputError(
            f"--fail-above is a share of the pictures, such as 0.1 or 10%, not {options.fail_above}."
        )
    if any(each is not None and each < 1 for each in (options.limit, options.queries, options.size)):
        raise InputError("--limit, --queries and --size must be at least 1.")
    if options.norm == "l2" and not options.eps:
        raise InputError("An L2 audit has no default budget. Give it one, such as --eps 0.5.")


def _bare(options: Namespace, given: GivenPictures) -> Guard:
    classifier = normalised(load_classifier(options.classifier, options.weights), options.mean, options.std)
    resize = (
        options.resize if options.resize in (None, "stretch") else round(number(options.resize, "--resize"))
    )
    guard = unguarded(classifier, choose_preprocessing(classifier, given.shapes(), options.size, resize))
    guard.provenance.class_names = list(getattr(classifier, "class_names", ()))
    return guard.to("cuda" if torch.cuda.is_available() else "cpu")


def _pictures(options: Namespace, guard: Guard, given: GivenPictures) -> tuple[Source, list[str]]:
    """Those to attack, and notes on the rest."""
    made, classifier = guard.provenance, guard.classifier
    preprocessing = guard.preprocessing or choose_preprocessing(classifier, given.shapes())
    names, classes = options.class_names or made.class_names, class_count(classifier, preprocessing.shape)
    if options.class_names and len(names) != classes:
        raise InputError(
            f"--class-names has {len(names)} names, and the model {classes} classes. List them all."
        )
    whole, seen = given.source(guard, preprocessing, names, not options.unlabelled)
    made.class_names = [*(names or whole.class_names)]
    if not made.class_names and classes == 1000 and own_preprocessing(classifier):
        made.class_names = imagenet_names()
    if not len(whole):
        raise InputError("The guard was fitted on all of these pictures. Give others.")
    count = min(len(whole), options.limit or _LIMITS[is_small(preprocessing.shape)])
    test = whole.select(torch.linspace(0, len(whole) - 1, count).round().long().tolist())
    check_test_labels(guard, test, _LABEL_MEND)
    notes = [f"{seen:,} pictures that the guard was fitted on were left out."] * bool(seen)
    return test, notes + [f"{count:,} of {len(whole):,} pictures were attacked; see --limit."] * (
        count < len(whole)
    )


def _attacks(options: Namespace, budget: Budget, queries: int) -> dict[str, Any]:
    attacks = {
        name: replace(each, budget=budget) for name, each in suite_named("ladder", None, None)[0].items()
    }
    attacks["transfer"] = replace(attacks["transfer"], network=options.substitute)
    attacks["queries"] = replace(
        attacks["queries"], effort=replace(attacks["queries"].effort, queries=queries)
    )
    full = attacks["adaptive"]
    attacks["adaptive"] = replace(full, effort=replace(full.effort, queries=2 * queries))
    # With no guard, these two could find nothing that the full audit does not.
    return {name: each for name, each in attacks.items() if options.guard or name not in ("pgd", "own_guard")}


def _status(evaluation: Evaluation, limit: float) -> int:
    found = evaluation.metrics["worst_case"]["undetected_error_rate"]
    told = f"{found:.1%} of the pictures can be wrong and not flagged, and the limit is {limit:.1%}"
    if found > limit:
        print(f"FAILED: {told}.")
    elif evaluation.doubts:
        print(
            f"FAILED: {told}, but these checks failed, and could hide more: {', '.join(evaluation.doubts)}."
        )
    else:
        print(f"Passed: {told}.")
    return int(found > limit or bool(evaluation.doubts))
