"""What both commands set up: the runtime, the logs, and the record of the latest guard."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from torch import Tensor

from advsieve.cli.build import instantiated
from advsieve.cli.overrides import refuse_unused
from advsieve.cli.settings import Settings
from advsieve.errors import InputError
from advsieve.files import cache_folder, write_atomically
from advsieve.guard.manifest import MANIFEST
from advsieve.loops.runtime import Runtime
from advsieve.loops.store import Store, fingerprint
from advsieve.report.logs import Logs

_PLAIN_PATH = re.compile(r"='([\w/.-]+)'$")


def runtime_of(settings: Settings) -> Runtime:
    trainer = settings.trainer
    refuse_unused(
        dict.fromkeys(
            ["trainer.limit_test_batches", "trainer.inference_mode"],
            "the evaluation loop sets it; see limit=",
        )
    )
    own = (trainer.model_extra or {}) | {"callbacks": list(settings.callbacks.values())}

    def options() -> dict[str, Any]:
        return instantiated(own) | {"devices": trainer.devices, "num_nodes": trainer.num_nodes}

    return Runtime(
        instantiated(trainer.accelerator), options, own, trainer.precision, trainer.progress, settings.seed
    )


@contextmanager
def tracked(
    settings: Settings, folder: Path, signature: Tensor | None = None
) -> Iterator[tuple[Runtime, Logs]]:
    """`signature` is what a given classifier computes. No cached result is shared with one that differs."""
    runtime, job = runtime_of(settings), HydraConfig.get().job.config_name or ""
    with Logs(folder, runtime.leads, job, settings.plain(), **settings.logger.model_dump()) as logs:
        yield replace(runtime, store=Store(cache_folder() / "stages", signature), loggers=logs.loggers), logs


def announce(runtime: Runtime, message: str) -> None:
    if runtime.leads:
        print(message, flush=True)


def typed_command() -> str:
    """The command that reruns this job, less where its results go."""
    hydra = HydraConfig.get()
    kept = (each for each in hydra.overrides.task if not each.startswith("output_dir="))
    return shlex.join(
        ["advsieve", hydra.job.config_name or "", *(_PLAIN_PATH.sub(r"=\1", each) for each in kept)]
    )


def _latest_record(dataset: str) -> Path:
    # By working directory, so that one project never picks up another's guard.
    return cache_folder() / "latest" / f"{dataset}-{fingerprint(str(Path.cwd()))}.txt"


def remember_guard(dataset: str, folder: Path) -> None:
    with suppress(OSError):
        write_atomically(_latest_record(dataset), bytes(folder.resolve()))


def latest_guard(dataset: str, data_dir: Path | None) -> Path:
    """The newest guard for this data set that was trained from the working directory."""
    manifests = list(Path("outputs", "train", dataset).rglob(MANIFEST))
    with suppress(OSError):
        manifests.append(Path(os.fsdecode(_latest_record(dataset).read_bytes()), MANIFEST))
    if found := [manifest for manifest in manifests if manifest.is_file()]:
        return max(found, key=lambda manifest: manifest.stat().st_mtime).parent
    where = "" if data_dir is None else " " + shlex.quote(f"data_dir={data_dir}")
    raise InputError(
        f"There is no guard for {dataset} yet. Pass guard=DIR, or train one with: "
        f"python train.py dataset={dataset}{where}"
    )
