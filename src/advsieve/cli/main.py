"""The `advsieve` command. Nothing heavy is imported until the arguments make sense."""

import argparse
import ctypes
import io
import os
import platform
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from advsieve.errors import InputError

_SCAN_STATUS = (
    "exit status: 0 nothing was flagged, 1 something was, 2 the command failed, 3 a file was not judged"
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="advsieve", description="Catch adversarial images, repair them, and measure how well that works."
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("train", help="fit and save a guard; takes KEY=VALUE settings")
    commands.add_parser("evaluate", help="attack a guard and report how it does; takes KEY=VALUE settings")

    scan = commands.add_parser("scan", help="give a verdict on each picture", epilog=_SCAN_STATUS)
    scan.add_argument("--guard", type=Path, required=True, metavar="DIR")
    scan.add_argument("--output", type=Path, metavar="FILE", help="also write a .csv or .jsonl file")
    purify = commands.add_parser("purify", help="write cleaned copies as PNG")
    purify.add_argument("--output", type=Path, required=True, metavar="DIR")
    purify.add_argument("--overwrite", action="store_true", help="replace earlier copies, but never an input")
    strength = purify.add_mutually_exclusive_group()
    strength.add_argument("--guard", type=Path, metavar="DIR", help="filter as this guard's purifier does")
    strength.add_argument(
        "--sigma", default="auto", metavar="S", help="the noise level, such as 10/255 (default: auto)"
    )
    for each in (scan, purify):
        each.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="pictures, or folders of them")
        each.add_argument(
            "--classifier", metavar="MODULE:FACTORY", help="makes your own network, if the guard has one"
        )
        for part in ("detector", "purifier"):
            each.add_argument(
                f"--{part}", metavar="MODULE:CLASS", help=f"your own {part}, if the guard has one"
            )

    cache = commands.add_parser("cache", help="show the size of the stage cache")
    cache.add_argument("--clear", action="store_true", help="empty it; guards and downloaded data stay")
    dashboard = commands.add_parser("dashboard", help="publish the two dashboards to your W&B project")
    dashboard.add_argument("--entity", required=True)
    dashboard.add_argument("--project", default="advsieve")
    return top


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] in (["train"], ["evaluate"]):
        launch(arguments[0], arguments[1:])
        return
    options = parser().parse_args(arguments)
    with _reporting("Interrupted."):
        try:
            status = import_module(f"advsieve.cli.{options.command}").run(options)
        except (InputError, OSError):
            raise
        except (Exception, SystemExit):
            # Python would exit with 1, which means "flagged".
            traceback.print_exc()
            status = 2
        sys.exit(status)


def launch(command: str, arguments: list[str]) -> None:
    from advsieve.cli.launch import run_with_hydra

    with _reporting("Interrupted. The same command carries on from here."):
        run_with_hydra(command, arguments)


def stop(error: Exception) -> NoReturn:
    mend = ". Check the path, its permissions and the free space." if isinstance(error, OSError) else ""
    print(f"error: {error}{mend}", file=sys.stderr)
    sys.exit(2)


@contextmanager
def _reporting(interrupted: str) -> Iterator[None]:
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        stop(error)
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        sys.exit(130)


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back at once. Faulting them in again nearly doubles a CNN's CPU time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**26)
