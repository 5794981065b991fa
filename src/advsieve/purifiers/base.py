"""What every purifier offers."""

from abc import ABC, abstractmethod

from torch import Tensor

from advsieve.part import Part


class Purifier(Part, ABC):
    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """N×C×H×W floats in [0, 1], to purified ones for the unchanged classifier."""

    def for_classifier_label(self, images: Tensor) -> Tensor:
        """What the unchanged classifier labels inside a guard. Nobody sees it, so it may be mirrored."""
        return self(images)

    def for_recovery(self, images: Tensor) -> Tensor:
        """What a recovery classifier learns from and labels, if that is not the purified images."""
        return self(images)
