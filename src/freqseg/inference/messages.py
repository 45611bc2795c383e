"""The messages of a prediction, which the command line prints and Python issues as warnings."""

from collections.abc import Iterable

from freqseg.inference.trust import Trust


def list_messages(scan_warnings: Iterable[str], trust: Trust | None) -> list[str]:
    """Return each warning and each trust reason once."""
    return list(dict.fromkeys((*scan_warnings, *(trust.reasons if trust else ()))))
