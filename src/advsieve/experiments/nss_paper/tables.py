"""The NSS paper's tables and figures."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from advsieve.metrics import Estimate, Outcomes, auroc, rate
from advsieve.ops.nss import mscn
from advsieve.report.figures import histograms, lines, roc, sheet, stretched
from advsieve.report.page import Report
from advsieve.report.plots import drawn_scores, gallery
from advsieve.report.tables import Cell, Table, Value, cell, published

Accuracies = Mapping[str, Mapping[str, Estimate]]


class Findings(NamedTuple):
    """Accuracies are by defence, then by attack."""

    clean: Mapping[str, Estimate]
    black: Accuracies
    grey: Accuracies
    white: Accuracies
    sweep: Mapping[str, Mapping[float, Estimate]]
    outcomes: Mapping[str, Outcomes]  # of the paper's guard, under the grey-box attacks
    examples: Mapping[str, Tensor]
    strongest: tuple[Tensor, Tensor]  # the first white-box images, and those purified


def nss_report(dataset: str, found: Findings) -> Report:
    paper, claims = dataset.removesuffix("5k"), published("nss_paper")

    def table(key: str, title: str) -> Table:
        rows: list[list[Cell]] = []
        ours, order = getattr(found, key), claims["steps" if key == "white" else "attacks"]
        for name, each in ours.items():
            rows.append([name, cell(found.clean[name]), *map(cell, each.values())])
            theirs = dict(zip(order, claims[key].get(paper, {}).get(name, ()), strict=False))
            if any(map(theirs.get, each)):
                rows.append([f"{name}, paper", "", *(Value(theirs.get(attack)) for attack in each)])
        return Table(key, title, ["defence", "clean", *next(iter(ours.values()))], rows)

    clean, scores = found.outcomes["clean"], drawn_scores(found.outcomes)[1]
    rows: list[list[Cell]] = [
        [
            name,
            cell(rate(each.flagged if each is clean else each.flagged[each.succeeded])),
            Value(claims["flagged"].get(paper, {}).get(name.partition("_")[0])),
            "" if each is clean else cell(auroc(clean.score, each.score[each.succeeded]), False),
        ]
        for name, each in found.outcomes.items()
    ]
    sizes = list(next(iter(found.sweep.values())))
    tables = [
        table("black", "Accuracy under black-box attacks, made on a substitute (Table 2)"),
        table("grey", "Accuracy under grey-box attacks, made on the bare network (Table 3)"),
        table("white", "Accuracy under white-box PGD with BPDA (Table 4)"),
        Table(
            "detection",
            "Images flagged (Table 5); the paper's AUROC is about 0.997",
            ["images", "ours", "paper", "AUROC"],
            rows,
        ),
        Table(
            "sweep",
            "Accuracy against ε under white-box PGD (Figure 10)",
            ["defence", *(f"{size * 255:.0f}/255" for size in sizes)],
            [[name, *map(cell, each.values())] for name, each in found.sweep.items()],
        ),
    ]
    fields = {name: mscn(each / 255)[:, None] for name, each in found.examples.items()}
    plots = {
        "roc": roc(clean.score, scores),
        "accuracy_by_eps": lines(
            {name: (sizes, [one.value or 0 for one in each.values()]) for name, each in found.sweep.items()},
            xlabel="ε",
            ylabel="accuracy",
        ),
        "mscn_histograms": histograms(fields, "MSCN coefficient", (-2.5, 2.5)),
    }
    galleries = {
        "white_box": gallery("White-box PGD", found.examples["clean"], *found.strongest),
        "mscn": (
            f"MSCN maps, from the top: {', '.join(fields)}.",
            sheet([stretched(each) for each in fields.values()]),
        ),
    }
    lead = "The paper's guard, with its recipe and no recovery classifier, beside its comparison defences."
    caution = "The white-box attack is the paper's own, and ignores the detector. suite=adaptive does not."
    return Report(f"The NSS paper on {dataset}", lead, [], tables, plots, galleries, caution=caution)
