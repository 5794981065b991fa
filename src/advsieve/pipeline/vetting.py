"""Refusing pictures and labels that a guard must not be fitted or judged on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advsieve.data.source import UNLABELLED, ImageSet
from advsieve.errors import InputError
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import classify_set
from advsieve.metrics import rate
from advsieve.nets.adapter import NO_LABEL

# Cohen's κ below this is no better than chance, given this many images outside the commonest class.
_LEAST_KAPPA, _FEWEST_OTHERS = 0.2, 10


def check_judged(judged: Tensor, names: Sequence[str], what: str) -> None:
    if not judged.all():
        rows = torch.nonzero(~judged)[:, 0].tolist()
        others = f" and {len(rows) - 1} more" if rows[1:] else ""
        raise InputError(
            f"The {what} NaN or infinity for {names[rows[0]]}{others}. Remove such pictures, or mend "
            "the cause: often a blank picture, divided by its own deviation."
        )


def predictions(runtime: Runtime, classifier: nn.Module, images: ImageSet) -> Tensor:
    if not images.names:
        return images.labels
    predicted = classify_set(runtime, classifier, images.images)
    check_judged(predicted != NO_LABEL, images.names, "classifier gives")
    return predicted


def labels_of(runtime: Runtime, classifier: nn.Module, images: ImageSet) -> Tensor:
    """The true labels or, where there are none, the classifier's."""
    return torch.where(images.labels == UNLABELLED, predictions(runtime, classifier, images), images.labels)


def check_agreement(labels: Tensor, predicted: Tensor, mend: str, only_if_sure: bool = False) -> None:
    """Refuse labels that the classifier mostly contradicts, or meets no more often than chance would."""
    agreement, size = rate(labels == predicted), int(max(labels.max(), predicted.max())) + 1
    given, found = (each.bincount(minlength=size).double() / len(each) for each in (labels, predicted))
    share, chance = (agreement.high if only_if_sure else agreement.value) or 0, float(given @ found)
    mixed = len(labels) - int(labels.bincount().max()) >= _FEWEST_OTHERS
    if share < 0.5 or (mixed and share - chance < _LEAST_KAPPA * (1 - chance)):
        raise InputError(
            f"The classifier agrees with only {agreement.value:.0%} of {agreement.n} labels, where "
            f"chance gives {chance:.0%}. Check its weights, {mend}"
        )
