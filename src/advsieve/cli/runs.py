"""An output folder that holds an earlier run. Nothing in it is lost."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from advsieve.cli.settings import TrainSettings
from advsieve.errors import InputError
from advsieve.files import REPORT_FILES, set_aside, write_atomically
from advsieve.guard.manifest import MANIFEST, read_manifest, write
from advsieve.guard.provenance import Provenance

_RECORD = "training.json"
# These do not make it another guard.
_INCIDENTAL = ("output_dir", "overwrite", "logger", "trainer")


def essential(settings: TrainSettings) -> dict[str, Any]:
    kept = {key: value for key, value in settings.plain().items() if key not in _INCIDENTAL}
    return json.loads(json.dumps(kept | {"trainer": settings.trainer.model_extra}))


def check_unused(folder: Path, settings: TrainSettings) -> None:
    """Refuse to train into a folder whose guard was made with other settings."""
    if settings.overwrite or not (folder / "guard" / MANIFEST).exists():
        return
    before = {}
    with suppress(OSError, ValueError, KeyError):
        before = json.loads((folder / _RECORD).read_bytes())["settings"]
    if before != (now := essential(settings)):
        changed = [key for key in now if before and before.get(key) != now[key]]
        raise InputError(
            f"{folder} holds a guard that was trained with other settings"
            + f" ({', '.join(changed)})" * bool(changed)
            + ". Choose another output_dir, or add overwrite=true."
        )


def save_run(manifest: dict[str, Any], weights: bytes, folder: Path, settings: TrainSettings) -> None:
    """Another guard that is in the folder goes to `previous/`, with the reports that describe it."""
    saved = folder / "guard"
    if (saved / MANIFEST).is_file():
        earlier = None
        with suppress(InputError):
            earlier = read_manifest(saved)
        if json.dumps(earlier) != json.dumps(manifest):
            # A copy, so that the folder has a whole guard at every moment.
            kept = set_aside(folder, REPORT_FILES)
            shutil.copytree(saved, kept / "guard")
            with suppress(FileNotFoundError):
                shutil.copy2(folder / _RECORD, kept)
            print(f"The guard that was there is kept in {kept}")
    record = Provenance.from_about(manifest["about"]).about(lists=False)
    write_atomically(
        folder / _RECORD, json.dumps(record | {"settings": essential(settings)}, indent=2) + "\n"
    )
    write(manifest, weights, saved)
