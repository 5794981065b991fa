"""Result tables, shared by the terminal, the page and W&B. They hold numbers until they are drawn."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import yaml
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from advsieve.metrics import Estimate, estimate_of

_HEADINGS = {
    "accuracy": "bare accuracy",
    "success_rate": "attack success",
    "false_alarm_rate": "false alarms",
    "detection_rate": "detected",
    "auroc": "AUROC",
    "out_of_budget_rate": "out of budget",
    "defended_accuracy": "defended accuracy",
    "purified_accuracy": "purified accuracy",
    "undetected_error_rate": "undetected errors",
}


class Value(NamedTuple):
    """A number, the format that it is drawn in and, for a rate, its n and 95% interval."""

    value: float | None
    form: str = ".1%"
    n: int | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.value is None:
            return "" if self.n is None else "–\nn=0"
        if self.low is None or self.high is None:
            return f"{self.value:{self.form}}"
        percent = self.form.endswith("%")
        bounds = (f"{100 * each:.1f}" if percent else f"{each:.2f}" for each in (self.low, self.high))
        return f"{self.value:{self.form}}\n{'–'.join(bounds)}, n={self.n}"


Cell = str | int | Value | list[Value]


def cell(estimate: Estimate, percent: bool = True) -> Value:
    return Value(estimate.value, ".1%" if percent else ".3f", *estimate[1:])


def text_of(each: Cell) -> str:
    """A second line, if it has one, is its interval and n."""
    return ", ".join(map(str, each)) if isinstance(each, list) else str(each)


def _plain(each: Cell) -> Any:
    if isinstance(each, Value):
        return {key: value for key, value in each._asdict().items() if value is not None or key == "value"}
    return [*map(_plain, each)] if isinstance(each, list) else each


class Table(NamedTuple):
    key: str
    title: str
    columns: list[str]
    rows: Sequence[Sequence[Cell]]

    def text(self) -> list[list[str]]:
        return [[*map(text_of, row)] for row in self.rows]

    def plain(self) -> dict[str, Any]:
        """As in `tables.json`."""
        return self._asdict() | {"rows": self.text(), "values": [[*map(_plain, row)] for row in self.rows]}

    def numbers(self) -> tuple[list[str], list[list[Any]]]:
        """Columns and rows that a dashboard can sort: one column for each number of a cell."""
        columns: list[str] = []
        rows: list[list[Any]] = [[] for _ in self.rows]
        for name, cells in zip(self.columns, zip(*self.rows, strict=True), strict=False):
            spread = [_numbers(each) for each in cells]
            for suffix in dict.fromkeys(key for each in spread for key in each):
                columns.append(name + suffix)
                for row, each in zip(rows, spread, strict=True):
                    row.append(each.get(suffix))
        return columns, rows


def _numbers(each: Cell) -> dict[str, Any]:
    if isinstance(each, list):
        return {f" {at}": one.value for at, one in enumerate(each, start=1)}
    if isinstance(each, Value):
        return {"": each.value} | ({" low": each.low, " high": each.high, " n": each.n} if each.n else {})
    return {"": None if each == "" else each}


def published(experiment: str) -> Any:
    """An experiment's published figures."""
    return yaml.safe_load((files("advsieve.experiments") / experiment / "published.yaml").read_bytes())


def _cells(section: Mapping[str, Any], names: Iterable[str]) -> list[Cell]:
    return [cell(estimate_of(section, name), name != "auroc") if name in section else "" for name in names]


