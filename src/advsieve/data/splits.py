"""Disjoint splits by source image. They do not depend on a run's seed, so every run agrees on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from advsieve.data import imagenet, mnist, photos
from advsieve.data.locate import PUBLIC_SETS, open_public_set, reading
from advsieve.data.source import Source
from advsieve.errors import InputError
from advsieve.pictures.preprocessing import Preprocessing

SQUASHED = Preprocessing.squashing(imagenet.SHAPE)
FEWEST_TO_FIT = 10
_MNIST5K_TEST = 1000


@dataclass(frozen=True)
class Splits:
    """`train` is for the classifiers, `defence` the regressor and detector, `calibration` the threshold."""

    train: Source
    defence: Source
    calibration: Source
    test: Source

    def __post_init__(self) -> None:
        for (first, one), (second, other) in combinations(vars(self).items(), 2):
            if shared := set(one.names) & set(other.names):
                raise InputError(
                    f"{min(shared)} is in both the {first} and the {second} split. Remove one copy."
                )

    def each(self, change: Callable[[Source], Source]) -> Splits:
        return Splits(*map(change, vars(self).values()))


def open_splits(
    name: str, data_dir: Path | None, defence: int, calibration: int, preprocessing: Preprocessing = SQUASHED
) -> Splits:
    """Hold out this many images for the defence and calibration splits, each in a fixed random order.

    `preprocessing` is for the sets whose pictures come in many sizes.
    """
    if data_dir is not None and not data_dir.exists():
        raise InputError(f"data_dir={data_dir} does not exist. Give the folder that holds the data.")
    if name == "photos":
        return _photo_splits(defence, calibration, preprocessing)
    if name == "imagenet":
        if data_dir is None:
            raise InputError(
                "ImageNet cannot be downloaded. Pass data_dir=FOLDER, with wnid folders or tars of them."
            )
        with reading(name, data_dir):
            pool = _shuffled(imagenet.read_folders(data_dir, preprocessing))
        defence, calibration = min(defence, len(pool) // 3), min(calibration, len(pool) // 3)
        # Test images come first, so that they are the same whether or not any are held out.
        test, *held_out = _cut(pool, len(pool) - defence - calibration, defence, calibration)
        return Splits(held_out[2], held_out[0], held_out[1], test)

    if name == "mnist5k":
        test, pool = _cut(_shuffled(mnist.read_embedded()), _MNIST5K_TEST)
    elif name in PUBLIC_SETS:
        pool, test = map(_shuffled, open_public_set(name, data_dir))
    else:
        raise InputError(
            f"There is no data set {name!r}. Choose from: "
            f"mnist5k, {', '.join(PUBLIC_SETS)}, photos, imagenet, folder."
        )
    # A small copy of a data set still leaves most of its images to the classifier.
    calibrating, defending, train = _cut(pool, min(calibration, len(pool) // 4), min(defence, len(pool) // 4))
    return Splits(train, defending, calibrating, test)


def folder_splits(
    source: Source, seen: Sequence[bool], defence: int, calibration: int, fewest: int, training: bool = False
) -> Splits:
    """A fifth for testing, or all if none are held out, less those that a guard has `seen` in its fitting.

    The rest is halved, but calibration gets the `fewest` that its rate needs if there are that many. For
    `training` a classifier, half of the rest is kept for that first.
    """
    fifth = len(source) // 5
    rest = (len(source) - fifth) // (1 + training) if defence or calibration else 0
    calibration = min(calibration, max(rest // 2, min(fewest, rest - FEWEST_TO_FIT)))
    defence = min(defence, rest - calibration)
    start = len(source) - defence - calibration
    end = fifth if training else start
    _, train, calibrating, defending = _cut(source, end, start - end, calibration)
    return Splits(train, defending, calibrating, source.select([row for row in range(end) if not seen[row]]))


def _photo_splits(defence: int, calibration: int, preprocessing: Preprocessing) -> Splits:
    """There are too few photos to calibrate on, so held-out ones are cut into crops."""
    test = photos.read_photos(
        photos.SCENES if defence or calibration else photos.SCENES + photos.OTHERS, None, preprocessing
    )
    held_out = (
        photos.read_photos(photos.OTHERS[::2], defence, preprocessing),
        photos.read_photos(photos.OTHERS[1::2], calibration, preprocessing),
    )
    return Splits(test.select([]), *held_out, test)


def _shuffled(source: Source) -> Source:
    # NumPy keeps the legacy generator's stream the same in every version.
    return source.select(np.random.RandomState(0).permutation(len(source)).tolist())


def _cut(source: Source, *sizes: int) -> list[Source]:
    """Consecutive parts of these sizes, and then the rest."""
    return [source.select(part.tolist()) for part in np.split(np.arange(len(source)), np.cumsum(sizes))]
