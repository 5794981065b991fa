"""ImageNet photos in wnid folders, or in tars or zips of them."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

from advsieve.data.pictures import preprocessed
from advsieve.data.source import Source
from advsieve.data.tree import FileTree, is_archive
from advsieve.errors import InputError
from advsieve.pictures.preprocessing import Preprocessing

SHAPE = (3, 224, 224)
# A folder, or an archive of one class.
_WNID = re.compile(r"(?<=/)(n\d{8})(?:\.[a-z.]+)?(?=/)")


@cache
def imagenet_classes() -> dict[str, int]:
    from timm.data import ImageNetInfo  # slow to import

    return {wnid: index for index, wnid in enumerate(ImageNetInfo().label_names())}


def imagenet_names() -> list[str]:
    from timm.data import ImageNetInfo  # slow to import

    return [name.partition(",")[0] for name in ImageNetInfo().label_descriptions()]


def read_folders(path: Path, preprocessing: Preprocessing) -> Source:
    """Labels are ImageNet's own indices, whichever classes are present."""
    classes = imagenet_classes()
    for wanted in ("imagenet", "val"):
        inner = (child for child in path.glob("*") if child.name.lower() == wanted and child.is_dir())
        path = next(inner, path)
    # By wnid and file name, so that an archive beside its unpacked copy counts once.
    found: dict[str, tuple[FileTree, str]] = {}
    for tree in map(FileTree, [*sorted(filter(is_archive, path.glob("*"))), path]):
        for name in tree.pictures():
            if wnids := _WNID.findall(f"/{tree.path.name}/{name}"):
                if wnids[-1] not in classes:
                    raise InputError(
                        f"{wnids[-1]} in {tree.path} is not an ImageNet-1k class. Remove or rename it."
                    )
                found[f"{wnids[-1]}/{Path(name).name}"] = tree, name
    if not found:
        raise InputError(
            f"There are no ImageNet pictures in {path}. Put them in a folder per class, such as "
            "n01440764/picture.JPEG, or in tars of such folders."
        )
    names = sorted(found)

    def files(positions: list[int]) -> Iterator[tuple[int, str, bytes]]:
        by_tree: dict[FileTree, list[tuple[int, str]]] = {}
        for row, at in enumerate(positions):
            tree, name = found[names[at]]
            by_tree.setdefault(tree, []).append((row, name))
        for tree, wanted in by_tree.items():
            for index, name, content in tree.read([name for _, name in wanted]):
                yield wanted[index][0], name, content

    labels = torch.tensor([classes[name.partition("/")[0]] for name in names])
    return Source(
        names,
        labels,
        lambda positions: preprocessed(files(positions), len(positions), preprocessing),
        imagenet_names(),
    )
