"""ImageNet classifiers from timm."""

from typing import Any

import torch
from torch import Tensor, nn

from advsieve.errors import InputError


class TimmNet(nn.Module):
    """A timm architecture with its normalisation inside. `name` is such as `resnet50.tv_in1k`."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, pretrained: bool = False) -> None:
        import timm  # slow to import

        super().__init__()
        name = name.removeprefix("timm/")
        # timm would also take `hf-hub:` addresses, which a guard's file must not be able to reach.
        if ":" in name or not timm.is_model(name):
            raise InputError(
                f"timm has no model {name!r}. Use a name from timm.list_models(pretrained=True)."
            )
        self.config = {"name": name}
        try:
            self.net = timm.create_model(name, pretrained=pretrained)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot get the weights of timm/{name} ({type(error).__name__}). "
                "Check the name and the network, "
                "or download its model.safetensors from huggingface.co and pass classifier.weights=FILE."
            ) from error
        trained_on: Any = self.net.pretrained_cfg
        self.register_buffer("mean", torch.tensor(trained_on["mean"])[:, None, None])
        self.register_buffer("deviation", torch.tensor(trained_on["std"])[:, None, None])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.deviation)
