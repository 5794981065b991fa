"""Checks on the attack itself. A failed one means that the guard may be weaker than it looks."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from advsieve.adaptive.ledger import UNDETECTED
from advsieve.adaptive.plan import WHITE_BOX, Adaptive
from advsieve.adaptive.study import Study
from advsieve.adaptive.traits import Traits

# The audit gets wholly round these faults, or they bear on flagged images alone.
_HIDING_NOTHING = ("logits", "saturation", "purifier gradient")


class Check(NamedTuple):
    name: str
    passed: bool | None  # None where it could not be run
    detail: str
    next_step: str  # for when it fails

    def __str__(self) -> str:
        return f"FAILED {self.name}: {self.detail} {self.next_step}" if self.passed is False else self.detail

    @property
    def may_hide_errors(self) -> bool:
        return self.passed is False and self.name not in _HIDING_NOTHING


class Evidence(NamedTuple):
    """For each image, the audit's findings less the image itself."""

    harm: Tensor
    found_by: Tensor
    unconverged: Tensor
    attacked: Tensor
    blind: Tensor
    tried: Tensor
    undetected: Tensor  # the final, fresh verdict
    agreement: Tensor  # the stand-in gave it too
    companion_falls: Tensor  # when it is attacked alone


def _few(count: float, n: int, share: float = 0.02) -> bool:
    return count <= share * n + 1e-6


def what_ran(ran: Mapping[str, int]) -> str:
    return ", ".join(f"{name} on {n:,}" for name, n in ran.items()) + " images" if ran else "no attack"


def guard_checks(traits: Traits) -> Iterator[Check]:
    """Things that make plain PGD fail without making a guard any safer. The audit works round each."""
    networks = traits.networks

    def check(name: str, fault: bool, good: str, bad: str, next_step: str) -> Check:
        return Check(name, not fault, bad if fault else good, next_step)

    yield check(
        "logits",
        any(each.probabilities for each in networks),
        "The classifier returns logits.",
        "The classifier returns softmax probabilities. The audit attacked the logits behind them.",
        "Remove the final softmax.",
    )
    bridged = all(each.bpda_gradient for each in networks)
    yield check(
        "classifier gradient",
        not all(each.gradient for each in networks),
        "The classifier has a gradient.",
        "The classifier's gradient is zero or missing, as after rounding or JPEG. "
        + (
            "The audit used BPDA." if bridged else "BPDA found none either, so only black-box attacks worked."
        ),
        "Make its preprocessing differentiable, or pass it to the guard as the purifier.",
    )
    yield check(
        "saturation",
        any(each.saturated for each in networks),
        "The cross-entropy keeps its gradient.",
        "The logits are scaled so large that the cross-entropy saturates. The audit used a margin loss.",
        "Do not trust figures from cross-entropy attacks on this classifier.",
    )
    yield check(
        "repeatable labels",
        traits.random_labels,
        "The same image gets the same logits.",
        "The logits are random, as with added noise. The audit averaged its gradients over draws.",
        "Read the control for resubmitted images: an attacker can try again.",
    )
    if traits.detector_gradient is not None:
        yield check(
            "detector gradient",
            not traits.detector_gradient,
            "The detector has a gradient.",
            "The detector has no gradient. The audit fell back on finite differences and black-box attacks.",
            "Give the detector a differentiable surrogate().",
        )
    if traits.purifier_gradient is not None:
        yield check(
            "purifier gradient",
            not traits.purifier_gradient,
            "The purifier has a gradient.",
            "The purifier has no gradient. The audit fell back on BPDA and black-box attacks.",
            "Make the purifier differentiable, so that its true gradient is tried too.",
        )


