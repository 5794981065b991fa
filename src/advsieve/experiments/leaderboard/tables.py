"""The leaderboard's tables."""

from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from advsieve.metrics import Estimate, Outcomes, auroc, rate
from advsieve.report.page import Report
from advsieve.report.tables import Cell, Table, Value, cell, published


class Entry(NamedTuple):
    outcomes: dict[str, Outcomes]  # "clean" first
    seconds: float
    audit: Estimate
    matched: dict[str, dict[str, Outcomes]]  # by the attack that it was fitted on

    def detection(self) -> dict[str, Estimate]:
        return {name: rate(each.flagged[each.succeeded]) for name, each in list(self.outcomes.items())[1:]}

    def mean_detection(self) -> float:
        return mean([each.value for each in self.detection().values() if each.value is not None] or [0])


def _area(outcomes: Mapping[str, Outcomes], attack: str) -> Value:
    attacked = outcomes[attack]
    return cell(auroc(outcomes["clean"].score, attacked.score[attacked.succeeded]), False)


def _matched_rows(name: str, entry: Entry, attacks: list[str]) -> list[list[Cell]]:
    measures = {
        "flagged": lambda each, attack: cell(rate(each[attack].flagged[each[attack].succeeded])),
        "false alarms": lambda each, _: cell(rate(each["clean"].flagged)),
        "AUROC": _area,
    }
    return [
        [
            f"{name}, {title}",
            *(measure(entry.matched[key], key) if key in entry.matched else "" for key in attacks),
        ]
        for title, measure in measures.items()
    ]


def leaderboard_report(
    dataset: str,
    false_alarm: float,
    entries: Mapping[str, Entry],
    repairs: Mapping[str, Mapping[str, Outcomes]],
) -> Report:
    ranked = dict(sorted(entries.items(), key=lambda pair: -pair[1].mean_detection()))
    attacks = list(next(iter(entries.values())).detection())
    rows: list[list[Cell]] = [
        [
            name,
            cell(rate(each.outcomes["clean"].flagged)),
            Value(each.mean_detection()),
            Value(1e3 * each.seconds, ".3g"),
            cell(each.audit),
        ]
        for name, each in ranked.items()
    ]
    columns = ["detector", "false alarms", "mean detection", "ms an image", "undetected errors in the audit"]
    tables = [Table("leaderboard", f"Detectors on {dataset}", columns, rows)]

    rows = [[name, *map(cell, each.detection().values())] for name, each in ranked.items()]
    tables.append(Table("by_attack", "Successful attacks flagged", ["detector", *attacks], rows))
    rows = [[name, *(_area(each.outcomes, attack) for attack in attacks)] for name, each in ranked.items()]
    tables.append(Table("auroc", "AUROC", ["detector", *attacks], rows))
    rows = [
        row for name, each in ranked.items() if each.matched for row in _matched_rows(name, each, attacks)
    ]
    if rows:
        tables.append(
            Table("matched", "Fitted on the attack that it is tested on", ["detector", *attacks], rows)
        )
    if repairs:
        rows = [
            [name, *(cell(rate(one.correct(one.label))) for one in each.values())]
            for name, each in repairs.items()
        ]
        tables.append(
            Table(
                "purifiers", "Accuracy after each purifier", ["purifier", *next(iter(repairs.values()))], rows
            )
        )
    if dataset == "cifar10":
        rows = [
            [name, *([*map(Value, each.get(key, ()))] for key in attacks)]
            for name, each in published("leaderboard").items()
        ]
        tables.append(
            Table(
                "published",
                "Published by detectors_review: detection, false alarms",
                ["detector", *attacks],
                rows,
            )
        )
    lead = (
        f"Each threshold is set for {false_alarm:.1%} false alarms. "
        f"{next(iter(ranked))} catches the most attacks "
        "by attackers who know only the classifier."
    )
    caution = "The audit's attacker knows the detector. Its column says how far any of these can be trusted."
    notes = [
        f"{name} flagged nothing: at this rate its threshold may be its highest score. See its AUROC."
        for name, entry in ranked.items()
        if not any(each.flagged.any() for each in entry.outcomes.values())
    ]
    return Report(f"Leaderboard on {dataset}", lead, notes, tables, caution=caution)
