"""Refusing pictures and labels that a guard must not be fitted or judged on."""

import torch
from torch import Tensor, nn

from advsieve.data.source import UNLABELLED, ImageSet, Source
from advsieve.errors import InputError
from advsieve.guard.calibration import check_judged
from advsieve.guard.core import Guard
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import classify_set
from advsieve.metrics import rate
from advsieve.nets.adapter import NO_LABEL, predict

# Cohen's κ below this is no better than chance, given this many images outside the commonest class.
_LEAST_KAPPA, _FEWEST_OTHERS = 0.2, 10
_STRONG, _LOOKED_AT = 0.6, 64


def predictions(runtime: Runtime, classifier: nn.Module, images: ImageSet) -> Tensor:
    if not images.names:
        return images.labels
    return _all_judged(classify_set(runtime, classifier, images.images), images)


def _all_judged(predicted: Tensor, images: ImageSet) -> Tensor:
    check_judged(predicted != NO_LABEL, images.names, "classifier gives")
    return predicted


def labels_of(runtime: Runtime, classifier: nn.Module, images: ImageSet) -> Tensor:
    """The true labels or, where there are none, the classifier's."""
    return torch.where(images.labels == UNLABELLED, predictions(runtime, classifier, images), images.labels)


def check_test_labels(guard: Guard, test: Source, mend: str) -> None:
    """On a few pictures. A classifier that was weak from the start may be weak on these too."""
    strong = ((guard.provenance.accuracy or {}).get("value") or 1) > _STRONG
    if strong and (test.labels != UNLABELLED).all():
        some = test.load(_LOOKED_AT)
        predicted = _all_judged(predict(guard.classifier, some.images / 255), some)
        check_agreement(some.labels, predicted, mend, only_if_sure=True)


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
