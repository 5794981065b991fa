"""Purifiers: modules from images to images, one method a file or folder."""

from advsieve.purifiers.adaptive_bm3d.purifier import AdaptiveBm3d
from advsieve.purifiers.base import Purifier
from advsieve.purifiers.paper_bm3d.purifier import PaperBm3d

PURIFIERS: dict[str, type[Purifier]] = {"adaptive_bm3d": AdaptiveBm3d, "paper_bm3d": PaperBm3d}
DEFAULT_PURIFIER = AdaptiveBm3d
