"""Messages for content that fails validation against a pydantic model."""

import reprlib
from collections.abc import Callable, Collection, Sequence
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

# Maps the location of an unknown key, such as ("variants", "a", "stpes"), to the valid keys of its table.
type KeyLister = Callable[[Sequence[str]], Collection[str]]


def format_validation_error(
    error: ValidationError,
    prefix: str = "",
    *,
    skip_missing: bool = False,
    max_depth: int | None = None,
    list_valid_keys: KeyLister | None = None,
) -> str:
    """Return one line for each invalid key, such as `{prefix}loss.dice = -1: Input should be ...`.

    Args:
        skip_missing: Omit missing keys. The result is empty if there is no other error.
        max_depth: The number of location components that form a key. pydantic appends list indices and
            union members, and reports one error for each member.
        list_valid_keys: Enables a suggestion for each unknown key.
    """
    lines: dict[str, str] = {}
    for details in error.errors():
        if not (skip_missing and details["type"] == "missing"):
            location = [str(component) for component in details["loc"][:max_depth]] or [error.title]
            lines.setdefault(".".join(location), prefix + _format_details(details, location, list_valid_keys))
    return "\n".join(lines.values())


def _format_details(details: ErrorDetails, location: Sequence[str], list_valid_keys: KeyLister | None) -> str:
    key = ".".join(location)
    if details["type"] == "missing":
        return f"{key} is missing."
    if details["type"] == "extra_forbidden":
        matches = get_close_matches(location[-1], list_valid_keys(location), 1, 0) if list_valid_keys else []
        return f"unknown key {key!r}." + (f" Did you mean {matches[0]!r}?" if matches else "")
    value = "" if isinstance(details["input"], dict) else f" = {reprlib.repr(details['input'])}"
    return f"{key}{value}: {details['msg'].removeprefix('Value error, ').removesuffix('.')}."
