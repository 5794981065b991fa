"""The default detector: colour statistics together with the classifier's response to six views."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.detectors.base import ClassifierDetector
from advsieve.errors import InputError
from advsieve.images import as_images
from advsieve.nets.adapter import margin_against
from advsieve.nets.experts import Experts
from advsieve.ops.colour import from_opponent, to_opponent
from advsieve.ops.devices import in_batches
from advsieve.ops.nss import nss_features
from advsieve.ops.residuals import Residuals, noise_levels, residuals, surprise

FAMILIES = ("fgsm", "pgd", "pgd_l2", "cw", "deepfool", "square")
STATISTICS = ("nss", "noise")
VIEWS = ("mirror", "shift", "zoom", "calmer", "calmer_colour", "rougher")
PARTS = ("margin", *STATISTICS, *VIEWS)

_WIDTHS = {"margin": 3} | dict.fromkeys(VIEWS, 5)
_WIDTHS_PER_CHANNEL = {"nss": 18, "noise": 12}


class FusedDetector(ClassifierDetector):
    """Logistic regressions on the `parts`, fitted on attacks of the `families`. It takes 7 forward passes.

    A strong attack shows in the statistics. A faint one hides from them, but is brittle: the label's lead
    melts once the image is moved, or nudged the way that makes it smoother.
    """

    learns = True
    passes = 1 + len(VIEWS)

    def __init__(
        self,
        classifier: nn.Module,
        families: Sequence[str] = FAMILIES,
        parts: Sequence[str] = PARTS,
        lessons: int | None = None,
    ) -> None:
        super().__init__(classifier)
        for name, given, known in (("families", families, FAMILIES), ("parts", parts, PARTS)):
            if not given or set(given) - set(known):
                raise InputError(f"Choose {name} from [{','.join(known)}], not {given}.")
        if lessons is not None and lessons < 1:
            raise InputError(f"lessons must be at least 1, not {lessons}. Use null to choose by image size.")
        self.families, self.lessons = list(families), lessons
        self.parts = [part for part in PARTS if part in parts]
        self.config = {"families": self.families, "parts": self.parts, "lessons": lessons}
        self.experts = Experts()

    def measure(self, images: Tensor) -> Tensor:
        return in_batches(self._measure, as_images(images))

    def learn(self, clean: Tensor, attacked: Tensor) -> None:
        columns = self.columns(clean.shape[1])
        panels = [self.parts, ["margin", *STATISTICS], ["margin", "noise"]]
        chosen = {
            tuple(at for part in self.parts if part in panel for at in columns[part]) for panel in panels
        }
        self.experts.fit(clean, attacked, sorted(filter(None, chosen), key=len, reverse=True))

    def columns(self, width: int) -> dict[str, range]:
        """Where each part lies in measured rows of this width."""
        fixed, each = (
            sum(table.get(part, 0) for part in self.parts) for table in (_WIDTHS, _WIDTHS_PER_CHANNEL)
        )
        channels, start, spans = (width - fixed) // max(each, 1), 0, {}
        for part in self.parts:
            spans[part] = range(
                start, start := start + (_WIDTHS.get(part) or _WIDTHS_PER_CHANNEL[part] * channels)
            )
        return spans

    def features(self, images: Tensor) -> Tensor:
        return self.experts.standardised(self.measure(images)).float()

    def score(self, images: Tensor) -> Tensor:
        return self.experts(self.measure(images)) if len(images) else as_images(images).new_zeros(0)

    def _measure(self, images: Tensor) -> Tensor:
        found = residuals(images)
        # All the views go through the classifier together, which spares small batches most of its overhead.
        views = [view(part, images, found) for part in self.parts if part in VIEWS]
        logits = self.logits(torch.cat([images, *views])).unflatten(0, (1 + len(views), -1))
        columns = [_confidence(logits[0])] if "margin" in self.parts else []
        if "nss" in self.parts:
            columns.append(_colour_nss(images))
        if "noise" in self.parts:
            columns.append(noise_levels(found))
        if views:
            columns += _response(logits[0].repeat(len(views), 1), logits[1:].flatten(0, 1)).split(len(images))
        return torch.cat(columns, dim=1)


def view(name: str, images: Tensor, found: Residuals) -> Tensor:
    height, width = images.shape[2:]
    if name == "mirror":
        return images.flip(3)
    if name == "shift":
        return F.pad(images, (1, 0, 1, 0), mode="replicate")[..., :-1, :-1]
    if name == "zoom":
        top, left = (min(-(-side // 28), (side - 1) // 2) for side in (height, width))
        return F.interpolate(
            images[..., top : height - top, left : width - left], (height, width), mode="bilinear"
        )
    if name == "calmer":
        levels = -2 * surprise(found.either)
    elif name == "rougher":
        levels = 2 * surprise(found.both)
    else:
        weights = images.new_tensor([0, 1, 1] if images.shape[1] == 3 else [1])
        levels = -3 * surprise(found.both * weights[:, None, None])
    return (images + from_opponent(levels) / 255).clamp(0, 1)


def _confidence(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(1)
    return torch.stack([(first - second + 0.02).log(), first - logits.mean(1), _spread(logits)], dim=1)


def _response(logits: Tensor, viewed: Tensor) -> Tensor:
    """The label's margin in a view, and how its logit, its lead over the runner-up and all logits moved."""
    top = logits.topk(2).indices
    change = viewed - logits
    first, second = (change.gather(1, top) - change.mean(1, keepdim=True)).unbind(1)
    margin = -margin_against(viewed, top[:, 0])
    size, lead = _spread(change), first - second
    return torch.stack(
        [margin.asinh(), (2 * first).asinh(), (2 * lead).asinh(), size.log(), lead / size], dim=1
    )


def _spread(logits: Tensor) -> Tensor:
    return (logits.var(1, correction=0) + 1e-4).sqrt()


def _colour_nss(images: Tensor) -> Tensor:
    """The 18 features of the luminance and of each chroma plane, with their long tails drawn in."""
    planes = to_opponent(images) / images.shape[1] ** 0.5
    planes = torch.cat([planes[:, :1], planes[:, 1:] + 0.5], dim=1).clamp(0, 1)
    return (20 * nss_features(planes.flatten(0, 1)[:, None])).asinh().view(len(images), -1)
