"""The one object that is both measured and deployed."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from advsieve.detectors.base import Detector, above
from advsieve.errors import InputError
from advsieve.guard.manifest import write
from advsieve.guard.provenance import Provenance
from advsieve.images import as_images
from advsieve.nets.adapter import NO_LABEL, labels_in, logits_in_batches, predict
from advsieve.nets.behaviour import probe_images
from advsieve.ops.devices import Network, device_of, evaluating
from advsieve.part import Part
from advsieve.pictures.choice import Size, own_preprocessing
from advsieve.pictures.decode import Picture, name_of, read_image
from advsieve.pictures.preprocessing import Preprocessing, Resize
from advsieve.pictures.views import Views, in_groups, views_of
from advsieve.purifiers import DEFAULT_PURIFIER, Purifier

USUAL_EPS = 8 / 255
_PIXELS_AT_ONCE = 2**20

# A batch is the classifier's input as it is. Pictures go through the preprocessing.
Images = Tensor | Iterable[Picture]


class Verdict(NamedTuple):
    label: Tensor
    score: Tensor
    flagged: Tensor

    def undetected_errors(self, labels: Tensor) -> Tensor:
        """Where the label is wrong and the image is not flagged."""
        return (self.label != labels) & ~self.flagged


class Judgement(NamedTuple):
    """A picture's verdict. `reason` says why it is flagged, unless that is its own score."""

    label: int
    score: float
    flagged: bool
    reason: str


