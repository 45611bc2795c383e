"""Units of length in file headers."""

import unicodedata
from pathlib import Path

from freqseg.errors import FreqsegError

_METRE_PREFIXES = {
    ("", ""): 1e3,
    ("d", "deci"): 1e2,
    ("c", "centi"): 10.0,
    ("m", "milli"): 1.0,
    ("u", "micro"): 1e-3,
    ("n", "nano"): 1e-6,
    ("p", "pico"): 1e-9,
}
_MM_PER_UNIT = {
    **{f"{symbol}m": factor for (symbol, _), factor in _METRE_PREFIXES.items()},
    **{name + word: factor for (_, name), factor in _METRE_PREFIXES.items() for word in ("meter", "metre")},
    **dict.fromkeys(("micron", "mikron", "mikrometer", "umeter", "mum", "u"), 1e-3),
    **dict.fromkeys(("å", "angstrom", "ångström"), 1e-7),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
    **dict.fromkeys(("", "?", "???", "unknown", "none"), 1.0),  # Unstated: the default of every format.
}
_UNCALIBRATED_UNITS = ("pixel", "px", "voxel", "referenceframe")


def get_mm_per_unit(unit: str, path: Path) -> float | None:
    """Return the length of `unit` in mm, or None for pixels. An unknown unit raises an error about `path`."""
    # NFKC maps the micro sign to the Greek mu. ImageJ escapes the sign, and Latin-1 leaves a surrogate.
    name = unicodedata.normalize("NFKC", unit).lower().replace(" ", "").replace("-", "")
    for micro_sign in ("μ", r"\u00b5", "\udcb5"):
        name = name.replace(micro_sign, "u")
    if len(name) > 3:  # Only words have plurals: "ms" is not metres.
        name = name.removesuffix("s")
    if name in _UNCALIBRATED_UNITS:
        return None
    if name not in _MM_PER_UNIT:
        raise FreqsegError(
            f"{path} gives its voxel size in the unknown unit {unit[:20]!r}. "
            "Set the unit in its header to m, cm, mm, um or nm."
        )
    return _MM_PER_UNIT[name]
