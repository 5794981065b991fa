"""Result tables as text cells, shared by the terminal, the page and W&B."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from advsieve.metrics import Estimate, estimate_of
from advsieve.report.claims import CLAIMS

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


class Table(NamedTuple):
    """A cell's second line, if it has one, is its interval and n."""

    key: str
    title: str
    columns: list[str]
    rows: list[list[str]]


def cell(estimate: Estimate, percent: bool = True) -> str:
    value, n, low, high = estimate
    if value is None or low is None or high is None:
        return "–\nn=0"
    if percent:
        return f"{value:.1%}\n{100 * low:.1f}–{100 * high:.1f}, n={n}"
    return f"{value:.3f}\n{low:.2f}–{high:.2f}, n={n}"


def _cells(section: Mapping[str, Any], names: Iterable[str]) -> list[str]:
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
    detection = ["false_alarm_rate", "success_rate", "detection_rate", "auroc"]
    if any(each["out_of_budget_rate"] for each in attacks.values()):
        detection.append("out_of_budget_rate")
    repair = ["accuracy", "defended_accuracy", "purified_accuracy", "undetected_error_rate"]
    tables = [
        table(
            "detection", f"Detection by {setup['detector']} on {setup['dataset']}", clean | named, detection
        ),
        table("accuracy", "Accuracy", clean | named | worst, repair),
    ]
    sections = clean | attacks
    beside = [
        [
            f"{claim.section}: {_HEADINGS[claim.metric]}",
            *_cells(sections[claim.section], [claim.metric]),
            f"{claim.value:.1%}\n{claim.source}",
        ]
        for claim in CLAIMS.get((setup["detector"], setup["dataset"]), [])
        if claim.section in sections
    ]
    if beside:
        tables.append(
            Table(
                "paper",
                "Beside the paper, whose settings differ; only the adaptive rows know the guard",
                ["measure", "ours", "paper"],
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
        rows = [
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
            rows = [[f"worst images found by: {who}", str(n)] for who, n in attack["found_by"].items()]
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
            "per image" if each["lambda"] is None else ", ".join(f"{value:.3f}" for value in each["lambda"]),
            f"{each['rmse']:.3f}",
            cell(Estimate(**each["accuracy"])),
        ]
        for each in about.get("lambda_choices", [])
    ]
    title = "Ways to choose λ, on held-out PGD images at several ε, without the recovery classifier"
    return [Table("lambda", title, ["choice", "λ", "RMSE of λ", "accuracy"], rows)] if rows else []


def print_tables(tables: Iterable[Table]) -> None:
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)
    for table in tables:
        shown = RichTable(box=box.SIMPLE_HEAD)
        for column in table.columns:
            shown.add_column(column, overflow="fold")
        for row in table.rows:
            shown.add_row(*row)
        console.print(table.title, style="bold")
        console.print(shown)
