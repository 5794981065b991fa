"""What all the settings are built from."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


def fraction(value: Any) -> float:
    """Hydra hands `8/255` over as text."""
    try:
        return float(Fraction(str(value).replace(" ", "")))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError("it must be a number or a fraction, such as 0.02 or 8/255") from None


Number = Annotated[float, BeforeValidator(fraction)]
UserPath = Annotated[Path, BeforeValidator(lambda value: Path(str(value)).expanduser())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
