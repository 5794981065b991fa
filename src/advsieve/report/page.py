"""What a run has to show, and `report.html`: one file that needs no network."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from advsieve.files import REPORT_FILES, set_aside, write_atomically
from advsieve.report.logs import Logs
from advsieve.report.tables import Table, print_tables


@dataclass(frozen=True)
class Report:
    """Pictures are PNG bytes, and each gallery has a caption. `files` are written beside the page."""

    title: str
    lead: str
    notes: Sequence[str]
    tables: Sequence[Table]
    plots: Mapping[str, bytes] = field(default_factory=dict)
    galleries: Mapping[str, tuple[str, bytes]] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    caution: str = ""
    subject: Mapping[str, str] = field(default_factory=dict)  # what was judged
    opening: Table | None = None
    not_tested: Sequence[str] = ()
    appendix: Sequence[Table] = ()  # folded away on the page, and not printed

    @property
    def every_table(self) -> list[Table]:
        return [*filter(None, [self.opening]), *self.tables, *self.appendix]

    def publish(self, folder: Path, command: str, setup: Mapping[str, Any], logs: Logs) -> None:
        """Files come first, so that a logger's fault cannot cost them."""
        written = self.save(folder, command, setup)
        # In a terminal, what comes last is seen first.
        print_tables([*self.tables, *filter(None, [self.opening])])
        print(
            *filter(None, ["Under each rate are its 95% interval and n.", self.caution, *self.notes]),
            sep="\n",
        )
        for table in self.every_table:
            logs.table(table.key, *table.numbers())
        logs.pictures("plots", self.plots)
        logs.pictures("gallery", {name: picture for name, (_, picture) in self.galleries.items()})
        print(f"Report: {folder / 'report.html'}\nBeside it: {', '.join(written)}")

    def save(self, folder: Path, command: str, setup: Mapping[str, Any]) -> list[str]:
        """Write the page, and the files whose names it returns. Another run's go to `previous/`."""
        tables = {
            "command": command,
            "notes": self.notes,
            "tables": [each.plain() for each in self.every_table],
        }
        written = {**self.files, "tables.json": json.dumps(tables, indent=1, ensure_ascii=False) + "\n"}
        page, earlier = _page(self, command, setup), folder / "tables.json"
        if earlier.is_file() and earlier.read_text("utf-8", "replace") != written["tables.json"]:
            print(f"The report that was there is kept in {set_aside(folder, REPORT_FILES)}")
        for name, content in (written | {"report.html": page}).items():
            write_atomically(folder / name, content)
        return list(written)


def _page(report: Report, command: str, setup: Mapping[str, Any]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["inline"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    template = environment.from_string((files("advsieve.report") / "page.html").read_text(encoding="utf-8"))
    return template.render(
        report=report, command=command, setup=json.dumps(setup, indent=2, ensure_ascii=False, default=repr)
    )
