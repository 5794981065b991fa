"""The classifier and the data that the settings name."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from advsieve.cli.build import factory, instantiated
from advsieve.cli.overrides import refuse_unused, typed
from advsieve.cli.settings import ClassifierSettings, Settings, TrainSettings
from advsieve.data.folder import PictureFolder, with_labels
from advsieve.data.imagenet import imagenet_classes, imagenet_names
from advsieve.data.locate import reading
from advsieve.data.source import Source
from advsieve.data.splits import Splits, folder_splits, open_splits
from advsieve.errors import InputError
from advsieve.guard.calibration import DEFAULT_FALSE_ALARM, images_needed
from advsieve.guard.core import Guard
from advsieve.guard.provenance import Provenance
from advsieve.nets.adapter import predict
from advsieve.nets.behaviour import class_count
from advsieve.nets.checkpoints import load_weights
from advsieve.nets.named import is_factory, load_classifier, with_classes
from advsieve.nets.pretrained import Normalised, normalised
from advsieve.pictures.choice import Size, choose_preprocessing, own_preprocessing
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.training.fit import seeded

PHOTO_SETS = ("photos", "imagenet")
LABEL_MEND = (
    "its normalisation (classifier.mean, classifier.std), dataset.resize and the order of the classes "
    "(dataset.class_names). If it really is that weak, dataset.labelled=false lets its predictions stand in."
)


def open_classifier_and_data(settings: Settings) -> tuple[nn.Module, Splits, Preprocessing, Sequence[str]]:
    """The classifier before any training, then what `open_data` gives."""
    wanted, dataset = settings.classifier, settings.dataset
    built_in = wanted.source is None and wanted.training and "widths" in (wanted.model_extra or {})
    given = None if built_in else seeded(lambda: named_classifier(wanted), settings.seed)
    splits, preprocessing, names = open_data(settings, given, (dataset.defence, dataset.calibration))
    classes = dataset.classes or len(names)
    if wanted.hardening and given is not None and not classes:
        classes = class_count(given, preprocessing.shape)
    if wanted.recipe and not (len(splits.train) and classes):
        raise InputError(
            f"dataset={dataset.name} has no labelled images to train on. Use classifier=as_is, and name one."
        )
    if given is None:
        return _convnet(wanted, preprocessing.shape, classes, settings.seed), splits, preprocessing, names
    if wanted.recipe and (own := class_count(given, preprocessing.shape)) != classes:
        # An ImageNet model knows these classes already, if they are named by its wnids.
        known = imagenet_classes() if own == 1000 else {}
        kept = [known[name] for name in names] if set(names) <= known.keys() else []
        given = seeded(partial(with_classes, given, classes, kept), settings.seed)
    return given, splits, preprocessing, names


def open_companion(settings: TrainSettings, shape: Sequence[int], classes: int) -> nn.Module | None:
    """Before any training. None stands for a copy of the classifier, which may itself be still to train."""
    wanted = settings.companion
    assert wanted is not None
    if wanted.source:
        return seeded(lambda: named_classifier(wanted, "companion"), settings.seed)
    if "widths" in (wanted.model_extra or {}):
        return _convnet(wanted, shape, classes, settings.seed)
    if wanted.weights:
        raise InputError("Say which network companion.weights are for, with companion.name.")
    return None


def _convnet(wanted: ClassifierSettings, shape: Sequence[int], classes: int, seed: int) -> nn.Module:
    refuse_unused(
        dict.fromkeys(["classifier.mean", "classifier.std"], "the built-in network normalises for itself")
    )
    make = factory({"_target_": "advsieve.nets.convnet:ConvNet", **(wanted.model_extra or {})})
    if not (widths := make.keywords.get("widths")) or min(widths) < 1 or min(shape[1:]) >> len(widths) == 0:
        raise InputError("classifier.widths must be positive, and few enough for each to halve the image.")
    network = seeded(lambda: make(shape[0], classes), seed)
    if wanted.weights is not None:
        load_weights(network, wanted.weights)
    return network.eval()


def own_arguments(wanted: ClassifierSettings, group: str = "classifier") -> dict[str, Any]:
    """A recipe's file also describes the default network, which is nothing to the user's own."""
    built_in: tuple[str, ...] = ("widths", "contrast", "activation") if wanted.training else ()
    built_in += ("zoom",) if typed(f"{group}.name") or typed(f"{group}._target_") else ()
    return {
        key: each
        for key, each in (wanted.model_extra or {}).items()
        if key not in built_in or typed(f"{group}.{key}")
    }


def named_classifier(wanted: ClassifierSettings, group: str = "classifier") -> nn.Module:
    if wanted.source is None:
        raise InputError(
            "Name the classifier: classifier.name=NAME for timm, torchvision/NAME, OWNER/NAME for Hugging "
            "Face, or module:factory for your own."
        )
    network = load_classifier(wanted.source, wanted.weights, **instantiated(own_arguments(wanted, group)))
    return normalised(network, wanted.mean, wanted.std)


def open_data(
    settings: Settings, classifier: nn.Module | None, sizes: Sequence[int], guard: Guard | None = None
) -> tuple[Splits, Preprocessing, Sequence[str]]:
    """The splits, with these defence and calibration sizes, how pictures become images, and the class names.

    A `guard` that exists already has the last two.
    """
    dataset, made = settings.dataset, Provenance() if guard is None else guard.provenance
    fresh = guard is None and settings.classifier.recipe is not None
    own_names = classifier.class_names if isinstance(classifier, Normalised) and not fresh else ()
    names, network = (
        dataset.class_names or made.class_names or own_names,
        nn.Identity() if classifier is None else classifier,
    )
    if dataset.name == "folder":
        return _open_folder(settings, network, sizes, guard, names, fresh)
    if dataset.name in PHOTO_SETS:
        preprocessing = _preprocessing(settings, network, set(), guard)
        splits = open_splits(dataset.name, settings.data_dir, sizes[0], sizes[1], preprocessing)
        if dataset.name == "imagenet" and (fresh or _mixes(settings)):
            rows, half = range(len(test := splits.test)), len(splits.test) // 2
            splits = replace(splits, train=test.select(rows[half:]), test=test.select(rows[:half]))
    else:
        splits = open_splits(dataset.name, settings.data_dir, sizes[0], sizes[1])
        shape = tuple(splits.test.read([0]).shape[1:])
        preprocessing = _preprocessing(settings, network, {shape}, guard, shape[1:])
        if shape != preprocessing.shape and (guard is None or made.dataset == dataset.name):
            splits = splits.each(lambda source: source.through(preprocessing))
    splits = splits if dataset.labelled else splits.each(Source.unlabelled)
    return splits, preprocessing, names or splits.test.class_names


def _mixes(settings: Settings) -> bool:
    return isinstance(settings, TrainSettings) and settings.trains_companion


def _open_folder(
    settings: Settings,
    classifier: nn.Module,
    sizes: Sequence[int],
    guard: Guard | None,
    names: Sequence[str],
    fresh: bool,
) -> tuple[Splits, Preprocessing, Sequence[str]]:
    dataset = settings.dataset
    if settings.data_dir is None or not settings.data_dir.exists():
        raise InputError("dataset=folder needs data_dir=FOLDER, a folder of pictures that exists.")
    with reading("the pictures", settings.data_dir):
        folder = PictureFolder(settings.data_dir)
        preprocessing = _preprocessing(settings, classifier, folder.shapes(), guard)
        classes = None if fresh else class_count(classifier, preprocessing.shape)
        source, seen = folder.source(preprocessing, set(guard.provenance.fitted_on if guard else ()))
    if classes and len(dataset.class_names) not in (0, classes):
        raise InputError(
            f"dataset.class_names has {len(dataset.class_names)} names, and the classifier {classes} "
            "classes. List them all, in its order."
        )
    if dataset.labelled:
        label = partial(with_labels, source, classify=lambda images: predict(classifier, images / 255))
        source = label(classes, names)
        # A trained network that is trained further keeps the order of its own classes.
        if fresh and ((wanted := settings.classifier).weights or is_factory(wanted.source)):
            own = class_count(classifier, preprocessing.shape)
            if wanted.hardening or own == len(source.class_names):
                with suppress(InputError):
                    source = label(own, names)
    names = source.class_names or names
    if not names and classes == 1000 and own_preprocessing(classifier):
        names = imagenet_names()
    fewest = images_needed(settings.false_alarm or DEFAULT_FALSE_ALARM)
    return (
        folder_splits(source, seen, sizes[0], sizes[1], fewest, fresh or _mixes(settings)),
        preprocessing,
        names,
    )


def _preprocessing(
    settings: Settings,
    classifier: nn.Module,
    shapes: set[tuple[int, ...]],
    guard: Guard | None,
    size: Size = None,
) -> Preprocessing:
    dataset, stored = settings.dataset, None if guard is None else guard.preprocessing
    if stored is None:
        steps = dataset.size or size, dataset.resize, dataset.interpolation, dataset.channels
        return choose_preprocessing(classifier, shapes, *steps)
    asked: dict[str, Any] = {
        key: getattr(dataset, key) for key in ("resize", "interpolation") if typed(f"dataset.{key}")
    }
    sides = (dataset.size,) * 2 if isinstance(dataset.size, int) else dataset.size or stored.shape[1:]
    shape = (dataset.channels or stored.shape[0], *sides)
    if shape != stored.shape or (stored.resize and any(getattr(stored, key) != asked[key] for key in asked)):
        raise InputError(
            f"This guard's pictures are {stored}, and its threshold holds only for those. Leave "
            "dataset.size, dataset.resize and the like out, or train another guard."
        )
    return replace(stored, **{key: value for key, value in asked.items() if value})
