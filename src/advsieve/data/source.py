"""Labelled images, before and after they are decoded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

UNLABELLED = -1


class ImageSet(NamedTuple):
    names: list[str]  # of the source images
    images: Tensor  # N×C×H×W uint8
    labels: Tensor


@dataclass(frozen=True)
class Source:
    """Images that are decoded only once chosen: `read` turns positions into N×C×H×W uint8."""

    names: list[str]
    labels: Tensor
    read: Callable[[list[int]], Tensor]
    class_names: list[str] = field(default_factory=list)

    @classmethod
    def numbered(
        cls, prefix: str, labels: Sequence[int] | np.ndarray, read: Callable[[list[int]], Tensor]
    ) -> "Source":
        return cls([f"{prefix}/{index}" for index in range(len(labels))], torch.tensor(labels).long(), read)

    @classmethod
    def from_arrays(cls, prefix: str, images: np.ndarray, labels: np.ndarray) -> "Source":
        if len(images) != len(labels):
            raise ValueError(f"{len(images)} images have {len(labels)} labels")
        return cls.numbered(prefix, labels, lambda positions: torch.from_numpy(images[positions]))

    def __len__(self) -> int:
        return len(self.names)

    def select(self, chosen: Sequence[int]) -> "Source":
        return Source(
            [self.names[index] for index in chosen],
            self.labels[list(chosen)],
            lambda positions: self.read([chosen[index] for index in positions]),
            self.class_names,
        )

    def chunks(self, size: int, limit: int | None = None) -> Iterator[ImageSet]:
        rows = range(len(self))[:limit]
        return (self.select(rows[start : start + size]).load() for start in range(0, len(rows), size))

    def load(self, limit: int | None = None) -> ImageSet:
        positions = list(range(len(self)))[:limit]
        return ImageSet(self.names[:limit], self.read(positions), self.labels[:limit])
