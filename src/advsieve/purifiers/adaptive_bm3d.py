"""BM3D with the threshold that a CNN predicts."""

from torch import Tensor, nn

from advsieve.bm3d.backends import check_backend
from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.profile import profile_named
from advsieve.classify import device_of, evaluating, in_batches
from advsieve.images import as_images
from advsieve.nets.regressor import LambdaRegressor


class AdaptiveBm3d(nn.Module):
    """Images in [0, 1] to purified ones. Predictions are clipped to [0, `max_lambda`]."""

    def __init__(
        self,
        regressor: LambdaRegressor,
        max_lambda: float = 1.0,
        profile: str = "standard",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        profile_named(profile)
        check_backend(backend)
        self.regressor, self.max_lambda, self.profile, self.backend = regressor, max_lambda, profile, backend
        self.config = {"max_lambda": max_lambda, "profile": profile, "backend": backend}

    def thresholds(self, images: Tensor) -> Tensor:
        """The N×C predicted λ."""
        device = device_of(self, images.device)
        with evaluating(self):
            predicted = in_batches(lambda batch: self.regressor(batch.to(device)), as_images(images))
        return predicted.clamp(0, self.max_lambda).to(images.device)

    def amplify(self, gain: float) -> None:
        """Multiply every prediction, and their upper limit."""
        for weights in self.regressor.head.parameters():
            weights.data *= gain
        self.config["max_lambda"] = self.max_lambda = self.max_lambda * gain

    def apply_thresholds(self, images: Tensor, lam: Tensor) -> Tensor:
        return denoise(images, lam, profile=self.profile, backend=self.backend).clamp(0, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.apply_thresholds(images, self.thresholds(images))
