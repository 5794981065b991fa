"""`advsieve.Guard`: the guard, with the stages and the bundle that lie above it."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from advsieve import bundle, guard
from advsieve.detectors import Detector


class Guard(guard.Guard):
    __doc__ = guard.Guard.__doc__

    @classmethod
    def fit(
        cls,
        classifier: nn.Module,
        images: Tensor,
        labels: Tensor,
        eps: float = 8 / 255,
        false_alarm: float | None = None,
        *,
        detector: str | Detector = "nss",
        repair: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Guard a classifier against L∞ attacks of size `eps`, given a few hundred clean images.

        Half of the images set the threshold for `false_alarm` (0.02 by default; ShuffleDetect's default
        is its paper's rule). The rest teach the detector and, if `repair`, the purifier and recovery
        classifier. The classifier is left as it was.
        """
        from advsieve.stages.own import fit_own_guard  # Lightning is slow to import

        with torch.inference_mode(False), torch.enable_grad():
            fitted = fit_own_guard(
                classifier, images, labels, eps, false_alarm, detector, repair, seed, progress
            )
        return cls(**fitted.parts())

    @classmethod
    def load(cls, folder: str | Path, classifier: nn.Module | None = None) -> Self:
        """Read a saved guard. For a network of your own pass `classifier`; a copy gets the saved weights."""
        return cls(**bundle.load(folder, classifier).parts()).eval()

    def save(self, folder: str | Path) -> None:
        bundle.save(self, folder)
