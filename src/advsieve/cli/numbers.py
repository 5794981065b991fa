"""Numbers as people type them."""

from fractions import Fraction
from typing import Any

from advsieve.errors import InputError


def fraction(value: Any) -> float:
    """Such as 0.02, 8/255 or 2%. Hydra hands the last two over as text."""
    text = str(value).replace(" ", "")
    try:
        return float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except ValueError, ZeroDivisionError, OverflowError:
        raise ValueError("it must be a number or a fraction, such as 0.02 or 8/255") from None


def number(text: str, option: str, otherwise: str = "") -> float:
    try:
        return fraction(text)
    except ValueError as error:
        raise InputError(f"Cannot use {option} {text!r}: {error}{otherwise}.") from None