class Guard(nn.Module):
    """Flags images that score above `threshold`, and those whose score or logits are not numbers. With a
    purifier, flagged images are purified and then labelled by the recovery classifier, or by the classifier
    if there is none.

    `image_shape` is the C×H×W that the threshold holds for, `preprocessing` says how a picture gets there,
    and `provenance` how the guard was made. A `noise_tuned` copy of the classifier serves `certify` alone.
    """

    def __init__(
        self,
        classifier: nn.Module,
        detector: Detector,
        threshold: float,
        purifier: nn.Module | None = None,
        recovery: nn.Module | None = None,
        image_shape: Sequence[int] | None = None,
        provenance: Provenance | None = None,
        preprocessing: Preprocessing | None = None,
        noise_tuned: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if math.isnan(threshold):
            raise InputError(
                "A guard's threshold cannot be NaN. Set it on clean images that all get a score."
            )
        self.classifier, self.detector, self.threshold = classifier, detector, threshold
        self.purifier, self.recovery, self.noise_tuned = purifier, recovery, noise_tuned
        image_shape = image_shape or (preprocessing.shape if preprocessing else None)
        self.image_shape = None if image_shape is None else tuple(image_shape)
        self.provenance = provenance or Provenance()
        self.preprocessing = preprocessing or _implied_preprocessing(classifier, self.image_shape)

    @classmethod
    def fit(
        cls,
        classifier: nn.Module | str,
        images: Images,
        labels: Tensor | Sequence[int],
        eps: float = USUAL_EPS,
        false_alarm: float | None = None,
        *,
        size: Size = None,
        resize: Resize = None,
        interpolation: str | None = None,
        detector: str | Detector = "fused",
        repair: bool = True,
        purifier: Purifier | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> "Guard":
        """Guard a classifier against L∞ attacks of size `eps`, given a few hundred clean images.

        `classifier` is a network, or a name for `load_classifier`. Pictures reach it by its library's steps,
        or by a `resize` of the short side and a centre crop to `size`; `resize="stretch"` squashes them.

        Half of the images set the threshold for `false_alarm` (0.02 by default; ShuffleDetect's default
        is its paper's rule). The rest teach the detector and, if `repair`, the purifier and recovery
        classifier. The classifier is left as it was.
        """
        from advsieve.api import fit_guard  # Lightning is slow to import

        if purifier is not None and not repair:
            raise InputError("A purifier has no effect with repair=False. Give only one of the two.")
        steps = {"size": size, "resize": resize, "interpolation": interpolation}
        parts = detector, (purifier or DEFAULT_PURIFIER()) if repair else None
        return fit_guard(classifier, images, labels, eps, false_alarm, *parts, steps, seed, progress)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        classifier: nn.Module | None = None,
        *,
        detector: Any = None,
        purifier: Any = None,
    ) -> "Guard":
        """Read a saved guard, which holds no code. For a network of your own pass `classifier`: a copy gets
        the saved weights. For a `detector` or `purifier` of your own, pass its class.
        """
        from advsieve.guard.saving import load

        (guard := load(folder, classifier, detector, purifier)).warm_up()
        return guard

    def save(self, folder: str | Path) -> None:
        """One that is already in the folder stays whole until the new one is."""
        from advsieve.guard.saving import encoded

        write(*encoded(self), Path(folder))

    @property
    def about(self) -> dict[str, Any]:
        """The provenance, as `guard.json` has it."""
        return self.provenance.about()

    @torch.no_grad()
    def forward(self, images: Images) -> Verdict:
        if not isinstance(images, Tensor):
            return self._verdict_on_pictures(images)
        verdicts = []
        with evaluating(self):
            for batch in filter(len, self._batches(images)):
                logits = logits_in_batches(self.classifier, batch)
                watches = getattr(self.detector, "classifier", None) is self.classifier and isinstance(
                    self.detector, Detector
                )
                score = self.detector.score_given(batch, logits) if watches else self.detector.score(batch)
                label, flagged = labels_in(logits), above(score, self.threshold)
                if (unjudged := (label == NO_LABEL) & ~flagged).any():
                    score, flagged = torch.where(unjudged, torch.nan, score), flagged | unjudged
                label[flagged] = self.recover(batch[flagged])
                verdicts.append((label, score, flagged))
        columns = zip(*(verdicts or [self._verdict_on_pictures([])]), strict=True)
        return Verdict(*(torch.cat(column).to(images.device) for column in columns))

    def judge(self, pictures: Sequence[Views]) -> list[Judgement]:
        """A picture has its first view's label and its highest score, and is flagged if any view is."""
        views = (image for picture in pictures for image in picture.images)
        verdicts = (self(torch.stack(list(alike))) for _, alike in groupby(views, Tensor.size))
        rows = (row for each in verdicts for row in zip(*(column.tolist() for column in each), strict=True))
        return [_merged([list(islice(rows, len(frame))) for frame in each.frames]) for each in pictures]

    @torch.no_grad()
    def flag(self, images: Images) -> Tensor:
        """`guard(images).flagged` alone, which can take less work."""
        if not isinstance(images, Tensor):
            return self(images).flagged
        flags = []
        with evaluating(self):
            for batch in self._batches(images):
                flagged = self.detector.exceeds(batch, self.threshold)
                flags.append(
                    flagged.masked_scatter(~flagged, predict(self.classifier, batch[~flagged]) == NO_LABEL)
                )
        return torch.cat(flags).to(images.device)

    def preprocess(self, images: Images) -> Tensor:
        """The classifier's input, as N×C×H×W floats."""
        if isinstance(images, Tensor):
            return as_images(images)
        read = self.preprocessing or read_image
        return as_images(stacked([read(picture, name) for picture, name in named(images)]))

    def purify(self, images: Images) -> Tensor:
        """The best pictures for the unchanged classifier."""
        return self._filtered(self.purifier, images)

    def recover(self, images: Images) -> Tensor:
        """The labels that the images get if they are flagged."""
        labeller = self.classifier if self.recovery is None else self.recovery
        return predict(labeller, self._filtered(self.repair, images))

    @property
    def repair(self) -> Callable[[Tensor], Tensor] | None:
        """What a flagged image goes through before it is labelled."""
        tailored = self.recovery is not None and isinstance(self.purifier, Purifier)
        return self.purifier.for_recovery if tailored else self.purifier  # type: ignore[union-attr, return-value]

    @property
    def for_smoothing(self) -> nn.Module:
        """The network whose smoothed label is certified."""
        return self.classifier if self.noise_tuned is None else self.noise_tuned

    def warm_up(self) -> None:
        """Compile or load the kernels now, so that no request has to wait for that."""
        if self.image_shape:
            # One image and several can take different kernels.
            for images in probe_images(self.image_shape)[:3].split(2):
                for part in (self.detector, self.purifier):
                    if isinstance(part, Part):
                        part.warm_up(images)

    @torch.no_grad()
    def _filtered(self, step: Callable[[Tensor], Tensor] | None, images: Images) -> Tensor:
        images = self.preprocess(images)
        if step is None or not len(images):
            return images
        with evaluating(self):
            return torch.cat([step(batch).to(images.device) for batch in self._batches(images)])

    def reseeded(self, seed: int) -> Self:
        """The same guard with other randomness in its detector. This one keeps its own."""
        twin = copy.copy(self)
        twin._modules = dict(self._modules)
        twin.detector = reseeded(self.detector, seed)
        return twin

    def check_shape(self, images: Tensor) -> None:
        if self.image_shape not in (None, images.shape[1:]):
            raise InputError(
                f"This guard is calibrated for C×H×W = {self.image_shape}, not {tuple(images.shape[1:])}. "
                "Give it images of that size, or a list of pictures, or fit a guard on these."
            )

    def _batches(self, images: Tensor) -> Iterator[Tensor]:
        images = as_images(images)
        self.check_shape(images)
        device = device_of(self, images.device)
        at_once = max(8, _PIXELS_AT_ONCE // (images.shape[2] * images.shape[3]))
        return (batch.to(device) for batch in images.split(at_once))

    def _verdict_on_pictures(self, pictures: Iterable[Picture]) -> Verdict:
        views = (views_of(picture, self.preprocessing, name) for picture, name in named(pictures))
        groups: Iterable[list[Views]] = in_groups(views)
        rows = [row for group in groups for row in self.judge(group)]
        kinds = torch.long, torch.float32, torch.bool
        return Verdict(
            *(torch.tensor([row[at] for row in rows], dtype=kind) for at, kind in enumerate(kinds))
        )


def reseeded(part: Network, seed: int) -> Network:
    twin: Any = copy.copy(part)
    if hasattr(twin, "reseed"):
        twin.reseed(seed)
    return twin


def named(pictures: Iterable[Picture]) -> Iterator[tuple[Picture, str]]:
    """Each picture, with what errors call it."""
    if isinstance(pictures, str | bytes | os.PathLike | Image.Image) or hasattr(pictures, "read"):
        raise InputError("Give the pictures as a list, even a single one: [picture].")
    if hasattr(pictures, "__array__") or not isinstance(pictures, Iterable):
        raise InputError(
            f"Images must be a tensor or a list of pictures, not {type(pictures).__name__}. "
            "Use torch.as_tensor."
        )
    return ((each, name_of(each, f"pictures[{at}]")) for at, each in enumerate(pictures))


def stacked(images: Sequence[Tensor]) -> Tensor:
    if len({each.shape for each in images}) != 1:
        raise InputError("Give at least one picture, and all at one size unless there is a preprocessing.")
    return torch.stack(list(images))


def _implied_preprocessing(classifier: nn.Module, shape: Any) -> Preprocessing | None:
    """A named model's own, or else that pictures come at the guard's size."""
    if (own := own_preprocessing(classifier)) and shape in (None, own.shape):
        return own
    return None if shape is None else Preprocessing(shape)


def _merged(frames: list[list[tuple[int, float, bool]]]) -> Judgement:
    """Frames may differ in their labels, but the views of one frame may not."""
    scores = [score for frame in frames for _, score, _ in frame]
    label, _, flagged = frames[0][0]
    if not all(map(math.isfinite, scores)):
        return Judgement(label, math.nan, True, "its score is not a number")
    reason = "" if flagged else next(filter(None, map(_fault, frames, range(len(frames)))), "")
    return Judgement(label, max(scores), flagged or bool(reason), reason)


def _fault(views: list[tuple[int, float, bool]], index: int) -> str:
    (label, _, flagged), *shown = views
    if flagged:
        return f"frame {index + 1}"
    if any(each[2] or each[0] != label for each in shown):
        return f"frame {index + 1}, " * bool(index) + "as it looks with its transparency"
    return ""
