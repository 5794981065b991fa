"""Rates with their n and 95% intervals, from one verdict per image and attack."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Z_95 = 1.959963984540054


class Outcomes(NamedTuple):
    """What happened to each source image under one attack, or under none."""

    true_label: Tensor
    target: Tensor  # −1 unless the attack is targeted
    classifier_label: Tensor  # the bare classifier's
    label: Tensor  # the whole guard's
    purified_label: Tensor  # the guard's, had the image been flagged
    score: Tensor
    flagged: Tensor
    succeeded: Tensor
    out_of_budget: Tensor  # the attack went too far, and was judged with its change shrunk

    def correct(self, labels: Tensor) -> Tensor:
        return labels == self.true_label

    def undetected_errors(self) -> Tensor:
        return ~self.correct(self.label) & ~self.flagged


class Estimate(NamedTuple):
    """With nothing to measure, the value and its interval are None."""

    value: float | None
    n: int
    low: float | None = None
    high: float | None = None


def _wilson(share: float, n: int) -> tuple[float, float]:
    spread = Z_95**2 / n
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = ((share + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def rate(events: Tensor) -> Estimate:
    """The share of True, with its Wilson interval."""
    if not len(events):
        return Estimate(None, 0)
    share = int(events.sum()) / len(events)
    return Estimate(share, len(events), *_wilson(share, len(events)))


def auroc(clean: Tensor, attacked: Tensor) -> Estimate:
    """The chance that an attacked image outscores a clean one, with ties as half.

    Its variance is at most that of a rate over the smaller group, which gives a cautious interval.
    """
    if not len(clean) or not len(attacked):
        return Estimate(None, 0)
    # A score that is not a number is always flagged.
    clean, attacked = (torch.where(each.isfinite(), each, torch.inf) for each in (clean, attacked))
    ordered = clean.sort().values
    below, up_to = (int(torch.searchsorted(ordered, attacked, right=side).sum()) for side in (False, True))
    area = (below + up_to) / (2 * len(clean) * len(attacked))
    return Estimate(area, len(attacked), *_wilson(area, min(len(clean), len(attacked))))


def summarise(
    clean: Outcomes,
    attacks: Mapping[str, Outcomes],
    harmless: Mapping[str, Tensor] | None = None,
    aware: Collection[str] = (),
) -> dict[str, Any]:
    """The body of `metrics.json`. Each section's `intervals` gives every rate's own n, low and high.

    `harmless` holds the flags of clean images after each harmless change. An `aware` attack stops just under
    the threshold, where it outscores most clean images, so an AUROC would flatter the detector.
    """
    eligible = clean.correct(clean.classifier_label)
    sections = {
        name: _section(
            len(eligible),
            success_rate=rate(each.succeeded[eligible]),
            detection_rate=rate(each.flagged[each.succeeded]),
            auroc=Estimate(None, 0) if name in aware else auroc(clean.score, each.score[each.succeeded]),
            failed_attack_flag_rate=rate(each.flagged[eligible & ~each.succeeded]),
            out_of_budget_rate=rate(each.out_of_budget[eligible]),
            **_accuracies(each),
        )
        for name, each in attacks.items()
    }
    everything = [clean, *attacks.values()]
    worst = _section(
        len(eligible),
        defended_accuracy=rate(torch.stack([each.correct(each.label) for each in everything]).all(0)),
        undetected_error_rate=rate(torch.stack([each.undetected_errors() for each in everything]).any(0)),
    )
    unattacked = _section(len(eligible), false_alarm_rate=rate(clean.flagged), **_accuracies(clean))
    changed = {
        name: _section(len(each), false_alarm_rate=rate(each)) for name, each in (harmless or {}).items()
    }
    return {"clean": unattacked, "harmless": changed, "attacks": sections, "worst_case": worst}


def _accuracies(outcomes: Outcomes) -> dict[str, Estimate]:
    return {
        "accuracy": rate(outcomes.correct(outcomes.classifier_label)),
        "defended_accuracy": rate(outcomes.correct(outcomes.label)),
        "purified_accuracy": rate(outcomes.correct(outcomes.purified_label)),
        "undetected_error_rate": rate(outcomes.undetected_errors()),
    }


def _section(n: int, **estimates: Estimate) -> dict[str, Any]:
    values = {name: each.value for name, each in estimates.items()}
    intervals = {name: {"n": each.n, "low": each.low, "high": each.high} for name, each in estimates.items()}
    return {"n": n, **values, "intervals": intervals}


def estimate_of(section: Mapping[str, Any], name: str) -> Estimate:
    return Estimate(section[name], **section["intervals"][name])
