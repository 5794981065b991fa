"""Kinds of picture, as PNG bytes."""

from collections.abc import Mapping, Sequence
from functools import cache
from io import BytesIO
from itertools import chain, repeat

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from PIL import ImageDraw, ImageFont
from torch import Tensor

from advsieve.images import encode_image, to_pillow

_THUMBNAIL, _CAPTION = 112, 32
_STYLES = ("o-", "s--", "^:", "D-.")


def lines(series: Mapping[str, tuple[Sequence[float], Sequence[float]]], **labels: str) -> bytes:
    """Shares against anything. `labels` are such as `xlabel`, `title` and `xscale`."""
    axes = (figure := _figure()).subplots()
    for index, (name, points) in enumerate(series.items()):
        axes.plot(*points, _STYLES[index % len(_STYLES)], label=name)
    axes.set(ylim=(-0.03, 1.03), **labels)
    return _png(figure)


def steps(sizes: Sequence[float], shares: Sequence[float], marked: float, **labels: str) -> bytes:
    """A share that falls at each size, as far as twice the `marked` one or the last."""
    axes, end = (figure := _figure()).subplots(), max(1.25 * marked, min(sizes[-1], 2 * marked))
    axes.step([*sizes, max(end, sizes[-1])], [*shares, shares[-1]], where="post")
    axes.axvline(marked, color="black", linestyle="--", label="audited budget")
    axes.set(ylim=(-0.03, 1.03), xlim=(0, end or 1), **labels)
    return _png(figure)


def roc_points(clean: Tensor, attacked: Tensor) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.metrics import roc_curve  # slow to import

    return roc_curve(np.repeat([0, 1], [len(clean), len(attacked)]), np.r_[clean.numpy(), attacked.numpy()])[
        :2
    ]


def roc(clean: Tensor, attacked: Mapping[str, Tensor]) -> bytes:
    axes = (figure := _figure()).subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    for name, scores in attacked.items():
        axes.plot(*roc_points(clean, scores), label=name)
    axes.set(xlabel="clean images flagged", ylabel="successful attacks flagged")
    return _png(figure)


def histograms(
    groups: Mapping[str, Tensor],
    label: str,
    span: tuple[float, float] | None = None,
    threshold: float | None = None,
) -> bytes:
    """The first group is filled in, as the one to compare the others with."""
    axes = (figure := _figure()).subplots()
    values = {name: each.flatten().numpy() for name, each in groups.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(values.values())), 40, span)
    for index, (name, each) in enumerate(values.items()):
        colour = f"C{index - 1}" if index else "silver"
        axes.stairs(np.histogram(each, edges)[0] / len(each), edges, fill=not index, color=colour, label=name)
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", label="threshold")
    axes.set(xlabel=label, ylabel="share")
    return _png(figure)


def scatter(points: Sequence[Sequence[float]], xlabel: str, ylabel: str) -> bytes:
    axes = (figure := _figure()).subplots()
    axes.scatter(*np.array(points).T, alpha=0.3)
    axes.axline((0, 0), slope=1, color="grey", linestyle=":", label="equal")
    axes.set(xlabel=xlabel, ylabel=ylabel)
    return _png(figure)


def surfaces(shares: Mapping[str, Tensor], xlabel: str, ylabel: str) -> bytes:
    """A heat map for each table of shares, whose rows and columns count from 1."""
    columns = min(3, len(shares))
    rows = -(-len(shares) // columns)
    figure = Figure(figsize=(5, 0.6 + 1.6 * rows), layout="constrained")
    for index, (name, table) in enumerate(shares.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        shown = axes.imshow(
            table, origin="lower", vmin=0, vmax=1, extent=(0.5, table.shape[1] + 0.5, 0.5, len(table) + 0.5)
        )
        axes.set_title(name, fontsize=8)
    figure.supxlabel(xlabel)
    figure.supylabel(ylabel)
    figure.colorbar(shown, ax=figure.axes, shrink=0.6)
    return _png(figure)


def stretched(change: Tensor) -> Tensor:
    """Signed values on the 0–255 scale, with 0 as mid-grey and each image's largest at an end."""
    return 127.5 + 127.5 * change / change.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-6)


def sheet(rows: Sequence[Tensor], captions: Sequence[Sequence[str]] = ()) -> bytes:
    """Rows of N×C×H×W images on the 0–255 scale, the first of them with a caption under each image."""
    thumbnails = (F.interpolate(row.float(), (_THUMBNAIL, _THUMBNAIL), mode="nearest-exact") for row in rows)
    strips = []
    for row, texts in zip(thumbnails, chain(captions, repeat(())), strict=False):
        strip = to_pillow(
            torch.cat(list(F.pad(row, [2, 2, 2, _CAPTION if texts else 2], value=255)), dim=2) / 255
        )
        pen = ImageDraw.Draw(strip := strip.convert("RGB"))
        for at, text in enumerate(texts):
            pen.multiline_text((at * (_THUMBNAIL + 4) + 2, _THUMBNAIL + 3), text, "black", _font(), spacing=1)
        strips.append(torch.from_numpy(np.array(strip)).permute(2, 0, 1))
    return encode_image(torch.cat(strips, dim=1), "PNG")


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(findfont("DejaVu Sans"), 11)


def _figure() -> Figure:
    return Figure(figsize=(5, 3.8), layout="constrained")


def _png(figure: Figure) -> bytes:
    if figure.axes[0].get_legend_handles_labels()[0]:
        figure.axes[0].legend(frameon=False, fontsize=8)
    figure.savefig(content := BytesIO(), format="png", dpi=130)
    return content.getvalue()
