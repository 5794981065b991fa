"""BM3D with the threshold that a CNN predicts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.search import PAPER_GRID
from advsieve.purifiers.regressor import RegressorPurifier
from advsieve.training.recipe import RegressorPlan

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData


class PaperBm3d(RegressorPurifier):
    """It learns from up to `pairs` PGD images: each source image at every one of `eps_scales` times ε.

    The prediction is clipped to [0, `max_lambda`], which a fit sets. Guards of format 2 multiply it by a
    `gain`, except before their recovery classifier.
    """

    def __init__(
        self,
        pairs: int = 10_000,
        eps_scales: Sequence[float] = (0.25, 0.5, 0.75, 1.0, 1.25),
        grid: Sequence[float] = PAPER_GRID,
        plan: RegressorPlan | None = None,
        profile: str = "standard",
        backend: str = "auto",
        regressor: Mapping[str, Any] | None = None,
        max_lambda: float = 1.0,
        gain: float = 1.0,
    ) -> None:
        super().__init__(pairs, eps_scales, grid, plan, profile, backend, regressor)
        self.max_lambda, self.gain = max_lambda, gain

    def learnt(self) -> dict[str, Any]:
        return {"max_lambda": self.max_lambda, "gain": self.gain}

    def fit_to(self, data: FitData) -> None:
        from advsieve.purifiers.paper_bm3d.fitting import fit_purifier  # Lightning is slow to import

        fit_purifier(self, data)

    def thresholds(self, images: Tensor) -> Tensor:
        """The predicted λ. A grey guard's one serves every channel of a colour picture, and the reverse."""
        return self.predicted(images).clamp(0, self.max_lambda)[:, : images.shape[1]]

    def forward(self, images: Tensor) -> Tensor:
        return self._filtered(images, self.gain)

    def for_recovery(self, images: Tensor) -> Tensor:
        return self._filtered(images, 1)

    def _filtered(self, images: Tensor, gain: float) -> Tensor:
        lam = gain * self.thresholds(images)
        return denoise(images, lam, profile=self.profile, backend=self.backend).clamp(0, 1)
