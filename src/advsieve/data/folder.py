"""The user's own pictures: a folder of class folders, or of unlabelled pictures."""

import hashlib
import re
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path, PurePosixPath

import torch

from advsieve.data.imagenet import imagenet_classes
from advsieve.data.pictures import Shape, decode
from advsieve.data.source import UNLABELLED, Source
from advsieve.data.tree import FileTree
from advsieve.errors import InputError
from advsieve.images import read_image

_LOOKED_AT = 32


class PictureFolder:
    """`marks` gives each distinct file a hash of its content, in an order that depends on nothing else."""

    def __init__(self, path: Path) -> None:
        self.tree = FileTree(path)
        if not (names := self.tree.pictures()):
            raise InputError(f"There are no pictures in {path}. Give a folder of them, or of class folders.")
        hashes = {
            names[row]: hashlib.sha256(content).hexdigest()[:12] for row, _, content in self.tree.read(names)
        }
        # A picture that is there twice counts once, so it cannot fall into two splits.
        self.marks = dict(sorted({mark: name for name, mark in sorted(hashes.items(), reverse=True)}.items()))

    def shape(self) -> tuple[int, tuple[int, int] | None]:
        """The channels of the first few pictures, and their size if they share one."""
        first = self.tree.read(list(self.marks.values())[:_LOOKED_AT])
        shapes = {tuple(read_image(BytesIO(content), name).shape) for _, name, content in first}
        sizes = {(height, width) for _, height, width in shapes}
        return max(shape[0] for shape in shapes), sizes.pop() if len(sizes) == 1 else None

    def source(self, shape: Shape, classes: int, class_names: Sequence[str], labelled: bool) -> Source:
        """Each picture is named `folder/` and its path."""
        names = list(self.marks.values())
        paths = [PurePosixPath(name).parts for name in names]
        # An archive often holds one folder, with the classes inside it.
        while all(len(path) > 2 for path in paths) and len({path[0] for path in paths}) == 1:
            paths = [path[1:] for path in paths]
        labels = [UNLABELLED] * len(names)
        if labelled and any(len(path) > 1 for path in paths):
            if loose := [name for name, path in zip(names, paths, strict=True) if len(path) == 1]:
                raise InputError(
                    f"{loose[0]} is in no class folder. Move it into one, or pass dataset.labelled=false."
                )
            index, class_names = _classes(sorted({path[0] for path in paths}), classes, class_names)
            labels = [index[path[0]] for path in paths]
        return Source(
            [f"folder/{name}" for name in names],
            torch.tensor(labels),
            lambda rows: decode(self.tree.read([names[row] for row in rows]), len(rows), shape, resize=True),
            list(class_names),
        )


def _classes(folders: list[str], classes: int, names: Sequence[str]) -> tuple[dict[str, int], Sequence[str]]:
    """Each folder's class index, and the names of all the classes where they are known."""
    if names and set(folders) <= set(names):
        return {name: index for index, name in enumerate(names)}, names
    if classes == 1000 and set(folders) <= set(imagenet_classes()):
        return imagenet_classes(), names
    if all(re.fullmatch("[0-9]+", name) and int(name) < classes for name in folders):
        return {name: int(name) for name in folders}, names
    if len(folders) == classes and not names:
        return {name: index for index, name in enumerate(folders)}, folders
    raise InputError(
        f"Cannot tell which of the classifier's {classes} classes the {len(folders)} folders are, such as "
        f"{folders[0]}. List all the classes in its order with dataset.class_names=[a,b,…], or pass "
        "dataset.labelled=false to let its predictions stand in."
    )
