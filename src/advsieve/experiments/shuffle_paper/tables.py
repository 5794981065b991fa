"""The ShuffleDetect paper's tables and figures, from the recorded votes."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.detectors.shuffle import votes_needed
from advsieve.detectors.squeezing import PAPER_THRESHOLD
from advsieve.experiments.shuffle_paper.votes import (
    LEAST_SUCCESS,
    RATIOS,
    confusion,
    flagged,
    psi,
    s_min,
    t_optimal,
)
from advsieve.metrics import rate
from advsieve.ops.stopping import replay
from advsieve.report.figures import histograms, surfaces
from advsieve.report.page import Report
from advsieve.report.tables import Cell, Table, Value, cell, published

SEQUENTIAL_ERROR_RATE = 0.03
_PAPER = published("shuffle_paper")

Claims = Mapping[str, Sequence[float | None]]


class Votes(NamedTuple):
    """What the detectors make of an attack's successes."""

    labels: Tensor
    targets: Tensor
    votes: Tensor  # whether each shuffle changes the label
    squeezing: Tensor
    perfect_squeezing: Tensor  # the score if a squeezer gave back the clean image
    by_patch: Tensor  # the label after one shuffle at each patch size


class Ballot(NamedTuple):
    """One attack on one network. It has no votes if it succeeds too seldom to count."""

    succeeded: Tensor
    cast: Votes | None


class Poll(NamedTuple):
    rows: Tensor  # which images the network gets right
    ballots: dict[str, Ballot]  # "clean" first
    costs: dict[str, float]

    @property
    def counted(self) -> dict[str, Votes]:
        return {name: each.cast for name, each in self.ballots.items() if each.cast is not None}


def shuffle_report(
    polls: Mapping[str, Poll], names: Sequence[str], patches: Sequence[int], notes: list[str]
) -> Report:
    tables, plots = [*_overview(polls), _costs(polls)], {}
    for network, poll in polls.items():
        own = _NetworkTables(network, poll)
        tables += [own.rates(), own.confusions(), own.shares(), own.patches(patches), own.squeezing()]
        tables.append(own.sequential())
        counted = {name: each.votes for name, each in poll.counted.items()}
        shares = {name: votes.float().mean(1) for name, votes in counted.items()}
        plots[f"{network}_votes"] = histograms(shares, "share of shuffles that change the label", (0, 1))
        plots[f"{network}_psi"] = surfaces({name: psi(votes) for name, votes in counted.items()}, "s", "t")
    lead = (
        "ShuffleDetect with the permutations of the paper's Table A3. "
        "No attacker here knows of the detector. "
        f"An attack counts only if it succeeds on {LEAST_SUCCESS:.0%} of the images."
    )
    return Report(
        "The ShuffleDetect paper", lead, notes, tables, plots, files={"votes.csv": _votes_csv(polls, names)}
    )


def _overview(polls: Mapping[str, Poll]) -> list[Table]:
    def table(key: str, title: str, claims: Claims, ours: Mapping[str, Mapping[str, Tensor]]) -> Table:
        rows: list[list[Cell]] = []
        for name in dict.fromkeys(name for each in ours.values() for name in each):
            rows.append([name])
            for network, each in ours.items():
                rows[-1] += cell(rate(each[name])) if name in each else "", _claim(claims, network, name)
        return Table(key, title, ["images", *(text for each in ours for text in (each, "paper"))], rows)

    succeeded = {
        network: {name: each.succeeded for name, each in poll.ballots.items() if name != "clean"}
        for network, poll in polls.items()
    }
    caught = {
        network: {name: flagged(each.votes, RATIOS[0]) for name, each in poll.counted.items()}
        for network, poll in polls.items()
    }
    return [
        table("success", "Successful attacks (Table 2)", _PAPER["success"], succeeded),
        table("flagged", f"Images flagged at R = {RATIOS[0]}", _PAPER["flagged"][RATIOS[0]], caught),
    ]


def _costs(polls: Mapping[str, Poll]) -> Table:
    rows: list[list[Cell]] = [
        [
            network,
            Value(each.costs["seconds"], ".2f"),
            _claim(_PAPER["seconds"], network, "clean", ".1f"),
            Value(each.costs["shuffling"] / each.costs["seconds"], ".1%"),
            Value(each.costs["permutations"] / 1e3, ".1f"),
            Value(each.costs["weights"] / 1e6, ".0f"),
        ]
        for network, each in polls.items()
    ]
    columns = ["seconds an image", "paper, on a V100", "share spent shuffling", "kB added", "MB of weights"]
    return Table("cost", "Latency and memory", ["network", *columns], rows)


