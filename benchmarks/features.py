"""The 18 NSS features against one scale of piq's BRISQUE features, which is the same work."""

from collections.abc import Iterator
from functools import partial

from piq.brisque import _natural_scene_statistics
from piq.functional import rgb2yiq
from torch import Tensor

from advsieve import nss_features
from advsieve.ops.devices import in_batches
from benchmarks.measure import Row, picture_sets, race, timed, with_noise


def _piq(images: Tensor) -> Tensor:
    return _natural_scene_statistics((rgb2yiq(images)[:, :1] if images.shape[1] == 3 else images) * 255)


def features() -> Iterator[Row]:
    for name, clean in picture_sets().items():
        # piq refuses flat regions, so the images get a little noise.
        images = with_noise(clean, 2 / 255).clamp(0, 1)
        runners = {"ours": nss_features, "whole": _piq, "batched": partial(in_batches, _piq)}
        results = race({who: partial(timed, partial(run, images)) for who, run in runners.items()})
        own, peer = results["ours"][0], min(results["whole"][0], results["batched"][0])
        yield {
            "images": name,
            "n": len(images),
            "our ms": 1e3 * own / len(images),
            "its ms": 1e3 * peer / len(images),
            "times faster": peer / own,
        }
