"""Catch adversarial images, repair them, and measure how well that works."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advsieve.api import Guard, audit
    from advsieve.bm3d.denoise import denoise
    from advsieve.bm3d.search import search_lambda
    from advsieve.detectors import Detector, FusedDetector, NssDetector, ShuffleDetect
    from advsieve.errors import InputError
    from advsieve.guard import Verdict
    from advsieve.nets.named import load_classifier
    from advsieve.ops.nss import nss_features
    from advsieve.pictures.decode import read_image
    from advsieve.pictures.preprocessing import Preprocessing

__all__ = [
    "Detector",
    "FusedDetector",
    "Guard",
    "InputError",
    "NssDetector",
    "Preprocessing",
    "ShuffleDetect",
    "Verdict",
    "audit",
    "denoise",
    "load_classifier",
    "nss_features",
    "read_image",
    "search_lambda",
]

# Each name is imported when it is first used, so `import advsieve` loads nothing heavy.
_HOMES = {
    "Detector": "detectors",
    "FusedDetector": "detectors",
    "Guard": "api",
    "InputError": "errors",
    "NssDetector": "detectors",
    "Preprocessing": "pictures.preprocessing",
    "ShuffleDetect": "detectors",
    "Verdict": "guard",
    "audit": "api",
    "denoise": "bm3d.denoise",
    "load_classifier": "nets.named",
    "nss_features": "ops.nss",
    "read_image": "pictures.decode",
    "search_lambda": "bm3d.search",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'advsieve' has no attribute {name!r}")
    return getattr(import_module(f"advsieve.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
