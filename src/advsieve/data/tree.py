"""A folder, tar or zip, read in place as one list of files."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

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
    ".ppm",
    ".pgm",
)
# What the standard library raises on a truncated or corrupt file.
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES) and is_visible(path.name) and path.is_file()


def is_visible(name: str) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(name).parts)


def _files_under(top: Path) -> Iterator[str]:
    """Links to folders are followed, unless they lead back up."""

    def refuse(error: OSError) -> None:
        raise error

    for folder, inner, files in os.walk(top, onerror=refuse, followlinks=True):
        here = Path(folder)
        inner[:] = (
            name
            for name in inner
            if is_visible(name) and not here.resolve().is_relative_to((here / name).resolve())
        )
        prefix = "" if here == top else f"{here.relative_to(top).as_posix()}/"
        yield from (prefix + name for name in files)


class FileTree:
    """`names` holds the sorted relative paths of the files, less hidden ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, tarfile.TarInfo] = {}
        if path.is_dir():
            names = list(_files_under(path))
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        else:
            with tarfile.open(path) as tar:
                self._members = {member.name: member for member in tar if member.isfile()}
            names = list(self._members)
        self.names = sorted(filter(is_visible, names))

    def pictures(self) -> list[str]:
        return [name for name in self.names if name.lower().endswith(PICTURES)]

    def read(self, names: Sequence[str]) -> Iterator[tuple[int, str, bytes]]:
        """(position in `names`, full name, content), in the order that is quickest to read."""
        if self.path.is_dir():
            for row, name in enumerate(names):
                yield row, f"{self.path}/{name}", (self.path / name).read_bytes()
        elif self._members:
            # A compressed tar can only be read forwards.
            with tarfile.open(self.path) as tar:
                for row, name in sorted(enumerate(names), key=lambda pair: self._members[pair[1]].offset):
                    yield row, f"{self.path}/{name}", tar.extractfile(self._members[name]).read()  # type: ignore[union-attr]
        else:
            with zipfile.ZipFile(self.path) as archive:
                for row, name in enumerate(names):
                    yield row, f"{self.path}/{name}", archive.read(name)

    def contents(self, names: Sequence[str]) -> list[bytes]:
        return [content for _, _, content in sorted(self.read(names))]
