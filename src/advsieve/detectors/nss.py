"""The NSS detector: attacks disturb natural-scene statistics."""

from torch import Tensor

from advsieve.detectors.base import Detector
from advsieve.images import as_images
from advsieve.nets.svm import KernelSvm
from advsieve.ops.devices import in_batches
from advsieve.ops.nss import nss_features


class NssDetector(Detector):
    """The score is an SVM's decision value on the 18 NSS features. The paper's kernel is `sigmoid`."""

    learns = True

    def __init__(self, kernel: str = "sigmoid") -> None:
        super().__init__()
        self.config = {"kernel": kernel}
        self.svm = KernelSvm(kernel)

    def measure(self, images: Tensor) -> Tensor:
        return nss_features(images)

    def warm_up(self, images: Tensor) -> None:
        nss_features(images)

    def learn(self, clean: Tensor, attacked: Tensor) -> None:
        self.svm.fit(clean, attacked)

    def features(self, images: Tensor) -> Tensor:
        return self.svm.standardised(nss_features(images)).float()

    def score(self, images: Tensor) -> Tensor:
        return in_batches(lambda batch: self.svm(nss_features(batch)), as_images(images))
