"""The λ search against filtering with each of its 729 candidates."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from advsieve import Guard, denoise
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.bm3d.search import candidate_grid, search
from advsieve.data.splits import open_splits
from advsieve.nets.adapter import predict
from advsieve.nets.convnet import ConvNet
from advsieve.ops.ssim import ssim
from benchmarks.measure import Row, clock, photo_crops, timed


class Stopwatch(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier, self.seconds, self.images = classifier, 0.0, 0

    def forward(self, images: Tensor) -> Tensor:
        start, logits = clock(), self.classifier(images)
        self.seconds, self.images = self.seconds + clock() - start, self.images + len(images)
        return logits


def searching(guard: Path | None, data_dir: Path | None, count: int, device: str) -> Iterator[Row]:
    """On CIFAR-10 or else photo crops, with a guard's classifier or else a tiny untrained one."""
    torch.manual_seed(0)
    classifier = ConvNet(3, 10, (8, 16)).eval() if guard is None else Guard.load(guard).classifier
    clean = (
        photo_crops(count, 32)
        if data_dir is None
        else open_splits("cifar10", data_dir, 0, 0).train.load(count).images / 255
    )
    labels = predict(classifier, clean)
    clean, labels, classifier = clean.to(device), labels.to(device), classifier.to(device)
    attacked = run_attack(Pgd(Budget("linf", 8 / 255), 10), classifier, clean, labels, 0).images
    backend = "triton" if device == "cuda" else "auto"
    search(classifier, clean[:1], attacked[:1], labels[:1], backend=backend)
    watch = Stopwatch(classifier)
    seconds, found = timed(lambda: search(watch, clean, attacked, labels, backend=backend))
    shared = (seconds - watch.seconds) / len(clean)

    levels, choices = candidate_grid(None, 3)
    lam, plain, same, few = levels[choices].to(device), 0.0, 0, min(32, len(clean))
    for index in range(few):
        repeated = attacked[index].expand(len(lam), -1, -1, -1)
        took, candidates = timed(lambda: denoise(repeated, lam, backend=backend).clamp(0, 1))  # noqa: B023
        original = clean[index]
        scores = ssim(original.double(), candidates.double()) + 2 * (
            predict(classifier, candidates) == labels[index]
        )
        plain, same = plain + took / few, same + torch.equal(lam[scores.argmax()], found.lam[index])
    yield {
        "images": "CIFAR-10" if data_dir else "32×32 crops",
        "n": len(clean),
        "BM3D and SSIM, s": shared * len(clean),
        "classifier, s": watch.seconds,
        "passes an image": watch.images / len(clean),
        "search, ms an image": 1e3 * shared,
        "729 denoises, ms an image": 1e3 * plain,
        "times faster": plain / shared,
        "same choice": f"{same} of {few}",
    }
