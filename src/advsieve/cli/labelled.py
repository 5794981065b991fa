"""The pictures that `audit` is given, labelled by their folders where they lie in such."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from advsieve.data.folder import PictureFolder, with_labels
from advsieve.data.locate import reading
from advsieve.data.source import Source
from advsieve.errors import InputError
from advsieve.guard.core import Guard
from advsieve.nets.adapter import predict
from advsieve.nets.behaviour import class_count
from advsieve.pictures.preprocessing import Preprocessing


class GivenPictures:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.folders = []
        for path in dict.fromkeys(paths):
            if not path.exists():
                raise InputError(f"{path} does not exist. Give pictures, or folders of them.")
            with reading("the pictures", path):
                self.folders.append(PictureFolder(path))

    def shapes(self) -> set[tuple[int, ...]]:
        return {shape for folder in self.folders[:: -(-len(self.folders) // 64)] for shape in folder.shapes()}

    def source(
        self, guard: Guard, preprocessing: Preprocessing, names: Sequence[str], labelled: bool
    ) -> tuple[Source, int]:
        """Those that the guard was not fitted on, and how many it was. `names` are all the classes'."""
        label = partial(
            with_labels,
            classes=class_count(guard.classifier, preprocessing.shape),
            class_names=names,
            classify=lambda images: predict(guard.classifier, images / 255),
        )
        fitted_on = set(guard.provenance.fitted_on)
        parts, seen = zip(*(folder.source(preprocessing, fitted_on) for folder in self.folders), strict=True)
        parts = tuple(map(label, parts)) if labelled else parts
        if len(parts) > 1:
            parts = tuple(map(_under_its_folder, parts, self.folders, strict=True))
        whole = Source.joined(parts)
        # As in `cat/*.png dog/*.png`. Folders that are not the classes say nothing.
        if labelled and len({each.tree.path for each in self.folders}) > 1 and (whole.labels < 0).all():
            with suppress(InputError):
                whole = label(whole)
        unseen = torch.tensor([not flag for flags in seen for flag in flags])
        return whole.select(torch.nonzero(unseen)[:, 0].tolist()), int((~unseen).sum())


def _under_its_folder(source: Source, folder: PictureFolder) -> Source:
    outer = folder.tree.path.resolve().name
    return replace(source, names=[f"folder/{outer}/{name.removeprefix('folder/')}" for name in source.names])
