"""The `certified` section of an evaluation, in words, as a table and as a plot."""

from collections.abc import Mapping
from typing import Any

from advsieve.metrics import Estimate
from advsieve.report.figures import lines
from advsieve.report.tables import Cell, Table, Value, cell

_SERIES = {"certified": "certified accuracy", "attacked": "left by L2 PGD"}


def certified_verdict(section: Mapping[str, Any]) -> str:
    point = _at_sigma(section)
    return (
        f" The smoothed label is proved right within L2 {point['radius']:g} on "
        f"{point['certified']['value']:.1%} of {point['certified']['n']:,} images. An attack of that size "
        f"left {point['attacked']['value']:.1%}."
    )


def certified_caution(section: Mapping[str, Any]) -> str:
    point, settings = _at_sigma(section), section["settings"]
    return (
        f"What is certified is the likeliest label of {section['classifier']} classifier under noise of "
        f"σ = {settings['sigma']:g}{' and BM3D' * bool(settings['denoiser'])}, as advsieve.certify gives it. "
        f"The guard's verdicts are not. An L2 radius of {point['radius']:g} covers an L∞ budget of only "
        f"{255 * point['linf']:.2g}/255."
    )


def certified_table(section: Mapping[str, Any]) -> Table:
    rows: list[list[Cell]] = [
        [
            Value(point["radius"], "g"),
            Value(255 * point["linf"], ".2f"),
            *(cell(Estimate(**point[key])) if key in point else "" for key in _SERIES),
            point.get("broken", ""),
        ]
        for point in section["curve"][::2]
    ]
    columns = ["L2 radius", "covers L∞, /255", *_SERIES.values(), "certificates broken"]
    title = "The smoothed classifier: σ = {sigma:g}, α = {alpha:g}, {draws:,} draws"
    return Table("certified", title.format(**section["settings"]), columns, rows)


def certified_plot(section: Mapping[str, Any]) -> bytes:
    shown = {label: [each for each in section["curve"] if key in each] for key, label in _SERIES.items()}
    series = {
        label: ([each["radius"] for each in shown[label]], [each[key]["value"] for each in shown[label]])
        for key, label in _SERIES.items()
    }
    return lines(series, xlabel="L2 radius", ylabel="share of images")


def _at_sigma(section: Mapping[str, Any]) -> Any:
    return next(point for point in section["curve"] if "attacked" in point)
