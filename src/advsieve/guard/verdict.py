"""What a guard says of images, and of a picture that has several frames or views."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Flags(NamedTuple):
    """The part of a verdict that an exported guard gives too."""

    label: Tensor
    score: Tensor
    flagged: Tensor

    def undetected_errors(self, labels: Tensor) -> Tensor:
        """Where the label is wrong and the image is not flagged."""
        return (self.label != labels) & ~self.flagged


class Verdict(Flags):
    """It unpacks as `label, score, flagged`.

    `p_value` bounds the chance that a clean image scores as high, `classifier_label` is the bare
    classifier's, and `evidence` names what raised each score most.
    """

    p_value: Tensor
    classifier_label: Tensor
    evidence: list[str]

    def explained(self, p_value: Tensor, classifier_label: Tensor, evidence: list[str]) -> Self:
        self.p_value, self.classifier_label, self.evidence = p_value, classifier_label, evidence
        return self

    def rows(self) -> list[Judgement]:
        columns = (each.tolist() for each in (*self, self.p_value, self.classifier_label))
        return [*map(Judgement, *columns, self.evidence, strict=True)]

    @classmethod
    def from_rows(cls, rows: Sequence[Judgement]) -> Self:
        kinds = torch.long, torch.float32, torch.bool, torch.float32, torch.long
        *flags, p_value, bare = (
            torch.tensor([row[at] for row in rows], dtype=kind) for at, kind in enumerate(kinds)
        )
        return cls(*flags).explained(p_value, bare, [row.evidence for row in rows])


class Judgement(NamedTuple):
    """One picture's verdict. `reason` says why it is flagged, unless that is its own score."""

    label: int
    score: float
    flagged: bool
    p_value: float
    classifier_label: int
    evidence: str
    reason: str = ""


def merged(frames: list[list[Judgement]]) -> Judgement:
    """Frames may differ in their labels, but the views of one frame may not."""
    first, views = frames[0][0], [view for frame in frames for view in frame]
    highest = max(views, key=lambda view: view.score if math.isfinite(view.score) else math.inf)
    whole = highest._replace(label=first.label, classifier_label=first.classifier_label)
    if not math.isfinite(highest.score):
        return whole._replace(score=math.nan, flagged=True, reason="its score is not a number")
    reason = (
        "" if first.flagged else next(filter(None, map(_fault, frames, range(len(frames)), strict=True)), "")
    )
    return whole._replace(flagged=first.flagged or bool(reason), reason=reason)


def _fault(views: list[Judgement], index: int) -> str:
    first, *shown = views
    if first.flagged:
        return f"frame {index + 1}"
    if any(each.flagged or each.label != first.label for each in shown):
        return f"frame {index + 1}, " * bool(index) + "as it looks with its transparency"
    return ""
