"""From a classifier and clean images to a guard."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.data.source import ImageSet
from advsieve.detectors import Detector
from advsieve.guard import Guard
from advsieve.images import mark_of
from advsieve.loops.datamodule import Pairs
from advsieve.loops.runtime import Runtime
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.stages.detector import calibrate, fit_detector
from advsieve.stages.labels import PurifierPlan, label_lambdas
from advsieve.stages.recovery import RecoveryPlan, fit_recovery
from advsieve.stages.regressor import RegressorPlan, best_gain, fit_purifier

_CURVE_IMAGES = 1000
_SAMPLE = 300
_GAINS = (1, 1.5, 2, 3, 4)
# A recovery classifier learns to see through an attack, and loses by every detail that the filter removes.
_GAINS_BEFORE_RECOVERY = (0.33,)


@dataclass(frozen=True)
class RepairPlan:
    purifier: PurifierPlan
    regressor: RegressorPlan
    recovery: RecoveryPlan | None


def fit_guard(
    runtime: Runtime,
    classifier: nn.Module,
    preprocessing: Preprocessing,
    detector: Detector,
    eps: float,
    attack: Attack,
    false_alarm: float | None,
    repair: RepairPlan | None,
    train: Pairs,
    defence: Pairs,
    calibration: ImageSet,
) -> tuple[Guard, Tensor | None]:
    """The guard and, if it repairs, a sample of (searched, predicted) λ.

    `eps` is the L∞ budget that it is for. Images are uint8 on the CPU. With no `false_alarm`, the
    detector's published rule stands.
    """
    taught, held_out = set(map(mark_of, defence[0])), [*map(mark_of, calibration.images)]
    # A repeated image must not both teach the detector and set its threshold.
    calibration = calibration.rows([at for at, mark in enumerate(held_out) if mark not in taught])
    about: dict[str, Any] = {
        "eps": eps,
        "false_alarm": false_alarm,
        "fitted_on": sorted({*taught, *held_out}),
    }
    purifier = recovery = sample = None
    if repair is not None:
        labels = label_lambdas(runtime, classifier, repair.purifier, eps, defence)
        gains = list(repair.purifier.gains or (_GAINS if repair.recovery is None else _GAINS_BEFORE_RECOVERY))
        purifier, about["lambda_choices"] = fit_purifier(
            runtime, classifier, labels, repair.purifier, repair.regressor, repair.purifier.levels(eps), gains
        )
        predicted = purifier.thresholds(labels.attacked[:_SAMPLE]).detach()
        sample = torch.stack([labels.lam[:_SAMPLE], predicted], dim=2).flatten(0, 1)
        about |= {"lambda_pairs": len(labels.lam), "lambda_pairs_repaired": int(labels.repaired.sum())}
        if repair.recovery is not None:
            # Purified files go to the bare classifier, which needs the stronger filtering.
            stronger = [each / gains[0] for each in _GAINS]
            about["file_gain"] = best_gain(
                runtime, classifier, purifier, labels.rows(slice(_SAMPLE)), stronger
            )
            watched = labels.attacked[:_CURVE_IMAGES], labels.label[:_CURVE_IMAGES]
            recovery = fit_recovery(
                runtime, classifier, purifier, repair.recovery, Budget("linf", eps), train, watched
            )
    fit_detector(runtime, detector, classifier, eps, attack, defence)
    threshold = calibrate(runtime, detector, calibration, false_alarm)
    return Guard(
        classifier, detector, threshold, purifier, recovery, preprocessing.shape, about, preprocessing
    ), sample
