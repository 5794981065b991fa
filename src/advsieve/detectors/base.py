"""What every detector offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from advsieve.detectors.curriculum import varied_examples
from advsieve.nets.adapter import logits_in_batches
from advsieve.part import Part

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData


def above(scores: Tensor, threshold: float) -> Tensor:
    """Which scores are flagged. One that is not a number always is."""
    return (scores > threshold) | ~scores.isfinite()


class Detector(Part, ABC):
    """Scores images, higher meaning more suspicious. It holds no threshold."""

    learns: ClassVar[bool] = False
    # The attack families that it learns from. With none, it learns from the run's one `attack`.
    families: Sequence[str] = ()
    lessons: int | None = None  # how many attacks of those to make; None chooses by image size
    highest_score: ClassVar[float | None] = None  # for a score that has an upper bound
    passes: int = 1  # through the classifier, that its surrogate's gradient keeps in memory
    traceable: ClassVar[bool] = False  # whether torch.export can follow `explained`
    spares_harmless: ClassVar[bool] = False  # whether its threshold allows for harmless changes too

    @property
    def evidence(self) -> Sequence[str]:
        """The names of what its score rests on."""
        return [type(self).__name__]

    @property
    def learns_from_attacks(self) -> bool:
        return self.learns

    def fit_to(self, data: FitData) -> None:
        if not self.learns:
            return
        examples = varied_examples(data, self.families, self.lessons) if self.families else data.pairs()
        if type(self).fit is not Detector.fit:
            return self.fit(*examples)
        # The same as `fit`, with the measuring spread over the devices.
        self._learn_finite(data.measured(self, self.measure, each) for each in examples)

    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        """Learn from clean and attacked images: a copy of each clean one, unless it has `families`."""
        with torch.no_grad():
            rows = self.measure(clean), self.measure(attacked)
        self._learn_finite(rows)

    def _learn_finite(self, rows: Iterable[Tensor], **options: Any) -> None:
        """What cannot be measured is flagged, whatever is learnt."""
        self.learn(*(each[each.reshape(len(each), -1).isfinite().all(1)] for each in rows), **options)

    def measure(self, images: Tensor) -> Tensor:
        """One row for each image, for `learn`."""
        return images

    def learn(self, clean: Tensor, attacked: Tensor) -> None:
        """Learn from measured rows."""

    def published_threshold(self) -> float | None:
        """The threshold of the method's own rule, for a method that is not calibrated by default."""
        return None

    @abstractmethod
    def score(self, images: Tensor) -> Tensor:
        """(N,) scores."""

    def score_given(self, images: Tensor, logits: Tensor) -> Tensor:
        """`score` of float images, with their logits from the classifier that it watches, to spare a pass."""
        return self.score(images)

    def explained(self, images: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """`score_given`, and the place in `evidence` of what raised each score most."""
        scores = self.score_given(images, logits)
        return scores, torch.zeros_like(scores, dtype=torch.long)

    def surrogate(self, images: Tensor) -> Tensor:
        """A stand-in for `score`, on the same scale, that has gradients. Adaptive attacks climb it."""
        return self.score(images)

    def features(self, images: Tensor) -> Tensor:
        """N×F differentiable values that the score rests on, which an attack can copy from a clean image."""
        return self.surrogate(images)[:, None]

    def exceeds(self, images: Tensor, threshold: float) -> Tensor:
        """Whether each image is flagged, which some detectors can tell with less work than its score."""
        return above(self.score(images), threshold)


class ClassifierDetector(Detector):
    """A detector that watches the classifier. A guard saves the classifier's weights only once."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    @classmethod
    def for_classifier(cls, classifier: nn.Module, **config: Any) -> Self:
        return cls(classifier, **config)

    def own_state(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.state_dict().items() if not name.startswith("classifier.")}

    def logits(self, images: Tensor, half: bool = False) -> Tensor:
        return logits_in_batches(self.classifier, images, half)
