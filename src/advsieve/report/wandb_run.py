"""The one place that talks to Weights & Biases."""

import os
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from advsieve.errors import InputError


class WandbRun:
    """A run in `folder/wandb`. Only `mode="online"` sends anything, and nothing ever prompts."""

    def __init__(
        self, folder: Path, job: str, config: dict[str, Any], mode: Any, project: str, entity: str | None
    ) -> None:
        # W&B's helper process reads only the variable, and reports errors even when offline.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb  # slow to import

        self._wandb = wandb
        settings = wandb.Settings(
            silent=mode != "online",
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        try:
            if mode == "online" and not wandb.login(prompt=False):
                raise InputError(
                    "logger.mode=online needs a W&B key. Run `wandb login`, or leave the mode offline."
                )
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

    def table(self, name: str, columns: Sequence[str], rows: list[list[Any]]) -> None:
        # W&B would cut a longer table short without saying so.
        most = self._wandb.Table.MAX_ROWS
        for start in range(0, len(rows), most):
            part = self._wandb.Table(columns=list(columns), data=rows[start : start + most])
            self._run.log({f"{name}_{start // most + 1}" if start else name: part})

    def picture(self, name: str, png: bytes) -> None:
        self._run.log({name: self._wandb.Image(Image.open(BytesIO(png)))})

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
