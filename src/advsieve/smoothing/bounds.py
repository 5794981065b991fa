"""What `wins` of `draws` prove about the chance p that a label wins under noise."""

import math

import numpy as np
from scipy import special

# Beta(1, ½) expects most of the images that can be certified to be all but unanimous.
_PRIOR = 1, 0.5
_HOPELESS = 0.02


def lower_bound(wins: np.ndarray, draws: int, alpha: float) -> np.ndarray:
    """Clopper and Pearson's, which needs the number of draws to be fixed beforehand."""
    return np.where(wins > 0, special.betaincinv(np.maximum(wins, 1), draws - wins + 1, alpha), 0)


def exceeds(wins: np.ndarray | int, draws: int, chance: float, alpha: float) -> np.ndarray:
    """Whether p > `chance` is proved. It may be asked after every draw, and errs at most `alpha` in all.

    The evidence is the likelihood ratio against `chance`, averaged over the prior above it. While
    p ≤ `chance` that is a supermartingale, so by Ville's inequality it seldom ever reaches 1 / `alpha`.
    """
    losses = draws - wins
    at_chance = wins * math.log(chance) + losses * math.log1p(-chance)
    return _log_mass(wins, losses, chance) - _log_mass(0, 0, chance) - at_chance >= -math.log(alpha)


def hopeless(wins: np.ndarray, draws: int, share: float) -> np.ndarray:
    """Whether p is hardly as high as `share`. Giving up costs no soundness."""
    return special.betaincc(wins + _PRIOR[0], draws - wins + _PRIOR[1], share) < _HOPELESS


def _log_mass(wins: np.ndarray | int, losses: np.ndarray | int, above: float) -> np.ndarray:
    shape = wins + _PRIOR[0], losses + _PRIOR[1]
    with np.errstate(divide="ignore"):
        return special.betaln(*shape) + np.log(special.betaincc(*shape, above))
