"""All that must be judged before a picture can be passed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from advsieve.pictures.decode import Picture, alpha_of, colours_of, decoding, frames, in_eight_bits, shape_of
from advsieve.pictures.preprocessing import Preprocessing

# A light drawing shows only on a dark page, and a dark one only on a light page.
_GROUNDS = ("white", "black")
_VALUES_AT_ONCE = 2**21


class Views(NamedTuple):
    """For each frame, uint8 images: what the classifier sees, then what a person sees where that differs."""

    frames: list[list[Tensor]]
    resized: bool

    @property
    def images(self) -> list[Tensor]:
        return [image for frame in self.frames for image in frame]


def views_of(picture: Picture, preprocessing: Preprocessing | None, name: str) -> Views:
    """Without a preprocessing, each frame is taken at its own size."""
    seen, resized = [], False
    for frame in frames(picture, name):
        size = frame.height, frame.width
        steps = preprocessing or Preprocessing(shape_of(frame))
        plain = steps.of_frame(frame, name)
        with decoding(name):
            shown = [steps.of_frame(each, name) for each in _on_grounds(frame)]
        seen.append([plain, *(each for each in shown if not torch.equal(each, plain))])
        resized |= size != steps.shape[1:] or size != steps.resized_size(*size, name)
    return Views(seen, resized)


def in_groups[Other](pictures: Iterable[Views | Other]) -> Iterator[list[Views | Other]]:
    """In order, as many at a time as are worth judging together."""
    group: list[Views | Other] = []
    values = 0
    for each in pictures:
        group.append(each)
        values += sum(map(torch.numel, each.images)) if isinstance(each, Views) else 0
        if values >= _VALUES_AT_ONCE:
            yield group
            group, values = [], 0
    if group:
        yield group


def _on_grounds(frame: Image.Image) -> Iterator[Image.Image]:
    if (alpha := alpha_of(frame)) is None:
        return
    colours = in_eight_bits(colours_of(frame))
    page = Image.new(colours.mode, colours.size)
    for ground in _GROUNDS:
        page.paste(ground, (0, 0, *page.size))
        page.paste(colours, mask=alpha)
        yield page
