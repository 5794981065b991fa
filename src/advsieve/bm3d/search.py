"""The exhaustive search for the λ that best repairs each attacked image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advsieve.bm3d.backends import choose_backend
from advsieve.bm3d.definition import candidate_images
from advsieve.bm3d.pipeline import candidate_planes, channel_changes
from advsieve.bm3d.profile import profile_named
from advsieve.errors import InputError
from advsieve.images import as_images, as_labels
from advsieve.nets.adapter import predict
from advsieve.ops.devices import batch_size_for, device_of

PAPER_GRID = tuple(step / 8 for step in range(9))
MAX_CANDIDATES = 2**15
_PLANE_PIXELS_AT_ONCE = 2**23


class Choice(NamedTuple):
    lam: Tensor  # N×C
    ssim: Tensor  # N
    repaired: Tensor  # N, False where no candidate is classified correctly


def candidate_grid(grid: Sequence[float] | Tensor | None, channels: int) -> tuple[Tensor, Tensor]:
    """The G sorted levels, and all G**C choices of a level per channel, smaller ones first."""
    levels = torch.as_tensor(PAPER_GRID if grid is None else grid, dtype=torch.float32).cpu()
    if levels.ndim != 1 or not len(levels) or not (levels.isfinite() & (levels >= 0)).all():
        raise InputError(f"The λ grid must list numbers of 0 or more, such as [0, 0.125, 0.25], not {grid}.")
    levels = levels.unique()
    if len(levels) ** channels > MAX_CANDIDATES:
        raise InputError(
            f"{len(levels)} levels make {len(levels) ** channels:,} candidates an image, "
            f"past the limit of {MAX_CANDIDATES:,}. Use a coarser λ grid."
        )
    return levels, torch.cartesian_prod(*[torch.arange(len(levels))] * channels).view(-1, channels)


def search_lambda(
    classifier: nn.Module,
    clean: Tensor,
    attacked: Tensor,
    labels: Tensor,
    grid: Sequence[float] | Tensor | None = None,
) -> Tensor:
    """For each image the (C,) thresholds from `grid` whose purified image is nearest the clean one by SSIM,
    among those that are classified correctly, or among all where none is. Ties go to the smaller λ.
    """
    return search(classifier, clean, attacked, labels, grid).lam


@torch.no_grad()
def search(
    classifier: nn.Module,
    clean: Tensor,
    attacked: Tensor,
    labels: Tensor,
    grid: Sequence[float] | Tensor | None = None,
    profile: str = "standard",
    backend: str = "auto",
) -> Choice:
    """`search_lambda`, with what each choice achieves."""
    clean, attacked, labels = as_images(clean), as_images(attacked), as_labels(labels, len(clean))
    if clean.shape != attacked.shape:
        raise InputError(
            "Give one attacked image for each clean one: "
            f"{tuple(attacked.shape)} is not {tuple(clean.shape)}."
        )
    count, channels, height, width = clean.shape
    device = device_of(classifier, clean.device)
    levels, choices = (table.to(device) for table in candidate_grid(grid, channels))
    recipes = candidate_planes(choices, len(levels))
    at_once = max(1, _PLANE_PIXELS_AT_ONCE // ((int(recipes.max()) + 1) * height * width))
    # Each level of the luminance is matched by itself, as one image of a batch is.
    steps = choose_backend(backend, clean[:0].to(device))
    at_once = max(1, min(at_once, steps.batch // (len(levels) * height * width)))

    found = Choice(clean.new_empty(count, channels), clean.new_empty(count), clean.new_empty(count).bool())
    for start in range(0, count, at_once):
        batch = slice(start, start + at_once)
        originals, images, truth = (tensor[batch].to(device) for tensor in (clean, attacked, labels))
        changes = channel_changes(
            images, levels.expand(len(images), channels, -1), profile_named(profile), steps
        )
        scores, order = steps.score_candidates(originals, images, changes, recipes).sort(
            descending=True, stable=True
        )
        rank = _first_correct(classifier, images, truth, changes, recipes[order])
        chosen = torch.arange(len(images)), rank.clamp(min=0)
        found.lam[batch], found.ssim[batch] = levels[choices[order[chosen]]], scores[chosen]
        found.repaired[batch] = rank >= 0
    return found


def _first_correct(
    classifier: nn.Module, images: Tensor, labels: Tensor, changes: Tensor, recipes: Tensor
) -> Tensor:
    """The first of each image's N×M×C recipes that is classified correctly, or −1."""
    found = torch.full_like(labels, -1)
    waiting, start = torch.arange(len(images), device=images.device), 0
    while len(waiting) and start < recipes.shape[1]:
        # Rounds grow, so that an early answer wastes few passes and a late one still fills its batches.
        width = max(1, min(1 + start // 2, batch_size_for(images) // len(waiting)))
        planes = changes[waiting[:, None, None], recipes[waiting, start : start + width]]
        candidates = candidate_images(
            images[waiting].repeat_interleave(planes.shape[1], 0), planes.flatten(0, 1)
        )
        correct = predict(classifier, candidates).view(len(waiting), -1) == labels[waiting, None]
        done = correct.any(1)
        found[waiting[done]] = start + correct[done].int().argmax(1)
        waiting, start = waiting[~done], start + width
    return found
