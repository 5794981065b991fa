"""The wrapper that enforces an attack's budget, rounds to 8 bits and judges success."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from advsieve.attacks.budget import Budget
from advsieve.attacks.upload import Behind
from advsieve.errors import InputError
from advsieve.images import as_images, as_labels, to_uint8
from advsieve.nets.adapter import labels_in, logits_of
from advsieve.ops.devices import batch_size_for, device_of, evaluating
from advsieve.ops.randomness import image_generators
from advsieve.pictures.preprocessing import Preprocessing


@dataclass(frozen=True)
class Attack(ABC):
    """Moves float images away from `labels`, or towards them if it has a true `targeted`.

    It gets one generator for each image. `run_attack` holds it to its budget, and judges its success.
    """

    budget: Budget
    # What its attacker needs, for the report's ladder: "transfer", "queries" or "classifier".
    rung: ClassVar[str] = "classifier"

    @abstractmethod
    def __call__(
        self, target: nn.Module, images: Tensor, labels: Tensor, generators: Sequence[np.random.Generator]
    ) -> Tensor: ...


class Attacked(NamedTuple):
    images: Tensor  # as the classifier gets them; uint8 unless it is unrounded
    targets: Tensor  # −1 for an untargeted attack
    eligible: Tensor  # the classifier gets the clean image right
    succeeded: Tensor  # and gets this one wrong, or labels it as the target
    out_of_budget: Tensor  # the attack went too far, and its change was shrunk


def sent_through(attack: Any, preprocessing: Preprocessing | None) -> Any:
    """The attack on a guard with this preprocessing, which matters to an upload."""
    upload = attack.budget.upload
    if not upload or upload.preprocessing:
        return attack
    return replace(attack, budget=replace(attack.budget, upload=upload.through(preprocessing)))


def run_attack(
    attack: Attack,
    classifier: nn.Module,
    images: Tensor,
    labels: Tensor,
    seed: int,
    targets: Tensor | None = None,
) -> Attacked:
    """Attack images as 8 bits hold them. Targets, unless given, are drawn evenly from the wrong classes."""
    images, labels = to_uint8(as_images(images)), as_labels(labels, len(images))
    device = device_of(classifier, images.device)
    parts = []
    with evaluating(classifier):
        for batch in torch.arange(len(images)).split(batch_size_for(images)):
            wanted = None if targets is None else targets[batch].to(device)
            parts.append(
                _run(attack, classifier, images[batch].to(device), labels[batch].to(device), seed, wanted)
            )
    return Attacked(*(torch.cat(column).to(images.device) for column in zip(*parts, strict=True)))


@torch.no_grad()
def _run(
    attack: Attack, classifier: nn.Module, clean: Tensor, labels: Tensor, seed: int, targets: Tensor | None
) -> Attacked:
    budget, upload = attack.budget, attack.budget.upload
    whole = upload and upload.preprocessing and clean.shape[1:] != upload.preprocessing.shape
    logits = logits_of(
        classifier, (replace(upload, format="PNG").delivered(clean) if upload and whole else clean) / 255
    )
    check_labels(logits.shape[1], labels)
    if are_probabilities(logits):
        raise InputError(
            "The classifier returns probabilities, whose gradients vanish and make attacks look weak. "
            "Remove its final softmax so that it returns logits."
        )
    generators, targeted = image_generators(clean, seed, "attack"), getattr(attack, "targeted", False)
    if not targeted:
        targets = torch.full_like(labels, -1)
    elif targets is None:
        shifts = labels.new_tensor([generator.integers(1, logits.shape[1]) for generator in generators])
        targets = (labels + shifts) % logits.shape[1]

    start, target = budget.start(clean / 255), Behind(upload, classifier) if upload else classifier
    moved = attack(target, start, targets if targeted else labels, generators)
    if not moved.isfinite().all():
        raise InputError(
            "The attack produced NaN. Check that the classifier's outputs and gradients are finite."
        )
    too_far, attacked = budget.overstepped(start, moved), budget.stored_within(start, moved)
    attacked = as_images(budget.delivered(attacked))
    eligible, given = labels_in(logits) == labels, labels_in(logits_of(classifier, attacked))
    succeeded = eligible & (given == targets if targeted else given != labels)
    return Attacked(to_uint8(attacked) if budget.rounded else attacked, targets, eligible, succeeded, too_far)


def are_probabilities(outputs: Tensor) -> bool:
    in_half = any((outputs.to(kind) == outputs).all() for kind in (torch.float16, torch.bfloat16))
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < (1e-2 if in_half else 1e-5)).all())


def check_labels(classes: int, labels: Tensor) -> None:
    if labels.max() >= classes:
        raise InputError(
            f"There is a label {int(labels.max())}, but the classifier has {classes} classes. "
            "Number the labels from 0, in the classifier's order."
        )
