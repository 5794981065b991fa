"""A folder, tar or zip, read in place as one list of files."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from advsieve.errors import InputError
from advsieve.pictures.decode import MAX_BYTES, open_file

# An archive may unpack to this many bytes, or to this many times its own size.
_FREE_BYTES, _MOST_EXPANSION = 2**28, 100
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
PICTURES = (
    ".jpeg",
    ".jpg",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
    ".jfif",
    ".jpe",
    ".avif",
    ".heic",
    ".heif",
    ".ppm",
    ".pgm",
)
# What the standard library raises on a truncated or corrupt file.
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES) and is_visible(path.name) and path.is_file()


def is_visible(name: str) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(name).parts)


def files_under(top: Path, hidden: bool = False) -> Iterator[str]:
    """Links to folders are followed, once each and never back up. With `hidden`, nothing is left out, and
    a folder that cannot be listed is given as if it were a file.
    """
    closed: list[OSError] = []
    visited = {top.resolve(), *top.resolve().parents}
    for folder, inner, files in os.walk(top, onerror=closed.append, followlinks=True):
        here, entered = Path(folder), []
        for name in sorted(name for name in inner if hidden or is_visible(name)):
            # A real folder is always entered, so that its files keep their own paths.
            if (target := (here / name).resolve()) not in visited or not (here / name).is_symlink():
                entered.append(name)
            visited.add(target)
        inner[:] = entered
        prefix = "" if here == top else f"{here.relative_to(top).as_posix()}/"
        yield from (prefix + name for name in files)
    for error in closed:
        if not hidden:
            raise error
        yield Path(error.filename).relative_to(top).as_posix()


class FileTree:
    """`names` holds the sorted relative paths of the files, less hidden ones."""

    def __init__(self, path: Path, only: str | None = None) -> None:
        """`only` is the one file of a folder to take."""
        self.path = path
        self._members: dict[str, tarfile.TarInfo] = {}
        if path.is_dir():
            names = [only] if only else list(files_under(path))
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            self._check_unpacked(sum(entry.file_size for entry in entries))
            names = [entry.filename for entry in entries]
        else:
            with tarfile.open(path) as tar:
                unpacked = 0
                for member in tar:
                    self._check_unpacked(unpacked := unpacked + tarfile.BLOCKSIZE + member.size)
                    if member.isfile():
                        self._members[member.name] = member
            names = list(self._members)
        self.names = sorted(filter(is_visible, names))

    def pictures(self) -> list[str]:
        return [name for name in self.names if name.lower().endswith(PICTURES)]

    def read(self, names: Sequence[str]) -> Iterator[tuple[int, str, bytes]]:
        """(position in `names`, full name, content), in the order that is quickest to read."""
        if self.path.is_dir():
            for row, name in enumerate(names):
                yield (
                    row,
                    f"{self.path}/{name}",
                    self._whole(name, open_file(self.path / name), (self.path / name).stat().st_size),
                )
        elif self._members:
            # A compressed tar can only be read forwards.
            with tarfile.open(self.path) as tar:
                for row, name in sorted(enumerate(names), key=lambda pair: self._members[pair[1]].offset):
                    yield (
                        row,
                        f"{self.path}/{name}",
                        self._whole(name, tar.extractfile(member := self._members[name]), member.size),
                    )
        else:
            with zipfile.ZipFile(self.path) as archive:
                for row, name in enumerate(names):
                    yield (
                        row,
                        f"{self.path}/{name}",
                        self._whole(name, archive.open(name), archive.getinfo(name).file_size),
                    )

    def contents(self, names: Sequence[str]) -> list[bytes]:
        return [content for _, _, content in sorted(self.read(names))]

    def _whole(self, name: str, file: Any, size: int) -> bytes:
        with file:
            if size > MAX_BYTES:
                raise InputError(f"{self.path}/{name} has more than {MAX_BYTES:,} bytes. Remove it.")
            return file.read(size)

    def _check_unpacked(self, size: int) -> None:
        if size > max(_FREE_BYTES, _MOST_EXPANSION * self.path.stat().st_size):
            raise InputError(
                f"{self.path} would unpack to over {_MOST_EXPANSION} times its size, which pictures do not. "
                "If you trust it, unpack it and give the folder."
            )
