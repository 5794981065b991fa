"""Batches of tensors that are held in memory."""

from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

Pairs = tuple[Tensor, Tensor]


class _Rows(Dataset):
    """Indexes a whole batch at once."""

    def __init__(self, pairs: Pairs) -> None:
        self.images, self.targets = pairs

    def __len__(self) -> int:
        return len(self.images)

    def __getitems__(self, rows: list[int]) -> Pairs:
        return self.images[rows], self.targets[rows]


class ImageData(LightningDataModule):
    """uint8 images and their targets. Batches reach the module as floats in [0, 1]."""

    def __init__(self, train: Pairs, validation: Pairs, batch_size: int) -> None:
        super().__init__()
        self.train, self.validation, self.batch_size = train, validation, batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(_Rows(self.train), self.batch_size, shuffle=True, drop_last=True, collate_fn=tuple)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(_Rows(self.validation), self.batch_size, collate_fn=tuple)

    def on_after_batch_transfer(self, batch: Pairs, dataloader_idx: int) -> Pairs:
        return batch[0] / 255, batch[1]
