"""BPDA: a step keeps its value and takes the gradient of something smooth."""

from torch import Tensor


def with_identity_gradient(processed: Tensor, images: Tensor) -> Tensor:
    return processed.detach() + (images - images.detach()).reshape(processed.shape).to(processed.dtype)
