"""Messages for files that users share, without the source directories, which can name patients."""

import re
from collections.abc import Iterable
from pathlib import Path

_MAX_NAME_LENGTH = 257  # a separator, one path component and a delimiter
_PATH_START = re.compile(r"""(?:^|(?<=[\s"'(\[]))\S""")
_SEPARATOR = re.compile(r"[/\\]")
_PATH_END = re.compile(r"""(?=[\s"'),:;\].])|$""")
_SUBDIRECTORIES = re.compile(r"(?:[^\s/\\]*[/\\])*")


class DirectoryRedactor:
    """Removes the directories of `file_paths`, and every directory above and below them, from messages."""

    def __init__(self, file_paths: Iterable[Path]) -> None:
        parents = {path.parent for path in file_paths}
        parents |= {form for parent in parents for form in (parent.absolute(), parent.resolve())}
        self._directories = {str(path) for parent in parents for path in (parent, *parent.parents)}
        self._directories |= {parent.drive for parent in parents} - {""}

    def remove_directories(self, message: str, replacement: str = "<directory>") -> str:
        """Shorten each path to its file name, and replace a path that names a directory."""
        chunks, position = [], 0
        for match in _PATH_START.finditer(message):
            start = match.start()
            if start < position or not (end := self._find_directory_end(message, start)):
                continue
            chunks.append(message[position:start])
            if _SEPARATOR.match(message, end):
                position = next(_SUBDIRECTORIES.finditer(message, end)).end()
            else:
                chunks.append(replacement)
                position = end
        return "".join(chunks) + message[position:]

    def _find_directory_end(self, message: str, start: int) -> int:
        """Return the end of the longest known directory at `start`, or 0. It may contain spaces."""
        prefix_end = 0
        for separator in _SEPARATOR.finditer(message, start + 1):
            if message[start : separator.start()] not in self._directories:
                break
            prefix_end = separator.start()
        if not prefix_end:
            return 0  # A relative path without a separator, such as "data", may be a word of the message.
        ends = (
            match.start() for match in _PATH_END.finditer(message, prefix_end, prefix_end + _MAX_NAME_LENGTH)
        )
        return max((end for end in ends if message[start:end] in self._directories), default=prefix_end)
