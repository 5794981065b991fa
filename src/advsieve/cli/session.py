"""What both commands set up: the runtime, the logs, and the record of the latest guard."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from torch import Tensor

from advsieve.bundle import MANIFEST
from advsieve.cli.settings import Settings
from advsieve.errors import InputError
from advsieve.files import cache_folder, write_atomically
from advsieve.loops.runtime import Runtime, is_main_process
from advsieve.report.tracker import Tracker
from advsieve.report.wandb_run import WandbRun
from advsieve.store import Store, fingerprint

_PLAIN_PATH = re.compile(r"='([\w/.-]+)'$")


@contextmanager
def tracked(
    job: str, settings: Settings, folder: Path, signature: Tensor | None = None
) -> Iterator[tuple[Runtime, Tracker]]:
    """`signature` is what a given classifier computes. No cached result is shared with one that differs."""
    logger, wandb = settings.logger, None
    if is_main_process() and logger.name == "wandb" and logger.mode != "disabled":
        wandb = WandbRun(
            folder, job, settings.model_dump(mode="json"), logger.mode, logger.project, logger.entity
        )
    with Tracker(folder if is_main_process() else None, wandb) as tracker:
        store = Store(cache_folder() / "stages", signature)
        yield (
            Runtime(**settings.trainer.model_dump(), seed=settings.seed, store=store, log=tracker.metrics),
            tracker,
        )


def typed_command() -> str:
    """The command that reruns this job, less where its results go."""
    hydra = HydraConfig.get()
    kept = (each for each in hydra.overrides.task if not each.startswith("output_dir="))
    return shlex.join(
        ["advsieve", hydra.job.config_name or "", *(_PLAIN_PATH.sub(r"=\1", each) for each in kept)]
    )


def announce(message: str) -> None:
    if is_main_process():
        print(message, flush=True)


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
