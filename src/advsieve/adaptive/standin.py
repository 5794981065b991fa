"""The guard as an attacker uses it: margins with gradients, whatever its parts are like."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from advsieve.adaptive.traits import Traits, surrogate_of
from advsieve.attacks.pgd import gradient_of
from advsieve.attacks.upload import Upload
from advsieve.detectors import Detector
from advsieve.guard.core import Guard
from advsieve.nets.adapter import margin_against
from advsieve.ops.bpda import with_identity_gradient

# "slip" goes past the detector to the classifier. The others are flagged on purpose, and go through
# the purifier by its true gradient or as if it were the identity. "companion" is that network alone.
Route = Literal["slip", "exact", "bpda", "companion"]

_RANDOM_DRAWS = 8
_DIFFERENCE_PAIRS = 8
_DIFFERENCE_STEP = 1 / 255


def unit(directions: Tensor) -> Tensor:
    """Each image's direction scaled to a root mean square of 1, or left at 0."""
    directions = directions.nan_to_num(0, 0, 0)
    directions = directions / directions.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
    return directions / directions.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-12)


def label_margin(logits: Tensor, labels: Tensor, lead: float = 0.0) -> Tensor:
    """Above 0 where the label leads by less than `lead`. It is in units of the logits' own spread."""
    spread = logits.std(1, correction=0).clamp(min=1e-30) if logits.shape[1] > 2 else 1
    return (margin_against(logits, labels) + lead) / spread


class StandIn:
    def __init__(self, guard: Guard, traits: Traits, seed: int, upload: Upload | None = None) -> None:
        self.guard, self.traits, self.seed = guard.reseeded(seed), traits, seed
        self.generator = torch.Generator().manual_seed(seed)
        # From what the attacker sends to what the guard gets.
        self.arrived = replace(upload, survive=True).expected if upload else lambda images: images

    def logits(self, images: Tensor, route: Route) -> Tensor:
        guard, images = self.guard, self.arrived(images)
        if route == "slip":
            return self.traits.classifier.logits(guard.classifier, images)
        if route == "companion":
            assert guard.companion is not None and self.traits.companion is not None
            return self.traits.companion.logits(guard.companion.network, images)
        if guard.repair is not None and route == "exact":
            images = guard.repair(images)
        elif guard.repair is not None:
            with torch.no_grad():
                purified = guard.repair(images.detach())
            images = with_identity_gradient(purified, images)
        return self.traits.recovery.logits(guard.labeller, images)

    @property
    def hardest(self) -> Route:
        """The network that an attack must spend its budget on."""
        return "slip" if self.guard.companion is None else "companion"

    @property
    def lead(self) -> float:
        """By how much the label may lead in that network, and still lose."""
        return 0.0 if self.guard.companion is None else self.guard.companion.lead

    def fooling(self, images: Tensor, labels: Tensor, route: Route) -> Tensor:
        """Above 0 where the guard's label by this route is wrong."""
        fooled = label_margin(self.logits(images, route), labels)
        if self.guard.companion is None:
            return fooled
        logits = self.logits(images, "companion")
        sure = -label_margin(logits, logits.argmax(1), self.lead)
        misled = torch.minimum(label_margin(logits, labels), sure)
        return torch.maximum(torch.minimum(fooled, label_margin(logits, labels, self.lead)), misled)

    def climb_logits(
        self, images: Tensor, route: Route, loss: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The logits and the gradient of their loss, both averaged over any randomness."""
        draws = [
            self._draw(images, route, loss) for _ in range(_RANDOM_DRAWS if self.traits.random_labels else 1)
        ]
        logits, gradients = zip(*draws, strict=True)
        return torch.stack(logits).mean(0), torch.stack(gradients).mean(0)

    def _draw(self, images: Tensor, route: Route, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []

        def measure(point: Tensor) -> Tensor:
            seen.append(self.logits(point, route))
            return loss(seen[-1])

        gradient = gradient_of(measure, images)[1]
        # A second call would have been for a point beside the images.
        return seen[0].detach(), torch.zeros_like(images) if gradient is None else gradient

    def gate_margin(self, scores: Tensor, route: Route) -> Tensor:
        """Above 0 where the gate opens to this route, with room for the detector's randomness."""
        below = self.guard.threshold - scores
        return (
            (below if route == "slip" else -below) - 2 * self.traits.score_noise
        ) / self.traits.score_spread

    def scores(self, images: Tensor) -> Tensor:
        return surrogate_of(self.guard)(self.arrived(images)).float()

    def features(self, images: Tensor) -> Tensor:
        detector = self.guard.detector
        return (
            detector.features(self.arrived(images))
            if isinstance(detector, Detector)
            else self.scores(images)[:, None]
        )

    def climb_gate(self, images: Tensor, clean: Tensor, route: Route) -> tuple[Tensor, Tensor]:
        """`gate_margin`, and its gradient."""
        if self.traits.detector_gradient:
            scores, gradient = gradient_of(self.scores, images)
        else:
            # Without a gradient, the best guess is that the score rises away from the clean image.
            scores, gradient = self.scores(images), unit(self._differences(images)) + unit(images - clean)
        rising = torch.zeros_like(images) if gradient is None else gradient
        return self.gate_margin(scores, route), -rising if route == "slip" else rising

    def _differences(self, images: Tensor) -> Tensor:
        """The score's gradient, estimated from pairs of opposite random changes."""
        estimate = torch.zeros_like(images)
        for _ in range(_DIFFERENCE_PAIRS):
            change = (torch.randint(2, images.shape, generator=self.generator) * 2 - 1).to(
                images
            ) * _DIFFERENCE_STEP
            up, down = (self.scores((images + side * change).clamp(0, 1)) for side in (1, -1))
            estimate += (up - down)[:, None, None, None] * change
        return estimate
