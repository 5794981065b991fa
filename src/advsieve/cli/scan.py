"""`advsieve scan`: a verdict for each picture, as they come."""

import csv
import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.cli.pictures import UNREADABLE, find_pictures, open_guard, printable, progress
from advsieve.data.pictures import conformed
from advsieve.errors import InputError
from advsieve.files import replacing
from advsieve.guard import Guard
from advsieve.images import read_image, to_uint8

_PIXELS_AT_ONCE = 2**19
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")


class Row(NamedTuple):
    file: str
    label: int | None = None
    class_name: str = ""
    score: float | None = None
    flagged: bool | None = None
    resized: bool | None = None
    error: str = ""


def run(options: Namespace) -> int:
    if options.output and options.output.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
        raise InputError(f"Cannot tell the format of {options.output}. End its name with .csv or .jsonl.")
    paths, guard = list(find_pictures(options.paths)), open_guard(options)
    counts: Counter[str] = Counter()
    with _writer(options.output) as write, progress(len(paths)) as bar:
        print(f"{'verdict':10} {'score':>8} {'label':>5}  {'class':20} file")
        for rows in scan(guard, paths):
            write(rows)
            bar.write("\n".join(map(_line, rows)), sys.stdout)
            bar.update(len(rows))
            counts.update(key for row in rows for key in ("flagged", "error", "resized") if getattr(row, key))
    print(
        f"{counts['flagged']:,} of {len(paths):,} flagged, {counts['error']:,} unreadable.", file=sys.stderr
    )
    if counts["resized"]:
        print(
            f"{counts['resized']:,} were resized for the guard, which weakens attacks and their "
            "traces alike.",
            file=sys.stderr,
        )
    return UNREADABLE if counts["error"] else int(counts["flagged"] > 0)


def scan(guard: Guard, paths: Sequence[Path]) -> Iterator[list[Row]]:
    """Rows in order, a batch at a time."""
    shape, names = guard.image_shape, guard.about.get("class_names") or []
    at_once = max(1, _PIXELS_AT_ONCE // (shape[1] * shape[2])) if shape else 1
    for start in range(0, len(paths), at_once):
        rows: list[Row] = []
        images: dict[int, Tensor] = {}
        for path in paths[start : start + at_once]:
            try:
                image = read_image(path)
            except InputError as error:
                rows.append(Row(str(path), error=str(error)))
                continue
            images[len(rows)] = conformed(image, shape or image.shape)
            rows.append(Row(str(path), resized=images[len(rows)].shape[1:] != image.shape[1:]))
        if images:
            verdict = guard(to_uint8(torch.stack(list(images.values()))))
            for row, label, score, flagged in zip(images, *(each.tolist() for each in verdict), strict=True):
                name = str(names[label] if label < len(names) else label)
                rows[row] = rows[row]._replace(label=label, class_name=name, score=score, flagged=flagged)
        yield rows


def _line(row: Row) -> str:
    if row.error:
        return f"{'unreadable':47} {printable(row.error)}"
    verdict, name = "FLAGGED" if row.flagged else "passed", printable(row.class_name)
    return f"{verdict:10} {row.score:8.3f} {row.label:5}  {name:20.20} {printable(row.file)}"


@contextmanager
def _writer(path: Path | None) -> Iterator[Callable[[list[Row]], object]]:
    if path is None:
        yield lambda rows: None
        return
    with replacing(path) as file:
        if path.suffix.lower() == ".csv":
            (table := csv.writer(file)).writerow(Row._fields)
            yield lambda rows: table.writerows(map(_cells, rows))
        else:
            yield lambda rows: file.writelines(json.dumps(row._asdict()) + "\n" for row in rows)


def _cells(row: Row) -> list[object]:
    """Flags as 0 or 1, and names that a spreadsheet cannot take for formulas. A path stays a valid one."""
    file = "./" * row.file.startswith(_FORMULA_STARTS) + row.file
    name = "'" * row.class_name.startswith(_FORMULA_STARTS) + row.class_name
    return [
        int(each) if isinstance(each, bool) else each for each in row._replace(file=file, class_name=name)
    ]
