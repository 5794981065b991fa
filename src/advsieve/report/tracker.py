"""Logging a run: metrics always go to `history.csv`, and everything to W&B if it is on."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from advsieve.report.tables import Table
from advsieve.report.wandb_run import WandbRun


class Tracker:
    """With no folder it logs nothing, as befits every process but the first."""

    def __init__(self, folder: Path | None, wandb: WandbRun | None) -> None:
        self._folder, self._wandb, self._step = folder, wandb, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._wandb:
            self._wandb.finish(failed=error is not None)

    def metrics(self, values: Mapping[str, float]) -> None:
        if self._folder:
            # Added to, as a resumed run does not log its finished stages again.
            with (self._folder / "history.csv").open("a", newline="", encoding="utf-8") as file:
                header = [] if file.tell() else [("step", "metric", "value")]
                csv.writer(file).writerows([*header, *((self._step, *entry) for entry in values.items())])
            self._step += 1
        if self._wandb:
            self._wandb.metrics(values)

    def tables(self, tables: Iterable[Table]) -> None:
        for table in tables:
            self.rows(table.key, table.columns, table.rows)

    def rows(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """A cell of bytes is a PNG picture."""
        if self._wandb:
            self._wandb.table(f"tables/{name}", columns, rows)

    def pictures(self, group: str, pictures: Mapping[str, bytes]) -> None:
        if self._wandb:
            for name, png in pictures.items():
                self._wandb.picture(f"{group}/{name}", png)
