"""What `scan` and `purify` share: the pictures that the arguments name, and the guard."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from advsieve import bundle
from advsieve.data.tree import FileTree
from advsieve.errors import InputError
from advsieve.guard import Guard
from advsieve.stages.given import own_classifier

UNREADABLE = 3


def find_pictures(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each picture once, with its path inside the folder that was given. A named file is always tried."""
    found: dict[Path, Path] = {}
    for path in paths:
        inside = FileTree(path).pictures() if path.is_dir() else None
        found |= {path: Path(path.name)} if inside is None else {path / name: Path(name) for name in inside}
    if not found:
        raise InputError(
            f"There are no pictures in {', '.join(map(str, paths))}. Give pictures, or folders of them."
        )
    return found


def open_guard(options: Namespace) -> Guard:
    guard = bundle.load(options.guard, own_classifier(options.classifier) if options.classifier else None)
    return guard.to("cuda" if torch.cuda.is_available() else "cpu")


def progress(count: int) -> tqdm:
    return tqdm(
        total=count, unit=" pictures", leave=False, delay=1, mininterval=0.2 if sys.stderr.isatty() else 30
    )


def printable(text: object) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
