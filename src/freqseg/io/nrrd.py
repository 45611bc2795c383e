"""NRRD (.nrrd and .nhdr), including Slicer's segmentations and sequences."""

import math
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from freqseg.io import itk
from freqseg.io.image import MAX_DEFLATE_RATIO, Image, ReadOptions, validate_data_size, validate_shape
from freqseg.io.layers import Region, pack_layers

_ITEM_SIZES = {r"double|64|long ?long": 8, r"short|16": 2, r"char|8": 1, r"": 4}  # By a pattern in `type`.
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_PLAUSIBLE_COMPRESSION_RATIO = 16


def decode_image(path: Path, options: ReadOptions) -> Image:
    fields, key_values, data_paths, offset = _read_header(path)
    shape = [int(size) for size in fields["sizes"].split()]
    validate_shape(path, shape)
    _validate_data(path, fields, shape, data_paths, offset)

    kinds = fields.get("kinds", "").split() or ["domain"] * len(shape)
    units = re.findall(r'"([^"]*)"', fields.get("spaceunits", "")) or [
        unit
        for unit, kind in zip(re.findall(r'"([^"]*)"', fields.get("units", "")), kinds, strict=False)
        if kind in _SPATIAL_KINDS
    ]
    segments = [match[1] for key in key_values if (match := re.fullmatch(r"(Segment\d+)_Name", key))]
    if segments and len(shape) == 4:  # Any number of layers is valid, and none is time.
        options = replace(options, channel_count=shape[kinds.index("list") if "list" in kinds else 3])
    is_sequence = any(key.startswith("MultiVolume.") or key.endswith(" index type") for key in key_values)
    with _relabel_time_axis(path, kinds, data_paths) as readable_path:
        image = itk.read_with_itk(
            path,
            options,
            image_io="NrrdImageIO",
            units=units,
            has_spacing="spacedirections" in fields or "spacings" in fields,
            is_sequence=is_sequence or "time" in kinds,
            readable_path=readable_path,
        )
    if segments and image.has_channel_axis and options.as_label:
        return _merge_layers(image, segments, key_values)
    names = {int(key_values.get(f"{key}_LabelValue", 1)): key_values[f"{key}_Name"] for key in segments}
    return replace(image, label_names=names, is_rgb=any(kind.startswith("RGB-") for kind in kinds))


def _read_header(path: Path) -> tuple[dict[str, str], dict[str, str], list[Path], int]:
    """Return the fields (in lower case without spaces), key-value pairs, data files and data offset."""
    fields, key_values = {}, {}
    with closing(itk.iterate_header_lines(path)) as lines:
        line, offset = next(lines)
        if not line.startswith("NRRD"):
            raise ValueError("no NRRD magic number")
        data_paths = []
        for line, offset in lines:  # noqa: B007
            if not line:
                break
            if not (match := re.fullmatch(r"([^#].*?)(:=|: )\s*(.*)", line)):
                continue
            key, separator, value = match.groups()
            if separator == ":=":
                key_values[key] = value.encode(errors="surrogateescape").decode(errors="replace")
            elif (key := key.lower().replace(" ", "")) == "datafile":
                data_paths = itk.find_data_files(path, value, (line for line, _ in lines))
            else:
                fields[key] = value
    return (fields, key_values, data_paths, 0) if data_paths else (fields, key_values, [path], offset)


def _validate_data(
    path: Path, fields: Mapping[str, str], shape: list[int], data_paths: list[Path], offset: int
) -> None:
    """ITK allocates and clears the size that the header claims before it reads any data."""
    encoding = fields["encoding"].lower()
    item_size = next(size for pattern, size in _ITEM_SIZES.items() if re.search(pattern, fields["type"]))
    byte_count = sum(data_path.stat().st_size - offset for data_path in data_paths)
    if encoding in ("gz", "gzip"):
        expected_count = math.prod(shape) * item_size
        is_plausible = expected_count <= byte_count * _PLAUSIBLE_COMPRESSION_RATIO
        if is_plausible or int(fields.get("lineskip", 0)):
            byte_count *= MAX_DEFLATE_RATIO
        else:
            byte_count = sum(itk.count_inflated_bytes(data, offset, expected_count) for data in data_paths)
    validate_data_size(path, shape, 1 if encoding in ("txt", "text", "ascii") else item_size, byte_count)


@contextmanager
def _relabel_time_axis(path: Path, kinds: list[str], data_paths: list[Path]) -> Iterator[Path]:
    """Yield `path`, or a copy in which the kind `time` is `list`: ITK takes a time axis for a spatial one."""
    if "time" not in kinds:
        yield path
        return
    with TemporaryDirectory() as directory:
        for data_path in data_paths:
            shutil.copyfile(data_path, Path(directory, data_path.name))
        copy_path = Path(directory, path.name)
        copy_path.write_bytes(re.sub(rb"(?m)^(kinds:.*)time", rb"\1list", path.read_bytes(), count=1))
        yield copy_path


def _merge_layers(image: Image, segments: list[str], key_values: Mapping[str, str]) -> Image:
    """Give each segment a unique value. Before version 4.11, Slicer stored one segment in each layer."""
    stored_values = [int(key_values.get(f"{segment}_LabelValue", 1)) for segment in segments]
    names: dict[int, str] = {}
    for segment, value in zip(segments, stored_values, strict=True):
        unique_value = max(*stored_values, *names) + 1 if value in names else value
        names[unique_value] = key_values[f"{segment}_Name"]
    layers = [int(key_values.get(f"{segment}_Layer", index)) for index, segment in enumerate(segments)]
    structures = (
        [Region.from_mask(image.array[..., layer] == value)]
        for layer, value in zip(layers, stored_values, strict=True)
    )
    array = pack_layers(image.path, image.spatial_shape, list(names), structures)
    return replace(image, array=array, label_names=names, has_layers=array.ndim > image.ndim)


def encode_image(image: Image, path: Path) -> None:
    """Write header and data as one file, also for .nhdr, so that one rename publishes both."""
    vectors, origin, units = itk.convert_to_file_units(image)
    axes = [
        (size, "domain", f"({itk.format_numbers(vector, ',')})")
        for size, vector in zip(image.spatial_shape, vectors, strict=True)
    ]
    if image.has_channel_axis:
        axes.insert(0, (image.channels, "vector", "none"))
    if image.is_time_series:
        axes.append((image.array.shape[image.ndim], "list", "none"))
    sizes, kinds, directions = (" ".join(map(str, column)) for column in zip(*axes, strict=True))
    lines = [
        "NRRD0004",
        f"type: {'float' if image.array.dtype == np.float32 else image.array.dtype.name}",
        f"dimension: {len(axes)}",
        f"sizes: {sizes}",
        f"kinds: {kinds}",
        "endian: little",
        "encoding: gzip",
    ]
    if not itk.is_spacing_omitted(image):
        lines += [
            "space: left-posterior-superior" if image.ndim == 3 else "space dimension: 2",
            f"space directions: {directions}",
            f"space origin: ({itk.format_numbers(origin, ',')})",
        ]
    if any(units):
        lines.append("space units: " + " ".join(f'"{unit}"' for unit in units))
    if image.is_time_series:  # Slicer's marker for a sequence.
        lines.append(f"axis {len(axes) - 1} index type:=numeric")
    itk.write_header_and_voxels(path, [*lines, ""], image, as_gzip=True)
