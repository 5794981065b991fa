"""`advsieve scan`: a verdict for each picture, as they come."""

import csv
import json
import math
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from advsieve.cli.pictures import UNREADABLE, find_files, open_guard, printable, progress
from advsieve.errors import InputError
from advsieve.files import replacing
from advsieve.guard.core import Guard
from advsieve.guard.verdict import Judgement
from advsieve.metrics import rate
from advsieve.nets.adapter import NO_LABEL
from advsieve.pictures.views import Views, in_groups, views_of

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")
_LINE = "{:10} {:>8} {:>5}  {:20.20} {:>6} {:>5}  {:14.14} {}"


class Row(NamedTuple):
    file: str
    label: int | None = None
    class_name: str = ""
    score: float | None = None
    flagged: bool | None = None
    resized: bool | None = None
    error: str = ""
    reason: str = ""
    p_value: float | None = None
    classifier_label: int | None = None
    evidence: str = ""


def run(options: Namespace) -> int:
    if options.output and options.output.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
        raise InputError(f"Cannot tell the format of {options.output}. End its name with .csv or .jsonl.")
    paths, guard = list(find_files(options.paths, options.output)), open_guard(options)
    counts: Counter[str] = Counter()
    with _writer(options.output) as write, progress(len(paths)) as bar:
        print(_LINE.format("verdict", "score", "label", "class", "p", "bare", "evidence", "file"))
        for rows in scan(guard, paths):
            write(rows)
            bar.write("\n".join(map(_line, rows)), sys.stdout)
            bar.update(len(rows))
            counts.update(key for row in rows for key in ("flagged", "error", "resized") if getattr(row, key))
    print(
        f"{counts['flagged']:,} of {len(paths):,} flagged, {counts['error']:,} unreadable.", file=sys.stderr
    )
    if counts["resized"]:
        print(f"{counts['resized']:,} were {guard.preprocessing}.", file=sys.stderr)
    if excess := _excess(counts["flagged"], len(paths) - counts["error"], guard.provenance.false_alarm):
        print(excess, file=sys.stderr)
    return UNREADABLE if counts["error"] else int(counts["flagged"] > 0)


def _excess(flagged: int, judged: int, false_alarm: float | None) -> str | None:
    """A threshold is itself an estimate, so only well over twice the rate counts."""
    share = rate(torch.arange(judged) < flagged)
    if false_alarm is None or flagged < 3 or (share.low or 0) <= 2 * false_alarm:
        return None
    return (
        f"That is {share.value:.0%}, far more than the {100 * false_alarm:g}% false alarms that the guard "
        "was set for. Either these are attacked, or they are unlike its clean pictures; for that, see "
        "advsieve calibrate."
    )


def scan(guard: Guard, paths: Sequence[Path]) -> Iterator[list[Row]]:
    """Rows in order, a batch at a time."""
    names, files = guard.provenance.class_names, map(str, paths)
    groups: Iterator[list[Views | str]] = in_groups(_read(guard, path) for path in paths)
    for group in groups:
        judged = iter(_judged(guard, [each for each in group if isinstance(each, Views)]))
        rows = []
        for views, file in zip(group, files, strict=False):
            found = views if isinstance(views, str) else next(judged)
            if isinstance(found, str) or isinstance(views, str):
                rows.append(Row(file, error=str(found)))
                continue
            label = found.label
            name = "" if label == NO_LABEL else str(names[label] if label < len(names) else label)
            numbers: dict[str, Any] = {
                key: None for key in ("score", "p_value") if math.isnan(getattr(found, key))
            }
            rows.append(Row(file, class_name=name, resized=views.resized, **found._asdict() | numbers))
        yield rows


def _read(guard: Guard, path: Path) -> Views | str:
    try:
        return views_of(path, guard.preprocessing, str(path))
    except InputError as error:
        return str(error)


def _judged(guard: Guard, pictures: list[Views]) -> list[Judgement | str]:
    """A picture that the user's network fails on must not cost the others their verdicts."""
    try:
        return [*guard.judge(pictures)]
    except Exception as error:
        if len(pictures) == 1:
            return [f"The guard fails on it: {type(error).__name__}: {error}"]
    return [_judged(guard, [each])[0] for each in pictures]


def _line(row: Row) -> str:
    if row.error:
        text = row.error if row.file in row.error else f"{row.file}: {row.error}"
        return f"{'unreadable':76} {printable(text)}"
    verdict, name = "FLAGGED" if row.flagged else "passed", printable(row.class_name)
    score, p_value = (
        "nan" if row.score is None else f"{row.score:.3f}",
        f"{row.p_value:.4f}" if row.p_value else "",
    )
    file = printable(row.file) + f"  ({row.reason})" * bool(row.reason)
    return _LINE.format(verdict, score, row.label, name, p_value, row.classifier_label, row.evidence, file)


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
    name, error = ("'" * each.startswith(_FORMULA_STARTS) + each for each in (row.class_name, row.error))
    return [
        int(each) if isinstance(each, bool) else each
        for each in row._replace(file=file, class_name=name, error=error)
    ]
