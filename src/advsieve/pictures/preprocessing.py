"""How a picture becomes a classifier's input. It is data, so that a guard can store it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from advsieve.errors import InputError
from advsieve.images import to_uint8
from advsieve.ops.colour import to_grey
from advsieve.pictures.decode import (
    MAX_PIXELS,
    Picture,
    colours_of,
    decoding,
    floats_of,
    in_eight_bits,
    main_frame,
    name_of,
)

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
_TWELVE_BITS = 4095
_STRIP_PIXELS = 2**20

Resize = int | Literal["stretch"] | tuple[int, int] | None


@dataclass(frozen=True)
class Preprocessing:
    """Resize a picture, and cut the C×H×W `shape` out of its centre.

    `resize` is the short side's length, a height and width, or "stretch" for those of `shape`. With None, a
    picture of any other size is refused. Libraries round differently, so `arithmetic` says whose to follow:
    Pillow's, torchvision's on 8-bit tensors, or torch's on floats. Where the margin is odd, torchvision's
    crop starts at an even pixel, and with `floor_crop` it starts at the earlier one.
    """

    shape: tuple[int, int, int]
    resize: Resize = None
    interpolation: str = "bilinear"
    arithmetic: Literal["pillow", "uint8", "float"] = "pillow"
    floor_crop: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if isinstance(self.resize, list):
            object.__setattr__(self, "resize", tuple(self.resize))
        if len(self.shape) != 3 or self.shape[0] not in (1, 3) or not _are_sides(self.shape):
            raise InputError(f"A classifier's input must be C×H×W with 1 or 3 channels, not {self.shape}.")
        if self.interpolation not in INTERPOLATIONS or self.arithmetic not in ("pillow", "uint8", "float"):
            raise InputError(
                f"Cannot resize by {self.interpolation} ({self.arithmetic}). "
                f"Choose the interpolation from: {', '.join(INTERPOLATIONS)}."
            )
        if self.resize not in (None, "stretch"):
            sides = self.resize if isinstance(self.resize, tuple) else (self.resize, self.resize)
            if len(sides) != 2 or not _are_sides(sides) or np.less(sides, self.shape[1:]).any():
                raise InputError(
                    f"Cannot resize to {self.resize} and then crop to {_text(self.shape[1:])}. "
                    "Give resize a short side of at least the size, or stretch."
                )

    @classmethod
    def squashing(cls, shape: tuple[int, int, int]) -> Self:
        """The whole picture, as the ShuffleDetect paper and guards of formats 1 and 2 take it."""
        return cls(shape, "stretch", arithmetic="float")

    def __str__(self) -> str:
        size = _text(self.shape[1:])
        if self.resize is None:
            return f"taken at {size} only"
        if self.resize in ("stretch", self.shape[1:]):
            return f"stretched to {size} ({self.interpolation})"
        first = f"a short side of {self.resize}" if isinstance(self.resize, int) else _text(self.resize)
        return f"resized to {first} ({self.interpolation}), then cropped to the central {size}"

    def __call__(self, picture: Picture, name: str | None = None) -> Tensor:
        """The main frame without alpha, as C×H×W uint8."""
        name = name or name_of(picture)
        return self.of_frame(main_frame(picture, name), name)

    def of_frame(self, frame: Image.Image, name: str) -> Tensor:
        size = self.resized_size(frame.height, frame.width, name)
        with decoding(name):
            if frame.mode.startswith("I") and 0 < (peak := np.asarray(frame).max()) <= _TWELVE_BITS:
                raise ValueError(f"its 16-bit values stop at {peak}, so they may be on a smaller scale")
            return self._cropped(self._resized(colours_of(frame), size)).contiguous()

    def differentiable(self, images: Tensor) -> Tensor:
        """The same for N×C×H×W floats, with gradients, and without the rounding to whole grey levels."""
        size = self.resized_size(images.shape[2], images.shape[3], "of this batch")
        mode = {"nearest": "nearest-exact", "lanczos": "bicubic", "bicubic": "bicubic"}.get(
            self.interpolation, "bilinear"
        )
        if len(images[0]) > self.shape[0]:
            images = torch.stack([*map(to_grey, images)])
        # Pillow resizes the rows and then the columns, and clips after each.
        for step in ((images.shape[2], size[1]), size):
            images = F.interpolate(images, step, mode=mode, antialias=mode != "nearest-exact").clamp(0, 1)
        return self._cropped(images).expand(-1, *self.shape)

    def resized_size(self, height: int, width: int, name: str) -> tuple[int, int]:
        if self.resize is None and (height, width) != self.shape[1:]:
            raise InputError(
                f"The picture {name} is {height}×{width}, the classifier takes {_text(self.shape[1:])}, and "
                "nothing says how a picture gets there. Train the guard with dataset.resize (resize= in "
                "Guard.fit): the short side before a centre crop, or stretch."
            )
        if not isinstance(self.resize, int):
            return self.resize if isinstance(self.resize, tuple) else self.shape[1:]
        long = int(self.resize * max(height, width) / min(height, width))
        if long * self.resize > MAX_PIXELS:
            raise InputError(
                f"The picture {name} is so narrow that it would have more than {MAX_PIXELS:,} pixels "
                "once resized. Replace or remove it."
            )
        return (long, self.resize) if width <= height else (self.resize, long)

    def _resized(self, colours: Image.Image, size: tuple[int, int]) -> Tensor:
        channels = self.shape[0]
        if self.arithmetic == "float":
            image = _float_resized(colours, size, self.interpolation)
            return to_uint8(to_grey(image) if channels == 1 else image).expand(channels, -1, -1)
        colours = in_eight_bits(colours)
        if channels == 1 and colours.mode != "L":
            colours = colours.convert("L")
        if self.arithmetic == "pillow":
            colours = colours.resize(size[::-1], Image.Resampling[self.interpolation.upper()])
        image = torch.from_numpy(np.atleast_3d(np.array(colours))).permute(2, 0, 1).expand(channels, -1, -1)
        if self.arithmetic == "uint8":
            from torchvision.transforms import v2  # slow to import

            mode = v2.InterpolationMode(self.interpolation.replace("nearest", "nearest-exact"))
            image = v2.functional.resize(image, list(size), mode)
        return image

    def corner(self, height: int, width: int) -> tuple[int, int]:
        """Where the crop starts in a resized picture."""
        to_whole = math.floor if self.floor_crop else round
        return to_whole((height - self.shape[1]) / 2), to_whole((width - self.shape[2]) / 2)

    def _cropped(self, images: Tensor) -> Tensor:
        top, left = self.corner(*images.shape[-2:])
        return images[..., top : top + self.shape[1], left : left + self.shape[2]]


def _float_resized(colours: Image.Image, size: tuple[int, int], mode: str) -> Tensor:
    """Across in strips, and then down, since a large picture's floats are four times its bytes."""

    def resized(image: Tensor, height: int) -> Tensor:
        same = image.shape[1:] == (height, size[1])
        return image if same else F.interpolate(image[None], (height, size[1]), mode=mode, antialias=True)[0]

    rows = max(1, _STRIP_PIXELS // colours.width)
    boxes = (
        (0, top, colours.width, min(top + rows, colours.height)) for top in range(0, colours.height, rows)
    )
    strips = (floats_of(colours.crop(box)) for box in boxes)
    return resized(torch.cat([resized(each, each.shape[1]) for each in strips], dim=1), size[0])


def _are_sides(values: tuple[int, ...]) -> bool:
    return all(type(each) is int and each > 0 for each in values) and math.prod(values[-2:]) <= MAX_PIXELS


def _text(size: Sequence[object]) -> str:
    return "×".join(map(str, size))
