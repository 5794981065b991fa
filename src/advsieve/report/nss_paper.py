"""The NSS paper's tables and figures."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from advsieve.metrics import Estimate, Outcomes, auroc, rate
from advsieve.ops.nss import mscn
from advsieve.report.figures import histograms, lines, roc, sheet, stretched
from advsieve.report.page import Report
from advsieve.report.plots import drawn_scores, gallery
from advsieve.report.tables import Table, cell

Accuracies = Mapping[str, Mapping[str, Estimate]]

_ATTACKS = ("fgsm_eps", "pgd_7", "pgd_20", "pgd_40", "pgd_100", "cw_20", "cw_50")
_STEPS = tuple(f"{steps} steps" for steps in (7, 20, 40, 100, 1000))
_OURS = "nss + bm3d"
# The paper's percentages, in the order of the attacks or steps above.
_BLACK = {
    "mnist": {
        "Madry": "96.8 - - 96.0 95.7 96.4 97.0",
        "thermometer": "- - - 41.1",
        "ME-Net": "93.2 - - 92.8 92.2 98.8 98.7",
        _OURS: "97.6 99.4 99.4 99.4 99.4 99.2 98.9",
    },
    "cifar10": {
        "Madry": "67.0 64.2 - - - 78.7",
        "thermometer": "- 77.7",
        "ME-Net": "92.2 91.8 91.8 91.3 - 93.6 93.6",
        _OURS: "95.7 98.3 98.2 98.2 97.9 93.8 92.8",
    },
    "tiny_imagenet": {
        "ME-Net": "67.1 66.3 60.0 65.8 - 67.6 67.4",
        _OURS: "67.7 68.8 69.1 69.1 68.9 68.3 67.2",
    },
}
_GREY = {
    "mnist": {"ME-Net": "- - 96.2 95.9 95.3 98.8 98.7", _OURS: "97.4 99.4 99.3 99.3 99.3 99.1 98.5"},
    "cifar10": {"ME-Net": "85.1 84.9 84.0 82.9 - 84.0 77.1", _OURS: "88.4 95.0 94.8 94.8 94.5 83.7 75.8"},
    "tiny_imagenet": {
        "ME-Net": "66.5 64.0 62.6 59.2 - 58.3 58.2",
        _OURS: "67.7 69.0 68.9 68.9 68.5 61.2 60.1",
    },
}
_WHITE = {
    "mnist": {
        "Madry": "- - 93.2 91.8 91.6",
        "ME-Net, hardened": "- - 94.0 91.8 91.0",
        _OURS: "- - 95.3 94.9 94.7",
    },
    "cifar10": {
        "Madry": "50.0 47.1 47.0 46.9 46.8",
        "ME-Net, hardened": "74.1 61.6 57.4 55.9 55.1",
        _OURS: "71.2 70.6 70.3 69.9 69.6",
    },
    "tiny_imagenet": {
        "Madry": "23.3 22.4 22.4 22.3 22.1",
        "ME-Net, hardened": "38.8 30.6 29.4 29.0 28.5",
        _OURS: "36.0 35.8 35.7 35.2 34.8",
    },
}
_FLAGGED = {
    "mnist": {"clean": "1.9", "fgsm": "100", "pgd": "100", "cw": "100"},
    "cifar10": {"clean": "2.0", "fgsm": "100", "pgd": "100", "cw": "100"},
    "tiny_imagenet": {"clean": "2.3", "fgsm": "100", "pgd": "100", "cw": "98"},
}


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
    paper = dataset.removesuffix("5k")

    def table(
        key: str,
        title: str,
        ours: Accuracies,
        theirs: Mapping[str, Mapping[str, str]],
        order: tuple[str, ...],
    ) -> Table:
        rows = []
        for name, each in ours.items():
            rows.append([name, cell(found.clean[name]), *map(cell, each.values())])
            claims = dict(zip(order, theirs.get(paper, {}).get(name, "").split(), strict=False))
            if any(claims.get(key, "-") != "-" for key in each):
                rows.append(
                    [
                        f"{name}, paper",
                        "",
                        *(f"{claims[key]}%" if claims.get(key, "-") != "-" else "" for key in each),
                    ]
                )
        return Table(key, title, ["defence", "clean", *next(iter(ours.values()))], rows)

    clean, scores = found.outcomes["clean"], drawn_scores(found.outcomes)[1]
    rows = [
        [
            name,
            cell(rate(each.flagged if each is clean else each.flagged[each.succeeded])),
            f"{claim}%" if (claim := _FLAGGED.get(paper, {}).get(name.partition("_")[0])) else "",
            "" if each is clean else cell(auroc(clean.score, each.score[each.succeeded]), False),
        ]
        for name, each in found.outcomes.items()
    ]
    sizes = list(next(iter(found.sweep.values())))
    tables = [
        table(
            "black",
            "Accuracy under black-box attacks, made on a substitute (Table 2)",
            found.black,
            _BLACK,
            _ATTACKS,
        ),
        table(
            "grey",
            "Accuracy under grey-box attacks, made on the bare network (Table 3)",
            found.grey,
            _GREY,
            _ATTACKS,
        ),
        table("white", "Accuracy under white-box PGD with BPDA (Table 4)", found.white, _WHITE, _STEPS),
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
