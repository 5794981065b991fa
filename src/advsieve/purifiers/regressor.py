"""The CNN that sets λ_3D, and what the purifiers that have one share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.bm3d.backends import check_backend
from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.profile import profile_named
from advsieve.bm3d.search import candidate_grid
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.metrics import rate
from advsieve.ops.colour import to_grey
from advsieve.ops.devices import device_of, evaluating, in_batches
from advsieve.ops.residuals import residuals
from advsieve.purifiers.base import Purifier
from advsieve.training.recipe import RegressorPlan

_CHART_POINTS = 100


class LambdaRegressor(nn.Module):
    """From N×C×H×W images to `outputs` values, or one for each channel.

    With `residuals` it also sees the log energy of second differences. In the pixels alone, it could not
    tell a faint attack from none.
    """

    def __init__(
        self,
        channels: int,
        widths: Sequence[int],
        batch_norm: bool,
        dropout: float,
        outputs: int | None = None,
        residuals: bool = False,
    ) -> None:
        super().__init__()
        self.config: dict[str, Any] = {
            "channels": channels,
            "widths": list(widths),
            "batch_norm": batch_norm,
            "dropout": dropout,
            "outputs": outputs,
            "residuals": residuals,
        }
        layers: list[nn.Module] = []
        for inputs, width in zip([channels * (3 if residuals else 1), *widths], widths, strict=False):
            layers.append(nn.Conv2d(inputs, width, 3, stride=2, padding=1))
            layers += [nn.BatchNorm2d(width)] if batch_norm else []
            layers.append(nn.ReLU(inplace=True))
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(widths[-1], outputs or channels))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        planes = [(images - 0.5) * 4]
        if self.config["residuals"]:
            found = residuals(images)
            planes += [(each.square() + 0.05).log() / 2 for each in (found.either, found.both)]
        return self.head(self.features(torch.cat(planes, dim=1)).mean((2, 3)))


class RegressorPurifier(Purifier):
    """`regressor` holds the arguments of a `LambdaRegressor` that is to be loaded."""

    def __init__(
        self,
        pairs: int | None,
        eps_scales: Sequence[float],
        grid: Sequence[float] | None,
        plan: RegressorPlan | None,
        profile: str,
        backend: str,
        regressor: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        if not eps_scales or min(eps_scales) < 0:
            raise InputError("The purifier needs eps_scales of 0 or more, such as [0.5,1].")
        if pairs is not None and pairs < 2 * len(eps_scales):
            raise InputError(f"purifier.pairs must be at least {2 * len(eps_scales)}: two images at each ε.")
        candidate_grid(grid, 1)
        profile_named(profile)
        check_backend(backend)
        self.pairs, self.eps_scales, self.grid, self.plan = pairs, eps_scales, grid, plan
        self.profile, self.backend = profile, backend
        self.regressor = LambdaRegressor(**regressor) if regressor else None

    @property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        # Our own back ends agree with each other, so each host chooses its own.
        backend = "package" if self.backend == "package" else "auto"
        return {
            "regressor": self.regressor and self.regressor.config,
            "profile": self.profile,
            "backend": backend,
        } | self.learnt()

    @abstractmethod
    def learnt(self) -> dict[str, Any]:
        """The other arguments that a fit sets."""

    def warm_up(self, images: Tensor) -> None:
        if self.backend != "package":
            denoise(
                images.to(device_of(self, images.device)), 0.1, profile=self.profile, backend=self.backend
            )

    def check_fitted(self, fitted: bool) -> None:
        if not fitted:
            raise InputError("This purifier has not been fitted. Give it to Guard.fit as purifier=.")

    def predicted(self, images: Tensor) -> Tensor:
        """The CNN's outputs, for images that may have other channels than its own."""
        self.check_fitted(self.regressor is not None)
        regressor: Any = self.regressor
        images, device = as_images(images), device_of(self, images.device)
        if images.shape[1] != regressor.config["channels"]:
            images = (
                torch.stack([*map(to_grey, images)]) if images.shape[1] == 3 else images.expand(-1, 3, -1, -1)
            )
        with evaluating(self):
            return in_batches(lambda batch: regressor(batch.to(device)), images).to(images.device)


def choice_row(name: str, lam: Tensor, searched: Tensor, correct: Tensor) -> dict[str, Any]:
    """How a constant (C,) or an N×C λ did on held-out images, beside the `searched` N×C."""
    return {
        "choice": name,
        "lambda": lam.tolist() if lam.ndim == 1 else None,
        "rmse": float((lam - searched).square().mean().sqrt()),
        "accuracy": rate(correct)._asdict(),
    }


def chart_points(searched: Tensor, predicted: Tensor) -> list[list[float]]:
    points = torch.stack([searched.flatten(), predicted.flatten()], dim=1)
    return points[:: -(-len(points) // _CHART_POINTS)].double().round(decimals=3).tolist()
