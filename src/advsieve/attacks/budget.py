"""How far an attack may move an image."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from advsieve.attacks.upload import Upload
from advsieve.errors import InputError, check_eps

TOLERANCE = 1e-6
_BISECTIONS = 12
_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}

Norm = Literal["linf", "l2", "l1"]


@dataclass(frozen=True)
class Budget:
    """A ball of radius `eps` about an image, on the [0, 1] scale. Images in it are 8-bit if `rounded`.

    With an `upload`, the ball is about the whole picture, before it is saved.
    """

    norm: Norm
    eps: float
    rounded: bool = True
    upload: Upload | None = None

    def __post_init__(self) -> None:
        if self.norm == "linf":
            check_eps(self.eps)
        elif self.norm not in _ORDERS:
            raise InputError(f"There is no norm {self.norm!r}. Choose from: {', '.join(_ORDERS)}.")
        elif not 0 <= self.eps < math.inf:
            raise InputError(
                f"An {self.norm.upper()} budget must be finite and not negative, not {self.eps:g}."
            )

    @property
    def radius(self) -> float:
        """How much of `eps` an 8-bit image can use: for L∞, whole grey levels."""
        whole = self.norm == "linf" and self.rounded
        return math.floor((self.eps + TOLERANCE) * 255) / 255 if whole else self.eps

    @property
    def moves_pixels(self) -> bool:
        return self.eps + TOLERANCE >= 1 / 255 if self.rounded else self.eps > 0

    def __str__(self) -> str:
        return self.limit() + (f", {self.upload}" if self.upload else "" if self.rounded else ", unrounded")

    def limit(self) -> str:
        return f"L∞ {self.radius * 255:.3g}/255" if self.norm == "linf" else f"L{self.norm[1]} {self.eps:.3g}"

    def overstepped(self, clean: Tensor, attacked: Tensor) -> Tensor:
        return self.length(attacked.double() - clean).flatten() > self.eps * (1 + 1e-4) + TOLERANCE

    def start(self, images: Tensor) -> Tensor:
        """The floats that the attacker changes, for these float inputs of the classifier."""
        return self.upload.pictures(images) / 255 if self.upload else images

    def delivered(self, attacked: Tensor) -> Tensor:
        """What the classifier gets of them: uint8 from a file, and otherwise the same."""
        return self.upload.delivered(attacked) if self.upload else attacked

    def length(self, change: Tensor) -> Tensor:
        """The N×1×1×1 norms of N×C×H×W changes."""
        return torch.linalg.vector_norm(change, _ORDERS[self.norm], (1, 2, 3), keepdim=True)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of norm 1 that goes farthest along the gradient.

        For L1 that would be a single pixel, which soon saturates, so it is the gradient scaled to norm 1.
        """
        if self.norm == "linf":
            return gradient.sign()
        return gradient / self.length(gradient).clamp(min=torch.finfo(gradient.dtype).tiny)

    def project(self, change: Tensor) -> Tensor:
        if self.norm == "linf":
            return change.clamp(-self.radius, self.radius)
        return change * (self.radius / self.length(change).clamp(min=1e-12)).clamp(max=1)

    def moved(self, clean: Tensor, current: Tensor, step: Tensor) -> Tensor:
        """`current + step`, brought back within the budget and [0, 1]."""
        return (clean + self.project(current - clean + step)).clamp(0, 1)

    def draw(self, generator: np.random.Generator, shape: torch.Size) -> Tensor:
        """One change, uniform in the ball."""
        if self.norm == "linf":
            return torch.from_numpy(generator.random(shape, np.float32) * 2 - 1) * self.radius
        drawn = (
            generator.laplace(size=shape)
            if self.norm == "l1"
            else generator.standard_normal(shape, np.float32)
        )
        direction = self.steepest(torch.from_numpy(drawn).float()[None])[0]
        return direction * (self.radius * generator.random() ** (1 / shape.numel()))

    def as_stored(self, images: Tensor) -> Tensor:
        """Floats as they will be judged, whatever their distance."""
        return (images * 255).round_().clamp_(0, 255) / 255 if self.rounded else images.clamp(0, 1)

    def stored_within(self, clean: Tensor, attacked: Tensor) -> Tensor:
        """`as_stored`, and within the budget."""
        if self.rounded:
            return self.round_within(clean, attacked) / 255
        return self.moved(clean, attacked, torch.zeros_like(clean))

    def round_within(self, clean: Tensor, attacked: Tensor) -> Tensor:
        """`attacked` as the nearest uint8 image, with its change from `clean` shrunk until it fits."""
        levels, most = clean.double() * 255, (self.eps + TOLERANCE) * 255
        if self.norm == "linf":
            rounded = (attacked.double() * 255).round().clamp((levels - most).ceil(), (levels + most).floor())
            return rounded.clamp(0, 255).to(torch.uint8)
        change = self.project(attacked.double().clamp(0, 1) - clean) * 255

        def fits(scale: Tensor) -> Tensor:
            return self.length((levels + change * scale).round() - levels) <= most

        high = torch.ones_like(change[:, :1, :1, :1])
        low = fits(high).double()
        for _ in range(0 if low.all() else _BISECTIONS):
            middle = (low + high) / 2
            inside = fits(middle)
            low, high = torch.where(inside, middle, low), torch.where(inside, high, middle)
        return (levels + change * low).round().to(torch.uint8)
