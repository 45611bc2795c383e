"""The names and colours with which classes are displayed, and the colour tables of viewers."""

import re
from collections.abc import Mapping, Sequence

from freqseg.inference.manifest import ClassStyle, ClassValues
from freqseg.io.segments import Segment, create_segments

SLICER_TABLE_FILE = "slicer-colors.ctbl"
ITKSNAP_TABLE_FILE = "itksnap-labels.txt"
_MAX_TABLE_VALUE = 65535


def list_segments(classes: ClassValues) -> list[Segment]:
    return [Segment(name, tuple(values)) for name, values in list(classes.items())[1:]]


def create_styles(classes: ClassValues, segments: Sequence[Segment] = ()) -> dict[str, ClassStyle]:
    """Return each foreground class's style. It keeps its name, unless the user's `segments` rename it."""
    defaults = create_segments(list_segments(classes))
    return {
        name: ClassStyle(
            name=name if segment.name == default.name else segment.name, color=str(segment.color)
        )
        for name, default, segment in zip(list(classes)[1:], defaults, segments or defaults, strict=True)
    }


def format_class_title(name: str) -> str:
    return f"Class {name}" if re.fullmatch(r"-?\d+|#[0-9a-f]{6}", name) else name


def describe_values(classes: ClassValues, styles: Mapping[str, ClassStyle]) -> dict[int, ClassStyle]:
    """Return each label value's style. Where classes overlap, it has the colour of the innermost."""
    members: dict[int, list[ClassStyle]] = {}
    for name in sorted(styles, key=lambda name: -len(classes[name])):
        for value in classes[name]:
            members.setdefault(value, []).append(styles[name])
    return {
        value: ClassStyle(name=" + ".join(format_class_title(s.name) for s in group), color=group[-1].color)
        for value, group in sorted(members.items())
    }


def format_color_tables(classes: ClassValues, styles: Mapping[str, ClassStyle]) -> dict[str, str]:
    """Return the text of each viewer's table by file name. Masks in RGB need none, and get none."""
    values = describe_values(classes, styles)
    if not all(0 < value <= _MAX_TABLE_VALUE for value in values):
        return {}
    slicer = ["# Color table for 3D Slicer: value, name, R, G, B, A", "0 Background 0 0 0 0"]
    itksnap = ["# ITK-SnAP Label Description File: value, R, G, B, A, visible, mesh, name"]
    itksnap.append('0 0 0 0 0 0 0 "Clear Label"')
    for value, style in values.items():
        rgb, words = " ".join(map(str, bytes.fromhex(style.color[1:]))), style.name.replace('"', "'").split()
        slicer.append(f"{value} {'_'.join(words)} {rgb} 255")
        itksnap.append(f'{value} {rgb} 1 1 1 "{" ".join(words)}"')
    return {SLICER_TABLE_FILE: "\n".join(slicer) + "\n", ITKSNAP_TABLE_FILE: "\n".join(itksnap) + "\n"}
