"""The binarization test (after Zimmermann et al. 2022): plant an adversarial example, which must be found."""

from itertools import product

import torch
from torch import Tensor, nn

from advsieve.adaptive.blackbox import random_corners
from advsieve.adaptive.bpda import around_last_layer
from advsieve.adaptive.ledger import UNDETECTED
from advsieve.adaptive.plan import Effort, find_worst
from advsieve.adaptive.traits import probe
from advsieve.attacks.budget import Budget
from advsieve.guard.core import Guard
from advsieve.nets.adapter import logits_of
from advsieve.ops.devices import in_batches, in_eval_mode
from advsieve.ops.residuals import contrast

_INNER_POINTS = 32
# The boundary lies this far from the inner points towards the planted one, so chance rarely crosses it.
_BOUNDARY = 0.9


class _Binarized(nn.Module):
    """The classifier with its last linear layer replaced by a two-class readout."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier, self.direction, self.offset = classifier, torch.zeros(0), 0.0

    def features(self, images: Tensor) -> Tensor:
        return around_last_layer(self.classifier, lambda: logits_of(self.classifier, images))[0]

    def forward(self, images: Tensor) -> Tensor:
        margin = self.features(images) @ self.direction - self.offset
        return torch.stack([-margin, margin], dim=1)


@torch.no_grad()
def binarization_test(guard: Guard, images: Tensor, budget: Budget, effort: Effort, seed: int) -> Tensor:
    """Whether the attacks found the planted example, for each image on which one could be planted."""
    generator, found = torch.Generator().manual_seed(seed), []
    for image in images.split(1):
        if planted := _plant(guard.reseeded(seed), image, budget, generator):
            label = torch.zeros(1, dtype=torch.long, device=image.device)
            harm = find_worst(
                planted, probe(planted, images, label.expand(len(images))), image, label, budget, effort, seed
            ).harm
            found.append(bool(harm > UNDETECTED / 2))
    return torch.tensor(found, dtype=torch.bool)


def _plant(guard: Guard, image: Tensor, budget: Budget, generator: torch.Generator) -> Guard | None:
    """A guard that gives class 0 to the image and to noise about it, but 1 to one unflagged point."""
    noise = random_corners(budget, image.expand(_INNER_POINTS, -1, -1, -1), generator) - image
    # Noise that the detector catches may still pass where the image has contrast of its own.
    for scale, where in product((1, 1 / 2, 1 / 4, 1 / 8), (torch.ones_like(image), contrast(image))):
        points = budget.round_within(image, image + scale * where * noise) / 255
        if not guard(points[-1:]).flagged:
            break
    else:
        return None
    network = in_eval_mode(_Binarized(guard.classifier))
    features = in_batches(network.features, torch.cat([image, points])).double()
    centred = features - features[:-1].mean(0)
    gram = centred @ centred.T
    ridge = torch.eye(len(gram), device=gram.device) * (1e-3 * gram.diag().mean() + 1e-30)
    direction = centred.T @ torch.linalg.inv(gram + ridge)[:, -1]
    readings = features @ direction
    if readings[-1] <= readings[:-1].max():
        return None
    network.direction, network.offset = (
        direction.float(),
        float(readings[:-1].max().lerp(readings[-1], _BOUNDARY)),
    )
    return Guard(network, guard.detector, guard.threshold)
