"""The one object that is both measured and deployed."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from advsieve.classify import device_of, evaluating, predict
from advsieve.detectors.base import Detector
from advsieve.errors import InputError
from advsieve.images import as_images

_PIXELS_AT_ONCE = 2**20


class Verdict(NamedTuple):
    label: Tensor
    score: Tensor
    flagged: Tensor

    def undetected_errors(self, labels: Tensor) -> Tensor:
        """Where the label is wrong and the image is not flagged."""
        return (self.label != labels) & ~self.flagged


class Guard(nn.Module):
    """Flags images that score above `threshold`. With a purifier, flagged images are purified and then
    labelled by the recovery classifier, or by the classifier if there is none.

    `image_shape` is the C×H×W that the threshold holds for, and `about` records how it was made.
    """

    def __init__(
        self,
        classifier: nn.Module,
        detector: Detector,
        threshold: float,
        purifier: nn.Module | None = None,
        recovery: nn.Module | None = None,
        image_shape: Sequence[int] | None = None,
        about: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.classifier, self.detector, self.threshold = classifier, detector, threshold
        self.purifier, self.recovery = purifier, recovery
        self.image_shape = None if image_shape is None else tuple(image_shape)
        self.about = about or {}

    def parts(self) -> dict[str, Any]:
        """The arguments that make this guard."""
        names = ("classifier", "detector", "threshold", "purifier", "recovery", "image_shape", "about")
        return {name: getattr(self, name) for name in names}

    @torch.no_grad()
    def forward(self, images: Tensor) -> Verdict:
        verdicts = []
        with evaluating(self):
            for batch in self._batches(images):
                score = self.detector.score(batch)
                flagged = score > self.threshold
                label = torch.empty(len(batch), dtype=torch.long, device=batch.device)
                label[~flagged] = predict(self.classifier, batch[~flagged])
                label[flagged] = self.recover(batch[flagged])
                verdicts.append((label, score, flagged))
        return Verdict(*(torch.cat(column).to(images.device) for column in zip(*verdicts, strict=True)))

    @torch.no_grad()
    def flag(self, images: Tensor) -> Tensor:
        """`guard(images).flagged` alone, which can take less work."""
        with evaluating(self):
            flags = [self.detector.exceeds(batch, self.threshold) for batch in self._batches(images)]
        return torch.cat(flags).to(images.device)

    @torch.no_grad()
    def purify(self, images: Tensor) -> Tensor:
        if self.purifier is None or not len(images):
            return as_images(images)
        with evaluating(self):
            return torch.cat([self.purifier(batch).to(images.device) for batch in self._batches(images)])

    def recover(self, images: Tensor) -> Tensor:
        """The labels that the images get if they are flagged."""
        return predict(self.classifier if self.recovery is None else self.recovery, self.purify(images))

    def reseeded(self, seed: int) -> Self:
        """The same guard with other randomness in its detector. This one keeps its own."""
        twin = copy.copy(self)
        twin._modules = dict(self._modules)
        twin.detector = copy.copy(self.detector)
        if hasattr(twin.detector, "reseed"):
            twin.detector.reseed(seed)
        return twin

    def check_shape(self, images: Tensor) -> None:
        if self.image_shape not in (None, images.shape[1:]):
            raise InputError(
                f"This guard is calibrated for C×H×W = {self.image_shape}, not {tuple(images.shape[1:])}. "
                "Give it images of that size, or fit a guard on these."
            )

    def _batches(self, images: Tensor) -> Iterator[Tensor]:
        images = as_images(images)
        self.check_shape(images)
        device = device_of(self, images.device)
        at_once = max(8, _PIXELS_AT_ONCE // (images.shape[2] * images.shape[3]))
        return (batch.to(device) for batch in images.split(at_once))
