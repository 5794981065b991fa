"""The user's own pictures: a folder of class folders, or of unlabelled pictures."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.data.imagenet import imagenet_classes
from advsieve.data.pictures import preprocessed
from advsieve.data.source import UNLABELLED, Source
from advsieve.data.tree import PICTURES, FileTree
from advsieve.errors import InputError
from advsieve.images import mark_of
from advsieve.pictures.decode import NotAPicture, main_frame, shape_of
from advsieve.pictures.preprocessing import Preprocessing

_LOOKED_AT = 64


class Order(NamedTuple):
    """One reading of the folders: the class index of each, and all the classes' names if they are known."""

    labels: dict[str, int]
    names: Sequence[str]


class PictureFolder:
    def __init__(self, path: Path) -> None:
        """`path` may also be an archive, or one picture."""
        single = path.is_file() and path.suffix.lower() in (*PICTURES, "")
        tree = FileTree(path.parent, path.name) if single else FileTree(path)
        self.tree, self.names = tree, tree.pictures()
        # Uploads are often stored under a bare number or hash.
        bare = [name for name in tree.names if not PurePosixPath(name).suffix]
        for row, name, content in tree.read(bare):
            with suppress(NotAPicture):
                main_frame(content, name)
                self.names.append(bare[row])
        if not self.names:
            raise InputError(f"There are no pictures in {path}. Give a folder of them, or of class folders.")

    def shapes(self) -> set[tuple[int, ...]]:
        """Those of a few pictures from all over the folder."""
        some = self.tree.read(self.names[:: -(-len(self.names) // _LOOKED_AT)])
        return {shape_of(main_frame(content, name)) for _, name, content in some}

    def source(
        self, preprocessing: Preprocessing, fitted_on: Collection[str] = ()
    ) -> tuple[Source, list[bool]]:
        """Unlabelled pictures named `folder/` and their path, and which of them a guard was `fitted_on`.

        Files that the classifier sees as one image count once, so they cannot fall into two splits. The
        order depends on the pixels alone, but for the fitted ones coming last.
        """
        copies, seen = defaultdict(list), set()
        for row, name, content in self.tree.read(self.names):
            copies[mark := mark_of(preprocessing(content, name))].append(self.names[row])
            # Guards of format 2 know a picture by its file's bytes.
            if fitted_on and (mark in fitted_on or hashlib.sha256(content).hexdigest()[:12] in fitted_on):
                seen.add(mark)
        marks = sorted(copies, key=lambda mark: (mark in seen, mark))
        names = [min(copies[mark]) for mark in marks]
        source = Source(
            [f"folder/{name}" for name in names],
            torch.full((len(names),), UNLABELLED),
            lambda rows: preprocessed(self.tree.read([names[row] for row in rows]), len(rows), preprocessing),
        )
        return source, [mark in seen for mark in marks]


def with_labels(
    source: Source, classes: int | None, class_names: Sequence[str], classify: Callable[[Tensor], Tensor]
) -> Source:
    """Label each picture by its folder. If those have several possible orders, `classify` decides."""
    paths = [PurePosixPath(name).parts[1:] for name in source.names]
    # An archive often holds one folder, with the classes inside it.
    while all(len(path) > 2 for path in paths) and len({path[0] for path in paths}) == 1:
        paths = [path[1:] for path in paths]
    if all(len(path) == 1 for path in paths):
        return source
    if loose := [name for name, path in zip(source.names, paths, strict=True) if len(path) == 1]:
        raise InputError(
            f"{loose[0].removeprefix('folder/')} is in no class folder. Move it into one, or pass "
            "dataset.labelled=false."
        )
    orders = _orders(sorted({path[0] for path in paths}), classes, class_names)
    labels, best = torch.tensor([[order.labels[path[0]] for path in paths] for order in orders]), 0
    if disputed := torch.nonzero((labels != labels[0]).any(0))[:_LOOKED_AT, 0].tolist():
        best = int((labels[:, disputed] == classify(source.read(disputed))).sum(1).argmax())
    return Source(source.names, labels[best], source.read, list(orders[best].names))


def _orders(folders: list[str], classes: int | None, names: Sequence[str]) -> list[Order]:
    def in_order(listed: Sequence[str]) -> Order:
        return Order({name: index for index, name in enumerate(listed)}, listed)

    if names and set(folders) <= set(names):
        return [in_order(names)]
    if classes is None:  # a classifier is still to be trained on them
        return [in_order(folders)]
    if classes == 1000 and set(folders) <= set(imagenet_classes()):
        return [Order(imagenet_classes(), names)]
    orders = []
    if all(re.fullmatch("[0-9]+", name) and int(name) < classes for name in folders):
        orders.append(Order({name: int(name) for name in folders}, names))
    if not names:
        # ImageFolder sorts 10 before 2, and Zebra before ant. People and file managers do not.
        for everything in (folders, [*map(str, range(classes))]):
            if len(everything) == classes and set(folders) <= set(everything):
                orders += in_order(sorted(everything)), in_order(sorted(everything, key=_natural))
    if not orders:
        raise InputError(
            f"Cannot tell which of the classifier's {classes} classes the {len(folders)} folders are, such "
            f"as {folders[0]}. List all the classes in its order with dataset.class_names=[a,b,…], or pass "
            "dataset.labelled=false to let its predictions stand in."
        )
    return orders


def _natural(name: str) -> list[int | str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name.casefold()))]
