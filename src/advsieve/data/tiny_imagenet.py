"""Tiny-ImageNet's official layout, packed or unpacked. Classes are numbered in sorted wnid order."""

from pathlib import Path, PurePosixPath

import torch

from advsieve.data.pictures import decode
from advsieve.data.source import Source
from advsieve.data.tree import FileTree, is_archive

SHAPE = (3, 64, 64)
URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"


def read_official(folder: Path) -> tuple[Source, Source] | None:
    unpacked = [folder] if (folder / "wnids.txt").is_file() else []
    found = unpacked or sorted(filter(is_archive, folder.glob("tiny-imagenet-200.*")))
    if not found:
        return None
    tree = FileTree(found[0])
    listing = min((name for name in tree.names if name.endswith("wnids.txt")), key=len, default=None)
    if listing is None:
        raise ValueError("wnids.txt is missing")
    root = listing.removesuffix("wnids.txt")
    annotations = [name for name in tree.names if name == f"{root}val/val_annotations.txt"]
    wnids, *tables = (text.decode("utf-8-sig") for text in tree.contents([listing, *annotations]))
    classes = {wnid: index for index, wnid in enumerate(sorted(wnids.split()))}
    annotated = dict(line.split()[:2] for table in tables for line in table.splitlines() if line.strip())

    def source(split: str) -> Source:
        names = [name for name in tree.pictures() if name.startswith(f"{root}{split}/")]
        labels = []
        for name in names:
            # `val/` is flat as it comes, and users often sort it into class folders.
            path = PurePosixPath(name.removeprefix(root))
            wnid = annotated.get(path.name, path.parts[1])
            if wnid not in classes:
                raise ValueError(f"{name} has no class in wnids.txt and val/val_annotations.txt")
            labels.append(classes[wnid])
        return Source(
            [name.removeprefix(root) for name in names],
            torch.tensor(labels),
            lambda positions: decode(tree.read([names[at] for at in positions]), len(positions), SHAPE),
            list(classes),
        )

    return source("train"), source("val")


def download(folder: Path) -> None:
    from torchvision.datasets.utils import download_url

    download_url(URL, folder, md5=_MD5)