def evaluation_tables(metrics: Mapping[str, Any]) -> list[Table]:
    """Rates with their 95% intervals. `metrics` is the content of `metrics.json`."""
    setup, attacks = metrics["setup"], metrics["attacks"]
    named = {
        "{}\n{budget}, knows {knows}".format(name, **each["settings"]): each for name, each in attacks.items()
    }

    def table(key: str, title: str, sections: Mapping[str, Any], names: list[str]) -> Table:
        rows = [[label, *_cells(section, names)] for label, section in sections.items()]
        return Table(key, title, ["images", *(_HEADINGS[name] for name in names)], rows)

    clean, worst = {"clean": metrics["clean"]}, {"worst case": metrics["worst_case"]}
    changed = {f"clean, after {name}": each for name, each in metrics["harmless"].items()}
    detection = ["false_alarm_rate", "success_rate", "detection_rate", "auroc"]
    if any(each["out_of_budget_rate"] for each in attacks.values()):
        detection.append("out_of_budget_rate")
    repair = ["accuracy", "defended_accuracy", "purified_accuracy", "undetected_error_rate"]
    tables = [
        table(
            "detection",
            f"Detection by {setup['detector']} on {setup['dataset']}",
            clean | changed | named,
            detection,
        ),
        table("accuracy", "Accuracy", clean | named | worst, repair),
    ]
    if setup["detector"] is None:
        return [table("accuracy", "Accuracy", clean | named, ["accuracy", "success_rate"])]
    sections = clean | attacks
    claims = [each for paper in ("shuffle_paper", "nss_paper") for each in published(paper)["claims"]]
    beside: list[list[Cell]] = [
        [f"{section}: {_HEADINGS[metric]}", *_cells(sections[section], [metric]), Value(value), source]
        for claim in claims
        if claim["detector"] == setup["detector"] and setup["dataset"] in claim["datasets"]
        for section, metric, value, source in claim["rates"]
        if section in sections
    ]
    if beside:
        tables.append(
            Table(
                "paper",
                "Beside the paper, whose settings differ; only the adaptive rows know the guard",
                ["measure", "ours", "paper", "from"],
                beside,
            )
        )
    return tables


def audit_tables(metrics: Mapping[str, Any]) -> list[Table]:
    """The checks on each adaptive attack. A quick one shows only those that failed."""
    tables = []
    for name, attack in metrics["attacks"].items():
        shown = [
            check for check in attack.get("checks", []) if "curves" in attack or check["passed"] is False
        ]
        rows: list[list[Cell]] = [
            [
                check["name"],
                {True: "passed", False: "FAILED", None: "not run"}[check["passed"]],
                check["detail"] + (f"\nNext: {check['next_step']}" if check["passed"] is False else ""),
            ]
            for check in shown
        ]
        if rows:
            tables.append(Table(f"{name}_checks", f"Checks on {name}", ["check", "result", "finding"], rows))
        if "curves" in attack:
            rows = [[f"worst images found by: {who}", n] for who, n in attack["found_by"].items()]
            rows += [[control, cell(Estimate(**each))] for control, each in attack["controls"].items()]
            tables.append(
                Table(f"{name}_controls", f"Attacks and controls of {name}", ["measure", "result"], rows)
            )
    return tables


def lambda_tables(about: Mapping[str, Any]) -> list[Table]:
    """What the regressor adds, for a guard that has one."""
    rows = [
        [
            each["choice"],
            "per image" if each["lambda"] is None else [Value(value, ".3f") for value in each["lambda"]],
            Value(each["rmse"], ".3f"),
            cell(Estimate(**each["accuracy"])),
        ]
        for each in about.get("lambda_choices", [])
    ]
    title = "Ways to choose λ, on held-out images at several ε, without the recovery classifier"
    title += f". In use: {about['lambda_chosen']}" if "lambda_chosen" in about else ""
    return [Table("lambda", title, ["choice", "λ", "RMSE of λ", "accuracy"], rows)] if rows else []


def print_tables(tables: Iterable[Table]) -> None:
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)
    for table in tables:
        shown = RichTable(box=box.SIMPLE_HEAD)
        for column in table.columns:
            shown.add_column(column, overflow="fold")
        for row in table.text():
            shown.add_row(*row)
        console.print(table.title, style="bold")
        console.print(shown)
