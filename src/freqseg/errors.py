"""The error and warning types whose messages are written for users."""

import contextlib
import warnings
from pathlib import Path


class FreqsegError(ValueError):
    """A problem with the user's files or settings. The message names the cause and the remedy."""


class FreqsegWarning(UserWarning):
    """A condition that the user should know of, but that does not stop the operation."""


def emit_warning(message: str) -> None:
    """Issue `message` as a `FreqsegWarning`, attributed to the first caller outside this package."""
    prefixes = (str(Path(__file__).parent), contextlib.contextmanager.__code__.co_filename)
    warnings.warn(message, FreqsegWarning, stacklevel=2, skip_file_prefixes=prefixes)


def format_os_error(error: OSError) -> str:
    """Return the cause of `error`, after the file that it concerns if it names one."""
    cause = error.strerror or str(error) or type(error).__name__
    return cause if error.filename is None else f"{error.filename}: {cause}"
