"""ShuffleDetect: adversarial labels rarely survive a shuffle."""

import math
import secrets
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.detectors.base import ClassifierDetector
from advsieve.detectors.screening import Screen
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.nets.adapter import logits_of, predict
from advsieve.ops.devices import batch_size_for, device_of, evaluating
from advsieve.ops.randomness import image_generators
from advsieve.ops.shuffle import draw_permutations, permutations_available, shuffle_patches
from advsieve.ops.stopping import votes_to_cast
from advsieve.ops.table_a3 import table_a3

MAX_GRID, MAX_SHUFFLES = 64, 10_000
_SURROGATE_SHUFFLES = 3


def votes_needed(shuffles: int, ratio: float) -> int:
    # As a decimal fraction, since 100 × 0.57 falls short of 57 in binary.
    return max(1, math.floor(shuffles * Fraction(str(ratio))))


def _changed(screen: Screen, batch: Tensor, permutations: Tensor, wanted: Tensor) -> Tensor:
    """N×shuffles: whether each of the `wanted` shuffles changes its image's label."""
    image, turn = wanted.nonzero().T
    found = screen.changed(
        lambda at: shuffle_patches(batch[image[at]], permutations[image[at], turn[at]]), image
    )
    return torch.zeros_like(wanted).masked_scatter(wanted, found)


