"""Catch adversarial images, repair them, and measure how well that works."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advsieve.adaptive.smallest import smallest_attack as smallest_attack
    from advsieve.api import audit as audit, evaluate as evaluate, harden as harden
    from advsieve.attacks.base import Attack as Attack
    from advsieve.attacks.budget import Budget as Budget
    from advsieve.attacks.threats import Patch as Patch, Sparse as Sparse, Subspace as Subspace
    from advsieve.attacks.upload import Upload as Upload
    from advsieve.bm3d.denoise import denoise as denoise
    from advsieve.bm3d.search import search_lambda as search_lambda
    from advsieve.detectors import (
        Detector as Detector,
        FusedDetector as FusedDetector,
        NssDetector as NssDetector,
        ShuffleDetect as ShuffleDetect,
    )
    from advsieve.errors import InputError as InputError
    from advsieve.guard.core import Guard as Guard
    from advsieve.guard.verdict import Verdict as Verdict
    from advsieve.nets.named import load_classifier as load_classifier
    from advsieve.ops.nss import nss_features as nss_features
    from advsieve.pictures.decode import read_image as read_image
    from advsieve.pictures.preprocessing import Preprocessing as Preprocessing
    from advsieve.proof import certify as certify
    from advsieve.purifiers import Purifier as Purifier

# Each name is imported when it is first used, so `import advsieve` loads nothing heavy.
_NAMES = {
    "adaptive.smallest": ("smallest_attack",),
    "api": ("audit", "evaluate", "harden"),
    "attacks.base": ("Attack",),
    "attacks.budget": ("Budget",),
    "attacks.threats": ("Patch", "Sparse", "Subspace"),
    "attacks.upload": ("Upload",),
    "bm3d.denoise": ("denoise",),
    "bm3d.search": ("search_lambda",),
    "detectors": ("Detector", "FusedDetector", "NssDetector", "ShuffleDetect"),
    "errors": ("InputError",),
    "guard.core": ("Guard",),
    "guard.verdict": ("Verdict",),
    "nets.named": ("load_classifier",),
    "ops.nss": ("nss_features",),
    "pictures.decode": ("read_image",),
    "pictures.preprocessing": ("Preprocessing",),
    "proof": ("certify",),
    "purifiers": ("Purifier",),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'advsieve' has no attribute {name!r}")
    return getattr(import_module(f"advsieve.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
