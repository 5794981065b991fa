"""Labelled images, before and after they are decoded."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advsieve.data.pictures import preprocessed
from advsieve.images import mark_of
from advsieve.pictures.preprocessing import Preprocessing

UNLABELLED = -1
_CHUNK = 1024


class ImageSet(NamedTuple):
    names: list[str]  # of the source images
    images: Tensor  # N×C×H×W uint8
    labels: Tensor

    def rows(self, chosen: Sequence[int]) -> ImageSet:
        return ImageSet(
            [self.names[at] for at in chosen], self.images[list(chosen)], self.labels[list(chosen)]
        )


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
    ) -> Source:
        return cls([f"{prefix}/{index}" for index in range(len(labels))], torch.tensor(labels).long(), read)

    @classmethod
    def from_arrays(cls, prefix: str, images: np.ndarray, labels: np.ndarray) -> Source:
        if len(images) != len(labels):
            raise ValueError(f"{len(images)} images have {len(labels)} labels")
        return cls.numbered(prefix, labels, lambda positions: torch.from_numpy(images[positions]))

    @classmethod
    def joined(cls, parts: Sequence[Source]) -> Source:
        places = [(part, at) for part in parts for at in range(len(part))]

        def read(rows: list[int]) -> Tensor:
            runs = groupby(map(places.__getitem__, rows), lambda place: id(place[0]))
            return torch.cat([run[0][0].read([at for _, at in run]) for run in ([*each] for _, each in runs)])

        names, labels = [name for part in parts for name in part.names], [part.labels for part in parts]
        return cls(names, torch.cat(labels), read, parts[0].class_names)

    def __len__(self) -> int:
        return len(self.names)

    def select(self, chosen: Sequence[int]) -> Source:
        return Source(
            [self.names[index] for index in chosen],
            self.labels[list(chosen)],
            lambda positions: self.read([chosen[index] for index in positions]),
            self.class_names,
        )

    def unlabelled(self) -> Source:
        return replace(self, labels=torch.full_like(self.labels, UNLABELLED))

    def through(self, preprocessing: Preprocessing) -> Source:
        def read(rows: list[int]) -> Tensor:
            return preprocessed(
                ((at, "", image) for at, image in enumerate(self.read(rows))), len(rows), preprocessing
            )

        return replace(self, read=read)

    def unseen(self, marks: Collection[str], limit: int | None) -> Source:
        """The first `limit` images that have none of these marks. Only those up to there are decoded."""
        images = (image for chunk in self.chunks(min(limit or _CHUNK, _CHUNK)) for image in chunk.images)
        return self.select(
            list(islice((at for at, each in enumerate(images) if mark_of(each) not in marks), limit))
        )

    def chunks(self, size: int, limit: int | None = None) -> Iterator[ImageSet]:
        rows = range(len(self))[:limit]
        return (self.select(rows[start : start + size]).load() for start in range(0, len(rows), size))

    def load(self, limit: int | None = None) -> ImageSet:
        positions = list(range(len(self)))[:limit]
        return ImageSet(self.names[:limit], self.read(positions), self.labels[:limit])
