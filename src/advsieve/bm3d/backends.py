"""Which implementation runs each step."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor

from advsieve.bm3d import definition
from advsieve.bm3d.profile import Jobs, Matches, Stage
from advsieve.errors import InputError

BACKENDS = ("auto", "numba", "triton", "torch", "package")


@dataclass(frozen=True)
class Backend:
    match: Callable[[Tensor, Stage], Matches]
    filter_groups: Callable[[Tensor, Tensor | None, Matches, Jobs, Stage], Tensor]
    score_candidates: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    # How many pixels of images to take at once: `batch` of small ones, `tile` of a large one.
    batch: int
    tile: int
    # Whether a gradient needs only the planes to be kept.
    lean: bool = False


_DEFINITION = Backend(definition.match, definition.filter_groups, definition.score_candidates, 2**16, 440**2)


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise InputError(f"There is no BM3D back end {name!r}. Choose from: {', '.join(BACKENDS)}.")


def choose_backend(name: str, images: Tensor, differentiable: bool = False) -> Backend:
    """The steps for these images. Float64, and gradients off the CPU, come from the definition's filter."""
    on_cpu = images.device.type == "cpu"
    # The Triton kernels become CUDA's default once they have passed the tests on a GPU.
    if name == "torch" or (name == "auto" and not on_cpu):
        return _DEFINITION
    if name == "triton":
        kernels = _triton_backend(images)
    elif on_cpu:
        from advsieve.bm3d.cpu import steps  # Numba is slow to import

        kernels = Backend(steps.match, steps.filter_groups, steps.score_candidates, 2**18, 2048**2, True)
    else:
        raise InputError(f"The numba back end needs images on the CPU, not {images.device}. Use 'auto'.")
    return (
        replace(_DEFINITION, match=kernels.match)
        if (differentiable and not kernels.lean) or images.dtype == torch.float64
        else kernels
    )


def _triton_backend(images: Tensor) -> Backend:
    if find_spec("triton") is None or not (images.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        raise InputError("The triton back end needs Triton, and images on a CUDA device. Use 'auto'.")
    from advsieve.bm3d.gpu import steps

    return Backend(steps.match, steps.filter_groups, steps.score_candidates, 2**22, 2048**2)
