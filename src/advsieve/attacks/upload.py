"""An attack's way to the classifier when it is sent as a file."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.images import encode_image, to_uint8
from advsieve.nets.adapter import logits_of
from advsieve.ops.bpda import with_identity_gradient
from advsieve.pictures.preprocessing import Preprocessing


@dataclass(frozen=True)
class Upload:
    """The attacker changes a whole picture and saves it, and the file goes through the `preprocessing`.

    An image at the classifier's size is first made a picture: it gets back the margin that a crop takes, and
    is enlarged `scale` times. An attack that is to `survive` sees the file at each step. Otherwise it knows
    only the preprocessing.
    """

    format: Literal["JPEG", "WEBP", "PNG"] = "JPEG"
    quality: int = 85
    scale: float = 1.0
    survive: bool = False
    preprocessing: Preprocessing | None = None

    def __post_init__(self) -> None:
        if not (1 <= self.quality <= 100 and 1 <= self.scale <= 8):
            raise InputError("An upload needs a quality from 1 to 100, and a scale from 1 to 8.")

    def __str__(self) -> str:
        saved = self.format + f" {self.quality}" * (self.format != "PNG")
        return f"{'made to survive' if self.survive else 'saved as'} {saved}" + f" at {self.scale:g}×" * (
            self.scale > 1
        )

    def through(self, preprocessing: Preprocessing | None) -> Self:
        """To a guard with this preprocessing. One that does not resize takes no larger picture."""
        resizes = preprocessing and preprocessing.resize
        return replace(self, preprocessing=preprocessing, scale=self.scale if resizes else 1.0)

    def pictures(self, images: Tensor) -> Tensor:
        """What the attacker starts from, in uint8. Images of another size are pictures already."""
        if not self.preprocessing or images.shape[1:] != self.preprocessing.shape:
            return to_uint8(images)
        whole = self.preprocessing.resized_size(images.shape[2], images.shape[3], "of this batch")
        down, across = (outer - inner for outer, inner in zip(whole, images.shape[2:], strict=True))
        top, left = self.preprocessing.corner(*whole)
        framed = F.pad(to_uint8(images) / 255, (left, across - left, top, down - top), mode="replicate")
        return to_uint8(F.interpolate(framed, [round(side * self.scale) for side in whole], mode="bicubic"))

    def delivered(self, pictures: Tensor) -> Tensor:
        """The classifier's uint8 input from each picture's file."""
        read = self.preprocessing or Preprocessing(pictures.shape[1:])  # type: ignore[arg-type]
        files = (encode_image(each, self.format, quality=self.quality) for each in pictures)
        return torch.stack([*map(read, files)]).to(pictures.device)

    def expected(self, pictures: Tensor) -> Tensor:
        """The classifier's float input as the attacker reckons it, with gradients."""
        resizes = self.preprocessing and self.preprocessing.resize
        smooth = self.preprocessing.differentiable(pictures) if self.preprocessing and resizes else pictures
        return with_identity_gradient(self.delivered(pictures) / 255, smooth) if self.survive else smooth


class Behind(nn.Module):
    """A classifier of whole pictures, for an attack on an upload."""

    def __init__(self, upload: Upload, classifier: nn.Module) -> None:
        super().__init__()
        self.upload, self.classifier = upload, classifier

    def forward(self, pictures: Tensor) -> Tensor:
        return logits_of(self.classifier, self.upload.expected(pictures))
