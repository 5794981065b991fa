"""A cascade of two small networks on the evidence."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.detectors.base import ClassifierDetector
from advsieve.detectors.curriculum import FAMILIES, varied_examples
from advsieve.detectors.fused.evidence import LEAD, PARTS, STATISTICS, observed, rows_of, spans_of
from advsieve.detectors.fused.views import VIEWS
from advsieve.errors import InputError
from advsieve.images import as_images, is_small
from advsieve.metrics import auroc
from advsieve.nets.fitted import check_fitted
from advsieve.nets.perceptron import Perceptron
from advsieve.ops.devices import batch_size_for, full_precision, in_batches

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData

USUAL_PARTS = ("margin", *STATISTICS, "calmer", "calmer_mirror", "wider", "consensus")
# Passes on small images are cheap, and their cheap evidence is weak.
_DOUBTED = {True: 0.35, False: 0.15}
# A lead below this share of the logits' spread could be lost in rounding.
_CLOSE = 0.25


class FusedDetector(ClassifierDetector):
    """Reads the `parts`, and learns from attacks of the `families`.

    A strong attack shows in the statistics. A faint one hides from them, but is brittle: the label's lead
    melts once the image is moved, or made smoother. A screen reads the statistics and one view, and settles
    all but the `doubted` share of clean images. Only the others get the remaining views.
    """

    learns = traceable = spares_harmless = True
    first_view: Tensor  # its place among the parts, or −1
    _first_view = -1  # the same as a number, since a graph cannot branch on a tensor
    gate: Tensor  # the screen's log-odds below which an image is settled

    def __init__(
        self,
        classifier: nn.Module,
        families: Sequence[str] = FAMILIES,
        parts: Sequence[str] = USUAL_PARTS,
        lessons: int | None = None,
        doubted: float | None = None,
    ) -> None:
        super().__init__(classifier)
        for name, given, known in (("families", families, FAMILIES), ("parts", parts, PARTS)):
            if not given or set(given) - set(known):
                raise InputError(f"Choose {name} from [{','.join(known)}], not {given}.")
        if "consensus" in parts and not set(parts) & set(VIEWS):
            raise InputError("The part consensus compares views. Add some, or leave it out.")
        if lessons is not None and lessons < 1:
            raise InputError(f"lessons must be at least 1, not {lessons}. Use null to choose by image size.")
        if doubted is not None and not 0 < doubted <= 1:
            raise InputError(
                f"doubted must be above 0 and at most 1, not {doubted}. Use null to choose by image size."
            )
        self.families, self.lessons, self.doubted = list(families), lessons, doubted
        self.parts = [part for part in PARTS if part in parts]
        self.passes = 1 + len(set(parts) & set(VIEWS))
        self.config = {"families": self.families, "parts": self.parts, "lessons": lessons, "doubted": doubted}
        self._add_networks()

    def _add_networks(self) -> None:
        self.screen, self.judge = Perceptron(), Perceptron()
        self.register_buffer("first_view", torch.tensor(-1))
        self.register_buffer("gate", torch.tensor(0.0))
        self.register_load_state_dict_post_hook(_read_first_view)

    def fit_to(self, data: FitData) -> None:
        examples = varied_examples(data, self.families, self.lessons)
        small = is_small(data.defence[0].shape[1:])
        # On small images the views move the logits little more than bfloat16 would.
        half = data.half and not small
        rows = (data.measured(self, partial(self.measure, half=half), each, half) for each in examples)
        self._learn_finite(rows, doubted=self.doubted or _DOUBTED[small])

    def measure(self, images: Tensor, half: bool = False) -> Tensor:
        """With `half`, the classifier runs in bfloat16, but for the images' own logits in a close call."""

        def rows(batch: Tensor) -> Tensor:
            logits = self.logits(batch, half)
            if half and (close := logits.topk(2).values.diff()[:, 0] > -_CLOSE * logits.std(1)).any():
                logits[close] = self.logits(batch[close])
            return rows_of(logits, observed(batch, self.parts, partial(self.logits, half=half)), self.parts)

        return in_batches(rows, as_images(images))

    def learn(self, clean: Tensor, attacked: Tensor, doubted: float | None = None) -> None:
        spans = spans_of(self.parts, clean.shape[1])
        # A mirror serves best, unless the classifier tells left from right.
        telling = {
            at: auroc(attacked[:, spans[part][LEAD]], clean[:, spans[part][LEAD]]).value or 0
            for at, part in enumerate(self.parts)
            if part in VIEWS
        }
        self.first_view.fill_(max(telling, key=telling.__getitem__, default=-1))
        _read_first_view(self)
        widths = [len(spans[part]) for part in self._cheap_parts()]
        self.screen.fit(self._cheap_columns(clean), self._cheap_columns(attacked), widths)
        self.judge.fit(clean, attacked, [*map(len, spans.values())])
        share = doubted or self.doubted or _DOUBTED[True]
        self.gate.fill_(self.screen(self._cheap_columns(clean)).quantile(1 - share))

    def score_rows(self, rows: Tensor) -> Tensor:
        """The scores of measured rows: below 0 by the screen's log-odds, or else above 0 by the judge's."""
        screened = self.screen(self._cheap_columns(rows)) - self.gate.to(rows)
        return torch.where(screened >= 0, F.softplus(self.judge(rows) - self.gate.to(rows)), screened)

    def warm_up(self, images: Tensor) -> None:
        observed(images, [part for part in self.parts if part in STATISTICS], self.logits)

    def features(self, images: Tensor) -> Tensor:
        return self.judge.standardised(self.measure(images)).float()

    def score(self, images: Tensor) -> Tensor:
        images = as_images(images)
        return self.score_given(images, self.logits(images)) if len(images) else images.new_zeros(0)

    @property
    def evidence(self) -> Sequence[str]:
        return self.parts

    def score_given(self, images: Tensor, logits: Tensor) -> Tensor:
        return self.explained(images, logits)[0]

    def explained(self, images: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            # A graph has no cascade, so every image gets every view.
            rows = rows_of(logits, observed(images, self.parts, self.logits), self.parts)
            scores = self.score_rows(rows)
            screened = self._weightiest(self.screen, self._cheap_columns(rows), self._cheap_parts())
            return scores, torch.where(scores < 0, screened, self._weightiest(self.judge, rows, self.parts))
        size = batch_size_for(images)
        with full_precision():
            scores, evidence = map(
                torch.cat,
                zip(*map(self._cascade, images.split(size), logits.split(size), strict=True), strict=True),
            )
        return scores, evidence

    def _cascade(self, images: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """`score_rows`, measuring no more than it needs."""
        check_fitted(self.screen.mean)
        cheap = self._cheap_parts()
        seen = observed(images, cheap, self.logits)
        scores = self.screen(rows := rows_of(logits, seen, cheap)) - self.gate.to(logits)
        evidence = self._weightiest(self.screen, rows, cheap)
        if not (doubted := scores >= 0).any():
            return scores, evidence
        rest = observed(images[doubted], [part for part in self.parts if part not in cheap], self.logits)
        rows = rows_of(
            logits[doubted], rest | {part: each[doubted] for part, each in seen.items()}, self.parts
        )
        evidence[doubted] = self._weightiest(self.judge, rows, self.parts)
        return scores.masked_scatter(doubted, self.score_rows(rows)), evidence

    def _weightiest(self, network: Perceptron, rows: Tensor, parts: Sequence[str]) -> Tensor:
        found = network.weightiest(rows.detach(), [*map(len, spans_of(parts, rows.shape[1]).values())])
        return found.new_tensor([self.parts.index(part) for part in parts])[found].to(rows.device)

    def _cheap_columns(self, rows: Tensor) -> Tensor:
        spans = spans_of(self.parts, rows.shape[1])
        return rows[:, [at for part in self._cheap_parts() for at in spans[part]]]

    def _cheap_parts(self) -> list[str]:
        first = self._first_view
        return [part for at, part in enumerate(self.parts) if at == first or part in ("margin", *STATISTICS)]


def _read_first_view(detector: FusedDetector, *_: object) -> None:
    detector._first_view = int(detector.first_view)
