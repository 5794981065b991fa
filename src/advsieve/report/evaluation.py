"""Everything that an evaluation found, with its report."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advsieve.adaptive.checks import Check, what_ran
from advsieve.metrics import Outcomes, rate, summarise
from advsieve.report.certified import certified_caution, certified_plot, certified_table, certified_verdict
from advsieve.report.figures import roc_points, sheet
from advsieve.report.ladder import (
    accuracy_curve,
    breaking_point,
    curve_plot,
    ladder,
    ladder_table,
    not_tested,
)
from advsieve.report.logs import Logs
from advsieve.report.page import Report
from advsieve.report.plots import captions_of, curve_plots, drawn_scores, gallery, score_plots
from advsieve.report.tables import audit_tables, evaluation_tables, lambda_tables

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
    harmless: dict[str, Tensor]  # the flags after each harmless change
    outcomes: dict[str, Outcomes]
    examples: dict[str, tuple[Tensor, Tensor | None]]
    reviews: dict[str, dict[str, Any]]  # of the adaptive attacks
    notes: list[str]
    certified: dict[str, Any] | None = None
    distance: Tensor | None = None  # of each image's smallest attack
    class_names: Sequence[str] = ()

    @property
    def guarded(self) -> bool:
        return self.setup["detector"] is not None

    @property
    def aware(self) -> list[str]:
        """The attacks that aim at the detector too."""
        return [name for name, each in self.attacks.items() if each["knows"] != "classifier"]

    @property
    def _checks(self) -> list[Check]:
        return [Check(**each) for review in self.reviews.values() for each in review["checks"]]

    @property
    def doubts(self) -> list[str]:
        """The failed checks that could hide undetected errors."""
        return [check.name for check in self._checks if check.may_hide_errors]

    @property
    def failures(self) -> list[str]:
        return [str(check) for check in self._checks if check.passed is False]

    @cached_property
    def smallest(self) -> dict[str, Any] | None:
        """Another attack in the same ball may have broken an image that seemed to need more."""
        if (distance := self.distance) is None:
            return None
        own = next(each for each in self.attacks.values() if each["method"] == "SmallestAttack")
        for name, each in self.attacks.items():
            if each["budget"] == own["budget"]:
                broken = self.outcomes[name].undetected_errors()
                distance = torch.where(broken, distance.clamp(max=own["eps"]), distance)
        text = breaking_point(distance, own["norm"])
        return {"norm": own["norm"], "eps": own["eps"], "summary": text, "curve": accuracy_curve(distance)}

    @property
    def verdict(self) -> str:
        """The result in plain words."""
        clean, worst = self.metrics["clean"], self.metrics["worst_case"]
        breaks = f" {self.smallest['summary']}" if self.smallest else ""
        proved = certified_verdict(self.certified) if self.certified else ""
        if not self.guarded:
            left = f", and {worst['defended_accuracy']:.1%} under each one's worst attack" * bool(
                self.attacks
            )
            right = f"Of {clean['n']:,} clean images {clean['accuracy']:.1%} are labelled correctly"
            return f"{right}{left}.{breaks}{proved}"
        unaware = (self.outcomes[name] for name in self.attacks if name not in self.aware)
        caught = [flag for each in unaware for flag in each.flagged[each.succeeded].tolist()]
        detection = (
            f" It caught {sum(caught) / len(caught):.1%} of {len(caught):,} successful attacks that "
            "were made without knowing of it."
            if caught
            else ""
        )
        change, changed = max(self.metrics["harmless"].items(), key=lambda each: each[1]["false_alarm_rate"])
        attacked = (
            f"{detection} Taking each image's worst case over all the attacks, "
            f"{worst['defended_accuracy']:.1%} kept the right label, and "
            f"{worst['undetected_error_rate']:.1%} got a wrong one without being flagged."
        )
        return (
            f"Of {clean['n']:,} clean images the guard flagged {clean['false_alarm_rate']:.1%} and labelled "
            f"{clean['defended_accuracy']:.1%} correctly. After a harmless change it flagged up to "
            f"{changed['false_alarm_rate']:.1%} ({change})." + attacked * bool(self.attacks) + breaks + proved
        )

    @property
    def attacker(self) -> str:
        """Which attacker the detection rates are for, with the adaptive figure beside them."""
        if self.certified and not self.attacks:
            return certified_caution(self.certified)
        adaptive = [name for name in self.attacks if name in self.reviews]
        if not adaptive:
            return "Every attacker here knows the classifier but not the guard. No adaptive attack was run."
        figures = {name: rate(self.outcomes[name].undetected_errors()) for name in adaptive}
        found = ", ".join(f"{each.value:.1%} under {name} (n={each.n})" for name, each in figures.items())
        caution = (
            ""
            if any(len(self.attacks[name]["effort"]["attacks"]) > 3 for name in adaptive)
            else " suite=adaptive tries harder."
        )
        who = (
            "the guard gets wrong labels past it unflagged" if self.guarded else "the model gets wrong labels"
        )
        told = [f"An attacker who knows {who}: {found}.{caution}"]
        for name, review in self.reviews.items():
            told.append(f"{name} ran {what_ran(review['ran'])}.")
            if failed := [check["name"] for check in review["checks"] if check["passed"] is False]:
                told.append(f"Its figure may be too low, as these checks failed: {', '.join(failed)}.")
        return " ".join(told)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        summary = summarise(
            self.outcomes["clean"],
            {name: self.outcomes[name] for name in self.attacks},
            self.harmless,
            self.aware,
        )
        for name, settings in self.attacks.items():
            summary["attacks"][name]["settings"] = settings
        for name, review in self.reviews.items():
            summary["attacks"][name] |= review
        whole = summary | {"attacker": self.attacker, "notes": self.notes, "setup": self.setup}
        whole |= {"ladder": (found := ladder(self.outcomes, self.attacks, self.guarded))}
        whole |= {"not_tested": not_tested(found, self.attacks, bool(self.certified))}
        whole |= {"smallest": self.smallest} if self.smallest else {}
        whole |= {"certified": self.certified} if self.certified else {}
        # Just what the file would give back.
        return json.loads(json.dumps(whole, default=repr))

    def image_rows(self) -> Iterator[list[Any]]:
        for attack, outcomes in self.outcomes.items():
            columns = [getattr(outcomes, name) for name in _LABELS]
            values = [
                (column if column.is_floating_point() else column.long()).tolist() for column in columns
            ]
            for name, *row in zip(self.names, *values, strict=True):
                yield [name, attack, *row]

    def save(self, folder: str | Path) -> None:
        """Write `report.html`, `metrics.json`, `images.csv` and `tables.json`."""
        self._report().save(Path(folder), self.setup["command"], self.setup)

    def publish(self, folder: Path, logs: Logs) -> None:
        self._report().publish(folder, self.setup["command"], self.setup, logs)
        sections = {name: self.metrics[name] for name in ("clean", "worst_case")} | self.metrics["attacks"]
        sections |= {f"harmless/{name}": each for name, each in self.metrics["harmless"].items()}
        named = (
            (f"{name}/{key}", value) for name, section in sections.items() for key, value in section.items()
        )
        logs.metrics({key: value for key, value in named if isinstance(value, int | float)})
        logs.table("images", IMAGE_COLUMNS, self.image_rows())
        logs.table("examples", ("picture", "image", "attack", *_LABELS[:4]), self._example_rows())
        clean, attacked = drawn_scores(self.outcomes)
        curves = (
            (attack, zip(*roc_points(clean, scores), strict=True))
            for attack, scores in attacked.items()
            if attack not in self.aware
        )
        rows = ([attack, *map(float, point)] for attack, curve in curves for point in curve)
        logs.table("roc", ("attack", "false alarms", "detected"), rows)

    def _report(self) -> Report:
        metrics = self.metrics
        # Image and attack names always start with a letter, so no cell can be taken for a formula.
        csv.writer(images := StringIO()).writerows(chain([IMAGE_COLUMNS], self.image_rows()))
        tables, plots = evaluation_tables(metrics) + audit_tables(metrics), curve_plots(self.reviews)
        if self.guarded:
            plots = score_plots(self.outcomes, self.setup["threshold"], self.aware) | plots
        if least := self.smallest:
            plots = {"accuracy_by_budget": curve_plot(least["curve"], least["norm"], least["eps"])} | plots
        if self.certified:
            tables.insert(0, certified_table(self.certified))
            plots = {"certified": certified_plot(self.certified)} | plots
        return Report(
            (
                "{model}, guarded by {detector}, on {dataset}" if self.guarded else "{model} on {dataset}"
            ).format(**self.setup),
            self.verdict,
            self.notes,
            tables,
            plots,
            {name: self._gallery(name) for name in self.attacks},
            {
                "metrics.json": json.dumps(metrics, indent=2, ensure_ascii=False) + "\n",
                "images.csv": images.getvalue(),
            },
            self.attacker,
            self._subject(),
            ladder_table(metrics["ladder"], self.attacks, self.guarded) if self.attacks else None,
            metrics["not_tested"],
            lambda_tables(self.setup["guard"]),
        )

    def _subject(self) -> dict[str, str]:
        setup = self.setup
        parts = [f"the {setup['detector']} detector, at a threshold of {setup['threshold']:.4g}"]
        parts += [f"a {key}" for key in ("purifier", "companion") if setup[key]]
        return {
            "Model": str(setup["model"]),
            "Weights' SHA-256": setup["weights_sha256"],
            "Pictures are": "taken as they are"
            if setup["preprocessing"] == "None"
            else setup["preprocessing"],
            "Guard": "; ".join(parts) if self.guarded else "none",
            "Data": f"{len(self.names):,} images of {setup['dataset']}, listed in images.csv",
        }

    def _gallery(self, name: str) -> tuple[str, bytes]:
        clean, attacked, images = self.outcomes["clean"], self.outcomes[name], self.examples["clean"][0]
        captions = [
            captions_of(each, labels, self.class_names, len(images))
            for each, labels in ((clean, clean.true_label), (attacked, attacked.label))
        ]
        return gallery(name, images, *self.examples[name], captions)

    def _example_rows(self) -> Iterator[list[Any]]:
        for attack, (images, _) in self.examples.items():
            for row, image in enumerate(images):
                values = (getattr(self.outcomes[attack], name)[row].item() for name in _LABELS[:4])
                yield [sheet([image[None]]), self.names[row], attack, *values]
