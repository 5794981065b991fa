"""`advsieve purify`: cleaned copies, at each picture's own size."""

import sys
import unicodedata
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.strength import thresholds
from advsieve.cli.pictures import UNREADABLE, find_pictures, open_guard, printable, progress
from advsieve.cli.section import fraction
from advsieve.data.pictures import conformed
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.images import as_images, encode_image, read_image
from advsieve.purifiers.adaptive_bm3d import AdaptiveBm3d

_VALUES_AT_ONCE = 2**20
# Each write waits for the disk, and these wait together.
_WRITERS = 8


def run(options: Namespace) -> int:
    purifier, output = _purifier(options), options.output.resolve()
    pictures = find_pictures(options.paths)
    if not any(path.resolve().is_relative_to(output) for path in options.paths):
        # The copies from an earlier run, in a folder inside the one that was given.
        pictures = {
            path: name for path, name in pictures.items() if not path.resolve().is_relative_to(output)
        }
    copies = _copies(pictures, options.output)
    if not options.overwrite and (existing := [copy for copy in copies.values() if copy.exists()]):
        raise InputError(f"{existing[0]} exists already. Choose another --output, or add --overwrite.")
    with progress(len(copies)) as bar, torch.no_grad(), ThreadPoolExecutor(_WRITERS) as writers:

        def unreadable(error: InputError) -> None:
            bar.write(printable(error), sys.stderr)
            bar.update()

        written = 0
        for batch in _batches(copies, unreadable):
            contents = (encode_image(each, "PNG") for each in purifier(torch.stack(list(batch.values()))))
            written += len(list(writers.map(write_atomically, map(copies.__getitem__, batch), contents)))
            bar.update(len(batch))
    print(f"Wrote {written:,} of {len(copies):,} pictures to {printable(options.output)}")
    return 0 if written == len(copies) else UNREADABLE


def _batches(paths: Iterable[Path], unreadable: Callable[[InputError], None]) -> Iterator[dict[Path, Tensor]]:
    """Pictures of one shape at a time, as small ones filter several times faster together."""
    waiting: dict[torch.Size, dict[Path, Tensor]] = {}
    values = 0
    for path in paths:
        try:
            image = _checked(path)
        except InputError as error:
            unreadable(error)
            continue
        waiting.setdefault(image.shape, {})[path] = image
        values += image.numel()
        if values >= _VALUES_AT_ONCE:
            yield from waiting.values()
            waiting, values = {}, 0
    yield from waiting.values()


def _checked(path: Path) -> Tensor:
    """A float picture can hold any values, and must not spoil its batch."""
    image = read_image(path)
    try:
        return as_images(image[None])[0]
    except InputError as error:
        raise InputError(f"Cannot purify {path}. {error}") from error


def _purifier(options: Namespace) -> Callable[[Tensor], Tensor]:
    if options.guard is None:
        try:
            sigma = options.sigma if options.sigma == "auto" else fraction(options.sigma)
        except ValueError as error:
            raise InputError(f"Cannot use --sigma {options.sigma}: {error}, or auto.") from error
        thresholds(torch.rand(1, 1, 8, 8), None, sigma)  # refuses a bad level before any file is read
        return lambda images: denoise(images, sigma=sigma)
    guard = open_guard(options)
    if not isinstance(purifier := guard.purifier, AdaptiveBm3d):
        raise InputError(f"The guard in {options.guard} has no purifier. Use --sigma instead.")
    channels, gain = (guard.image_shape or [3])[0], guard.about.get("file_gain", 1)

    def purified(images: Tensor) -> Tensor:
        # A grey guard's one λ serves every channel of a colour picture, and the other way round.
        lam = purifier.thresholds(
            torch.stack([conformed(each, (channels, *each.shape[1:])) for each in images])
        )
        return purifier.apply_thresholds(images, gain * lam[:, : images.shape[1]])

    return purified


def _copies(pictures: Mapping[Path, Path], output: Path) -> dict[Path, Path]:
    """A name for each copy that no input and no other copy has, even where case is ignored."""

    def key(path: Path) -> str:
        return unicodedata.normalize("NFC", str(path.resolve())).casefold()

    taken, copies = set(map(key, pictures)), {}
    for path, name in pictures.items():
        stems = (name.stem if number == 1 else f"{name.stem}-{number}" for number in count(1))
        copies[path] = next(
            copy for stem in stems if key(copy := output / name.parent / f"{stem}.png") not in taken
        )
        taken.add(key(copies[path]))
    return copies
