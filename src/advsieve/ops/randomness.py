"""Randomness that belongs to an image, not to the batch or process that happens to hold it."""

import hashlib

import numpy as np
from torch import Tensor

from advsieve.images import to_uint8


def image_generators(images: Tensor, seed: int, purpose: str) -> list[np.random.Generator]:
    """One generator per image, fixed by the seed, the purpose and the image's 8-bit pixels."""
    prefix = f"{seed}/{purpose}/".encode()
    digests = (
        hashlib.sha256(prefix + pixels.tobytes()).digest() for pixels in to_uint8(images).cpu().numpy()
    )
    return [np.random.default_rng(int.from_bytes(digest)) for digest in digests]
