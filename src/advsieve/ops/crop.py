"""Looking at only the middle of large images."""

from torch import Tensor


def middle(images: Tensor, side: int) -> Tensor:
    top, left = (max(0, length - side) // 2 for length in images.shape[-2:])
    return images[..., top : top + side, left : left + side]
