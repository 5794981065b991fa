"""The classifier that `train.py` trains."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, pool: bool, activation: str) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        # Pooling first leaves a quarter of the values to normalise.
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True) if activation == "relu" else nn.SiLU(),
    )


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: str) -> None:
        super().__init__()
        self.shrink = _convolution(inputs, outputs, True, activation)
        self.refine = _convolution(outputs, outputs, False, activation)

    def forward(self, features: Tensor) -> Tensor:
        features = self.shrink(features)
        return features + self.refine(features)


class ConvNet(nn.Module):
    """A small residual network from [0, 1] images to logits; each width halves the resolution.

    With `contrast`, pixels first go through a sigmoid of that steepness about mid-grey. On pictures that
    are mostly black or white, that leaves an attacker little but the edges of the strokes.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        widths: Sequence[int],
        contrast: float = 0.0,
        activation: Literal["relu", "silu"] = "relu",
    ) -> None:
        super().__init__()
        extras = {"contrast": contrast, "activation": activation != "relu" and activation}
        self.config = {"channels": channels, "classes": classes, "widths": list(widths)}
        self.config |= {key: each for key, each in extras.items() if each}
        self.contrast = contrast
        inputs = [channels, *widths]
        self.stages = nn.Sequential(
            *(_Stage(*sizes, activation) for sizes in zip(inputs, widths, strict=False))
        )
        self.head = nn.Linear(widths[-1], classes)
        self.to(memory_format=torch.channels_last)

    def filters(self) -> list[Tensor]:
        """The weights of its convolutions, each of which is followed by batch normalisation."""
        return [each.weight for each in self.stages.modules() if isinstance(each, nn.Conv2d)]

    def forward(self, images: Tensor) -> Tensor:
        if self.contrast:
            images = ((images - 0.5) * self.contrast).sigmoid()
        features = self.stages((images - 0.5) * 4)
        # Small logits keep the first steps stable at a high learning rate.
        return self.head(features.amax((2, 3))) / 8
