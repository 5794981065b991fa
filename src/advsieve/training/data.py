"""Batches of images that are held in memory."""

from collections.abc import Iterator

import numpy as np
from pytorch_lightning import LightningDataModule

from advsieve.images import Pairs


class ImageDataModule(LightningDataModule):
    """Images, as uint8 or floats in [0, 1], and their targets."""

    def __init__(self, train: Pairs, validation: Pairs, batch_size: int, seed: int = 0) -> None:
        super().__init__()
        self.train, self.validation, self.batch_size, self.seed = train, validation, batch_size, seed

    def train_dataloader(self) -> _Batches:
        return _Batches(self, self.train, shuffled=True)

    def val_dataloader(self) -> _Batches:
        return _Batches(self, self.validation, shuffled=False)

    def on_after_batch_transfer(self, batch: Pairs, dataloader_idx: int) -> Pairs:
        return batch if batch[0].is_floating_point() else (batch[0] / 255, batch[1])


class _Batches:
    """This process's share of each batch, so that more devices take the same steps.

    Shuffled ones are whole, and in an order that the seed and the epoch alone fix.
    """

    def __init__(self, data: ImageDataModule, pairs: Pairs, shuffled: bool) -> None:
        assert data.trainer is not None
        self.trainer, self.seed, self.pairs, self.shuffled = data.trainer, data.seed, pairs, shuffled
        self.count, self.processes = len(pairs[0]), data.trainer.world_size if shuffled else 1
        self.share = max(1, min(data.batch_size, self.count) // self.processes)

    def __len__(self) -> int:
        whole, rest = divmod(self.count, self.share * self.processes)
        return max(1, whole + bool(rest and not self.shuffled))

    def __iter__(self) -> Iterator[Pairs]:
        images, targets = self.pairs
        if not self.shuffled:
            yield from zip(images.split(self.share), targets.split(self.share), strict=True)
            return
        order = np.random.default_rng([self.seed, self.trainer.current_epoch]).permutation(self.count)
        # With fewer images than processes, some are used twice.
        for rows in np.resize(order, (len(self), self.processes, self.share))[:, self.trainer.global_rank]:
            yield images[rows], targets[rows]
