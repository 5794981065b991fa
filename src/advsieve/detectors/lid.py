"""Local intrinsic dimensionality (Ma et al. 2018)."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.detectors.base import ClassifierDetector
from advsieve.errors import InputError
from advsieve.images import as_images, to_uint8
from advsieve.nets.experts import Experts
from advsieve.nets.fitted import check_fitted, resize_buffers
from advsieve.ops.devices import device_of, in_batches

_REFERENCES, _NEIGHBOURS = 100, 20
# Bounds on what is kept of a large network's activations.
_MOST_LAYERS, _MOST_SIDE = 16, 8


class LidDetector(ClassifierDetector):
    """Logistic regression on each layer's LID = −1 / mean log(rᵢ / r₂₀), over the distances r to the 20
    nearest of 100 clean images. A saved guard holds those 100 images.
    """

    learns = True
    references: Tensor

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__(classifier)
        self.regression = Experts()
        self.register_buffer("references", torch.zeros(0, dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(resize_buffers)
        self._known: tuple[Tensor | None, list[Tensor]] = None, []

    @torch.no_grad()
    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        if (count := min(_REFERENCES, len(clean) // 2)) < 3:
            raise InputError(f"LID needs at least 6 images to learn from, not {len(clean)}.")
        # The references are left out of the lessons, as each would be its own nearest neighbour.
        self.references = to_uint8(as_images(clean[:count])).to(device_of(self, clean.device), copy=True)
        rows = self.measure(clean[count:]), self.measure(attacked[count:])
        self.regression.to(self.references.device).fit(*rows, [range(rows[0].shape[1])])

    def measure(self, images: Tensor) -> Tensor:
        check_fitted(self.references)
        if self._known[0] is not self.references:
            with torch.inference_mode(False), torch.no_grad():
                batches = [self._activations(batch / 255) for batch in self.references.split(10)]
                self._known = self.references, [torch.cat(layer) for layer in zip(*batches, strict=True)]
        return in_batches(self._dimensions, as_images(images))

    def score(self, images: Tensor) -> Tensor:
        return self.regression(self.measure(images))

    def _dimensions(self, images: Tensor) -> Tensor:
        columns = []
        for own, known in zip(self._activations(images), self._known[1], strict=True):
            nearest = torch.cdist(own, known).topk(min(_NEIGHBOURS, len(known)), largest=False).values + 1e-6
            # The logarithm of the LID, whose own tail is too long for a linear model.
            columns.append(-((nearest[:, -1:] / nearest).log().mean(1) + 1e-6).log())
        return torch.stack(columns, dim=1).to(images.device)

    def _activations(self, images: Tensor) -> list[Tensor]:
        seen, caller = [], threading.get_ident()

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            if threading.get_ident() == caller and isinstance(output, Tensor) and len(output) == len(images):
                # A copy, since the next layer may work in place.
                output = output.clone()
                if output.ndim == 4:
                    height, width = (min(side, _MOST_SIDE) for side in output.shape[2:])
                    output = F.adaptive_avg_pool2d(output, (height, width))
                seen.append(output.flatten(1).double())

        layers = [part for part in self.classifier.modules() if not list(part.children())]
        chosen = layers[:: -max(1, -(-len(layers) // _MOST_LAYERS))]
        hooks = [layer.register_forward_hook(keep) for layer in chosen]
        try:
            logits = self.logits(images)
        finally:
            for hook in hooks:
                hook.remove()
        return [*seen, logits.softmax(1).double().to(device_of(self, images.device))]
