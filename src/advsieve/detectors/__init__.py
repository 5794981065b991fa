"""Detectors, one method a file."""

from advsieve.detectors.base import Detector
from advsieve.detectors.nss import NssDetector
from advsieve.detectors.shuffle import ShuffleDetect

DETECTORS: dict[str, type[Detector]] = {"nss": NssDetector, "shuffle": ShuffleDetect}
