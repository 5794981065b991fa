"""The reject rule of a hardened classifier: flag what it is not sure of."""

from torch import Tensor

from advsieve.detectors.base import ClassifierDetector
from advsieve.images import as_images
from advsieve.nets.adapter import lead_in


class MarginDetector(ClassifierDetector):
    """The score is the second largest logit less the largest.

    A plain classifier can be made as sure as an attacker likes. An adversarially trained one can seldom be
    pushed far past a boundary, so most of its errors fall where it hesitates.
    """

    highest_score, traceable = 0.0, True

    def score(self, images: Tensor) -> Tensor:
        return self.score_given(images, self.logits(as_images(images)))

    def score_given(self, images: Tensor, logits: Tensor) -> Tensor:
        return -lead_in(logits)
