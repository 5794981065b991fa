"""Other people's classifiers, with their normalisation moved inside."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.nets.adapter import logits_of
from advsieve.nets.fitted import resize_buffers
from advsieve.ops.devices import in_eval_mode
from advsieve.pictures.preprocessing import Preprocessing

# timm counts an embedding's width as classes. Its real label sets have 1,000 classes, or more than this.
_WIDEST_EMBEDDING = 10_000
_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")


class Normalised(nn.Module):
    """A network that expects (image − mean) / deviation, made to take [0, 1] images."""

    mean: Tensor
    deviation: Tensor
    # What its library says of it, where that is known.
    preprocessing: Preprocessing | None = None
    crop_share: float | None = None  # of the resized side, before that is rounded
    class_names: Sequence[str] = ()

    def __init__(
        self, net: nn.Module, mean: Sequence[float] = (0.0,), deviation: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__()
        self.net = net
        self.normalise_by(mean, deviation)
        self.register_load_state_dict_pre_hook(resize_buffers)

    def normalise_by(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.net, (images - self.mean) / self.deviation)


def normalised(
    network: nn.Module, mean: Sequence[float] | None, deviation: Sequence[float] | None
) -> nn.Module:
    """The network behind whichever of the two is given."""
    if not (mean or deviation):
        return network
    wrapped = network if isinstance(network, Normalised) else Normalised(network)
    wrapped.normalise_by(
        mean or wrapped.mean.flatten().tolist(), deviation or wrapped.deviation.flatten().tolist()
    )
    return in_eval_mode(wrapped)


class TimmNet(Normalised):
    """`name` is such as `resnet50.tv_in1k`. The other arguments are for fine-tuned weights.

    It enlarges its images `zoom` times, which brings small ones nearer the scale that it was trained at.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool = False,
        classes: int | None = None,
        in_chans: int | None = None,
        img_size: int | None = None,
        zoom: float | None = None,
    ) -> None:
        import timm  # slow to import

        if zoom is not None and not (isinstance(zoom, int | float) and 1 <= zoom <= 16):
            raise InputError(f"classifier.zoom must be a number from 1 to 16, or null, not {zoom}.")
        name = name.removeprefix("timm/")
        # timm would also take `hf-hub:` addresses, which a guard's file must not be able to reach.
        if ":" in name or not timm.is_model(name):
            raise InputError(
                f"timm has no model {name!r}. Use a name from timm.list_models(pretrained=True)."
            )
        try:
            outputs = getattr(timm.models.get_pretrained_cfg(name), "num_classes", 1000)
            if pretrained and outputs != 1000 and outputs < _WIDEST_EMBEDDING:
                raise headless(name)
            net = timm.create_model(
                name, pretrained=pretrained, num_classes=classes, in_chans=in_chans, img_size=img_size
            )
        except (OSError, RuntimeError) as error:
            raise unavailable(f"timm/{name}", error) from error
        except TypeError as error:
            raise InputError(f"{name} takes no img_size. Use dataset.size.") from error
        data = timm.data.resolve_data_config({"img_size": img_size}, model=net)
        # For other channels than its own, timm's loader takes the average too.
        super().__init__(
            net, *([fmean(data[key])] if in_chans == 1 else data[key] for key in ("mean", "std"))
        )
        options = {"classes": classes, "in_chans": in_chans, "img_size": img_size, "zoom": zoom}
        self.config: dict[str, Any] = {"name": name} | {key: value for key, value in options.items() if value}
        _, height, width = data["input_size"]
        self.crop_share = data["crop_pct"]
        sides = math.floor(height / data["crop_pct"]), math.floor(width / data["crop_pct"])
        if data["crop_mode"] == "squash" or (data["crop_mode"] == "center" and height == width):
            resize = sides if data["crop_mode"] == "squash" else sides[0]
            self.preprocessing = Preprocessing((in_chans or 3, height, width), resize, data["interpolation"])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        zoom = self.config.get("zoom")
        return super().forward(F.interpolate(images, scale_factor=zoom, mode="bilinear") if zoom else images)


class TorchvisionNet(Normalised):
    """`name` is such as `resnet50`. Pretrained weights are the original ones, IMAGENET1K_V1.

    GoogLeNet and Inception rescale their input if they were built with those, as `transform_input` says.
    """

    def __init__(
        self, name: str, pretrained: bool = False, classes: int | None = None, transform_input: bool = True
    ) -> None:
        from torchvision import models  # slow to import

        name = name.removeprefix("torchvision/")
        if name not in models.list_models(models):
            raise InputError(f"torchvision has no classifier {name!r}. Use a name from torchvision.models.")
        if (weights := getattr(models.get_model_weights(name), "IMAGENET1K_V1", None)) is None:
            raise InputError(
                f"torchvision/{name} has no IMAGENET1K_V1 weights, and its others differ in size. Build it "
                "in a function of your own, and give that as module:factory."
            )
        options = {}
        if name in ("googlenet", "inception_v3"):
            options = {"transform_input": transform_input, "init_weights": False, "aux_logits": False}
        try:
            net = models.get_model(
                name, weights=weights if pretrained else None, num_classes=classes or 1000, **options
            )
        except (OSError, RuntimeError) as error:
            raise unavailable(f"torchvision/{name}", error) from error
        net.register_load_state_dict_pre_hook(_drop_auxiliary_heads)
        steps = weights.transforms()
        super().__init__(net, steps.mean, steps.std)
        self.config: dict[str, Any] = {"name": name} | ({"classes": classes} if classes else {})
        self.config |= {} if transform_input else {"transform_input": False}
        (side,), (resize,) = steps.crop_size, steps.resize_size
        self.preprocessing = Preprocessing((3, side, side), resize, steps.interpolation.value)
        self.to(memory_format=torch.channels_last)


def _drop_auxiliary_heads(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """They serve only in training, and weights come with and without them."""
    for name in [name for name in state if name.removeprefix(prefix).startswith(_AUXILIARY_HEADS)]:
        del state[name]


def headless(name: str) -> InputError:
    return InputError(
        f"{name} has no classification head: it gives features, not logits. Choose a model that was "
        "fine-tuned to classes, or pass such weights as classifier.weights=FILE."
    )


def unavailable(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot get the weights of {name} ({type(error).__name__}). Check the name and the network, "
        "or download them yourself and pass classifier.weights=FILE."
    )
