"""Batches of tensors that are held in memory."""

from collections.abc import Iterator

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

Pairs = tuple[Tensor, Tensor]


class _Rows(Dataset):
    """Indexes a whole batch at once."""

    def __init__(self, pairs: Pairs) -> None:
        self.images, self.targets = pairs

    def __len__(self) -> int:
        return len(self.images)

    def __getitems__(self, rows: list[int]) -> Pairs:
        return self.images[rows], self.targets[rows]


class _Batches(Sampler[list[int]]):
    """This process's share of each whole batch, in an order that the seed and the epoch alone fix."""

    def __init__(self, data: "ImageData") -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.steps

    def __iter__(self) -> Iterator[list[int]]:
        data, trainer = self.data, self.data.trainer
        assert trainer is not None
        order = np.random.default_rng([data.seed, data.first_epoch + trainer.current_epoch]).permutation(
            len(data.train[0])
        )
        # With fewer images than processes, some are used twice.
        batches = np.resize(order, (data.steps, trainer.world_size, data.batch_size))
        yield from batches[:, trainer.global_rank].tolist()


class ImageData(LightningDataModule):
    """uint8 images and their targets. Batches reach the module as floats in [0, 1]."""

    def __init__(
        self, train: Pairs, validation: Pairs, batch_size: int, steps: int, seed: int, first_epoch: int
    ) -> None:
        super().__init__()
        self.train, self.validation, self.batch_size = train, validation, batch_size
        self.steps, self.seed, self.first_epoch = steps, seed, first_epoch

    def train_dataloader(self) -> DataLoader:
        # Its own generator, as a loader would otherwise draw from the epoch's stream.
        return DataLoader(
            _Rows(self.train), batch_sampler=_Batches(self), collate_fn=tuple, generator=torch.Generator()
        )

    def val_dataloader(self) -> DataLoader:
        return DataLoader(_Rows(self.validation), self.batch_size, collate_fn=tuple)

    def on_after_batch_transfer(self, batch: Pairs, dataloader_idx: int) -> Pairs:
        return batch[0] / 255, batch[1]
