"""What detectors and purifiers share: how they are rebuilt, seeded and fitted."""

import inspect
from annotationlib import Format
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

if TYPE_CHECKING:
    from advsieve.loops.sets import FitData


class Part(nn.Module):
    """All that it learns is in its state dict. `config` holds the arguments that rebuild it: by default,
    those that it was made with.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        names = (
            list(inspect.signature(cls.__init__, annotation_format=Format.STRING).parameters)[1:]
            if arguments
            else []
        )
        given = dict(zip(names, arguments, strict=False)) | keywords
        part = super().__new__(cls)
        vars(part)["config"] = {name: each for name, each in given.items() if not isinstance(each, nn.Module)}
        return part

    config: dict[str, Any]

    @classmethod
    def for_classifier(cls, classifier: nn.Module, **config: Any) -> Self:
        return cls(**config)

    @property
    def learns_from_attacks(self) -> bool:
        return type(self).fit is not Part.fit

    def fit_to(self, data: FitData) -> None:
        """How a guard's fit trains it. Override this to make examples of your own."""
        if self.learns_from_attacks:
            self.fit(*data.pairs())

    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        """Learn from clean uint8 images and an attacked copy of each."""

    def warm_up(self, images: Tensor) -> None:
        """Run any kernel that is compiled on first use, on these float images."""

    def reseed(self, seed: int) -> None:
        """Make any randomness repeat, as an evaluation needs."""

    def own_state(self) -> dict[str, Tensor]:
        """Its state dict, less that of any classifier that it watches."""
        return self.state_dict()
