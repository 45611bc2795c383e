"""A run's warnings: issued as `FreqsegWarning`, and collected for `run.json` without source directories."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from freqseg.data.cases import Dataset
from freqseg.errors import FreqsegWarning, emit_warning
from freqseg.io.redaction import DirectoryRedactor


class WarningLog:
    """`messages` holds each distinct warning once, in a form that is safe to share."""

    def __init__(self, messages: Iterable[str] = ()) -> None:
        self._messages = dict.fromkeys(messages)
        self._source_paths: list[Path] = []

    @property
    def messages(self) -> list[str]:
        return list(
            dict.fromkeys(map(DirectoryRedactor(self._source_paths).remove_directories, self._messages))
        )

    def hide_directories(self, dataset: Dataset) -> None:
        """Omit the directories of `dataset`'s files, which can contain patients' names, from `messages`."""
        self._source_paths += dataset.source_paths

    def emit(self, message: str) -> None:
        self._messages[message] = None
        emit_warning(message)

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Also collect each `FreqsegWarning` that other code issues. They are displayed on exit."""
        try:
            with warnings.catch_warnings(record=True, action="always", category=FreqsegWarning) as caught:
                yield
        finally:
            for warning in caught:
                if issubclass(warning.category, FreqsegWarning):
                    self.emit(str(warning.message))
                else:
                    warnings.warn_explicit(
                        warning.message, warning.category, warning.filename, warning.lineno
                    )
