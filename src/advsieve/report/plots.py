"""Pictures of an evaluation, as PNG bytes."""

from io import BytesIO

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from sklearn.metrics import roc_curve
from torch import Tensor

from advsieve.report.evaluation import Evaluation

_THUMBNAIL = 112


def score_plots(evaluation: Evaluation) -> dict[str, bytes]:
    """ROC curves and score histograms, of clean images and successful attacks."""
    clean = evaluation.outcomes["clean"].score.numpy()
    outcomes = evaluation.outcomes.items()
    attacked = {name: each.score[each.succeeded].numpy() for name, each in outcomes if each.succeeded.any()}
    figures = {name: _figure() for name in ("roc", "scores")}
    roc, scores = (figure.subplots() for figure in figures.values())

    roc.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    for name, values in attacked.items():
        false_alarms, detected, _ = roc_curve(
            np.repeat([0, 1], [len(clean), len(values)]), np.r_[clean, values]
        )
        roc.plot(false_alarms, detected, label=name)
    roc.set(xlabel="clean images flagged", ylabel="successful attacks flagged")

    edges = np.histogram_bin_edges(np.concatenate([clean, *attacked.values()]), 40)
    scores.stairs(np.histogram(clean, edges)[0] / len(clean), edges, fill=True, color="silver", label="clean")
    for index, (name, values) in enumerate(attacked.items()):
        scores.stairs(np.histogram(values, edges)[0] / len(values), edges, color=f"C{index}", label=name)
    scores.axvline(evaluation.setup["threshold"], color="black", linestyle="--", label="threshold")
    scores.set(xlabel="score", ylabel="share of images")

    return {name: _png(figure) for name, figure in figures.items()}


def curve_plots(evaluation: Evaluation) -> dict[str, bytes]:
    """Error against ε and against steps, with and without the defence, for each full audit."""
    lines = {"bare_error": "no defence", "error": "wrong label", "undetected_error": "wrong and not flagged"}
    pictures = {}
    for name, review in evaluation.reviews.items():
        for axis, points in review.get("curves", {}).items():
            axes = (figure := _figure()).subplots()
            for (key, label), style in zip(lines.items(), ("o:", "s--", ".-"), strict=True):
                axes.plot(
                    [point[axis] for point in points], [point[key] for point in points], style, label=label
                )
            axes.set(
                title=f"{name}, quick attacks, n={points[0]['n']}",
                ylabel="share of images",
                ylim=(-0.03, 1.03),
            )
            axes.set(xlabel="ε" if axis == "eps" else axis, xscale="linear" if axis == "eps" else "log")
            pictures[f"{name}_error_by_{axis}"] = _png(figure)
    return pictures


def _figure() -> Figure:
    return Figure(figsize=(5, 3.8), layout="constrained")


def _png(figure: Figure) -> bytes:
    figure.axes[0].legend(frameon=False)
    figure.savefig(content := BytesIO(), format="png", dpi=130)
    return content.getvalue()


def galleries(evaluation: Evaluation) -> dict[str, bytes]:
    """For each attack, rows of clean, attacked, difference (stretched) and purified images."""
    clean, pictures = evaluation.examples["clean"][0].float(), {}
    for name in evaluation.attacks:
        attacked, purified = evaluation.examples[name]
        change = attacked - clean
        difference = 127.5 + 127.5 * change / change.abs().amax((1, 2, 3), keepdim=True).clamp(min=1)
        rows = [clean, attacked, difference] + ([] if purified is None else [purified])
        sheet = torch.cat([_strip(row) for row in rows], dim=1).permute(1, 2, 0)
        Image.fromarray(sheet.expand(-1, -1, 3).numpy()).save(content := BytesIO(), "PNG")
        pictures[name] = content.getvalue()
    return pictures


def _strip(images: Tensor) -> Tensor:
    thumbnails = F.interpolate(images.float(), (_THUMBNAIL, _THUMBNAIL), mode="nearest-exact")
    return torch.cat(list(F.pad(thumbnails, [2] * 4, value=255)), dim=2).round().to(torch.uint8)
