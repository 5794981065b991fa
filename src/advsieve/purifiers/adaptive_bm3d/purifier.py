"""BM3D with the threshold that a CNN predicts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advsieve.bm3d.backends import check_backend
from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.profile import profile_named
from advsieve.bm3d.search import candidate_grid
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.ops.colour import to_grey
from advsieve.ops.devices import device_of, evaluating, in_batches
from advsieve.purifiers.adaptive_bm3d.regressor import LambdaRegressor
from advsieve.purifiers.base import Purifier
from advsieve.training.recipe import RegressorPlan

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData


class AdaptiveBm3d(Purifier):
    """It learns from up to `pairs` PGD images: each source image at every one of `eps_scales` times ε.

    With no `grid`, λ has 4 levels in proportion to ε. The prediction is multiplied by the most accurate of
    `gains`, and clipped to [0, `max_lambda`]. With no `plan`, the CNN and the pairs follow the images' size.
    `regressor`, `max_lambda` and `file_gain` are what a fit sets.
    """

    def __init__(
        self,
        pairs: int = 4000,
        eps_scales: Sequence[float] = (0.5, 1.0),
        attack_steps: int = 10,
        grid: Sequence[float] | None = None,
        gains: Sequence[float] | None = None,
        plan: RegressorPlan | None = None,
        profile: str = "standard",
        backend: str = "auto",
        regressor: Mapping[str, Any] | None = None,
        max_lambda: float = 1.0,
        file_gain: float = 1.0,
    ) -> None:
        super().__init__()
        if not eps_scales or min(eps_scales) < 0 or attack_steps < 1:
            raise InputError(
                "The purifier needs eps_scales of 0 or more, such as [0.5,1], and attack_steps ≥ 1."
            )
        if pairs < 2 * len(eps_scales):
            raise InputError(f"purifier.pairs must be at least {2 * len(eps_scales)}: two images at each ε.")
        if gains is not None and not (gains and min(gains) > 0):
            raise InputError("purifier.gains must be positive, such as [1,2], or null.")
        candidate_grid(grid, 1)
        profile_named(profile)
        check_backend(backend)
        self.pairs, self.eps_scales, self.attack_steps = pairs, eps_scales, attack_steps
        self.grid, self.gains, self.plan, self.profile, self.backend = grid, gains, plan, profile, backend
        self.regressor = LambdaRegressor(**regressor) if regressor else None
        self.max_lambda, self.file_gain = max_lambda, file_gain

    @property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        # Our own back ends agree with each other, so each host chooses its own.
        backend = "package" if self.backend == "package" else "auto"
        fitted = {"regressor": self.regressor and self.regressor.config, "max_lambda": self.max_lambda}
        return fitted | {"file_gain": self.file_gain, "profile": self.profile, "backend": backend}

    def fit_to(self, data: "FitData") -> None:
        from advsieve.purifiers.adaptive_bm3d.fitting import fit_purifier  # Lightning is slow to import

        fit_purifier(self, data)

    def thresholds(self, images: Tensor) -> Tensor:
        """The N×C predicted λ."""
        if (regressor := self.regressor) is None:
            raise InputError("This purifier has not been fitted. Give it to Guard.fit as purifier=.")
        device = device_of(self, images.device)
        with evaluating(self):
            predicted = in_batches(lambda batch: regressor(batch.to(device)), as_images(images))
        return predicted.clamp(0, self.max_lambda).to(images.device)

    def forward(self, images: Tensor) -> Tensor:
        return self._filtered(images, self.thresholds(images))

    def of_files(self, images: Tensor) -> Tensor:
        # A grey guard's one λ serves every channel of a colour picture, and the other way round.
        grey = self.regressor is not None and self.regressor.config["channels"] == 1
        seen = torch.stack([*map(to_grey, images)]) if grey else images.expand(-1, 3, -1, -1)
        return self._filtered(images, self.file_gain * self.thresholds(seen)[:, : images.shape[1]])

    def _filtered(self, images: Tensor, lam: Tensor) -> Tensor:
        return denoise(images, lam, profile=self.profile, backend=self.backend).clamp(0, 1)