class ShuffleDetect(ClassifierDetector):
    """The score is the share of `shuffles` patch permutations that change the classifier's label.

    The paper flags an image when at least ⌊shuffles · ratio⌋ do. Each image has its own permutations,
    unless `fixed`. They derive from `seed`, by default a secret that is never saved; `fixed="paper"` takes
    the paper's own. `turn` also turns and mirrors each patch.

    With an `error_rate`, voting stops once the chance that the rest would change the paper's verdict is at
    most that, and the score is the share of the votes cast.

    With `screened`, clear votes are taken in bfloat16 where that is faster, and only close ones in float32.
    """

    highest_score = 1.0
    passes = _SURROGATE_SHUFFLES

    def __init__(
        self,
        classifier: nn.Module,
        shuffles: int = 100,
        grid: int = 4,
        ratio: float = 0.51,
        fixed: bool | Literal["paper"] = False,
        seed: int | None = None,
        turn: bool = False,
        error_rate: float = 0.0,
        screened: bool = True,
    ) -> None:
        super().__init__(classifier)
        if not 2 <= grid <= MAX_GRID:
            raise InputError(f"grid must be from 2 to {MAX_GRID}, not {grid}. The paper uses 4.")
        if not 1 <= shuffles <= (most := min(permutations_available(grid, turn), MAX_SHUFFLES)):
            raise InputError(f"On a {grid}×{grid} grid, shuffles must be from 1 to {most}, not {shuffles}.")
        if not 0 < ratio <= 1:
            raise InputError(f"ratio must be above 0 and at most 1, not {ratio}. The paper uses 0.51.")
        if fixed not in (True, False, "paper"):
            raise InputError(f"fixed must be true, false or paper, not {fixed!r}.")
        if fixed == "paper" and (grid != 4 or turn or shuffles > len(table_a3())):
            raise InputError("fixed=paper needs grid=4, turn=false and at most 100 shuffles.")
        if not 0 <= error_rate < 0.5:
            raise InputError(f"error_rate must be from 0 to below 0.5, not {error_rate}. For 2% use 0.02.")
        self.shuffles, self.grid, self.ratio, self.fixed = shuffles, grid, ratio, fixed
        self.turn, self.error_rate, self.screened = turn, error_rate, screened
        names = ("shuffles", "grid", "ratio", "fixed", "turn", "error_rate", "screened")
        self.config = {name: getattr(self, name) for name in names}
        self.reseed(secrets.randbits(128) if seed is None else seed)

    def reseed(self, seed: int) -> None:
        self._seed = seed

    def published_threshold(self) -> float:
        return (votes_needed(self.shuffles, self.ratio) - 0.5) / self.shuffles

    def score(self, images: Tensor) -> Tensor:
        needed = votes_needed(self.shuffles, self.ratio) if self.error_rate else None
        votes, cast = self._count_votes(images, needed)
        return (votes.double() / cast).float()

    def exceeds(self, images: Tensor, threshold: float) -> Tensor:
        """The verdict alone: voting stops once the remaining shuffles cannot change it."""
        if self.error_rate:
            return super().exceeds(images, threshold)
        shares = (torch.arange(self.shuffles + 1).double() / self.shuffles).float()
        needed = int((shares <= threshold).sum())
        return self._count_votes(images, needed)[0] >= needed

    def votes(self, images: Tensor) -> Tensor:
        """N×shuffles: whether each shuffle changes the image's label."""
        tables = []
        for batch, permutations in self._batches(images):
            everything = torch.ones_like(permutations[..., 0], dtype=torch.bool)
            tables.append(
                _changed(Screen(self.classifier, batch, self.screened), batch, permutations, everything)
            )
        return torch.cat(tables).to(images.device)

    def shuffled_labels(self, images: Tensor) -> Tensor:
        """N×(1 + shuffles): each image's label, and then its label after each shuffle."""
        tables = []
        for batch, permutations in self._batches(images):
            views = chain([batch], (shuffle_patches(batch, orders) for orders in permutations.unbind(1)))
            tables.append(torch.stack([predict(self.classifier, each) for each in views], dim=1))
        return torch.cat(tables).to(images.device)

    def surrogate(self, images: Tensor) -> Tensor:
        """The score on a few shuffles, with the gradient of their cross-entropy against the image's label.

        Each step of an attack changes the image and so draws new ones, which averages over the shuffles.
        """
        scores = []
        with evaluating(self.classifier):
            for batch, permutations in self._batches(images):
                labels = predict(self.classifier, batch)
                if self.fixed:
                    picked = image_generators(batch[:1], self._seed, "pick")[0].permutation(self.shuffles)
                    permutations = permutations[:, picked]
                views = (
                    shuffle_patches(batch, order) for order in permutations.unbind(1)[:_SURROGATE_SHUFFLES]
                )
                logits = torch.stack([logits_of(self.classifier, view) for view in views], dim=2)
                loss = F.cross_entropy(
                    logits, labels[:, None].expand(-1, logits.shape[2]), reduction="none"
                ).mean(1)
                scores.append((logits.argmax(1) != labels[:, None]).float().mean(1) + (loss - loss.detach()))
        return torch.cat(scores).to(images.device)

    def _batches(self, images: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Images on the classifier's device, with their N×shuffles×grid² permutations."""
        images = as_images(images)
        device = device_of(self.classifier, images.device)
        for batch in images.split(batch_size_for(images)) if len(images) else ():
            # A fixed set comes from the seed alone, so no pixels go into it.
            generators = image_generators(batch[:, :0] if self.fixed else batch, self._seed, "shuffle")
            if self.fixed == "paper":
                orders = table_a3()[: self.shuffles].expand(len(batch), -1, -1)
            else:
                drawn = (draw_permutations(each, self.grid, self.shuffles, self.turn) for each in generators)
                orders = torch.stack(list(drawn))
            yield batch.to(device), orders.to(device)

    @torch.no_grad()
    def _count_votes(self, images: Tensor, needed: int | None) -> Tensor:
        """2×N: how many shuffles change each label, and how many were tried to know whether `needed` do."""
        counts = [torch.zeros(2, 0, dtype=torch.long)]
        for batch, permutations in self._batches(images):
            screen = Screen(self.classifier, batch, self.screened)
            votes, cast = torch.zeros_like(screen.labels), torch.zeros_like(screen.labels)
            rounds = torch.arange(self.shuffles, device=votes.device)
            while True:
                more = self.shuffles - cast
                if needed is not None:
                    more = votes_to_cast(self.shuffles, needed, self.error_rate)[cast.cpu(), votes.cpu()].to(
                        cast
                    )
                if not more.any():
                    break
                wanted = (rounds >= cast[:, None]) & (rounds < (cast + more)[:, None])
                votes += _changed(screen, batch, permutations, wanted).sum(1)
                cast += more
            counts.append(torch.stack([votes, cast]).cpu())
        return torch.cat(counts, dim=1).to(images.device)
