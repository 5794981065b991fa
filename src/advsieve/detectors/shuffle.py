"""ShuffleDetect: adversarial labels rarely survive a shuffle."""

import math
import secrets
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.classify import batch_size_for, device_of, evaluating, logits_of, predict
from advsieve.detectors.base import Detector
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.ops.shuffle import draw_permutations, permutations_available, shuffle_patches
from advsieve.randomness import image_generators

MAX_GRID, MAX_SHUFFLES = 64, 10_000
_SURROGATE_SHUFFLES = 3


class ShuffleDetect(Detector):
    """The score is the share of `shuffles` patch permutations that change the classifier's label.

    The paper flags an image when at least ⌊shuffles · ratio⌋ do. Each image has its own permutations,
    unless `fixed`. They derive from `seed`, by default a secret that is never saved.
    """

    def __init__(
        self,
        classifier: nn.Module,
        shuffles: int = 100,
        grid: int = 4,
        ratio: float = 0.51,
        fixed: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not 2 <= grid <= MAX_GRID:
            raise InputError(f"grid must be from 2 to {MAX_GRID}, not {grid}. The paper uses 4.")
        if not 1 <= shuffles <= (most := min(permutations_available(grid), MAX_SHUFFLES)):
            raise InputError(f"On a {grid}×{grid} grid, shuffles must be from 1 to {most}, not {shuffles}.")
        if not 0 < ratio <= 1:
            raise InputError(f"ratio must be above 0 and at most 1, not {ratio}. The paper uses 0.51.")
        self.classifier = classifier
        self.shuffles, self.grid, self.ratio, self.fixed = shuffles, grid, ratio, fixed
        self.config = {"shuffles": shuffles, "grid": grid, "ratio": ratio, "fixed": fixed}
        self.reseed(secrets.randbits(128) if seed is None else seed)

    @classmethod
    def for_classifier(cls, classifier: nn.Module, **config: Any) -> Self:
        return cls(classifier, **config)

    def reseed(self, seed: int) -> None:
        self._seed = seed

    def published_threshold(self) -> float:
        # As a decimal fraction, since 100 × 0.57 falls short of 57 in binary.
        votes = max(1, math.floor(self.shuffles * Fraction(str(self.ratio))))
        return (votes - 0.5) / self.shuffles

    def score(self, images: Tensor) -> Tensor:
        return self._share(self._count_votes(images, None))

    def exceeds(self, images: Tensor, threshold: float) -> Tensor:
        """The verdict alone: voting stops once the remaining shuffles cannot change it."""
        needed = int((self._share(torch.arange(self.shuffles + 1)) <= threshold).sum())
        return self._count_votes(images, needed) >= needed

    def surrogate(self, images: Tensor) -> Tensor:
        """The score on a few shuffles, with the gradient of their cross-entropy against the image's label.

        Each step of an attack changes the image and so draws new ones, which averages over the shuffles.
        """
        scores = []
        with evaluating(self.classifier):
            for batch, labels, permutations in self._batches(images):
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

    def _share(self, votes: Tensor) -> Tensor:
        return (votes.double() / self.shuffles).float()

    def _batches(self, images: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Images on the classifier's device, with their labels and N×shuffles×grid² permutations."""
        images = as_images(images)
        device = device_of(self.classifier, images.device)
        for batch in images.split(batch_size_for(images)) if len(images) else ():
            # A fixed set comes from the seed alone, so no pixels go into it.
            generators = image_generators(batch[:, :0] if self.fixed else batch, self._seed, "shuffle")
            orders = torch.stack([draw_permutations(each, self.grid, self.shuffles) for each in generators])
            batch = batch.to(device)
            yield batch, predict(self.classifier, batch), orders.to(device)

    @torch.no_grad()
    def _count_votes(self, images: Tensor, needed: int | None) -> Tensor:
        """How many shuffles change each label, counted only until it is known whether `needed` do."""
        counts = [torch.zeros(0, dtype=torch.long)]
        for batch, labels, permutations in self._batches(images):
            votes, cast = torch.zeros_like(labels), torch.zeros_like(labels)
            rounds = torch.arange(self.shuffles, device=votes.device)
            while True:
                # The fewest further shuffles that could settle each image.
                more = self.shuffles - cast
                if needed is not None:
                    more = torch.minimum(needed - votes, votes + more - needed + 1).clamp(min=0)
                pending = torch.nonzero((rounds >= cast[:, None]) & (rounds < (cast + more)[:, None]))
                if not len(pending):
                    break
                for image, turn in (pairs.T for pairs in pending.split(batch_size_for(batch))):
                    views = shuffle_patches(batch[image], permutations[image, turn])
                    votes.index_add_(0, image, (predict(self.classifier, views) != labels[image]).long())
                cast += more
            counts.append(votes.cpu())
        return torch.cat(counts).to(images.device)
