"""The classifier and the data that the settings name."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from advsieve.calibration import images_needed
from advsieve.classify import class_count
from advsieve.cli.settings import GivenClassifier, Settings
from advsieve.data.folder import PictureFolder
from advsieve.data.imagenet import SHAPE, imagenet_names
from advsieve.data.locate import reading
from advsieve.data.source import UNLABELLED, ImageSet
from advsieve.data.splits import Splits, folder_splits, open_splits
from advsieve.errors import InputError
from advsieve.loops.runtime import Runtime
from advsieve.nets.pretrained import Normalised
from advsieve.stages.attack import classify_set
from advsieve.stages.detector import DEFAULT_FALSE_ALARM
from advsieve.stages.given import given_classifier


def named_classifier(wanted: GivenClassifier) -> nn.Module:
    if wanted.source is None:
        raise InputError(
            "Name the classifier: classifier.name=NAME for timm, torchvision/NAME, or module:factory "
            "for your own."
        )
    network = given_classifier(wanted.source, wanted.weights, wanted.model_extra)
    if wanted.mean or wanted.std:
        normalised = network if isinstance(network, Normalised) else Normalised(network)
        normalised.normalise_by(wanted.mean or [0.0], wanted.std or [1.0])
        return normalised.eval()
    return network


def open_data(
    settings: Settings,
    classifier: nn.Module | None,
    sizes: Sequence[int],
    shape: Sequence[int] | None = None,
    about: dict[str, Any] | None = None,
) -> tuple[Splits, dict[str, Any]]:
    """The splits, with these defence and calibration sizes, and what a guard should record about them.

    `shape` and `about` are those of a guard that exists already.
    """
    dataset, about = settings.dataset, about or {}
    names = dataset.class_names or about.get("class_names", [])
    if dataset.name != "folder":
        size = _size(dataset.size) or (shape or getattr(classifier, "input_shape", None) or SHAPE)[1:]
        splits = open_splits(dataset.name, settings.data_dir, sizes[0], sizes[1], (3, size[0], size[1]))
        return splits, {"class_names": names or splits.test.class_names}

    if settings.data_dir is None or not settings.data_dir.exists() or classifier is None:
        raise InputError("dataset=folder needs data_dir=FOLDER, a folder of pictures that exists.")
    with reading("the pictures", settings.data_dir):
        folder = PictureFolder(settings.data_dir)
    channels, height, width = shape or _shape_for(settings, classifier, folder)
    classes = _class_count(classifier, (channels, height, width))
    source = folder.source((channels, height, width), classes, names, dataset.labelled)
    if not source.class_names and classes == 1000 and getattr(classifier, "input_shape", None):
        source.class_names.extend(imagenet_names())
    seen: Collection[str] = set(about.get("fitted_on", ()))
    fewest = images_needed(settings.false_alarm or DEFAULT_FALSE_ALARM)
    splits = folder_splits(source, [mark in seen for mark in folder.marks], sizes[0], sizes[1], fewest)
    used = {*splits.defence.names, *splits.calibration.names}
    marks = [mark for mark, name in zip(folder.marks, source.names, strict=True) if name in used]
    return splits, {"class_names": source.class_names, "fitted_on": marks}


def labels_of(runtime: Runtime, classifier: nn.Module, images: ImageSet) -> Tensor:
    """The true labels or, where there are none, the classifier's."""
    unlabelled = len(images.labels) and (images.labels == UNLABELLED).all()
    return classify_set(runtime, classifier, images.images) if unlabelled else images.labels


def _size(size: int | list[int] | None) -> Sequence[int] | None:
    return [size, size] if isinstance(size, int) else size


def _shape_for(settings: Settings, classifier: nn.Module, folder: PictureFolder) -> tuple[int, ...]:
    """The settings come first, then what the classifier says of itself, then the pictures."""
    channels, shared = folder.shape()
    known = getattr(classifier, "input_shape", None)
    first = next((part for part in classifier.modules() if list(part.parameters(recurse=False))), None)
    if isinstance(first, nn.Conv2d) and first.in_channels in (1, 3):
        channels = first.in_channels
    if (size := _size(settings.dataset.size) or (known[1:] if known else shared)) is None:
        raise InputError(
            "The pictures differ in size. Say which the classifier takes, as in dataset.size=224."
        )
    return settings.dataset.channels or channels, *size


def _class_count(classifier: nn.Module, shape: Sequence[int]) -> int:
    try:
        return class_count(classifier, shape)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"The classifier fails on images of C×H×W = {tuple(shape)} ({str(error).splitlines()[0][:100]}). "
            "Set dataset.size and dataset.channels to what it takes."
        ) from error
