"""Augmentation of a whole batch at once, on its device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def augment(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each image by up to `shift` pixels each way and, if `flip`, mirror half of them."""
    count, _, height, width = images.shape
    if shift:
        windows = F.pad(images, [shift] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
        down, across = torch.randint(2 * shift + 1, (2, count), device=images.device)
        images = windows[torch.arange(count, device=images.device), :, down, across]
    if flip:
        images = torch.where(torch.rand(count, 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)
    return images
