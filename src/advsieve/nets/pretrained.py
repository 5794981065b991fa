"""Other people's classifiers, with their normalisation moved inside."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.nets.fitted import resize_buffers

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalised(nn.Module):
    """A network that expects (image − mean) / deviation, made to take [0, 1] images."""

    mean: Tensor
    deviation: Tensor
    # The C×H×W that it was trained on, where that is known.
    input_shape: tuple[int, ...] | None = None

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
        return self.net((images - self.mean) / self.deviation)


class TimmNet(Normalised):
    """`name` is such as `resnet50.tv_in1k`. `classes` is for fine-tuned weights."""

    def __init__(self, name: str, pretrained: bool = False, classes: int | None = None) -> None:
        import timm  # slow to import

        name = name.removeprefix("timm/")
        # timm would also take `hf-hub:` addresses, which a guard's file must not be able to reach.
        if ":" in name or not timm.is_model(name):
            raise InputError(
                f"timm has no model {name!r}. Use a name from timm.list_models(pretrained=True)."
            )
        try:
            net = timm.create_model(name, pretrained=pretrained, num_classes=classes)
        except (OSError, RuntimeError) as error:
            raise _unavailable(f"timm/{name}", error) from error
        trained_on: Any = net.pretrained_cfg
        super().__init__(net, trained_on["mean"], trained_on["std"])
        self.config = {"name": name} | ({"classes": classes} if classes else {})
        self.input_shape = tuple(trained_on["input_size"])
        self.to(memory_format=torch.channels_last)


class TorchvisionNet(Normalised):
    """`name` is such as `resnet50`. Pretrained weights are the original ones, IMAGENET1K_V1."""

    def __init__(self, name: str, pretrained: bool = False, classes: int | None = None) -> None:
        from torchvision import models  # slow to import

        name = name.removeprefix("torchvision/")
        if name not in models.list_models(models):
            raise InputError(f"torchvision has no classifier {name!r}. Use a name from torchvision.models.")
        weights = models.get_model_weights(name)["IMAGENET1K_V1"]
        # These two rescale their input only when they are built with their weights.
        options = (
            {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
        )
        try:
            net = models.get_model(
                name, weights=weights if pretrained else None, num_classes=classes or 1000, **options
            )
        except (OSError, RuntimeError) as error:
            raise _unavailable(f"torchvision/{name}", error) from error
        super().__init__(net, *_IMAGENET)
        self.config = {"name": name} | ({"classes": classes} if classes else {})
        self.input_shape = (3, *weights.transforms().crop_size * 2)
        self.to(memory_format=torch.channels_last)


def _unavailable(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot get the weights of {name} ({type(error).__name__}). Check the name and the network, "
        "or download them yourself and pass classifier.weights=FILE."
    )
