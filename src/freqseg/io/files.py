"""Text input, and atomic output of any file."""

import csv
import json
import os
import re
import secrets
import shutil
import tomllib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from errno import EACCES, EDQUOT, ENAMETOOLONG, ENOSPC, EPERM, EROFS
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from freqseg.errors import FreqsegError

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_ESCAPED_SURROGATE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_MAX_NAME_SUFFIX_LENGTH = 32  # Characters: at most 128 bytes, of the 255 that file systems allow.
_WRITE_REMEDIES = {
    **dict.fromkeys((ENOSPC, EDQUOT), "Free some disk space, or choose another output path."),
    **dict.fromkeys((EACCES, EPERM), "Check the permissions, and close any program that has the file open."),
    EROFS: "Choose an output path on a writable file system.",
    ENAMETOOLONG: "Shorten the file name.",
}


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary sibling of `path`, which replaces `path` after it is written and synced.

    Its name ends like `path.name`, for libraries that select the format by extension. It has the permission
    bits of the file that it replaces.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(4)}-{path.name[-_MAX_NAME_SUFFIX_LENGTH:]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if is_replacing := path.is_file():
                temporary_path.touch(0o600)  # The old file may be private, so the new one is from the start.
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if is_replacing:
                with suppress(OSError):  # FAT and some network file systems have no permission bits.
                    shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        cause = error.strerror or str(error)
        if isinstance(error.filename, str) and error.filename not in (str(path), str(temporary_path)):
            cause += f" ({error.filename})"
        remedy = _WRITE_REMEDIES.get(error.errno or 0, "Check the output path.")
        raise FreqsegError(f"Cannot write {path}: {cause}. {remedy}") from error


def escape_surrogates(text: str) -> str:
    r"""Make `text` encodable: the undecodable byte 0xFC of a file name becomes the text `\udcfc`."""
    return text.encode(errors="backslashreplace").decode()


def unescape_surrogates(text: str) -> str:
    """Invert `escape_surrogates`."""
    return _ESCAPED_SURROGATE.sub(lambda match: chr(int(match[1], 16)), text)


def read_text(path: Path) -> str:
    """Read a UTF-8 file, or a UTF-16 one with a byte-order mark, with any line endings."""
    message = f"{path} is not UTF-8 text. Save it again with the encoding UTF-8 (in Excel, 'CSV UTF-8')."
    try:
        with path.open("rb") as file:
            is_utf16 = file.peek(2)[:2] in (BOM_UTF16_LE, BOM_UTF16_BE)
            with TextIOWrapper(file, encoding="utf-16" if is_utf16 else "utf-8-sig") as text_file:
                text = text_file.read()
    except UnicodeDecodeError as error:
        raise FreqsegError(message) from error
    except OSError as error:
        raise FreqsegError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if "\0" in text:  # ASCII text in UTF-16 without a byte-order mark is also valid UTF-8.
        raise FreqsegError(message)
    return text


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FreqsegError(f"{path} is not valid JSON: {error}. {_get_syntax_hint(text)}") from error


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FreqsegError(f"{path} is not valid TOML: {error}. {_get_syntax_hint(text)}") from error


def _get_syntax_hint(text: str) -> str:
    if "“" in text or "”" in text:
        return 'Replace the curly quotes with straight ones (").'
    return "Write paths with / in place of \\." if "\\" in text else "Correct it there."


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write one line per row, with surrogates escaped as by `escape_surrogates`.

    Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines: list[Sequence[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    # Without a byte-order mark Excel assumes a legacy encoding, which matters only beyond ASCII.
    encoding = "utf-8" if all(str(cell).isascii() for line in lines for cell in line) else "utf-8-sig"
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows([_escape_formula(cell) for cell in line] for line in lines)


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
