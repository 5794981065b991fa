"""Whether altered images keep their labels, asked in bfloat16 first and in float32 for the close calls."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from advsieve.nets.adapter import logits_of, margin_against
from advsieve.nets.behaviour import LEAST_WEIGHTS
from advsieve.ops.devices import batch_size_for, evaluating, has_bfloat16

# A call is close within this many of the image's own rounding errors, and this share of its largest logit.
_ERRORS, _SHARE = 3, 1 / 64


class Screen:
    """For a batch of images on the classifier's device. Without `half`, all is asked in float32.

    Each image is classified in both precisions. That measures the rounding error, so a network that suffers
    in bfloat16 has all its calls made again.
    """

    def __init__(self, classifier: nn.Module, images: Tensor, half: bool) -> None:
        self.classifier, self.batch_size = classifier, batch_size_for(images)
        logits = self._logits(images)
        self.labels = logits.argmax(1)
        self.doubt: Tensor | None = None
        large = sum(each.numel() for each in classifier.parameters()) >= LEAST_WEIGHTS
        if half and large and has_bfloat16(images.device.type):
            # It has just run in float32, so a failure here means that it has a step without bfloat16.
            with suppress(RuntimeError, TypeError):
                error = (self._logits(images, half=True) - logits).abs().amax(1)
                self.doubt = _ERRORS * error + _SHARE * logits.abs().amax(1)

    def changed(self, altered: Callable[[Tensor], Tensor], sources: Tensor) -> Tensor:
        """Whether each altered image has another label than the image that `sources` numbers.

        `altered` makes those at the given places in `sources`, so that only a batch is held at a time.
        """
        labels, places = self.labels[sources], torch.arange(len(sources), device=sources.device)
        changed = torch.zeros_like(places, dtype=torch.bool)
        if self.doubt is not None:
            margins = torch.cat(
                [
                    margin_against(self._logits(altered(batch), half=True), labels[batch])
                    for batch in places.split(self.batch_size)
                ]
            )
            # Negated, so that NaN counts as close.
            changed, places = margins > 0, places[~(margins.abs() > self.doubt[sources])]
        for batch in places.split(self.batch_size) if len(places) else ():
            changed[batch] = self._logits(altered(batch)).argmax(1) != labels[batch]
        return changed

    @torch.no_grad()
    def _logits(self, images: Tensor, half: bool = False) -> Tensor:
        with evaluating(self.classifier), torch.autocast(images.device.type, torch.bfloat16, enabled=half):
            return logits_of(self.classifier, images)
