"""What every purifier offers."""

from abc import ABC, abstractmethod

from torch import Tensor

from advsieve.part import Part


class Purifier(Part, ABC):
    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """N×C×H×W floats in [0, 1], to purified ones."""

    def of_files(self, images: Tensor) -> Tensor:
        """What `advsieve purify` writes: for the bare classifier, and at any size and channels."""
        return self(images)
