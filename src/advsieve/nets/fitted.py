"""A model that scikit-learn fits and torch runs: it has gradients and needs no pickle."""

from typing import Any

import torch
from torch import Tensor, nn

from advsieve.errors import InputError


class Fitted(nn.Module):
    """Its float64 buffers are empty until they are fitted or loaded, and take their size from that."""

    mean: Tensor
    scale: Tensor

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in ("mean", "scale", *buffers):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(resize_buffers)

    def keep(self, **learnt: Any) -> None:
        for name, value in learnt.items():
            setattr(self, name, torch.as_tensor(value, dtype=torch.float64).to(self.mean.device, copy=True))

    def fit_scale(self, rows: Tensor) -> Tensor:
        """Learn to standardise N×F rows, and return them so, on the CPU."""
        from sklearn.preprocessing import StandardScaler  # slow to import

        scaler = StandardScaler().fit(rows.detach().double().cpu().numpy())
        self.keep(mean=scaler.mean_, scale=scaler.scale_)
        return self.standardised(rows.detach()).cpu()

    def standardised(self, features: Tensor) -> Tensor:
        check_fitted(self.mean)
        return (features.to(self.mean) - self.mean) / self.scale


def check_fitted(learnt: Tensor) -> None:
    if not len(learnt):
        raise InputError("This detector has not been fitted. Call its fit(clean, attacked) first.")


def resize_buffers(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook for loading buffers whose size is known only from the state."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        if prefix + name in state:
            setattr(module, name, buffer.new_empty(state[prefix + name].shape))
