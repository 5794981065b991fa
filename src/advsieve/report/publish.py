"""A run's files, terminal output and logs."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from advsieve.files import set_aside, write_atomically
from advsieve.report.evaluation import IMAGE_COLUMNS, Evaluation
from advsieve.report.figures import roc_points, sheet
from advsieve.report.page import Report, render_page
from advsieve.report.plots import curve_plots, drawn_scores, gallery, score_plots
from advsieve.report.tables import audit_tables, evaluation_tables, lambda_tables, print_tables
from advsieve.report.tracker import Tracker

REPORT_FILES = ("report.html", "tables.json", "metrics.json", "images.csv", "votes.csv")


def publish(report: Report, command: str, setup: Mapping[str, Any], folder: Path, tracker: Tracker) -> None:
    """Files come first, so that a logger's fault cannot cost them. Another run's go to `previous/`."""
    tables = {"command": command, "notes": report.notes, "tables": [each._asdict() for each in report.tables]}
    written = {**report.files, "tables.json": json.dumps(tables, indent=1, ensure_ascii=False) + "\n"}
    page, earlier = render_page(report, command, setup), folder / "tables.json"
    if earlier.is_file() and earlier.read_text("utf-8", "replace") != written["tables.json"]:
        print(f"The report that was there is kept in {set_aside(folder, REPORT_FILES)}")
    for name, content in (written | {"report.html": page}).items():
        write_atomically(folder / name, content)
    print_tables(report.tables)
    print(
        *filter(None, ["Under each rate are its 95% interval and n.", report.caution, *report.notes]),
        sep="\n",
    )
    tracker.tables(report.tables)
    tracker.pictures("plots", report.plots)
    tracker.pictures("gallery", {name: picture for name, (_, picture) in report.galleries.items()})
    print(f"Report: {folder / 'report.html'}\nBeside it: {', '.join(written)}")


def publish_evaluation(evaluation: Evaluation, command: str, folder: Path, tracker: Tracker) -> None:
    metrics, examples = evaluation.metrics, evaluation.examples
    report = Report(
        "{detector} on {dataset}".format(**evaluation.setup),
        evaluation.verdict,
        evaluation.notes,
        evaluation_tables(metrics) + audit_tables(metrics) + lambda_tables(evaluation.setup["guard"]),
        score_plots(evaluation) | curve_plots(evaluation),
        {name: gallery(name, examples["clean"][0], *examples[name]) for name in evaluation.attacks},
        {"metrics.json": evaluation.metrics_json(), "images.csv": evaluation.images_csv()},
        evaluation.attacker,
    )
    publish(report, command, evaluation.setup, folder, tracker)
    sections = {"clean": metrics["clean"], **metrics["attacks"], "worst_case": metrics["worst_case"]}
    named = ((f"{name}/{key}", value) for name, section in sections.items() for key, value in section.items())
    tracker.metrics({key: value for key, value in named if isinstance(value, int | float)})
    tracker.rows("images", IMAGE_COLUMNS, evaluation.image_rows())
    tracker.rows(
        "examples",
        ("picture", "image", "attack", "label", "true_label", "score", "flagged"),
        _example_rows(evaluation),
    )
    tracker.rows("roc", ("attack", "false alarms", "detected"), _roc_rows(evaluation))


def _example_rows(evaluation: Evaluation) -> Iterator[list[Any]]:
    for attack, (images, _) in evaluation.examples.items():
        each = evaluation.outcomes[attack]
        for row, image in enumerate(images):
            values = (
                column[row].item() for column in (each.label, each.true_label, each.score, each.flagged)
            )
            yield [sheet([image[None]]), evaluation.names[row], attack, *values]


def _roc_rows(evaluation: Evaluation) -> Iterator[list[Any]]:
    clean, attacked = drawn_scores(evaluation.outcomes)
    for attack, scores in attacked.items():
        for point in zip(*roc_points(clean, scores), strict=True):
            yield [attack, *map(float, point)]
