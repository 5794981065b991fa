"""Which attacks run, cheapest first. Each gets only the images that the earlier ones left, or the nearest to
falling of those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from advsieve.adaptive import blackbox
from advsieve.adaptive.gradient import Climb
from advsieve.adaptive.ledger import Ledger
from advsieve.adaptive.scout import Scout, waves
from advsieve.adaptive.standin import StandIn
from advsieve.adaptive.traits import Traits
from advsieve.attacks.budget import Budget
from advsieve.attacks.upload import Behind
from advsieve.errors import InputError
from advsieve.guard.core import Guard

WHITE_BOX = (
    *("scout", "joint", "pgd", "companion", "bpda", "selective", "orthogonal"),
    *("features", "rivals", "restarts", "exact"),
)
BLACK_BOX = ("grey", "noise", "transfer", "square")
ATTACKS = WHITE_BOX + BLACK_BOX
QUICK = ("joint", "pgd", "bpda")
# These are cheap, or take a route that scouting says nothing of.
_ON_EVERY_IMAGE = ("bpda", "exact", "grey", "noise", "transfer")
# Whether each starts at random, and its first step. A hardened network's loss has many peaks, and each of
# these finds some that the others miss.
_RESTARTS = (True, 1.0), (False, 1.0), (False, 0.4), (True, 2.0), (True, 0.3)

Move = Callable[[Ledger, StandIn], None]


@dataclass(frozen=True)
class Effort:
    """`steps` for each gradient attack, `rivals` wrong classes to aim at, and `queries` for Square.

    `study` images go into the curves and their checks: by default 64 of 32×32, and fewer of larger ones.
    """

    attacks: tuple[str, ...] = ATTACKS
    steps: int = 60
    rivals: int = 9
    queries: int = 2000
    study: int | None = None

    def __post_init__(self) -> None:
        if not self.attacks or set(self.attacks) - set(ATTACKS):
            raise InputError(f"Choose attacks from {', '.join(ATTACKS)}, not {list(self.attacks)}.")
        if min(self.steps, self.rivals, self.queries) < 1 or (self.study or 0) < 0:
            raise InputError(
                "An audit needs steps, rivals and queries of at least 1, and study of 0 or more."
            )


@dataclass(frozen=True)
class Adaptive:
    """An attacker who `knows` the whole guard; or only its `recipe`, and attacks a guard fitted by that; or
    only what `queries` tell, which is each image's logits and score.
    """

    budget: Budget
    effort: Effort
    knows: Literal["guard", "recipe", "queries"] = "guard"

    def __post_init__(self) -> None:
        if self.knows == "queries" and set(self.effort.attacks) - {"grey", "noise", "square"}:
            raise InputError(
                "An attacker who only queries can use grey, noise and square. Choose from those."
            )
        if self.budget.norm == "l1":
            raise InputError("The audit has no L1 attacks. Choose from: linf, l2.")


def attackers_seed(seed: int) -> int:
    """The final verdict is drawn from `seed` itself, which the attacker must not share."""
    return seed + 2**63


class Findings(NamedTuple):
    images: Tensor  # uint8
    harm: Tensor
    found_by: Tensor  # 0 for the clean image, else 1 + the attack's place in ATTACKS
    unconverged: Tensor
    attacked: Tensor
    blind: Tensor
    tried: Tensor  # N×attacks


@torch.no_grad()
def find_worst(
    guard: Guard,
    traits: Traits,
    images: Tensor,
    labels: Tensor,
    budget: Budget,
    effort: Effort,
    seed: int,
    substitute: nn.Module | None = None,
    randomness_known: bool = False,
) -> Findings:
    """The worst image within the budget for each float image. The guard must be in eval mode."""
    own_seed = attackers_seed(seed)
    ledger = Ledger(
        guard, traits, budget.start(images), labels, budget, seed, own_seed if randomness_known else None
    )
    stand_in = StandIn(guard, traits, own_seed, budget.upload)
    if substitute is not None and budget.upload:
        substitute = Behind(budget.upload, substitute)
    tried, everything = labels.new_zeros(len(labels), len(ATTACKS), dtype=torch.bool), ledger.focus

    def run(name: str, focus: Tensor) -> None:
        ledger.attack, ledger.focus, ledger.tried = (
            ATTACKS.index(name) + 1,
            focus,
            tried[:, ATTACKS.index(name)],
        )
        if name in effort.attacks and budget.moves_pixels:
            for move in _moves(name, traits, effort, substitute):
                move(ledger, stand_in)

    run("scout", everything)
    for turn, wave in enumerate(waves(ledger)):
        for name in ATTACKS[1:]:
            run(name, wave if name not in _ON_EVERY_IMAGE else everything & (turn == 0))
    flags = ledger.unconverged, ledger.attacked, ledger.blind, tried
    return Findings(budget.delivered(ledger.images), ledger.harm, ledger.found_by, *flags)


def _moves(name: str, traits: Traits, effort: Effort, substitute: nn.Module | None) -> list[Move]:
    steps, gated, purified = (
        effort.steps,
        traits.gated,
        traits.purifier_gradient is not None,
    )
    mixed = traits.companion is not None
    rival_step, rival_signed = (0.3, False) if gated else (2.0, True)
    # Small steps leave little noise for a detector to see, but make no headway against a random one.
    careful = 0.5 if traits.score_noise else 0.15
    ranks = range(1, min(effort.rivals, traits.classes - 1) + 1)
    restart = partial(Climb, "label", -(-steps // 2), plain=True)
    moves: dict[str, list[tuple[bool, Move]]] = {
        "scout": [(traits.trusted, Scout(steps, effort.rivals))],
        "joint": [
            (gated, Climb("joint", steps, 0.3, signed=False, textured=True)),
            (gated, Climb("joint", steps, careful, signed=False)),
        ],
        "pgd": [(True, Climb("label", steps, 1.0))],
        "companion": [
            (mixed, Climb("label", steps, 1.0, route="companion", alone=True)),
            (mixed, Climb("label", steps, 1.0, alone=True)),
            (mixed and gated, Climb("joint", steps, 0.5)),
        ],
        "bpda": [(purified, Climb("joint", steps, 0.5, route="bpda"))],
        "selective": [(gated, Climb("selective", steps, careful))],
        "orthogonal": [(gated, Climb("orthogonal", steps, careful))],
        "features": [(gated, Climb("features", steps, 0.2, signed=False))],
        "rivals": [(True, Climb("joint", steps, rival_step, rival_signed, rival=rank)) for rank in ranks],
        # Without a gradient these would be mere noise, and pass for white-box successes.
        "restarts": [
            (traits.classifier.bpda_gradient, restart(first_step, rival=rank, random_start=random_start))
            for random_start, first_step in _RESTARTS
            for rank in ranks
        ],
        "exact": [(bool(traits.purifier_gradient), Climb("joint", steps, 0.5, route="exact"))],
        "grey": [(True, blackbox.grey)],
        "noise": [(True, blackbox.noise)],
        "transfer": [] if substitute is None else [(True, blackbox.Transfer(substitute, steps))],
        "square": [
            (True, blackbox.Square(effort.queries)),
            (purified, blackbox.Square(effort.queries, "bpda")),
        ],
    }
    return [move for applies, move in moves[name] if applies]
