"""Where things are kept, and writing files so that a reader sees the old one or the whole new one."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

REPORT_FILES = ("report.html", "tables.json", "metrics.json", "images.csv", "votes.csv")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "advsieve"


@contextmanager
def replacing(path: Path, binary: bool = False) -> Iterator[IO[Any]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    # File names can hold bytes that are not UTF-8.
    text: dict[str, Any] = (
        {} if binary else {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    )
    try:
        with partial.open("wb" if binary else "w", **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path, isinstance(content, bytes)) as file:
        file.write(content)


def set_aside(folder: Path, names: Iterable[str]) -> Path:
    """Move those of the files that exist into a new `previous/NUMBER`, and return that."""
    (previous := folder / "previous").mkdir(exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (kept := previous / str(number)).mkdir()
            break
    for name in names:
        with suppress(FileNotFoundError):
            (folder / name).rename(kept / name)
    return kept
