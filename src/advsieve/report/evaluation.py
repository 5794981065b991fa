"""Everything that an evaluation found, and its plain files."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from itertools import chain
from typing import Any

from torch import Tensor

from advsieve.adaptive.checks import what_ran
from advsieve.metrics import Outcomes, rate, summarise

_LABELS = (
    "label",
    "score",
    "flagged",
    "true_label",
    "classifier_label",
    "purified_label",
    "target",
    "succeeded",
    "out_of_budget",
)
IMAGE_COLUMNS = ("image", "attack", *_LABELS)


@dataclass(frozen=True)
class Evaluation:
    """`outcomes` and `examples` hold "clean" and then each attack. `setup` says what was judged."""

    setup: dict[str, Any]
    attacks: dict[str, dict[str, Any]]
    names: list[str]
    outcomes: dict[str, Outcomes]
    examples: dict[str, tuple[Tensor, Tensor | None]]
    reviews: dict[str, dict[str, Any]]  # of the adaptive attacks
    notes: list[str]

    @property
    def verdict(self) -> str:
        """The result in plain words."""
        clean, worst = self.metrics["clean"], self.metrics["worst_case"]
        unaware = (self.outcomes[name] for name, each in self.attacks.items() if each["knows"] != "guard")
        caught = [flag for each in unaware for flag in each.flagged[each.succeeded].tolist()]
        detection = (
            f" It caught {sum(caught) / len(caught):.1%} of {len(caught):,} successful attacks that "
            "were made without knowing of it."
            if caught
            else ""
        )
        return (
            f"Of {clean['n']:,} clean images the guard flagged {clean['false_alarm_rate']:.1%} and labelled "
            f"{clean['defended_accuracy']:.1%} correctly.{detection} Taking each image's worst case "
            "over all the attacks, "
            f"{worst['defended_accuracy']:.1%} kept the right label, and "
            f"{worst['undetected_error_rate']:.1%} got a wrong one without being flagged."
        )

    @property
    def attacker(self) -> str:
        """Which attacker the detection rates are for, with the adaptive figure beside them."""
        adaptive = [name for name, settings in self.attacks.items() if settings["knows"] == "guard"]
        if not adaptive:
            return "Every attacker here knows the classifier but not the guard. No adaptive attack was run."
        figures = {name: rate(self.outcomes[name].undetected_errors()) for name in adaptive}
        found = ", ".join(f"{each.value:.1%} under {name} (n={each.n})" for name, each in figures.items())
        caution = (
            ""
            if any(len(self.attacks[name]["effort"]["attacks"]) > 3 for name in adaptive)
            else " suite=adaptive tries harder."
        )
        told = [f"An attacker who knows the guard gets wrong labels past it unflagged: {found}.{caution}"]
        for name, review in self.reviews.items():
            told.append(f"{name} ran {what_ran(review['ran'])}.")
            if failed := [check["name"] for check in review["checks"] if check["passed"] is False]:
                told.append(f"Its figure may be too low, as these checks failed: {', '.join(failed)}.")
        return " ".join(told)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        summary = summarise(self.outcomes["clean"], {name: self.outcomes[name] for name in self.attacks})
        for name, settings in self.attacks.items():
            summary["attacks"][name]["settings"] = settings
        for name, review in self.reviews.items():
            summary["attacks"][name] |= review
        return summary | {"attacker": self.attacker, "notes": self.notes, "setup": self.setup}

    def image_rows(self) -> Iterator[list[Any]]:
        for attack, outcomes in self.outcomes.items():
            columns = [getattr(outcomes, name) for name in _LABELS]
            values = [
                (column if column.is_floating_point() else column.long()).tolist() for column in columns
            ]
            for name, *row in zip(self.names, *values, strict=True):
                yield [name, attack, *row]

    def metrics_json(self) -> str:
        return json.dumps(self.metrics, indent=2, ensure_ascii=False) + "\n"

    def images_csv(self) -> str:
        # Image and attack names always start with a letter, so no cell can be taken for a formula.
        csv.writer(text := StringIO()).writerows(chain([IMAGE_COLUMNS], self.image_rows()))
        return text.getvalue()
