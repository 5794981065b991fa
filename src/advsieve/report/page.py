"""`report.html`: one file that needs no network."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from advsieve.report.evaluation import Evaluation
from advsieve.report.tables import Table


def render_page(
    evaluation: Evaluation,
    tables: Sequence[Table],
    plots: Mapping[str, bytes],
    galleries: Mapping[str, bytes],
) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["inline"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    environment.filters["percent"] = "{:.1%}".format
    template = environment.from_string((files("advsieve.report") / "page.html").read_text(encoding="utf-8"))
    setup = json.dumps(evaluation.setup, indent=2, ensure_ascii=False)
    return template.render(
        metrics=evaluation.metrics, tables=tables, plots=plots, galleries=galleries, setup=setup
    )
