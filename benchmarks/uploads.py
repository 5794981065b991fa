"""Whole photos through `scan`, beside each library's own pipeline.

    python -m benchmarks.uploads labels PHOTOS --models NAME ...
    python -m benchmarks.uploads cost PHOTOS --models NAME --guard DIR --others PHOTOS
    python -m benchmarks.uploads attacked|repaired|certified PHOTOS --guard DIR

PHOTOS holds a folder for each ImageNet wnid, or such folders for each of several sources.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import models

from advsieve import Guard, certify, load_classifier, read_image
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.attacks.upload import Behind, Upload
from advsieve.cli.main import keep_freed_memory
from advsieve.data.imagenet import imagenet_classes
from advsieve.detectors.margin import MarginDetector
from advsieve.files import write_atomically
from advsieve.images import encode_image
from advsieve.metrics import rate
from advsieve.nets.adapter import predict
from advsieve.ops.devices import has_bfloat16
from advsieve.ops.randomness import image_generators
from advsieve.report.tables import Table, Value, cell
from benchmarks.measure import timed
from benchmarks.results import write_tables

Pipeline = tuple[Callable[[Image.Image], Tensor], Callable[[Tensor], Tensor]]


def own_pipeline(name: str, scratch: Path) -> tuple[Pipeline, nn.Module]:
    """The library's transform and network, which use none of advsieve, and our classifier of that name."""
    if name.startswith("torchvision/"):
        # timm keeps copies of torchvision's weights, which can be had where torchvision's host cannot.
        short = name.removeprefix("torchvision/")
        network = models.get_model(short).eval()
        network.load_state_dict(timm.create_model(f"{short}.tv_in1k", pretrained=True).state_dict())
        torch.save(network.state_dict(), scratch / "weights.pt")
        steps = models.get_model_weights(short).IMAGENET1K_V1.transforms()
        return (steps, network), load_classifier(name, scratch / "weights.pt")
    if "/" in name:
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        processor = AutoImageProcessor.from_pretrained(name)
        model = AutoModelForImageClassification.from_pretrained(name).eval()
        pipeline = (
            lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0],
            lambda batch: model(batch).logits,
        )
        return pipeline, load_classifier(name)
    network = timm.create_model(name, pretrained=True).eval()
    return (
        timm.data.create_transform(**timm.data.resolve_model_data_config(network)),
        network,
    ), load_classifier(name)


def scanned(folder: Path, guard: Path, scratch: Path) -> list[dict]:
    command = [Path(sys.executable).with_name("advsieve"), "scan", folder, "--guard", guard]
    done = subprocess.run([*command, "--output", scratch / "rows.jsonl"], capture_output=True, text=True)
    if done.returncode not in (0, 1):
        raise RuntimeError(done.stderr)
    return [json.loads(line) for line in (scratch / "rows.jsonl").read_text().splitlines()]


