"""The classifier and the data that the settings name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from advsieve.behaviour import class_count
from advsieve.calibration import images_needed
from advsieve.classify import in_eval_mode, predict
from advsieve.cli.overrides import refuse_unused, typed
from advsieve.cli.settings import GivenClassifier, Settings
from advsieve.data.folder import PictureFolder, with_labels
from advsieve.data.imagenet import imagenet_names
from advsieve.data.locate import reading
from advsieve.data.splits import Splits, folder_splits, open_splits
from advsieve.errors import InputError
from advsieve.guard import Guard
from advsieve.nets.named import load_classifier
from advsieve.nets.pretrained import Normalised
from advsieve.pictures.choice import choose_preprocessing, own_preprocessing
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.stages.detector import DEFAULT_FALSE_ALARM

PHOTO_SETS = ("photos", "imagenet")
LABEL_MEND = (
    "its normalisation (classifier.mean, classifier.std), dataset.resize and the order of the classes "
    "(dataset.class_names). If it really is that weak, dataset.labelled=false lets its predictions stand in."
)


def named_classifier(wanted: GivenClassifier) -> nn.Module:
    if wanted.source is None:
        raise InputError(
            "Name the classifier: classifier.name=NAME for timm, torchvision/NAME, OWNER/NAME for Hugging "
            "Face, or module:factory for your own."
        )
    network = load_classifier(wanted.source, wanted.weights, **wanted.model_extra or {})
    if not (wanted.mean or wanted.std):
        return network
    normalised = network if isinstance(network, Normalised) else Normalised(network)
    normalised.normalise_by(
        wanted.mean or normalised.mean.flatten().tolist(),
        wanted.std or normalised.deviation.flatten().tolist(),
    )
    return in_eval_mode(normalised)


def open_data(
    settings: Settings, classifier: nn.Module | None, sizes: Sequence[int], guard: Guard | None = None
) -> tuple[Splits, Preprocessing, Sequence[str]]:
    """The splits, with these defence and calibration sizes, how pictures become images, and the class names.

    A `guard` that exists already has the last two.
    """
    dataset, about = settings.dataset, {} if guard is None else guard.about
    own_names = classifier.class_names if isinstance(classifier, Normalised) else ()
    names = dataset.class_names or about.get("class_names") or own_names
    if dataset.name not in ("folder", *PHOTO_SETS):
        fixed = f"the images of {dataset.name} come at one size, with their labels"
        refuse_unused(dict.fromkeys(["dataset.size", "dataset.channels", "dataset.labelled"], fixed))
        splits = open_splits(dataset.name, settings.data_dir, sizes[0], sizes[1])
        shape = tuple(splits.test.read([0]).shape[1:])
        return (
            splits,
            _preprocessing(settings, nn.Identity(), {shape}, guard),
            names or splits.test.class_names,
        )
    if classifier is None:
        raise InputError(f"dataset={dataset.name} needs a classifier that is trained already.")
    if dataset.name in PHOTO_SETS:
        preprocessing = _preprocessing(settings, classifier, set(), guard)
        class_count(classifier, preprocessing.shape)
        splits = open_splits(dataset.name, settings.data_dir, sizes[0], sizes[1], preprocessing)
        if not dataset.labelled:
            splits = Splits(*(each.unlabelled() for each in vars(splits).values()))
        return splits, preprocessing, names or splits.test.class_names

    if settings.data_dir is None or not settings.data_dir.exists():
        raise InputError("dataset=folder needs data_dir=FOLDER, a folder of pictures that exists.")
    with reading("the pictures", settings.data_dir):
        folder = PictureFolder(settings.data_dir)
        preprocessing = _preprocessing(settings, classifier, folder.shapes(), guard)
        classes = class_count(classifier, preprocessing.shape)
        source, seen = folder.source(preprocessing, set(about.get("fitted_on", ())))
    if len(dataset.class_names) not in (0, classes):
        raise InputError(
            f"dataset.class_names has {len(dataset.class_names)} names, and the classifier {classes} "
            "classes. List them all, in its order."
        )
    if dataset.labelled:
        source = with_labels(source, classes, names, lambda images: predict(classifier, images / 255))
    names = source.class_names or names
    if not names and classes == 1000 and own_preprocessing(classifier):
        names = imagenet_names()
    fewest = images_needed(settings.false_alarm or DEFAULT_FALSE_ALARM)
    return folder_splits(source, seen, sizes[0], sizes[1], fewest), preprocessing, names


def _preprocessing(
    settings: Settings, classifier: nn.Module, shapes: set[tuple[int, ...]], guard: Guard | None
) -> Preprocessing:
    dataset, stored = settings.dataset, None if guard is None else guard.preprocessing
    if stored is None:
        steps = dataset.size, dataset.resize, dataset.interpolation, dataset.channels
        return choose_preprocessing(classifier, shapes, *steps)
    asked: dict[str, Any] = {
        key: getattr(dataset, key) for key in ("resize", "interpolation") if typed(f"dataset.{key}")
    }
    size = (dataset.size,) * 2 if isinstance(dataset.size, int) else dataset.size or stored.shape[1:]
    shape = (dataset.channels or stored.shape[0], *size)
    if shape != stored.shape or (stored.resize and any(getattr(stored, key) != asked[key] for key in asked)):
        raise InputError(
            f"This guard's pictures are {stored}, and its threshold holds only for those. Leave "
            "dataset.size, dataset.resize and the like out, or train another guard."
        )
    return replace(stored, **{key: value for key, value in asked.items() if value})
