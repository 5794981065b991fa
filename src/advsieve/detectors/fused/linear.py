"""The fused detector of guard formats 1 and 2, which gives them their verdicts."""

from torch import Tensor

from advsieve.detectors.base import Detector
from advsieve.detectors.fused.detector import FusedDetector
from advsieve.images import as_images
from advsieve.nets.experts import Experts


class LinearFusedDetector(FusedDetector):
    """Logistic regressions on all the parts, with no cascade. It is only ever loaded."""

    learns = False
    fit_to, score_given = Detector.fit_to, Detector.score_given
    explained, evidence = Detector.explained, Detector.evidence

    def _add_networks(self) -> None:
        self.experts = Experts()

    def features(self, images: Tensor) -> Tensor:
        return self.experts.standardised(self.measure(images)).float()

    def score(self, images: Tensor) -> Tensor:
        return self.experts(self.measure(images)) if len(images) else as_images(images).new_zeros(0)
