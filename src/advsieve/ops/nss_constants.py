"""What the definition of the NSS features and their kernel have in common."""

from advsieve.ops.colour import LUMA
from advsieve.ops.gaussian import gaussian_window

WINDOW = gaussian_window(7, 7 / 6)
# Keeps ratios, roots and their gradients finite on flat images.
TINY = 1e-12
# In grey levels: far below what 8 bits can hold, and above float64's rounding.
FLAT = 1e-9


def luma_weights(channels: int) -> list[float]:
    """From [0, 1] channels to luminance on the 0–255 scale."""
    return [255 * weight for weight in (LUMA if channels == 3 else (1.0,))]
