"""What every detector offers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from torch import Tensor, nn


class Detector(nn.Module, ABC):
    """Scores images, higher meaning more suspicious. It holds no threshold.

    All that it learns is in its state dict, and `config` holds the options that rebuild it.
    """

    learns: ClassVar[bool] = False
    config: dict[str, Any]

    @classmethod
    def for_classifier(cls, classifier: nn.Module, **config: Any) -> Self:
        return cls(**config)

    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        """Learn from clean images and an attacked copy of each."""

    def reseed(self, seed: int) -> None:
        """Make any randomness repeat, as an evaluation needs."""

    def published_threshold(self) -> float | None:
        """The threshold of the method's own rule, for a method that is not calibrated by default."""
        return None

    @abstractmethod
    def score(self, images: Tensor) -> Tensor:
        """(N,) scores."""

    def surrogate(self, images: Tensor) -> Tensor:
        """A stand-in for `score`, on the same scale, that has gradients. Adaptive attacks climb it."""
        return self.score(images)

    def features(self, images: Tensor) -> Tensor:
        """N×F differentiable values that the score rests on, which an attack can copy from a clean image."""
        return self.surrogate(images)[:, None]

    def exceeds(self, images: Tensor, threshold: float) -> Tensor:
        """`score(images) > threshold`, which some detectors can tell with less work."""
        return self.score(images) > threshold
