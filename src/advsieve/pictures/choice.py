"""Which preprocessing a classifier gets: what the user says, then what its library does. Never a guess."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from advsieve.errors import InputError
from advsieve.pictures.preprocessing import Preprocessing, Resize

Size = int | Sequence[int] | None


def own_preprocessing(classifier: nn.Module | None) -> Preprocessing | None:
    own = getattr(classifier, "preprocessing", None)
    return own if isinstance(own, Preprocessing) else None


def choose_preprocessing(
    classifier: nn.Module,
    shapes: set[tuple[int, ...]],
    size: Size = None,
    resize: Resize = None,
    interpolation: str | None = None,
    channels: int | None = None,
) -> Preprocessing:
    """`shapes` holds the C×H×W of some of the pictures, or nothing for photos of all sizes."""
    own = own_preprocessing(classifier)
    shared = next(iter(shapes))[1:] if len({each[1:] for each in shapes}) == 1 else None
    sides = (size, size) if isinstance(size, int) else size
    if not (sides := sides or (own.shape[1:] if own else None if isinstance(resize, int) else shared)):
        raise InputError(
            "Nothing says which size the classifier takes, or how these pictures get there. Give both, as in "
            "dataset.size=224 dataset.resize=256 (the short side, before a centre crop) or "
            "dataset.resize=stretch. Guard.fit takes size= and resize=."
        )
    channels = channels or (own.shape[0] if own else _channels_of(classifier) or max(shapes, default=[3])[0])
    plain = Preprocessing((channels, *sides), resize)  # type: ignore[arg-type]
    if own and isinstance(resize, int):
        plain = replace(own, shape=plain.shape, resize=resize)
    elif own and resize is None and (plain.shape[1:] == own.shape[1:] or plain.shape[1:] != shared):
        plain = _scaled(own, plain.shape, getattr(classifier, "crop_share", None))
    if interpolation and plain.resize is None:
        raise InputError("An interpolation is of no use without a resize. Give both, or neither.")
    return replace(plain, interpolation=interpolation or plain.interpolation)


def _scaled(own: Preprocessing, shape: tuple[int, int, int], crop_share: float | None) -> Preprocessing:
    """The library's steps for another size: the crop keeps its share of the picture."""
    if own.resize is None or own.resize == "stretch" or shape[1:] == own.shape[1:]:
        return replace(own, shape=shape)
    share = crop_share or own.shape[1] / (own.resize if isinstance(own.resize, int) else own.resize[0])
    height, width = (math.floor(side / share) for side in shape[1:])
    return replace(
        own, shape=shape, resize=max(height, width) if isinstance(own.resize, int) else (height, width)
    )


def _channels_of(classifier: nn.Module) -> int | None:
    first = next((part for part in classifier.modules() if list(part.parameters(recurse=False))), None)
    return first.in_channels if isinstance(first, nn.Conv2d) and first.in_channels in (1, 3) else None
