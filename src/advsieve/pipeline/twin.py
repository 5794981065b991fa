"""The guard that an attacker can fit with this tool, given the classifier and the recipe."""

from advsieve.data.source import ImageSet
from advsieve.detectors import Detector, FusedDetector
from advsieve.detectors.curriculum import lesson_count
from advsieve.detectors.fused.linear import LinearFusedDetector
from advsieve.guard.calibration import conformal_threshold
from advsieve.guard.core import USUAL_EPS, Guard, reseeded
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import FitData
from advsieve.loops.shards import map_images
from advsieve.pipeline.fit import fit_part
from advsieve.pipeline.vetting import labels_of

# The attacker aims well inside the clean scores, as the real guard's threshold will lie elsewhere.
_CAUTIOUS_RATE = 0.5


def attackers_guard(runtime: Runtime, guard: Guard, pictures: ImageSet) -> Guard:
    """It has none of what the real one learnt: no purifier, no companion, and a detector fitted afresh."""
    real, classifier = guard.detector, guard.classifier
    # The detector of an old guard format is fitted by today's recipe.
    if isinstance(real, LinearFusedDetector):
        real = FusedDetector(classifier)
    if not (isinstance(real, Detector) and real.learns):
        detector = reseeded(real, runtime.seed + 1)
    else:
        detector = type(real).for_classifier(classifier, **real.config)
        detector.lessons = min(detector.lessons or lesson_count(pictures.images), 4 * len(pictures.images))
        pairs = pictures.images, labels_of(runtime, classifier, pictures)
        eps = guard.provenance.eps or USUAL_EPS
        fit_part(detector, FitData(runtime, classifier, pairs, eps, preprocessing=guard.preprocessing))
    scores = map_images(
        runtime, "Calibrating the attacker's guard", detector.score, detector, pictures.images
    )
    threshold = conformal_threshold(scores.nan_to_num(0), _CAUTIOUS_RATE)
    return Guard(classifier, detector, threshold, preprocessing=guard.preprocessing)
