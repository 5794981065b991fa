"""The ShuffleDetect paper's tables and figures, from the recorded votes."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.detectors.shuffle import votes_needed
from advsieve.detectors.squeezing import PAPER_THRESHOLD
from advsieve.metrics import rate
from advsieve.ops.stopping import replay
from advsieve.report import shuffle_claims as paper
from advsieve.report.figures import histograms, surfaces
from advsieve.report.page import Report
from advsieve.report.tables import Table, cell
from advsieve.report.votes import LEAST_SUCCESS, RATIOS, confusion, flagged, psi, s_min, t_optimal

SEQUENTIAL_ERROR_RATE = 0.03


class Ballot(NamedTuple):
    """One attack on one network. The last three are for the successes alone, if there are enough to count."""

    succeeded: Tensor
    labels: Tensor
    targets: Tensor
    shuffled: Tensor | None  # the label, then the label after each shuffle
    squeezing: Tensor | None
    by_patch: Tensor | None  # the label after one shuffle at each patch size

    @property
    def votes(self) -> Tensor:
        assert self.shuffled is not None
        return self.shuffled[:, 1:] != self.shuffled[:, :1]


class Poll(NamedTuple):
    rows: Tensor  # which images the network gets right
    ballots: dict[str, Ballot]  # "clean" first
    costs: dict[str, float]


def shuffle_report(
    polls: Mapping[str, Poll], names: Sequence[str], patches: Sequence[int], notes: list[str]
) -> Report:
    tables = [table for network, each in polls.items() for table in _tables(network, each, patches)]
    costs = [
        [
            network,
            f"{each.costs['seconds']:.2f}",
            paper.claim(paper.SECONDS, network, "", "{:.1f}"),
            f"{each.costs['shuffling'] / each.costs['seconds']:.1%}",
            f"{each.costs['permutations'] / 1e3:.1f} kB beside {each.costs['weights'] / 1e6:.0f} MB",
        ]
        for network, each in polls.items()
    ]
    columns = [
        "network",
        "seconds an image",
        "paper, on a V100",
        "share spent shuffling",
        "memory beside the weights",
    ]
    plots = {}
    for network, each in polls.items():
        counted = {name: ballot.votes for name, ballot in each.ballots.items() if ballot.shuffled is not None}
        shares = {name: votes.float().mean(1) for name, votes in counted.items()}
        plots[f"{network}_votes"] = histograms(shares, "share of shuffles that change the label", (0, 1))
        plots[f"{network}_psi"] = surfaces({name: psi(votes) for name, votes in counted.items()}, "s", "t")
    lead = (
        "ShuffleDetect with the permutations of the paper's Table A3. "
        "No attacker here knows of the detector. "
        f"An attack counts only if it succeeds on {LEAST_SUCCESS:.0%} of the images."
    )
    tables.append(Table("cost", "Latency and memory", columns, costs))
    return Report(
        "The ShuffleDetect paper", lead, notes, tables, plots, files={"votes.csv": _votes_csv(polls, names)}
    )


def _tables(network: str, poll: Poll, patches: Sequence[int]) -> Iterator[Table]:
    counted = {name: ballot for name, ballot in poll.ballots.items() if ballot.shuffled is not None}
    clean = counted["clean"]

    def table(key: str, title: str, columns: list[str], rows: list[list[str]]) -> Table:
        return Table(f"{network}_{key}", f"{network}: {title}", ["images", *columns], rows)

    def theirs(claims: paper.Claims, name: str, form: str = "{:.1f}%") -> str:
        return paper.claim(claims, network, name, form)

    rows = [
        [name, cell(rate(each.succeeded)), theirs(paper.SUCCESS, name)] for name, each in poll.ballots.items()
    ]
    yield table("success", "successful attacks", ["ours", "paper, Table 2"], rows[1:])

    rows = [
        [
            name,
            *(
                text
                for ratio in RATIOS
                for text in (cell(rate(flagged(each.votes, ratio))), theirs(paper.FLAGGED[ratio], name))
            ),
        ]
        for name, each in counted.items()
    ]
    columns = [text for ratio in RATIOS for text in (f"R = {ratio}", "paper")]
    yield table("flagged", "images flagged (FPR and DR; Tables 8 to 12)", columns, rows)

    rows = []
    for name, each in list(counted.items())[1:]:
        for ratio in RATIOS:
            found, most = (
                confusion(clean.votes[each.succeeded], each.votes, ratio),
                t_optimal(clean.votes[each.succeeded], each.votes, ratio),
            )
            scores = (f"{value:.2f}" for value in (found.precision, found.recall, found.f1))
            rows.append(
                [
                    name,
                    str(ratio),
                    *map(str, found),
                    *scores,
                    theirs(paper.F1[ratio], name, "{:.2f}"),
                    str(most),
                    theirs(paper.T_OPTIMAL.get(ratio, {}), name, "{:.0f}"),
                ]
            )
    columns = ["R", "TP", "FP", "FN", "precision", "recall", "F1", "paper", "t_optimal", "paper"]
    yield table("confusion", "against the same images unattacked (Tables 9 to 12, and 16)", columns, rows)

    rows = [
        [
            name,
            f"{each.votes.float().mean():.1%}",
            theirs(paper.VOTES, name),
            cell(rate(each.votes.any(1))),
            str(s_min(each.votes)),
            theirs(paper.S_MIN, name, "{:.0f}"),
        ]
        for name, each in counted.items()
    ]
    yield table(
        "votes",
        "the votes (Tables 5 to 7)",
        ["mean share", "paper", "with any vote (M)", "s_min", "paper"],
        rows,
    )

    yield table(
        "patches",
        "the label after one shuffle: true, other or target (Table 4)",
        [f"{size} px" for size in patches],
        _patch_rows(counted),
    )

    assert clean.squeezing is not None
    alarms = int(flagged(clean.votes, RATIOS[0]).sum())
    equal = torch.cat([clean.squeezing.sort(descending=True).values, torch.tensor([-1.0])])[alarms]
    rows = [
        [
            name,
            cell(rate(flagged(each.votes, RATIOS[0]))),
            cell(rate(each.squeezing >= PAPER_THRESHOLD)),
            theirs(paper.SQUEEZING, name),
            cell(rate(each.squeezing > equal)),
        ]
        for name, each in counted.items()
        if each.squeezing is not None
    ]
    columns = ["ShuffleDetect", f"squeezing at {PAPER_THRESHOLD}", "paper", "squeezing at equal false alarms"]
    yield table("squeezing", "images flagged, beside Feature Squeezing (Table 17)", columns, rows)

    untargeted = [each.votes for each in list(counted.values())[1:] if (each.targets < 0).all()]
    targeted = [each.votes for each in counted.values() if (each.targets >= 0).all()]
    groups = {"clean": [clean.votes], "untargeted": untargeted, "targeted": targeted}
    rows = [[name, *sequential_cells(torch.cat(votes))] for name, votes in groups.items() if votes]
    yield table(
        "sequential",
        f"stopping early, at an error rate of {SEQUENTIAL_ERROR_RATE}",
        ["passes", "times fewer", "same verdict"],
        rows,
    )


def sequential_cells(votes: Tensor) -> list[str]:
    total = votes.shape[1]
    needed = votes_needed(total, RATIOS[0])
    cast, ayes = replay(votes, needed, SEQUENTIAL_ERROR_RATE)
    same, passes = (
        (ayes * total > (needed - 0.5) * cast) == flagged(votes, RATIOS[0]),
        1 + float(cast.float().mean()),
    )
    return [f"{passes:.1f}", f"{(1 + total) / passes:.1f}", cell(rate(same))]


def _patch_rows(counted: Mapping[str, Ballot]) -> list[list[str]]:
    rows = []
    for name, each in counted.items():
        assert each.by_patch is not None
        true, target = (
            (each.by_patch == wanted[each.succeeded, None]).float().mean(0)
            for wanted in (each.labels, each.targets)
        )
        rows.append(
            [
                name,
                *(
                    f"{a:.0%}, {max(0, 1 - a - b):.0%}, {b:.0%}"
                    for a, b in zip(true.tolist(), target.tolist(), strict=True)
                ),
            ]
        )
    return rows


def _votes_csv(polls: Mapping[str, Poll], names: Sequence[str]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["network", "attack", "image", "squeezing", "votes"])
    for network, poll in polls.items():
        for attack, ballot in poll.ballots.items():
            if ballot.squeezing is not None:
                for row, score, votes in zip(
                    poll.rows[ballot.succeeded], ballot.squeezing.tolist(), ballot.votes.tolist(), strict=True
                ):
                    # Letters, which a spreadsheet will not read as one long number.
                    writer.writerow(
                        [network, attack, names[row], score, "".join("ny"[vote] for vote in votes)]
                    )
    return text.getvalue()
