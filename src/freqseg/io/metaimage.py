"""MetaImage (.mha and .mhd)."""

import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from freqseg.io import itk
from freqseg.io.image import Image, ReadOptions, validate_data_size, validate_shape

_ELEMENT_TYPES = {
    **{"MET_UCHAR": "u1", "MET_CHAR": "i1", "MET_USHORT": "u2", "MET_SHORT": "i2", "MET_UINT": "u4"},
    **{"MET_INT": "i4", "MET_ULONG_LONG": "u8", "MET_LONG_LONG": "i8", "MET_FLOAT": "f4", "MET_DOUBLE": "f8"},
}


def decode_image(path: Path, options: ReadOptions) -> Image:
    fields: dict[str, str] = {}
    with closing(itk.iterate_header_lines(path)) as lines:
        while "ElementDataFile" not in fields:
            line, offset = next(lines)
            key, _, value = line.partition("=")
            fields[key.strip()] = value.strip()
        shape = [*map(int, fields["DimSize"].split()), int(fields.get("ElementNumberOfChannels", 1))]
        validate_shape(path, shape)
        data_paths = [path]
        if fields["ElementDataFile"].upper() != "LOCAL":
            data_paths = itk.find_data_files(path, fields["ElementDataFile"], (line for line, _ in lines))
            offset = 0

    is_text = fields.get("BinaryData", "").lower() == "false"
    item_size = 1 if is_text else np.dtype(_ELEMENT_TYPES.get(fields["ElementType"], "u1")).itemsize
    if fields.get("CompressedData", "").lower() == "true":
        # This also verifies the checksum: ITK returns garbage for corrupt data, and raises no error.
        max_byte_count = math.prod(shape) * 8
        byte_count = sum(itk.count_inflated_bytes(data, offset, max_byte_count) for data in data_paths)
    else:
        byte_count = sum(data_path.stat().st_size - offset for data_path in data_paths)
    validate_data_size(path, shape, item_size, byte_count)
    return itk.read_with_itk(
        path,
        options,
        image_io="MetaImageIO",
        units=[fields.get("DistanceUnits", "")] * 3,
        has_spacing="ElementSpacing" in fields or "ElementSize" in fields,
    )


def encode_image(image: Image, path: Path) -> None:
    """Write header and data as one file, also for .mhd, so that one rename publishes both."""
    vectors, origin, units = itk.convert_to_file_units(image)
    if len(set(units)) > 1:  # MetaImage has one unit for all axes.
        vectors, origin, units = itk.convert_to_file_units(replace(image, header=None))
    axis_count = image.ndim + image.is_time_series
    matrix = np.eye(axis_count)
    matrix[: image.ndim, : image.ndim] = vectors
    spacing = np.linalg.norm(matrix, axis=1)
    lines = [
        "ObjectType = Image",
        f"NDims = {axis_count}",
        "BinaryData = True",
        "BinaryDataByteOrderMSB = False",
        "CompressedData = True",
        "CompressedDataSize = {data_size}",
        f"TransformMatrix = {itk.format_numbers((matrix / spacing[:, None]).flat)}",
        f"Offset = {itk.format_numbers([*origin, 0][:axis_count])}",
        *([f"DistanceUnits = {units[0]}"] if units[0] else []),
        *([] if itk.is_spacing_omitted(image) else [f"ElementSpacing = {itk.format_numbers(spacing)}"]),
        f"DimSize = {itk.format_numbers(image.array.shape[:axis_count])}",
        f"ElementNumberOfChannels = {image.channels}",
        f"ElementType = {next(name for name, code in _ELEMENT_TYPES.items() if image.array.dtype == code)}",
        "ElementDataFile = LOCAL",
    ]
    itk.write_header_and_voxels(path, lines, image, as_gzip=False)
