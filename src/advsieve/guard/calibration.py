"""Thresholds with a stated false-alarm rate, and p-values."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.detectors.base import above
from advsieve.errors import InputError, check_rate
from advsieve.images import as_images
from advsieve.nets.behaviour import probe_images
from advsieve.ops.devices import device_of, evaluating

DEFAULT_FALSE_ALARM = 0.02
# After a harmless change, false alarms may rise to this many times the rate.
_CHANGED_RATE = 2.5


def _rate(false_alarm: float) -> Fraction:
    check_rate(false_alarm)
    return Fraction(false_alarm).limit_denominator(10**9)


def images_needed(false_alarm: float) -> int:
    return math.ceil(1 / _rate(false_alarm)) - 1


def check_calibration_size(count: int, false_alarm: float, left_out: int = 0) -> None:
    aside = f", besides {left_out} that repeat others or taught the guard" * bool(left_out)
    if count < images_needed(false_alarm):
        raise InputError(
            f"false_alarm={false_alarm:g} needs at least {images_needed(false_alarm)} clean calibration "
            f"images, and there are {count}{aside}. Give more images, or raise false_alarm."
        )


def conformal_threshold(clean_scores: Tensor, false_alarm: float) -> float:
    """The ⌈(n + 1)(1 − rate)⌉-th smallest of n held-out clean scores.

    A new clean image scores strictly above it with a probability of at most `false_alarm`.
    """
    check_calibration_size(len(clean_scores), false_alarm)
    rank = math.ceil((len(clean_scores) + 1) * (1 - _rate(false_alarm)))
    return float(clean_scores.kthvalue(rank).values)


def check_judged(judged: Tensor, names: Sequence[str], what: str) -> None:
    if not judged.all():
        rows = torch.nonzero(~judged)[:, 0].tolist()
        others = f" and {len(rows) - 1} more" if rows[1:] else ""
        raise InputError(
            f"The {what} NaN or infinity for {names[rows[0]]}{others}. Remove such pictures, or mend "
            "the cause: often a blank picture, divided by its own deviation."
        )


def check_can_flag(detector: nn.Module, clean: Tensor, clean_scores: Tensor, false_alarm: float) -> None:
    """Refuse a rate whose threshold no score can pass, as too many clean images get the highest."""
    highest = _highest_score(detector, clean, clean_scores)
    if highest is None or conformal_threshold(clean_scores, false_alarm) < highest:
        return
    count, tied = len(clean_scores), int((clean_scores >= highest).sum())
    lowest = math.ceil(1000 * Fraction(tied + 1, count + 1)) / 1000
    mend = f"Use false_alarm={lowest:g} or more, or" if lowest < 1 else "No rate works, so use"
    raise InputError(
        f"At false_alarm={false_alarm:g} this detector would flag nothing: {tied} of {count} clean images "
        f"get its highest score. {mend} another detector."
    )


@torch.no_grad()
def _highest_score(detector: Any, clean: Tensor, scores: Tensor) -> float | None:
    """A score that clean images share as their highest, and that noise cannot beat, is taken for a bound."""
    if (stated := getattr(detector, "highest_score", None)) is not None or (scores == scores.max()).sum() < 2:
        return stated
    patterns = probe_images(clean.shape[1:])
    noisy = torch.cat([patterns, *(patterns.lerp(each, 0.9) for each in as_images(clean[:4]).cpu())])
    with evaluating(detector):
        beaten = above(detector.score(noisy.to(device_of(detector, noisy.device))), float(scores.max())).any()
    return None if beaten else float(scores.max())


class Calibration:
    """K×N scores of held-out clean images: as they are, and then after each harmless change, if any."""

    def __init__(self, scores: Tensor) -> None:
        self.scores = scores.detach().cpu().double().sort(1).values

    def threshold(self, false_alarm: float) -> float:
        allowed = _CHANGED_RATE * false_alarm
        changed = [conformal_threshold(each, allowed) for each in self.scores[1:] if allowed < 1]
        return max([conformal_threshold(self.scores[0], false_alarm), *changed])

    def p_values(self, scores: Tensor) -> Tensor:
        """The lowest rates whose thresholds would flag these scores: (1 + those as high) / (n + 1)."""
        rows, count = self.scores.shape
        wanted = torch.where(scores.isfinite(), scores, torch.inf).cpu().double().repeat(rows, 1)
        shares = (count + 1 - torch.searchsorted(self.scores, wanted)).double() / (count + 1)
        shares[1:] /= _CHANGED_RATE
        return shares.amax(0).float().to(scores.device)
