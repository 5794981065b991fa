"""`advsieve purify`: cleaned copies, at each picture's own size."""

import os
import sys
import unicodedata
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from advsieve.bm3d.denoise import denoise
from advsieve.bm3d.profile import LAMBDA_PER_SIGMA
from advsieve.bm3d.strength import thresholds
from advsieve.cli.numbers import number
from advsieve.cli.pictures import UNREADABLE, find_files, open_guard, printable, progress
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.ops.devices import device_of
from advsieve.pictures.copies import Frame, Original, encode_copy, is_copy, read_original
from advsieve.purifiers import Purifier

_VALUES_AT_ONCE = 2**20
# Each write waits for the disk, and these wait together.
_WRITERS = 8
_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")

# From images to the filtered ones, and their N×C thresholds where those are known.
Filter = Callable[[Tensor], tuple[Tensor, Tensor]]


def run(options: Namespace) -> int:
    purifier, output = _purifier(options), _real(options.output)
    pictures = find_files(options.paths)
    if not any(_real(path).is_relative_to(output) for path in options.paths):
        # The copies from an earlier run, in a folder inside the one that was given.
        earlier = {path for path in pictures if _real(path).is_relative_to(output) and is_copy(path)}
        pictures = {path: name for path, name in pictures.items() if path not in earlier}
    copies = _copies(pictures, options.output)
    if not options.overwrite and (existing := [copy for copy in copies.values() if copy.exists()]):
        raise InputError(f"{existing[0]} exists already. Choose another --output, or add --overwrite.")
    estimating, written, lossy = options.guard is None and options.sigma == "auto", 0, 0
    with progress(len(copies)) as bar, torch.no_grad(), ThreadPoolExecutor(_WRITERS) as writers:

        def failed(error: object) -> None:
            bar.write(printable(error), sys.stderr)
            bar.update()

        for group in _groups(copies, failed):
            filtered, sigmas = _filtered(group, purifier)
            contents = (encode_copy(filtered[path], each.info) for path, each in group.items())
            written += len(list(writers.map(write_atomically, map(copies.__getitem__, group), contents)))
            if estimating:
                lines = (f"sigma {255 * sigmas[path]:5.1f}/255  {printable(path)}" for path in group)
                bar.write("\n".join(lines), sys.stdout)
                lossy += sum(each.format in _LOSSY for each in group.values())
            bar.update(len(group))
    print(f"Wrote {written:,} of {len(copies):,} pictures to {printable(options.output)}")
    if lossy:
        print(
            f"{lossy:,} were in a lossy format such as JPEG, which hides noise from the estimate. If they "
            "still look noisy, give a higher --sigma.",
            file=sys.stderr,
        )
    return 0 if written == len(copies) else UNREADABLE


def _groups(paths: Iterable[Path], failed: Callable[[InputError], None]) -> Iterator[dict[Path, Original]]:
    group: dict[Path, Original] = {}
    values = 0
    for path in paths:
        try:
            group[path] = read_original(path)
        except InputError as error:
            failed(error)
            continue
        values += sum(each.pixels.size for each in group[path].frames)
        if values >= _VALUES_AT_ONCE:
            yield group
            group, values = {}, 0
    if group:
        yield group


def _filtered(
    group: Mapping[Path, Original], purifier: Filter
) -> tuple[dict[Path, list[Frame]], dict[Path, float]]:
    """Each picture's frames and its luminance's σ. Small frames filter several times faster together."""
    frames = {path: list(each.frames) for path, each in group.items()}
    sigmas: dict[Path, float] = {}
    alike = defaultdict(list)
    for path, own in frames.items():
        for index, frame in enumerate(own):
            alike[frame.pixels.shape].append((path, index))
    for (height, width, channels), places in alike.items():
        size = max(1, _VALUES_AT_ONCE // (height * width * channels))
        for batch in (places[start : start + size] for start in range(0, len(places), size)):
            images, lam = purifier(torch.stack([frames[path][index].image() for path, index in batch]))
            for (path, index), image, own_lam in zip(batch, images, lam[:, 0].tolist(), strict=True):
                frames[path][index] = frames[path][index].showing(image)
                sigmas.setdefault(path, own_lam / LAMBDA_PER_SIGMA)
    return frames, sigmas


def _purifier(options: Namespace) -> Filter:
    if options.guard is None:
        if options.classifier or options.detector or options.purifier:
            raise InputError("Code of your own has no effect without --guard. Give both, or neither.")
        sigma = options.sigma if options.sigma == "auto" else number(options.sigma, "--sigma", ", or auto")
        thresholds(torch.rand(1, 1, 8, 8), None, sigma)  # refuses a bad level before any file is read
        return lambda images: (denoise(images, lam := thresholds(images, None, sigma)), lam)
    guard = open_guard(options)
    if not isinstance(purifier := guard.purifier, Purifier):
        raise InputError(f"The guard in {options.guard} has no purifier. Use --sigma instead.")
    device = device_of(guard, torch.device("cpu"))
    return lambda images: (purifier(images.to(device)).cpu(), torch.zeros(len(images), 1))


def _real(path: Path) -> Path:
    """`Path.resolve` raises on a link that leads to itself."""
    return Path(os.path.realpath(path))


def _copies(pictures: Mapping[Path, Path], output: Path) -> dict[Path, Path]:
    """A name for each copy that no input and no other copy has, even where case is ignored."""

    def key(path: Path) -> str:
        return unicodedata.normalize("NFC", str(_real(path))).casefold()

    taken, copies = set(map(key, pictures)), {}
    tries: Counter[str] = Counter()
    for path, name in pictures.items():
        plain = key(output / name.parent / f"{name.stem}.png")
        while path not in copies:
            tries[plain] += 1
            stem = name.stem if tries[plain] == 1 else f"{name.stem}-{tries[plain]}"
            if (free := key(copy := output / name.parent / f"{stem}.png")) not in taken:
                copies[path] = copy
                taken.add(free)
    return copies
