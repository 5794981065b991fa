"""Whole photos through `scan`, beside each library's own pipeline.

    python -m benchmarks.uploads labels PHOTOS --models NAME ...
    python -m benchmarks.uploads attacked PHOTOS --guard DIR

PHOTOS holds a folder for each ImageNet wnid. `attacked` needs a guard for a timm model.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import models, transforms

from advsieve import Guard, load_classifier, read_image
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.cli.main import keep_freed_memory
from advsieve.data.imagenet import imagenet_classes
from advsieve.detectors.margin import MarginDetector
from advsieve.images import encode_image
from advsieve.metrics import rate
from advsieve.nets.adapter import predict
from advsieve.report.tables import Table, cell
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


class _Uploaded(nn.Module):
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.classifier, self.preprocessing = guard.classifier, guard.preprocessing

    def forward(self, photos: Tensor) -> Tensor:
        return self.classifier(self.preprocessing.differentiable(photos))


def attacked(options: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    guard, paths, rows = Guard.load(options.guard), sorted(options.photos.glob("*/*")), []
    whole = timm.data.create_transform(**timm.data.resolve_model_data_config(guard.classifier.net))
    crop = transforms.Compose([*whole.transforms[:2], transforms.ToTensor()])
    truth = torch.tensor([imagenet_classes()[path.parent.name] for path in paths])
    right = predict(guard.classifier, guard.preprocess(paths)) == truth
    for levels in (0, 3, 8):
        (folder := scratch / str(levels)).mkdir()
        for at, path in enumerate(paths):
            photo = read_image(path).expand(3, -1, -1)[None]
            if levels:
                attack = Pgd(Budget("linf", levels / 255), options.steps)
                photo = run_attack(attack, _Uploaded(guard), photo, truth[at : at + 1], 0).images
            (folder / f"{at:05}.jpg").write_bytes(encode_image(photo[0], "JPEG", quality=85))
        found = scanned(folder, options.guard, scratch)
        flagged = torch.tensor([row["flagged"] for row in found])
        crops = torch.stack([crop(Image.open(row["file"])) for row in found])
        fooled = predict(guard.classifier, crops) != truth
        rows.append(
            [
                f"PGD {levels}/255" if levels else "clean",
                cell(rate(fooled[right])),
                cell(rate(flagged[right & fooled] if levels else flagged)),
                cell(rate(flagged == guard(crops).flagged)),
            ]
        )
    columns = ["photos", "made wrong", "flagged by scan", "the same flag as on timm's own crop"]
    yield Table(
        "attacked", "Whole photos saved as JPEG 85; of attacked ones, those made wrong count", columns, rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["labels", "attacked"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="*", default=[])
    parser.add_argument("--guard", type=Path)
    parser.add_argument("--steps", type=int, default=20, help="of PGD")
    parser.add_argument("--output", type=Path, default=Path("outputs/bench/tables.json"))
    options = parser.parse_args()
    keep_freed_memory()
    with TemporaryDirectory() as scratch:
        measure = labels if options.measure == "labels" else attacked
        write_tables("uploads", list(measure(options, Path(scratch))), options.output)


if __name__ == "__main__":
    main()
