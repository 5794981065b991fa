"""The default purifier."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.ops.crop import middle
from advsieve.purifiers.adaptive_bm3d.candidates import Candidate, moved
from advsieve.purifiers.regressor import RegressorPurifier
from advsieve.training.recipe import Recipe, RegressorPlan

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData

USUAL_PLAN = RegressorPlan(
    (16, 32, 64), True, 0.2, Recipe(8, 64, 0.1, one_cycle=True, weight_decay=5e-4, flip=True)
)
# An attack's strength shows as well in the middle of a picture as in all of it.
LOOKED_AT = 192


class AdaptiveBm3d(RegressorPurifier):
    """Filters each image with the candidate that a CNN gives the best chance of a right label.

    The candidates are the λ of the `grid`, and BM3D after each level of added `noise`. It learns from up to
    `pairs` images: each source image as it is, under PGD at every one of `eps_scales` times ε, and as a JPEG
    of the strongest. What is None follows the images' size.

    A fit sets the `candidates`, and then the `regressor` or, if that did no better, one `constant` of them.
    If the classifier labels photos better once they are also `moved`, it sets a `moved_constant` too, and
    the second half of the regressor's outputs is for such pictures.
    """

    def __init__(
        self,
        pairs: int | None = None,
        eps_scales: Sequence[float] = (0.125, 0.25, 0.5, 1.0),
        grid: Sequence[float] | None = None,
        noise: Sequence[float] | None = None,
        plan: RegressorPlan | None = USUAL_PLAN,
        profile: str = "standard",
        backend: str = "auto",
        regressor: Mapping[str, Any] | None = None,
        candidates: Sequence[Sequence[float]] = (),
        constant: int = 0,
        moved_constant: int | None = None,
    ) -> None:
        super().__init__(pairs, eps_scales, grid, plan, profile, backend, regressor)
        if noise is not None and not all(0 < each <= 1 for each in noise):
            raise InputError(
                f"purifier.noise must list levels on the [0, 1] scale, such as [0.1,0.2], not {noise}."
            )
        self.noise, self.candidates = noise, [Candidate(*each) for each in candidates]
        self.constant, self.moved_constant = constant, moved_constant
        if not all(0 <= value < math.inf for each in candidates for value in each) or (
            candidates and not {constant, moved_constant or 0} <= set(range(len(candidates)))
        ):
            raise InputError("The purifier's candidates must be finite, and its constant one of them.")

    def learnt(self) -> dict[str, Any]:
        constants = {"constant": self.constant, "moved_constant": self.moved_constant}
        return {"candidates": [*map(list, self.candidates)], **constants}

    def fit_to(self, data: FitData) -> None:
        from advsieve.purifiers.adaptive_bm3d.fitting import fit_purifier  # Lightning is slow to import

        fit_purifier(self, data)

    def choices(self, images: Tensor, to_move: bool = False) -> Tensor:
        """Each image's place among the candidates."""
        self.check_fitted(bool(self.candidates))
        if self.regressor is None:
            constant = self.moved_constant if to_move else self.constant
            return torch.full((len(images),), constant or 0, device=images.device)
        chances = self.predicted(middle(images, LOOKED_AT).detach())
        return chances.split(len(self.candidates), 1)[to_move].argmax(1)

    def forward(self, images: Tensor, to_move: bool = False) -> Tensor:
        choices = self.choices(images := as_images(images), to_move)
        purified = torch.empty_like(images)
        for at in choices.unique().tolist():
            purified[choices == at] = self.candidates[at](images[choices == at], self.profile, self.backend)
        return purified

    def for_classifier_label(self, images: Tensor) -> Tensor:
        return self(images) if self.moved_constant is None else moved(self(images, to_move=True))

    def for_recovery(self, images: Tensor) -> Tensor:
        """The mildest filter: a recovery classifier sees through an attack, and needs all the detail."""
        self.check_fitted(bool(self.candidates))
        mildest = next((each for each in self.candidates if each.lam), self.candidates[0])
        return mildest(as_images(images), self.profile, self.backend)
