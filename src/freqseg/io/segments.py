"""The name, colour and code of each structure in DICOM files, colour tables and reports."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from freqseg.errors import FreqsegError
from freqseg.io.colours import describe_value, is_colour
from freqseg.io.files import read_toml
from freqseg.io.schema_errors import format_validation_error

_GOLDEN_ANGLE = 0.381966  # In turns. Successive hues stay far apart.
_FIRST_HUE = 0.4  # Green, which stands out on stained tissue and in photographs of the eye or the gut.


@dataclass(frozen=True)
class Segment:
    """One structure: the voxels that have any of `values`, in any layer of the mask.

    Attributes:
        color: The display colour, as "#rrggbb".
        code: What the structure is, as "scheme:value:meaning", such as "SCT:10200004:Liver".
        category: The code of its category, in the same form.
    """

    name: str
    values: tuple[int, ...]
    color: str | None = None
    code: str | None = None
    category: str | None = None

    @property
    def rgb(self) -> list[int]:
        return list(bytes.fromhex((self.color or "#ff0000")[1:]))

    def select_voxels(self, layered_mask: np.ndarray) -> np.ndarray:
        """Return the boolean mask of this structure. The last axis of `layered_mask` holds the layers."""
        return np.logical_or.reduce([layered_mask == value for value in self.values]).any(axis=-1)


type SegmentSpecs = Mapping[int, str] | Sequence[Segment]
type _Code = Annotated[str, Field(pattern=r"^[^:\\]{1,16}:[^:\\]+:[^\\]{1,64}$")]


class _Description(BaseModel, extra="forbid"):
    name: Annotated[str, Field(min_length=1, max_length=64)] | None = None
    color: Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")] | None = None
    code: _Code | None = None
    category: _Code | None = None


def create_segments(specs: SegmentSpecs, description_path: Path | None = None) -> tuple[Segment, ...]:
    """Return a segment with a name and a colour for each class but the background.

    Args:
        specs: Segments, or the name of each label value.
        description_path: A TOML file with a table for each class to describe, keyed by its name or value.
    """
    if isinstance(specs, Mapping):
        background = next((value for value, name in specs.items() if name.casefold() == "background"), 0)
        specs = [Segment(name, (value,)) for value, name in sorted(specs.items()) if value != background]
    segments = list(specs)
    for key, description in _read_descriptions(description_path).items():
        indices = [index for index, segment in enumerate(specs) if key.casefold() in _get_keys(segment)]
        if not indices:
            names = ", ".join(segment.name for segment in specs)
            raise FreqsegError(
                f"{description_path} describes {key!r}, which is no class. Use one of: {names}."
            )
        segments[indices[0]] = replace(segments[indices[0]], **description.model_dump(exclude_none=True))
    return tuple(_apply_defaults(segment, index) for index, segment in enumerate(segments))


def _get_keys(segment: Segment) -> list[str]:
    return [
        segment.name.casefold(),
        *(map(describe_value, segment.values) if len(segment.values) == 1 else ()),
    ]


def _read_descriptions(path: Path | None) -> dict[str, _Description]:
    if path is None:
        return {}
    try:
        return TypeAdapter(dict[str, _Description]).validate_python(read_toml(path))
    except ValidationError as error:
        keys = list(_Description.model_fields)
        raise FreqsegError(
            format_validation_error(error, f"{path}: ", list_valid_keys=lambda _: keys)
        ) from error


def _apply_defaults(segment: Segment, index: int) -> Segment:
    value = segment.values[0]
    rgb = colorsys.hsv_to_rgb((_FIRST_HUE + index * _GOLDEN_ANGLE) % 1, 0.8, 0.95)
    color = describe_value(value) if is_colour(value) else f"#{bytes(round(255 * c) for c in rgb).hex()}"
    is_unnamed = segment.name in ("", describe_value(value))
    name = f"Class {describe_value(value)}" if is_unnamed else segment.name
    # DICOM's LO values hold 64 bytes in practice, and a backslash would separate two values.
    name = name.replace("\\", "/").encode(errors="replace")[:64].decode(errors="ignore")
    return replace(segment, name=name, color=segment.color or color)
