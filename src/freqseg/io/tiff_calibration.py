"""The voxel size of a TIFF file: from nnU-Net's JSON sidecar, OME-XML or ImageJ's description.

Resolution tags alone are ignored, since most writers fill them with a print resolution such as 72 dpi.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from freqseg.errors import FreqsegError
from freqseg.io.files import read_json
from freqseg.io.image import Image
from freqseg.io.units import get_mm_per_unit

_MM_PER_INCH = 25.4
_OME_UNITS = {1e3: "m", 10.0: "cm", 1.0: "mm", 1e-3: "µm", 1e-6: "nm"}  # By length in mm.

type _Length = tuple[float, str]  # A value and its unit.


@dataclass(frozen=True)
class TiffHeader:
    """The metadata flavour and the unit of a file, which its mask reuses."""

    is_ome: bool = False
    mm_per_unit: float = 1.0


def read_calibration(path: Path, file: Any, ndim: int) -> tuple[tuple[float, ...] | None, TiffHeader]:
    """Return the spacing in mm of the last `ndim` of the axes Z, Y and X, or None if the file gives none."""
    if spacing := _read_sidecar_spacing(path, ndim):
        return spacing, TiffHeader(file.is_ome)
    lengths = (_read_ome_lengths(file) if file.is_ome else _read_imagej_lengths(file))[-ndim:]
    factors = [get_mm_per_unit(unit, path) or 0.0 for _, unit in lengths]
    spacing = tuple(abs(value) * factor for (value, _), factor in zip(lengths, factors, strict=True))
    # ImageJ turns a print resolution into a calibration in inches.
    if not spacing or not all(0 < size < math.inf for size in spacing) or _MM_PER_INCH in factors:
        return None, TiffHeader(file.is_ome)
    return spacing, TiffHeader(file.is_ome, factors[-1] if factors[-1] in _OME_UNITS else 1.0)


def _read_sidecar_spacing(path: Path, ndim: int) -> tuple[float, ...]:
    """nnU-Net stores {"spacing": [z, y, x]} in `case.json`, for `case_0000.tif` and for `case.tif`."""
    for stem in dict.fromkeys((path.stem, re.sub(r"_\d{4}$", "", path.stem))):
        sidecar_path = path.with_name(f"{stem}.json")
        # Labelling tools also put JSON files beside images, and theirs need not be valid UTF-8.
        is_candidate = sidecar_path.is_file() and b'"spacing"' in sidecar_path.read_bytes().replace(
            b"\0", b""
        )
        content = read_json(sidecar_path) if is_candidate else None
        if isinstance(content, dict) and "spacing" in content:
            spacing = content["spacing"]
            is_list = isinstance(spacing, list) and len(spacing) in (ndim, 3)
            if not (
                is_list and all(isinstance(size, int | float) and 0 < size < math.inf for size in spacing)
            ):
                raise FreqsegError(
                    f"spacing in {sidecar_path} must be a list of {ndim} positive numbers, one for each axis "
                    f"of {path.name}. Correct it there."
                )
            return tuple(map(float, spacing[-ndim:]))
    return ()


def _read_ome_lengths(file: Any) -> list[_Length]:
    pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
    attributes = {} if pixels is None else pixels.attrib
    return [
        (float(attributes.get(f"PhysicalSize{axis}", 0)), attributes.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "ZYX"
    ]


def _read_imagej_lengths(file: Any) -> list[_Length]:
    metadata = file.imagej_metadata or {}
    if not (unit := str(metadata.get("unit", "")).strip()):
        return []
    x_resolution, y_resolution = file.pages.first.resolution  # Pixels per unit.
    return [
        (float(metadata.get("spacing", 1)), str(metadata.get("zunit", unit))),  # ImageJ omits a spacing of 1.
        (1 / y_resolution if y_resolution else 0, str(metadata.get("yunit", unit))),
        (1 / x_resolution if x_resolution else 0, unit),
    ]


def create_calibration_options(
    image: Image, header: TiffHeader, axes: str, *, is_ome: bool
) -> dict[str, Any]:
    """Return the arguments of `tifffile.imwrite` that store `axes` and the voxel size of `image`."""
    metadata: dict[str, Any] = {"axes": axes}
    if not image.has_spacing:
        return {"ome": header.is_ome, "metadata": metadata}
    unit = _OME_UNITS[header.mm_per_unit]
    sizes = {axis: size / header.mm_per_unit for axis, size in zip("XYZ", image.spacing[::-1], strict=False)}
    if is_ome:
        for axis, size in sizes.items():
            metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
        return {"ome": True, "metadata": metadata}
    metadata |= {"unit": unit.replace("µ", "u"), "spacing": sizes.get("Z", 1.0)}
    return {"imagej": True, "resolution": (1 / sizes["X"], 1 / sizes["Y"]), "metadata": metadata}
