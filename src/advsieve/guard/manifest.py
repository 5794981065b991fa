"""The two files of a saved guard. They are read and written without torch."""

import json
import re
from pathlib import Path
from typing import Any

from advsieve.errors import InputError
from advsieve.files import write_atomically

FORMAT_VERSION = 3
MANIFEST = "guard.json"
_WEIGHTS_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def write(manifest: dict[str, Any], weights: bytes, folder: Path) -> None:
    text = json.dumps(manifest, indent=2) + "\n"
    # Only the replaced guard's weights are removed: any others may belong to a run that is saving now.
    before = (folder / MANIFEST).read_text("utf-8", "replace") if (folder / MANIFEST).is_file() else ""
    write_atomically(folder / manifest["weights"], weights)
    write_atomically(folder / MANIFEST, text)
    for name in set(_WEIGHTS_NAME.findall(before)) - {manifest["weights"]}:
        (folder / name).unlink(missing_ok=True)


def read_manifest(folder: str | Path) -> dict[str, Any]:
    path = Path(folder) / MANIFEST
    if not path.is_file():
        inner = Path(folder) / "guard"
        mend = (
            f"Use {inner}." if (inner / MANIFEST).is_file() else "Make one with: python train.py dataset=NAME"
        )
        raise InputError(f"There is no guard in {folder}: {MANIFEST} is missing. {mend}")
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST}: {error!r}") from error
    if newer:
        raise InputError(
            f"The guard in {folder} has format version {manifest['format_version']}, and this advsieve "
            f"reads up to {FORMAT_VERSION}. Upgrade advsieve."
        )
    return manifest


def damaged(folder: str | Path, cause: str) -> InputError:
    return InputError(
        f"The guard in {folder} is damaged ({cause.rstrip('.')}). Restore it from a copy, or train it again."
    )
