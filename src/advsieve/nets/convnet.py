"""The classifier that `train.py` trains."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Typical deviations in photos, of the luminance and two chromas, and of a 2×2 patch's mean and details.
_COLOUR_SPREADS, _DETAIL_SPREADS = (3.1, 0.9, 0.4), (1, 0.15, 0.15, 0.05)
# Fainter components are not raised further: they are mostly noise, and an attacker's best lever.
_FAINTEST = 0.08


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


class _Whitening(nn.Module):
    """Each 2×2 patch's Haar components in opponent colours, at like variances and with both signs."""

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])[:channels, :channels]
        haar = torch.tensor([[1.0, 1], [1, -1]])
        basis = F.normalize(torch.kron(colours.contiguous(), torch.kron(haar, haar)))
        spreads = torch.outer(torch.tensor(_COLOUR_SPREADS[:channels]), torch.tensor(_DETAIL_SPREADS))
        filters = basis / (spreads.view(-1, 1).square() + _FAINTEST**2).sqrt()
        self.register_buffer("filters", torch.cat([filters, -filters]).view(-1, channels, 2, 2))

    def forward(self, images: Tensor) -> Tensor:
        return F.gelu(F.conv2d(images, self.filters))


class ConvNet(nn.Module):
    """A small residual network from [0, 1] images to logits; each width halves the resolution.

    With `contrast`, pixels first go through a sigmoid of that steepness about mid-grey. On pictures that
    are mostly black or white, that leaves an attacker little but the edges of the strokes. `whiten` puts a
    fixed filter first, which speeds learning up and takes one pixel off each side's length.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        widths: Sequence[int],
        contrast: float = 0.0,
        whiten: bool = False,
        activation: Literal["relu", "silu"] = "relu",
    ) -> None:
        super().__init__()
        extras = {"contrast": contrast, "whiten": whiten, "activation": activation != "relu" and activation}
        self.config = {"channels": channels, "classes": classes, "widths": list(widths)}
        self.config |= {key: each for key, each in extras.items() if each}
        self.contrast = contrast
        self.stem = _Whitening(channels) if whiten else nn.Identity()
        inputs = [channels * (8 if whiten else 1), *widths]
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
        features = self.stages(self.stem((images - 0.5) * 4))
        # Small logits keep the first steps stable at a high learning rate.
        return self.head(features.amax((2, 3))) / 8