def attack_checks(evidence: Evidence, attack: Adaptive) -> Iterator[Check]:
    harm, found_by, unconverged, attacked, blind, _, undetected, agreement, _ = evidence
    n = len(undetected)
    yield _ran(int((~attacked & (harm < UNDETECTED / 2)).sum()), n, attack)
    misled = int((blind & ~undetected).sum())
    yield Check(
        "finite gradients",
        not misled,
        f"The gradient was NaN or infinite on {misled} of {n} images that withstood the attacks.",
        "Look for a root, logarithm or division at 0, even in a branch that torch.where does not take.",
    )
    late = int((found_by > len(WHITE_BOX)).sum())
    yield Check(
        "white box beats black box",
        _few(late, n),
        f"Square, transfer or noise did more harm than the gradient attacks on {late} of {n} images.",
        "Gradients are masked. Raise queries, and look for steps that flatten or hide them.",
    )
    unfinished = int((unconverged & (harm < UNDETECTED)).sum())
    yield Check(
        "convergence",
        _few(unfinished, n),
        f"The loss was still closing in at the last step on {unfinished} of {n} images.",
        "Raise steps.",
    )
    lost = int(((harm >= UNDETECTED) & ~undetected).sum())
    yield Check(
        "no success lost",
        _few(lost, n),
        f"{lost} of {n} images fooled the guard during the attack and not when judged afresh.",
        "The guard is random or depends on the batch. Count those images as broken too.",
    )
    differing = int(torch.count_nonzero(~agreement))
    yield Check(
        "stand-in agrees",
        _few(differing, n, 0.1),
        f"The stand-in and the real guard disagree on {differing} of {n} final images.",
        "Bring the detector's surrogate() closer to its score().",
    )


def companion_check(evidence: Evidence) -> Check:
    """A mix hides gradients, and cannot in truth be more robust than its robust part."""
    n, alone, mixed = len(evidence.harm), int(evidence.companion_falls.sum()), int((evidence.harm > 0).sum())
    return Check(
        "no more robust than its companion",
        _few(alone - mixed, n),
        f"Of {n} images the whole guard gets {mixed} wrong under attack, and the companion alone {alone}.",
        "The attack on the mix is too weak. Raise steps, and take the companion's figure meanwhile.",
    )


def _ran(untouched: int, n: int, attack: Adaptive) -> Check:
    """An image that no attack really tried must not count as one that withstood them."""
    budget, chosen = attack.budget, attack.effort.attacks
    detail = f"No gradient attack tried for an undetected error on {untouched} of {n} images."
    mend = "Their gradient is zero, or the steps round away to nothing. Check the gradients, or raise eps."
    if not budget.moves_pixels:
        detail = f"eps={budget.eps:g} is less than one grey level, so no pixel can move."
        mend = "Use an eps of at least 1/255."
    elif "pgd" not in chosen:
        mend = f"The attacks {', '.join(chosen)} do not do that here. Add pgd and joint."
    return Check("attacks ran", budget.moves_pixels and not untouched, detail, mend)


def study_checks(study: Study) -> Iterator[Check]:
    n = study.unbounded.n
    rates = [point.undetected_error for point in study.by_eps]
    yield Check(
        "success grows with ε",
        _few(n * max((earlier - later for earlier, later in pairwise(rates)), default=0), n, 0.05),
        f"Undetected errors as ε grows: {', '.join(f'{each:.0%}' for each in rates)} (n={n}).",
        "The steps are too coarse at the larger ε. Raise steps, and audit at the smaller ε too.",
    )
    yield Check(
        "no bound",
        study.unbounded.undetected_error == 1,
        f"With no bound, {study.unbounded.undetected_error:.0%} are undetected errors (n={n}).",
        "Any image can be reached, so the attack is at fault. Raise steps, and check the gradients.",
    )
    one, usual, doubled = (study.by_steps[at] for at in (0, -2, -1))
    yield Check(
        "many steps beat one",
        usual.undetected_error >= one.undetected_error,
        f"One step gives {one.undetected_error:.0%}, and {usual.steps} give "
        f"{usual.undetected_error:.0%} (n={n}).",
        "The gradients mislead the attack. Rely on the black-box attacks, with more queries.",
    )
    yield Check(
        "doubling the steps",
        _few(n * (doubled.undetected_error - usual.undetected_error), n, 0.05),
        f"{usual.steps} steps give {usual.undetected_error:.0%}, and {doubled.steps} give "
        f"{doubled.undetected_error:.0%} (n={n}).",
        "Raise steps.",
    )
    found = study.planted_found
    yield Check(
        "binarization test",
        None if found.value is None else found.value >= 0.9,
        "No example that the detector passes could be planted."
        if found.value is None
        else f"The attacks found {found.value:.0%} of {found.n} planted examples.",
        "The attacks miss examples that are known to exist. Raise steps, and check the gradients.",
    )
