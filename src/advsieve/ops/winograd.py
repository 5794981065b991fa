"""3×3 convolutions in a quarter of the multiplications (Lavin and Gray 2016), for gradients on a CPU.

Results differ from torch's in the fifth digit, so training and attacks use this, and verdicts never do.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

# Each 4×4 tile of the output comes from 6×6 values of a polynomial, at these points and at infinity.
_POINTS = (0, 2 / 3, -2 / 3, 1.5, -1.5)
# Tiles that are multiplied at once, to stay in the cache. Under the limits, the transforms cost too much.
_CHUNK, _LEAST_TILES, _LEAST_CHANNELS = 128, 96, 32


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_OF_INPUTS, _TO_OUTPUTS = np.linalg.inv(_powers(6)).T.astype("f4"), _powers(4).T.astype("f4")
_OF_GRADIENTS = np.pad(_TO_OUTPUTS.T, ((0, 0), (1, 1)))
_LAYOUT: dict[str, Any] = {"dtype": torch.float32, "device": "cpu", "memory_format": torch.channels_last}
_OF_FILTERS = torch.tensor(np.kron(_powers(3), _powers(3)), dtype=torch.float32)


class QuickConvolutions(TorchFunctionMode):
    """Within it, any network's convolutions go this way where that is quicker."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.conv2d and len(args) == 7 and _gains(*args):
            outputs = convolve(*args[:2])
            return outputs if args[2] is None else outputs + args[2].view(-1, 1, 1)
        return function(*args, **(kwargs or {}))


def _gains(images: Tensor, filters: Tensor, bias: Tensor | None, *layout: Any) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and type(images) is Tensor
        and (images.device.type, images.dtype, images.ndim) == ("cpu", torch.float32, 4)
        and (filters.shape[1:], layout) == ((images.shape[1], 3, 3), ((1, 1), (1, 1), (1, 1), 1))
        and min(filters.shape[:2]) >= _LEAST_CHANNELS
        and min(images.shape[2:]) > 2
        and len(images) * _tiles_in(images) >= _LEAST_TILES
    )


def convolve(images: Tensor, filters: Tensor) -> Tensor:
    """`conv2d(images, filters, padding=1)`."""
    return _Convolution.apply(images, filters, _FilterGradient.apply(images.detach(), filters))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, filters: Tensor, _: Tensor) -> Tensor:
        from advsieve.ops.winograd_kernel import untile

        context.save_for_backward(filters)
        count, width = filters.shape[:2]
        values = (_OF_FILTERS @ filters.permute(2, 3, 0, 1).reshape(9, -1)).view(36, count, width).mT
        outputs = torch.empty(len(images), count, *images.shape[2:], **_LAYOUT)
        for part, tiles in zip(_chunks(outputs), _tiled(images, _OF_INPUTS), strict=True):
            untile(tiles @ values, _TO_OUTPUTS, part.permute(0, 2, 3, 1))
        # As torch does, since a network may take a view of them.
        return outputs.contiguous() if images.is_contiguous() and filters.is_contiguous() else outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (filters,), (of_images, _, of_filters) = context.saved_tensors, context.needs_input_grad
        to_images = convolve(gradient, filters.flip(2, 3).transpose(0, 1)) if of_images else None
        return to_images, None, gradient if of_filters else None


class _FilterGradient(torch.autograd.Function):
    """Zeros in the outputs' shape. As a node of its own, autograd skips it when an attack asks for pixels."""

    @staticmethod
    def forward(context: Any, images: Tensor, filters: Tensor) -> Tensor:
        context.save_for_backward(images)
        return images.new_zeros(()).expand(len(images), len(filters), *images.shape[2:])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (images,) = context.saved_tensors
        sums = images.new_zeros(36, gradient.shape[1], images.shape[1])
        for after, before in zip(_tiled(gradient, _OF_GRADIENTS), _tiled(images, _OF_INPUTS), strict=True):
            sums.baddbmm_(after.mT, before)
        return None, (sums.flatten(1).T @ _OF_FILTERS).view(*sums.shape[1:], 3, 3)


def _tiles_in(images: Tensor) -> int:
    return -(-images.shape[2] // 4) * -(-images.shape[3] // 4)


def _chunks(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(-(-_CHUNK // _tiles_in(images)))


def _tiled(images: Tensor, matrix: np.ndarray) -> Iterator[Tensor]:
    from advsieve.ops.winograd_kernel import tile

    for part in _chunks(images.detach()):
        tiles = part.new_empty(36, len(part) * _tiles_in(part), part.shape[1])
        tile(part.permute(0, 2, 3, 1).contiguous(), matrix, tiles)
        yield tiles
