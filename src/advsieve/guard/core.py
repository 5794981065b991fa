"""The one object that is both measured and deployed."""

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from advsieve.detectors.base import ClassifierDetector, Detector, above
from advsieve.errors import InputError
from advsieve.guard.calibration import (
    DEFAULT_FALSE_ALARM,
    Calibration,
    check_calibration_size,
    check_can_flag,
    check_judged,
)
from advsieve.guard.companion import Companion
from advsieve.guard.manifest import write
from advsieve.guard.provenance import Provenance
from advsieve.guard.verdict import Flags, Judgement, Verdict, merged
from advsieve.images import as_images, in_range, mark_of
from advsieve.nets.adapter import NO_LABEL, labels_in, logits_in_batches, predict
from advsieve.nets.behaviour import probe_images
from advsieve.ops.devices import device_of, evaluating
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


class Guard(nn.Module):
    """Flags images that score above `threshold`, and those whose score or logits are not numbers. With a
    purifier, flagged images are purified and then labelled by the recovery classifier, or by the classifier
    if there is none. A `companion` gives the label wherever it is sure and, with no purifier, wherever an
    image is flagged.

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
        companion: Companion | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        super().__init__()
        if math.isnan(threshold):
            raise InputError(
                "A guard's threshold cannot be NaN. Set it on clean images that all get a score."
            )
        self.classifier, self.detector, self.threshold = classifier, detector, threshold
        self.purifier, self.recovery, self.noise_tuned = purifier, recovery, noise_tuned
        self.companion, self.calibration = companion, calibration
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
        companion: nn.Module | str | None = None,
        give_up: float | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Guard:
        """Guard a classifier against L∞ attacks of size `eps`, given a few hundred clean images.

        `classifier` is a network, or a name for `load_classifier`. Pictures reach it by its library's steps,
        or by a `resize` of the short side and a centre crop to `size`; `resize="stretch"` squashes them.

        Half of the images set the threshold for `false_alarm` (0.02 by default; ShuffleDetect's default
        is its paper's rule). The rest teach the detector and, if `repair`, the purifier and recovery
        classifier. The classifier is left as it was.

        A robust `companion`, such as one from `harden`, decides wherever it is sure. That is as often as
        costs `give_up` (0.07) of the accuracy on these images, so it must not have been trained on them.
        """
        from advsieve.api import fit_guard  # Lightning is slow to import

        if purifier is not None and not repair:
            raise InputError("A purifier has no effect with repair=False. Give only one of the two.")
        steps = {"size": size, "resize": resize, "interpolation": interpolation}
        parts = detector, (purifier or DEFAULT_PURIFIER()) if repair else None
        mix = companion, give_up
        return fit_guard(classifier, images, labels, eps, false_alarm, *parts, *mix, steps, seed, progress)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        classifier: nn.Module | None = None,
        *,
        detector: Any = None,
        purifier: Any = None,
        companion: nn.Module | None = None,
    ) -> Guard:
        """Read a saved guard, which holds no code. For a network of your own pass `classifier`: a copy gets
        the saved weights. So with a `companion`. For a `detector` or `purifier` of your own, pass its class.
        """
        from advsieve.guard.saving import load

        (guard := load(folder, classifier, detector, purifier, companion)).warm_up()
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
        if torch.compiler.is_compiling():
            return self._traced(images)
        if not isinstance(images, Tensor):
            views = (views_of(picture, self.preprocessing, name) for picture, name in named(images))
            groups: Iterable[list[Views]] = in_groups(views)
            return Verdict.from_rows([row for group in groups for row in self.judge(group)])
        with evaluating(self):
            found = [
                self._repaired(each, *self._assessed(each)) for each in self._batches(images) if len(each)
            ]
        columns = (torch.cat(column).to(images.device) for column in zip(*found, strict=True))
        return self._verdict(*columns) if found else Verdict.from_rows([])

    def _assessed(self, images: Tensor) -> tuple[Tensor, ...]:
        """The label before any repair, the score, the flag, the bare label and the evidence's number."""
        logits, detector = logits_in_batches(self.classifier, images), self.detector
        # torch.export wraps each module anew, but leaves its attributes as they are.
        if isinstance(detector, ClassifierDetector) and vars(detector.classifier) is vars(self.classifier):
            score, evidence = detector.explained(images, logits)
        else:
            score, evidence = detector.score(images), torch.zeros_like(logits[:, 0], dtype=torch.long)
        label = bare = labels_in(logits)
        flagged, unjudged = above(score, self.threshold), bare == NO_LABEL
        if self.companion is not None:
            own, sure = self.companion(images)
            label, unjudged = torch.where(sure, own, bare), unjudged | (own == NO_LABEL)
        return label, torch.where(unjudged & ~flagged, torch.nan, score), flagged | unjudged, bare, evidence

    def _repaired(
        self, images: Tensor, label: Tensor, score: Tensor, flagged: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        if self.relabels:
            label = label.index_put((flagged,), self.recover(images[flagged]))
        return label, score, flagged, *rest

    def _verdict(
        self, label: Tensor, score: Tensor, flagged: Tensor, bare: Tensor, evidence: Tensor
    ) -> Verdict:
        names = getattr(self.detector, "evidence", [type(self.detector).__name__])
        p_value = self.calibration.p_values(score) if self.calibration else torch.full_like(score, math.nan)
        return Verdict(label, score, flagged).explained(
            p_value, bare, [names[at] for at in evidence.tolist()]
        )

    def _traced(self, images: Any) -> Any:
        """Repair is no graph: `torch.export` leaves it out, and `torch.compile` runs it afterwards."""
        if torch.compiler.is_exporting():
            self.check_traceable()
            self.check_shape(images)
            label, score, flagged, _, _ = self._assessed(as_images(images))
            # A graph cannot refuse bad input, so it flags it.
            valid = in_range(images)
            return Flags(label, torch.where(valid, score, torch.nan), flagged | ~valid)
        networks = [self.classifier] if self.companion is None else [self.classifier, self.companion.network]
        ready = getattr(self.detector, "traceable", False) and not any(
            part.training for each in networks for part in each.modules()
        )
        if not (
            ready and isinstance(images, Tensor) and images.shape[1:] == self.image_shape and len(images)
        ):
            return torch.compiler.disable(self.forward)(images)
        found = self._assessed(as_images(images))
        return torch.compiler.disable(self._finished)(images, found)

    def _finished(self, images: Tensor, found: tuple[Tensor, ...]) -> Verdict:
        return self._verdict(*self._repaired(as_images(images), *found))

    def judge(self, pictures: Sequence[Views]) -> list[Judgement]:
        """A picture has its first view's label and its highest score, and is flagged if any view is."""
        views = (image for picture in pictures for image in picture.images)
        rows = (row for _, alike in groupby(views, Tensor.size) for row in self(torch.stack([*alike])).rows())
        return [merged([list(islice(rows, len(frame))) for frame in each.frames]) for each in pictures]

    @torch.no_grad()
    def flag(self, images: Images) -> Tensor:
        """`guard(images).flagged` alone, which can take less work."""
        if not isinstance(images, Tensor) or self.companion is not None:
            return self(images).flagged
        flags = []
        with evaluating(self):
            for batch in self._batches(images):
                flagged = self.detector.exceeds(batch, self.threshold)
                flags.append(
                    flagged.masked_scatter(~flagged, predict(self.classifier, batch[~flagged]) == NO_LABEL)
                )
        return torch.cat(flags).to(images.device)

    @torch.no_grad()
    def calibrate(self, images: Images, false_alarm: float = DEFAULT_FALSE_ALARM) -> Self:
        """Set the threshold and the p-values from clean images, in place. Nothing is fitted again.

        A repeated image counts once, and one that the detector learnt from not at all.
        """
        images, made = self.preprocess(images), self.provenance
        taught = set(made.fitted_on) - set(made.calibrated_on)
        rows = {mark: at for at, mark in enumerate(map(mark_of, images)) if mark not in taught}
        check_calibration_size(len(rows), false_alarm, len(images) - len(rows))
        with evaluating(self):
            scores = torch.cat([*map(self.detector.score, self._batches(images[list(rows.values())]))])
        check_judged(scores.isfinite(), [f"image {at}" for at in rows.values()], "detector's score is")
        check_can_flag(self.detector, images, scores, false_alarm)
        self.calibration = Calibration(scores[None])
        self.threshold = self.calibration.threshold(false_alarm)
        marks = {key: sorted({*getattr(made, key), *rows}) for key in ("fitted_on", "calibrated_on")}
        self.provenance = dataclasses.replace(made, false_alarm=false_alarm, **marks)  # type: ignore[arg-type]
        return self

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
        images = self.preprocess(images)
        if self.companion is None or not len(images):
            return predict(self.labeller, self._filtered(self.repair, images))
        with torch.no_grad():
            label, sure = self.companion(images)
        if self.purifier is not None:
            label[~sure] = predict(self.labeller, self._filtered(self.repair, images[~sure]))
        return label

    @property
    def relabels(self) -> bool:
        """Whether a flagged image can get another label than the classifier's."""
        return any(each is not None for each in (self.purifier, self.recovery, self.companion))

    @property
    def labeller(self) -> nn.Module:
        """The network that labels a flagged image, after `repair`."""
        return self.classifier if self.recovery is None else self.recovery

    @property
    def repair(self) -> Callable[[Tensor], Tensor] | None:
        """What a flagged image goes through before it is labelled."""
        if not isinstance(self.purifier, Purifier):
            return self.purifier
        return self.purifier.for_classifier_label if self.recovery is None else self.purifier.for_recovery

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

    def check_traceable(self) -> None:
        if not getattr(self.detector, "traceable", False):
            raise InputError(
                f"A guard with a {type(self.detector).__name__} cannot be exported. Use the fused or the "
                "margin detector."
            )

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


def reseeded[Network: nn.Module](part: Network, seed: int) -> Network:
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
