"""Everything that an evaluation found, and its plain files."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from advsieve.metrics import Outcomes, summarise

ATTACKER = "The attacker knows the classifier but not the guard. No adaptive attack was run."
_LABELS = (
    "label",
    "score",
    "flagged",
    "true_label",
    "classifier_label",
    "purified_label",
    "target",
    "succeeded",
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
    notes: list[str]

    @cached_property
    def metrics(self) -> dict[str, Any]:
        summary = summarise(self.outcomes["clean"], {name: self.outcomes[name] for name in self.attacks})
        for name, settings in self.attacks.items():
            summary["attacks"][name]["settings"] = settings
        return summary | {"attacker": ATTACKER, "notes": self.notes, "setup": self.setup}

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
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([IMAGE_COLUMNS, *self.image_rows()])
        return text.getvalue()
