"""The CNN that predicts λ_3D."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class LambdaRegressor(nn.Module):
    """From N×C×H×W images to N×C thresholds, which may be negative until the purifier clips them."""

    def __init__(self, channels: int, widths: Sequence[int], batch_norm: bool, dropout: float) -> None:
        super().__init__()
        self.config = {
            "channels": channels,
            "widths": list(widths),
            "batch_norm": batch_norm,
            "dropout": dropout,
        }
        layers: list[nn.Module] = []
        for inputs, outputs in zip([channels, *widths], widths, strict=False):
            layers.append(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1))
            layers += [nn.BatchNorm2d(outputs)] if batch_norm else []
            layers.append(nn.ReLU(inplace=True))
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(widths[-1], channels))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features((images - 0.5) * 4).mean((2, 3)))
