"""Detectors, one method a file."""

from advsieve.detectors.base import Detector
from advsieve.detectors.fourier import FourierDetector
from advsieve.detectors.fused.detector import FusedDetector
from advsieve.detectors.lid import LidDetector
from advsieve.detectors.magnet import MagNet
from advsieve.detectors.margin import MarginDetector
from advsieve.detectors.nss import NssDetector
from advsieve.detectors.shuffle import ShuffleDetect
from advsieve.detectors.squeezing import FeatureSqueezing

DETECTORS: dict[str, type[Detector]] = {
    "fused": FusedDetector,
    "nss": NssDetector,
    "shuffle": ShuffleDetect,
    "squeezing": FeatureSqueezing,
    "lid": LidDetector,
    "magnet": MagNet,
    "fourier": FourierDetector,
    "margin": MarginDetector,
}
