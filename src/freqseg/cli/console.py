"""Terminal output. Markup is off, so that users' names and paths stay text."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console

from freqseg.errors import FreqsegWarning


class _FaultTolerantStdout:
    """The current `sys.stdout`, except that no failure to write ends the command."""

    @property
    def _stream(self) -> Any:
        return getattr(sys.stdout, "rich_proxied_file", sys.stdout)  # A progress bar replaces sys.stdout.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        if (stream := self._stream) is None:
            return
        encoding = stream.encoding or "utf-8"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except OSError:  # a closed pipe or terminal, or a full disk
            # The text stays buffered, and would fail again when the interpreter exits.
            with suppress(OSError), open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), stream.fileno())

    def flush(self) -> None:
        """`write` has flushed already."""


console = Console(
    file=cast(IO[str], _FaultTolerantStdout()), markup=False, highlight=False, emoji=False, soft_wrap=True
)
_printed_warnings: set[str] = set()


def print_warning(text: str) -> None:
    """Print `text` in yellow, unless this command has printed it already."""
    if text not in _printed_warnings:
        _printed_warnings.add(text)
        console.print(text, style="yellow")


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each `FreqsegWarning` with `warn`, without the source location that Python adds."""
    show_default = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, FreqsegWarning):
            print_warning(str(message))
        else:
            show_default(message, category, *args, **kwargs)

    with warnings.catch_warnings(action="always", category=FreqsegWarning):
        warnings.showwarning = show_warning
        try:
            yield
        finally:
            _printed_warnings.clear()
