"""Purifiers: modules from images to images, one method a file or folder."""

from advsieve.purifiers.adaptive_bm3d.purifier import AdaptiveBm3d
from advsieve.purifiers.base import Purifier

PURIFIERS: dict[str, type[Purifier]] = {"adaptive_bm3d": AdaptiveBm3d}
DEFAULT_PURIFIER = AdaptiveBm3d
