"""Lightning's loggers for a run: metrics always go to a CSV file, and everything to W&B if it is on."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, Self

from PIL import Image
from pytorch_lightning.loggers import CSVLogger, Logger, WandbLogger

from advsieve.errors import InputError

_PRIVATE = {
    "host": "",
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def _quiet_wandb() -> Any:
    # W&B's helper process reads only the variable, and reports errors even when offline.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb  # slow to import

    return wandb


def require_login(purpose: str) -> None:
    if not _quiet_wandb().login(prompt=False):
        raise InputError(f"{purpose} needs a W&B key. Run `wandb login` first.")


class Logs:
    """Only the process that `leads` logs anything. Only `mode="online"` sends
    anything, and nothing ever prompts.
    """

    def __init__(
        self, folder: Path, leads: bool, job: str, config: dict[str, Any], name: str, mode: str, **where: Any
    ) -> None:
        # Every process has one, as some callbacks refuse to run without.
        self.loggers: list[Logger] = [CSVLogger(folder, "logs")]
        self.folder, self.leads, self._variables = folder, leads, dict[str, str]()
        self._wandb: WandbLogger | None = None
        if not leads or name != "wandb" or mode == "disabled":
            return
        # Otherwise its logs, and copies of the pictures in tables, would stay in the home folder.
        places = {f"WANDB_{each}_DIR": str(folder / "wandb" / each.lower()) for each in ("DATA", "CACHE")}
        self._variables = {key: path for key, path in places.items() if key not in os.environ}
        os.environ.update(self._variables)
        wandb = _quiet_wandb()
        try:
            if mode == "online":
                require_login("logger.mode=online")
            settings = wandb.Settings(silent=mode != "online", **_PRIVATE)
            run = wandb.init(dir=folder, job_type=job, config=config, mode=mode, settings=settings, **where)
        except wandb.Error as error:
            raise InputError(
                f"W&B did not start: {error} Check the logger settings, or use logger=csv."
            ) from error
        self._wandb = WandbLogger(save_dir=folder, experiment=run)
        self.loggers.append(self._wandb)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if self.leads:
            self.loggers[0].save()
            with suppress(FileNotFoundError):
                shutil.copyfile(
                    Path(self.loggers[0].log_dir or "", "metrics.csv"), self.folder / "history.csv"
                )
        if self._wandb:
            self._wandb.experiment.finish(exit_code=int(error is not None))
            # Its helper process keeps the folders that it started with.
            _quiet_wandb().teardown()
        for key in self._variables:
            del os.environ[key]

    def metrics(self, values: Mapping[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics(dict(values))

    def table(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """A cell of bytes is a PNG picture."""
        if not self._wandb:
            return
        wandb = _quiet_wandb()
        cells = (
            [wandb.Image(Image.open(BytesIO(each))) if isinstance(each, bytes) else each for each in row]
            for row in rows
        )
        # A table's columns must differ, and W&B would cut a long one short without saying so.
        headings = [column + " " * columns[:at].count(column) for at, column in enumerate(columns)]
        for number, part in enumerate(iter(lambda: list(islice(cells, wandb.Table.MAX_ROWS)), []), start=1):
            key = f"tables/{name}" if number == 1 else f"tables/{name}_{number}"
            self._wandb.experiment.log({key: wandb.Table([*headings], part, allow_mixed_types=True)})

    def pictures(self, group: str, pictures: Mapping[str, bytes]) -> None:
        for name, png in pictures.items() if self._wandb else ():
            self._wandb.log_image(f"{group}/{name}", [Image.open(BytesIO(png))])  # type: ignore[union-attr]
