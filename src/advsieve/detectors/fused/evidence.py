"""The features that the fused detector reads, in named parts."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from advsieve.detectors.fused.views import VIEWS
from advsieve.nets.adapter import margin_against
from advsieve.ops.colour import to_opponent
from advsieve.ops.nss import nss_features
from advsieve.ops.residuals import Residuals, noise_levels, residuals

STATISTICS: dict[str, Callable[[Tensor, Residuals], Tensor]] = {
    "nss": lambda images, _: _colour_nss(images),
    "noise": lambda _, found: noise_levels(found),
    "coarse_noise": lambda images, _: noise_levels(residuals(F.avg_pool2d(images, 2, ceil_mode=True))),
}
PARTS = ("margin", *STATISTICS, *VIEWS, "consensus")
# Where a view's columns hold the change in the label's lead.
LEAD = 2

_WIDTHS = {"margin": 3, "consensus": 12} | dict.fromkeys(VIEWS, 5)
_WIDTHS_PER_CHANNEL = {"nss": 18, "noise": 12, "coarse_noise": 12}


def observed(images: Tensor, parts: Sequence[str], classify: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """The slow work of these parts: each statistic's values, and each view's logits."""
    found, views = residuals(images), [part for part in parts if part in VIEWS]
    seen = {part: STATISTICS[part](images, found) for part in parts if part in STATISTICS}
    if views:
        # Together, which spares small batches most of the classifier's overhead.
        logits = classify(torch.cat([VIEWS[part](images, found) for part in views]))
        seen |= dict(zip(views, logits.unflatten(0, (len(views), -1)).unbind(), strict=True))
    return seen


def rows_of(logits: Tensor, seen: Mapping[str, Tensor], parts: Sequence[str]) -> Tensor:
    """N×F features, from the images' own logits and what was `observed`."""

    def columns(part: str) -> Tensor:
        if part == "consensus":
            return _consensus(logits, torch.stack([seen[each] for each in parts if each in VIEWS]))
        return (
            _confidence(logits)
            if part == "margin"
            else _response(logits, seen[part])
            if part in VIEWS
            else seen[part]
        )

    return torch.cat([*map(columns, parts)], dim=1)


def spans_of(parts: Sequence[str], width: int) -> dict[str, range]:
    """Where each part lies in rows of this width."""
    fixed, each = (sum(table.get(part, 0) for part in parts) for table in (_WIDTHS, _WIDTHS_PER_CHANNEL))
    channels, start, spans = (width - fixed) // max(each, 1), 0, {}
    for part in parts:
        spans[part] = range(
            start, start := start + (_WIDTHS.get(part) or _WIDTHS_PER_CHANNEL[part] * channels)
        )
    return spans


def _confidence(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(1)
    return torch.stack([(first - second + 0.02).log(), first - logits.mean(1), _spread(logits)], dim=1)


def _response(logits: Tensor, viewed: Tensor) -> Tensor:
    """The label's margin in a view, and how its logit, its lead over the runner-up and all logits moved."""
    top = logits.topk(2).indices
    change = viewed - logits
    first, second = (change.gather(1, top) - change.mean(1, keepdim=True)).unbind(1)
    margin = -margin_against(viewed, top[:, 0])
    size, lead = _spread(change), first - second
    return torch.stack(
        [margin.asinh(), (2 * first).asinh(), (2 * lead).asinh(), size.log(), lead / size], dim=1
    )


def _consensus(logits: Tensor, viewed: Tensor) -> Tensor:
    """The response to the views' mean, and how far the image stands from it beside their own scatter."""
    logits, viewed = (each - each.mean(-1, keepdim=True) for each in (logits, viewed))
    mean, label = viewed.mean(0), logits.argmax(1, keepdim=True)
    scatter = ((viewed - mean).square().mean((0, 2)) + 1e-4).sqrt()
    rival = mean.scatter(1, label, -torch.inf).argmax(1, keepdim=True)
    own, others = (logits - mean).gather(1, torch.cat([label, rival], dim=1)).unbind(1)
    gaps = torch.stack([own - others, (own - others) / scatter, own / scatter], dim=1).asinh()
    heights = scatter.log(), mean.amax(1), mean.gather(1, label)[:, 0], F.cosine_similarity(logits, mean)
    return torch.cat([_response(logits, mean), gaps, torch.stack(heights, dim=1)], dim=1)


def _spread(logits: Tensor) -> Tensor:
    return (logits.var(1, correction=0) + 1e-4).sqrt()


def _colour_nss(images: Tensor) -> Tensor:
    """The 18 features of the luminance and of each chroma plane, with their long tails drawn in."""
    planes = to_opponent(images) / images.shape[1] ** 0.5
    planes = torch.cat([planes[:, :1], planes[:, 1:] + 0.5], dim=1).clamp(0, 1)
    return (
        (20 * nss_features(planes.flatten(0, 1)[:, None]))
        .asinh()
        .unflatten(0, (-1, images.shape[1]))
        .flatten(1)
    )
