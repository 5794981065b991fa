"""Which implementation runs each step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advsieve.bm3d import definition
from advsieve.bm3d.profile import Jobs, Matches, Stage
from advsieve.errors import InputError

BACKENDS = ("auto", "numba", "torch", "package")


@dataclass(frozen=True)
class Backend:
    match: Callable[[Tensor, Stage], Matches]
    filter_groups: Callable[[Tensor, Tensor | None, Matches, Jobs, Stage], Tensor]
    score_candidates: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    # How many pixels of images to take at once: `batch` of small ones, `tile` of a large one.
    batch: int
    tile: int


_DEFINITION = Backend(definition.match, definition.filter_groups, definition.score_candidates, 2**16, 440**2)


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise InputError(f"There is no BM3D back end {name!r}. Choose from: {', '.join(BACKENDS)}.")


def choose_backend(name: str, images: Tensor, differentiable: bool = False) -> Backend:
    """The steps for these images. Gradients and float64 come from the definition's filter."""
    on_cpu = images.device.type == "cpu"
    if name == "torch" or (name == "auto" and not on_cpu):
        return _DEFINITION
    if not on_cpu:
        raise InputError(f"The numba back end needs images on the CPU, not {images.device}. Use 'auto'.")
    from advsieve.bm3d.cpu import steps  # Numba is slow to import

    if differentiable or images.dtype == torch.float64:
        return replace(_DEFINITION, match=steps.match)
    return Backend(steps.match, steps.filter_groups, steps.score_candidates, 2**18, 2048**2)
