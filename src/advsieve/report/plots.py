"""Pictures of an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from advsieve.metrics import Outcomes
from advsieve.report.figures import histograms, lines, roc, sheet, stretched

_CURVES = {"bare_error": "no defence", "error": "wrong label", "undetected_error": "wrong and not flagged"}


def drawn_scores(outcomes: Mapping[str, Outcomes]) -> tuple[Tensor, dict[str, Tensor]]:
    """Those of clean images and of each attack's successes. What is not a number is drawn at the top."""
    highest = max(float(each.score.nan_to_num(0, 0, 0).max()) for each in outcomes.values())
    scores = {name: each.score.nan_to_num(highest, highest, highest) for name, each in outcomes.items()}
    return scores["clean"], {
        name: scores[name][each.succeeded] for name, each in outcomes.items() if each.succeeded.any()
    }


def score_plots(outcomes: Mapping[str, Outcomes], threshold: float, aware: Sequence[str]) -> dict[str, bytes]:
    """ROC curves and score histograms, of clean images and successful attacks. `aware` ones have no curve."""
    clean, attacked = drawn_scores(outcomes)
    return {
        "roc": roc(clean, {name: each for name, each in attacked.items() if name not in aware}),
        "scores": histograms({"clean": clean} | attacked, "score", threshold=threshold),
    }


def curve_plots(reviews: Mapping[str, Any]) -> dict[str, bytes]:
    """Error against ε and against steps, with and without the defence, for each full audit."""
    return {
        f"{name}_error_by_{axis}": lines(
            {
                label: ([each[axis] for each in points], [each[key] for each in points])
                for key, label in _CURVES.items()
            },
            title=f"{name}, quick attacks, n={points[0]['n']}",
            xlabel="ε" if axis == "eps" else axis,
            xscale="linear" if axis == "eps" else "log",
            ylabel="share of images",
        )
        for name, review in reviews.items()
        for axis, points in review.get("curves", {}).items()
    }


def gallery(
    name: str,
    clean: Tensor,
    attacked: Tensor,
    purified: Tensor | None,
    captions: Sequence[Sequence[str]] = (),
) -> tuple[str, bytes]:
    """A caption, and rows of uint8 images. `captions` are for the clean and the attacked ones."""
    rows = {
        "clean" + ", with the true label" * bool(captions): clean,
        "attacked" + ", with the label given" * bool(captions): attacked,
        "difference (stretched)": stretched(attacked.float() - clean),
    }
    rows |= {} if purified is None else {"purified": purified}
    return f"{name}, from the top: {'; '.join(rows)}.", sheet(list(rows.values()), captions)


def captions_of(outcomes: Outcomes, labels: Tensor, names: Sequence[str], count: int) -> list[str]:
    """For the first images: the name of each of the `labels`, and the verdict."""
    right = outcomes.correct(outcomes.label)
    return [
        f"{' '.join(str(names[label] if 0 <= label < len(names) else label).split()):.17}\n"
        + ("right" if right[at] else "WRONG")
        + ", flagged" * bool(outcomes.flagged[at])
        for at, label in enumerate(labels[:count].tolist())
    ]
