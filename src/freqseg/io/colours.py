"""Colours as label values.

A gray is its gray level, so that black is background and white is 255 in every file, whether or not that
file also has colours. Any other colour is 0x1RRGGBB, so that the value alone says that it is a colour.
"""

import numpy as np

_COLOUR_BIT = 1 << 24


def is_colour(value: int) -> bool:
    return value >> 24 == 1


def describe_value(value: int) -> str:
    """Format a label value for messages: `#ff0000` or `2`."""
    return f"#{value - _COLOUR_BIT:06x}" if is_colour(value) else str(value)


def pack_rgb(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def convert_rgb_to_values(rgb: np.ndarray) -> np.ndarray:
    is_gray = (rgb[..., 0] == rgb[..., 1]) & (rgb[..., 1] == rgb[..., 2])
    return np.where(is_gray, rgb[..., 0], pack_rgb(rgb) | _COLOUR_BIT)


def convert_values_to_rgb(values: np.ndarray) -> np.ndarray:
    packed = np.where(values < _COLOUR_BIT, values * 0x010101, values)
    return np.stack([(packed >> shift).astype(np.uint8) for shift in (16, 8, 0)], axis=-1)


def parse_colour(text: str) -> int:
    """Return the label value of a `#rrggbb` colour."""
    return int(convert_rgb_to_values(np.frombuffer(bytes.fromhex(text[1:]), np.uint8)))
