"""The audit beside AutoAttack's standard suite, with each image's worst of the two.

python -m benchmarks.autoattack verified --data-dir DATA
python -m benchmarks.autoattack guard --guard DIR --data-dir DATA
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from safetensors.torch import load_file
from torch import Tensor, nn

from advsieve import Budget, Guard, audit
from advsieve.adaptive.traits import unguarded
from advsieve.cli.main import keep_freed_memory
from advsieve.data.splits import open_splits
from advsieve.metrics import rate
from advsieve.nets.pretrained import Normalised
from advsieve.report.tables import Cell, Table, Value, cell
from benchmarks.measure import timed
from benchmarks.results import write_tables

COLUMNS = ["network", "attack", "right", "right or flagged", "passes an image", "s"]


def verified_network(path: Path) -> nn.Module:
    """One of the alpha-beta-CROWN team's small CIFAR-10 networks."""
    layers = nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()
    inner = nn.Sequential(*layers, nn.Linear(2048, 100), nn.ReLU(), nn.Linear(100, 10))
    inner.load_state_dict(load_file(path))
    return Normalised(inner, [125.3 / 255, 123 / 255, 113.9 / 255], [63 / 255, 62.1 / 255, 66.7 / 255]).eval()


@contextmanager
def counting(network: nn.Module) -> Iterator[list[int]]:
    """The images of each pass, forwards or backwards."""
    passes: list[int] = []

    def count(_: nn.Module, __: object, logits: Tensor) -> None:
        passes.append(len(logits))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: passes.append(len(gradient)))

    with network.register_forward_hook(count):
        yield passes


def autoattack(network: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    peer = AutoAttack(network, norm="Linf", eps=eps, version="standard", device="cpu", seed=0)
    found = peer.run_standard_evaluation(images, labels, batch_size=256)[0]
    return Budget("linf", eps).round_within(images, found) / 255


class Mix(nn.Module):
    """For AutoAttack: the companion's logits, with the classifier's favourite raised by the lead."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.guard = guard

    def forward(self, images: Tensor) -> Tensor:
        companion = self.guard.companion
        return companion.network(images) + companion.lead * self.guard.classifier(images).softmax(1)


def compared(name: str, guard: Guard, images: Tensor, labels: Tensor, eps: float) -> Iterator[list[Cell]]:
    guard.requires_grad_(False)
    peer = Mix(guard).eval() if guard.companion else guard.classifier
    runners: dict[str, Callable[[], Tensor]] = {
        "none": lambda: images,
        "the audit, with its checks": lambda: audit(guard, images, labels, eps, progress=False).images,
        "AutoAttack": partial(autoattack, peer, images, labels, eps),
    }
    worst = torch.ones(2, len(labels), dtype=torch.bool)
    for who, run in runners.items():
        with counting(guard.classifier) as passes:
            seconds, attacked = timed(run)
        verdict = guard(attacked)
        worst &= (held := torch.stack([verdict.label == labels, ~verdict.undetected_errors(labels)]))
        costs = Value(sum(passes) / len(labels), ",.0f"), Value(seconds, ".0f")
        yield [name, who, *(cell(rate(each)) for each in held), *costs]
    yield [name, "each image's worst", *(cell(rate(each)) for each in worst), "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["verified", "guard"])
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--guard", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("outputs/bench/tables.json"))
    options, rows = parser.parse_args(), []
    keep_freed_memory()
    if options.measure == "verified":
        data, eps = load_file(options.data_dir / "verified/cifar_images.safetensors"), 2 / 255
        images, labels = data["images"][: options.count] / 255, data["labels"][: options.count]
        for path in sorted(options.data_dir.glob("verified/cifar_cnn*.safetensors")):
            rows += compared(path.stem, unguarded(verified_network(path)), images, labels, eps)
    else:
        made = (guard := Guard.load(options.guard)).provenance
        _, images, labels = open_splits(made.dataset, options.data_dir, 0, 0).test.load(options.count)
        rows += compared(made.dataset, guard, images / 255, labels, eps := made.eps)
    title = f"At {Budget('linf', eps)}, in 8 bits. A gradient counts as two of the classifier's passes"
    write_tables("autoattack", [Table("autoattack", title, COLUMNS, rows)], options.output)


if __name__ == "__main__":
    main()
