"""What the commands on pictures share: the files that the arguments name, and the guard."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from advsieve.data.tree import files_under
from advsieve.errors import InputError
from advsieve.guard.core import Guard
from advsieve.guard.saving import load, own_parts
from advsieve.nets.named import imported, own_classifier
from advsieve.pictures.decode import is_picture

UNREADABLE = 3
_CLUTTER = (".ds_store", ".localized", ".directory", ".gitkeep", ".keep", "thumbs.db", "desktop.ini")


def find_files(paths: Sequence[Path], own: Path | None = None) -> dict[Path, Path]:
    """Each file once, with its path inside the folder that was given.

    Whoever uploads a file may choose its name, so only system clutter and the command's `own` output are
    passed over, and only if they are no pictures.
    """

    def is_clutter(path: Path) -> bool:
        named = path.name.lower() in _CLUTTER or path.name.startswith("._")
        return (
            named or (own is not None and path.name == own.name and path.resolve() == own.resolve())
        ) and not is_picture(path)

    found: dict[Path, Path] = {}
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112, as Path.is_dir raises where it may not look
            inside = sorted(files_under(path, hidden=True))
            found |= {path / name: Path(name) for name in inside if not is_clutter(path / name)}
        else:
            found[path] = Path(path.name)
    if not found:
        raise InputError(
            f"There are no pictures in {', '.join(map(str, paths))}. Give pictures, or folders of them."
        )
    return found


def open_guard(options: Namespace) -> Guard:
    classes = {key: imported(name) for key in ("detector", "purifier") if (name := getattr(options, key))}
    # Without a warm-up, which a command that may flag nothing would only wait for.
    networks = {
        key: own_classifier(name) for key in ("classifier", "companion") if (name := getattr(options, key))
    }
    guard = load(options.guard, **networks, **classes)
    if unused := classes.keys() - own_parts(guard).keys():
        raise InputError(
            f"--{min(unused)} would have no effect: this guard has none of your own. Leave it out."
        )
    return guard.to("cuda" if torch.cuda.is_available() else "cpu")


def progress(count: int) -> tqdm:
    return tqdm(
        total=count, unit=" pictures", leave=False, delay=1, mininterval=0.2 if sys.stderr.isatty() else 30
    )


def printable(text: object) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
