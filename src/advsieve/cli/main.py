"""`advsieve train` and `advsieve evaluate`. Nothing heavy is imported until the arguments make sense."""

import ctypes
import platform
import sys

from advsieve.errors import InputError

USAGE = """\
usage: advsieve train    [dataset=mnist5k|mnist|cifar10|tiny_imagenet] [KEY=VALUE ...]
       advsieve evaluate [detector=shuffle|nss] [dataset=NAME] [guard=DIR] [KEY=VALUE ...]

train     trains a classifier and its guard, and saves the guard
evaluate  attacks test images, and reports how the guard does

Add --help after a command to see all of its settings."""


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command in ("-h", "--help"):
        print(USAGE)
    elif command in ("train", "evaluate"):
        launch(command, sys.argv[2:])
    else:
        print(USAGE, file=sys.stderr)
        sys.exit(2)


def launch(command: str, arguments: list[str]) -> None:
    from advsieve.cli.launch import run_with_hydra, stop

    keep_freed_memory()
    try:
        run_with_hydra(command, arguments)
    except (InputError, OSError) as error:
        stop(error)
    except KeyboardInterrupt:
        print("Interrupted. The same command reuses the finished stages.", file=sys.stderr)
        sys.exit(130)


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back at once. Faulting them in again nearly doubles a CNN's CPU time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**26)
