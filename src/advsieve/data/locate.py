"""Finding a public data set in `data_dir`, or downloading it."""

import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from advsieve.data import cifar10, mnist, tiny_imagenet
from advsieve.data.parquet import read_parquet
from advsieve.data.pictures import Shape
from advsieve.data.source import Source
from advsieve.data.tree import DAMAGE
from advsieve.errors import InputError
from advsieve.files import cache_folder

_DOWNLOAD_TIMEOUT = 30
_INNER_FOLDERS = ("raw", "data", "plaintext")


@dataclass(frozen=True)
class PublicSet:
    shape: Shape
    classes: int
    folders: tuple[str, ...]  # what users call its folder, in lower-case letters and digits
    files: str
    read_official: Callable[[Path], tuple[Source, Source] | None]
    download: Callable[[Path], None]


PUBLIC_SETS = {
    "mnist": PublicSet(
        mnist.SHAPE,
        10,
        ("mnist",),
        "train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, t10k-images-idx3-ubyte.gz and "
        "t10k-labels-idx1-ubyte.gz",
        mnist.read_official,
        mnist.download,
    ),
    "cifar10": PublicSet(
        cifar10.SHAPE,
        10,
        ("cifar10", "cifar10batchesbin", "cifar10batchespy", "cifar10python", "cifar10binary"),
        "cifar-10-python.tar.gz or cifar-10-binary.tar.gz",
        cifar10.read_official,
        cifar10.download,
    ),
    "tiny_imagenet": PublicSet(
        tiny_imagenet.SHAPE,
        200,
        ("tinyimagenet", "tinyimagenet200"),
        f"tiny-imagenet-200.zip (from {tiny_imagenet.URL})",
        tiny_imagenet.read_official,
        tiny_imagenet.download,
    ),
}


def open_public_set(name: str, data_dir: Path | None) -> tuple[Source, Source]:
    """The official train and test sets. Only a missing `data_dir` setting starts a download."""
    public, home = PUBLIC_SETS[name], cache_folder() / "data" / name
    needs = f"{public.files}, packed or unpacked, or Hugging Face's train and test Parquet files"
    if data_dir is None and not any(home.glob("*")):
        try:
            _download(public, home)
        except (OSError, RuntimeError, HTTPException) as error:
            raise InputError(
                f"Cannot download {name} ({str(error).splitlines()[0].rstrip(':')}). Put {needs} in {home}, "
                "or in a folder of your own and pass data_dir=FOLDER."
            ) from error
    where = data_dir or home
    for folder in _likely_folders(where.parent if where.is_file() else where, public.folders):
        with reading(name, folder):
            if found := public.read_official(folder) or read_parquet(folder, public.shape):
                for source in found:
                    if (
                        not len(source)
                        or not 0 <= source.labels.min() <= source.labels.max() < public.classes
                    ):
                        raise ValueError(
                            f"each split needs images with labels from 0 to {public.classes - 1}"
                        )
                return found
    raise InputError(
        f"There is no {name} in {where}. Put {needs} there, or leave data_dir out to download it."
    )


@contextmanager
def reading(name: str, where: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, *DAMAGE) as error:
        raise InputError(f"Cannot read {name} in {where}: {error}. Fetch those files again.") from error


def _likely_folders(folder: Path, names: tuple[str, ...], depth: int = 3) -> Iterator[Path]:
    """Folders named after the set come first, and others such as FashionMNIST/ are never entered."""
    children = {child: re.sub("[^a-z0-9]", "", child.name.lower()) for child in sorted(folder.glob("*/"))}
    for wanted in (names, _INNER_FOLDERS) if depth else ():
        for child in (child for child, name in children.items() if name in wanted):
            yield from _likely_folders(child, names, depth - 1)
    yield folder


def _download(public: PublicSet, home: Path) -> None:
    home.parent.mkdir(parents=True, exist_ok=True)
    # torchvision sets no timeout, and a broken-off download must not be taken for the data.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        with TemporaryDirectory(dir=home.parent) as scratch:
            public.download(Path(scratch) / "whole")
            (Path(scratch) / "whole").replace(home)
    finally:
        socket.setdefaulttimeout(timeout)