@dataclass(frozen=True)
class _NetworkTables:
    network: str
    poll: Poll

    def rates(self) -> Table:
        rows: list[list[Cell]] = [[name] for name in self.poll.counted]
        for row, (name, each) in zip(rows, self.poll.counted.items(), strict=True):
            for ratio in RATIOS:
                row += [cell(rate(flagged(each.votes, ratio))), self._claim(_PAPER["flagged"][ratio], name)]
        columns = [text for ratio in RATIOS for text in (f"R = {ratio}", "paper")]
        return self._table("flagged", "images flagged (FPR and DR; Tables 8 to 12)", columns, rows)

    def confusions(self) -> Table:
        rows: list[list[Cell]] = []
        for name, each in self._attacks.items():
            sources = self.poll.counted["clean"].votes[self.poll.ballots[name].succeeded]
            for ratio in RATIOS:
                found = confusion(sources, each.votes, ratio)
                scores = (Value(value, ".2f") for value in (found.precision, found.recall, found.f1))
                rows.append(
                    [
                        name,
                        Value(ratio, "g"),
                        *found,
                        *scores,
                        self._claim(_PAPER["f1"][ratio], name, ".2f"),
                        t_optimal(sources, each.votes, ratio),
                        self._claim(_PAPER["t_optimal"].get(ratio, {}), name, ".0f"),
                    ]
                )
        columns = ["R", "TP", "FP", "FN", "precision", "recall", "F1", "paper", "t_optimal", "paper"]
        title = "against the same images unattacked (Tables 9 to 12, and 16)"
        return self._table("confusion", title, columns, rows)

    def shares(self) -> Table:
        rows: list[list[Cell]] = [
            [
                name,
                Value(float(each.votes.float().mean()), ".1%"),
                self._claim(_PAPER["votes"], name),
                cell(rate(each.votes.any(1))),
                s_min(each.votes),
                self._claim(_PAPER["s_min"], name, ".0f"),
            ]
            for name, each in self.poll.counted.items()
        ]
        columns = ["mean share", "paper", "with any vote (M)", "s_min", "paper"]
        return self._table("votes", "the votes (Tables 5 to 7)", columns, rows)

    def patches(self, sizes: Sequence[int]) -> Table:
        rows: list[list[Cell]] = []
        for name, each in self.poll.counted.items():
            true, target = (each.by_patch == wanted[:, None] for wanted in (each.labels, each.targets))
            shares = torch.stack([true, ~true & ~target, target], dim=2).float().mean(0).tolist()
            rows.append([name, *([Value(share, ".0%") for share in three] for three in shares)])
        title = "the label after one shuffle: true, other or target (Table 4)"
        return self._table("patches", title, [f"{size} px" for size in sizes], rows)

    def squeezing(self) -> Table:
        clean = self.poll.counted["clean"]
        alarms = int(flagged(clean.votes, RATIOS[0]).sum())
        equal = torch.cat([clean.squeezing.sort(descending=True).values, torch.tensor([-1.0])])[alarms]
        rows: list[list[Cell]] = [
            [
                name,
                cell(rate(flagged(each.votes, RATIOS[0]))),
                cell(rate(each.squeezing >= PAPER_THRESHOLD)),
                self._claim(_PAPER["squeezing"], name),
                cell(rate(each.perfect_squeezing >= PAPER_THRESHOLD)),
                cell(rate(each.squeezing > equal)),
            ]
            for name, each in self.poll.counted.items()
        ]
        columns = ["ShuffleDetect", f"squeezing at {PAPER_THRESHOLD}", "paper"]
        columns += ["with a perfect squeezer", "squeezing at equal false alarms"]
        return self._table("squeezing", "images flagged, beside Feature Squeezing (Table 17)", columns, rows)

    def sequential(self) -> Table:
        groups = {
            "clean": [self.poll.counted["clean"].votes],
            "untargeted": [each.votes for each in self._attacks.values() if (each.targets < 0).all()],
            "targeted": [each.votes for each in self._attacks.values() if (each.targets >= 0).all()],
        }
        rows: list[list[Cell]] = [
            [name, *sequential_cells(torch.cat(votes))] for name, votes in groups.items() if votes
        ]
        title = f"stopping early, at an error rate of {SEQUENTIAL_ERROR_RATE}"
        return self._table("sequential", title, ["passes", "times fewer", "same verdict"], rows)

    @property
    def _attacks(self) -> dict[str, Votes]:
        return {name: each for name, each in self.poll.counted.items() if name != "clean"}

    def _table(self, key: str, title: str, columns: list[str], rows: Sequence[Sequence[Cell]]) -> Table:
        return Table(f"{self.network}_{key}", f"{self.network}: {title}", ["images", *columns], rows)

    def _claim(self, claims: Claims, name: str, form: str = ".1%") -> Value:
        return _claim(claims, self.network, name, form)


def _claim(claims: Claims, network: str, attack: str, form: str = ".1%") -> Value:
    return Value(dict(zip(_PAPER["networks"], claims.get(attack, ()), strict=False)).get(network), form)


def sequential_cells(votes: Tensor) -> list[Value]:
    total = votes.shape[1]
    needed = votes_needed(total, RATIOS[0])
    cast, ayes = replay(votes, needed, SEQUENTIAL_ERROR_RATE)
    same = (ayes * total > (needed - 0.5) * cast) == flagged(votes, RATIOS[0])
    passes = 1 + float(cast.float().mean())
    return [Value(passes, ".1f"), Value((1 + total) / passes, ".1f"), cell(rate(same))]


def _votes_csv(polls: Mapping[str, Poll], names: Sequence[str]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["network", "attack", "image", "squeezing", "votes"])
    for network, poll in polls.items():
        for attack, each in poll.counted.items():
            rows = poll.rows[poll.ballots[attack].succeeded]
            for row, score, votes in zip(rows, each.squeezing.tolist(), each.votes.tolist(), strict=True):
                # Letters, which a spreadsheet will not read as one long number.
                writer.writerow([network, attack, names[row], score, "".join("ny"[vote] for vote in votes)])
    return text.getvalue()
