"""Versioned JSON files, each described by a pydantic model."""

import json
import math
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError, model_validator
from pydantic_core import to_jsonable_python

from freqseg.errors import FreqsegError
from freqseg.io.files import read_json, write_atomically
from freqseg.io.migrations import Migration
from freqseg.io.schema_errors import format_validation_error


class Record(BaseModel):
    """A stored format. Subclasses declare `format_version` with the current version as its default.

    Attributes:
        migrations: By format version, the function that upgrades content to the next version.
    """

    migrations: ClassVar[dict[int, Migration]] = {}

    @model_validator(mode="before")
    @classmethod
    def apply_migrations(cls, content: Any) -> Any:
        while (version := _get_format_version(content)) in cls.migrations:
            try:
                content = cls.migrations[version](deepcopy(content)) | {"format_version": version + 1}
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"not valid content for format version {version}") from error
        return content


def _get_format_version(content: Any) -> int:
    version = content.get("format_version") if isinstance(content, dict) else None
    return version if isinstance(version, int) else 0


def write_record(path: Path, record: Record) -> None:
    # pydantic's JSON mode rejects or corrupts the surrogates of non-UTF-8 file names. `backslashreplace`
    # writes them as JSON escapes, which `json.loads` restores.
    content = _replace_non_finite(record.model_dump())
    text = json.dumps(content, indent=1, ensure_ascii=False, default=to_jsonable_python)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _replace_non_finite(content: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by None."""
    if isinstance(content, dict):
        return {key: _replace_non_finite(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_replace_non_finite(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content


def read_record[T: Record](path: Path, record_type: type[T]) -> T:
    content = read_json(path)
    version, max_version = _get_format_version(content), record_type.model_fields["format_version"].default
    if version > max_version:
        raise FreqsegError(
            f"{path} has format version {version}, from a newer freqseg; this one reads up to {max_version}. "
            "Upgrade freqseg."
        )
    try:
        return record_type.model_validate(content)
    except ValidationError as error:
        cause = format_validation_error(error).splitlines()[0].removesuffix(".")
        raise FreqsegError(f"{path} is damaged ({cause}). Copy it again from its source.") from error
