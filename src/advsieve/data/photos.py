"""The photos that scikit-image and scikit-learn ship. They have no labels."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advsieve.data.source import UNLABELLED, Source
from advsieve.pictures.decode import read_image
from advsieve.pictures.preprocessing import Preprocessing

# Everyday scenes come first, as they are the nearest to what ImageNet classifiers know.
SCENES = (
    *("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg"),
    *("china.jpg", "flower.jpg", "motorcycle_left.png", "camera.png"),
)
OTHERS = (
    *("brick.png", "grass.png", "coins.png", "clock_motion.png", "ihc.png", "hubble_deep_field.jpg"),
    *("moon.png", "gravel.png", "retina.jpg", "cell.png", "page.png", "text.png"),
)


def read_photos(names: tuple[str, ...], crops: int | None, preprocessing: Preprocessing) -> Source:
    """The whole photos, or this many seeded crops of them, each named after its photo."""
    sources = [names[index % len(names)] for index in range(len(names) if crops is None else crops)]

    @cache
    def photo(name: str) -> Tensor:
        package, folder = (
            ("sklearn", "datasets/images") if name in ("china.jpg", "flower.jpg") else ("skimage", "data")
        )
        return read_image(Path(find_spec(package).origin).parent / folder / name)  # type: ignore[union-attr, arg-type]

    def view(index: int) -> Tensor:
        image = photo(sources[index])
        if crops is not None:
            generator = np.random.default_rng(index)
            height, width = (int(side * generator.uniform(0.5, 1)) for side in image.shape[1:])
            top, left = generator.integers([image.shape[1] - height + 1, image.shape[2] - width + 1])
            image = image[:, top : top + height, left : left + width]
        return preprocessing(image, sources[index])

    def read(rows: list[int]) -> Tensor:
        return torch.stack([*map(view, rows)]) if rows else torch.empty(0, *preprocessing.shape).byte()

    return Source(sources, torch.full((len(sources),), UNLABELLED), read)
