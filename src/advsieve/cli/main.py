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

_AUDIT_STATUS = (
    "exit status: 0 done, 1 above --fail-above or a failed check could hide errors, 2 the command failed"
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="advsieve", description="Catch adversarial images, repair them, and measure how well that works."
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    audit = commands.add_parser("audit", help="say how vulnerable a model or guard is", epilog=_AUDIT_STATUS)
    audit.add_argument("--guard", type=Path, metavar="DIR")
    audit.add_argument("--weights", type=Path, metavar="FILE", help="for --classifier")
    audit.add_argument("--eps", metavar="E", help="the budget (default: the guard's own, or 8/255)")
    audit.add_argument("--norm", choices=["linf", "l2"], default="linf")
    audit.add_argument(
        "--fail-above", metavar="RATE", help="the most undetected errors to allow, such as 0.1"
    )
    audit.add_argument(
        "--output", type=Path, metavar="DIR", help="for the report (default: in outputs/audit)"
    )
    audit.add_argument(
        "--limit", type=int, metavar="N", help="pictures (default: 100 photos, or 1,000 small ones)"
    )
    audit.add_argument(
        "--queries", type=int, metavar="N", help="for each image (default: 50, or 1,000 if small)"
    )
    audit.add_argument("--substitute", metavar="NAME", help="another network, to transfer attacks from")
    audit.add_argument(
        "--unlabelled", action="store_true", help="let the model's labels stand in for the folders"
    )
    audit.add_argument("--class-names", nargs="+", metavar="NAME", help="all of them, in the model's order")
    audit.add_argument("--size", type=int, help="of the crop that your own model takes")
    audit.add_argument("--resize", metavar="SIDE", help="the short side before that crop, or stretch")
    for key in ("mean", "std"):
        audit.add_argument(
            f"--{key}", type=float, nargs="+", help="if your own model expects normalised images"
        )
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
    calibrate = commands.add_parser("calibrate", help="set a guard's false-alarm rate from clean pictures")
    calibrate.add_argument("--false-alarm", default="0.02", metavar="RATE", help="(default: 0.02)")
    export = commands.add_parser("export", help="write a guard's label, score and flag as an ONNX model")
    for each, kind in ((calibrate, "DIR"), (export, "FILE")):
        each.add_argument("--guard", type=Path, required=True, metavar="DIR")
        each.add_argument("--output", type=Path, required=True, metavar=kind)
    for each in (audit, scan, purify, calibrate):
        each.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="pictures, or folders of them")
    audit.add_argument(
        "--classifier", metavar="NAME", help="a timm, torchvision or Hugging Face model, or MODULE:FACTORY"
    )
    for each in (audit, scan, purify, calibrate, export):
        for network in ("classifier", "companion")[each is audit :]:
            each.add_argument(
                f"--{network}",
                metavar="MODULE:FACTORY",
                help=f"makes your own {network}, if the guard has one",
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
        except InputError, OSError:
            raise
        except Exception, SystemExit:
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
