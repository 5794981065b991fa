"""Stored attack sets, and the classifier's labels for a set of images."""

from torch import Tensor, nn

from advsieve.attacks.base import Attack, Attacked, run_attack
from advsieve.classify import predict
from advsieve.images import as_images
from advsieve.loops.runtime import Runtime
from advsieve.loops.shards import map_shards
from advsieve.store import Tensors


def attack_set(
    runtime: Runtime,
    title: str,
    attack: Attack,
    classifier: nn.Module,
    images: Tensor,
    labels: Tensor,
    targets: Tensor | None = None,
) -> Attacked:
    def work(images: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensors:
        return run_attack(attack, classifier, images, labels, runtime.seed, targets)._asdict()

    columns = (images, labels) if targets is None else (images, labels, targets)
    return Attacked(
        **map_shards(runtime, title, work, classifier, columns, ("attacks", (attack, runtime.seed)))
    )


def classify_set(runtime: Runtime, classifier: nn.Module, images: Tensor) -> Tensor:
    def work(images: Tensor) -> Tensors:
        return {"label": predict(classifier, as_images(images))}

    return map_shards(runtime, "Classifying", work, classifier, (images,))["label"]
