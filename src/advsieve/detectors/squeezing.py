"""Feature Squeezing (Xu, Evans and Qi 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advsieve.detectors.base import ClassifierDetector
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.ops.bpda import with_identity_gradient
from advsieve.ops.devices import in_batches
from advsieve.ops.squeezers import fewer_bits, median_2x2, non_local_means

# The authors' threshold for ImageNet, which the ShuffleDetect paper uses.
PAPER_THRESHOLD = 1.2128


class FeatureSqueezing(ClassifierDetector):
    """The score is the largest L1 distance between the probabilities of an image and of a squeezed copy.

    By default colour keeps 5 `bits`, and single-channel images 1, which are the authors' choices.
    """

    highest_score = 2.0
    passes = 4

    def __init__(self, classifier: nn.Module, bits: int | None = None) -> None:
        super().__init__(classifier)
        if bits is not None and not 1 <= bits <= 8:
            raise InputError(f"bits must be from 1 to 8, not {bits}.")
        self.bits, self.config = bits, {"bits": bits}

    def score(self, images: Tensor) -> Tensor:
        return in_batches(self._score, as_images(images))

    def _score(self, images: Tensor) -> Tensor:
        plain, bits = images.detach(), self.bits or (5 if images.shape[1] == 3 else 1)
        squeezed = (
            with_identity_gradient(each, images) for each in (fewer_bits(plain, bits), non_local_means(plain))
        )
        return self.distance(images, [median_2x2(images), *squeezed])

    def distance(self, images: Tensor, copies: Sequence[Tensor]) -> Tensor:
        original, *others = (self.logits(each).softmax(1) for each in (images, *copies))
        return (torch.stack(others) - original).abs().sum(2).amax(0)
