"""The one error that users are meant to see, and the ranges that are checked before torch is loaded."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the mend."""


def check_eps(eps: float) -> None:
    """Refuse an L∞ budget that is off the [0, 1] scale."""
    if not 0 <= eps <= 1:
        mend = f"For {eps:g} grey levels use eps={eps:g}/255." if 1 < eps <= 255 else "Use such as eps=8/255."
        raise InputError(f"eps must lie between 0 and 1, not {eps:g}. {mend}")


def check_rate(false_alarm: float) -> None:
    if not 0 < false_alarm < 1:
        raise InputError(f"false_alarm must lie between 0 and 1, not {false_alarm:g}. For 2% use 0.02.")
