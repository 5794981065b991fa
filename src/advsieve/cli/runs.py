"""An output folder that holds an earlier run. Nothing in it is lost."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from advsieve import bundle
from advsieve.errors import InputError
from advsieve.files import set_aside, write_atomically
from advsieve.guard import Guard
from advsieve.report.publish import REPORT_FILES

_RECORD = "training.json"
# These do not make it another guard.
_INCIDENTAL = ("output_dir", "overwrite", "logger", "trainer")


def essential(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({key: value for key, value in values.items() if key not in _INCIDENTAL}))


def check_unused(folder: Path, values: dict[str, Any]) -> None:
    """Refuse to train into a folder whose guard was made with other settings."""
    if values["overwrite"] is True or not (folder / "guard" / bundle.MANIFEST).exists():
        return
    before = {}
    with suppress(OSError, ValueError, KeyError):
        before = json.loads((folder / _RECORD).read_bytes())["settings"]
    if before != (now := essential(values)):
        changed = [key for key in now if before and before.get(key) != now[key]]
        raise InputError(
            f"{folder} holds a guard that was trained with other settings"
            + f" ({', '.join(changed)})" * bool(changed)
            + ". Choose another output_dir, or add overwrite=true."
        )


def save_run(guard: Guard, folder: Path, values: dict[str, Any]) -> None:
    """Another guard that is in the folder goes to `previous/`, with the reports that describe it."""
    manifest, weights = bundle.encoded(guard)
    saved = folder / "guard"
    if (saved / bundle.MANIFEST).is_file():
        earlier = None
        with suppress(InputError):
            earlier = bundle.read_manifest(saved)
        if json.dumps(earlier) != json.dumps(manifest):
            # A copy, so that the folder has a whole guard at every moment.
            kept = set_aside(folder, REPORT_FILES)
            shutil.copytree(saved, kept / "guard")
            with suppress(FileNotFoundError):
                shutil.copy2(folder / _RECORD, kept)
            print(f"The guard that was there is kept in {kept}")
    record = {key: value for key, value in guard.about.items() if key not in ("fitted_on", "class_names")}
    write_atomically(folder / _RECORD, json.dumps(record | {"settings": essential(values)}, indent=2) + "\n")
    bundle.write(manifest, weights, saved)
