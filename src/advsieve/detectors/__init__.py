"""Detectors, one method a file."""

from advsieve.detectors.base import Detector
from advsieve.detectors.fused import FusedDetector
from advsieve.detectors.margin import MarginDetector
from advsieve.detectors.nss import NssDetector
from advsieve.detectors.shuffle import ShuffleDetect

DETECTORS: dict[str, type[Detector]] = {
    "fused": FusedDetector,
    "nss": NssDetector,
    "shuffle": ShuffleDetect,
    "margin": MarginDetector,
}