@torch.no_grad()
def labels(options: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    rows = []
    for name in options.models:
        (steps, network), ours = own_pipeline(name, scratch)
        guard = Guard(ours, MarginDetector(ours), 0.0)
        guard.save(scratch / "guard")
        found = scanned(options.photos, scratch / "guard", scratch)
        theirs = torch.stack([steps(Image.open(row["file"]).convert("RGB")) for row in found])
        seen = guard.preprocess([row["file"] for row in found])
        levels = ((theirs * ours.deviation + ours.mean - seen) * 255).round().flatten(1)
        wanted = torch.cat([network(batch).argmax(1) for batch in theirs.split(10)])
        same = wanted == torch.tensor([row["label"] for row in found])
        counts = (int(each.sum()) for each in (~levels.any(1), same))
        rows.append([name, str(guard.preprocessing), len(found), *counts])
    columns = ["model", "pictures are", "photos", "the same pixels", "the same label"]
    yield Table("labels", "`scan` beside the library's own pipeline", columns, rows)


def opened(options: argparse.Namespace) -> tuple[Guard, list[Path], Tensor, Tensor]:
    """The guard, `--count` photos, their labels, and which the bare classifier gets right."""
    guard, paths = Guard.load(options.guard), sorted(options.photos.rglob("n*/*.*"))
    paths = [paths[at] for at in torch.linspace(0, len(paths) - 1, min(options.count, len(paths))).long()]
    truth = torch.tensor([imagenet_classes()[path.parent.name] for path in paths])
    return guard, paths, truth, predict(guard.classifier, guard.preprocess(paths)) == truth


def repaired(options: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    guard, paths, truth, right = opened(options)
    images, rows = guard.preprocess(paths), []
    for levels in options.levels:
        attack = Pgd(Budget("linf", levels / 255), options.steps, half=has_bfloat16("cpu"))
        made = run_attack(attack, guard.classifier, images, truth, 0)
        verdict = guard(made.images)
        kept = verdict.label == truth
        rates = ~made.succeeded[right], verdict.flagged[made.succeeded], kept
        rows.append(
            [f"PGD {levels}/255", *map(cell, map(rate, rates)), Value(float(kept.sum() / right.sum()), ".2f")]
        )
    columns = [
        "attack",
        "withstood by the bare model",
        "flagged",
        "the guard's accuracy",
        "share of clean accuracy",
    ]
    yield Table(
        "repaired", f"Lossless attacks; the clean accuracy is {right.float().mean():.1%}", columns, rows
    )


def certified(options: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    guard, paths, truth, right = opened(options)
    seconds, found = timed(partial(certify, guard, paths, radius=0.25, draws=options.draws, seed=0))
    proved = found.label == truth
    row = [cell(rate(right)), cell(rate(proved)), Value(float(proved.sum() / right.sum()), ".2f")]
    row += [Value(float(found.draws.float().mean()), ".0f"), Value(seconds / len(paths), ".0f")]
    columns = ["bare accuracy", "certified", "share of clean accuracy", "draws a photo", "seconds a photo"]
    yield Table("certified", "The radius 0.25 at σ = 0.25 and α = 0.001", columns, [row])


def attacked(options: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    guard, paths, truth, right = opened(options)
    target, half = Behind(Upload().through(guard.preprocessing), guard.classifier), has_bfloat16("cpu")
    for at in torch.nonzero(right)[:, 0].tolist():
        photo = read_image(paths[at]).expand(3, -1, -1)[None]
        for levels in options.levels:
            attack = Pgd(Budget("linf", levels / 255), options.steps, half=half)
            made = attack(target, photo, truth[at : at + 1], image_generators(photo, 0, "attack"))[0]
            for quality in (75, 85):
                write_atomically(
                    scratch / f"sent/{levels}-{quality}/{at}.jpg", encode_image(made, "JPEG", quality=quality)
                )
    flags: dict[str, list[Tensor]] = defaultdict(list)
    for row in scanned(scratch / "sent", options.guard, scratch):
        fooled = (
            predict(guard.classifier, guard.preprocess([path := Path(row["file"])])) != truth[int(path.stem)]
        )
        flags[path.parent.name].append(torch.tensor([bool(fooled), row["flagged"]]))
    rows = []
    for name, found in flags.items():
        fooled, flagged = torch.stack(found).unbind(1)
        rows.append(
            [
                "PGD {}/255, saved as JPEG {}".format(*name.split("-")),
                cell(rate(fooled)),
                cell(rate(flagged[fooled])),
            ]
        )
    for source in sorted({path.parents[1] for path in paths}):
        flagged = torch.tensor([row["flagged"] for row in scanned(source, options.guard, scratch)])
        rows.append([f"clean, from {source.name}", "", cell(rate(flagged))])
    columns = ["photos", "made wrong", "flagged by scan"]
    yield Table("attacked", "Whole photos; of attacked ones, those made wrong count", columns, rows)


@torch.no_grad()
def cost(options: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    """Fits a default guard on PHOTOS and saves it as `--guard`. Verdicts are timed on the `--others`."""
    classifier, paths = load_classifier(options.models[0]), sorted(options.photos.rglob("n*/*.*"))
    truth = [imagenet_classes()[path.parent.name] for path in paths]
    fitting, guard = timed(lambda: Guard.fit(classifier, paths, truth, progress=False))
    guard.save(options.guard)
    others = sorted(options.others.rglob("n*/*.*"))
    images = guard.preprocess(others[:: -(-len(others) // options.count)])
    bare, guarded = (
        timed(partial(each, images))[0] / len(images) for each in (partial(predict, classifier), guard)
    )
    row = [
        options.models[0],
        torch.get_num_threads(),
        Value(1e3 * bare, ".0f"),
        Value(guarded / bare, ".1f"),
        Value(fitting, ".0f"),
        Value(fitting / bare, ",.0f"),
    ]
    columns = [
        "model",
        "threads",
        "a bare pass, ms",
        "a clean photo's verdict, in passes",
        "the fit, s",
        "the fit, in passes",
    ]
    yield Table(
        "cost", f"The default guard from {len(paths)} photos, judging {len(images)} others", columns, [row]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["labels", "cost", "attacked", "repaired", "certified"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="*", default=[])
    parser.add_argument("--guard", type=Path)
    parser.add_argument("--others", type=Path)
    parser.add_argument("--count", type=int, default=140, help="photos to attack or to time")
    parser.add_argument("--levels", type=int, nargs="*", default=[3, 8], help="budgets, in grey levels")
    parser.add_argument("--steps", type=int, default=10, help="of PGD")
    parser.add_argument("--draws", type=int, help="the most for a certificate")
    parser.add_argument("--output", type=Path, default=Path("outputs/bench/tables.json"))
    options = parser.parse_args()
    keep_freed_memory()
    with TemporaryDirectory() as scratch:
        measure = globals()[options.measure]
        write_tables("uploads", list(measure(options, Path(scratch))), options.output)


if __name__ == "__main__":
    main()
