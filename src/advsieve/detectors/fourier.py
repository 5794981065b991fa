"""The Fourier-spectrum detector (Harder et al. 2021), on the input's magnitudes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.detectors.base import Detector
from advsieve.images import as_images
from advsieve.nets.experts import Experts
from advsieve.ops.colour import to_opponent
from advsieve.ops.devices import in_batches

_MOST_BINS = 32


class FourierDetector(Detector):
    """Logistic regression on each channel's log magnitude spectrum, pooled to at most 32 bins a side.

    With `chroma`, the channels are luminance and chroma, in which a photo has little fine detail.
    """

    learns = True

    def __init__(self, chroma: bool = False) -> None:
        super().__init__()
        self.regression, self.config = Experts(), {"chroma": chroma}

    def measure(self, images: Tensor) -> Tensor:
        planes = as_images(images)
        return in_batches(_spectrum, to_opponent(planes) if self.config["chroma"] else planes)

    def learn(self, clean: Tensor, attacked: Tensor) -> None:
        self.regression.fit(clean, attacked, [range(clean.shape[1])])

    def score(self, images: Tensor) -> Tensor:
        return self.regression(self.measure(images)) if len(images) else as_images(images).new_zeros(0)


def _spectrum(images: Tensor) -> Tensor:
    power = torch.view_as_real(torch.fft.rfft2(images * 255, norm="ortho")).square().sum(-1)
    bins = min(_MOST_BINS, power.shape[2]), min(_MOST_BINS // 2 + 1, power.shape[3])
    return F.adaptive_avg_pool2d((power + 0.1).log(), bins).flatten(1)
