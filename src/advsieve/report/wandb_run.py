"""The one place that talks to Weights & Biases."""

import os
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from advsieve.errors import InputError


def _quiet_wandb() -> Any:
    # W&B's helper process reads only the variable, and reports errors even when offline.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb  # slow to import

    return wandb


def require_login(purpose: str) -> None:
    if not _quiet_wandb().login(prompt=False):
        raise InputError(f"{purpose} needs a W&B key. Run `wandb login` first.")


class WandbRun:
    """A run in `folder/wandb`. Only `mode="online"` sends anything, and nothing ever prompts."""

    def __init__(
        self, folder: Path, job: str, config: dict[str, Any], mode: Any, project: str, entity: str | None
    ) -> None:
        # Otherwise its logs, and copies of the pictures in tables, would stay in the home folder.
        self._scratch = {
            f"WANDB_{name}_DIR": str(folder / "wandb" / name.lower()) for name in ("DATA", "CACHE")
        }
        self._scratch = {name: path for name, path in self._scratch.items() if name not in os.environ}
        os.environ.update(self._scratch)
        self._wandb = wandb = _quiet_wandb()
        settings = wandb.Settings(
            silent=mode != "online",
            host="",
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        try:
            if mode == "online":
                require_login("logger.mode=online")
            self._run = wandb.init(
                dir=folder,
                job_type=job,
                config=config,
                mode=mode,
                project=project,
                entity=entity,
                settings=settings,
            )
        except wandb.Error as error:
            raise InputError(
                f"W&B did not start: {error} Check the logger settings, or use logger=csv."
            ) from error

    def metrics(self, values: Mapping[str, float]) -> None:
        self._run.log(dict(values))

    def table(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        cells = ([self._image(each) if isinstance(each, bytes) else each for each in row] for row in rows)
        # A table's columns must differ, and W&B would cut a long one short without saying so.
        headings = [column + " " * columns[:at].count(column) for at, column in enumerate(columns)]
        for number, part in enumerate(
            iter(lambda: list(islice(cells, self._wandb.Table.MAX_ROWS)), []), start=1
        ):
            self._run.log(
                {
                    name if number == 1 else f"{name}_{number}": self._wandb.Table(
                        columns=[*headings], data=part
                    )
                }
            )

    def picture(self, name: str, png: bytes) -> None:
        self._run.log({name: self._image(png)})

    def _image(self, png: bytes) -> Any:
        return self._wandb.Image(Image.open(BytesIO(png)))

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        # Its helper process keeps the folders that it started with.
        self._wandb.teardown()
        for name in self._scratch:
            del os.environ[name]
