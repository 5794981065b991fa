"""Attacks and harmless changes of kinds that no guard is fitted on."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as T

from advsieve import Upload, read_image
from advsieve.attacks.pgd import log_odds_against, required_gradient
from advsieve.images import to_pillow, to_uint8
from advsieve.ops.gaussian import blurred

_STEPS = 20


def attacked(classifier: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """uint8 images, from signed steps on the weights of each way to change the float ones."""
    torch.manual_seed(0)
    count, _, height, width = images.shape

    def optimised(
        render: Callable[[Tensor], Tensor],
        limit: float,
        shape: tuple[int, ...] = images.shape,
        seen: Callable[[Tensor], Tensor] = lambda each: each,
        steps: int = _STEPS,
        smoothing: float = 0,
    ) -> Tensor:
        weights, velocity = torch.full(shape, 1e-4), 0
        for _ in range(steps):
            gradient = required_gradient(
                lambda each: log_odds_against(classifier(seen(render(each))), labels), weights
            )[1]
            gradient = blurred(gradient, smoothing) if smoothing else gradient
            velocity = 0.5 * velocity + F.normalize(gradient.flatten(1), 1).view(shape)
            weights = (weights + 2.5 * limit / steps * velocity.sign()).clamp(-limit, limit)
        return to_uint8(render(weights))

    def added(mask: Tensor | int = 1) -> Callable[[Tensor], Tensor]:
        return lambda change: (images + mask * change).clamp(0, 1)

    def padded(each: Tensor) -> Tensor:
        before, after = (margin := int(torch.randint(height // 8 + 1, ()))), height // 8 - margin
        return F.interpolate(F.pad(each, (before, after, after, before)), (height, width), mode="bilinear")

    def warped(flow: Tensor) -> Tensor:
        still = F.affine_grid(torch.eye(2, 3).expand(count, 2, 3), images.shape, False)
        return F.grid_sample(images, still + flow.permute(0, 2, 3, 1), "bilinear", "border", False)

    def recoloured(table: Tensor) -> Tensor:
        colours = (2 * images - 1).permute(0, 2, 3, 1)[:, None]
        return added()(F.grid_sample(table.unflatten(1, (3, 12)), colours, align_corners=True)[:, :, 0])

    frame, edge = torch.ones(height, width), max(1, height // 32)
    frame[edge:-edge, edge:-edge] = 0
    strong = optimised(added(), 8 / 255)
    return {
        "smoothed gradients (TI), 8/255": optimised(added(), 8 / 255, smoothing=1.5),
        "random padding (DI), 8/255": optimised(added(), 8 / 255, seen=padded),
        "random mirroring, 8/255": optimised(
            added(), 8 / 255, seen=lambda each: each.flip(3) if torch.rand(()) < 0.5 else each
        ),
        "a flow of a quarter pixel (stAdv)": optimised(warped, 0.5 / height, (count, 2, height, width)),
        "a colour table, 10/255 (ReColorAdv)": optimised(recoloured, 10 / 255, (count, 36, 12, 12)),
        "a frame round the edge": optimised(added(frame), 0.5),
        "FGSM 8/255, saved as JPEG 85": Upload().delivered(optimised(added(), 8 / 255, steps=1)),
        "PGD 8/255, saved as JPEG 50": Upload(quality=50).delivered(strong),
        "PGD 8/255, with noise of 4 levels": to_uint8((strong + 4 * torch.randn(strong.shape)) / 255),
    }


def changed(images: Tensor) -> dict[str, Tensor]:
    """uint8 images, from float ones."""
    torch.manual_seed(0)
    margin, edged = min(images.shape[2:]) // 4, F.pad(images, [1] * 4, mode="replicate")
    turned = T.rotate(F.pad(images, [margin] * 4, mode="reflect"), 6, T.InterpolationMode.BILINEAR)
    forms = {
        "motion blur": F.avg_pool2d(edged[..., 1:-1, :], (1, 3), 1),
        "a median filter": edged.unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4).values,
        "turned by 6°": turned[..., margin:-margin, margin:-margin],
        "another hue": T.adjust_hue(images, 0.04),
        "fog": 0.6 * images + 0.35,
        "5 bits": (31 * images).round() / 31,
        "128 colours": torch.stack(
            [read_image(to_pillow(each).quantize(128).convert("RGB")) for each in images]
        ),
        "uniform noise of ±6 levels": images + (torch.rand_like(images) - 0.5) * 12 / 255,
        "hot pixels": torch.where(torch.rand_like(images[:, :1]) < 0.001, 1, images),
        "JPEG 50": Upload(quality=50).delivered(images),
    }
    return {name: to_uint8(each) for name, each in forms.items()}
