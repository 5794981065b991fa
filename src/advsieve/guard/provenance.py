"""How a guard was made."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self


@dataclass
class Provenance:
    """What is not known is None. With no `false_alarm`, the threshold is the method's published one."""

    eps: float | None = None  # the L∞ budget that it was fitted for
    false_alarm: float | None = None
    dataset: str | None = None
    # The sizes of the splits. Other sizes would reach into the images that trained its classifier.
    splits: dict[str, int] | None = None
    seed: int | None = None
    accuracy: dict[str, Any] | None = None  # the classifier's, on held-out images
    class_names: list[str] = field(default_factory=list)
    fitted_on: list[str] = field(default_factory=list)  # marks of images, which no evaluation may judge
    calibrated_on: list[str] = field(default_factory=list)  # those of them that taught it nothing
    findings: dict[str, Any] = field(default_factory=dict)  # for reports; nothing depends on them

    @classmethod
    def from_about(cls, about: dict[str, Any]) -> Self:
        """From the `about` of a guard's manifest."""
        names = {each.name for each in fields(cls)}
        known = {key: value for key, value in about.items() if key in names and key != "findings"}
        return cls(**known, findings={key: value for key, value in about.items() if key not in known})

    def about(self, lists: bool = True) -> dict[str, Any]:
        """Without `lists`, the long ones of names and marks are left out."""
        left_out = ("findings",) if lists else ("findings", "class_names", "fitted_on", "calibrated_on")
        return {key: value for key, value in asdict(self).items() if key not in left_out} | self.findings
