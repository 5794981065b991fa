"""The images that a caller gives in Python, and their splits."""

from typing import Any

import torch
from torch import Tensor, nn

from advsieve.data.source import ImageSet
from advsieve.data.splits import FEWEST_TO_FIT
from advsieve.errors import InputError
from advsieve.guard.calibration import images_needed
from advsieve.guard.core import Images, named, stacked
from advsieve.images import as_images, mark_of, to_uint8
from advsieve.pictures.choice import choose_preprocessing
from advsieve.pictures.decode import main_frame, shape_of
from advsieve.pictures.preprocessing import Preprocessing

_MOST_TO_CALIBRATE = 2000
_LOOKED_AT = 64


def model_inputs(
    classifier: nn.Module, images: Images, **steps: Any
) -> tuple[list[str], Tensor, Preprocessing]:
    """The names and uint8 images of a batch or of pictures. `steps` are `choose_preprocessing`'s."""
    if isinstance(images, Tensor):
        images = to_uint8(as_images(images)).cpu()
        names, shape = [f"images[{at}]" for at in range(len(images))], tuple(images.shape[1:])
        steps["size"] = steps["size"] or shape[1:]
        preprocessing = choose_preprocessing(classifier, {shape}, **steps, channels=shape[0])
        # A batch at the classifier's size is its input already.
        if shape == preprocessing.shape:
            return names, images, preprocessing
        pictures = list(zip(images, names, strict=True))
    else:
        pictures = list(named(images))
        some = pictures[:: -(-len(pictures) // _LOOKED_AT) or 1]
        preprocessing = choose_preprocessing(
            classifier, {shape_of(main_frame(*each)) for each in some}, **steps
        )
    return [name for _, name in pictures], stacked([preprocessing(*each) for each in pictures]), preprocessing


def halved(given: ImageSet, false_alarm: float | None, seed: int) -> tuple[ImageSet, ImageSet]:
    """The defence and calibration splits. A repeated image counts once."""
    distinct = torch.tensor(list({mark_of(image): row for row, image in enumerate(given.images)}.values()))
    needed = 0 if false_alarm is None else images_needed(false_alarm)
    if len(distinct) < needed + FEWEST_TO_FIT:
        raise InputError(
            f"Guard.fit needs at least {needed + FEWEST_TO_FIT} different images, and there are "
            f"{len(distinct)}: "
            f"{needed} to set the threshold and {FEWEST_TO_FIT} to learn from. "
            "Give more, or raise false_alarm."
        )
    order = distinct[torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))].tolist()
    held_out = needed and max(needed, min(len(order) // 2, len(order) - FEWEST_TO_FIT, _MOST_TO_CALIBRATE))
    return given.rows(order[held_out:]), given.rows(order[:held_out])
