"""`advsieve export`: a guard as an ONNX model."""

from argparse import Namespace

from advsieve.cli.pictures import open_guard
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.guard.export import to_onnx


def run(options: Namespace) -> int:
    if options.output.suffix.lower() != ".onnx":
        raise InputError(f"{options.output} would be an ONNX model. End its name with .onnx.")
    guard = open_guard(options).cpu()
    write_atomically(options.output, to_onnx(guard))
    print(
        f"Wrote {options.output}. It takes `images`, N×{'×'.join(map(str, guard.image_shape or ()))} "
        "floats in [0, 1], and gives `label`, `score` and `flagged`.\n"
        "Left out: repair, so a flagged image's label is not to be trusted; p-values and evidence; and "
        f"reading pictures, which must be {guard.preprocessing}."
    )
    return 0
