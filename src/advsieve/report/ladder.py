"""How far each kind of attacker gets, at what budget the model breaks, and what was not tested."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from advsieve.metrics import Estimate, Outcomes, rate
from advsieve.report.figures import steps
from advsieve.report.tables import Cell, Table, cell

RUNGS = {
    "transfer": "has only another network",
    "queries": "can only send queries",
    "classifier": "knows the classifier",
    "recipe": "has fitted a guard of their own",
    "guard": "knows everything",
}

Attacks = Mapping[str, Mapping[str, Any]]


def ladder(outcomes: Mapping[str, Outcomes], attacks: Attacks, guarded: bool) -> dict[str, Any]:
    """Each rung can do all that those below it can. Its rates are of the images that were labelled right."""
    clean = outcomes["clean"]
    right = clean.correct(clean.label)
    undetected, wrong, rungs = torch.zeros_like(right), torch.zeros_like(right), {}
    for rung in RUNGS if guarded else [*RUNGS][:3]:
        # With no guard, the classifier is all that there is to know.
        own = (rung,) if guarded or rung != "classifier" else [*RUNGS][2:]
        names = [name for name, each in attacks.items() if each["rung"] in own]
        for each in map(outcomes.__getitem__, names):
            undetected, wrong = undetected | each.undetected_errors(), wrong | ~each.correct(each.label)
        rates = {"undetected": rate(undetected[right])._asdict(), "wrong": rate(wrong[right])._asdict()}
        rungs[rung] = {"attacks": names, **(rates if names else {})}
    before = {"undetected": rate(clean.undetected_errors())._asdict(), "wrong": rate(~right)._asdict()}
    return {"before": before, "rungs": rungs}


def ladder_table(found: Mapping[str, Any], attacks: Attacks, guarded: bool) -> Table:
    keys = {"undetected": "wrong and not flagged", "wrong": "wrong"} if guarded else {"wrong": "wrong"}

    def cells(rates: Mapping[str, Any]) -> list[Cell]:
        return [cell(Estimate(**rates[key])) if key in rates else "not tested" for key in keys]

    rows: list[list[Cell]] = [["none: errors before any attack", *cells(found["before"]), ""]]
    for rung, each in found["rungs"].items():
        budgets = "; ".join(dict.fromkeys(attacks[name]["budget"] for name in each["attacks"]))
        rows.append([RUNGS[rung], *cells(each), ", ".join(each["attacks"]) + f"\n{budgets}" * bool(budgets)])
    title = "New errors, as the attacker knows more. Each can also do what those above can"
    return Table("ladder", title, ["attacker", *keys.values(), "attacks"], rows)


def size_text(length: float, norm: str) -> str:
    return f"L∞ {255 * length:.3g}/255" if norm == "linf" else f"L2 {length:.3g}"


def breaking_point(distance: Tensor, norm: str) -> str:
    """From each image's smallest attack."""
    if not len(held := distance[distance > 0].sort().values):
        return "Every image has a wrong label before any attack."
    # The larger share speaks for both where they fall together.
    shares = {"half": 0.5, "nine in ten": 0.9}
    sizes = {float(held[math.ceil(share * len(held)) - 1]): word for word, share in shares.items()}
    told = [f"{word} fall by {size_text(size, norm)}" for size, word in sizes.items() if size < math.inf]
    told += [f"no attack was found on {int(held.isinf().sum()):,}"] * bool(held.isinf().any())
    return f"Of {len(held):,} images that are labelled right, {', and '.join(told)}."


def accuracy_curve(distance: Tensor) -> list[dict[str, float]]:
    """The share that is left at each budget where it changes."""
    sizes = torch.cat([distance.new_zeros(1), distance[distance.isfinite()]]).unique()
    left = len(distance) - torch.searchsorted(distance.sort().values, sizes, right=True)
    return [
        {"eps": eps, "accuracy": each / len(distance)}
        for eps, each in zip(sizes.tolist(), left.tolist(), strict=True)
    ]


def curve_plot(curve: list[dict[str, float]], norm: str, eps: float) -> bytes:
    scale, label = (255, "L∞ budget, in grey levels") if norm == "linf" else (1, "L2 budget")
    sizes, shares = [scale * each["eps"] for each in curve], [each["accuracy"] for each in curve]
    return steps(sizes, shares, scale * eps, xlabel=label, ylabel="images with no undetected error")


def not_tested(found: Mapping[str, Any], attacks: Attacks, certified: bool) -> list[str]:
    told = [f"An attacker who {RUNGS[rung]}." for rung, each in found["rungs"].items() if not each["attacks"]]
    if budgets := "; ".join(dict.fromkeys(each["budget"] for each in attacks.values())):
        told.append(f"Any change but these: {budgets}.")
    if not any(each["upload"] for each in attacks.values()):
        told.append("Attacks on whole files, through the resizing and JPEG.")
    told += [
        f"An attacker who sends more than {queries:,} queries for an image."
        for each in attacks.values()
        if each["rung"] == "queries" and (queries := each.get("effort", each).get("queries"))
    ]
    told.append("Printed or filmed attacks, poisoned training data, and pictures unlike these.")
    return told + ["Proof: a low figure means that no attack was found, not that none exists."] * (
        not certified
    )
