"""What a run has to show, and `report.html`: one file that needs no network."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from advsieve.report.tables import Table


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


def render_page(report: Report, command: str, setup: Mapping[str, Any]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["inline"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    template = environment.from_string((files("advsieve.report") / "page.html").read_text(encoding="utf-8"))
    return template.render(
        report=report, command=command, setup=json.dumps(setup, indent=2, ensure_ascii=False)
    )
