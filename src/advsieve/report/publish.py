"""An evaluation's files, terminal output and logs."""

from pathlib import Path

from advsieve.files import write_atomically
from advsieve.report.evaluation import IMAGE_COLUMNS, Evaluation
from advsieve.report.page import render_page
from advsieve.report.plots import curve_plots, galleries, score_plots
from advsieve.report.tables import Table, audit_tables, evaluation_tables, lambda_tables, print_tables
from advsieve.report.tracker import Tracker


def publish(evaluation: Evaluation, folder: Path, tracker: Tracker) -> None:
    metrics = evaluation.metrics
    write_atomically(folder / "metrics.json", evaluation.metrics_json())
    write_atomically(folder / "images.csv", evaluation.images_csv())
    tables = evaluation_tables(metrics) + audit_tables(metrics)
    print_tables(tables)
    print("Under each rate are its 95% interval and n.", metrics["attacker"], *evaluation.notes, sep="\n")

    tables += lambda_tables(evaluation.setup["guard"])
    plots, sheets = score_plots(evaluation) | curve_plots(evaluation), galleries(evaluation)
    write_atomically(folder / "report.html", render_page(evaluation, tables, plots, sheets))

    sections = {"clean": metrics["clean"], **metrics["attacks"], "worst_case": metrics["worst_case"]}
    named = ((f"{name}/{key}", value) for name, section in sections.items() for key, value in section.items())
    tracker.metrics({key: value for key, value in named if isinstance(value, int | float)})
    tracker.tables([*tables, Table("images", "", list(IMAGE_COLUMNS), list(evaluation.image_rows()))])
    tracker.pictures("plots", plots)
    tracker.pictures("gallery", sheets)
    print(f"Report: {folder / 'report.html'}\nBeside it: metrics.json, images.csv")
