"""The ShuffleDetect paper's experiments: attack each network, and record every shuffle's vote."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.data.source import Source
from advsieve.detectors.shuffle import ShuffleDetect
from advsieve.detectors.squeezing import FeatureSqueezing
from advsieve.errors import InputError
from advsieve.experiments.shuffle_paper.tables import Ballot, Poll, Votes, shuffle_report
from advsieve.experiments.shuffle_paper.votes import LEAST_SUCCESS
from advsieve.images import as_images
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import attack_set, classify_set
from advsieve.loops.shards import map_shards
from advsieve.loops.store import Tensors
from advsieve.nets.named import load_classifier
from advsieve.ops.devices import placed
from advsieve.ops.shuffle import shuffle_patches
from advsieve.ops.table_a3 import table_a3
from advsieve.pipeline.vetting import labels_of
from advsieve.report.page import Report

# The paper's ten, with its torchvision weights. timm's `tv_in1k` are copies of those.
NETWORKS = {
    **{name: f"timm/{name}.tv_in1k" for name in ("vgg16", "vgg19", "resnet50", "resnet101", "resnet152")},
    **{name: f"timm/{name}.tv_in1k" for name in ("densenet121", "densenet169", "densenet201")},
    "mobilenet": "torchvision/mobilenet_v2",
    "mnasnet": "torchvision/mnasnet1_0",
}
# Its Table 1: each ancestor class, and the class that it is attacked towards.
CLASS_PAIRS = {
    398: 421,
    988: 306,
    429: 618,
    462: 273,
    294: 724,
    472: 176,
    344: 927,
    355: 42,
    641: 112,
    671: 828,
}


@dataclass(frozen=True)
class ShufflePlan:
    """`rounded` also judges each attack once it is rounded to 8 bits. `patches` are sizes in pixels."""

    networks: Sequence[str]
    shuffles: int = 100
    class_pairs: bool = False
    rounded: bool = True
    patches: Sequence[int] = (16, 32, 56, 112)


def rerun(
    runtime: Runtime, plan: ShufflePlan, attacks: Mapping[str, Attack], source: Source, limit: int | None
) -> Report:
    test, polls, notes = (ancestors(source) if plan.class_pairs else source).load(limit), {}, []
    for name in plan.networks:
        try:
            network = load_classifier(NETWORKS.get(name, name))
        except InputError as error:
            if name not in NETWORKS:
                raise
            notes.append(f"{name} was left out. {str(error).partition(' Check')[0]}")
            runtime.say(notes[-1])
            continue
        polls[name] = poll(runtime, plan, network, attacks, test.images, labels_of(runtime, network, test))
    if not polls:
        raise InputError("None of the networks' weights could be had. Check the network connection.")
    return shuffle_report(polls, test.names, plan.patches, notes)


def ancestors(source: Source) -> Source:
    """Images of the ten ancestor classes, a class at a time in turn."""
    rows = [torch.nonzero(source.labels == label)[:, 0].tolist() for label in CLASS_PAIRS]
    if not all(rows):
        raise InputError(
            "shuffle_paper.class_pairs needs ImageNet photos of the paper's ten classes. "
            "Add them, or turn it off."
        )
    return source.select([row for turn in zip(*rows, strict=False) for row in turn])


def poll(
    runtime: Runtime,
    plan: ShufflePlan,
    network: nn.Module,
    attacks: Mapping[str, Attack],
    images: Tensor,
    labels: Tensor,
) -> Poll:
    """As in the paper, only images that the network gets right are used."""
    rows = torch.nonzero(classify_set(runtime, network, images) == labels)[:, 0]
    if not len(rows):
        raise InputError("The network gets none of the images right. Raise limit, and check the labels.")
    clean, labels = images[rows], labels[rows]
    targets = torch.tensor([CLASS_PAIRS[int(label)] for label in labels]) if plan.class_pairs else None

    def ballot(name: str, images: Tensor, targets: Tensor, succeeded: Tensor) -> Ballot:
        if succeeded.float().mean() < LEAST_SUCCESS:
            return Ballot(succeeded, None)
        found = _vote(runtime, plan, network, name, images[succeeded], clean[succeeded])
        return Ballot(succeeded, Votes(labels[succeeded], targets[succeeded], **found))

    ballots = {"clean": ballot("clean", clean, torch.full_like(labels, -1), torch.ones_like(labels).bool())}
    for name, attack in attacks.items():
        made = attack_set(runtime, f"Attacking with {name}", attack, network, clean, labels, targets)
        ballots[name] = ballot(name, made.images, made.targets, made.succeeded)
        if plan.rounded and not attack.budget.rounded:
            stored = Budget(attack.budget.norm, attack.budget.eps).round_within(clean / 255, made.images)
            if torch.allclose(stored / 255, made.images, atol=1e-6):
                continue
            given = classify_set(runtime, network, stored)
            survived = given == made.targets if (made.targets >= 0).all() else given != labels
            ballots[f"{name}, 8-bit"] = ballot(name, stored, made.targets, survived)
    return Poll(rows, ballots, _costs(runtime, plan, network, clean[:1]))


def _vote(
    runtime: Runtime, plan: ShufflePlan, network: nn.Module, name: str, images: Tensor, sources: Tensor
) -> Tensors:
    detector, squeezing = ShuffleDetect(network, plan.shuffles, fixed="paper"), FeatureSqueezing(network)
    grids = [
        ShuffleDetect(network, 1, max(2, images.shape[2] // size), seed=runtime.seed) for size in plan.patches
    ]

    def work(images: Tensor, sources: Tensor) -> Tensors:
        return {
            "votes": detector.votes(images),
            "squeezing": squeezing.score(images),
            "perfect_squeezing": squeezing.distance(as_images(images), [as_images(sources)]),
            "by_patch": torch.stack([each.shuffled_labels(images)[:, 1] for each in grids], dim=1),
        }

    cache = "votes", (plan.shuffles, plan.patches, runtime.seed)
    return map_shards(runtime, f"Voting on {name}", work, network, (images, sources), cache)


@torch.no_grad()
def _costs(runtime: Runtime, plan: ShufflePlan, network: nn.Module, image: Tensor) -> dict[str, float]:
    """Seconds for one image and for its shuffling alone, and the bytes that the detector adds."""
    orders, image = table_a3()[: plan.shuffles].to(runtime.device), as_images(image).to(runtime.device)
    with placed(runtime.device, detector := ShuffleDetect(network, plan.shuffles, fixed="paper")):
        float(detector.score(image))  # the first call chooses its kernels
        start = time.perf_counter()
        float(detector.score(image))
        middle = time.perf_counter()
        float(shuffle_patches(image.expand(len(orders), -1, -1, -1), orders)[0, 0, 0, 0])
        end = time.perf_counter()
    weights = sum(tensor.nbytes for tensor in network.state_dict().values())
    return {
        "seconds": middle - start,
        "shuffling": end - middle,
        "permutations": orders.nbytes,
        "weights": weights,
    }
